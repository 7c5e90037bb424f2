import numpy as np
import pytest
from pytest import approx
from scipy import stats

from harness.errors import InputError
from harness.load.prompts import Prompts
from harness.traffic.catalog import load_profiles
from harness.traffic.schedule import LengthOverrides, Timing
from harness.traffic.workload import Workload

CLEAN = "timestamp,prompt_tokens,output_tokens\n10,100,7\n10.5,200,8\n12,300,9\n"


def schedule(name, rate_rps, timing, round_number=1, overrides=None, **more):
    [source] = load_profiles([str(name)]).values()
    overrides = overrides or LengthOverrides()
    workload = Workload(name="", source=source, overrides=overrides, timing=timing, rate_rps=rate_rps, **more)
    return workload.schedule(0, round_number)


def load(tmp_path, content, name="trace.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    [source] = load_profiles([str(tmp_path / name)]).values()
    return source


def test_steady_gaps_are_exponential_at_the_rate():
    due_s = schedule("steady", 200, Timing(10, 100, 10))["due_s"]
    assert stats.kstest(np.diff(due_s), stats.expon(scale=1 / 200).cdf).pvalue > 0.01
    assert (due_s[0], due_s[-1]) == (approx(-10, abs=0.05), approx(110, abs=0.05))


def test_spikes_are_four_times_the_base_and_the_rate_is_the_mean():
    due_s = schedule("spiky", 160, Timing(2.5, 1000, 0))["due_s"]
    per_second_of_cycle = np.bincount((due_s[due_s >= 0] % 5).astype(int)) / 200
    assert per_second_of_cycle == approx([100, 400, 100, 100, 100], rel=0.03)


def test_mixed_length_is_mostly_short_and_long_in_both_prompt_and_output():
    requests = schedule("mixed-length", 1000, Timing(0, 50, 0))
    long = requests[requests["length_class"] == 1]
    assert len(long) / len(requests) == approx(0.1, abs=0.005)
    assert (long["prompt_tokens"].min(), long["prompt_tokens"].max()) == (128, 256)
    assert stats.chisquare(np.bincount(long["output_tokens"])[48:]).pvalue > 0.01


def test_a_round_is_repeatable_and_differs_from_the_next():
    first = schedule("mixed-length", 50, Timing(1, 5, 0))
    assert (first == schedule("mixed-length", 50, Timing(1, 5, 0))).all()
    assert (first[:50] != schedule("mixed-length", 50, Timing(1, 5, 0), round_number=2)[:50]).all()


def test_a_probe_holds_the_whole_mix_in_each_stretch():
    requests = schedule("mixed-length", None, Timing(0, 1, 0), concurrency=8, is_probe=True)
    assert set(requests["length_class"].reshape(-1, 64).sum(axis=1)) == {6, 7}


def test_prompts_have_their_length_and_never_repeat_between_trials():
    texts = [Prompts().text(length) for length in (1, 8, 9, 10_000, *[20] * 50)]
    assert [len(text.split()) for text in texts[:4]] == [1, 8, 9, 10_000]
    assert len({tuple(text.split()[:8]) for text in texts}) == len(texts)


def test_a_trace_is_rescaled_to_the_rate_and_then_cut(tmp_path):
    assert load(tmp_path, CLEAN).rate_rps == 1
    overrides = LengthOverrides(scale=0.03)
    requests = schedule(tmp_path / "trace.csv", 10, Timing(0, 0.1, 0), overrides=overrides)
    assert requests.tolist() == [(0, 3, 1, 0), (approx(0.05), 6, 1, 0)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").strip(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("10.5", "10,5"),
        CLEAN.replace("200", "2.000E+02"),
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", " , "),
        'Export of "Monday\n\n' + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("7\n", "7,\n").replace("200", '"200.0"'),
        "Note,Response tokens,Request tokens,Time\ncafé,9,300,12\n,7,100,10\n,8,200,10.5\n".encode("cp1252"),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 23:59:59+00:00,100,7\n"
        "2024-05-10 23:59:59.5000000+00:00,200,8\n2024-05-11T02:00:01+02:00,300,9",
    ],
)
def test_a_trace_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    trace = load(tmp_path, content)
    assert trace.times_s.tolist() == [0, 0.5, 2]
    assert (trace.lengths.prompt_tokens.tolist(), trace.lengths.output_tokens.tolist()) == ([100, 200, 300], [7, 8, 9])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no time column"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("output_tokens", "other"), "no output column.*GeneratedTokens"),
        (CLEAN.replace("200", "many"), "line 3: 'many' is not a count"),
        ("title\n\n" + CLEAN.replace("\n12", "\n\n12").replace("300", "-3"), "line 7: '-3'"),
        (CLEAN.replace("200", "1.000"), "line 3: '1.000'"),
        (CLEAN.replace("200", "1,200"), "line 3"),
        (CLEAN.replace("10.5", '"10,500"'), "line 3"),
        (CLEAN.replace("200", ""), "line 3"),
        (CLEAN.replace("10.5", "inf"), "line 3: 'inf' is not a number of seconds"),
        (CLEAN.replace("10,", "01/02/2024 10:00,"), "line 2.*2024-01-31"),
        (CLEAN.replace("10.5", "10").replace("12", "10"), "same time"),
        (CLEAN.split("\n")[0], "at least 2"),
    ],
)
def test_a_bad_trace_names_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_the_azure_trace_has_its_published_shape(shared_data):
    [trace] = load_profiles([str(shared_data / "traces/azure-2023-code.csv")]).values()
    assert (len(trace.times_s), round(trace.times_s[-1])) == (8819, 3436)
    assert (np.median(trace.lengths.prompt_tokens), np.median(trace.lengths.output_tokens)) == (1469, 13)


def test_a_profile_file_may_have_a_bom_and_state_its_rate(tmp_path):
    profile = load(tmp_path, "\ufeffrate = 3\r\n[[lengths]]\r\nprompt_tokens = 5\r\noutput_tokens = 6\r\n", "p.toml")
    assert (profile.rate, profile.lengths[0].output_tokens) == (3, 6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[lengths]]\nprompt_token = 5", "did you mean 'prompt_tokens'"),
        ("[[lengths]]\nprompt_tokens = {min = 9, max = 2}\noutput_tokens = 1", "min is above max"),
        ("rate = nan\n[[lengths]]\nprompt_tokens = 1\noutput_tokens = 1", "rate"),
        ("rate = = 1", "line 1"),
    ],
)
def test_a_bad_profile_names_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content, "p.toml")
