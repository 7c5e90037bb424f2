"""`--export`: sends a run's figures to the team's monitoring.

figures     what a figure is, and those of a summary
live        the figures of the load so far, from the records files
otlp, pushgateway    one protocol each
exporter    the thread that does all this, so that the run never waits for it
"""
