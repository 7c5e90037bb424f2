"""Measure the benefit and the cost of each batching strategy. Usage: strategies.py [NAME...]"""

from runs import bench, main, table

LATENCY = ("latency_ms.p50", "latency_ms.p99")
SYNTHETIC = "--model synthetic --no-stream"


def dynamic() -> None:
    targets = "none dynamic:max_batch_size=4 dynamic:max_batch_size=8 dynamic:max_batch_size=32"
    table(bench(f"compare {targets} {SYNTHETIC} -p steady --load 0.5"), "peak_rps", "offered_rps", *LATENCY)


def max_wait() -> None:
    targets = " ".join(f"dynamic:max_batch_size=64,exponent=0.6,max_wait_ms={wait}" for wait in (0, 5, 10, 20, 50))
    results = bench(f"compare {targets} {SYNTHETIC} -p steady --rate 500 --duration 3")
    table(results, "batches.mean_size", "batches.busy_fraction", *LATENCY)


def bucketing() -> None:
    table(
        bench("compare dynamic bucketed --model tiny-encoder"),
        "peak_rps",
        "offered_rps",
        "batches.padding_ratio",
        *LATENCY,
    )


def equal_p99() -> None:
    """Find the highest rate of a sweep at which p99 stays within each limit."""
    sweeps = {"static": (60, 75, 90, 105, 120), "continuous": (200, 250, 300, 350, 400)}
    p99_ms = {mode: {} for mode in sweeps}
    # Alternate the modes, so that a drift in the machine's speed affects both.
    turns = sorted((turn, mode, rate) for mode, rates in sweeps.items() for turn, rate in enumerate(rates))
    for _, mode, rate in turns:
        [result] = bench(f"run {mode} --rate {rate} --duration 10 --cooldown 2")
        table([result], *LATENCY)
        if result["valid"] and not result["errors"] and not result["overloaded"]:
            p99_ms[mode][rate] = result["latency_ms"]["p99"]
    for limit_ms in (1000, 2000):
        best = {
            mode: max((rate for rate in p99 if p99[rate] <= limit_ms), default=None) for mode, p99 in p99_ms.items()
        }
        print(f"\nhighest rate with p99 within {limit_ms} ms: {best}")


def spikes() -> None:
    targets = (
        "small=dynamic:max_batch_size=4,max_wait_ms=0 patient=dynamic:max_batch_size=64,max_wait_ms=20 "
        "eager=dynamic:max_batch_size=64,max_wait_ms=0 adaptive:target_latency_ms=60"
    )
    results = bench(f"compare {targets} {SYNTHETIC} -p spiky --rate 400 --rounds 2")
    table(results, "base.latency_ms.p50", "spike.latency_ms.p50", "latency_ms.p99", "batches.mean_size")


def head_of_line() -> None:
    targets = " ".join(f"examples/setups/{name}.toml" for name in ("shared-queue", "queue-per-model", "worker-pools"))
    results = bench(f"compare {targets} -p two-models --duration 10")
    table(results, *(f"fast.latency_ms.p{percent}" for percent in (50, 90, 99)), "slow.latency_ms.p50")


def chunked_prefill() -> None:
    targets = "whole=continuous:chunked_prefill=false chunked=continuous:max_num_batched_tokens=128"
    results = bench(f"compare {targets} -p benchmarks/long-prompts.toml --rate 20 --duration 10")
    table(results, "itl_ms.p50", "itl_ms.p99", "itl_ms.p999", "itl_ms.max", "ttft_ms.p99", "document.latency_ms.p50")


if __name__ == "__main__":
    main(
        {
            each.__name__: each
            for each in (dynamic, max_wait, bucketing, equal_p99, spikes, head_of_line, chunked_prefill)
        }
    )
