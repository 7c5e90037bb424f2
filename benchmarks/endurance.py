"""Check memory use and request accounting under a heavy overload and through a long run."""

import json
import random
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice

import httpx
import psutil
from runs import BENCH, bench, main

PARTS = {"harness.generator": "generator", "targets.server": "front", "targets.engine": "engine"}


@contextmanager
def serving(mode: str) -> Iterator[tuple[str, psutil.Process]]:
    with subprocess.Popen([BENCH, "serve", mode, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip(), psutil.Process(server.pid)
        finally:
            server.terminate()


def disconnects(duration_s: float = 300) -> None:
    """Run 32 clients that hang up in mid-stream, beside 24 that stay."""
    with serving("continuous") as (url, _), ThreadPoolExecutor(32) as pool:
        until_s = time.monotonic() + duration_s
        leaving = [pool.submit(hang_up_until, url, until_s, random.Random(seed)) for seed in range(32)]
        [result] = bench(f"run {url} -p steady --concurrency 24 --warmup 0 --duration {duration_s}")
        print(result["requests"], result["errors"], f"beside {sum(each.result() for each in leaving):,} disconnects")


def hang_up_until(url: str, until_s: float, rng: random.Random) -> int:
    body, count = {"model": "tiny-decoder", "prompt": "a b c", "max_tokens": 200, "stream": True, "ignore_eos": True}, 0
    with httpx.Client(verify=False, trust_env=False, timeout=60) as client:
        while time.monotonic() < until_s:
            with client.stream("POST", f"{url}/v1/completions", json=body) as response:
                count += bool(list(islice(response.raise_for_status().iter_raw(), rng.randint(1, 6))))
    return count


def watched(mode: str, flags: str, calm_rps: float) -> None:
    """Track memory and request counts under the load, with a lightly loaded run before it and another after it."""
    with serving(mode) as (url, server), tempfile.TemporaryDirectory() as out:
        calm = f"run {url} -p steady --rate {calm_rps} --duration 8"
        [before] = bench(calm)
        print(f"\n    bench serve {mode}\n    bench run {url} {flags}\n", flush=True)
        counted = ended_requests(url)
        command = [BENCH, "run", url, *shlex.split(flags), "--out", out, "--json"]
        run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        sizes_mib: dict[str, list[float]] = {name: [] for name in (*PARTS.values(), "bench")}
        while not (generators := psutil.Process(run.pid).children()):
            time.sleep(0.1)
        processes = [server, *server.children(), psutil.Process(run.pid), *generators]
        while generators[0].is_running():
            for process in processes:
                with suppress(psutil.Error):
                    name = next((PARTS[each] for each in process.cmdline() if each in PARTS), "bench")
                    sizes_mib[name].append(process.memory_info().rss / 2**20)
            time.sleep(1)
        [result] = json.loads(run.communicate()[0])["results"]
        counted = ended_requests(url) - counted - 1  # Subtract the preflight request.
        [after] = bench(calm)
    for name, sizes in sizes_mib.items():
        peaks = [max(sizes[len(sizes) * part // 4 : len(sizes) * (part + 1) // 4]) for part in range(4)]
        print(f"{name}: at most {', '.join(f'{peak:.0f}' for peak in peaks)} MiB in each quarter")
    print(
        result["requests"],
        result["errors"],
        [each["code"] for each in result["problems"]],
        f"the server counted {counted}",
    )
    print(
        f"calm p50: {before['latency_ms']['p50']:.1f} ms before, {after['latency_ms']['p50']:.1f} after",
        after["errors"],
    )


def ended_requests(url: str) -> int:
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    return round(sum(float(line.split()[-1]) for line in lines if line.startswith("batchlens_requests_total")))


def overload() -> None:
    mode = "none:model=synthetic,fixed_ms=20,per_item_ms=0"
    watched(mode, "-p steady --rate 500 --duration 120 --timeout 30 --warmup 0 --cooldown 0", 10)


def soak() -> None:
    watched("continuous", "-p mixed-length --rate 60 --duration 10m --warmup 0 --cooldown 0", 20)


if __name__ == "__main__":
    main({"overload": overload, "soak": soak, "disconnects": disconnects})
