"""Is the reference server fast enough to draw conclusions from? Usage: server_speed.py [NAME...]"""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runs import bench, main, table

from targets.settings import Launch, parse_setup

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peaks() -> None:
    for seed in range(3):
        results = bench(f"compare none dynamic continuous --rounds 1 --duration 1 --seed {seed}")
        table(results, "peak_rps")
        none, dynamic, continuous = (result["peak_rps"] for result in results)
        print(f"\ncontinuous is {continuous / none:.1f}× none and {continuous / dynamic:.1f}× dynamic")


@contextmanager
def pinned_server(spec: str, front: int, engine: int) -> Iterator[str]:
    """Serve with the front end and the engine on the given cores, while `bench` runs on the first. Linux only."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    launch = Launch(parse_setup(spec), front_cpus=[cores[front]], engine_cpus=[cores[engine]], exit_with_stdin=True)
    with subprocess.Popen(launch.command(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
    os.sched_setaffinity(0, cores)


def overhead() -> None:
    """Load a model that costs nothing, with the front end on a core of its own."""
    columns = ("offered_rps", "throughput_rps", "latency_ms.p50", "latency_ms.p99", "batches.joined_fraction")
    for flags in ("--rate 5000 --no-stream", "--rate 5000", "--concurrency 256 --no-stream") * 3:
        with pinned_server("continuous:model=synthetic,fixed_ms=0,per_item_ms=0", front=1, engine=0) as url:
            table(bench(f"run {url} -p steady {flags} --output-tokens 1 --duration 10"), *columns)


def front_placement() -> None:
    """Check whether HTTP work slows the engine's steps when the two share a core."""
    for name, front in [("with-generator", 0), ("with-engine", 1)] * 2:
        with pinned_server("continuous", front, engine=1) as url:
            results = bench(f"run {name}={url} -p steady --concurrency 16 --duration 6")
        table(results, "tpot_ms.p50", "throughput_rps", "send_lag_ms.p99")


def queueing() -> None:
    server = "none:model=synthetic,fixed_ms=10,per_item_ms=0"
    table(bench(f"run {server} -p steady --rate 50 --duration 20 --rounds 3"), "latency_ms.mean")
    table(bench(f"run {server},queue_timeout_ms=50 -p steady --rate 300 --duration 10"), "error_rate", "latency_ms.p99")


def against_transformers() -> None:
    """Compare with `generate`, in turns on one core. Our side includes its scheduler, and neither side uses HTTP."""
    import torch
    from transformers import AutoModelForCausalLM

    from targets.models.loading import load_model
    from targets.scheduling.scheduler import Plan, Scheduler
    from targets.scheduling.work import Job

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    deployment = parse_setup(f"continuous:model={SMOL},threads=1").models[SMOL]
    ours, theirs = load_model(deployment), AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokens = 32

    def run_ours(prompts: torch.Tensor) -> list[list[int]]:
        scheduler = Scheduler(deployment.new_policy(), ours.traits, deployment.common.block_size, len(prompts), None)
        jobs = [Job(key, "", 0, prompt, tokens, ignore_eos=True) for key, prompt in enumerate(prompts.tolist())]
        for job in jobs:
            scheduler.submit(job)
        while isinstance(plan := scheduler.plan(0), Plan):
            scheduler.complete(plan, ours.run(plan.rows), 0, 0)
        return [job.tokens for job in jobs]

    def run_theirs(prompts: torch.Tensor) -> list[list[int]]:
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        return list(theirs.generate(prompts, attention_mask=torch.ones_like(prompts), **settings).tolist())

    print(
        "\n| batch | ours, tokens/s | generate, tokens/s | median ratio (range) | same tokens |\n|---|---|---|---|---|"
    )
    for batch in (1, 8, 32):
        prompts = torch.randint(100, 10_000, (batch, tokens), generator=torch.Generator().manual_seed(0))
        rates, outputs = {run_ours: [], run_theirs: []}, {}
        for run in [run_ours, run_theirs, run_theirs, run_ours] * 3:
            started_s = time.perf_counter()
            outputs[run] = run(prompts)
            rates[run].append(batch * tokens / (time.perf_counter() - started_s))
        medians = " | ".join(f"{statistics.median(each):.1f}" for each in rates.values())
        turns = [mine / other for mine, other in zip(*rates.values(), strict=True)]
        ratios = f"{statistics.median(turns):.2f} ({min(turns):.2f} to {max(turns):.2f})"
        print(f"| {batch} | {medians} | {ratios} | {outputs[run_ours] == outputs[run_theirs]} |", flush=True)


if __name__ == "__main__":
    main({each.__name__: each for each in (peaks, overhead, front_placement, queueing, against_transformers)})
