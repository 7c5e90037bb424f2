# ruff: noqa: E501
"""Each cause is planted in the real scheduler, on a virtual clock, or in what another server would report."""

import pytest
from msgspec.structs import asdict, replace
from pytest import approx

from harness.analysis.evidence import Evidence
from harness.analysis.findings import RULES, findings
from harness.store.manifest import TargetInfo
from harness.store.result import BatchStatistics
from tests.support.paths import ROOT
from tests.support.trials import evenly, summary_of, trial
from tests.support.virtual_clock import simulated

LONG_PROMPTS = ROOT / "benchmarks/long-prompts.toml"
ONE_STEP = "model=synthetic"
DECODER = "model=synthetic-decoder,fixed_ms=1,per_item_ms=0.05"
PROMPTS = "model=synthetic-decoder,fixed_ms=0.1,per_item_ms=0,per_token_ms=0.2"

# Each case is the finding code, the traffic, the faulty setting, words from the advice, the setting with that advice
# applied, and the figure that must then fall by a third.
CASES = [
    ("unbatched_queue", "steady", 180, f"none:{ONE_STEP}", "mode dynamic", f"dynamic:{ONE_STEP},max_wait_ms=0", "latency_ms.p95"),
    ("needless_wait", "steady", 10, f"dynamic:{ONE_STEP},max_batch_size=64,max_wait_ms=100", "Lower max_wait_ms", f"dynamic:{ONE_STEP},max_batch_size=64,max_wait_ms=0", "latency_ms.p50"),
    ("needless_wait", "steady", 100, f"dynamic:{ONE_STEP},max_batch_size=64,max_wait_ms=100", "Lower max_wait_ms", f"dynamic:{ONE_STEP},max_wait_ms=0", "latency_ms.p50"),
    ("needless_wait", "steady", 20, f"static:{ONE_STEP}", "Lower batch_size", f"static:{ONE_STEP},batch_size=1", "latency_ms.p50"),
    ("batches_at_cap", "steady", 350, f"dynamic:{ONE_STEP},max_batch_size=2", "Raise max_batch_size", f"dynamic:{ONE_STEP},max_batch_size=16", "latency_ms.p95"),
    ("batches_at_cap", "steady", 130, f"continuous:{DECODER},max_num_seqs=3", "Raise max_num_seqs", f"continuous:{DECODER}", "ttft_ms.p95"),
    ("padding", "mixed-length", 50, f"dynamic:{PROMPTS},max_wait_ms=40", "bucketed", f"bucketed:{PROMPTS},max_wait_ms=40", "latency_ms.p90"),
    ("idle_slots", "mixed-length", 80, f"dynamic:{DECODER}", "mode continuous", f"continuous:{DECODER}", "latency_ms.p50"),
    ("head_of_line", "mixed-length", 30, f"none:{DECODER}", "mode continuous", f"continuous:{DECODER}", "ttft_ms.p90"),
    ("prefill_stall", LONG_PROMPTS, 20, f"continuous:{DECODER}", "Lower max_num_batched_tokens", f"continuous:{DECODER},max_num_batched_tokens=128", "itl_ms.p999"),
    ("kv_pressure", "steady", 120, f"continuous:{DECODER},kv_blocks=11,block_size=12", "Raise kv_blocks", f"continuous:{DECODER}", "latency_ms.p95"),
    ("slow_recovery", "spiky", 330, f"dynamic:{ONE_STEP},max_batch_size=2", "raise max_batch_size", f"dynamic:{ONE_STEP},max_batch_size=16", "latency_ms.p95"),
]  # fmt: skip


def measured(mode, profile, rate_rps, duration_s=10):
    summary = summary_of(simulated(mode, profile, rate_rps, duration_s), settings={"mode": mode.partition(":")[0]})
    return summary.results[0], {finding.code: finding for finding in summary.findings}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "profile", "rate_rps", "cause", "words", "cure", "figure"), CASES, ids=[each[0] for each in CASES]
)
def test_a_planted_cause_is_found_and_its_advice_fixes_it(code, profile, rate_rps, cause, words, cure, figure):
    (before, found), (after, still_found) = (measured(mode, profile, rate_rps) for mode in (cause, cure))
    assert words in found[code].advice
    assert code not in still_found
    metric, statistic = figure.split(".")
    assert getattr(getattr(after, metric), statistic) < getattr(getattr(before, metric), statistic) * 2 / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "profile", "rate_rps"),
    [
        (f"none:{ONE_STEP}", "steady", 60),
        (f"dynamic:{ONE_STEP}", "steady", 100),
        (f"dynamic:{ONE_STEP}", "mixed-length", 700),
        (f"dynamic:{ONE_STEP}", "spiky", 300),
        (f"continuous:{DECODER}", "mixed-length", 150),
        (f"continuous:{DECODER}", "spiky", 80),
    ],
)
def test_a_healthy_run_has_only_the_description_of_its_tail(mode, profile, rate_rps):
    assert list(measured(mode, profile, rate_rps)[1]) in (["largest_part"], ["long_requests"])


@pytest.mark.parametrize(
    ("mode", "rate_rps", "part"),
    [
        (f"dynamic:{ONE_STEP},max_batch_size=64,max_wait_ms=100", 10, "fill_wait"),
        (f"none:{ONE_STEP}", 0.85 / 0.0046, "busy_wait"),
    ],
)
def test_the_tail_is_blamed_on_the_right_wait(mode, rate_rps, part):
    tail = asdict(measured(mode, "steady", rate_rps)[0].tail_ms)
    assert tail[part] > 0.9 * sum(tail.values())


def test_overload_has_the_rate_that_was_served_as_its_evidence():
    assert measured(f"none:{ONE_STEP}", "steady", 300)[1]["overload"].evidence["throughput_rps"] == approx(
        1 / 0.0046, rel=0.01
    )


@pytest.mark.slow
def test_a_buffering_proxy_and_a_warm_cache_show_in_the_replies_alone():
    buffered = evenly(0.1, first_output_s=lambda n: n * 10 / 1000 + 0.1, chunks=4, itl_ms=[0, 0, 0])
    found = [
        summary_of(trial(records)).findings
        for records in (buffered, evenly(0.1, cached_tokens=6), evenly(0.1, cached_tokens=1))
    ]
    assert [some[0].code for some in found] == ["buffering_proxy", "warm_prefix_cache", "largest_part"]


@pytest.mark.parametrize(
    ("figures", "code", "setting"),
    [
        ({"server": "Triton", "mean_size": 1.1, "queue_ms": 90, "compute_ms": 1}, "needless_wait", "max_queue_delay_microseconds"),
        ({"server": "Triton", "mean_size": 1, "queue_ms": 10, "compute_ms": 3.5}, "needless_wait", "max_queue_delay_microseconds"),
        ({"server": "Triton", "mean_size": 1, "queue_ms": 80, "compute_ms": 9}, "unbatched_queue", "dynamic_batching"),
        ({"server": "Triton", "mean_size": 3.9, "queue_ms": 60, "compute_ms": 38, "size_counts": {3: 1, 4: 9}}, "batches_at_cap", "max_batch_size"),
        ({"server": "vLLM", "mean_size": 8, "queue_ms": 50, "compute_ms": 50}, "batches_at_cap", "max_num_seqs"),
        ({"server": "vLLM", "mean_size": 8, "preemptions": 40, "kv_used_max_fraction": 1}, "kv_pressure", "gpu_memory_utilization"),
        ({"server": "TGI", "mean_size": 8, "queue_ms": 50, "compute_ms": 50}, "batches_at_cap", "--max-batch-total-tokens"),
        ({"server": "llama.cpp", "mean_size": 1, "queue_depth_mean": 6}, "unbatched_queue", "--parallel"),
        ({"server": "llama.cpp", "prefix_cache_hit_fraction": 0.9}, "warm_prefix_cache", '{"cache_prompt": false}'),
    ],
)  # fmt: skip
def test_advice_is_in_the_servers_own_terms(figures, code, setting):
    made = trial(evenly((figures.get("queue_ms", 50) + figures.get("compute_ms", 50)) / 1000))
    result = replace(summary_of(made).results[0], batches=BatchStatistics(source="metrics", **figures))
    result.server = figures["server"]
    finding, *_ = findings(result, Evidence([made]), TargetInfo(label="a", settings={"url": "http://server"}))
    assert finding.code == code
    assert setting in finding.message


@pytest.mark.parametrize(("mean_size", "is_named"), [(1.2, False), (8, True)])
def test_a_server_is_told_to_lower_its_limit_only_if_it_runs_batches(mean_size, is_named):
    made = trial(evenly(0.1, server_queue_ms=1, server_compute_ms=98))
    result = replace(summary_of(made).results[0], batches=BatchStatistics(source="metrics", mean_size=mean_size))
    result.server = "vLLM"
    [finding] = findings(result, Evidence([made]), TargetInfo(label="a", settings={"url": "http://server"}))
    assert ("lower max_num_seqs" in finding.advice) == is_named


def test_an_invalid_result_has_no_finding():
    assert summary_of(trial(evenly(0.1, cached_tokens=8, lag_s=0.09))).findings == []


def test_every_code_is_documented():
    page = (ROOT / "docs/compare.md").read_text()
    assert [rule.__name__ for rule in RULES if f"`{rule.__name__}`" not in page] == []
