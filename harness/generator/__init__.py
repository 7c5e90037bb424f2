"""The load generator. It runs in its own process, because importing Locust monkey-patches Python."""
