"""A difference is explained by its part of the latency and its settings, and every result names its largest part."""

import shlex
from xml.etree import ElementTree

import pytest
from msgspec.structs import asdict
from pytest import approx

from harness.report import junit, markdown, statements
from harness.report.answer import answer_of
from harness.report.html import page
from harness.studies.compare import Compare
from harness.studies.gate import Gate
from targets.settings import parse_setup
from tests.support.trials import evenly, manifest_of, summary_of, trial
from tests.support.virtual_clock import blind, settings_of, simulated

ONE_STEP, DECODER = "model=synthetic", "model=synthetic-decoder"


def judged(study, baseline, candidate, seen=lambda made: made, rate_rps=20, **asked):
    manifest = manifest_of(study.__name__.lower(), rounds=5, **asked)
    trials = []
    for target, mode in zip(manifest.targets, (baseline, candidate), strict=True):
        target.settings = settings_of(mode)
        trials += [seen(simulated(mode, "steady", rate_rps, number=n, target=target.label)) for n in range(1, 6)]
    return manifest, *study(manifest).judge(trials)


@pytest.mark.slow
@pytest.mark.parametrize(("seen", "source"), [(lambda made: made, "batch_log"), (blind, "timing")])
@pytest.mark.parametrize(
    ("change", "part", "change_ms"), [("max_wait_ms=12", "fill_wait", 7), ("fixed_ms=9", "compute", 5)]
)
def test_a_difference_is_in_the_part_that_was_changed(seen, source, change, part, change_ms):
    _, summary, _ = judged(Compare, f"dynamic:{ONE_STEP}", f"dynamic:{ONE_STEP},{change}", seen)
    median = summary.comparisons[0]
    assert median.split_source == source
    assert getattr(median.split_ms, part) == approx(change_ms, rel=0.1)
    assert sum(filter(None, asdict(median.split_ms).values())) == approx(change_ms, rel=0.1)
    assert list(median.changed_settings) == [change.partition("=")[0]]


@pytest.mark.slow
def test_a_change_of_ttft_leaves_out_the_decode_time():
    _, summary, _ = judged(Compare, f"continuous:{DECODER}", f"continuous:{DECODER},fixed_ms=6", rate_rps=4)
    splits = {each.metric: each.split_ms for each in summary.comparisons}
    assert splits["ttft.p50"].compute == approx(2, abs=0.2)
    assert splits["latency.p50"].compute > 16 * 2 - 0.2


@pytest.mark.slow
def test_every_output_of_a_failed_gate_gives_the_size_the_part_and_the_setting():
    modes = f"dynamic:{ONE_STEP}", f"dynamic:{ONE_STEP},max_wait_ms=20"
    manifest, summary, evidence = judged(Gate, *modes, tolerances=["latency.p50=10%"])
    answer = answer_of(summary, manifest)
    failure = ElementTree.fromstring(junit.render(answer)).find(".//failure").get("message")
    comment = markdown.render("summary.md", answer).partition("###")[0]
    header = page.render(answer, evidence).partition("</header>")[0]
    for text in (" ".join([answer.headline, *answer.reasons]), comment, failure, header):
        assert f"{summary.checks[0].value - 1:+.1%}" in text
        assert f"filling batch (+{summary.comparisons[0].split_ms.fill_wait:.1f} ms)" in text
        assert "max_wait_ms 5 → 20" in text


@pytest.mark.slow
def test_the_winner_of_a_comparison_comes_with_its_reason():
    _, summary, _ = judged(Compare, f"dynamic:{ONE_STEP},max_wait_ms=20", f"dynamic:{ONE_STEP}")
    assert "mostly in filling batch (−1" in " ".join(statements.of_summary(summary))
    assert "max_wait_ms 20 → 5" in " ".join(statements.of_summary(summary))


def findings_of(mode, profile, rate_rps):
    summary = summary_of(simulated(mode, profile, rate_rps), settings=settings_of(mode))
    return summary.results[0], {each.code: each for each in summary.findings}


@pytest.mark.parametrize(
    ("mode", "profile", "rate_rps", "code", "words"),
    [
        (f"dynamic:{ONE_STEP},max_wait_ms=8", "steady", 400, "largest_part", "max_batch_size"),
        (f"dynamic:{ONE_STEP},max_wait_ms=16,fixed_ms=10", "steady", 150, "largest_part", "Lower max_wait_ms"),
        (f"continuous:{DECODER}", "mixed-length", 20, "long_requests", "just long requests"),
    ],
)
def test_a_run_with_no_known_fault_still_names_its_largest_part(mode, profile, rate_rps, code, words):
    found = findings_of(mode, profile, rate_rps)[1]
    assert list(found) == [code]
    assert words in found[code].message


def test_a_server_that_shows_nothing_still_gets_an_answer():
    made = trial(evenly(0.2, first_output_s=lambda n: n / 100 + 0.15, itl_ms=[50], chunks=2))
    [finding] = summary_of(made).findings
    assert "75% before their first token" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "rate_rps", "code"),
    [
        (f"dynamic:{ONE_STEP},max_wait_ms=50", 60, "needless_wait"),
        (f"continuous:{DECODER},max_num_seqs=3", 32, "batches_at_cap"),
    ],
)
def test_the_predicted_effect_is_what_its_own_command_would_measure(mode, rate_rps, code):
    prediction = findings_of(mode, "steady", rate_rps)[1][code].prediction
    _, _, now, advised, *flags = shlex.split(prediction.command)
    assert parse_setup(now.removeprefix("now=")).models.keys() == parse_setup(mode).models.keys()
    assert flags == ["-p", "p", "--rate", str(rate_rps)]
    confirmed = findings_of(advised.removeprefix("advised="), "steady", rate_rps)[0]
    assert prediction.predicted_ms == approx(confirmed.latency_ms.p95, rel=0.1)


@pytest.mark.slow
def test_the_queue_is_as_deep_as_arrivals_find_it():
    """Each batch empties the queue, so the depth at its start is 0, though most arrivals find the queue full."""
    result, _ = findings_of(f"dynamic:{ONE_STEP},fixed_ms=50,max_wait_ms=0,max_queue_size=4", "steady", 400)
    assert result.error_rate > 0.75
    assert result.batches.queue_depth_max == 4
    assert result.batches.queue_depth_mean == approx(3.5, abs=0.2)


def test_a_spike_is_not_blamed_for_a_request_that_came_after_the_recovery():
    made = simulated(f"dynamic:{ONE_STEP}", "spiky", 100)
    spikes = made.info.spikes
    late = (made.records.due_s - (spikes.start_s + spikes.length_s + 2)).abs().idxmin()
    made.records.loc[late, ["last_output_s", "ended_s"]] += 0.5
    result = summary_of(made).results[0]
    assert result.latency_ms.max > 500
    assert result.spikes[0].worst_latency_ms < 50


@pytest.mark.parametrize("rate_rps", [1, 1.5, 2, 2.5, 3, 4, 5, 6])
def test_lengths_are_not_blamed_on_a_model_whose_cost_ignores_them(rate_rps):
    assert "long_requests" not in findings_of(f"none:{ONE_STEP}", "mixed-length", rate_rps)[1]
