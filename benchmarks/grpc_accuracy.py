"""Measure the gRPC transport's accuracy. The client runs on one core, and the server on another. Linux only.

    python benchmarks/grpc_accuracy.py [EXPERIMENT...]

`in_turns` and `at_once` need the servers that `make test-all-servers` installs.
"""

import csv
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from generator import GENERATOR_CORE, SECONDS, SERVER_CORE, WHOLE, on, row
from runs import BENCH, Result, main

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.real_servers import SERVERS, triton

HERE = Path(__file__).parent


def bench(url: str, flags: str) -> Result:
    with tempfile.TemporaryDirectory() as out:
        command = on(GENERATOR_CORE, [BENCH, "run", url, "-p", "steady", *shlex.split(flags), "--out", out])
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        [result] = json.loads(Path(out, "summary.json").read_text())["results"]
        [trial] = (json.loads(path.read_text()) for path in Path(out).glob("trials/*/trial.json"))
    return dict(result, cpu_fraction=trial["generator_cpu_fraction"])


def measure(client: str, url: str, rate: int) -> tuple[float, float, str]:
    """Return the median latency in ms, the share of a core, and whether `bench` held its result to be valid."""
    if client == "bench":
        result = bench(url, f"--rate {rate} --duration {SECONDS} {WHOLE}")
        return result["latency_ms"]["p50"], result["cpu_fraction"], "valid" if result["valid"] else "INVALID"
    command = [sys.executable, str(HERE / "grpc_libraries.py"), client, url, str(rate), str(SECONDS)]
    figures = json.loads(subprocess.run(on(GENERATOR_CORE, command), stdout=subprocess.PIPE, timeout=90).stdout)
    return figures["latency_ms"], figures["cpu_fraction"], ""


def libraries() -> None:
    row("client", "rate", "true median", "error", "CPU", "")
    command = on(SERVER_CORE, [sys.executable, str(HERE / "grpc_truth.py"), "5"])
    for rate in (500, 2000, 4000):
        for client in ("bench", "h2", "grpcio"):
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
                median_ms, cpu_fraction, notes = measure(client, server.stdout.readline().strip(), rate)
                true_ms = json.loads(server.communicate("\n")[0])["latency_ms"]
            row(client, rate, f"{true_ms:.2f}", f"{median_ms - true_ms:+.2f}", f"{cpu_fraction:.0%}", notes)


def with_perf_analyzer(url: str, flag: str, value: int) -> tuple[float, float]:
    """Return the requests a second, and the median latency in ms."""
    [runtime] = SERVERS.glob("perf-analyzer/lib/*/site-packages/nvidia/cuda_runtime/lib")
    protocol, _, address = url.partition("://")
    pace = (
        "--concurrency-range"
        if flag == "concurrency"
        else "--async --request-distribution poisson --request-rate-range"
    )
    with tempfile.NamedTemporaryFile("r") as table:
        flags = f"-m toy -i {protocol} -u {address} {pace} {value} -p 2500 -s 999 -f {table.name}"
        command = on(GENERATOR_CORE, [str(SERVERS / "perf-analyzer/bin/perf_analyzer"), *flags.split()])
        subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": str(runtime)}, capture_output=True, check=True)
        figures = next(csv.DictReader(table))
    return float(figures["Inferences/Second"]), float(figures["p50 latency"]) / 1000


def with_bench(url: str, flag: str, value: int) -> tuple[float, float]:
    result = bench(url, f"--api kserve-binary --model toy --{flag} {value} --duration {SECONDS}")
    return result["throughput_rps"], result["latency_ms"]["p50"]


def served(url: str) -> np.ndarray:
    [model] = httpx.get(f"{url}/v2/models/toy/stats", trust_env=False).json()["model_stats"]
    return np.array([model["inference_count"], model["execution_count"]])


def beside_perf_analyzer() -> None:
    """Each figure is a mean of two runs, in the order bench, perf_analyzer, perf_analyzer, bench."""
    row("protocol", "load", "req/s", "theirs", "median ms", "theirs", "Triton's mean batch", "under theirs")
    with triton() as urls:
        for load in (("rate", 200), ("concurrency", 1), ("concurrency", 8), ("concurrency", 32)):
            for url in (urls.grpc, urls.http):
                runs = []
                for tool in (with_bench, with_perf_analyzer, with_perf_analyzer, with_bench):
                    before = served(urls.http)
                    runs.append([*tool(url, *load), np.divide(*served(urls.http) - before)])
                sides = np.mean(runs[::3], axis=0), np.mean(runs[1:3], axis=0)
                row(url[:4], f"{load[0]} {load[1]}", *(f"{each:.4g}" for each in np.ravel(sides, order="F")))


def at_once_with_perf_analyzer() -> None:
    """Each tool sends half of the load, so both meet the same batches and the same noise."""
    row("protocol", "load of each", "req/s", "theirs", "median ms", "theirs")
    with triton() as urls, ThreadPoolExecutor() as pool:
        for load in (("rate", 75), ("concurrency", 4), ("concurrency", 16)):
            for url in (urls.grpc, urls.http):
                ours = pool.submit(with_bench, url, *load)
                time.sleep(2)  # `bench` takes this long to start its load.
                theirs = with_perf_analyzer(url, *load)
                row(
                    url[:4], f"{load[0]} {load[1]}", *(f"{each:.4g}" for each in np.ravel([ours.result(), theirs], "F"))
                )


if __name__ == "__main__":
    main({"libraries": libraries, "in_turns": beside_perf_analyzer, "at_once": at_once_with_perf_analyzer})
