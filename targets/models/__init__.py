"""Models and their tokenizers. Only this package imports torch, and only when a model needs it."""
