"""Measure how often the gate and the capacity search decide, and how long they take, on live servers."""

import json
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from runs import BENCH, main
from scipy.optimize import brentq

from harness.analysis.digest import Digest
from harness.analysis.join import split_latencies
from harness.store.folder import ResultsFolder

SLOW = f"{Path(__file__).with_name('slow_policy.py')}:Slow:extra="
SERVERS, MAKE_GGUF = (Path(__file__).parent.parent / each for each in (".servers", "tests/servers/make_gguf.py"))
LLAMA_FLAGS = "--model {model} --host 127.0.0.1 --port {port} --threads 1 --parallel 4 --ctx-size 8192 --cache-ram 0"
PRODUCTION = {"fixed_ms": 20, "per_item_ms": 0.25, "per_token_ms": 0.08}
PRODUCTION_TRAFFIC = "--prompt-tokens 1000-2000 --output-tokens 200-400"
CHANGES = {
    "the same": {},
    "steps 20% slower": {"fixed_ms": 24, "per_item_ms": 0.3},
    "prefill 30% slower": {"per_token_ms": 0.104},
    "slower only in large batches": {"fixed_ms": 19.75, "per_item_ms": 0.5},
    "too few slots": {"max_num_seqs": 12},
}
SERVER, LIMIT_MS = "none:model=synthetic,fixed_ms=10,per_item_ms=0", 20


def live(line: str, seed: int, title: str = "") -> tuple[dict[str, Any], Path]:
    began_s, out = time.monotonic(), Path(tempfile.mkdtemp(prefix="verdicts-"))
    command = [BENCH, *shlex.split(line), "--seed", str(seed), "--json", "--out", str(out)]
    done = subprocess.run(command, capture_output=True, text=True)
    summary: dict[str, Any] = json.loads(done.stdout or "{}")
    checks = "; ".join(
        f"{each['rule']} {each['verdict']} " + " ".join(f"{each[key] or 0:.3f}" for key in ("value", "low", "high"))
        for each in summary.get("checks", [])
    )
    took_s = time.monotonic() - began_s
    print(f"{title}{summary.get('verdict') if summary else done.stderr}, {took_s:.0f} s, {out}: {checks}", flush=True)
    return summary, out


def gates(extra: float, repeats: int, flags: str = "") -> None:
    for seed in range(1, repeats + 1):
        live(f"gate {SLOW}0 {SLOW}{extra} {flags}", seed)


@contextmanager
def llama_server(layers: int) -> Iterator[str]:
    """Run a model of random weights on one thread. `make test-servers` installs what this needs."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as reserved:
        model, port = f"{folder}/model.gguf", reserved.getsockname()[1]
        reserved.close()
        subprocess.run([SERVERS / "triton/bin/python", MAKE_GGUF, model, str(layers)], check=True)
        command = [str(SERVERS / "llama/bin/llama-server"), *shlex.split(LLAMA_FLAGS.format(model=model, port=port))]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                time.sleep(3)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def llama(layers: int) -> None:
    """Each gate gets new processes, so that their own speeds are part of the noise."""
    for seed in range(1, 11):
        with llama_server(5) as baseline, llama_server(layers) as candidate:
            live(f"gate {baseline} {candidate} --rate 8", seed)


@contextmanager
def production_server(changes: dict[str, float]) -> Iterator[str]:
    keys = ",".join(f"{key}={value}" for key, value in (PRODUCTION | changes).items())
    command = [BENCH, "serve", f"continuous:model=synthetic-decoder,{keys}", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def production() -> None:
    """These servers only sleep, so the gates run side by side."""

    def gate(change: str) -> None:
        with production_server({}) as baseline, production_server(CHANGES[change]) as candidate:
            _, folder = live(f"gate {baseline} {candidate} --rate 2 {PRODUCTION_TRAFFIC}", 1, f"{change}: ")
        print(f"    {(folder / 'summary.md').read_text().partition('|')[0]}", flush=True)

    with ThreadPoolExecutor(len(CHANGES)) as pool:
        list(pool.map(gate, CHANGES))


def slow_start() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        command = json.dumps(["sh", "-c", f"sleep 15; exec {BENCH} serve dynamic:model=synthetic --port {{port}}"])
        print(f"url = 'http://127.0.0.1:{{port}}'\n[start]\ncommand = {command}", file=file, flush=True)
        for line in (f"run {file.name} --slo latency.p95<100ms", f"gate {file.name} {file.name}"):
            print(f"    {live(f'{line} --rate 100', 1)[0]['design']['starts']} starts", flush=True)


def true_capacity_rps(folder: Path) -> float:
    """Solve the Pollaczek-Khinchine formula with the call times and the HTTP cost that the run measured."""
    digests = [Digest.of(each) for each in ResultsFolder(folder).read_trials().values()]
    measured = [each for each in digests if each.info.role == "measured"]
    calls_ms = pd.concat(1000 * (each.batches.end_s - each.batches.start_s) for each in measured)
    mean_ms, square_ms2 = calls_ms.mean(), (calls_ms**2).mean()
    split = pd.concat(map(split_latencies, measured))
    http_ms = (split.send_lag + split.transport + split.fill_wait).mean()

    def latency_ms(per_ms: float) -> float:
        return float(http_ms + mean_ms + per_ms * square_ms2 / 2 / (1 - per_ms * mean_ms))

    return 1000 * float(brentq(lambda per_ms: latency_ms(per_ms) - LIMIT_MS, 0, 0.999 / mean_ms))


def capacity() -> None:
    for seed in range(1, 11):
        summary, folder = live(f"capacity {SERVER} --slo 'latency.mean<{LIMIT_MS}ms'", seed)
        [found], true_rps = summary["capacity"], true_capacity_rps(folder)
        ratio = (found["max_rps"] or 0) / true_rps
        print(f"    {found['max_rps']} to {found['upper_rps']}, for a true {true_rps:.1f}: {ratio:.1%}", flush=True)


if __name__ == "__main__":
    main(
        {
            "unchanged": partial(gates, 0, 20),
            "slower": partial(gates, 0.25, 10),
            "slightly-slower": partial(gates, 0.1, 10, "--tolerance cost=5%"),
            "llama-unchanged": partial(llama, 5),
            "llama-slower": partial(llama, 6),
            "production": production,
            "slow-start": slow_start,
            "capacity": capacity,
        }
    )
