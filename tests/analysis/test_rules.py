"""SLO clauses and tolerances, from text."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from harness import InputError
from harness.analysis.verdicts.rules import parse_clause, parse_tolerance


@pytest.mark.parametrize(
    ("text", "metric", "limit"),
    [
        ("ttft.p99<500ms", "ttft.p99", 500),
        (" Latency.P99.9 <= 1.5 S ", "latency.p99.9", 1500),
        ("latency.p999<2m", "latency.p99.9", 120_000),
        ("itl.mean<500us", "itl.mean", 0.5),
        ("tpot.p50[model=org/m-1.5:q4]<.5ms", "tpot.p50[model=org/m-1.5:q4]", 0.5),
        ("error_rate[phase=stage 2]<0.1%", "error_rate[phase=stage 2]", 0.001),
        ("throughput>100", "throughput", 100),
        ("goodput >= 2/s", "goodput", 2),
    ],
)
def test_clauses(text, metric, limit):
    clause = parse_clause(text)
    assert str(clause.metric) == metric
    assert clause.limit == approx(limit)


def test_a_tolerance_bounds_a_rise_a_drop_or_points():
    limits = [parse_tolerance(text).limit for text in ("latency.p99=25%", "throughput = 10 %", "error_rate=0.5%")]
    assert limits == approx([1.25, 0.9, 0.005])


@pytest.mark.parametrize(
    ("parse", "text", "words"),
    [
        (parse_clause, "ttft.p99<500", "needs the unit"),
        (parse_clause, "error_rate<0.01", "needs the unit %"),
        (parse_clause, "latncy.p99<1s", "did you mean 'latency'?"),
        (parse_clause, "latency<1s", ".mean or a percentile"),
        (parse_clause, "latency.p100<1s", ".mean or a percentile"),
        (parse_clause, "latency.max<1s", ".mean or a percentile"),
        (parse_clause, "latency.p99>1s", "takes <"),
        (parse_clause, "throughput<5", "takes >"),
        (parse_clause, "throughput>5ms", "needs the unit /s"),
        (parse_clause, "error_rate<=0%", "limit of 0"),
        (parse_clause, "latency.p99<-1s", "and a limit"),
        (parse_clause, "latency.p99[class=a]<1s", "kind of group"),
        (parse_clause, "latency.p99", "and a limit"),
        (parse_tolerance, "latency.p99=25", "needs the unit %"),
        (parse_tolerance, "latency.p99<25%", "a percentage"),
        (parse_tolerance, "throughput=100%", "every run meets it"),
        (parse_tolerance, "goodput=5%", "only rate"),
    ],
)
def test_a_malformed_rule_is_refused_with_an_example_that_works(parse, text, words):
    with pytest.raises(InputError) as refusal:
        parse(text)
    cause, examples = str(refusal.value).split("Write it like")
    assert words in cause
    assert all(parse(example).limit for example in examples.split("'")[1::2])


@given(
    st.lists(st.sampled_from([*"<>=.[]% 0159e-", "latency", "throughput", "error_rate", "p", "mean", "ms", "model"]))
)
def test_any_text_is_refused_or_has_a_usable_limit(pieces):
    for parse in (parse_clause, parse_tolerance):
        with suppress(InputError):
            assert 0 < parse("".join(pieces)).limit < float("inf")
