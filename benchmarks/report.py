"""Measure how report generation scales with requests, and how much each finding's advice helps a live server."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from runs import BENCH, main, summary

from harness.store.folder import TABLES, ResultsFolder
from harness.store.records import Manifest, ProfileInfo, TargetInfo, TrialInfo
from harness.store.tables import schema_of
from harness.traffic.timing import Timing

BATCH_SIZE, STEP_S, RATE_RPS = 16, 0.0005, 1000


def write_trial(path: Path, count: int, tokens: int) -> None:
    """Write a trial of streamed requests in static batches, so the batch log names each request `tokens` times."""
    rng, ids = np.random.default_rng(0), pa.array([f"5f3a9c01-{number}" for number in range(count)])
    due_s = rng.exponential(1 / RATE_RPS, count).cumsum() - 1
    batch_s = np.arange(count // BATCH_SIZE) * tokens * STEP_S * 1.1
    start_s = np.maximum.accumulate(due_s[BATCH_SIZE - 1 :: BATCH_SIZE] + 0.0002 - batch_s) + batch_s
    steps_s = (
        start_s[:, None] + rng.uniform(0.9, 1.1, (len(start_s), tokens + 1)).cumsum(axis=1) * STEP_S - 0.9 * STEP_S
    )
    steps_s = np.minimum(steps_s, np.r_[start_s[1:], np.inf][:, None])
    first_s, last_s = (steps_s[:, column].repeat(BATCH_SIZE) + 0.0002 for column in (1, -1))
    timing = Timing(1, float(due_s[-1]) - 1, 1)
    gaps_ms = np.diff(steps_s[:, 1:]).repeat(BATCH_SIZE, axis=0).ravel() * 1000
    members = np.arange(count).reshape(-1, BATCH_SIZE).repeat(tokens, axis=0).ravel()
    columns = {
        "requests": {
            "id": ids,
            "phase": np.where(due_s < 0, "warmup", np.where(due_s < timing.duration_s, "measured", "cooldown")),
            "length_class": np.where(rng.random(count) < 0.1, "long", "short"),
            "itl_ms": pa.ListArray.from_arrays(np.arange(count + 1) * (tokens - 1), gaps_ms),
            **{"model": "synthetic", "due_s": due_s, "sent_s": due_s + 0.00005, "first_output_s": first_s},
            **{
                "last_output_s": last_s,
                "ended_s": last_s,
                "first_read_lag_ms": 0,
                "last_read_lag_ms": 0,
                "late_gaps": 0,
            },
            **dict.fromkeys(["chunks", "output_tokens", "requested_output_tokens"], tokens),
            **dict.fromkeys(["prompt_tokens", "requested_prompt_tokens"], 32),
        },
        "batches": {
            "start_s": steps_s[:, :-1].ravel(),
            "end_s": steps_s[:, 1:].ravel(),
            "requests": pa.ListArray.from_arrays(np.arange(0, len(members) + 1, BATCH_SIZE), ids.take(members)),
            **{"model": "synthetic", "trigger": "full", "queue_depth": 1, "kv_used_fraction": 0.1},
            **dict.fromkeys(["max_size", "computed_tokens", "useful_tokens", "generated_tokens"], BATCH_SIZE),
            **dict.fromkeys(["worker", "idle_slots", "recomputed_tokens", "preemptions"], 0),
        },
        "visits": {
            "id": ids,
            "arrived_s": due_s + 0.0002,
            "last_output_s": last_s - 0.0002,
            "worker": 0,
            "outcome": "ok",
        },
    }
    results = ResultsFolder.create(path, "run")
    targets, profiles = [TargetInfo(label="a", settings={})], [ProfileInfo(name="p", settings={})]
    results.write_manifest(
        Manifest(command="run", created="", targets=targets, profiles=profiles, settings={}, versions={}, machine={})
    )
    folder = results.new_trial("a")
    for name, given in columns.items():
        schema, rows = schema_of(TABLES[name]), len(next(iter(given.values())))
        arrays = [
            each if hasattr(each, "__len__") and not isinstance(each, str) else [each] * rows
            for each in map(given.get, schema.names)
        ]
        pyarrow.parquet.write_table(
            pa.table(arrays, schema=schema), folder.path / f"{name}.parquet", compression="zstd", row_group_size=2**16
        )
    unknown = dict.fromkeys(["device", "concurrency", "spikes", "target_exit_code"])
    known = {
        "role": "measured",
        "round": 1,
        "started_unix_s": 0,
        "rate_rps": RATE_RPS,
        "generator_cpu_fraction": 0.5,
        "telemetry_gaps": [],
    }
    folder.write_info(
        TrialInfo(
            target="a", profile="p", model="synthetic", timing=timing, expected_requests=count, **known, **unknown
        )
    )


def scale() -> None:
    print("\n| requests | tokens each | seconds | µs a request | peak GB | page MB |\n|---|---|---|---|---|---|")
    for count, tokens in ((250_000, 16), (500_000, 16), (1_000_000, 16), (1_000_000, 1)):
        with tempfile.TemporaryDirectory() as folder:
            # Write it in a separate process, because a child's peak memory starts from its parent's.
            writing = f"import pathlib, report; report.write_trial(pathlib.Path({folder!r}), {count}, {tokens})"
            subprocess.run([sys.executable, "-c", writing], cwd=Path(__file__).parent, check=True)
            began_s, child = time.monotonic(), subprocess.Popen([BENCH, "report", folder], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            took_s, page_mb = time.monotonic() - began_s, Path(folder, "report.html").stat().st_size / 1e6
            assert status == 0
            print(
                f"| {count:,} | {tokens} | {took_s:.1f} | {took_s / count * 1e6:.0f} | "
                f"{usage.ru_maxrss * 1024 / 1e9:.2f} | {page_mb:.1f} |",
                flush=True,
            )


def advice() -> None:
    waiting, shared = "dynamic:max_batch_size=64,max_wait_ms=", "examples/setups/shared-queue.toml"
    for code, line in {
        "needless_wait": f"{waiting}100 {waiting}0 --model synthetic --rate 10",
        "unbatched_queue": "none dynamic --model synthetic --rate 185",
        "batches_at_cap": "dynamic:max_batch_size=2 dynamic:max_batch_size=16 --model synthetic --rate 350",
        "head_of_line": f"{shared} {shared}:queues=pools -p two-models",
        "padding": "dynamic bucketed --model tiny-encoder --rate 120",
        "idle_slots": "dynamic continuous --rate 45",
    }.items():
        found = summary(f"compare {line} --duration 5 --rounds 3")
        tail = found["results"][0]["tail_ms"]
        print(
            f"{code}: the tail is mostly {max(tail, key=tail.get)}",
            [(each["target"], each["code"]) for each in found["findings"]],
        )
        for each in found["comparisons"]:
            if each["metric"].startswith("latency") and each["low"]:
                print(f"  {each['metric']} {each['ratio']:.2f} ({each['low']:.2f} to {each['high']:.2f})", flush=True)


if __name__ == "__main__":
    main({"scale": scale, "advice": advice})
