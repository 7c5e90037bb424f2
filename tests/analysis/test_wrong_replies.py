"""A checked reply is wrong only if load made it so."""

import json
import random

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.spatial.distance import cosine

from harness.analysis.replies import replies_by_target
from harness.analysis.replies.outcomes import distance_between
from harness.analysis.verdicts.reply_checks import reply_checks
from harness.traffic import prose, word_lists
from targets.batch_log import Batch, Visit
from tests.support.trials import manifest_of, record, trial

LISTS = [" ".join(word_lists.draw_list(random.Random(number))) for number in range(50)]
VECTORS = np.random.default_rng(0).normal(size=(50, 1, 64))
VERIFYING = manifest_of("run", verifies=True)


def sent(role, replies, has_lists=True, target="a", **tables):
    """`replies` has pairs of a request's number and its reply."""
    records = [
        record(f"{role}{at}", at, 1, check_number=number, check_words=LISTS[number] if has_lists else None, reply=reply)
        for at, (number, reply) in enumerate(replies)
    ]
    return trial(records, role=role, concurrency=8, rate_rps=None, target=target, **tables)


def of_lists(under_load, alone, **tables):
    loaded = sent("checked", (dict(enumerate(LISTS)) | under_load).items(), **tables)
    return replies_by_target(VERIFYING, [loaded, sent("alone", alone)], "p")["a"]


def numbers(loaded, *tries, target="a"):
    def as_replies(vectors):
        return [(number, json.dumps(each.tolist())) for number, each in enumerate(vectors)]

    alone = [sent("alone", as_replies(each), False, target) for each in tries]
    return [sent("checked", as_replies(loaded), False, target), *alone]


def test_the_lists_share_no_word_with_the_text_around_them():
    prompt = word_lists.prompt_for(["?"], " ".join(prose.WORDS), "", 1)
    assert word_lists.listed_in(prompt) == []


@pytest.mark.parametrize(
    ("alone", "counts"),
    [
        ([LISTS[7]] * 4, (50, 1)),
        (["Hello", "Hello"], (49, 0)),
        (["Hello", *[LISTS[7]] * 3], (50, 1)),
        ([LISTS[7], LISTS[7], "Hello", LISTS[7]], (49, 0)),
        ([LISTS[7]], (7, 0)),
    ],
    ids=["right alone", "no better alone", "served again by a cache", "a near tie", "not yet settled"],
)
def test_a_missing_list_is_wrong_only_if_every_wording_gives_it_alone(alone, counts):
    replies = of_lists({7: "Hello"}, [(7, each) for each in alone])
    assert (replies.checked, replies.wrong) == counts
    assert not replies.is_proven


def test_a_skipped_word_that_recurs_alone_is_the_models_own():
    skipping = " ".join(LISTS[7].split()[:-1])
    assert of_lists({7: skipping}, [(7, skipping)]).checked == 49


@pytest.mark.parametrize(("ending", "counts"), [("", (49, 0)), (",The", (50, 1))])
def test_a_reply_that_stops_after_the_start_that_it_was_given_says_nothing(ending, counts):
    replies = of_lists({7: f'The list is: "{LISTS[7].split()[0]}{ending}'}, [(7, LISTS[7])] * 4)
    assert (replies.checked, replies.wrong) == counts


def test_a_list_that_is_repeated_belongs_to_no_other_request():
    rotated = " ".join(LISTS[3].split()[4:] + LISTS[3].split()[:4])
    loaded = sent("checked", [(3, f"{LISTS[3]} {LISTS[3]}"), (4, rotated)])
    loaded.records.loc[1, "check_words"] = rotated
    assert replies_by_target(VERIFYING, [loaded], "p")["a"].wrong == 0


def test_a_success_without_the_numbers_that_it_has_alone_is_wrong():
    loaded, *alone = numbers(VECTORS, VECTORS, VECTORS[:3])
    loaded.records.loc[:2, "reply"] = None
    assert replies_by_target(VERIFYING, [loaded, *alone], "p")["a"].wrong == 3


def test_a_reply_may_dress_its_list_in_any_way():
    dressed = "Sure! " + "\n".join(f"{at}. {word.title()}" for at, word in enumerate(LISTS[3].split()[1:])) + " A fox."
    assert of_lists({3: dressed}, []).checked == 50


def test_one_reply_with_words_of_another_request_is_proof():
    replies = of_lists({3: f"{LISTS[3]} {' '.join(LISTS[5].split()[2:7])}"}, [])
    assert (replies.wrong, replies.is_proven, replies.examples[0].owner) == (1, True, "checked5")


def test_the_batches_show_that_the_wrong_ones_were_preempted():
    ids, struck = [f"checked{number}" for number in range(50)], range(10, 17)
    others = [each for number, each in enumerate(ids) if number not in struck]
    steps = [(ids, 0), (others, 7), (ids, 0)]
    batches = [
        Batch(start_s=at, end_s=at + 1, requests=own, preemptions=count) for at, (own, count) in enumerate(steps)
    ]
    visits = [Visit(id=each, arrived_s=0, last_output_s=3) for each in ids]
    alone = [(number, LISTS[number]) for number in struck] * 4
    replies = of_lists(dict.fromkeys(struck, "Hello"), alone, batches=batches, visits=visits)
    [check] = reply_checks(VERIFYING, "p", {"a": replies})
    assert check.verdict == "fail"
    assert "all 7 were preempted, against 0 of 43 right ones" in check.reason


def test_the_distance_is_the_cosine_distance_and_sees_scale_and_nan():
    one, other = (each / np.linalg.norm(each) for each in VECTORS[:2, 0])
    assert distance_between(one, other) == pytest.approx(cosine(one, other))
    assert distance_between(one, 2 * one) == pytest.approx(1 / 5)
    assert distance_between(one, np.append(one[1:], np.nan)) == 2


def test_swapped_numbers_have_an_owner_and_rounding_is_right():
    loaded = VECTORS[[1, 0, *range(2, 50)]].astype(np.float16).astype(float)
    replies = replies_by_target(VERIFYING, numbers(loaded, VECTORS, VECTORS[:2]), "p")["a"]
    assert (replies.checked, replies.wrong, replies.method) == (50, 2, "numbers")
    assert [each.owner for each in replies.examples] == ["checked1", "checked0"]


@pytest.mark.parametrize(
    ("trials", "cause"),
    [
        (numbers(VECTORS, -VECTORS, VECTORS[::-1]), "even alone"),
        (numbers(VECTORS * 0, VECTORS * 0), "the same numbers"),
    ],
)
def test_numbers_that_are_random_or_constant_are_unchecked(trials, cause):
    replies = replies_by_target(VERIFYING, trials, "p")["a"]
    assert replies.checked == 0 and cause in replies.unchecked_reason


def test_an_unasked_gate_blames_only_a_dependence_on_the_batch_that_the_baseline_lacks():
    quantised = VECTORS + 0.3 * np.random.default_rng(1).normal(size=VECTORS.shape)

    def verdicts(baseline, manifest):
        trials = numbers(baseline, VECTORS, VECTORS) + numbers(quantised, VECTORS, VECTORS, target="b")
        return [
            each.verdict
            for each in reply_checks(manifest, "p", replies_by_target(manifest, trials, "p"))
            if each.target == "b"
        ]

    gate = manifest_of("gate")
    assert verdicts(quantised, gate) == []
    assert verdicts(VECTORS, gate) == ["fail"]
    assert verdicts(VECTORS[:0], gate) == ["inconclusive"]
    assert verdicts(quantised, replace(gate, question=replace(gate.question, verifies=True))) == ["fail"]
    assert verdicts(VECTORS, replace(gate, question=replace(gate.question, max_distance=0.2))) == ["pass"]
