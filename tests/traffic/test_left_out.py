"""No part of a user's file is dropped without a word, and no request has a label that flags have made untrue."""

import json
import re

import pytest

from tests.support.commands import bench
from tests.support.mock_server import mock_server
from tests.support.replies import CHAT
from tests.support.traffic import preview, saved

AZURE = "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n" + "".join(
    f"2024-10-15T12:00:00.{tenths}Z,2,30,4\n" for tenths in range(5)
)
ASKED = {"role": "user", "content": "hello"}
BODY = {"model": "m", "messages": [ASKED]}


def left_out(capsys, *arguments):
    exit_code, text = preview(capsys, *arguments)
    assert exit_code == 0, text
    found = re.search(r"left out, and not sent: (.*?)\. ", text)
    return found[1].split(", ") if found else []


def test_the_images_of_azures_multimodal_trace_are_named_as_left_out(tmp_path, capsys):
    (tmp_path / "t.csv").write_text(AZURE)
    assert left_out(capsys, tmp_path / "t.csv") == ["NumImages"]


@pytest.mark.load
def test_a_run_and_its_report_name_what_is_left_out(tmp_path):
    (tmp_path / "t.csv").write_text(AZURE)
    with mock_server({"/v1/chat/completions": CHAT}) as (url, _):
        run = bench(f"run {url} --model m -p t.csv", tmp_path)
    assert run.result["requests"]["ok"] == 5
    assert "NumImages" in run.stdout
    assert "NumImages" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json", "t.parquet"])
@pytest.mark.parametrize(
    ("more", "named"),
    [
        (lambda number: {"time": number}, []),
        (lambda number: {"time": number, "tenant": "a", "Time (ms)": 1}, ["tenant", "Time (ms)"]),
        (lambda number: {"time": number, "date": "2024-01-31"}, ["date"]),
        (lambda number: {"time": number, "class": f"c{number}"}, ["class"]),
        (lambda number: {"time": number, "class": "a", "model": "m"}, ["model"]),
        (lambda number: {"when": number, "day": 1}, ["when", "day"]),
    ],
)
def test_each_unused_column_of_a_trace_or_of_lengths_is_named(tmp_path, capsys, name, more, named):
    path = saved(tmp_path / name, *({"prompt": 5, "output": 2} | more(number) for number in range(101)))
    assert left_out(capsys, path, "--rate", 10) == named


def test_the_unnamed_parts_of_a_csv_file_are_named(tmp_path, capsys):
    (tmp_path / "p.csv").write_text("Monday\n,prompt,note\n0,hello,\n1,,a\n")
    assert left_out(capsys, "steady", "--prompts", tmp_path / "p.csv") == [
        "note",
        "the text above the header on line 2",
        "column 1 (it has no name)",
        "rows that are empty in the columns used",
    ]


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet"])
@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [ASKED | {"name": "ann"}, {"role": "assistant", "content": "hi"}]}, ["name in messages"]),
        (
            {"messages": [ASKED | {"content": [{"type": "text", "text": "a"}, {"type": "image_url", "url": "u"}]}]},
            ["image_url parts in messages"],
        ),
        ({"turns": ["a", "b"]}, ["the questions after the first (give --turns to send them)"]),
        (
            {"conversations": [{"from": "gpt", "value": "a"}, {"from": "human", "value": "b"}]},
            ["turns before the first question"],
        ),
        (
            {"messages": [ASKED, {"role": "system", "content": "a"}]},
            ["system messages that are neither a question nor its answer"],
        ),
    ],
)
def test_each_unused_part_of_a_list_of_messages_is_named(tmp_path, capsys, name, row, named):
    assert left_out(capsys, "steady", "--prompts", saved(tmp_path / name, row)) == named


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (BODY, []),
        ({"custom_id": "1", "body": BODY}, ["custom_id"]),
        ({"http": {"request": BODY, "headers": {}}, "level": "info"}, ["http.headers", "level"]),
    ],
)
@pytest.mark.parametrize("is_timed", [True, False])
def test_each_key_beside_a_logged_body_is_named(tmp_path, capsys, line, named, is_timed):
    path = saved(tmp_path / "l.jsonl", *(line | ({"ts": at} if is_timed else {}) for at in (1, 2)))
    assert left_out(capsys, "--replay", path, "--rate", 1) == named


def test_the_keys_beside_a_wrapped_list_are_named(tmp_path, capsys):
    (path := tmp_path / "l.json").write_text(json.dumps({"version": 2, "requests": [BODY] * 3}, indent=2))
    assert left_out(capsys, "--replay", path, "--rate", 1) == ["version"]
    assert "3 logged requests" in preview(capsys, "--replay", path, "--rate", 1)[1]


def test_the_unused_keys_of_samples_are_named(tmp_path, capsys):
    rows = [{"ids": {"content": [1], "shape": [1], "datatype": "INT8"}}]
    (tmp_path / "s.json").write_text(json.dumps({"data": rows, "validation_data": rows}))
    assert left_out(capsys, "steady", "--samples", tmp_path / "s.json") == ["validation_data", "ids.datatype"]


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [
        ("mixed-length", ["short", "long"]),
        ("mixed-length --prompt-tokens 100", ["all"]),
        ("mixed-length --prompt-tokens 10-20 --output-tokens 5", ["all"]),
        ("mixed-length --prompts p.txt", ["all"]),
        ("mixed-length --output-tokens 5", ["short", "long"]),
        ("mixed-length --length-scale 2", ["short", "long"]),
        ("two-models --prompt-tokens 100", ["fast", "slow"]),
        ("replies.toml --output-tokens 5", ["all"]),
        ("class.csv", ["a", "b"]),
        ("class.csv --prompt-tokens 100", ["all"]),
        ("model.csv --prompt-tokens 100", ["a", "b"]),
        ("lengths.csv --rate 9 --prompt-tokens 100", ["all"]),
    ],
)
def test_a_class_keeps_its_label_only_while_that_is_true(tmp_path, monkeypatch, capsys, arguments, labels):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("hello")
    for column in ("class", "model"):
        (tmp_path / f"{column}.csv").write_text(f"time,prompt,output,{column}\n0,1,1,a\n1,9,9,b")
    (tmp_path / "lengths.csv").write_text("prompt,output,class\n1,1,a\n9,9,b")
    classes = (f"[[lengths]]\nname = 'n{count}'\nprompt_tokens = 9\noutput_tokens = {count}\n" for count in (2, 90))
    (tmp_path / "replies.toml").write_text("".join(classes))
    _, text = preview(capsys, *arguments.split())
    assert re.findall(r"(\w+) \([\d.]+%\) prompt", text) == labels


@pytest.mark.load
def test_prompt_tokens_makes_mixed_length_one_class(tmp_path):
    line = "--model m -p mixed-length --prompt-tokens 20 --rate 200 --requests 60"
    with mock_server({"/v1/chat/completions": CHAT}) as (url, _):
        run = bench(f"run {url} {line}", tmp_path)
        ruled = bench(f"run {url} {line} --slo latency.p50[length=long]<1s --out other", tmp_path)
    assert run.table("requests").length_class.tolist() == ["all"] * 60
    assert ruled.exit_code == 2
