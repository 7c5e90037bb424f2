"""Turns recorded facts into results. This package is pure: it uses no files, clocks or sockets."""
