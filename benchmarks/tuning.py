"""How near the simulator comes to a formula and to live runs, and how good and quick the picks of `bench tune` are."""

import dataclasses
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from runs import main, summary

import harness
from harness.analysis.verdicts.tuning import SHOWN, figures_of
from harness.experiment.progress import Progress
from harness.experiment.tune import Tune
from harness.results.folder import ResultsFolder
from harness.tuning.simulated import Simulated
from targets.settings import parse_setup
from targets.simulator import Arrival, ModelTraits, simulate

EXAMPLE = "--model synthetic -p steady --rate 400 --no-stream --slo 'latency.p95<40ms'"
GANGS = [
    f"dynamic:max_batch_size={size},max_wait_ms={wait}"
    for size, wait in ((2, 0), (4, 2), (4, 20), (8, 0), (8, 10), (12, 5))
]
STEPS = [
    f"continuous:max_num_seqs={seqs},max_num_batched_tokens={tokens},chunked_prefill={chunked}"
    for seqs, tokens, chunked in (
        *((2, 2048, "true"), (4, 64, "true"), (4, 256, "false"), (8, 128, "true")),
        *((8, 2048, "false"), (16, 64, "true"), (16, 512, "true"), (24, 256, "false")),
    )
]
GROUPS = (
    ("tiny-encoder", "mixed-length", GANGS),
    ("tiny-decoder", "steady", GANGS),
    ("tiny-decoder", "mixed-length", STEPS),
)


def formula() -> None:
    [deployment] = parse_setup("none", "synthetic").models.values()
    traits = ModelTraits(kind="one-step", max_context_tokens=9, vocabulary_size=1, device="")
    for load in (0.3, 0.5, 0.7):
        times_s = np.random.default_rng(0).exponential(0.01 / load, 300_000).cumsum().tolist()
        visits = simulate(deployment, traits, (Arrival(at_s, 1, 1) for at_s in times_s), lambda _: 0.01).visits
        mean_ms = np.mean([(each.last_output_s or 0) - each.arrived_s for each in visits]) * 1000
        print(f"M/D/1 at {load:.0%}: {mean_ms:.3f} ms, against {10 + 5 * load / (1 - load):.3f}", flush=True)


def accuracy() -> None:
    """Each setting runs twice live, and once in simulation, all on one schedule."""
    errors, spreads, loads = [], [], itertools.cycle((0.3, 0.5, 0.7))
    for model, profile, settings in GROUPS:
        mode, _, keys = settings[0].partition(":")
        asked: Any = {"model": model, "profile": profile, "slo": "latency.p95<1s", "load": 0.5}
        tune = Tune([mode], asked | {"vary": f"{keys.partition('=')[0]}=1,32"}, Progress())
        with tempfile.TemporaryDirectory() as folder:
            tune.experiment.begin(ResultsFolder.create(Path(folder), ""))
            cost = tune.calibrate()
        print(
            f"\n{model}, {profile}: {cost.batches} batches, {cost.held_out_error:.1%} held out, {cost.cost_ms}",
            flush=True,
        )
        for setting, load in zip(settings, loads, strict=False):
            with tempfile.TemporaryDirectory() as folder:
                outcome = harness.compare(
                    setting, setting, model=model, profile=profile, load=load, rounds=1, duration=4, out=folder
                )
                trials = [each.read() for each in ResultsFolder(outcome.folder).finished_trials()]
            rounds, peaks = (
                [each for each in trials if each.info.kind == "round"],
                [each.peak_rps for each in outcome.summary.results],
            )
            live = np.array(
                [[*figures_of(SHOWN, [each], []).values(), peak] for each, peak in zip(rounds, peaks, strict=True)],
                float,
            )
            [deployment] = parse_setup(setting, model).models.values()
            workload = tune.experiment.workload_at(rounds[0].info.rate_rps or 0, profile)
            workload = dataclasses.replace(workload, timing=rounds[0].info.timing)
            latencies = figures_of(
                SHOWN, [Simulated(deployment, cost, workload, workload.schedule(0, 1), 0).trial()], []
            )
            simulated = np.array(
                [*latencies.values(), tune.simulator(cost).peak(setting, deployment, workload)[0]], float
            )
            errors.append(np.abs(simulated / np.sqrt(live.prod(axis=0)) - 1))
            spreads.append(live.max(axis=0) / live.min(axis=0) - 1)
            print(f"{setting} at {load:.0%}: simulated {simulated.round(1)}, live {live.round(1).tolist()}", flush=True)
    print("\n| | p50 | p95 | peak |\n|---|---|---|---|")
    for name, values in (("error", errors), ("live against live", spreads)):
        cells = [f"{np.median(column):.1%}, at worst {column.max():.0%}" for column in np.array(values).T]
        print(f"| {name} | {' | '.join(cells)} |")


def tuned(line: str) -> str:
    began_s, found = time.monotonic(), summary(f"tune {line}")["tuning"]
    print(
        f"{found['simulated']} settings in {found['simulation_s']:.1f} s, "
        f"{time.monotonic() - began_s:.0f} s in all: {found['best']}"
    )
    print(found["cost"] | {"noise": "...", "overhead_ms": np.mean(found["cost"]["overhead_ms"])})
    for each in found["confirmed"]:
        print(each, flush=True)
    return str(found["best"])


def example() -> None:
    print(summary(f"run {tuned(f'dynamic {EXAMPLE}')} {EXAMPLE} --seed 1")["checks"])


def grid() -> None:
    line = (
        f"dynamic {EXAMPLE} --vary max_batch_size=3,4,6,8,12,16 --vary max_wait_ms=0,2,5,10 --duration 3 --warmup 0.3"
    )
    pick, results = tuned(line), summary(f"compare {line} --rounds 2 --seed 1")["results"]
    tails_ms = {each["target"]: each["latency_ms"]["p95"] for each in results}
    print(
        sorted(tails_ms.items(), key=lambda each: each[1]),
        f"the pick is {tails_ms[pick] / min(tails_ms.values()) - 1:.1%} above the best",
    )


def triton() -> None:
    """After `make test-servers`."""
    os.environ["PATH"] = f"{Path('.servers/triton/bin').absolute()}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib"
    space = "--vary batch=1,2,4,8,16,32 --vary delay_us=0,1000,2000,5000,10000,20000"
    tuned(
        f"tests/servers/triton.toml:delay_us=20000 {space} -p steady --rate 200 --duration 3 --slo 'latency.p95<35ms'"
    )


if __name__ == "__main__":
    main({"formula": formula, "accuracy": accuracy, "example": example, "grid": grid, "triton": triton})
