"""The default timeout, on a simulated server whose replies take minutes: a step takes 100 ms."""

import pytest
from pytest import approx

from harness.apis.route import Route
from harness.endpoints import preflight
from harness.errors import InputError
from harness.runner.loop import run_study
from harness.settings import Plan
from harness.studies.compare import Measure
from harness.studies.gate import Gate
from harness.studies.study import Observer
from tests.support.simulated import DECODER, store
from tests.support.simulated_machine import SimulatedPlayer
from tests.support.streams import PLAN
from tests.support.trials import formula

REASONING = {"profile": "steady", "output_tokens": "1000-3000", "concurrency": 2}


def played(study_class, *targets, **settings):
    study = study_class.prepare(targets, Plan.of(**settings), Observer())
    return study, run_study(study, SimulatedPlayer(formula("decoder", step=100)))


@pytest.mark.slow
def test_no_healthy_reply_of_the_sizing_or_the_hold_outlasts_the_default():
    _, digests = played(Measure, DECODER, **REASONING)
    longest_s = [each.requests.latency_ms.max() / 1000 for each in digests]
    assert sum(each > 120 for each in longest_s) == 2
    assert all(took_s < each.info.timeout_s for took_s, each in zip(longest_s, digests, strict=True))
    assert digests[-1].info.timeout_s == approx(3 * 300, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "timeout_s"), [({"timeout": 100}, 100), ({"output_tokens": 100}, 120)])
def test_the_users_timeout_stays_and_so_does_the_default_for_replies_of_seconds(settings, timeout_s):
    _, digests = played(Measure, DECODER, **REASONING | settings)
    assert {each.info.timeout_s for each in digests} == {timeout_s}


def test_a_limit_of_minutes_needs_no_flag():
    study = Measure.prepare([DECODER], Plan.of(**REASONING, slo="latency.p90<6m"), Observer())
    assert study.requirements.plan.timeout_s == 3 * 360


@pytest.mark.slow
def test_a_gate_repeats_the_timeout_of_each_stored_profile(tmp_path):
    long = tmp_path / "long.toml"
    long.write_text("[[lengths]]\nname = 'all'\nprompt_tokens = 32\noutput_tokens = 1000\n")
    profiles = ["steady", str(long)]
    study, digests = played(Measure, DECODER, profile=profiles, concurrency=2)
    store(tmp_path / "out", study, digests)
    _, digests = played(Gate, str(tmp_path / "out"), DECODER, profile=profiles)
    live = [each.info for each in digests if each.info.role == "measured" and not each.info.is_stored]
    assert {each.profile: each.timeout_s for each in live} == approx({"steady": 120, "long": 300}, rel=0.02)
    with pytest.raises(InputError, match="timeout_s is"):
        played(Gate, str(tmp_path / "out"), DECODER, profile=profiles, timeout=120)


@pytest.mark.parametrize(("settings", "timeouts_s"), [({}, [120, 900]), ({"timeout": 30}, [30, 30])])
def test_the_preflight_waits_for_a_long_reply_by_the_pace_of_a_short_one(monkeypatch, settings, timeouts_s):
    seen_s = []

    def exchange(endpoint, payload, reply, timeout_s, *_):
        seen_s.append(timeout_s)

    monkeypatch.setattr(preflight, "exchange", exchange)
    monkeypatch.setattr(preflight, "monotonic", lambda: 1.6 * len(seen_s))
    before = preflight.Preflight("a", PLAN.endpoint, Plan.of(**settings))
    for output_tokens in (16, 3000):
        before.send(Route("all", "m", "chat", "/"), preflight.small_row(output_tokens))
    assert seen_s == timeouts_s
