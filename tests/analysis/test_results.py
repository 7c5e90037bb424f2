import numpy as np
import pytest
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader
from pytest import approx

from harness.store.histogram import HIGHEST_US, Histogram, interval_log
from harness.traffic.timing import Spikes
from tests.support.trials import evenly, record, summary_of, trial


def result_of(records, **fields):
    return summary_of(trial(records, **fields)).results[0]


def test_merged_percentiles_are_numpys_to_three_digits():
    rounds_ms = [np.random.default_rng(seed).lognormal(seed + 1, 1, 3000) for seed in range(3)]
    merged = Histogram.merged(map(Histogram, rounds_ms))
    for percent in (50, 90, 99):
        exact_ms = np.percentile(np.concatenate(rounds_ms), percent, method="inverted_cdf")
        assert merged.percentile_ms(percent) == approx(exact_ms, rel=0.001)


@pytest.mark.parametrize(
    ("count", "percent", "rank"), [(160, 99, 159), (100, 99, 99), (99, 99, None), (1000, 99.9, 999), (0, 50, None)]
)
def test_the_rank_rounds_up_and_needs_a_sample_beyond_it(count, percent, rank):
    assert Histogram(np.arange(1, count + 1) / 1000).percentile_ms(percent) == (rank and rank / 1000)


def test_the_interval_log_reads_back_whole(tmp_path):
    succeeded = trial(evenly(lambda n: 90_000 if n == 7 else 0.002)).succeeded
    (tmp_path / "log").write_text(interval_log(succeeded, started_unix_s=1_700_000_000))
    reader = HistogramLogReader(str(tmp_path / "log"), HdrHistogram(1, HIGHEST_US, 3))
    intervals = list(iter(reader.get_next_interval_histogram, None))
    assert [each.get_total_count() for each in intervals] == [100] * 10
    assert intervals[0].get_max_value() == approx(90e9, rel=0.001)


def test_membership_goes_by_due_time_and_throughput_by_completion():
    result = result_of([record("w", -0.5, 1), record("a", 1, 0.1), record("b", 9.9, 0.3), record("c", 10.1, 9)])
    assert result.requests.scheduled == 2
    assert result.latency_ms.mean == approx(200)
    assert result.offered_rps == 0.2
    assert result.throughput_rps == 0.2
    assert result.output_tokens_per_s == 0.8


@pytest.mark.slow
def test_tpot_counts_tokens_and_itl_counts_chunks():
    stream = {"first_output_s": 0.05, "chunks": 3, "itl_ms": [40, 40], "requested_output_tokens": 9}
    result = result_of([record("a", 0, 0.13, output_tokens=9, first_output_tokens=1, **stream)])
    assert result.ttft_ms.mean == approx(50)
    assert result.tpot_ms.mean == approx(10)
    assert result.itl_ms.mean == approx(40)
    assert result_of([record("a", 0, 0.13, output_tokens=9, **stream)]).tpot_ms is None  # as release 1.0 stored it
    unlabelled = result_of([record("a", 0, 0.13, output_tokens=None, **stream)])
    assert unlabelled.tpot_ms.mean == approx(40)
    assert unlabelled.problems[0].code == "tokens_are_chunks"


def test_what_does_not_apply_is_none():
    result = result_of(evenly(0.01, output_tokens=None))
    assert {result.ttft_ms, result.tpot_ms, result.itl_ms, result.batches, result.tail_ms, result.peak_rps} == {None}
    assert result.output_tokens is None
    assert result.valid
    assert result_of(evenly(0.01, first_output_s=lambda n: n / 100 + 0.01)).tpot_ms is None


def test_groups_separate_length_classes_and_spikes():
    lengths = {"length_class": lambda n: "ls"[n % 4 > 0], "requested_prompt_tokens": lambda n: 8 if n % 4 else 80}
    records = evenly(lambda n: 0.5 if 100 <= n % 500 < 200 else 0.1, **lengths)
    groups = result_of(records, spikes=Spikes(every_s=5, start_s=0.995, length_s=1, factor=4)).groups
    found = {(group.by, group.name): (group.requests.ok, round(group.latency_ms.mean)) for group in groups}
    assert found == {
        ("length", "l"): (250, 180),
        ("length", "s"): (750, 180),
        ("phase", "base"): (800, 100),
        ("phase", "spike"): (200, 500),
    }


@pytest.mark.parametrize(
    ("records", "fields", "code", "valid"),
    [
        (evenly(0.03, lag_s=0.02), {}, "generator_late", False),
        (
            evenly(0.5, first_output_s=lambda n: n / 100 + 0.46, itl_ms=[0, 0, 0, 40], chunks=5, late_gaps=4),
            {},
            "generator_late",
            False,
        ),
        (
            evenly(lambda n: 0.01 if n != 500 else 2, lag_s=lambda n: 1.99 * (n == 500)),
            {"concurrency": 1},
            "generator_late",
            False,
        ),
        (evenly(0.001, count=9000, lag_s=0.0002), {"concurrency": 1}, "generator_hiccup", True),
        (evenly(0.03), {"scheduled_requests": 1001}, "records_lost", False),
        (evenly(0.03, last_read_lag_ms=20), {}, "generator_late", False),
        (evenly(lambda n: 0.01 + 0.3 * (n < 30), lag_s=lambda n: 0.3 * (n < 30)), {}, "generator_late", False),
        (evenly(lambda n: 0.01 + 0.02 * (n < 30), lag_s=lambda n: 0.02 * (n < 30)), {}, "generator_hiccup", True),
        (evenly(0.5, lag_s=0.02), {}, None, True),
        (evenly(lambda n: 0.01 + 2 * (n < 90)), {}, None, True),
        (evenly(0.01, error="http_500"), {}, "all_failed", False),
        (evenly(0.01, error=lambda n: "generator_limit" if n == 5 else None), {}, "generator_limit", False),
        ([], {}, "no_requests", False),
        (evenly(0.01), {"expected_requests": 1001}, "records_lost", False),
        (evenly(0.01), {"expected_requests": None}, "generator_lost", False),
        (evenly(0.01), {"target_exit_code": -9}, "target_died", False),
        (evenly(6), {}, "short_window", True),
        (evenly(lambda n: 0.01 if n < 800 else 2), {}, "backlog_left", True),
        (evenly(1.6), {}, "short_window", True),
        (evenly(0.01), {"spikes": Spikes(every_s=4, length_s=1, factor=2)}, "partial_cycles", True),
        (evenly(0.01, output_tokens=2), {}, "output_length_mismatch", True),
        (evenly(0.01, prompt_tokens=30), {}, None, True),
        (evenly(0.01, prompt_tokens=300), {}, "prompt_length_mismatch", True),
    ],
)
def test_validity(records, fields, code, valid):
    result = result_of(records, **fields)
    assert [problem.code for problem in result.problems] == ([code] if code else [])
    assert result.valid == valid


@pytest.mark.parametrize("batch_s", [0.64, 0.67, 1.3, 2.4])
def test_the_peak_does_not_move_in_whole_batches(batch_s):
    records = [record(n, (n // 16 - 2) * batch_s, 2 * batch_s) for n in range(1000)]
    assert trial(records, role="probe", concurrency=32).peak_rps == approx(16 / batch_s)


def m_d_1(utilisation, seed):
    free_s, records = -1, []
    for number, due_s in enumerate(np.sort(np.random.default_rng(seed).uniform(-1, 10, 1100))):
        free_s = max(free_s, due_s) + utilisation / 100
        records.append(record(number, float(due_s), float(free_s - due_s)))
    return trial(records)


@pytest.mark.slow
def test_overload_is_a_backlog_that_keeps_growing_or_shedding():
    assert not any(m_d_1(0.9, seed).is_overloaded for seed in range(20))
    assert all(m_d_1(1.3, seed).is_overloaded for seed in range(20))
    assert trial(evenly(0.01, error=lambda n: "http_503" if n % 10 == 0 else None)).is_overloaded
    assert trial(evenly(lambda n: 50 + n / 100)).is_overloaded  # This is twice the capacity, after a long warm-up.
    assert not trial(evenly(20)).is_overloaded  # This server is slow and still filling up, but not overloaded.
    # This server freezes once.
    assert not trial(evenly(lambda n: max(0.01, 5 - n / 100) if n > 300 else 0.01)).is_overloaded


def compared(baseline, candidate, metric="latency.p50"):
    trials = [
        trial(records, target=target, round=number)
        for target, rounds in (("a", baseline), ("b", candidate))
        for number, records in enumerate(rounds, 1)
    ]
    return next(each for each in summary_of(*trials).comparisons if each.metric == metric)


@pytest.mark.slow
def test_the_ratio_is_that_of_the_pooled_medians_and_its_interval_holds_every_rounds_own():
    baseline_s, candidate_s = np.array([0.1, 0.2, 0.15]), np.array([0.052, 0.09, 0.08])
    found = compared([evenly(each) for each in baseline_s], [evenly(each) for each in candidate_s])
    assert found.ratio == approx(0.08 / 0.15)
    assert found.low < min(candidate_s / baseline_s) < max(candidate_s / baseline_s) < found.high
    assert found.outcome == "better"


@pytest.mark.slow
def test_one_round_shows_only_a_difference_beyond_the_machines_drift_and_noise_shows_none():
    tenfold = compared([evenly(0.1)], [evenly(0.01)])
    assert (tenfold.ratio, tenfold.outcome) == (approx(0.1), "better")
    assert compared([evenly(0.1)], [evenly(0.08)]).outcome == "unclear"
    assert compared([evenly(0.1)] * 3, [evenly(0.08), evenly(0.11), evenly(0.09)]).outcome == "unclear"


def test_shedding_load_never_wins():
    shedding = evenly(0.001, error=lambda n: "http_503" if n % 10 == 0 else None)
    found = compared([evenly(0.1)] * 2, [shedding] * 2, "latency.p99")
    assert found.ratio is None
    assert found.outcome == "worse"


@pytest.mark.parametrize(
    ("asked", "counted", "advice"),
    [
        (lambda n: 100 + 10 * n, lambda n: min(100 + 10 * n, 700), "truncates"),
        (4000, 2048, "truncates"),
        (lambda n: 100 + 10 * n, lambda n: 50 + 5 * n, "--tokenizer"),
        (4000, 3100, "--tokenizer"),
    ],
)
def test_a_count_that_stops_at_a_ceiling_is_named_as_truncation(asked, counted, advice):
    [result] = summary_of(trial(evenly(0.01, 200, requested_prompt_tokens=asked, prompt_tokens=counted))).results
    [problem] = result.problems
    assert advice in problem.message


@pytest.mark.parametrize(("rate", "per_s"), [("throughput", 25), ("goodput", 25), ("output_tokens_per_s", 100)])
def test_a_rate_can_be_limited_to_a_turn(rate, per_s):
    records = evenly(0.005, turn=lambda number: 1 if number % 4 else 2)
    [check] = summary_of(trial(records), command="run", slos=[f"{rate}[turn=2]>10"]).checks
    assert check.value == approx(per_s)
