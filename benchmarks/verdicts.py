"""Measure how often the gate, the SLO check and the capacity search are right, on simulated queues and live."""

import json
import math
import shlex
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from runs import BENCH, main
from scipy.optimize import brentq

from harness.analysis.comparison import Sides
from harness.analysis.metric import Sample
from harness.analysis.verdicts import clauses
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.rules import Tolerance, parse_clause, parse_tolerance
from harness.analysis.verdicts.tolerances import judge, should_extend

SEEDS, ROUNDS, WARM_UP = range(1000), 5, 0.1
SERVER = "none:model=synthetic,fixed_ms=10,per_item_ms=0"


@dataclass(frozen=True)
class Queue:
    """One server, with Poisson arrivals and a mean service time of 10 ms at a slowness of 1."""

    name: str
    utilisation: float
    requests: int
    noise: float = 0
    """The standard deviation of the machine's speed, from trial to trial."""
    slowness: float = 1

    def latencies_ms(self, schedule: np.random.Generator, machine: np.random.Generator) -> Sample:
        count = round(self.requests * (1 + WARM_UP))
        gaps_ms = schedule.exponential(10 / self.utilisation, count)
        work_ms = schedule.exponential(10, count) if self.name == "M/M/1" else np.full(count, 10.0)
        work_ms = work_ms * self.slowness * math.exp(self.noise * machine.standard_normal())
        walk_ms = np.r_[0, np.cumsum(work_ms[:-1] - gaps_ms[1:])]  # Lindley's recursion
        return np.asarray((walk_ms - np.minimum.accumulate(walk_ms) + work_ms)[-self.requests :])


def pairs(baseline: Queue, candidate: Queue, seed: int, rounds: int) -> Sides:
    machine = np.random.default_rng([seed, 0])
    sides = [
        [queue.latencies_ms(np.random.default_rng([seed, number]), machine) for number in range(1, rounds + 1)]
        for queue in (baseline, candidate)
    ]
    return Sides(*sides)


def simulated_gate(tolerances: list[Tolerance], sides: Sides) -> str:
    """Return the verdict that `bench gate` would give, including its error-rate check and its one extension."""
    errors = parse_tolerance("error_rate=1%")
    for rounds in (ROUNDS, 2 * ROUNDS):
        seen = Sides(sides.baseline[:rounds], sides.candidate[:rounds])
        clean = [np.zeros(len(each)) for each in seen.baseline]
        cases = [*((each, seen) for each in tolerances), (errors, Sides(clean, clean))]
        checks = [judge(tolerance, samples, len(cases), analyses=2) for tolerance, samples in cases]
        if not should_extend(checks):
            break
    return str(worst(check.verdict for check in checks))


def slowed(queue: Queue, tolerances: list[Tolerance], multiple: float) -> Queue:
    """Slow the queue until the metric that moves most, relative to its tolerance, rises by `multiple` tolerances."""

    def excess(slowness: float) -> float:
        sides = pairs(queue, replace(queue, slowness=slowness), 10**6, 1500)
        quiet = pairs(queue, queue, 10**6, 1500)  # This draws the same noise, so the noise cancels.
        ratios = [np.log(sides.values(each.metric)[1] / quiet.values(each.metric)[1]).mean() for each in tolerances]
        return float(
            max(math.expm1(ratio) / each.fraction for ratio, each in zip(ratios, tolerances, strict=True)) - multiple
        )

    return replace(queue, slowness=brentq(excess, 1, 1.6, xtol=1e-4)) if multiple else queue


def shares(verdicts: Iterable[str]) -> dict[str, float]:
    counts = Counter(verdicts)
    return {verdict: counts[verdict] / len(SEEDS) for verdict in ("pass", "inconclusive", "fail")}


def simulated_gates() -> None:
    print("\n| queue | noise | tolerances | no change: fail, pass | at the tolerance | 1.5× it | 2×: fail | 3× |")
    print("|---" * 8 + "|")
    for queue, texts in (
        (Queue("M/D/1", 0.5, 250, 0.01), ["latency.p50=10%"]),
        (Queue("M/M/1", 0.6, 400, 0.01), ["latency.p50=10%", "latency.p95=25%"]),
        (Queue("M/M/1", 0.6, 400, 0.03), ["latency.p50=10%", "latency.p95=25%"]),
        (Queue("M/M/1", 0.6, 2000, 0.03), ["latency.p99=25%"]),
    ):
        tolerances, cells = list(map(parse_tolerance, texts)), []
        for multiple in (0, 1, 1.5, 2, 3):
            candidate = slowed(queue, tolerances, multiple)
            found = shares(simulated_gate(tolerances, pairs(queue, candidate, seed, 2 * ROUNDS)) for seed in SEEDS)
            cells.append(f"{found['fail']:.1%}" + (f", {found['pass']:.1%}" if multiple <= 1.5 else ""))
        setting = f"{queue.name} at {queue.utilisation:.0%}, {queue.requests:,} a trial | {queue.noise:.0%}"
        print(f"| {setting} | {', '.join(texts)} | {' | '.join(cells)} |", flush=True)


def simulated_slos() -> None:
    print("\n| utilisation | requests a trial | percentile | true limit: pass, fail | 25% above: pass | 50% |")
    print("|---" * 6 + "|")
    for utilisation, requests, percent in (
        (0.5, 400, 99),
        (0.7, 400, 99),
        (0.9, 400, 99),
        (0.5, 5000, 99),
        (0.7, 5000, 99),
        (0.9, 5000, 99),
        (0.9, 400, 95),
        (0.7, 400, 50),
    ):
        queue, cells = Queue("M/M/1", utilisation, requests), []
        true_ms = -math.log(1 - percent / 100) * 10 / (1 - utilisation)  # M/M/1 latency is exponentially distributed.
        for factor in (1, 1.25, 1.5):
            clause = parse_clause(f"latency.p{percent}<{factor * true_ms:.4f}ms")
            found = shares(clauses.judge(clause, pairs(queue, queue, seed, ROUNDS).baseline).verdict for seed in SEEDS)
            cells.append(f"{found['pass']:.1%}" + (f", {found['fail']:.1%}" if factor == 1 else ""))
        print(f"| {utilisation:.0%} | {requests:,} | p{percent} | {' | '.join(cells)} |", flush=True)


def live(line: str, repeats: int) -> None:
    print(f"\n    bench {line} --seed N", flush=True)
    for seed in range(1, repeats + 1):
        began_s, out = time.monotonic(), Path(tempfile.mkdtemp(prefix="verdicts-"))
        command = [BENCH, *shlex.split(line), "--seed", str(seed), "--json", "--out", str(out)]
        done = subprocess.run(command, capture_output=True, text=True)
        summary: dict[str, Any] = json.loads(done.stdout or "{}")
        found = [f"{each['max_rps']} a second" for each in summary.get("capacity", [])]
        for check in summary.get("checks", []):
            figures = " ".join(f"{check[key] or 0:.3f}" for key in ("value", "low", "high"))
            found.append(f"{check['rule']} {check['verdict']} {figures} in {check['rounds']}")
        print(
            f"{summary.get('verdict') or done.stderr}, {time.monotonic() - began_s:.0f} s, {out}: {'; '.join(found)}",
            flush=True,
        )


def against(candidate: str, repeats: int) -> Callable[[], None]:
    return lambda: live(f"gate {SERVER} {candidate} --rate 50 --tolerance latency.p50=10%", repeats)


if __name__ == "__main__":
    main(
        {
            "simulated-gates": simulated_gates,
            "simulated-slos": simulated_slos,
            "unchanged": against(SERVER, 20),
            "slower": against(SERVER.replace("=10", "=12"), 10),
            "shedding": against(f"{SERVER},queue_timeout_ms=5", 1),
            "torch": lambda: live("gate continuous continuous", 5),
            "capacity": lambda: live(f"capacity {SERVER} --slo 'latency.mean<20ms'", 1),
        }
    )
