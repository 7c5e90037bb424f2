"""Streams whose tokens are grouped, blank, hidden or miscounted, against the timeline that they were made from."""

import random
from dataclasses import dataclass, field

import pytest
from pytest import approx

from tests.support.streams import END, chunk, record
from tests.support.trials import summary_of, trial
from tests.support.wire_formats import APIS, Usage, content_type, ending, text_chunk

WITH_REASONING_COUNTS = ["chat", "responses", "messages"]
WORDS = ["the", "of", "a", "water", "light", "between", "through", "small"]


def stream_of(api, chunks, end_s, usage, asked, at_limit=True, **endpoint):
    """Each chunk is its time and the arguments of `text_chunk`."""
    reads = [(chunk(text_chunk(api, *arguments)), at_s, at_s) for at_s, *arguments in chunks]
    last = chunk(ending(api, usage, at_limit)) + END
    return record(*reads, (last, end_s, end_s), api=api, asked=asked, kind=content_type(api), **endpoint)


def judged(made, slo="tpot.p50<10s"):
    """The result and the check of five rounds, each of which has twenty replies like this one."""
    rounds = [trial([made] * 20, round=number) for number in range(1, 6)]
    summary = summary_of(*rounds, command="run", slos=[slo], rounds=5)
    return summary.results[0], summary.checks[0]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("sends_blanks", [True, False])
def test_a_reply_that_ends_in_tokens_with_no_text_lasts_until_the_last_of_them(api, sends_blanks):
    chunks = [(0.02 * n, " a" if n <= 4 else "") for n in range(1, 17 if sends_blanks else 5)]
    result, check = judged(stream_of(api, chunks, 0.32, Usage(16), 16, ignore_eos=True), "latency.p50<200ms")
    assert (result.latency_ms.mean, result.tpot_ms.mean) == approx((320, 20), rel=0.01)
    assert check.verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("counted", [0, 1, 3, 900])
def test_a_count_that_the_stream_disproves_is_not_used(api, counted):
    result, _ = judged(stream_of(api, [(0.02 * n, " a") for n in range(1, 9)], 0.16, Usage(counted), 16, False))
    assert result.output_tokens == 8 * result.requests.ok
    assert result.tpot_ms.mean == approx(20)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("usage", [Usage(16), None])
def test_chunks_of_eight_words_give_the_true_tpot(api, usage):
    result, check = judged(stream_of(api, [(0.08, " a" * 8), (0.16, " a" * 8)], 0.16, usage, 16), "tpot.p50<8ms")
    assert result.tpot_ms.mean == approx(10)
    assert check.verdict == "fail"


@pytest.mark.parametrize(("shows_first_token", "ttft_s", "is_given"), [(True, 3, 1), (False, 0.05, 1), (False, 3, 0)])
def test_bundled_prose_has_a_tpot_unless_it_may_have_opened_with_silent_tokens(shows_first_token, ttft_s, is_given):
    chunks = [(ttft_s + 0.05 * n, " an unbelievably tiny") for n in range(60)]  # Three words are five tokens.
    made = stream_of("messages", chunks, chunks[-1][0], Usage(300), 999, False, shows_first_token=shows_first_token)
    assert trial([made]).requests.tpot_ms.dropna().tolist() == [approx(10, rel=0.01)] * is_given


def test_chunks_whose_text_does_not_show_their_tokens_give_no_tpot_and_no_pass():
    result, check = judged(stream_of("chat", [(0.08, "a"), (0.16, "a")], 0.16, Usage(16), 16), "tpot.p50<8ms")
    assert (result.tpot_ms, result.goodput_rps, check.verdict) == (None, None, "inconclusive")
    assert "tpot_unknown" in {problem.code for problem in result.problems}


@pytest.mark.parametrize("api", WITH_REASONING_COUNTS)
@pytest.mark.parametrize("reasoning", [1000, None])
def test_reasoning_that_is_only_summarised_is_no_part_of_tpot(api, reasoning):
    chunks = [(10, "I thought about it.", True), *((10 + 0.01 * n, " a") for n in range(1, 101))]
    result, _ = judged(stream_of(api, chunks, 11, Usage(1100, reasoning), 4096, False))
    assert (result.ttft_ms.mean, result.latency_ms.mean, result.tpot_ms.mean) == approx((10_000, 11_000, 10))


@pytest.mark.parametrize("clause", ["tpot.p50<8ms", "itl.p50<8ms"])
def test_a_buffered_stream_has_no_tpot_or_gaps_and_cannot_pass_on_them(clause):
    chunks = [(0.3 + 0.00002 * n, " a") for n in range(16)]
    result, check = judged(stream_of("chat", chunks, 0.301, Usage(16), 16), clause)
    assert (result.tpot_ms, result.itl_ms, check.verdict) == (None, None, "inconclusive")


def test_tokens_that_a_proxy_releases_in_blocks_give_the_true_tpot():
    chunks = [(0.08 * (1 + n // 8) + 0.00001 * n, " a") for n in range(32)]
    assert judged(stream_of("chat", chunks, 0.321, Usage(32), 32))[0].tpot_ms.mean == approx(10, rel=0.01)


@pytest.mark.slow
def test_a_late_finish_reason_does_not_lengthen_a_reply_whose_tokens_were_all_seen():
    result, _ = judged(stream_of("chat", [(0.02 * n, " a") for n in range(1, 9)], 0.5, Usage(8), 8))
    assert (result.latency_ms.mean, result.tpot_ms.mean) == approx((160, 20))


def test_heartbeats_with_empty_text_do_not_hide_a_stall():
    chunks = [(0.02, " a"), (0.5, ""), (1, ""), (1.02, " a")]
    assert judged(stream_of("chat", chunks, 1.02, Usage(2), 2))[0].itl_ms.max == approx(1000)


@pytest.mark.parametrize("api", APIS)
def test_no_stream_however_inconsistent_gives_a_record_with_impossible_bounds(api):
    rng = random.Random(api)
    for _ in range(500):
        times_s = sorted(rng.choice([0.01, 0.02, rng.random()]) for _ in range(rng.randint(1, 8)))
        texts = ["", " ", "a", " a b c", "é漢字", "x" * 3000]
        chunks = [(at_s, rng.choice(texts), rng.random() < 0.2, rng.choice([None, 1, 5])) for at_s in times_s]
        usage = rng.choice([None, Usage(rng.choice([0, 1, 2, 5, 8, 900]), rng.choice([None, 1, 5, 900]))])
        end_s, asked = times_s[-1] + rng.choice([0, 1]), rng.choice([None, 1, 5, 8])
        made = stream_of(api, chunks, end_s, usage, asked, rng.random() < 0.5, ignore_eos=rng.random() < 0.5)
        assert made.error is None
        assert 0 <= (made.least_tokens or 0) <= (made.most_tokens or 0)
        assert 0 <= (made.tpot_low_ms or 0) <= (made.tpot_high_ms or 0) * (1 + 1e-9)


@dataclass
class Story:
    """A reply that is made a token at a time, and what a server shows of it."""

    api: str
    step_s: float
    now_s: float
    tokens: int = 0
    chunks: list = field(default_factory=list)

    def make(self, count, text=None, is_reasoning=False, has_running_count=False):
        self.tokens += count
        self.now_s += count * self.step_s
        if text is not None:
            self.chunks.append((self.now_s, text, is_reasoning, self.tokens if has_running_count else None))


def random_stream(api, rng):
    """Return a record, its true latency and TPOT in ms, and whether it had one quirk or none."""
    story = Story(api, rng.uniform(0.005, 0.05), rng.choice([0.01, 0.2, 3]))
    quirks = {name for name in ("grouped", "blank", "silent", "reasoning", "miscounted") if rng.random() < 0.35}
    has_running_count = api in ("chat", "completions") and "miscounted" not in quirks and rng.random() < 0.3
    reasoning = None
    if "reasoning" in quirks and api in WITH_REASONING_COUNTS:
        reasoning = rng.randint(5, 500)
        story.make(reasoning, rng.choice([None, "A short summary of it."]), True, has_running_count)
    elif "silent" in quirks and rng.random() < 0.5:
        story.make(rng.randint(1, 20))
    count = rng.choice([4, 16, 60, 300])
    for number in range(count):
        size = rng.randint(1, 8) if "grouped" in quirks else 1
        text = "".join(f" {rng.choice(WORDS)}" for _ in range(size))
        if number > 1 and "blank" in quirks and rng.random() < 0.3:
            size, text = 1, ""
        if number > 1 and "silent" in quirks and rng.random() < 0.2:
            text = None
        story.make(size, text, False, has_running_count)
    for _ in range(rng.randint(0, 12) if quirks & {"blank", "silent"} else 0):
        story.make(1, "" if "blank" in quirks else None, False, has_running_count)
    # Nothing at all shows a token that has no chunk and no count, unless the reply's length was forced.
    is_forced = rng.random() < 0.5 or quirks >= {"silent", "miscounted"}
    usage = Usage(story.tokens, reasoning)
    if "miscounted" in quirks:
        usage = rng.choice([None, Usage(0), Usage(1), Usage(10 * story.tokens + 5000)])
    asked = story.tokens if is_forced else story.tokens + rng.randint(1, 500)
    made = stream_of(api, story.chunks, story.now_s, usage, asked, is_forced, ignore_eos=is_forced)
    return made, 1000 * story.now_s, 1000 * story.step_s, quirks


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_latency_and_tpot_are_within_5_percent_of_the_truth_or_not_given(api):
    rng, given = random.Random(api), []
    for _ in range(250):
        made, latency_ms, tpot_ms, quirks = random_stream(api, rng)
        [request] = (one := trial([made])).requests.itertuples()
        assert request.latency_ms == approx(latency_ms, rel=0.05), quirks
        if "tpot" in one.withheld:
            assert len(quirks) > 1 or quirks & {"silent", "grouped"}
        else:
            assert request.tpot_ms == approx(tpot_ms, rel=0.05), quirks
        given.append("tpot" not in one.withheld)
        if not given[-1] and given.count(False) <= 3:
            result, check = judged(made)
            assert (result.tpot_ms, check.verdict) == (None, "inconclusive")
    assert sum(given) > 0.5 * len(given)
