"""Studies: what each command asks. A study chooses the next trials, and judges their digests.

Only `prepare` reads files. After that a study is pure, so the same object runs live, on the simulator, and on the
trials of a stored folder. To add one, subclass `Study` in a new file and add a line to `harness.cli.commands`.
"""
