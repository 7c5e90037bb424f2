"""The engine process: the scheduler, a real clock and a model, apart from all HTTP work."""
