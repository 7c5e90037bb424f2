"""Datasets as they are published, and lengths that are drawn from a spread."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from harness.errors import InputError
from tests.support.commands import bench
from tests.support.mock_server import mock_server
from tests.support.replies import CHAT
from tests.support.traffic import load, schedule


def test_the_azure_trace_gives_one_schedule_as_csv_gzip_and_parquet(shared_data, tmp_path):
    path = shared_data / "traces/azure-2023-code.csv"
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    pd.read_csv(path).to_parquet(tmp_path / "text.parquet")
    pd.read_csv(path, parse_dates=["TIMESTAMP"]).to_parquet(tmp_path / "dates.parquet")
    for other in tmp_path.iterdir():
        assert schedule(other).tobytes() == schedule(path).tobytes(), other.name


def test_vidurs_columns(tmp_path):
    trace = load(tmp_path, "arrived_at,num_prefill_tokens,num_decode_tokens\n1.5,10,2\n4.0,30,4\n")
    assert trace.times_s.tolist() == [0, 2.5]
    assert trace.lengths.prompt_tokens.tolist() == [10, 30]
    assert trace.lengths.output_tokens.tolist() == [2, 4]


def test_lengths_with_no_times_are_sent_in_order_at_the_given_rate(tmp_path):
    (path := tmp_path / "l.csv").write_text("num_prefill_tokens,num_decode_tokens\n10,2\n30,4\n20,6\n")
    rows = schedule(path, rate_rps=100, requests=7)
    assert rows[["prompt_tokens", "output_tokens"]].tolist() == ([(10, 2), (30, 4), (20, 6)] * 3)[:7]


def test_an_unknown_layout_names_its_columns_and_the_flag_that_maps_them(tmp_path):
    with pytest.raises(InputError, match=r"'when', 'n_in', 'n_out'.*--columns"):
        load(tmp_path, "when,n_in,n_out\n1,2,3\n")


def test_a_range_is_uniform_and_a_spread_is_log_normal():
    rows = schedule("steady", rate_rps=2000, duration_s=10, prompt_tokens="100-300", output_tokens="200~0.5")
    assert np.quantile(rows["prompt_tokens"], [0, 0.25, 1]) == approx([100, 150, 300], abs=2)
    assert np.median(rows["output_tokens"]) == approx(200, rel=0.02)
    assert np.log(rows["output_tokens"]).std() == approx(0.5, rel=0.02)


@pytest.mark.load
def test_prompts_are_sized_by_the_servers_own_count(tmp_path):
    def answer(seen):
        return CHAT | {"usage": {"prompt_tokens": 25 + len(json.loads(seen.body)["messages"][0]["content"]) // 2}}

    with mock_server({"/v1/chat/completions": answer}) as (url, _):
        run = bench(f"run {url} --model m -p steady --prompt-tokens 151 --rate 100 --requests 100", tmp_path)
    assert run.table("requests").prompt_tokens.mean() == approx(151, rel=0.03)
    assert "prompt_length_mismatch" not in run.problems
