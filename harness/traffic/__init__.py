"""Profiles and traces, and the schedules made from them."""
