"""The scheduler: request queues, their limits, and KV block accounting.

The caller passes in the time and gets back the steps to run. Nothing here uses a clock or a tensor.
"""
