"""What reports say about cost curves."""

import csv

import pytest

from harness.report import curves, statements
from harness.report.answer import answer_of
from harness.store.summary import Summary
from tests.support.answers import curve_of, hand_made, written


@pytest.mark.parametrize(
    ("ratios", "words"),
    [
        ((1.25, 1.01, 0.97), "prefill +25%, decode unchanged"),
        ((1.0, 1.19, 1.2), "decode +20%, prefill unchanged"),
        ((1.0, 1.02, 1.35), "decode +35% at 26 requests, and unchanged at 1; prefill unchanged"),
        ((1.0, 1.5, 1.2), "decode +50% at 1 request, and +20% at 26; prefill unchanged"),
        ((1.08, 0.8, 0.8), "decode -20%, prefill +8% (unclear)"),
    ],
)
def test_a_sentence_says_where_the_curve_moved(ratios, words):
    summary = Summary(results=[], curves=[curve_of("a"), curve_of("b", ratios)])
    assert curves.change_sentences(summary, "p", "b") == [f"The cost curve of b, against the baseline a: {words}."]


@pytest.mark.parametrize(("before", "after", "ran"), [(None, 8, 26), (16, 8, 16), (8, 8, None), (8, None, None)])
def test_a_lower_batch_limit_is_named(before, after, ran):
    sides = [curve_of("a", max_batch=before), curve_of("b", (1, 1, 1), max_batch=after)]
    [sentence] = curves.change_sentences(Summary(results=[], curves=sides), "p", "b")
    limit = f"it runs at most 8 requests at once, and the baseline ran {ran}; " if ran else ""
    assert sentence.endswith(f": {limit}prefill unchanged, decode unchanged.")


@pytest.mark.parametrize("order", [["a", "b"], ["b", "a"]])
def test_a_winner_comes_with_the_curve_whichever_target_it_is(order):
    summary, _, _ = hand_made("compare", "no verdict")
    summary.curves = [curve_of("a"), curve_of("b", (1.25, 1, 1))]
    summary.rankings[0].order = order
    summary.rankings[0].winner = order[0]
    assert "prefill +25%, decode unchanged" in " ".join(statements.of_summary(summary))


def test_a_gate_that_fails_in_its_bursts_says_where_in_every_output(tmp_path):
    run = written(tmp_path, *hand_made("gate", "fail in bursts"))
    files = [(run.folder / name).read_text() for name in ("summary.md", "report.html", "junit.xml")]
    for text in (" ".join(run.text.split()), *files):
        assert "cost (prefill of 1,950 tokens) changed by +25.0%, from 160 ms to 200 ms" in text
        assert "prefill +25%, decode unchanged" in text
        assert "Not all of the trials" not in text
    rows = list(csv.DictReader((run.folder / "cost_points.csv").read_text("utf-8-sig").splitlines()))
    assert [row["ratio"] for row in rows if row["phase"] == "prefill"] == ["", "1.25"]


def test_a_probes_headline_gives_its_curve():
    summary, manifest, _ = hand_made("probe", "no verdict")
    assert answer_of(summary, manifest).headline == (
        "a on p: prefill takes 0.0821 ms a token; a step takes 20.0 ms for 1 and 26.0 ms for 26; "
        "it runs at least 26 at once"
    )


def test_whole_replies_are_tabled_as_calls():
    curve = curve_of("a", streams=False, prefill_ms_per_token=None)
    [table] = curves.exhibit([curve]).tables
    assert table.headers == ["target", "call ms\nat 1", "call ms\nat 26", "batch\nlimit"]
    assert table.rows == [["a", "20.0", "26.0", "26 or more"]]
