import numpy as np
import pytest
from pytest import approx

from tests.support.virtual_clock import jobs_of, new_scheduler, play


def one_step(mode, *arrivals_s):
    """Return the (start, size, trigger) of each batch, for a one-step model that takes 10 ms per batch."""
    history = play(new_scheduler(mode, "one-step"), jobs_of(*((at_s, 4, 1) for at_s in arrivals_s)))
    return [(round(batch.start_s, 6), len(batch.requests), batch.trigger) for batch in history.batches]


def test_mode_none_serves_one_request_at_a_time():
    assert one_step("none", 0, 0, 1) == [(0, 1, "full"), (0.01, 1, "full"), (1, 1, "full")]


@pytest.mark.slow
def test_mode_none_has_the_mean_latency_of_an_m_d_1_queue():
    arrivals_s = np.random.default_rng(1).exponential(1 / 50, 40_000).cumsum()
    history = play(new_scheduler("none", "one-step"), jobs_of(*((at_s, 1, 1) for at_s in arrivals_s)))
    pollaczek_khinchine_s = 0.01 + 0.5 * 0.01 / (2 * (1 - 0.5))
    assert np.mean(history.end_times_s - arrivals_s) == approx(pollaczek_khinchine_s, rel=0.02)


def test_static_waits_for_a_full_batch_and_flushes_as_a_last_resort():
    assert one_step("static:batch_size=3", 0, 1, 2, 3) == [(2, 3, "full"), (13, 1, "flush")]


def test_dynamic_dispatches_when_the_batch_is_full_or_the_wait_expires():
    batches = one_step("dynamic:max_batch_size=3,max_wait_ms=50", 0, 0.01, 0.02, 1, 1.04)
    assert batches == [(0.02, 3, "full"), (1.05, 2, "timeout")]


def test_dynamic_counts_the_wait_from_arrival_not_from_when_the_device_is_free():
    assert one_step("dynamic:max_wait_ms=5", 0, 0.006) == [(0.005, 1, "timeout"), (0.015, 1, "timeout")]


def test_dynamic_sends_the_largest_preferred_size_at_once():
    batches = one_step("dynamic:max_wait_ms=100,preferred_batch_sizes=2+4", *[0] * 7)
    assert batches == [(0, 4, "preferred"), (0.01, 2, "preferred"), (0.1, 1, "timeout")]


def test_dynamic_ignores_preferred_sizes_once_the_wait_has_expired():
    batches = one_step("dynamic:max_wait_ms=2,preferred_batch_sizes=2", 0, 0, 0.001, 0.001, 0.001)
    assert batches == [(0, 2, "preferred"), (0.01, 3, "timeout")]


def test_a_gang_is_padded_to_its_longest_prompt():
    [batch] = play(new_scheduler("dynamic"), jobs_of((0, 10, 1), (0, 100, 1), (0, 900, 1))).batches
    assert batch.computed_tokens == 2700
    assert batch.useful_tokens == 1010


@pytest.mark.parametrize(("mode", "idle_slots"), [("static:batch_size=2", 890), ("dynamic", 890), ("continuous", 0)])
def test_a_short_output_leaves_an_idle_slot_except_in_continuous_batching(mode, idle_slots):
    history = play(new_scheduler(mode), jobs_of((0, 5, 10), (0, 5, 900)))
    assert sum(batch.idle_slots for batch in history.batches) == idle_slots
    assert history.end_times_s[0] == approx(history.batches[9].end_s)  # The short reply does not wait for the long one.


@pytest.mark.parametrize(("mode", "first_batch"), [("dynamic:max_wait_ms=0", 100), ("continuous", 2)])
def test_only_continuous_lets_a_request_join_midway(mode, first_batch):
    batches = play(new_scheduler(mode), jobs_of((0, 5, 100), (0.015, 5, 1))).batches
    assert ["1" in batch.requests for batch in batches].index(True) == first_batch


def test_chunked_prefill_shares_the_budget_with_decoding():
    scheduler = new_scheduler("continuous:max_num_seqs=4,max_num_batched_tokens=32")
    batches = play(scheduler, jobs_of((0, 2, 6), (0.005, 70, 1))).batches
    assert [batch.computed_tokens for batch in batches] == [2, 32, 32, 9, 1, 1]


def test_without_chunked_prefill_a_prompt_over_the_budget_is_the_only_new_request_in_its_step():
    scheduler = new_scheduler("continuous:max_num_seqs=4,max_num_batched_tokens=32,chunked_prefill=false")
    batches = play(scheduler, jobs_of((0, 2, 4), (0.005, 70, 1), (0.005, 40, 1))).batches
    assert [batch.computed_tokens for batch in batches] == [2, 71, 41, 1]


def test_bucketed_groups_prompts_of_similar_length():
    jobs = jobs_of((0, 10, 1), (0, 900, 1), (0, 16, 1), (0, 17, 1), (0, 800, 1))
    batches = play(new_scheduler("bucketed:buckets=100+16", "encoder"), jobs).batches
    assert [(batch.requests, batch.computed_tokens) for batch in batches] == [
        (["0", "2"], 32),
        (["1", "4"], 1800),
        (["3"], 17),
    ]


def test_a_rare_bucket_does_not_starve_behind_a_busy_one():
    flood = [(number / 1000, 10, 1) for number in range(2000)]
    scheduler = new_scheduler("bucketed:max_batch_size=8,max_wait_ms=50", "encoder")
    assert play(scheduler, jobs_of((0.0005, 900, 1), *flood)).end_times_s[0] <= 0.05 + 0.02


def adaptive(arrivals_s, keys="target_latency_ms=61", fixed_s=0.004):
    jobs = jobs_of(*((at_s, 1, 1) for at_s in arrivals_s))
    return play(new_scheduler(f"adaptive:{keys}", "one-step"), jobs, lambda rows: fixed_s + 0.001 * len(rows))


def test_adaptive_does_not_wait_at_low_load_and_fills_batches_in_a_spike():
    quiet_s = np.arange(20) / 10
    history = adaptive([*quiet_s, *(3 + np.arange(400) / 1000)], "max_batch_size=16")
    assert history.end_times_s[:20] == approx(quiet_s + 0.005)
    assert [len(batch.requests) for batch in history.batches[-10:-1]] == [16] * 9


def test_adaptive_oscillates_around_the_batch_size_that_takes_half_its_target_latency():
    sizes = [len(batch.requests) for batch in adaptive([0] * 5000).batches[20:-1]]
    # A batch of 26 takes 4 ms + 26 × 1 ms = 30 ms. A batch of 27 is over budget, and 10% less than 27 is 24.
    assert min(sizes) == 24
    assert max(sizes) == 27
    assert set(np.diff(sizes)) <= {1, -2, -3}


@pytest.mark.slow
def test_adaptive_keeps_batching_when_no_size_can_meet_its_target():
    sizes = [len(batch.requests) for batch in adaptive([0, *[1] * 5000], fixed_s=0.1).batches[1:-1]]
    assert min(sizes) == 64


def test_adaptive_does_not_shrink_batches_that_are_slow_because_of_a_long_output():
    jobs = jobs_of((0, 1, 5), *((1 + number / 80, 1, 70 if number % 10 == 0 else 10) for number in range(1600)))
    history = play(new_scheduler("adaptive:target_latency_ms=100"), jobs, lambda rows: 0.003 + 0.00005 * len(rows))
    assert max(end_s - job.arrived_s for end_s, job in zip(history.end_times_s, jobs, strict=True)) < 0.7


def test_continuous_starts_an_encoder_at_once_with_whatever_has_arrived():
    batches = play(new_scheduler("continuous", "encoder"), jobs_of((1, 5, 0), (1.001, 10, 0), (1.002, 30, 0))).batches
    assert [(batch.start_s, batch.computed_tokens) for batch in batches] == [(1, 5), (1.01, 60)]
