"""Conversations, by the account of a server that keeps what it was sent."""

import json
import os
import time
from collections import defaultdict
from itertools import pairwise
from unittest import mock

import pytest
from pytest import approx

from harness.generator.jobs import TOKEN_VARIABLE
from tests.support.commands import bench, free_port, running
from tests.support.mock_server import mock_server
from tests.support.traffic import saved, schedule, workload

ROUTE = "/v1/chat/completions"


def answering(fails=lambda messages: False):
    """Each answer names its request. The usage says that all but the last message came from a cache."""

    def answer(seen):
        time.sleep(0.02)
        if fails(messages := json.loads(seen.body)["messages"]):
            return 500, {"error": "no"}, {}
        usage = {"prompt_tokens": 8 * len(messages), "prompt_tokens_details": {"cached_tokens": 8 * len(messages) - 8}}
        return {"choices": [{"message": {"content": f"é {seen.headers['x-request-id']}"}}], "usage": usage}

    return mock_server({ROUTE: answer})


def conversations(seen):
    found = defaultdict(list)
    for each in seen:
        if "x-session" in each.headers:
            found[each.headers["x-session"]].append((each.headers["x-request-id"], json.loads(each.body)))
    return list(found.values())


def run(url, flags, tmp_path):
    return bench(f"run {url} --model m --no-stream -p steady --session-header X-Session {flags}", tmp_path)


@pytest.mark.load
@pytest.mark.parametrize("pace", ["--rate 20", "--concurrency 2", "--rate 20 --workers 2"])
def test_each_turn_carries_all_before_it_and_is_due_a_think_time_after_its_answer(tmp_path, pace):
    with answering() as (url, seen):
        done = run(url, f"{pace} --turns 3 --think 100ms --requests 18", tmp_path)
    assert done.result["requests"] == {"scheduled": 18, "ok": 18, "failed": 0}
    assert max(map(len, conversations(seen))) == 3
    for turns in conversations(seen):
        for (name, before), (_, after) in pairwise(turns):
            assert after["messages"][:-1] == [*before["messages"], {"role": "assistant", "content": f"é {name}"}]
    records = done.table("requests").set_index("id")
    second = records[records.turn == 2]
    assert (second.due_s.to_numpy() - records.ended_s[second.index.str.removesuffix("_2")]).tolist() == approx(
        [0.1] * len(second), abs=1e-4
    )
    turns = [each for each in done.result["groups"] if each["by"] == "turn"]
    assert [(each["name"], each["cached_fraction"]) for each in turns] == [("1", 0), ("2", approx(2 / 3)), ("3", 0.8)]


@pytest.mark.load
def test_a_failed_turn_ends_its_conversation_and_is_counted(tmp_path):
    with answering(lambda messages: len(messages) == 3) as (url, seen):
        done = run(url, "--rate 20 --turns 4 --requests 20", tmp_path)
    assert list(map(len, conversations(seen))) == [2] * 5
    assert done.result["conversations"] == {"started": 5, "failed": 5}
    assert done.result["errors"] == {"http_500": 5}


@pytest.mark.load
def test_a_recorded_conversation_sends_its_own_questions_with_the_servers_answers(tmp_path):
    speakers = ["human", "gpt"] * 2
    turns = [{"from": who, "value": text} for who, text in zip(speakers, ["one", "x", "two", "y"], strict=True)]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    with answering() as (url, seen):
        run(url, "--rate 20 --turns 5 --prompts chats.json --requests 2", tmp_path)
    [[(name, _), (_, last)]] = conversations(seen)
    assert [each["content"].rpartition(" ")[2] for each in last["messages"]] == ["one", name, "two"]


@pytest.mark.load
def test_a_remote_worker_is_sent_the_conversations_of_its_schedule(tmp_path):
    saved(tmp_path / "chats.jsonl", *({"turns": [f"q{number}", f"r{number}"]} for number in range(500)))
    master = f"127.0.0.1:{free_port()}"
    with (
        mock.patch.dict(os.environ, {TOKEN_VARIABLE: "a-token-for-this-test"}),
        answering() as (url, seen),
        running(f"worker --master {master}"),
    ):
        flags = "--rate 20 --turns 2 --prompts chats.jsonl --requests 12"
        done = run(url, f"{flags} --remote-workers 1 --master {master}", tmp_path)
    assert done.result["requests"]["ok"] == 12
    asked = [[each["content"].split()[-1] for each in last["messages"][::2]] for _, (_, last) in conversations(seen)]
    made = workload("steady", rate_rps=20, requests=12, turns=2, prompts=str(tmp_path / "chats.jsonl"))
    items = map(made.classes[0].prompts.item, made.schedule(0, 1)["item"].tolist())
    assert sorted(asked) == sorted([each.prompt[0].content, each.prompt[0].content.replace("q", "r")] for each in items)


def test_a_range_of_turns_is_drawn_evenly():
    turns = schedule("steady", rate_rps=1000, duration_s=10, turns="2-5")["turns"]
    assert [(turns == count).mean() for count in range(2, 6)] == approx([0.25] * 4, abs=0.02)


@pytest.mark.load
def test_the_prefix_cache_shortens_the_first_token_of_later_turns(tmp_path):
    mode = "continuous:model=synthetic-decoder,per_token_ms=0.2"
    flags = "-p steady --prompt-tokens 128 --output-tokens 4 --turns 3 --concurrency 1 --requests 15 --rounds 1"
    done = bench(f"compare off={mode} on={mode},prefix_caching=true {flags}", tmp_path)
    off, on = (each["groups"][-1] for each in done.summary["results"])
    assert off["cached_fraction"] is None
    assert on["cached_fraction"] == approx(0.65, abs=0.05)
    assert on["ttft_ms"]["p50"] < 0.6 * off["ttft_ms"]["p50"]
