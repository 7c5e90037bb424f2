"""TTFT, TPOT and token counts, against a known timeline of one token every 20 ms."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from harness.generator.http import MAX_LINE_BYTES
from tests.support.replies import DONE, delta, event
from tests.support.streams import END, chunk, record
from tests.support.trials import evenly, summary_of, trial

STEP_S = 0.02


def usage(tokens, reasoning=0, **more):
    return {"completion_tokens": tokens, "completion_tokens_details": {"reasoning_tokens": reasoning}, **more}


def timed(events, cut=0):
    """Each event is its step and its bytes. Each is cut into two reads, of which the first comes a little earlier."""
    reads = []
    for step, data in events:
        data, at_s = chunk(data), step * STEP_S
        reads += [(data[:at], at_s - 0.001, 0)] if (at := cut % (len(data) - 4)) else []
        reads.append((data[at:], at_s, 0))
    return record(*reads, (chunk(DONE) + END, events[-1][0] * STEP_S, 0))


def result_of(made):
    [result] = summary_of(trial([made])).results
    return result, {problem.code for problem in result.problems}


@pytest.mark.slow
@settings(max_examples=60)
@given(
    bundles=st.lists(st.integers(1, 10), min_size=2, max_size=8),
    choices=st.integers(1, 4),
    reasoning=st.sampled_from(["none", "hidden", "shown"]),
    has_running_usage=st.booleans(),
    is_bundled=st.booleans(),
    cut=st.integers(0, 500),
)
def test_the_figures_match_the_timeline_or_are_not_given(
    bundles, choices, reasoning, has_running_usage, is_bundled, cut
):
    bundles = bundles if is_bundled else [1] * len(bundles)
    step = hidden = 20 * (reasoning == "hidden")
    events = []
    for number, size in enumerate(bundles):
        step += size
        part = {"reasoning_content" if reasoning == "shown" and not number else "content": "a"}
        running = {"usage": usage(step)} if has_running_usage else {}
        events += [(step, event(choices=[{"index": index, "delta": part}], **running)) for index in range(choices)]
    reasoned = hidden or bundles[0] * (reasoning == "shown")
    made = timed([*events, (step, event(choices=[], usage=usage(choices * step, choices * reasoned)))], cut)
    [request] = trial([made]).requests.itertuples()
    assert request.tokens == choices * step
    assert request.ttft_ms == approx(20 * (hidden + bundles[0]))
    assert sorted(request.itl_ms) == approx(sorted([20 * size for size in bundles[1:]] * choices))
    if max(bundles) == 1 or (has_running_usage and choices == 1):
        assert request.tpot_ms == approx(20)
    else:
        result, problems = result_of(made)
        assert result.tpot_ms.mean == approx(20, rel=0.05) if result.tpot_ms else "tpot_unknown" in problems


@pytest.mark.parametrize("counts", [usage(26, 20), usage(6, 20), usage(30, 20, prompt_tokens=1, total_tokens=51)])
def test_hidden_reasoning_is_no_part_of_tpot_however_the_server_counts_it(counts):
    visible = {26: 6}.get(counts["completion_tokens"], counts["completion_tokens"])
    events = [(21 + number, delta(content="a")) for number in range(visible)]
    result, problems = result_of(timed([*events, (20 + visible, event(choices=[], usage=counts))]))
    assert result.tpot_ms.mean == approx(20)
    assert result.output_tokens == 20 + visible
    assert "hidden_reasoning" in problems


def test_choices_that_run_one_after_another_are_each_timed_alone():
    events = [
        (step, event(choices=[{"index": step // 100, "delta": {"content": "a"}}])) for step in (1, 2, 3, 101, 102)
    ]
    assert result_of(timed(events))[0].tpot_ms.mean == approx(20)


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("repetition", "cut_short"),
        ("timeout", "timeout"),
        ("cancelled", "cancelled_by_server"),
        ("content_filter", "content_filter"),
    ],
)
def test_a_reply_that_the_server_cut_short_is_a_failure_of_that_kind(reason, cause):
    assert timed([(1, delta(content="a")), (2, delta(reason))]).error == cause


@pytest.mark.parametrize("every", [1, 2])
def test_replies_with_no_output_are_over_any_limit_on_ttft(every):
    def records():
        return evenly(0.05, chunks=lambda n: n % every, first_output_s=lambda n: n / 100 + 0.01 if n % every else None)

    rounds = [trial(records(), round=number) for number in range(1, 6)]
    summary = summary_of(*rounds, command="run", slos=["ttft.p90<200ms", "goodput>1"], rounds=5)
    assert summary.checks[0].verdict == "fail"
    assert summary.results[0].goodput_rps == approx(100 - 100 / every, abs=1)
    assert "no_output" in {problem.code for problem in summary.results[0].problems}


def test_a_line_that_never_ends_fails_at_the_limit():
    piece = chunk(b"a" * 2**16)
    assert record(*[(piece, 1, 0)] * (MAX_LINE_BYTES // 2**16 + 1)).error == "reply_too_large"
