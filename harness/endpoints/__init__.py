"""Targets and their sessions: the reference server, a URL, or a command that starts a server.

This is the only package that knows which kind a target is. Other code asks a `Target` for what it needs to know.
"""
