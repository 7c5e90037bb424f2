"""Stored baselines know a file by its digest. These values are those of release 1.0."""

import pytest

from harness.plan.manifest import profile_info
from harness.plan.workloads import ProfilePlan, read_traffic
from harness.settings import Plan
from tests.support.traffic import saved

CHAT = [{"role": role, "content": f"{role} é {at}"} for at, role in enumerate(["system", *["user", "assistant"] * 2])]
FILES = {
    "chats.jsonl": [{"messages": CHAT[: 2 + number % 4], "system": "s"} for number in range(20)],
    "many.parquet": [{"instruction": f"do {number}", "input": "it", "max_tokens": 3} for number in range(70_000)],
    "seconds.csv": [
        {"time": number // 3, "prompt": 60 - number, "output": 1, "class": number % 2} for number in range(60)
    ],
    "log.jsonl": [{"ts": number // 3, "request": {"model": "m", "messages": CHAT}} for number in range(60)],
}


def settings_of(**flags):
    plan = Plan.of(**flags)
    [source] = read_traffic(plan)[0].values()
    return profile_info(ProfilePlan("", source, plan).known_workload(), plan).settings


@pytest.mark.parametrize(
    ("name", "flag", "others", "digest"),
    [
        ("chats.jsonl", "prompts", {"rate": 1}, "86944db0dc6973d7"),
        ("chats.jsonl", "prompts", {"rate": 1, "turns": 3}, "b3848e3080baa755"),
        ("many.parquet", "prompts", {"rate": 1, "profile": "steady"}, "19ac619bc5b0c48c"),
        ("seconds.csv", "profile", {"speed": 3, "prompt_tokens": 5}, "16a5ed8028062a58"),
        ("seconds.csv", "profile", {}, "f25cc8bad86d15ba"),
        ("log.jsonl", "replay", {}, "88435a7aae4dc2ad"),
    ],
)
def test_a_file_keeps_its_digest(tmp_path, name, flag, others, digest):
    path = saved(tmp_path / name, *FILES[name])
    assert settings_of(**{flag: path}, **others)["file_digest"] == digest


def test_a_trace_that_is_now_spread_is_not_the_workload_that_was_sent_in_clumps(tmp_path):
    assert settings_of(profile=saved(tmp_path / "t.csv", *FILES["seconds.csv"]))["spread_within_ticks"]
    assert "spread_within_ticks" not in settings_of(profile=saved(tmp_path / "t.csv", *FILES["seconds.csv"][::3]))
