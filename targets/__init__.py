"""The reference server: batching policies, a scheduler, models and an OpenAI-compatible HTTP front end."""
