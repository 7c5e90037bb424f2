"""A sweep on the simulator, where a step of n sequences takes 4 + n ms, and live against the same formula."""

import csv
import dataclasses
import signal

import pytest
from pytest import approx

import harness
from harness.errors import InputError
from harness.report import statements
from harness.runner.loop import run_study
from harness.runner.resume import finished_trials, key_of
from harness.settings import Plan
from harness.studies.study import Observer
from harness.studies.sweep import Sweep
from tests.support.commands import bench, eventually, running
from tests.support.simulated import store
from tests.support.simulated_machine import Machine, SimulatedPlayer
from tests.support.trials import formula

DECODER = "continuous:model=synthetic-decoder,fixed_ms=4,per_item_ms=1,per_token_ms=0"


def prepared(axes, *targets, **settings):
    return Sweep.prepare(targets or [DECODER], dataclasses.replace(Plan.of(**settings), axes=axes), Observer())


def player(step_ms):
    return SimulatedPlayer(formula("decoder", step=step_ms, sequence=1), machine=Machine())


def swept(axes, *targets, step_ms=4, **settings):
    study = prepared(axes, *targets, **settings)
    return study.judge(run_study(study, player(step_ms))).summary


def holds_of(study, step_ms):
    """The timing that was asked for, since the simulator gives a closed loop a window of its own."""
    play, timings = player(step_ms), []

    def noting(trials):
        timings.extend(each.workload.timing for each in trials if each.role == "measured")
        return play(trials)

    return timings, run_study(study, noting)


@pytest.mark.slow
def test_every_combination_is_measured_and_matches_the_formula():
    summary = swept({"concurrency": [16, 1, 4], "output_tokens": ["32", "64"]}, cost_per_hour=3.6)
    assert [each.point for each in summary.results] == [
        {"concurrency": users, "output_tokens": tokens} for tokens in (32, 64) for users in (1, 4, 16)
    ]
    for result, point in zip(summary.results, summary.sweep, strict=True):
        users = result.point["concurrency"]
        assert point.tokens_per_s_per_user == approx(1000 / (4 + users), rel=0.04)
        assert point.output_tokens_per_s == approx(1000 * users / (4 + users), rel=0.04)
        assert result.cost.per_million_output_tokens == approx(1000 / result.output_tokens_per_s)
        assert result.cost.per_thousand_requests == approx(1 / result.throughput_rps)
        assert point.on_frontier


@pytest.mark.slow
def test_the_best_point_is_the_busiest_that_meets_the_slo():
    summary = swept({"concurrency": [1, 4, 16]}, slo="tpot.p95<10ms")
    assert [(each.meets_slo, each.is_best) for each in summary.sweep] == [(True, False), (True, True), (False, False)]
    assert [[miss.rule for miss in each.missed] for each in summary.sweep] == [[], [], ["tpot.p95<10ms"]]
    assert [each.slo_figures["tpot.p95"] for each in summary.sweep] == approx([5, 8, 20], rel=0.05)
    assert "concurrency 4" in statements.of_summary(summary)[0]
    assert summary.verdict is None
    assert swept({"concurrency": [1, 4]}, slo="tpot.p95<1ms").verdict == "fail"


@pytest.mark.slow
def test_a_point_that_only_queues_is_off_the_frontier():
    summary = swept({"concurrency": [4, 8]}, f"wide={DECODER}", f"narrow={DECODER},max_num_seqs=2", stream=False)
    assert [each.on_frontier for each in summary.sweep] == [True, True, False, False]


@pytest.mark.slow
def test_points_past_an_overload_are_skipped_for_that_target_alone():
    summary = swept({"rate": [5, 30, 40]}, f"wide={DECODER}", f"narrow={DECODER},max_num_seqs=1")
    assert [each.status for each in summary.sweep] == [*["measured"] * 4, "overloaded", "skipped"]
    assert len(summary.results) == 5
    assert "Skipped 1 of 6 points" in statements.of_summary(summary)[-1]


def test_slow_replies_get_a_window_that_does_not_understate_throughput():
    [_, point] = swept({"concurrency": [1, 8]}, step_ms=200).sweep
    assert point.output_tokens_per_s == approx(1000 * 8 / 208, rel=0.1)


@pytest.mark.slow
def test_even_the_first_point_of_long_replies_is_measured_once_the_server_has_filled():
    # With n in flight a reply takes 300 (36 + n) ms, and n is the rate times that: 15.4 s at 1 a second.
    [point] = swept({"rate": [1]}, f"{DECODER},max_num_seqs=64", step_ms=36, output_tokens=300, arrivals="even").sweep
    assert point.latency_ms.p50 == approx(10_800 / 0.7, rel=0.02)
    assert point.throughput_rps == approx(1, rel=0.03)


def test_users_beyond_the_batch_limit_lengthen_the_hold():
    study = prepared({"concurrency": [16]}, f"{DECODER},max_num_seqs=4", output_tokens=300)
    [timing], _ = holds_of(study, 36)
    assert timing.warmup_s == approx(2 * 48, rel=0.05)  # Four run at once, for 12 s.


def test_quick_requests_keep_their_short_holds():
    timings, digests = holds_of(prepared({"concurrency": [1, 4, 16]}), 4)
    assert [each.load_s for each in timings] == [6] * 3
    assert sum(each.info.load_s for each in digests if each.info.role != "measured") < 0.5


@pytest.mark.slow
def test_a_sweep_of_long_replies_goes_on_from_its_stored_trials(tmp_path):
    study = prepared({"concurrency": [2, 8]}, output_tokens=300)
    digests = run_study(study, player(36))
    assert sum(each.info.role == "bursts" for each in digests) > 1
    finished = finished_trials(store(tmp_path / "out", study, digests))
    again = run_study(
        prepared({"concurrency": [2, 8]}, output_tokens=300), lambda trials: [finished[key_of(each)] for each in trials]
    )
    assert [each.info for each in again] == [each.info for each in digests]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"concurrency": [1], "rate": [2]}, "give only one"),
        ({"concurrency": "1,x"}, "--concurrency is not valid"),
        ({"concurrency": [0]}, "--concurrency"),
        ({"prompt_tokens": "8,9-2"}, "min is above max"),
        ({"concurrency": list(range(1, 300))}, "over the limit of 256"),
        ({"profile": "all"}, "one profile"),
    ],
)
def test_a_bad_list_is_refused(tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        harness.sweep(DECODER, out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.load
def test_a_stopped_sweep_goes_on_where_it_was_and_matches_the_formula(tmp_path):
    line = f"sweep {DECODER} --concurrency 1,4,16 --output-tokens 8,16 --duration 2 --warmup 0.5 --out out"
    with running(line, tmp_path) as process:
        eventually(lambda: list(tmp_path.glob("out/trials/0003-*/trial.json")))
        assert "still writing" in bench(line, tmp_path).stderr
        process.send_signal(signal.SIGINT)
        assert "repeat the command" in " ".join(process.communicate(timeout=30)[0].split())
    first = (first_path := next(tmp_path.glob("out/trials/0001-*/trial.json"))).read_bytes()
    assert "with other flags" in bench(line.replace("1,4", "2,4"), tmp_path).stderr
    run = bench(line, tmp_path)
    assert run.exit_code == 0
    assert first_path.read_bytes() == first
    assert [each["rounds"] for each in run.summary["results"]] == [1] * 6
    assert not run.summary["partial"]
    with (run.folder / "sweep.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6
    for row in rows:
        assert float(row["tpot_ms.p50"]) == approx(4 + int(row["point.concurrency"]), rel=0.2)
    assert bench("report out", tmp_path).stdout == run.stdout
    assert "not empty" in bench(line, tmp_path).stderr
