"""Generated schedules against their distributions, with fixed seeds."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from harness.errors import InputError
from harness.report import preview
from harness.traffic.schedule import share_of
from tests.support.traffic import load, schedule, source, workload

FIXED = "[[lengths]]\nprompt_tokens = 1\noutput_tokens = 1\n"
WHOLE = {"warmup_s": 0, "cooldown_s": 0}


def window(requests, duration_s):
    return requests["due_s"][(requests["due_s"] >= 0) & (requests["due_s"] < duration_s)]


def test_steady_gaps_are_exponential_at_the_rate():
    due_s = schedule("steady", rate_rps=200, duration_s=100)["due_s"]
    assert stats.kstest(np.diff(due_s), stats.expon(scale=1 / 200).cdf).pvalue > 0.01
    assert due_s[0] == approx(-10, abs=0.05)
    assert due_s[-1] == approx(110, abs=0.05)


def test_even_gaps_are_equal_and_fill_the_window_exactly():
    requests = schedule("steady", rate_rps=30, duration_s=7, arrivals="even")
    assert np.diff(requests["due_s"]) == approx(1 / 30)
    assert len(window(requests, 7)) == 210


@pytest.mark.parametrize("shape", [0.25, 4])
def test_gamma_gaps_have_their_shape_at_the_same_mean(shape):
    due_s = schedule("steady", rate_rps=200, duration_s=100, burstiness=shape)["due_s"]
    assert stats.kstest(np.diff(due_s), stats.gamma(shape, scale=1 / 200 / shape).cdf).pvalue > 0.01


def test_a_short_bursty_window_does_not_open_with_an_extra_burst():
    bursty = workload("steady", rate_rps=10, duration_s=1, burstiness=0.1, **WHOLE)
    assert np.mean([len(bursty.schedule(0, number)) for number in range(1500)]) == approx(10, rel=0.06)


def test_spikes_are_four_times_the_base_and_the_rate_is_the_mean():
    due_s = window(schedule("spiky", rate_rps=160, duration_s=1000, warmup_s=2.5), 1000)
    assert np.bincount((due_s % 5).astype(int)) / 200 == approx([100, 400, 100, 100, 100], rel=0.03)


def test_a_ramp_is_straight_scales_with_the_rate_and_holds_its_ends():
    assert source("ramp").own_rps == approx(35)
    assert workload("ramp").timing.duration_s == 30
    due_s = schedule("ramp", rate_rps=3500, arrivals="even")["due_s"]
    wanted = [500] * 3 + [500 + 225 * (second + 0.5) for second in range(20)] + [5000] * 20
    assert np.histogram(due_s, np.arange(-3, 41))[0] == approx(wanted, abs=1.5)


def test_a_silent_stage_is_silent_and_a_longer_window_repeats_the_stages(tmp_path):
    load(tmp_path, "[[stages]]\nlength_s = 1\nrate = 0\n[[stages]]\nlength_s = 1\nrate = 1000\n" + FIXED, "p.toml")
    due_s = schedule(tmp_path / "p.toml", duration_s=4, cooldown_s=1)["due_s"]
    assert np.histogram(due_s, np.arange(-1, 6))[0] == approx([0, 0, 1000, 0, 1000, 1000], rel=0.1)


@pytest.mark.parametrize("name", ["steady", "spiky", "ramp", "chat"])
@pytest.mark.parametrize("count", [1, 7, 1000])
def test_a_count_is_exact_with_or_without_load_around_it(name, count):
    for number in range(10):
        assert len(schedule(name, number, rate_rps=33, requests=count)) == count
    padded = workload(name, rate_rps=330, requests=count, warmup_s=1, cooldown_s=1)
    requests = padded.schedule(0, 1)
    assert len(window(requests, padded.timing.duration_s)) == count < len(requests)
    assert (np.diff(requests["due_s"]) >= 0).all()


def test_counted_arrivals_are_still_poisson_and_a_duration_can_cut_them_short():
    due_s = schedule("steady", rate_rps=100, requests=20_000)["due_s"]
    assert stats.kstest(np.diff(due_s), stats.expon(scale=0.01).cdf).pvalue > 0.01
    assert schedule("steady", rate_rps=100, requests=20_000, duration_s=10)["due_s"] == approx(due_s[due_s < 10])


def test_mixed_length_is_mostly_short_and_long_in_both_prompt_and_output():
    requests = schedule("mixed-length", rate_rps=1000, duration_s=50)
    long = requests[requests["length_class"] == 1]
    assert len(long) / len(requests) == approx(0.1, abs=0.005)
    assert long["prompt_tokens"].min() == 128
    assert long["prompt_tokens"].max() == 256
    assert stats.chisquare(np.bincount(long["output_tokens"])[48:]).pvalue > 0.01


def test_log_normal_lengths_are_cut_off_at_their_bounds_and_not_piled_on_them(tmp_path):
    lengths = "prompt_tokens = {median = 2000, sigma = 0.8}\n"
    lengths += "output_tokens = {median = 2000, sigma = 1, min = 1000, max = 3000}"
    load(tmp_path, f"[[lengths]]\n{lengths}", "p.toml")
    requests = schedule(tmp_path / "p.toml", rate_rps=1, requests=20_000)
    assert stats.kstest(requests["prompt_tokens"], stats.lognorm(0.8, scale=2000).cdf).pvalue > 0.01
    cut = stats.truncnorm(np.log(0.5), np.log(1.5))
    assert stats.kstest(np.log(requests["output_tokens"] / 2000), cut.cdf).pvalue > 0.01


def test_a_round_is_repeatable_and_differs_from_the_next():
    first = schedule("mixed-length", rate_rps=50)
    assert (first == schedule("mixed-length", rate_rps=50)).all()
    assert (first[:50] != schedule("mixed-length", 2, rate_rps=50)[:50]).all()


@pytest.mark.parametrize("inputs", [1, 3])
def test_a_probe_holds_the_whole_mix_in_each_stretch(inputs):
    closed = workload("mixed-length", concurrency=8, inputs_per_request=inputs)
    classes = replace(closed, fills_queue=True).schedule(0, 0)["length_class"].reshape(-1, 64, inputs)
    assert set(classes[:, :, 0].sum(axis=1)) == {6, 7}
    assert (classes == classes[:, :, :1]).all()


@pytest.mark.parametrize(("inputs", "workers"), [(1, 1), (1, 3), (4, 3), (2, 20)])
def test_workers_split_a_schedule_by_whole_requests(inputs, workers):
    whole = schedule("mixed-length", rate_rps=10, requests=11, inputs_per_request=inputs)
    for worker in range(workers):
        assert (
            share_of(whole.tobytes(), inputs, None, worker, workers) == whole.reshape(11, -1)[worker::workers].tobytes()
        )


def test_workers_split_a_closed_loop_by_its_users_turns():
    whole = schedule("mixed-length", concurrency=3)[:7]
    assert [share_of(whole.tobytes(), 1, 3, worker, 2) for worker in (0, 1)] == [
        whole[rows].tobytes() for rows in ([0, 2, 3, 5, 6], [1, 4])
    ]


def test_a_count_that_ends_a_cycle_does_not_wait_through_the_next_ones_silence(tmp_path):
    load(tmp_path, "[[stages]]\nlength_s = 2\nrate = 0\n[[stages]]\nlength_s = 2\nrate = 50\n" + FIXED, "p.toml")
    assert workload(tmp_path / "p.toml", requests=100).timing.duration_s == 4
    assert len(schedule(tmp_path / "p.toml", requests=100)) == 100


def test_a_preview_shows_the_spikes_and_the_lengths():
    text = preview.render(workload("spiky", rate_rps=160, arrivals="even"), 0)
    top = next(line for line in text.splitlines() if "│" in line)
    assert top.split("│") == ["      402/s ", "      ██████                        ██████"]
    assert "1,600 requests in 10.0 s" in text
    assert max(map(len, text.splitlines())) == 80
    assert text.split()[-6:] == ["output", *["16"] * 5]


def test_a_profile_file_may_have_a_bom_and_state_its_rate(tmp_path):
    profile = load(tmp_path, "\ufeffrate = 3\r\n[[lengths]]\r\nprompt_tokens = 5\r\noutput_tokens = 6\r\n", "p.toml")
    assert profile.own_rps == 3
    assert profile.settings.lengths[0].output_tokens == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[lengths]]\nprompt_token = 5", "did you mean 'prompt_tokens'"),
        ("[[lengths]]\nprompt_tokens = {min = 9, max = 2}\noutput_tokens = 1", "min is above max"),
        ("[[lengths]]\nprompt_tokens = {median = 9}\noutput_tokens = 1", "median and sigma"),
        ("[[lengths]]\nprompt_tokens = 1", "needs prompt_tokens and output_tokens"),
        ("[[lengths]]\nprompts = 'gone.txt'", "cannot read .*gone.txt"),
        ("rate = nan\n" + FIXED, "rate"),
        ("arrivals = 'gamma'\n" + FIXED, "need a burstiness"),
        ("[[stages]]\nlength_s = 1\nrate = 0\n" + FIXED, "rate of 0"),
        ("rate = 1\n[[stages]]\nlength_s = 1\nrate = 1\n" + FIXED, "leave out rate"),
        ("rate = = 1", "line 1"),
    ],
)
def test_a_bad_profile_names_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content, "p.toml")
