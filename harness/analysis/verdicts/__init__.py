"""SLOs, gates and capacity: from trials to pass, fail, inconclusive or invalid."""
