"""The attention backends: the ways to run a decoder's step.

`plain` uses torch's own operations, and is the reference. The paged backends, `cpu` and `cuda`, read the KV blocks in
place. A paged backend serves only after `self_check` has compared it with the plain one on this machine.
"""
