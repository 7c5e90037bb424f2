"""The screen that the default output of every command must fit."""

import re

COLUMNS, LINES = 100, 30


def assert_fits(text):
    """One line is the blank one that is printed first. A folder's path is as long as the user made it."""
    lines = text.splitlines()
    assert len(lines) < LINES, text
    assert max(len(line) for line in lines if not line.startswith("Report: ")) <= COLUMNS, text
    assert sum(line.startswith("Finding") for line in lines) <= 3, text
    assert sum(line.startswith("─") for line in lines) <= 1, text
    assert sum(line.startswith("Next: ") for line in lines) == 1, text


def left_on_a_terminal(output):
    """The text that remains once a terminal has moved its cursor up and erased lines as it was told."""
    lines, row = [""], 0
    for piece in re.split(r"(\x1b\[[0-9;?]*\w|\r|\n)", output):
        if piece == "\n":
            row += 1
            lines += [""] if row == len(lines) else []
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif not piece.startswith(("\x1b", "\r")):
            lines[row] += piece
    return "\n".join(lines).strip()
