"""Judges trials against SLOs and tolerances, as pass, fail, inconclusive or invalid."""
