"""A server that is fast because it is wrong passes nothing."""

import json
import sys
from itertools import count

import pandas as pd
import pytest

from tests.support.commands import bench
from tests.support.paths import ROOT
from tests.support.planted import faulty_server
from tests.support.talker import PRIVATE, shouts_when_busy, talker

LENGTHS = "--prompt-tokens 80 --output-tokens 16 --no-stream"
BRIEFLY = f"{LENGTHS} --concurrency 6 --requests 24"


def failed_rules(run):
    return [each["rule"] for each in run.summary["checks"] if each["verdict"] == "fail"]


def stored_text(run):
    tables = [pd.read_parquet(path).to_csv() for path in run.folder.rglob("*.parquet")]
    files = [path.read_text() for path in run.folder.rglob("*") if path.is_file() and path.suffix != ".parquet"]
    return "".join(tables + files)


def every(period, fault):
    """Only requests that meet others are counted."""
    numbers = count()
    return lambda own, others: fault(own, others) if others and next(numbers) % period == 0 else own


def started_talker(folder, crashes_after=10**6):
    (folder / "talker.toml").write_text(f"""
        url = "http://127.0.0.1:{{port}}"
        [start]
        command = ["{sys.executable}", "-m", "tests.support.talker", "{{port}}", "{crashes_after}"]
        environment = {{ PYTHONPATH = "{ROOT}" }}
        ready = "/v1/models"
    """)
    return "talker.toml"


@pytest.mark.slow
def test_a_server_that_shouts_under_load_fails_an_slo_and_no_text_is_stored(tmp_path):
    with talker(shouts_when_busy) as (url, _):
        run = bench(f"run {url} {LENGTHS} --rate 150 --duration 2s --rounds 1 --slo latency.p50<5s", tmp_path)
    assert (run.exit_code, failed_rules(run)) == (1, ["no_degenerate_replies"])
    found = run.result["replies"]["degenerate"]
    assert found["kind"] == "looping" and found["count"] > 100 and found["above_in_flight"] <= 4
    assert "stuck in a loop" in run.stdout
    assert "!!!!" not in stored_text(run) and PRIVATE not in stored_text(run)


@pytest.mark.load
def test_a_gate_with_default_checks_fails_a_candidate_that_shouts_under_load(tmp_path):
    with talker() as (healthy, _), talker(shouts_when_busy) as (faulty, _):
        run = bench(f"gate {healthy} {faulty} {LENGTHS} --rate 150 --duration 2s", tmp_path)
    assert run.exit_code == 1
    assert set(failed_rules(run)) == {"no_degenerate_replies", "wrong_rate"}
    assert "the candidate gives wrong replies" in run.stdout
    assert "!!!!" not in stored_text(run) and PRIVATE not in stored_text(run)


@pytest.mark.slow
def test_swapped_replies_are_counted_and_their_owner_is_named(tmp_path):
    with talker(every(5, lambda own, others: others[0])) as (url, _):
        run = bench(f"run {url} {BRIEFLY} --verify", tmp_path)
    sent = run.table("requests", "*checked*").set_index("id")
    holds_its_list = [
        words.replace(" ", ", ") in reply for words, reply in zip(sent.check_words, sent.reply, strict=True)
    ]
    replies = run.result["replies"]
    assert (run.exit_code, replies["method"], replies["checked"]) == (1, "copy", len(sent))
    assert replies["wrong"] == replies["foreign"] == holds_its_list.count(False) > 5
    for example in replies["examples"]:
        assert sent.check_words[example["owner"]].replace(" ", ", ") in example["reply"]
        assert example["right"] == sent.check_words[example["request_id"]]
    assert run.result["requests"]["scheduled"] == run.result["latency_ms"]["samples"] == 24
    assert "belongs to" in (run.folder / "report.html").read_text()
    assert bench("report out", tmp_path).stdout == run.stdout


@pytest.mark.slow
def test_a_clause_passes_only_with_enough_checked_replies_and_a_sample_is_kept(tmp_path):
    with talker(delay_s=0.1) as (url, seen):
        run = bench(f"run {url} {BRIEFLY} --slo wrong_rate<2% --keep-replies 5", tmp_path)
    [check] = run.summary["checks"]
    checked = run.result["replies"]["checked"]
    assert (run.exit_code, check["rule"], check["value"]) == (0, "wrong_rate<2%", 0)
    assert check["high"] == pytest.approx(1 - 0.01 ** (1 / checked)) and check["high"] < 0.02
    bodies = [json.loads(each.body) for each in seen if b"The list is" in each.body]
    assert {each["temperature"] for each in bodies} == {0}
    assert all(50 <= len(each["messages"][0]["content"].split()) <= 80 for each in bodies)
    kept = [json.loads(line) for line in (run.folder / "replies.jsonl").read_text().splitlines()]
    assert len(kept) == run.table("requests").reply.count() == 5
    assert all(each["reply"].startswith(PRIVATE) for each in kept)


@pytest.mark.slow
def test_a_mock_that_always_says_one_thing_is_unchecked_and_not_at_fault(tmp_path):
    with talker(lambda own, others: "!!!!", delay_s=0.1) as (url, _):
        run = bench(f"run {url} {BRIEFLY} --slo wrong_rate<5%", tmp_path)
    replies = run.result["replies"]
    assert (run.exit_code, replies["checked"], replies["method"], replies["degenerate"]) == (3, 0, None, None)
    assert "does not copy" in run.stdout and not replies["is_checkable"]


@pytest.mark.slow
def test_a_check_that_the_budget_cuts_short_does_not_pass(tmp_path):
    with talker(delay_s=0.5) as (url, _):
        run = bench(f"run {url} {BRIEFLY} --warmup 0 --slo error_rate<50% --verify --budget 4s", tmp_path)
    verdicts = {each["rule"]: each["verdict"] for each in run.summary["checks"]}
    assert (run.exit_code, verdicts["wrong_rate"]) == (3, "inconclusive")
    assert run.result["replies"]["is_checkable"] and run.result["replies"]["checked"] < 44


@pytest.mark.slow
def test_a_server_that_crashes_in_the_check_fails_though_no_reply_was_wrong(tmp_path):
    run = bench(f"run {started_talker(tmp_path, crashes_after=60)} {BRIEFLY} --verify", tmp_path)
    replies = run.result["replies"]
    assert (run.exit_code, failed_rules(run)) == (1, ["no_crash"])
    assert replies["wrong"] == run.result["error_rate"] == 0
    assert replies["checked"] + replies["failed"] == 80 and replies["failed"] > 20


@pytest.mark.slow
def test_with_fresh_servers_the_checked_requests_have_one_to_themselves(tmp_path):
    run = bench(f"run {started_talker(tmp_path)} {BRIEFLY} --verify --fresh --rounds 2", tmp_path)
    trials = sorted(run.folder.glob("trials/*"))
    starts = [(each.name.rpartition("-")[2], (each / "server.log").exists()) for each in trials]
    assert starts == [("measured1", True), ("alone1", True), ("checked1", False), ("measured2", True)]
    assert (run.result["replies"]["checked"], run.result["replies"]["wrong"]) == (80, 0)


@pytest.mark.slow
def test_the_check_of_a_replayed_log_has_its_lengths_and_none_of_its_text(tmp_path):
    prompts = [f"planted{number}" + " word" * 199 for number in range(24)]
    rows = [{"messages": [{"role": "user", "content": each}], "max_tokens": 40} for each in prompts]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with talker(delay_s=0.1) as (url, seen):
        run = bench(f"run {url} --replay log.jsonl --concurrency 6 --no-stream --verify", tmp_path)
    bodies = [json.loads(each.body) for each in seen if b"The list is" in each.body]
    assert (run.exit_code, run.result["replies"]["checked"], run.result["replies"]["wrong"]) == (0, 80, 0)
    assert {each["max_tokens"] for each in bodies} == {40}
    assert all(130 <= len(each["messages"][0]["content"].split()) <= 200 for each in bodies)
    assert "planted" not in json.dumps(bodies) + stored_text(run)


@pytest.mark.slow
def test_the_faster_side_wins_nothing_if_it_says_the_same_to_every_prompt(tmp_path):
    with talker() as (healthy, _), talker(lambda own, others: "Sorry, no.", delay_s=0.005) as (faulty, _):
        run = bench(f"compare {healthy} {faulty} {BRIEFLY} --rounds 1", tmp_path)
    [ranking] = run.summary["rankings"]
    assert (ranking["order"][0], ranking["winner"]) == (faulty, None)
    assert "better" not in {each["outcome"] for each in run.summary["comparisons"]}
    assert [each["target"] for each in run.summary["findings"] if each["code"] == "degenerate_replies"] == [faulty]


@pytest.mark.slow
def test_a_sweep_has_no_best_point_among_those_with_wrong_replies(tmp_path):
    with talker(shouts_when_busy, delay_s=0.1) as (url, _):
        run = bench(f"sweep {url} {LENGTHS} --concurrency 4,8 --requests 16 --slo wrong_rate<20% --out out", tmp_path)
    points = [(each["status"], each["meets_slo"], each["is_best"]) for each in run.summary["sweep"]]
    assert points == [("measured", True, True), ("invalid", False, False)]


@pytest.mark.load
def test_a_search_gives_no_rate_to_a_server_that_swaps_replies(tmp_path):
    with talker(every(3, lambda own, others: others[0] if "list" in own else own), delay_s=0.1, slots=4) as (url, _):
        run = bench(f"capacity {url} {LENGTHS} --rate 30 --duration 2s --verify", tmp_path)
    [found] = run.summary["capacity"]
    assert (run.exit_code, found["max_rps"], found["limited_by"]) == (1, None, "wrong_rate")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--slo wrong_rate<1% --no-verify", "leave out --no-verify"),
        ("--slo wrong_rate[tenant=a]<1%", "covers all requests"),
        ("--slo wrong_rate<0.001%", "at least 0.1%"),
        ("--verify --max-requests 100", "cannot bound the check"),
    ],
)
def test_a_check_that_cannot_be_made_is_refused(flags, cause, tmp_path):
    run = bench(f"run none --rate 5 {flags}", tmp_path)
    assert run.exit_code == 2 and cause in " ".join(run.stderr.split())


@pytest.mark.download
def test_only_the_embeddings_that_lost_their_mask_are_called_wrong(tmp_path):
    mode = "dynamic:model=sentence-transformers/all-MiniLM-L6-v2,threads=1,max_wait_ms=20"
    with faulty_server(mode, "missing_mask", tmp_path / "struck", share=0.3) as url:
        run = bench(f"run {url} --prompt-tokens 10-80 --concurrency 8 --requests 16 --verify", tmp_path)
    struck = (tmp_path / "struck").read_text().split()
    replies = run.result["replies"]
    assert (run.exit_code, replies["method"]) == (1, "numbers")
    assert 3 <= replies["wrong"] <= run.table("requests", "*checked*").id.isin(struck).sum()
    assert {each["request_id"] for each in replies["examples"]} <= set(struck)
