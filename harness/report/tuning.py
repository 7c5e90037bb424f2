"""What `bench tune` found. Every simulated figure says that it is one."""

from harness.analysis.verdicts.rules import parse_clause
from harness.report.handover import Handover, handovers
from harness.report.text import MISSING, Table, number, percent
from harness.results.records import Manifest
from harness.results.summary import Summary, Tuning

BEYOND = "†"
MOST_ROWS = 12


def answer(summary: Summary) -> str:
    assert summary.tuning
    first = summary.tuning.confirmed[0]
    tried = f"{summary.tuning.simulated:,} settings were simulated, and {len(summary.tuning.confirmed)} run live."
    for each in summary.capacity:
        if each.at_least_rps and each.at_least_rps > (first.measured.get("max_rps") or 0):
            tried += f" The load generator gave out after {each.target} held {number(each.at_least_rps)} a second."
    if rate_rps := summary.tuning.best and first.measured.get("max_rps"):
        return f"Use {first.target}. Live, it held the SLO up to {number(rate_rps)} requests a second. {tried}"
    if summary.tuning.best:
        return f"Use {first.target}. Live, it met the SLO with {percent(first.margin)} to spare. {tried}"
    gap = f" by {percent(-first.margin)}" if first.margin and first.margin < 0 else ""
    misses = [
        f"{check.rule} by {percent(abs(check.value / check.limit - 1))}"
        if check.value is not None and check.limit and not parse_clause(check.rule).is_met_by(check.value)
        else check.rule
        for check in summary.checks
        if check.verdict == "fail"
    ] or [each.limited_by + gap for each in summary.capacity if each.target == first.target and each.verdict == "fail"]
    if misses:
        return f"No setting met the SLO. The nearest, {first.target}, missed {' and '.join(misses)}. {tried}"
    return f"No setting was shown to meet the SLO. The nearest was {first.target}. {tried}"


def tables(tuning: Tuning) -> dict[str, Table]:
    return {
        "Simulated beside measured": _confirmed(tuning),
        "The frontier of latency and throughput, simulated": _frontier(tuning),
    }


def notes(tuning: Tuning) -> list[str]:
    cost = tuning.cost
    terms = [f"{value:.3g} for each {name.replace('_', ' ')}" for name, value in cost.cost_ms.items() if value > 1e-9]
    curve = f", with sequences to the power {cost.exponent:g}" if cost.exponent != 1 else ""
    return [
        f"The simulated cost, in ms: {', '.join(terms)}{curve}. It was fitted to {cost.batches:,} batches of up to "
        f"{cost.fitted_up_to['sequences']:.0f} sequences, with a median error of "
        f"{cost.held_out_error:.1%} on those held out.",
        f"{BEYOND} marks a simulated figure whose batches went beyond those fitted.",
    ][: 1 + any(BEYOND in cell for table in tables(tuning).values() for row in table.rows for cell in row)]


def handed_over(summary: Summary, manifest: Manifest) -> list[Handover]:
    best = summary.tuning and summary.tuning.best
    return [each for target in manifest.targets if target.label == best for each in handovers(target.settings)]


def _confirmed(tuning: Tuning) -> Table:
    names = list(dict.fromkeys(name for each in tuning.confirmed for name in each.measured))
    rows = [
        [
            each.target,
            *(
                cell
                for name in names
                for cell in (
                    _figure(name, each.predicted.get(name)) + BEYOND * each.extrapolated,
                    _figure(name, each.measured.get(name)),
                )
            ),
            each.verdict,
        ]
        for each in tuning.confirmed
    ]
    headers = [f"{name}\n{source}" for name in names for source in ("simulated", "measured")]
    return Table(["setting", *headers, "live"], rows).without_empty_columns()


def _frontier(tuning: Tuning) -> Table:
    shown = tuning.simulated_frontier[:: len(tuning.simulated_frontier) // MOST_ROWS + 1]
    rows = [
        [
            each.target,
            number(each.rate_rps),
            *(number(each.figures.get(name)) + BEYOND * each.extrapolated for name in ("latency.p50", "latency.p95")),
            number(each.figures["peak_rps"]) + BEYOND * each.peak_extrapolated,
        ]
        for each in shown
    ]
    headers = [f"simulated\n{name}" for name in ("at req/s", "p50 ms", "p95 ms", "peak req/s")]
    return Table(["setting", *headers], rows).without_empty_columns()


def _figure(name: str, value: float | None) -> str:
    if value is None:
        return MISSING
    return (
        f"{value:.2%}"
        if name.startswith("error_rate")
        else f"{number(value)}{' ms' if '.' in name.partition('[')[0] else '/s'}"
    )
