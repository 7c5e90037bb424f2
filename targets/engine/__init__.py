"""The engine process, which runs the scheduler and the models in real time. It does no HTTP work."""
