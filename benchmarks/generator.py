"""Measure the load generator's accuracy. It runs on one core, and `truth.py` on another. Linux only.

    python benchmarks/generator.py [EXPERIMENT...]

An error is the median that a tool reports minus the server's own median. Other tools run if they are on the PATH.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from peers import installed_peers
from runs import BENCH, Result, main

GENERATOR_CORE, SERVER_CORE = sorted(os.sched_getaffinity(0))[:2]
SECONDS = 8
PLAIN = "-p steady --api completions --output-tokens 1 --no-stream"
STREAMS = "-p steady --api completions --output-tokens 64"
WHOLE = "--warmup 0 --cooldown 0"
"""Without warm-up or cool-down, the server's own figures cover exactly the measured requests."""


@dataclass
class Run:
    result: Result
    truth: dict[str, Any]
    wall_s: float
    generator_mib: float
    bench_mib: float
    cpu_fraction: float

    def error_ms(self, metric: str) -> float:
        return float(self.result[f"{metric}_ms"]["p50"] - self.truth[f"{metric}_ms"])

    def is_wrong(self, metric: str) -> bool:
        return abs(self.error_ms(metric)) > max(5, 0.1 * self.truth[f"{metric}_ms"])

    @property
    def notes(self) -> str:
        codes = [each["code"] for each in self.result["problems"] if each["code"].startswith("generator")]
        return " ".join(dict.fromkeys(["valid" if self.result["valid"] else "INVALID", *codes, *self.result["errors"]]))


def on(core: int, command: list[str]) -> list[str]:
    return ["taskset", "-c", str(core), *command]


@contextmanager
def truth_server(ttft_ms: float, itl_ms: float = 10) -> Iterator[str]:
    command = [sys.executable, str(Path(__file__).with_name("truth.py")), str(ttft_ms), str(itl_ms)]
    with subprocess.Popen(on(SERVER_CORE, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        yield server.stdout.readline().strip()


@contextmanager
def competitors(count: int) -> Iterator[None]:
    """Run busy loops that compete for the generator's core, for two minutes at most."""
    spin = [sys.executable, "-c", "import time\nend = time.time() + 120\nwhile time.time() < end: pass"]
    with ExitStack() as stack:
        for _ in range(count):
            # Each gets its own session, because Linux may divide a core's time between sessions.
            process = stack.enter_context(subprocess.Popen(on(GENERATOR_CORE, spin), start_new_session=True))
            stack.callback(process.kill)
        yield


def truth_of(url: str) -> dict[str, Any]:
    return dict(httpx.get(f"{url}/truth", timeout=60, trust_env=False).json())


def bench(url: str, flags: str) -> Run:
    peaks_kib = {True: 0, False: 0}
    with tempfile.TemporaryDirectory() as out:
        started_s = time.monotonic()
        command = on(GENERATOR_CORE, [BENCH, "run", url, *shlex.split(flags), "--out", out])
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.Error, OSError, IndexError):
                    for each in (process, *process.children()):
                        status = Path(f"/proc/{each.pid}/status").read_text()
                        peaks_kib[each is process] = int(status.split("VmHWM:")[1].split()[0])
                with suppress(psutil.TimeoutExpired):
                    process.wait(0.5)
        wall_s = time.monotonic() - started_s
        [result] = json.loads(Path(out, "summary.json").read_text())["results"]
        [trial] = (json.loads(path.read_text()) for path in Path(out).glob("trials/*/trial.json"))
    return Run(
        result, truth_of(url), wall_s, peaks_kib[False] / 1024, peaks_kib[True] / 1024, trial["generator_cpu_fraction"]
    )


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def ladder(ttft_ms: float, flags: str, metric: str, rates: list[int]) -> None:
    row("asked", "arrived", f"true {metric}", "error", "send_lag p50", "p99", "CPU", "")
    for rate in rates:
        with truth_server(ttft_ms) as url:
            run = bench(url, f"{flags} --rate {rate} --duration {SECONDS} {WHOLE}")
        lag, truth = run.result["send_lag_ms"], run.truth
        figures = [f"{truth[f'{metric}_ms']:.2f}", f"{run.error_ms(metric):+.2f}", lag["p50"], f"{lag['p99']:.2f}"]
        row(rate, f"{truth['rps']:.0f}", *figures, f"{run.cpu_fraction:.0%}", run.notes)


def plain() -> None:
    ladder(5, PLAIN, "latency", [500, 5000, 7000, 8000, 9000, 10_000])


def streams() -> None:
    ladder(50, STREAMS, "ttft", [100, 500, 700, 800, 900, 1000])


def start_up() -> None:
    with truth_server(5) as url:
        beyond_s = [bench(url, f"{PLAIN} --rate 100 --warmup 1 --duration 1").wall_s - 2 for _ in range(5)]
    help_s = []
    for _ in range(9):
        started_s = time.monotonic()
        subprocess.run([BENCH, "--help"], stdout=subprocess.DEVNULL, check=True)
        help_s.append(time.monotonic() - started_s)
    for name, times_s in (("beyond warm-up and window", beyond_s), ("bench --help", help_s)):
        row(name, f"median {statistics.median(times_s):.2f} s", f"{min(times_s):.2f} to {max(times_s):.2f}")


def open_streams() -> None:
    row("asked", "open at once, as the server counts", "ttft error", "generator MiB", "")
    for count in (5000, 15_000):  # each stream lasts 10.05 s
        with truth_server(50, 1000) as url:
            run = bench(url, f"{STREAMS} --output-tokens 11 --rate {count / 9.8} --duration 14 {WHOLE}")
        row(count, run.truth["peak_in_flight"], f"{run.error_ms('ttft'):+.2f}", f"{run.generator_mib:.0f}", run.notes)


def memory() -> None:
    row("requests", "generator MiB", "bench MiB, with the analysis", "")
    for requests in (100_000, 1_000_000):
        with truth_server(5) as url:
            run = bench(url, f"{PLAIN} --rate 5000 --requests {requests}")
        row(run.result["requests"]["ok"], f"{run.generator_mib:.1f}", f"{run.bench_mib:.0f}", run.notes)


def soak() -> None:
    """Half an hour of 200 streams a second, with 200 tokens each."""
    with truth_server(50) as url:
        run = bench(url, f"{STREAMS} --output-tokens 200 --rate 200 --duration 30m {WHOLE} --slo 'ttft.p99<500ms'")
    row("ok", "arrived", "ttft error", "generator MiB", "bench MiB", "beyond the run", "")
    figures = [f"{run.generator_mib:.0f}", f"{run.bench_mib:.0f}", f"{run.wall_s - 1800:.0f} s", run.notes]
    row(run.result["requests"]["ok"], run.truth["requests"], f"{run.error_ms('ttft'):+.2f}", *figures)


def crowded() -> None:
    """Starve the generator of CPU. A median that is off by over 5 ms and 10% is wrong, and must never be `valid`."""
    row("competitors", "work", "rate", "ttft error", "latency error", "wrong", "")
    for count in (0, 1, 3, 8):
        for name, ttft_ms, itl_ms, flags, rates in (
            ("plain", 5, 0, PLAIN, (200, 4000, 30_000)),
            ("streams", 20, 2, STREAMS, (20, 200, 1500)),
        ):
            for rate in rates:
                with truth_server(ttft_ms, itl_ms) as url, competitors(count):
                    run = bench(url, f"{flags} --rate {rate} --duration {1 if rate == rates[-1] else 3} {WHOLE}")
                metrics = [metric for metric in ("ttft", "latency") if run.result[f"{metric}_ms"]]
                errors = [f"{run.error_ms(each):+.2f}" if each in metrics else "–" for each in ("ttft", "latency")]
                row(count, name, rate, *errors, any(map(run.is_wrong, metrics)), run.notes)


def ordinary() -> None:
    """Count how often a light run is marked invalid, both alone and with a busy loop on the generator's core."""
    row("competitors", "runs", "invalid", "with a caveat on p99", "largest ttft error")
    for count in (0, 1):
        runs = []
        with truth_server(20, 5) as url:
            for seed in range(20):
                with competitors(count):
                    runs.append(bench(url, f"-p steady --rate 100 --duration 3 --seed {seed} {WHOLE}"))
        counts = [sum(word in run.notes for run in runs) for word in ("INVALID", "hiccup")]
        row(count, len(runs), *counts, f"{max(run.error_ms('ttft') for run in runs):+.2f}")


def traces() -> None:
    """Time `bench profiles` on a trace of a million rows, including start-up."""
    layouts = {
        "azure.csv": ("TIMESTAMP,ContextTokens,GeneratedTokens\n", "2024-05-10 00:{0:02}:{1:02}.{2:07},{3},64\n"),
        "mooncake.jsonl": ("", '{{"timestamp": {4}, "input_length": {3}, "output_length": 64, "hash_ids": {5}}}\n'),
    }
    for name, (header, layout) in layouts.items():
        with tempfile.TemporaryDirectory() as folder:
            rows = (
                layout.format(
                    n // 60_000, n // 1000 % 60, n % 1000 * 10_000, 1 + n % 5000, n // 10 * 3000, list(range(n, n + 10))
                )
                for n in range(10**6)
            )
            Path(folder, name).write_text(header + "".join(rows))
            started_s = time.monotonic()
            subprocess.run([BENCH, "profiles", name], cwd=folder, stdout=subprocess.DEVNULL, check=True)
            row(name, f"{time.monotonic() - started_s:.1f} s")


def peers() -> None:
    """A tool that sends under 80% of a rate is not asked for a higher one."""
    row("tool", "work", "asked", "arrived", "error", "times our error", "beyond the run")
    for streamed, ttft_ms, rates in ((True, 50, (20, 100, 300)), (False, 5, (300, 1000, 5000))):
        work, metric = ("streams", "ttft") if streamed else ("plain", "latency")
        fell_behind = set()
        for rate in rates:
            with truth_server(ttft_ms) as url:
                run = bench(url, f"{STREAMS if streamed else PLAIN} --rate {rate} --duration {SECONDS} {WHOLE}")
                figures = [
                    f"{run.truth['rps']:.0f}",
                    f"{run.error_ms(metric):+.2f}",
                    1,
                    f"{run.wall_s - SECONDS:.0f} s",
                ]
                row("batchlens", work, rate, *figures)
                for peer in [each for each in installed_peers(streamed) if each.name not in fell_behind]:
                    with tempfile.TemporaryDirectory() as out:
                        started_s = time.monotonic()
                        command = on(GENERATOR_CORE, peer.command(url, rate, SECONDS, streamed))
                        subprocess.run(command, cwd=out, capture_output=True, check=True, timeout=600)
                        beyond_s, truth = time.monotonic() - started_s - SECONDS, truth_of(url)
                        error_ms = peer.median_ms(Path(out), streamed) - truth[f"{metric}_ms"]
                    figures = [f"{error_ms:+.2f}", f"{error_ms / run.error_ms(metric):.0f}", f"{beyond_s:.0f} s"]
                    row(peer.name, work, rate, f"{truth['rps']:.0f}", *figures)
                    if truth["rps"] < 0.8 * rate:
                        fell_behind.add(peer.name)


if __name__ == "__main__":
    os.sched_setaffinity(0, {GENERATOR_CORE, SERVER_CORE})
    main(
        {
            each.__name__: each
            for each in (plain, streams, start_up, open_streams, memory, soak, crowded, ordinary, traces, peers)
        }
    )
