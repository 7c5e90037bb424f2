"""Reading what a server says of its own batching."""
