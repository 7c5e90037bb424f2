"""The HTTP front end: the routes, and the client that talks to the engine processes."""
