"""The targets under test: how each kind is opened as a session, and how its telemetry is collected."""
