"""Batches estimated from timing, held against the real scheduler's own log, and against servers that have no steps."""

import re

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import asdict, replace
from pytest import approx

from harness.analysis.digest import Digest
from harness.analysis.timing import streams
from harness.report.notes import coded_notes
from harness.servers.catalog import built_in_tables
from harness.store.records import Scrapes
from tests.support.paths import ROOT
from tests.support.trials import record, summary_of, trial
from tests.support.virtual_clock import blind, simulated

ONE_STEP, DECODER = "model=synthetic", "model=synthetic-decoder"
LONG_PROMPTS = ROOT / "benchmarks/long-prompts.toml"


def result_of(made):
    return summary_of(made).results[0]


def shares(split):
    parts = {part: value or 0 for part, value in asdict(split).items()}
    return {part: value / sum(parts.values()) for part, value in parts.items()}


@pytest.mark.parametrize(
    ("mode", "profile", "rate_rps"),
    [
        (f"continuous:{DECODER}", "mixed-length", 15),
        (f"continuous:{DECODER},max_num_seqs=8", "mixed-length", 45),
        (f"continuous:{DECODER},max_num_seqs=8", "steady", 70),
        (f"continuous:{DECODER},max_num_batched_tokens=256", LONG_PROMPTS, 15),
        (f"none:{DECODER}", "steady", 10),
        (f"dynamic:{DECODER},max_wait_ms=300", "steady", 10),
        (f"none:{ONE_STEP}", "steady", 180),
        (f"static:{ONE_STEP}", "steady", 100),
        (f"dynamic:{ONE_STEP},max_wait_ms=50", "steady", 30),
        (f"dynamic:{ONE_STEP}", "steady", 100),
        (f"dynamic:{ONE_STEP},max_batch_size=4", "spiky", 300),
        (f"dynamic:{ONE_STEP},max_batch_size=4", "steady", 700),
    ],
)
def test_the_estimate_matches_the_schedulers_own_log(mode, profile, rate_rps):
    made = simulated(mode, profile, rate_rps)
    truth, estimate = result_of(made), result_of(blind(made))
    assert estimate.timing.reason is None
    assert estimate.batches.source == "timing"
    assert estimate.tail_ms is None
    assert estimate.batches.mean_size == approx(truth.batches.mean_size, rel=0.05)
    assert shares(estimate.estimated_tail_ms) == approx(shares(truth.tail_ms), abs=0.07)
    assert estimate.batches.queue_depth_mean == approx(truth.batches.queue_depth_mean, rel=0.15, abs=0.1)


def test_the_cap_and_the_step_times_are_those_of_the_servers_formula():
    timing = result_of(blind(simulated(f"continuous:{DECODER},max_num_seqs=6", "steady", 40))).timing
    assert timing.max_size == 6
    assert timing.step_ms == approx({size: 4 + 0.6 * size for size in range(1, 7)}, abs=0.25)


def test_a_server_that_never_fills_has_no_cap():
    assert result_of(blind(simulated(f"continuous:{DECODER}", "steady", 30))).timing.max_size is None


def test_the_phases_are_those_of_the_servers_formula():
    """Every request decodes 15 tokens of 4 ms, and each prefill adds 32 ms to its step."""
    made = simulated(f"continuous:{DECODER},per_item_ms=0,per_token_ms=1", "steady", 10)
    result = result_of(blind(made, jitter_ms=0.01))
    phases, slowest = result.timing.tail_phases_ms, made.succeeded.nlargest(result.requests.ok // 20 + 1, "latency_ms")
    assert phases.decode == approx(15 * 4, rel=0.02)
    assert phases.prefill_stall == approx((slowest.latency_ms - slowest.ttft_ms).mean() - 15 * 4, rel=0.1)
    assert sum(asdict(phases).values()) == approx(
        sum(filter(None, asdict(result.estimated_tail_ms).values())), rel=0.01
    )


@pytest.mark.parametrize(
    ("mode", "rate_rps", "code", "words"),
    [
        (f"continuous:{DECODER},max_num_seqs=3", 32, "batches_at_cap", "limit of 3"),
        (f"none:{DECODER}", 11, "unbatched_queue", "average 1.0"),
        (f"dynamic:{ONE_STEP},max_wait_ms=50", 30, "needless_wait", "to fill"),
    ],
)
def test_findings_work_from_the_estimate_and_say_so(mode, rate_rps, code, words):
    found = {each.code: each.message for each in summary_of(blind(simulated(mode, "steady", rate_rps))).findings}
    assert words in found[code]
    assert "estimated from timing" in found[code]


def timers(due_s, gap_ms=10, tokens=16, streamed=True):
    """Each request gets its first token after 50 ms, and the rest from a timer of its own."""
    stream = {"itl_ms": [gap_ms] * (tokens - 1), "chunks": tokens, "output_tokens": tokens}
    latency_s = 0.05 + gap_ms * (tokens - 1) / 1000
    records = [record(n, at_s, latency_s, first_output_s=at_s + 0.05, **stream) for n, at_s in enumerate(due_s)]
    return blind(trial(records), streamed=streamed)


def poisson(rate_rps, seed=0):
    return np.sort(np.random.default_rng(seed).uniform(0, 10, 10 * rate_rps)).tolist()


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    "due_s",
    [
        *(poisson(rate, seed) for rate in (1, 3, 10, 50) for seed in range(3)),
        poisson(400),
        [n / 50 for n in range(500)],
        [n / 4 for n in range(40)],
        [n // 8 * 0.201 for n in range(400)],
    ],
)
def test_requests_with_timers_of_their_own_get_no_batch_size(due_s, streamed):
    result = result_of(timers(due_s, streamed=streamed))
    assert result.timing.reason
    assert result.batches is None
    assert result.estimated_tail_ms is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "rate_rps"), [(f"continuous:{DECODER}", 30), (f"dynamic:{ONE_STEP}", 100), (f"dynamic:{ONE_STEP}", 600)]
)
def test_two_replicas_behind_one_url_get_no_batch_size(mode, rate_rps):
    first, second = (blind(simulated(mode, "steady", rate_rps, number=number)) for number in (1, 2))
    records = pd.concat([first.records, second.records.assign(id="b" + second.records.id)], ignore_index=True)
    result = result_of(Digest(replace(first.info, expected_requests=len(records)), records))
    assert "replicas" in result.timing.reason
    assert result.batches is None


@pytest.mark.parametrize("profile", ["steady", "mixed-length"])
def test_continuous_batching_shows_no_batches_without_streaming(profile):
    result = result_of(blind(simulated(f"continuous:{DECODER}", profile, 40), streamed=False))
    assert "continuous batching" in result.timing.reason


def test_steps_under_a_millisecond_are_too_short():
    made = simulated(f"continuous:{DECODER},fixed_ms=0.5,per_item_ms=0.05", "steady", 100, 2)
    assert "too short" in result_of(blind(made)).timing.reason


def test_a_proxy_that_buffers_is_named():
    records = simulated(f"continuous:{DECODER}", "steady", 40).records
    buffered = records.assign(first_output_s=records.last_output_s, itl_ms=records.itl_ms.map(np.zeros_like))
    assert "proxy that buffers" in result_of(Digest(trial([]).info, buffered)).timing.reason


def test_a_server_that_flushes_every_fourth_token_is_not_taken_for_a_smaller_batch():
    made = simulated(f"continuous:{DECODER}", "steady", 60)
    records = made.records.assign(
        first_output_s=made.records.first_output_s + made.records.itl_ms.map(lambda gaps: gaps[:3].sum() / 1000),
        itl_ms=made.records.itl_ms.map(lambda gaps: gaps[3:].reshape(3, 4).sum(axis=1)),
        chunks=4,
    )
    assert "several tokens" in result_of(blind(Digest(made.info, records))).timing.reason


def test_only_the_start_of_a_long_trial_is_analysed(monkeypatch):
    made = simulated(f"continuous:{DECODER},max_num_seqs=4", "steady", 45)
    monkeypatch.setattr(streams, "MAX_CHUNKS", 4000)
    batches = result_of(blind(made)).batches
    assert batches.joined_fraction == approx(0.45, abs=0.1)
    assert batches.mean_size == approx(4, rel=0.05)


def with_metrics(made, mean_size):
    rows = [
        {"scrape": at_s + 1, "unix_s": at_s, "source": 0, "name": f"vllm:{name}", "labels": "{}", "value": at_s * rate}
        for at_s in range(11)
        for name, rate in (("generation_tokens_total", 100 * mean_size), ("iteration_tokens_total_count", 100))
    ]
    info = replace(made.info, scrapes=Scrapes(built_in_tables()["vllm"], tried=11, failed=0))
    return Digest(info, made.records, metrics=pd.DataFrame(rows))


@pytest.mark.parametrize(
    ("factor", "has_servers_size", "has_estimate"), [(1.05, True, True), (2, True, False), (0.5, False, False)]
)
def test_the_servers_metrics_are_cross_checked_and_one_size_at_most_is_shown(factor, has_servers_size, has_estimate):
    made = simulated(f"continuous:{DECODER}", "steady", 50)
    reported = result_of(made).batches.mean_size * factor
    summary = summary_of(with_metrics(blind(made), reported))
    [result] = summary.results
    assert result.batches.mean_size == (approx(reported) if has_servers_size else None)
    assert (result.timing.mean_size is not None) == has_estimate
    assert (result.estimated_tail_ms is not None) == has_estimate
    assert [each.code for each in result.problems] == ([] if has_estimate else ["timing_disagrees"])
    assert any("estimated from timing" in each.message for each in summary.findings) <= has_estimate
    assert len(re.findall(r"mean batch \d", " ".join(note for _, note in coded_notes(result)))) == has_servers_size


@pytest.mark.slow
def test_the_start_of_a_long_trial_gives_no_split_of_a_queue_that_keeps_growing(monkeypatch):
    monkeypatch.setattr(streams, "MAX_CHUNKS", 4000)
    result = result_of(blind(simulated(f"continuous:{DECODER},max_num_seqs=4", "steady", 60)))
    assert result.batches.mean_size == approx(4, rel=0.05)
    assert result.estimated_tail_ms is None
    assert result.batches.queue_ms is None


def test_the_start_of_a_long_trial_gives_no_size_if_the_rest_is_busier(monkeypatch):
    calm, busy = (simulated(f"continuous:{DECODER}", "steady", rate_rps) for rate_rps in (20, 70))
    later = busy.records[busy.records.due_s > 5.5]
    records = pd.concat([calm.records[calm.records.due_s < 5], later.assign(id="b" + later.id)], ignore_index=True)
    monkeypatch.setattr(streams, "MAX_CHUNKS", 1800)
    result = result_of(blind(Digest(replace(calm.info, expected_requests=len(records)), records)))
    assert result.timing.mean_size is None


def test_batches_are_told_apart_when_even_the_quickest_request_queued():
    made = simulated(f"dynamic:{ONE_STEP},max_batch_size=4", "steady", 900, 3)
    queued = made.records[made.records.due_s > -0.5].reset_index(drop=True)
    assert result_of(blind(Digest(made.info, queued))).timing.mean_size == approx(4, rel=0.01)


def test_batches_that_a_stalled_front_end_sends_at_once_still_count_apart():
    made = simulated(f"dynamic:{ONE_STEP},max_batch_size=4", "steady", 900, 3)
    ended_s = made.records.last_output_s
    held_s = ended_s.mask(ended_s % 0.5 < 0.1, ended_s // 0.5 * 0.5 + 0.1)
    stalled = made.records.assign(first_output_s=held_s, last_output_s=held_s, ended_s=held_s)
    assert result_of(blind(Digest(made.info, stalled))).timing.mean_size == approx(4, rel=0.02)


def unbatched(rate_rps, tokens, seed, streamed=True):
    """No request waits for another. Each has a time of its own to its first token, and then a token every 10 ms."""
    rng = np.random.default_rng(seed)
    records = []
    for number, due_s in enumerate(poisson(rate_rps, seed)):
        first_s = float(rng.uniform(0.1, 0.3))
        stream = {"itl_ms": [10] * (tokens - 1), "chunks": tokens, "output_tokens": tokens}
        records.append(record(number, due_s, first_s + 0.01 * (tokens - 1), first_output_s=due_s + first_s, **stream))
    return blind(trial(records), streamed=streamed)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
@pytest.mark.parametrize("rate_rps", [10, 30, 100])
def test_short_replies_that_never_wait_get_no_estimate(rate_rps, tokens, streamed):
    result = result_of(unbatched(rate_rps, tokens, seed=tokens, streamed=streamed))
    assert result.timing.mean_size is None
    assert result.batches is None
    assert result.estimated_tail_ms is None


@pytest.mark.parametrize("tokens_in_a_chunk", [1, 3])
def test_steps_that_give_each_stream_three_tokens_are_no_larger_for_it(tokens_in_a_chunk):
    """A speculating server sends a step's tokens in one chunk, or in several at once."""
    made = simulated(f"continuous:{DECODER}", "steady", 40)
    chunks = 3 // tokens_in_a_chunk
    gaps_ms = made.records.itl_ms.map(lambda gaps: np.column_stack([gaps, np.full((len(gaps), chunks - 1), 0.01)]))
    gaps_ms = gaps_ms.map(lambda gaps: (gaps - np.eye(1, chunks) * 0.01 * (chunks - 1)).ravel())
    records = made.records.assign(itl_ms=gaps_ms, output_tokens=3 * made.records.output_tokens - 2)
    estimate = result_of(blind(Digest(made.info, records), jitter_ms=0.05))
    assert estimate.timing.mean_size == approx(result_of(made).batches.mean_size, rel=0.05)
