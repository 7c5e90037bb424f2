"""The attention backends, each of which can run a decoder's step.

`plain` uses only torch operations, and is the reference. The paged backends, `cpu` and `cuda`, read the KV blocks in
place. A paged backend serves requests only after `self_check` has compared it with the plain backend on this machine.
"""
