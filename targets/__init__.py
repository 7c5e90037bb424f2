"""The reference server: batching policies, one scheduler, models and an OpenAI-compatible front."""
