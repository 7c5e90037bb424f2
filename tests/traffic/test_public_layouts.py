"""Prompt files in the layouts of public data sets, and in any other with `--columns`."""

import json

import pytest

from harness.errors import InputError
from tests.support.traffic import body, preview, requests_of, saved

FORMATS = ["p.jsonl", "p.json", "p.jsonl.gz", "p.parquet", "p.csv"]
CHAT = [
    {"role": "user", "content": "Write a poem"},
    {"role": "assistant", "content": "x" * 40},
    {"role": "user", "content": "Shorter"},
    {"role": "assistant", "content": "y" * 20},
]
TEXTS = [each["content"] for each in CHAT]
SHAREGPT = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, TEXTS, strict=True)]


def sent(path, requests=1, **fields):
    """Each request's messages, without the four new words at their start, and its output length."""
    found = []
    for each in map(body, requests_of("steady", "chat", rate_rps=1, requests=requests, prompts=str(path), **fields)):
        first, *others = [message["content"] for message in each["messages"]]
        found.append(([first.split(" ", 4)[4], *others], each["max_tokens"]))
    return found


@pytest.mark.parametrize("name", FORMATS)
def test_lmsys_chat_is_sent_up_to_its_last_question(tmp_path, name):
    path = saved(tmp_path / name, {"conversation_id": "a", "model": "vicuna", "conversation": CHAT, "turn": 2})
    assert sent(path) == [(TEXTS[:3], 5)]


@pytest.mark.parametrize("name", FORMATS)
def test_mt_bench_is_a_conversation_with_turns(tmp_path, name):
    path = saved(tmp_path / name, {"question_id": 1, "turns": ["Write a poem", "Shorter"]})
    assert sent(path) == [(["Write a poem"], 16)]
    assert sent(path, 2, turns=5) == [(["Write a poem"], 16), (["Write a poem", "answer", "Shorter"], 16)]


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"conversation": [each | {"language": "English", "toxic": False} for each in CHAT]},
        {"id": "0", "data": TEXTS},
        {"prompt": "Write a poem", "prompt_id": "a", "messages": CHAT},
        {"conversations": SHAREGPT},
        {"conversations": [{"from": each["role"], "content": each["content"]} for each in CHAT]},
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]},
    ],
    ids=["WildChat", "UltraChat", "UltraChat 200k", "ShareGPT", "from and content", "content parts"],
)
def test_each_layout_gives_the_same_conversation(tmp_path, name, row):
    assert sent(saved(tmp_path / name, row), 2, turns=5) == [
        (["Write a poem"], 10),
        (["Write a poem", "answer", "Shorter"], 5),
    ]


def test_every_recorded_answer_is_scaled(tmp_path):
    path = saved(tmp_path / "p.jsonl", {"messages": CHAT})
    assert [tokens for _, tokens in sent(path, 2, turns=2, length_scale=3)] == [30, 15]


def test_an_empty_question_of_wildchat_does_not_spoil_the_file(tmp_path):
    rows = [{"conversation": [{"role": "user", "content": ""}]}, {"conversation": CHAT[:2]}]
    assert sent(saved(tmp_path / "p.parquet", *rows), 2) == [(["Write a poem"], 10)] * 2


def test_dolly_has_its_context_and_can_have_its_answers_length(tmp_path):
    path = saved(tmp_path / "p.jsonl", {"instruction": "Who?", "context": "Ann did.", "response": "x" * 12})
    assert sent(path) == [(["Who?\n\nAnn did."], 16)]
    assert sent(path, columns={"answer": "response"}) == [(["Who?\n\nAnn did."], 3)]


def test_a_system_prompt_in_parts_is_sent_as_text(tmp_path):
    path = saved(tmp_path / "p.jsonl", {"system": [{"type": "text", "text": "Be brief"}], "messages": CHAT[:1]})
    assert sent(path) == [(["Be brief", "Write a poem"], 16)]


def test_messages_in_a_csv_cell_are_not_sent_as_their_json(tmp_path):
    assert sent(saved(tmp_path / "p.csv", {"prompt": CHAT[:2]})) == [(["Write a poem"], 10)]


@pytest.mark.parametrize("name", FORMATS)
def test_columns_names_the_columns_of_a_prompt_file(tmp_path, name):
    path = saved(tmp_path / name, {"article": "It rained.", "text": "no", "instruction": "Sum up", "n": 7})
    columns = {"prompt": "article", "system": "instruction", "output": "n"}
    assert sent(path, columns=columns) == [(["Sum up", "It rained."], 7)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ([], "The columns found are 'article'. Name it with --columns prompt=NAME"),
        (["--columns", "prompt=artcle"], "named artcle. The columns found are 'article'"),
        (["--columns", "prompt=article,system=rules"], "no system column"),
        (["--columns", "prompt=article,time=at"], "nothing uses --columns time=at"),
        (["--columns", "prompt=article,output=article"], "--columns answer=NAME"),
    ],
)
def test_a_missing_column_or_an_unused_mapping_is_refused(tmp_path, capsys, name, columns, words):
    exit_code, text = preview(capsys, "steady", "--prompts", saved(tmp_path / name, {"article": "a"}), *columns)
    assert exit_code == 2
    assert words in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("steady --columns prompt=a", "nothing uses --columns prompt=a"),
        ("steady --prompts p.txt --columns prompt=a", "nothing uses --columns prompt=a"),
        ("t.csv --columns system=a", "nothing uses --columns system=a"),
        ("t.csv --columns body=a", "nothing uses --columns body=a"),
        ("--replay l.jsonl --rate 1 --columns prompt=a", "nothing uses --columns prompt=a"),
        ("t.csv --rate 1 --columns time=at", "no time column"),
        ("steady --trace-unit ms", "--trace-unit is for"),
        ("--replay l.jsonl --rate 1 --length-scale 2", "leave out --length-scale"),
    ],
)
def test_a_flag_that_no_file_uses_is_refused(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("hello")
    (tmp_path / "t.csv").write_text("time,prompt,output\n0,1,1\n1,1,1")
    saved(tmp_path / "l.jsonl", {"prompt": "a"})
    exit_code, text = preview(capsys, *arguments.split())
    assert exit_code == 2
    assert words in text


ROWS = [{"prompt": "one"}, {"prompt": "two"}]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (json.dumps(ROWS[0], indent=2), ["one", "one"]),
        (json.dumps({"messages": CHAT[:1]}, indent=2), ["Write a poem"] * 2),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS), ["one", "two"]),
        (json.dumps({"version": 1, "data": ROWS}, indent=2), ["one", "two"]),
        (json.dumps({"features": [{"name": "a"}] * 3, "rows": ROWS}), ["one", "two"]),
        (json.dumps({"prompts": ["one", "two"]}), ["one", "two"]),
        (json.dumps(["one", "two"]), ["one", "two"]),
    ],
)
def test_json_that_is_pretty_printed_or_wrapped_is_read(tmp_path, text, prompts):
    (tmp_path / "p.json").write_text(text)
    assert sorted(messages[0] for messages, _ in sent(tmp_path / "p.json", 2)) == prompts


def test_an_array_is_read_whole_across_its_blocks(tmp_path):
    texts = [f'{number} "é" \\ ' + "a" * (number * 37 % 900) for number in range(1500)] + ["b" * 700_000]
    path = saved(tmp_path / "p.json", *({"prompt": text, "seen": True, "score": -1.5e-3} for text in texts))
    assert sorted(messages[0] for messages, _ in sent(path, len(texts))) == sorted(texts)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": "b"}', "line 3 is not JSON.*cut short"),
        ("p.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3 is not JSON.*expected ','"),
        ("p.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2 .*more follows"),
        ("p.json", '{\n"data": [{"article": "a"}]}', "item 1: no prompt column.*'article'"),
        ("p.csv", 'prompt\na\n"b\nc\n', "line 3.*never closed"),
        ("p.txt", '{"prompt": "a"}\n', "end its name in .jsonl"),
    ],
)
def test_a_broken_file_names_its_line_and_cause(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        sent(tmp_path / name)
