"""The profiles of production size, against the traces that they were fitted to and the figures that they state."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from harness.traffic.catalog import expanded
from tests.support.traffic import preview, schedule, source


def drawn(name, rate_rps=5):
    return schedule(name, rate_rps=rate_rps, duration_s=100_000 / rate_rps, warmup_s=0, cooldown_s=0)


def assert_alike(requests, prompts, outputs, rel):
    for own, real in ((requests["prompt_tokens"], prompts), (requests["output_tokens"], outputs)):
        assert own.mean() == approx(real.mean(), rel=rel / 3)
        assert np.percentile(own, [50, 90, 99]) == approx(np.percentile(real, [50, 90, 99]), rel=rel)


def dispersion(times_s, bin_s):
    """Half the mean square step between neighbouring counts, over their mean. A slow swing hardly moves it."""
    counts = np.histogram(times_s, np.arange(times_s[0] + 1.5, times_s[-1], bin_s))[0]
    return (np.diff(counts) ** 2).mean() / 2 / counts.mean()


@pytest.mark.parametrize(
    ("name", "context"), [("assistant", 8192), ("code", 8192), ("retrieval", 32_768), ("reasoning", 32_768)]
)
def test_a_profile_has_the_means_that_it_states_and_fits_its_context(name, context, capsys):
    requests = drawn(name)
    stated = re.search(r"([\d,]+) prompt and ([\d,]+) output", source(name).description).groups()
    means = [requests["prompt_tokens"].mean(), requests["output_tokens"].mean()]
    assert means == approx([int(each.replace(",", "")) for each in stated], rel=0.03)
    assert all(each.prompt_tokens.max + each.output_tokens.max <= context for each in source(name).settings.lengths)
    assert f"{name} {source(name).description}" in preview(capsys)[1]
    assert name not in expanded(["all"])


def test_code_is_like_azures_trace(shared_data):
    trace = pd.read_csv(shared_data / "traces/azure-2023-code.csv", parse_dates=["TIMESTAMP"])
    times_s = (trace.TIMESTAMP - trace.TIMESTAMP[0]).dt.total_seconds().to_numpy()
    requests = drawn("code", len(trace) / times_s[-1])
    kept = trace[trace.GeneratedTokens <= 600]
    assert_alike(requests, kept.ContextTokens, kept.GeneratedTokens, rel=0.15)
    counts = np.bincount(times_s.astype(int)), np.bincount(requests["due_s"].astype(int))
    assert counts[1].var() == approx(counts[0].var(), rel=0.2)


def test_retrieval_is_like_the_first_minutes_of_mooncakes_trace(shared_data):
    lines = (shared_data / "traces/mooncake-conversation-head.jsonl").read_text().splitlines()
    trace = pd.DataFrame(map(json.loads, lines))
    times_s = trace.timestamp.to_numpy() / 1000
    requests = drawn("retrieval", len(trace) / times_s[-1])
    kept = trace[trace.input_length <= 30_000]
    assert_alike(requests, kept.input_length, kept.output_length, rel=0.3)
    # The trace has only 33 bins, so its own figure is good to about a third.
    assert dispersion(requests["due_s"], 15) == approx(dispersion(times_s, 15), rel=0.4)
