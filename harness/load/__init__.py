"""The load generator. It runs in a process of its own, since importing Locust monkey-patches Python."""
