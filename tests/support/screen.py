"""The screen that the default output of every command must fit."""

COLUMNS, LINES = 100, 30


def assert_fits(text):
    """One line is the blank one that is printed first. A folder's path is as long as the user made it."""
    lines = text.splitlines()
    assert len(lines) < LINES, text
    assert max(len(line) for line in lines if not line.startswith("Report: ")) <= COLUMNS, text
    assert sum(line.startswith("Finding") for line in lines) <= 3, text
    assert sum(line.startswith("─") for line in lines) <= 1, text
    assert sum(line.startswith("Next: ") for line in lines) == 1, text
