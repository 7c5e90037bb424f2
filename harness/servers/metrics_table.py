"""How one kind of server's Prometheus series become the common fields. The format is in docs/telemetry.md."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Literal

from msgspec import Struct

Field = Literal[
    "mean_size",
    "queue_depth",
    "queue_ms",
    "compute_ms",
    "kv_used_fraction",
    "preemptions",
    "prefix_cache_hit_fraction",
    "acceptance_length",
    "step_ms",
    "requests",
]
TOTALS = ("preemptions", "requests")
STATS_PREFIX = "stats:"
SIZE_COUNT, SIZE_NS = "stats:batch_count", "stats:batch_ns"
"""These two series are derived from Triton's `/stats`."""

_MATCHER = r'\s*(\w+)\s*(=~|=)\s*"([^"]*)"\s*,?'
_SELECTOR = re.compile(rf"(-?)([A-Za-z_:][\w:]*)(?:\{{((?:{_MATCHER})*)\}})?(?P<optional>\?)?")


class Selector:
    """`name`, or `name{label="text", other=~"pattern"}`.

    A series with a leading minus sign is subtracted. One that ends in a question mark is 0 if the server lacks it.
    """

    def __init__(self, text: str) -> None:
        found = _SELECTOR.fullmatch(text.strip())
        if not found:
            raise ValueError(f'{text!r} is not a series: write name, or name{{label="value"}}')
        self.sign = -1 if found[1] else 1
        self.name = found[2]
        self.is_optional = bool(found["optional"])
        try:
            self._patterns = {
                label: re.compile(value if relation == "=~" else re.escape(value))
                for label, relation, value in re.findall(_MATCHER, found[3] or "")
            }
        except re.error as error:
            raise ValueError(f"{text!r} has a bad pattern: {error}") from None

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return name == self.name and all(
            each.fullmatch(labels.get(label, "")) for label, each in self._patterns.items()
        )


class Formula(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    increase: list[str] = []
    gauge: str | None = None
    lifetime_mean: str | None = None
    """A gauge that holds a mean since the server started. The one counter in `per` is its denominator."""
    per: list[str] = []
    scale: float = 1
    unless_several: str | list[str] | None = None
    """Labels. The formula does not apply to a server whose series have several values of one of them."""
    only_with: str | None = None
    unless: str | None = None
    """The formula applies only if the first of these series is above 0 at some time, and the second never is."""
    unless_shared: str | None = None
    """A counter of each model's requests. The formula does not apply if another model served any."""
    min_output_tokens: int = 0
    """The formula does not apply if the replies are shorter than this on average."""
    agrees_with: str | None = None
    """A gauge of the same figure. The formula does not apply if its value is far from that gauge's."""
    running: str | None = None
    """For a queue's gauge, that of the running requests. The queue then has at least the others in flight."""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.increase, self.gauge, self.lifetime_mean))) != 1:
            raise ValueError("give one of increase, gauge and lifetime_mean")
        if (self.gauge and self.per) or (self.lifetime_mean and len(self.per) != 1):
            raise ValueError("a gauge takes no per, and a lifetime_mean takes one series in it")
        self.selectors()

    def selectors(self) -> list[Selector]:
        values = [*self.increase, *self.per, self.gauge, self.lifetime_mean]
        conditions = [self.only_with, self.unless, self.unless_shared, self.agrees_with, self.running]
        return [Selector(text) for text in values + conditions if text]

    @property
    def single_labels(self) -> list[str]:
        return [self.unless_several] if isinstance(self.unless_several, str) else self.unless_several or []


class Occupancy(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The series that show whether a server is idle, and whether it runs requests that have no client."""

    running: str
    waiting: str | None = None
    refreshed_with: str | None = None
    """If only a step refreshes those two gauges, a series that changes whenever one does."""
    prompt_tokens: str | None = None
    """A counter. It shows other clients, by growing faster than our prompts explain."""

    def __post_init__(self) -> None:
        self.series_names()

    def series_names(self) -> set[str]:
        texts = [self.running, self.waiting, self.refreshed_with, self.prompt_tokens]
        return {Selector(text).name for text in texts if text is not None}


class MetricsTable(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str = ""
    extends: str | None = None
    prefix: str = ""
    """A series with this prefix identifies the server."""
    model_label: str | None = None
    rank_labels: list[str] = []
    """Series that differ only in these labels describe the same work, so only the lowest rank's is used."""
    significant_digits: int | None = None
    whole_replies_only: bool = False
    """Whether its series take each request for one step. They then say nothing of a model that streams."""
    fields: dict[Field, list[Formula]] = {}
    """The first formula that applies, and whose series exist, is used."""
    occupancy: Occupancy | None = None

    def __post_init__(self) -> None:
        for field, formulas in self.fields.items():
            for formula in formulas:
                if field in ("queue_depth", "kv_used_fraction") and not formula.gauge:
                    raise ValueError(f"{field} needs a gauge")
                if field in TOTALS and (formula.per or not formula.increase):
                    raise ValueError(f"{field} needs an increase, and no per")
                if field not in TOTALS and not (formula.gauge or formula.per):
                    raise ValueError(f"{field} needs a gauge, or a per")

    def series_names(self) -> set[str]:
        names = {selector.name for each in chain(*self.fields.values()) for selector in each.selectors()}
        return names | self.occupancy.series_names() if self.occupancy else names

    def counter_names(self) -> set[str]:
        counters = [text for each in chain(*self.fields.values()) for text in (*each.increase, *each.per)]
        return {SIZE_COUNT, SIZE_NS, *(Selector(text).name for text in counters)}
