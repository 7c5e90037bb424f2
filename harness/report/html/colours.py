"""Palettes that the colour-blind can tell apart: Okabe and Ito's for targets, and Paul Tol's light one for parts."""

from typing import NamedTuple

_TARGETS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
_SYMBOLS = {
    "circle": "●",
    "square": "■",
    "diamond": "◆",
    "triangle-up": "▲",
    "triangle-down": "▼",
    "cross": "✚",
    "star": "★",
}
PART_COLOURS = {
    "send_lag": "#AAAA00",
    "transport": "#DDDDDD",
    "fill_wait": "#EEDD88",
    "busy_wait": "#EE8866",
    "compute": "#77AADD",
    "padding": "#99DDFF",
    "paused": "#FFAABB",
    "queue": "#EE8866",
    "other": "#DDDDDD",
}


class Look(NamedTuple):
    colour: str
    symbol: str
    glyph: str


def look_of(number: int) -> Look:
    """There are eight colours and seven shapes, so 56 targets all differ."""
    return Look(_TARGETS[number % len(_TARGETS)], *list(_SYMBOLS.items())[number % len(_SYMBOLS)])
