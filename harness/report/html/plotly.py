"""Figures in the JSON format that plotly.js draws, and their colours."""

import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from markupsafe import Markup

from harness.report.text import printable

Json = dict[str, Any]
INK, GRID = "#1f2933", "#e8ebee"


# Palettes that colour-blind readers can tell apart: Okabe and Ito's for targets, and Paul Tol's light one for parts.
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
    """Return a target's colour and marker. Eight colours and seven shapes give 56 distinct combinations."""
    return Look(_TARGETS[number % len(_TARGETS)], *list(_SYMBOLS.items())[number % len(_SYMBOLS)])


@dataclass
class Figure:
    title: str
    layout: Json
    traces: list[Json] = field(default_factory=list)

    def add(
        self, name: str, look: Look, x: Iterable[Any], y: Iterable[float | None], dash: str = "solid", **more: Any
    ) -> None:
        self.traces.append(
            {
                "name": label(name),
                "x": [each if isinstance(each, str) else _short(each) for each in x],
                "y": list(map(_short, y)),
                "mode": "lines+markers",
                "cliponaxis": False,
                "line": {"color": look.colour, "width": 1.75, "dash": dash},
                "marker": {"color": look.colour, "symbol": look.symbol, "size": 7, "maxdisplayed": 24},
                **more,
            }
        )

    def add_limit(self, text: str, limit: float) -> None:
        """Draw a horizontal line across the plot. It is a trace, so that the axis range includes it."""
        self.traces.append(
            {
                "name": label(text),
                "x": [0, 1],
                "y": [limit] * 2,
                "xaxis": "x9",
                "mode": "lines+text",
                "text": [label(text), ""],
                "hoverinfo": "skip",
            }
            | {"textposition": "top right", "cliponaxis": False, "line": {"color": INK, "width": 1, "dash": "dash"}}
        )
        self.layout["xaxis9"] = {"overlaying": "x", "visible": False, "range": [0, 1], "fixedrange": True}

    def add_mark(self, name: str, look: Look, x: float, text: str, height: float = 0.5) -> None:
        """Draw an upright line through the plot, with a text at this share of its height."""
        shown = {"text": ["", label(text), ""], "textposition": "middle left", "marker": {"size": 8}}
        self.add(name, look, [x] * 3, [0, height, 1], "dot", yaxis="y9", mode="lines+text", hoverinfo="skip", **shown)
        self.layout["yaxis9"] = {"overlaying": "y", "visible": False, "range": [0, 1], "fixedrange": True}

    @property
    def json(self) -> Markup:
        layout: Json = {
            "height": 300,
            "margin": {"l": 56, "r": 16, "t": 22, "b": 44},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
            "showlegend": False,
            "hoverlabel": {"namelength": -1},
        }
        layout |= self.layout
        for name, own in self.layout.items():
            if name.startswith("yaxis") and own.get("type") == "log":
                drawn = [each for each in self.traces if each.get("yaxis", "y") == name.replace("axis", "")]
                layout[name] = _with_ticks(own, [y for each in drawn for y in each["y"] if y and y > 0])
        text = msgspec.json.encode({"data": self.traces, "layout": layout}).decode()
        return Markup(text.replace("<", "\\u003c"))  # Escaping keeps the JSON from closing its script element.


def axis(title: str = "", **more: Any) -> Json:
    return {
        "title": {"text": label(title), "standoff": 8},
        "gridcolor": GRID,
        "zeroline": False,
        "automargin": True,
        "exponentformat": "none",
        "separatethousands": True,
        **more,
    }


def log_axis(title: str = "", **more: Any) -> Json:
    return axis(title, type="log", **more)


def _with_ticks(axis: Json, values: list[float]) -> Json:
    """Set a log axis's ticks, because Plotly's defaults overlap. A narrow range gets a linear scale from 0 instead."""
    if not values or max(values) < 5 * min(values):
        return axis | {"type": "linear", "rangemode": "tozero"}
    steps = (1, 2, 5) if max(values) < 10 ** (axis.get("nticks", 7) / 3) * min(values) else (1,)
    ticks = [float(f"{step}e{power}") for power in range(-3, 10) for step in steps]
    return axis | {"tickvals": ticks, "ticktext": [f"{tick:,.10g}" for tick in ticks]}


def label(text: str) -> str:
    """Escape text for Plotly, which interprets tags and entities in any text that it shows."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
