"""The metrics scraped during a trial's measured window, and the evaluation of a metrics table's formulas on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.servers.metrics_table import Formula, Selector
from harness.store.trial import Trial

ROUNDING_SHARE = 0.02


@dataclass(frozen=True)
class Source:
    """The scrapes of one URL in one trial. Each table has a row per scrape, and a column for each of `series`."""

    series: list[tuple[str, dict[str, str]]]
    spanning: NDArray[np.float64]
    """The scrapes from the one nearest the window's start to the one nearest its end.

    A series is 0 until it appears.
    """
    times_s: NDArray[np.float64]
    """The time of each row of `spanning`, from the start of the window."""
    inside: pd.DataFrame
    unbroken: NDArray[np.bool_]
    """For each step between two rows of `spanning`, whether no counter decreased."""
    is_one_server: bool
    """False if the counters move like those of several replicas behind one URL."""
    other_models: list[str]
    """The models that the metrics describe, if none of them matches a model under load."""

    def columns(self, selector: Selector) -> list[int]:
        return [number for number, each in enumerate(self.series) if selector.matches(*each)]

    def growth(self, values: NDArray[np.float64]) -> float:
        return float(np.diff(values, axis=0)[self.unbroken].sum())


def sources_of(trial: Trial) -> list[Source]:
    info = trial.info
    if trial.metrics is None or not info.scrapes or info.started_unix_s is None:
        return []
    counters = info.scrapes.table.counter_names()
    sources = []
    for _, rows in trial.metrics.groupby("source"):
        wide = rows.pivot_table(index="scrape", columns=["name", "labels"], values="value")
        series = [(each[0], msgspec.json.decode(each[1])) for each in wide.columns]
        named, models = (
            [labels.get(info.scrapes.table.model_label or "") for _, labels in series],
            set(trial.records.model),
        )
        others = [] if models & set(named) else sorted(set(filter(None, named)))
        kept = [number for number, model in enumerate(named) if model is None or model in models or others]
        kept = _lowest_ranks(series, kept, info.scrapes.table.rank_labels)
        wide, series = wide.iloc[:, kept].set_axis(range(len(kept)), axis=1), [series[number] for number in kept]
        times_s = rows.groupby("scrape")["unix_s"].first().to_numpy() - info.started_unix_s
        first, last = _bounds(times_s, trial)
        spanning = wide.ffill().fillna(0).iloc[first : last + 1].to_numpy()
        counts = spanning[:, [name in counters for name, _ in series]]
        unbroken = np.diff(counts, axis=0).min(axis=1, initial=0) >= 0
        inside = wide[(times_s >= 0) & (times_s <= info.timing.duration_s)]
        sources.append(
            Source(
                series, spanning, times_s[first : last + 1], inside, unbroken, _is_one_server(counts, unbroken), others
            )
        )
    return sources


def _lowest_ranks(series: Sequence[tuple[str, dict[str, str]]], numbers: list[int], ranks: Sequence[str]) -> list[int]:
    lowest: dict[str, int] = {}
    for number in sorted(numbers, key=lambda number: [series[number][1].get(each, "").zfill(9) for each in ranks]):
        name, labels = series[number]
        lowest.setdefault(repr((name, sorted(each for each in labels.items() if each[0] not in ranks))), number)
    return sorted(lowest.values())


def _applies(formula: Formula, sources: Sequence[Source]) -> bool:
    label = formula.unless_several
    return not label or all(len({each[label] for _, each in source.series if label in each}) < 2 for source in sources)


def counted(formula: Formula, sources: Sequence[Source], digits: int | None) -> float | None:
    """Evaluate a counter increase, or a ratio of two, over all sources. None if a series is missing or too coarse."""
    if not _applies(formula, sources) or any(
        not source.is_one_server and source.columns(formula.selectors()[0]) for source in sources
    ):
        return None
    if formula.lifetime_mean:
        terms = list(_lifetime_totals(formula.lifetime_mean, formula.per[0], sources))
    else:
        terms = _terms(formula.increase, sources)
    top, bottom = _growth(terms, digits), _growth(_terms(formula.per, sources), digits) if formula.per else 1
    return top / bottom * formula.scale if top is not None and top >= 0 and bottom and bottom > 0 else None


def sampled(formula: Formula, sources: Sequence[Source]) -> pd.DataFrame:
    """Return a gauge in one trial, with a row for each scrape that all sources answered and a column per series."""
    selector = Selector(formula.gauge or "")
    frames = [source.inside[columns] for source in sources if (columns := source.columns(selector))]
    return pd.concat(frames, axis=1, join="inner") * formula.scale if frames else pd.DataFrame()


def over_time(formula: Formula, source: Source) -> pd.DataFrame | None:
    """Return `at_s`, and the `top` and `bottom` of the formula's ratio, for each step between scrapes."""
    if formula.lifetime_mean:
        tops = list(_lifetime_totals(formula.lifetime_mean, formula.per[0], [source]))
    else:
        tops = _terms([formula.gauge] if formula.gauge else formula.increase, [source])
    bottoms = _terms(formula.per, [source])
    if not tops or not _applies(formula, [source]) or (formula.per and not (bottoms and source.is_one_server)):
        return None
    top = np.hstack([values for _, values in tops]) * formula.scale
    if formula.gauge:
        return pd.DataFrame({"at_s": source.times_s, "top": top.sum(axis=1), "bottom": float(top.shape[1])})
    bottom = np.hstack([values for _, values in bottoms])
    steps = {
        "at_s": (source.times_s[1:] + source.times_s[:-1]) / 2,
        "top": np.diff(top.sum(axis=1)),
        "bottom": np.diff(bottom.sum(axis=1)),
    }
    return pd.DataFrame(steps)[source.unbroken]


def _terms(texts: Sequence[str], sources: Sequence[Source]) -> list[tuple[Source, NDArray[np.float64]]]:
    terms = []
    for selector in map(Selector, texts):
        found = [
            (each, selector.sign * each.spanning[:, columns]) for each in sources if (columns := each.columns(selector))
        ]
        if not found:
            return []
        terms += found
    return terms


def _lifetime_totals(mean: str, count: str, sources: Sequence[Source]) -> Iterator[tuple[Source, NDArray[np.float64]]]:
    for source in sources:
        counts = {str(source.series[number][1]): number for number in source.columns(Selector(count))}
        for number in source.columns(Selector(mean)):
            if (other := counts.get(str(source.series[number][1]))) is not None:
                yield source, source.spanning[:, [number]] * source.spanning[:, [other]]


def _growth(terms: Sequence[tuple[Source, NDArray[np.float64]]], digits: int | None) -> float | None:
    if not any(source.unbroken.any() for source, _ in terms):
        return None
    growth = sum(source.growth(values) for source, values in terms)
    rounding = sum(np.abs(values).max(axis=0).sum() for _, values in terms) * 10.0 ** (1 - digits) if digits else 0
    return growth if rounding <= ROUNDING_SHARE * abs(growth) else None


def _is_one_server(counts: NDArray[np.float64], unbroken: NDArray[np.bool_]) -> bool:
    """Whether the counters come from one server, which may have restarted, and not from several replicas.

    After a restart, counters fall below their first values and stay below their old ones. Replicas' counters do not.
    """
    if unbroken.all():
        return True
    step = int(unbroken.argmin())
    fell = counts[step + 1] < counts[step]
    restarted = (counts[step + 1, fell] < counts[0, fell]).any() and (counts[-1, fell] < counts[step, fell]).any()
    return bool(restarted and unbroken[step + 1 :].all())


def _bounds(times_s: NDArray[np.float64], trial: Trial) -> tuple[int, int]:
    """Choose the first and last scrape. Where there is no load outside the window, a scrape outside it is exact."""
    timing = trial.info.timing
    first = int(np.abs(times_s).argmin()) if timing.warmup_s else max(0, int(np.searchsorted(times_s, 0)) - 1)
    last = int(np.abs(times_s - timing.duration_s).argmin()) if timing.cooldown_s else len(times_s) - 1
    return first, max(last, first + 1)
