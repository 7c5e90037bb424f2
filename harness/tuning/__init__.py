"""Settings tried in simulation: a model of a step's cost, simulated trials, and the search. No clocks."""
