"""Figures in the JSON that plotly.js draws."""

import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from markupsafe import Markup

from harness.report.html.colours import Look
from harness.report.text import printable

Json = dict[str, Any]
INK, GRID = "#1f2933", "#e8ebee"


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
                "line": {"color": look.colour, "width": 1.75, "dash": dash},
                "marker": {"color": look.colour, "symbol": look.symbol, "size": 7, "maxdisplayed": 24},
                **more,
            }
        )

    def add_limit(self, text: str, limit: float) -> None:
        """A level line across the plot. A trace, so that the axis makes room for it."""
        self.traces.append(
            {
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

    @property
    def json(self) -> Markup:
        layout = {
            "height": 300,
            "margin": {"l": 56, "r": 16, "t": 16, "b": 44},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
            "showlegend": False,
            "hoverlabel": {"namelength": -1},
        }
        text = msgspec.json.encode({"data": self.traces, "layout": layout | self.layout}).decode()
        return Markup(text.replace("<", "\\u003c"))  # nothing in it can end its script element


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
    return axis(title, type="log", minorloglabels="complete", **more)


def label(text: str) -> str:
    """Plotly reads tags and entities in any text that it shows."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
