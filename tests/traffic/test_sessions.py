"""Recorded sessions: each published layout, the text of their turns, and holds that join them."""

import heapq
import json
import os
import random
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from harness.analysis.groups import turn_bands
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.errors import InputError
from harness.generator.jobs import LoadPlan, Share
from harness.generator.requests import Requests
from harness.plan.manifest import profile_info
from harness.plan.session_holds import typical_sessions_seed
from harness.settings import Plan
from harness.traffic.schedule import with_prompts_in_memory
from harness.traffic.timing import Joining, Timing
from tests.support.traffic import body, preview, saved, source, workload


def request(t, blocks, think_s=0, out=5):
    return {"t": t, "in": 64 * len(blocks) + 10, "out": out, "hash_ids": blocks, "api_time": 1, "think_time": think_s}


def agent_session(scope="local"):
    """The first sub-agent ends before the second turn. The other runs beside that turn, and joins at the third."""
    quick = {"t": 2, "type": "subagent", "requests": [request(0, [7, 8]), request(3, [7, 8, 9], think_s=2)]}
    slow = {"t": 3, "type": "subagent", "requests": [request(0, [7, 20]), request(9, [7, 20, 21], think_s=8)]}
    requests = [request(0, [1, 2]), quick, slow, request(7, [1, 2, 3], 6), request(17, [1, 2, 4, 5], 9)]
    return {"id": "a", "block_size": 64, "hash_id_scope": scope, "requests": requests}


def folder_of(tmp_path, *sessions):
    folder = tmp_path / "traces"
    folder.mkdir(exist_ok=True)
    for number, session in enumerate(sessions):
        (folder / f"{number:03}.json").write_text(json.dumps(session, indent=1))
    return folder


def turns_in(path, **fields):
    """The turns of each session, in the order of the file."""
    made = workload(path, **({"rate_rps": 1, "requests": 200} | fields))
    rows = made.schedule(0, 1)
    rows = np.sort(rows[rows["item"] < made.source.sessions.offsets[-1]], order="item")
    return [made.turns_of(row.item(), random.Random(0)) for row in rows]


def bodies_of(made, schedule, sources=None):
    """Play each row to its end. Return the messages of its turns."""
    sources = sources or [each.prompts for each in made.classes]
    plan = LoadPlan(
        endpoint=Endpoint(origin="http://server"),
        trial_id="trial",
        routes=[Route("all", "m", "chat", "/", each) for each in sources],
        timing=made.timing,
        timeout_s=1,
        think_s=made.think_s_by_class,
    )
    requests = Requests(plan)
    played = []
    for _, first in requests.scheduled([schedule.tolist()], Share()):
        sent = {0: body(first)["messages"]}
        due = first.session.begin(0) + first.session.end_turn(0, 0, "answer 0")
        while due:
            _, position = due.pop()
            sent[position] = body(requests.later_turn(first.session, position))["messages"]
            due += first.session.end_turn(position, 0, f"answer {position}")
        played.append([sent[position] for position in sorted(sent)])
    return played


def common_words(one, other):
    pairs = zip(one[0]["content"].split(), other[0]["content"].split(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def test_sub_agents_run_in_parallel_and_join_the_first_turn_after_their_end(tmp_path):
    [turns] = turns_in(folder_of(tmp_path, agent_session()))
    assert [(each.after, each.pause_s) for each in turns] == [
        ((), 0),
        ((0,), 1),
        ((0,), 2),
        ((1,), 2),
        ((0, 3), 1),
        ((2,), 8),
        ((4, 5), 4),
    ]


def test_flags_replace_scale_and_cut_what_was_recorded(tmp_path):
    folder = folder_of(tmp_path, agent_session())
    [turns] = turns_in(folder, think_s=0.5, turns=3, length_scale=0.5, output_tokens=9)
    assert [(each.pause_s, each.prompt_tokens, each.output_tokens, each.block_tokens) for each in turns] == [
        (0, 69, 9, 32),
        (0.5, 69, 9, 32),
        (0.5, 69, 9, 32),
    ]
    assert source(folder, speed=4).sessions.sessions.pause_scale == 0.25
    with pytest.raises(InputError, match="--length-scale"):
        workload(folder, rate_rps=1, prompt_tokens=100)


@pytest.mark.parametrize(("scope", "agents", "files"), [("local", 64, 0), ("global", 64, 128), ("per_context", 0, 0)])
def test_equal_blocks_have_equal_text_within_their_scope_and_pass(tmp_path, scope, agents, files):
    made = workload(folder_of(tmp_path, agent_session(scope), agent_session(scope)), rate_rps=1, requests=21)
    first, second, repeated = bodies_of(made, made.schedule(0, 1))
    assert [len(each[0]["content"].split()) for each in first] == [138, 138, 138, 202, 202, 202, 266]
    pairs = [(first[0], first[4]), (first[4], first[6]), (first[1], first[3]), (first[1], first[2])]
    pairs += [(first[0], second[0]), (first[0], repeated[0]), (second[0], repeated[0])]
    assert [common_words(*each) for each in pairs] == approx([128, 128, 128, agents, files, 0, 0], abs=4)


@pytest.mark.parametrize("scale", [1, 0.1, 0.01])
def test_a_prefix_is_the_same_however_its_ids_fall_into_runs(tmp_path, scale):
    shared = [5, *range(1000, 2500), 3]
    session = {"requests": [request(0, [*shared, *range(4, 400)]), request(2, [*shared, *range(9000, 9300)])]}
    made = workload(folder_of(tmp_path, session), rate_rps=1, requests=2, length_scale=scale)
    [[one, other]] = bodies_of(made, made.schedule(0, 1))
    assert common_words(one, other) == approx(64 * scale * len(shared), abs=4)


def test_no_field_is_dropped_without_a_word(tmp_path):
    session = agent_session() | {"tool_tokens": 5}
    session["requests"][1]["requests"][0]["stop"] = "tool_use"
    folder = folder_of(tmp_path, session)
    (folder / "README.md").write_text("")
    [warning] = source(folder).warnings
    assert "id, tool_tokens, type, stop, 1 entries that are not JSON files" in warning


def test_aiperf_rows_add_to_the_history_after_their_delay(tmp_path):
    rows = [
        {"session_id": "b", "timestamp": 2500, "input_length": 30, "output_length": 3},
        {"session_id": "a", "timestamp": 500, "input_length": 600, "output_length": 4, "hash_ids": [1, 2]},
        {"session_id": "a", "delay": 1500, "input_length": 20, "hash_ids": [3]},
    ]
    path = saved(tmp_path / "t.jsonl", *rows)
    made = workload(path)
    schedule = made.schedule(0, 1)
    assert schedule[["due_s", "turns"]].tolist() == [(0, 2), (2, 1)]
    later = made.turns_of(schedule[0].item(), random.Random())[1]
    assert (later.pause_s, later.output_tokens) == (1.5, 256)
    first, second = bodies_of(made, schedule)[0]
    assert second[:2] == [*first, {"role": "assistant", "content": "answer 0"}]
    assert len(second[2]["content"].split()) == 20
    assert "256 tokens" in made.source.description


def test_rows_whose_blocks_repeat_hold_their_whole_prompts(tmp_path):
    rows = [{"session_id": 1, "input_length": 500 * n, "output_length": 3, "hash_ids": [*range(n)]} for n in (2, 3)]
    [turns] = turns_in(saved(tmp_path / "t.jsonl", *rows))
    assert [(each.prompt_tokens, each.continues) for each in turns] == [(1000, False), (1500, False)]


def test_a_burstgpt_pause_starts_when_the_reply_has_ended(tmp_path):
    path = tmp_path / "burst.csv"
    path.write_text(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "100.0,s,4,GPT-4,160,40,200,Conversation log\n"
        "105.0,,1,ChatGPT,30,7,37,API log\n"
        "106.0,,1,ChatGPT,30,0,30,API log\n"
        "107.0,,1,ChatGPT,30,7,37,API log\n"
        "130.0,s,2,GPT-4,230,9,239,Conversation log\n"
        "140.0,s,2,GPT-4,50,9,59,Conversation log\n"
    )
    made = workload(path)
    schedule = made.schedule(0, 1)
    assert schedule[["due_s", "length_class", "turns"]].tolist() == [(0, 1, 3), (5, 0, 1), (7, 0, 1)]
    assert [each.pause_s for each in made.turns_of(schedule[0].item(), random.Random())] == [0, 26, 8]
    first, grown, shrunk = bodies_of(made, schedule)[0]
    assert (common_words(first, grown), common_words(grown, shrunk)) == approx((160, 0), abs=4)


def chats(*parents):
    lengths = {"input_length": 40, "output_length": 2}
    return [{"chat_id": n, "parent_chat_id": each, "timestamp": n + 0.5, **lengths} for n, each in enumerate(parents)]


def test_bailian_turns_wait_for_their_parents(tmp_path):
    tree, single = turns_in(saved(tmp_path / "t.jsonl", *chats(-1, -1, 0, 0, 2)), requests=5)
    assert [(each.after, each.pause_s) for each in tree] == [((), 0), ((0,), 2), ((0,), 3), ((1,), 2)]
    assert len(single) == 1


def said(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4, **fields}


def test_a_fork_carries_the_history_and_a_spawn_starts_afresh_and_joins(tmp_path):
    plan = said("plan", spawns=[{"children": ["tool"], "join_at": 2}])
    rows = [
        {"session_id": "tool", "turns": [said("look", delay=250)]},
        {"session_id": "root", "turns": [plan, said("wait"), said("sum", forks=["check"])]},
        {"session_id": "check", "turns": [said("check")]},
    ]
    path = saved(tmp_path / "dag.jsonl", *rows)
    [turns] = turns_in(path)
    assert [(each.after, each.pause_s) for each in turns] == [((), 0), ((0,), 0.25), ((0,), 0), ((2, 1), 0), ((3,), 0)]
    made = workload(path, rate_rps=1, requests=5)
    [sent] = bodies_of(made, made.schedule(0, 1))
    words = [[message["content"].split()[-1] for message in each] for each in sent]
    assert (words[1], words[4]) == (["look"], ["plan", "0", "wait", "2", "sum", "3", "check"])


def test_each_round_of_an_orchestrator_waits_for_the_whole_round_before(tmp_path):
    boss = {"session_id": "boss", "orchestrator": True, "spawns": ["a", "b"], "rounds": 2, "think_time_ms": 100}
    rows = [boss, *({"session_id": name, "turns": [said(name)]} for name in "ab")]
    [turns] = turns_in(saved(tmp_path / "dag.jsonl", *rows))
    assert [(each.after, each.pause_s) for each in turns] == [((), 0), ((), 0), ((0, 1), 0.1), ((0, 1), 0.1)]


@pytest.mark.parametrize(
    ("rows", "continues"),
    [
        ([{"turns": [{"text": "one"}, {"texts": ["two"], "delay": 2000}]}], True),
        ([{"session_id": "s", "text_input": "one"}, {"session_id": "s", "text_input": "two", "delay": 2000}], True),
        ([{"session_id": "s", "text": "one"}, {"session_id": "s", "text": "two", "delay": 2000}], False),
    ],
)
def test_written_turns_carry_the_history_where_aiperf_does(tmp_path, rows, continues):
    [[_, second]] = turns_in(saved(tmp_path / "t.jsonl", *rows))
    assert (second.messages[0].content, second.pause_s, second.continues) == ("two", 2, continues)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (chats(-1, 7), "line 2: '7' is not the chat_id of any row"),
        (chats(-1, 2, 1), "line 2: its parents form a cycle"),
        ([*chats(-1, 0), chats(-1, 0, 1)[2] | {"timestamp": None}], "line 3: '' is not a time"),
        (chats(-1, 1), "line 2: its parents form a cycle"),
        ([{"session_id": "a", "turns": [said("x", forks=["b"])]}], "'a' starts 'b', which is not the session_id"),
        ([{"session_id": a, "turns": [said("x", spawns=[b])]} for a, b in ("ab", "ba")], "a cycle"),
        ([{"session_id": "a", "turns": [{"image": "a.png"}]}], "no text or messages in turn 1"),
        ([{"session_id": "a", "input_length": 5, "delay": each} for each in (0, -1)], "line 2: '-1' is not a number"),
        ([{"requests": [request(0, ["x"])]}], "request 1: hash_ids is not a list of 64-bit integers"),
        ([{"requests": [request(0, [1]), {"t": 1, "in": 5}]}], "request 2 is not in kv-cache-tester's layout.*`out`"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        source(saved(tmp_path / "t.jsonl", *rows))


def test_a_file_whose_sessions_all_have_one_turn_is_a_plain_trace(tmp_path):
    assert source(saved(tmp_path / "t.jsonl", *chats(-1, -1, -1))).sessions is None


def test_a_stored_run_knows_its_sessions_by_their_content(tmp_path):
    def digest(session):
        return profile_info(workload(folder_of(tmp_path, session), rate_rps=1), Plan()).settings["file_digest"]

    changed = agent_session()
    changed["requests"][2]["requests"][1]["think_time"] = 3
    assert digest(agent_session()) == digest(agent_session()) != digest(changed)


@pytest.fixture(scope="module")
def long_sessions(tmp_path_factory):
    """They last for about half an hour, and their prompts grow by a block a turn."""
    rng = np.random.default_rng(0)
    sessions = []
    for turns in rng.integers(10, 60, 30).tolist():
        pauses_s = rng.lognormal(2.5, 1.6, turns).tolist()
        sessions.append({"requests": [request(n, [*range(n + 1)], each) for n, each in enumerate(pauses_s)]})
    return folder_of(tmp_path_factory.mktemp("long"), *sessions), sessions


def window_of(made, seed):
    """The prompts that are due in the window, if each reply takes the 2 s that a hold assumes by default."""
    prompts = []
    for row in made.schedule(seed, 1).tolist():
        due_s = row[0] - 2
        for turn in made.turns_of(row, random.Random()):
            due_s += 2 + turn.pause_s
            if 0 <= due_s < made.timing.duration_s:
                prompts.append(turn.prompt_tokens)
    return prompts


@pytest.mark.slow
@pytest.mark.parametrize("most_turns", [None, 20])
def test_a_hold_of_a_minute_has_the_turns_of_the_long_run(long_sessions, most_turns):
    folder, sessions = long_sessions
    every_prompt = [each["in"] for session in sessions for each in session["requests"][:most_turns]]
    made = workload(folder, rate_rps=0.2, turns=most_turns)
    assert made.timing.load_s < 200
    prompts = [each for seed in range(12) for each in window_of(made, seed)]
    assert len(prompts) / 12 / made.timing.duration_s == approx(0.2 * len(every_prompt) / len(sessions), rel=0.06)
    assert np.mean(prompts) == approx(np.mean(every_prompt), rel=0.06)


def missed_in(turns, cache_tokens):
    """For each turn from time 0 on, whether a cache that drops the least recently used had lost its session."""
    held, missed = {}, []
    for due_s, session, tokens in sorted(turns):
        if due_s >= 0:
            missed.append(session not in held)
        held.pop(session, None)
        held[session] = tokens
        while sum(held.values()) > cache_tokens:
            del held[next(iter(held))]
    return missed


@pytest.mark.slow
def test_primers_leave_a_small_cache_as_hours_of_traffic_would(long_sessions):
    folder, sessions = long_sessions
    rng, rate_rps, cache_tokens = random.Random(0), 0.04, 50_000
    endless = []
    for number in range(1500):
        due_s = rng.uniform(-5000, 1500 / rate_rps - 5000)
        for each in rng.choice(sessions)["requests"]:
            due_s += 2 + each["think_time"]
            endless.append((due_s, number, each["in"]))
    wanted = np.mean(missed_in([each for each in endless if each[0] < 1500 / rate_rps - 5000], cache_tokens))
    made = replace(workload(folder, rate_rps=rate_rps), joining=Joining(cache_tokens=cache_tokens))
    made = replace(made, timing=Timing(10, 60, 0))
    missed = []
    for seed in range(60):
        turns = []
        for row in made.schedule(seed, 1).tolist():
            due_s = row[0] - 2
            for turn in made.turns_of(row, random.Random()):
                due_s += 2 + turn.pause_s
                if due_s >= 60:
                    break
                turns.append((due_s, turn.block_scope, turn.prompt_tokens))
        missed += missed_in(turns, cache_tokens)
    assert 0.1 < wanted < 0.5
    assert np.mean(missed) == approx(wanted, abs=0.03)


@pytest.mark.slow
def test_a_typical_seed_has_the_load_that_its_rate_stands_for(long_sessions):
    folder, sessions = long_sessions
    made = workload(folder, rate_rps=0.02)
    wanted = 0.02 * made.timing.duration_s * np.mean([len(each["requests"]) for each in sessions])
    assert len(window_of(made, typical_sessions_seed(made, 1, 0))) == approx(wanted, rel=0.15)


@pytest.mark.slow
def test_a_session_that_is_joined_finds_its_last_prompt_in_the_cache_even_on_a_remote_worker(long_sessions):
    made = workload(long_sessions[0], rate_rps=0.02)
    schedule = made.schedule(0, 1)
    is_primer = schedule["output_tokens"] == 1
    assert schedule["due_s"][is_primer].min() >= -made.timing.warmup_s
    assert schedule["due_s"][is_primer].max() < schedule["due_s"][~is_primer].min()
    schedule["turns"] = 1
    firsts = [each[0] for each in bodies_of(made, *with_prompts_in_memory(schedule, [made.classes[0].prompts]))]
    primers = [firsts[each] for each in np.flatnonzero(is_primer)]
    joined = [firsts[each] for each in np.flatnonzero(~is_primer & (schedule["prompt_tokens"] > 74))]
    assert len(joined) > 5
    for prompt in joined:
        nearest, second = heapq.nlargest(2, (common_words(prompt, each) for each in primers))
        assert (len(prompt[0]["content"].split()) - nearest, second) == approx((74, 0), abs=4)


def test_a_tenant_plays_sessions_beside_single_requests(tmp_path):
    folder_of(tmp_path, agent_session())
    tenants = [("agents", "traces", 0.5), ("chat", "steady", 2)]
    path = tmp_path / "mix.toml"
    path.write_text("".join(f'[[tenants]]\nname = "{a}"\nprofile = "{b}"\nrate = {c}\n' for a, b, c in tenants))
    made = workload(path, length_scale=0.5)
    assert made.requests_per_s == approx(0.5 * 7 + 2)
    rows = made.schedule(0, 1)
    agent, chat = (rows[(rows["due_s"] > 0) & (rows["length_class"] == each)][-1].item() for each in (0, 1))
    assert [each.block_tokens for each in made.turns_of(agent, random.Random())] == [32] * 7
    assert len(made.turns_of(chat, random.Random())) == 1


def test_a_folder_alone_is_previewed(tmp_path, capsys):
    exit_code, text = preview(capsys, folder_of(tmp_path, agent_session()))
    assert exit_code == 0
    assert "1 recorded session of 7 turns in all, 1 of them with branches" in text


def test_long_sessions_have_few_groups_of_turns():
    assert turn_bands(pd.DataFrame({"turn": [1, 12, None]})).tolist() == ["1", "12", "1"]
    assert turn_bands(pd.DataFrame({"turn": [1, 2, 4, 5, 256, 257]})).tolist() == [
        *("1", "2", "3-4", "5-8", "129-256", "257-512")
    ]


def test_the_published_traces_are_read_whole():
    folder = Path(os.environ.get("BATCHLENS_TEST_DATA", "missing")) / "data/traces/kv-cache-tester"
    if not folder.is_dir():
        pytest.skip("needs files from callanjfox/kv-cache-tester under BATCHLENS_TEST_DATA")
    entries = [each for path in folder.iterdir() for each in json.loads(path.read_text())["requests"]]
    prompts = [each["in"] for entry in entries for each in entry.get("requests", [entry])]
    assert sorted(source(folder).sessions.context_tokens) == sorted(prompts)
