"""Runs a study: asks it for trials, plays them live or on the simulator, and hands back their digests."""
