"""Queues, their limits and KV block accounting: the time in, steps out. No clocks or tensors."""
