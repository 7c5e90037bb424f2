"""The servers under test: how a target is written, reached, checked, started and stopped."""
