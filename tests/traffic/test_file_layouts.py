"""Prompt files and traces in the layouts and containers that people really have."""

import pytest
from pytest import approx

from harness.errors import InputError
from harness.traffic.files import limits
from harness.traffic.prompt_file import read_prompt_file
from harness.traffic.rows import Recorded
from harness.traffic.trace import read_trace
from tests.support.traffic import saved


def prompts_in(path):
    file = read_prompt_file(path, {})
    return [Recorded.decode(record).messages for record in file.texts.spool.records()], file.left_out


ASKED = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("name", ["p.jsonl", "p.jsonl.gz", "p.parquet"])
@pytest.mark.parametrize(
    ("row", "sent", "left_out"),
    [
        ({"instruction": "Translate", "input": "hi", "output": "salut"}, [("user", "Translate\n\nhi")], ["output"]),
        ({"instruction": "Sing", "input": ""}, [("user", "Sing")], []),
        ({"instruction": "Sum up", "input": "hi", "text": "## Sum up ## hi"}, [("user", "## Sum up ## hi")], []),
        ({"context": "It rains.", "question": "Wet?"}, [("user", "It rains.\n\nWet?")], []),
        ({"system": "Be brief", "prompt": "hi"}, [("system", "Be brief"), ("user", "hi")], []),
        (
            {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": ASKED}},
            [("user", "hello")],
            ["custom_id", "url"],
        ),
        ({"messages": ASKED, "tools": [{"a": 1}], "temperature": 0}, [("user", "hello")], ["tools", "temperature"]),
    ],
)
def test_each_field_of_a_prompt_is_sent_or_named(tmp_path, name, row, sent, left_out):
    assert prompts_in(saved(tmp_path / name, row)) == ([sent], left_out)


def test_tool_calls_are_named_as_left_out(tmp_path):
    call = [{"role": "assistant", "tool_calls": [{"id": "1"}]}, {"role": "tool", "tool_call_id": "1", "content": "4"}]
    [prompt], left_out = prompts_in(saved(tmp_path / "p.jsonl", {"messages": [*ASKED, *call, *ASKED]}))
    assert prompt == [("user", "hello")] * 2
    assert left_out == ["tool_calls and their results"]


def test_a_spreadsheets_total_is_not_a_prompt(tmp_path):
    (path := tmp_path / "p.csv").write_text("prompt,max_tokens\nhello,5\nTotal,5\n\n")
    assert prompts_in(path) == ([[("user", "hello")]], ["'Total' on line 3"])


@pytest.mark.parametrize("name", ["t.jsonl", "t.jsonl.gz", "t.parquet"])
@pytest.mark.parametrize("ids", [None, [1, 2], [1.0, 2.0], ["1", "2"], "[1, 2]"])
def test_mooncakes_times_are_milliseconds_however_its_blocks_are_written(tmp_path, name, ids):
    rows = [
        {"timestamp": ms, "input_length": 600, "output_length": 2} | ({"hash_ids": ids} if ids else {})
        for ms in (0, 2000, 3000)
    ]
    assert read_trace(saved(tmp_path / name, *rows), {}, None).times_s == approx([0, 2, 3])


def test_a_message_spells_a_field_as_the_file_does(tmp_path):
    rows = [{"timestamp": ms, "input_length": 9, "output_length": 2, "hash_ids": [1.5]} for ms in (0, 1)]
    with pytest.raises(InputError, match="line 1: hash_ids is not"):
        read_trace(saved(tmp_path / "t.jsonl", *rows), {}, None)


@pytest.mark.parametrize("name", ["p.jsonl.gz", "p.parquet"])
def test_a_cut_container_is_refused(tmp_path, name):
    path = saved(tmp_path / name, {"prompt": "hello"})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="is not a whole"):
        prompts_in(path)


def test_the_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(InputError, match="over the limit"):
        prompts_in(saved(tmp_path / "p.jsonl.gz", {"prompt": "a" * 20_000}))


@pytest.mark.parametrize(
    "times", ["0.5|2.125|1,250.5|2,000", "0,5|2,125|1.250,5|2.000", "0,5|2,125|1\u00a0250,5|2 000"]
)
def test_times_with_both_thousands_and_decimal_marks(tmp_path, times):
    (tmp_path / "a.csv").write_text("time_s;prompt;output\n" + "".join(f"{each};1;1\n" for each in times.split("|")))
    assert read_trace(tmp_path / "a.csv", {}, None).times_s.tolist() == [0, 1.625, 1250, 1999.5]


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", ""), ("a.json", "[]"), ("a.csv", "prompt\n"), ("a.txt", "\n")])
def test_a_file_with_no_prompt_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="holds no prompt"):
        read_prompt_file(tmp_path / name, {})


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.csv", "```csv\nprompt\nHello\n```\n", "'```' on line 4"),
        (
            "a.json",
            '[{"conversations": []}, {"conversations": [{"from": "human", "value": "Hello"}]}]',
            "conversations with no question",
        ),
    ],
)
def test_a_row_that_holds_no_prompt_is_left_out_by_name(tmp_path, name, text, named):
    (tmp_path / name).write_text(text)
    file = read_prompt_file(tmp_path / name, {})
    assert [Recorded.decode(record).messages for record in file.texts.spool.records()] == [[("user", "Hello")]]
    assert file.left_out == [named]
