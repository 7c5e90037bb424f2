"""Load testing for batching inference servers."""
