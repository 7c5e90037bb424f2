"""Models and their tokenizers. torch loads here and nowhere else, and only when a model needs it."""
