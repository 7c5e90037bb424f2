"""Logged bodies reach the server field for field, whatever the log's layout."""

import gzip
import json

import pandas as pd
import pytest
from pytest import approx

import harness
from harness.errors import InputError
from harness.generator.requests import _read_body
from harness.traffic.catalog import SourceOptions, load_replay
from tests.support.commands import bench
from tests.support.mock_server import mock_server
from tests.support.replies import CHAT, api_for

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = [
    {"model": "m", "messages": [{"role": "user", "content": "hunter2 é"}], "temperature": 0.25, "seed": 2**60},
    {
        "model": "m",
        "messages": [{"role": "assistant", "content": None, "tool_calls": [CALL]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "response_format": {"type": "json_object"},
    },
]
LAYOUTS = {
    "plain": lambda body: body,
    "batch": lambda body: {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body},
    "gateway": lambda body: {"level": "info", "request": body, "response": {"choices": []}},
    "as text": lambda body: {"request_body": json.dumps(body)},
    "nested": lambda body: {"http": {"request": body}},
}


def write(path, lines):
    text = "\ufeff" + "".join(json.dumps(line) + "\r\n\r\n" for line in lines)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def read(path, **options):
    return load_replay(path, SourceOptions(**options), False, False)


def bodies_in(source):
    return [json.loads(_read_body(source.classes[0].prompts, item)) for item in range(2)]


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.gz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_bodies(tmp_path, layout, name):
    assert bodies_in(read(write(tmp_path / name, map(LAYOUTS[layout], BODIES)), is_paced=True)) == BODIES


def test_a_parquet_log_holds_its_bodies_as_text(tmp_path):
    pd.DataFrame({"timestamp": [5, 7], "body": list(map(json.dumps, BODIES))}).to_parquet(tmp_path / "log.parquet")
    assert bodies_in(source := read(tmp_path / "log.parquet")) == BODIES
    assert source.times_s.tolist() == [0, 2]


@pytest.mark.parametrize(
    "times", [(10, 13), (1_700_000_000_000, 1_700_000_003_000), ("2026-01-31T23:59:58Z", "2026-02-01T00:00:01Z")]
)
def test_times_are_kept_and_can_be_sped_up_and_are_no_part_of_the_body(tmp_path, times):
    path = write(tmp_path / "log.jsonl", [body | {"timestamp": at} for body, at in zip(BODIES, times, strict=True)])
    assert read(path, speed=2).times_s.tolist() == [0, 1.5]
    assert bodies_in(read(path)) == BODIES


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([BODIES[0], {"other": 1}], "line 3: no request body.*other"),
        ([BODIES[0] | {"timestamp": 1}, BODIES[1]], "line 3: it has no timestamp"),
        ([BODIES[0], [1]], "line 3: it is not a JSON object"),
        ([{"before": BODIES[0], "after": BODIES[1]}], "line 1: it holds several"),
        ([], "holds no request"),
        (BODIES, "no times to replay: give --rate"),
    ],
)
def test_a_bad_log_is_refused_by_line_before_any_load(tmp_path, lines, words):
    with pytest.raises(InputError, match=words):
        harness.run("none", replay=write(tmp_path / "log.jsonl", lines), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.load
def test_a_server_gets_the_bodies_whole_and_the_folder_keeps_none_of_their_text(tmp_path):
    write(tmp_path / "log.jsonl", [{"timestamp": 100 + n / 10, "request": BODIES[n % 2]} for n in range(10)])
    with mock_server({"/v1/chat/completions": CHAT}) as (url, seen):
        run = bench(f"run {url} --replay log.jsonl", tmp_path)
    timed = [each for each in seen if each.method == "POST" and "preflight" not in each.headers["x-request-id"]]
    assert [json.loads(each.body) for each in timed] == BODIES * 5
    assert run.result["requests"]["ok"] == 10
    assert sorted(run.table("requests").due_s) == approx([n / 10 for n in range(10)])
    assert [each for each in run.folder.rglob("*") if each.is_file() and b"hunter2" in each.read_bytes()] == []


@pytest.mark.parametrize(
    ("line", "api"),
    [
        ({"model": "m", "input": "a"}, "embeddings"),
        ({"model": "m", "input": "a", "max_output_tokens": 16}, "responses"),
        ({"url": "/v1/responses", "body": {"model": "m", "input": "a"}}, "responses"),
        ({"custom_id": "1", "params": BODIES[0] | {"system": "s"}}, "messages"),
        ({"model": "m", "query": "q", "documents": ["a"]}, "rerank"),
    ],
)
def test_a_body_shows_its_api(tmp_path, line, api):
    assert [each.api for each in read(write(tmp_path / "log.jsonl", [line]), is_paced=True).classes] == [api]


@pytest.mark.parametrize(("api", "limit"), [("responses", "max_output_tokens"), ("messages", "max_tokens")])
def test_a_new_length_goes_in_the_apis_own_field(api, limit):
    body = api_for(api).logged_body(json.dumps({"tools": [], limit: 5}).encode(), False, 32)
    assert json.loads(body) == {"tools": [], limit: 32} | ({"store": False} if api == "responses" else {})
