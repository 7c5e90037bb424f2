"""Properties of the text that users type: what is written is what is read, and all else is refused clearly."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from harness import InputError
from harness.analysis.verdicts.rules import parse_clause, parse_tolerance
from harness.endpoints.parse import parse_targets
from harness.settings import Plan
from harness.values import seconds

SPACE = st.sampled_from(["", " ", "  "])
DECIMALS = st.decimals("0.001", "20", places=3)


def pieces(*words):
    return st.lists(st.sampled_from(words) | st.characters(), max_size=12).map("".join)


@pytest.mark.slow
@given(DECIMALS, st.sampled_from([("", 1), ("s", 1), ("MS", 0.001), ("m", 60), ("h", 3600)]), SPACE)
def test_a_duration_is_its_number_times_its_unit(number, unit, space):
    assert seconds("", f"{space}{number}{space}{unit[0]}{space}") == approx(float(number) * unit[1])


@pytest.mark.slow
@settings(max_examples=500)
@given(pieces(*"019.-+e ", "ms", "s", "h", "inf", "nan", "٣") | st.floats())
def test_any_duration_is_refused_or_in_range(given):
    with suppress(InputError):
        assert 0 < seconds("", given) <= 86_400


@given(
    st.sampled_from(["latency", "TTFT", "tpot", "itl"]),
    st.decimals("0.1", "99.9", places=1),
    DECIMALS,
    st.sampled_from([("us", 0.001), ("ms", 1), ("S", 1000), ("m", 60_000)]),
    SPACE,
)
def test_a_rule_has_the_metric_and_limit_that_were_written(name, percent, number, unit, space):
    clause = parse_clause(f"{name}.p{percent}{space}<{space}{number}{space}{unit[0]}")
    tolerance = parse_tolerance(f"{clause.metric}{space}={space}{number}%")
    assert clause.metric.name == name.lower()
    assert clause.metric.percent == float(percent)
    assert clause.limit == approx(float(number) * unit[1])
    assert tolerance.limit == approx(1 + float(number) / 100)
    assert tolerance.metric == clause.metric


@pytest.mark.slow
@given(
    st.from_regex(r"[\w.-]{1,8}", fullmatch=True),
    st.sets(st.integers(1, 64), min_size=1, max_size=4),
    DECIMALS,
    st.randoms(),
    SPACE,
)
def test_a_target_has_the_label_and_keys_that_were_written_in_any_order(label, sizes, wait_ms, random, space):
    keys = {"max_batch_size": 64, "max_wait_ms": wait_ms, "preferred_batch_sizes": "+".join(map(str, sizes))}
    written = ",".join(f"{space}{key}{space}={space}{keys[key]}" for key in random.sample(list(keys), 3))
    [target] = parse_targets([f"{label}=dynamic:{written}"], Plan())
    arguments = target.setup.models["tiny-decoder"].policy_arguments
    assert target.label == label
    assert arguments["max_wait_ms"] == float(wait_ms)
    assert arguments["max_batch_size"] == 64
    assert set(arguments["preferred_batch_sizes"]) == sizes


@pytest.mark.slow
@settings(max_examples=1000)
@given(
    st.sampled_from(["", "dynamic:", "continuous:", "http://", "a=", "~"]),
    pieces(*":=,+/[]@.~- \0", "max_wait_ms", "model", "synthetic", "device", "1", "1e999", ".toml", ".py:A", "::1"),
)
def test_any_target_is_refused_or_can_be_reached(opening, rest):
    with suppress(InputError):
        [target] = parse_targets([opening + rest], Plan())
        host, port = target.spec.endpoint().address
        assert target.label and host and 0 < port < 2**16
