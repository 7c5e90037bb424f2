"""Looping and repeated replies count only against replies that should be like them."""

import numpy as np
import pytest
from scipy.stats import fisher_exact

from harness.analysis.replies import replies_by_target
from harness.generator.fingerprint import fingerprint_of
from harness.stats.counts import chance_of_so_few
from harness.store.records import EarlyReply
from tests.support.trials import manifest_of, record, trial


def traffic(text_of, seed=0, count=400, **fields):
    """About six requests are in flight. `text_of` gets how many were, the asked length and a random generator."""
    rng = np.random.default_rng(seed)
    due_s = np.cumsum(rng.exponential(1 / 40, count))
    records = []
    for number, at_s in enumerate(due_s):
        tokens = int(rng.choice([16, 200]))
        found = fingerprint_of(text_of(int(((due_s > at_s - 0.15) & (due_s <= at_s)).sum()), tokens, rng))
        records.append(
            record(number, at_s, 0.15, requested_output_tokens=tokens, checksum=found.checksum, loop=found.loop)
        )
    return trial(records, **fields)


def fluent(in_flight, tokens, rng):
    return " ".join(f"w{each}" for each in rng.integers(10**4, size=tokens))


def found_in(*trials):
    labels = list(dict.fromkeys(each.info.target for each in trials))
    return {
        label: each.degenerate for label, each in replies_by_target(manifest_of(labels=labels), trials, "p").items()
    }


@pytest.mark.parametrize(
    ("text", "loop"),
    [
        ("!!!!", "start"),
        ("the the the the", "start"),
        ("It is " + "so sad. " * 9, "end"),
        ("Yes.", None),
        ("No way", None),
    ],
)
def test_a_loop_is_told_from_prose(text, loop):
    assert fingerprint_of(text).loop == loop


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda text: "!" * len(text), "looping"),
        (lambda text: text[:40] + " and so on" * 20, "looping"),
        (lambda text: "Sorry, I cannot help.", "same"),
    ],
)
def test_a_fault_above_some_load_is_found_with_that_load(fault, kind):
    def text_of(in_flight, *more):
        return fault(fluent(in_flight, *more)) if in_flight > 4 else fluent(in_flight, *more)

    found = found_in(traffic(text_of))["a"]
    assert (found.kind, found.above_in_flight, found.other_count) == (kind, 4, 0)
    assert found.count >= 0.95 * found.of


def test_the_first_requests_stand_in_for_light_load_in_a_closed_loop():
    shouting = fingerprint_of("!!!!")
    fields = {"requested_output_tokens": 16, "checksum": shouting.checksum, "loop": shouting.loop}
    records = [record(number, number // 8 * 0.1, 0.1, **fields) for number in range(400)]
    for text, is_found in (("Hello there", True), ("!!!!!!", False)):
        early = [EarlyReply("all", 16, fingerprint_of(text))] * 2
        assert bool(found_in(trial(records, early_replies=early))) == is_found


@pytest.mark.slow
@pytest.mark.parametrize(
    "text_of",
    [
        lambda load, tokens, rng: "a " * tokens,
        lambda load, tokens, rng: " ".join(f"w{each}" for each in range(tokens)),
        lambda load, tokens, rng: "ba " * tokens if rng.random() < 0.6 else fluent(load, tokens, rng),
        lambda load, tokens, rng: fluent(load, 12, rng) + " end" * (tokens - 14),
    ],
    ids=["a mock", "a counting mock", "random weights", "forced lengths"],
)
def test_what_does_not_depend_on_load_raises_no_alarm(text_of):
    for seed in range(0, 16, 2):
        assert not found_in(traffic(text_of, seed), traffic(text_of, seed + 1, target="b"))


def test_a_side_that_always_shouts_is_at_fault_only_beside_one_that_varies():
    shouting = traffic(lambda *_: "!!!!", target="b", model="other")
    counting = traffic(lambda load, tokens, rng: " ".join(f"w{each}" for each in range(tokens)))
    assert {label: each.other_target for label, each in found_in(traffic(fluent), shouting).items()} == {"b": "a"}
    assert not found_in(counting, shouting)


def test_the_exact_test_is_fishers():
    assert chance_of_so_few([2], [30], [25], [70]) == pytest.approx(fisher_exact([[2, 28], [25, 45]], "less").pvalue)
    assert chance_of_so_few([0, 0], [1, 1], [3, 1], [3, 1]) == pytest.approx(1 / 4 * 1 / 2)
