"""The front: HTTP routes, and the link to the engine process."""
