"""Statistics: arrays in, intervals out. Nothing here knows of trials. docs/statistics.md has the reasons."""
