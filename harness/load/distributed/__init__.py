"""Several load processes, through Locust's master and workers."""
