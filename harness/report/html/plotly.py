"""Figures in the JSON format that plotly.js draws, and their colours."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from markupsafe import Markup

from harness.report.text import printable

Json = dict[str, Any]
Point = tuple[Any, float | None]
INK, PAGE, GRID, GREY, BROKEN = "#1f2933", "#ffffff", "#e8ebee", "#b8c2cc", "#fde7da"
"""These are the light theme's. The page's script has the dark theme's counterpart of each."""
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
    "retrying": "#44BB99",
    "queue": "#EE8866",
    "other": "#DDDDDD",
}
_OVERLAY = {"visible": False, "range": [0, 1], "fixedrange": True}
"""An unseen axis that spans the plot, whatever the range of the axis below it."""


class Look(NamedTuple):
    colour: str
    symbol: str = "circle"
    glyph: str = ""


def look_of(number: int) -> Look:
    """Return a target's colour and marker. Eight colours and seven shapes give 56 distinct combinations."""
    symbol = list(_SYMBOLS)[number % len(_SYMBOLS)]
    return Look(_TARGETS[number % len(_TARGETS)], symbol, _SYMBOLS[symbol])


class Figure:
    def __init__(self, title: str, xaxis: Json, yaxis: Json, height: int = 300, **layout: Any) -> None:
        self.title = title
        self.layout: Json = {"xaxis": xaxis, "yaxis": yaxis, "height": height, **layout}
        self.traces: list[Json] = []

    def add(
        self, name: str, look: Look, points: Iterable[Point], hover: Sequence[str] | bool = True, **style: Any
    ) -> None:
        """`style` has Plotly's keys of a trace. The look gives the colour of its `line`, `marker` and `error_y`.

        `hover` has a text for each point's tooltip. With True that gives the value, and with False there is none.
        """
        points = list(points)
        # Markers may overlap the plot's edge. Error bars may not: after a zoom, those outside it would still show.
        trace = {"name": label(name), "mode": "lines+markers", "cliponaxis": "error_y" in style, **style}
        if hover is False:
            trace["hoverinfo"] = "skip"
        elif hover is True:
            trace["hovertemplate"] = "%{fullData.name}: %{y}<extra></extra>"
        else:
            trace["hovertext"] = [label(each) for each in hover]
            trace["hovertemplate"] = "%{fullData.name}<br>%{hovertext}<extra></extra>"
        trace["x"] = [_short(x) for x, _ in points]
        trace["y"] = [_short(y) for _, y in points]
        trace["line"] = {"color": look.colour, "width": 1.75, "dash": "solid"} | style.get("line", {})
        marker = style.get("marker", {"size": 7, "maxdisplayed": 24})
        trace["marker"] = {"color": look.colour, "symbol": look.symbol} | marker
        if "error_y" in style:
            trace["error_y"] = {"color": look.colour} | style["error_y"]
        self.traces.append(trace)

    def add_limit(self, text: str, limit: float) -> None:
        """Draw a horizontal line across the plot. It is a trace, so that the axis range includes it."""
        shown = {"mode": "lines+text", "text": [label(text), ""], "textposition": "top right"}
        # A limit on the markers that are shown would hide the text too.
        style = {"xaxis": "x9", "line": {"width": 1, "dash": "dash"}, "marker": {}}
        self.add(text, Look(INK), [(0, limit), (1, limit)], hover=False, **style, **shown)
        # An unseen point above it makes room for the text.
        self.add(text, Look(INK), [(0, 1.15 * limit)], hover=False, xaxis="x9", mode="markers", marker={"opacity": 0})
        self.layout["xaxis9"] = {"overlaying": "x", **_OVERLAY}

    def add_mark(self, name: str, look: Look, x: float, text: str, height: float = 0.5) -> None:
        """Draw an upright line through the plot, with a text at this share of its height."""
        shown = {"mode": "lines+text", "text": ["", label(text), ""], "textposition": "middle left"}
        points = [(x, 0), (x, height), (x, 1)]
        self.add(name, look, points, hover=False, yaxis="y99", line={"dash": "dot"}, marker={"size": 8}, **shown)
        self.layout["yaxis99"] = {"overlaying": "y", **_OVERLAY}

    def add_off_scale(self, name: str, look: Look, xs: Sequence[float], hover: Sequence[str]) -> None:
        """Draw crosses along the top edge, for values that are above any number."""
        crosses = {"size": 10, "symbol": "x"}
        self.add(name, look, [(x, 1) for x in xs], hover=hover, yaxis="y99", mode="markers", marker=crosses)
        self.layout["yaxis99"] = {"overlaying": "y", **_OVERLAY}

    @property
    def has_limit(self) -> bool:
        return "xaxis9" in self.layout

    @property
    def json(self) -> Markup:
        layout: Json = {
            "margin": {"l": 56, "r": 16, "t": 22, "b": 44},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
            "showlegend": False,
            "paper_bgcolor": PAGE,
            "plot_bgcolor": PAGE,
            "hoverlabel": {"bgcolor": PAGE, "bordercolor": GREY, "font": {"color": INK}},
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
        "hoverformat": ".1%" if "%" in more.get("tickformat", "") else ",.4~r",
        **more,
    }


def axis_from_zero(title: str = "", **more: Any) -> Json:
    return axis(title, rangemode="tozero", **more)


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
