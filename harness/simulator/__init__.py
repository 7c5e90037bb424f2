"""Trials on a virtual clock: the cost model of a step, a simulated trial, and the search over settings."""
