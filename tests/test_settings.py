"""Each setting is declared once, and becomes a field of an immutable plan."""

import dataclasses

import pytest

from harness import keywords
from harness.settings import Plan
from tests.support.paths import ROOT


def test_values_are_parsed_into_fields_with_units():
    plan = Plan.of(duration="1.5m", slo="ttft.p99<1s", header=["A: b"], extra_body='{"n": 1}', rate=None)
    assert plan.duration_s == 90
    assert plan.slos == ("ttft.p99<1s",)
    assert plan.headers == {"A": "b"}
    assert plan.extra_body == {"n": 1}
    assert plan.given == {"duration", "slo", "header", "extra_body"}


def test_a_plan_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Plan().rounds = 2


def test_a_given_setting_overrides_a_default_even_if_it_equals_the_built_in_value():
    plan = Plan.of(rounds=1).with_defaults(Plan.of(rounds=5, seed=7))
    assert plan.rounds == 1
    assert plan.seed == 7


def test_any_pace_overrides_every_default_pace():
    plan = Plan.of(concurrency=4).with_defaults(Plan.of(rate=10))
    assert plan.concurrency == 4
    assert plan.rate_rps is None


def test_the_stub_for_type_checkers_is_current():
    assert (ROOT / "harness/keywords.pyi").read_text() == keywords.stub(), "run: make format"
