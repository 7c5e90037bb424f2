"""A command's help is short, has the rest on request, and offers no flag that the command refuses."""

import re
from string import ascii_lowercase

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from harness.cli.commands import COMMANDS
from harness.cli.execute import execute
from harness.cli.main import app
from harness.errors import InputError
from harness.runner.progress import Progress
from harness.settings import PACE_KEYS, SETTINGS, flag_name
from tests.support.paths import ROOT
from tests.support.screen import COLUMNS, LINES

URL = "http://127.0.0.1:9"
VALUES = {
    **dict.fromkeys(["budget", "timeout", "join_timeout"], "20m"),
    **dict.fromkeys(["duration", "warmup", "cooldown", "think", "audio", "give_up_after", "slo_window"], "10s"),
    **dict.fromkeys(["max_requests", "max_rate"], 100_000),
    "slo": "latency.p90<1s",
    "tolerance": "latency.p50=5%",
    "on_inconclusive": "pass",
    "vary": "max_wait_ms=0,2",
    "profile": "steady",
    "load": 0.5,
    "arrivals": "even",
    "image_size": "64x64",
    "model": "tiny-decoder",
    "device": "cpu",
    "api": "chat",
    "extra_body": "{}",
    "header": "A: b",
    "master": "127.0.0.1:5557",
    "trace_unit": "s",
    "columns": "time=at",
    "prompts": "prompts.txt",
    "replay": "log.jsonl",
    "tenant": "chat",
    "calibration": str(ROOT / "tests/released/format-1/tune"),
    "tokenizer": "tokenizer.json",
    "samples": "samples.npy",
    "api_key_env": "PATH",
    "export": URL,
    "proxy": URL,
    "metrics_url": URL,
}
NEEDS = {
    "slo_window": {"slo": VALUES["slo"], "duration": "20s"},
    "abort_early": {"slo": VALUES["slo"]},
    "image_size": {"images": 1},
    "samples": {"api": "kserve"},
    "calibration": {"profile": "steady", "model": "synthetic", "vary": VALUES["vary"]},
    "master": {"remote_workers": 1},
    "think": {"turns": 2},
    "session_header": {"turns": 2},
    "tenant": {"profile": "mix.toml", "rate": 2},
    **{key: {"profile": "trace.csv"} for key in ("speed", "columns", "trace_unit")},
    "loop": {"profile": "trace.csv", "duration": "20s"},
}
"""What a flag needs beside it, in any command."""


class Accepted(Exception):
    pass


def shown(command, flag):
    return CliRunner().invoke(app, [command.name, flag], env={"COLUMNS": "100"}, terminal_width=COLUMNS).output


def offered(command):
    flags = set(re.findall(r"(?m)^│ (--[\w-]+)", shown(command, "--help-all")))
    return [key for key in SETTINGS if flag_name(key) in flags]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_the_help_has_about_a_dozen_options_on_one_screen(command):
    lines = shown(command, "--help").splitlines()
    flags = re.findall(r"(?m)^  (--[\w-]+)", "\n".join(lines))
    assert len(lines) <= LINES
    assert max(map(len, lines)) <= COLUMNS
    assert 10 <= len(flags) <= 14
    assert flags[-1] == "--help-all"
    assert set(offered(command)) == set(command.settings) - set(command.refused) > set(command.main)


def refusal(command, key):
    """Why the command does not take the flag, up to the moment at which it would reach for its target."""
    kind = str(SETTINGS[key].type)
    value = VALUES.get(key, True if "bool" in kind else 2 if re.search("int|float", kind) else "name")
    given = {"slo": VALUES["slo"]} if command.name == "tune" else {}
    given |= NEEDS.get(key, {}) | {key: value}
    has_pace = given.keys() & PACE_KEYS or "trace.csv" in given.values()
    if not has_pace:
        given["rate"] = 2
    errors = []
    for targets in ([URL], ["dynamic"]):
        if command.name == "gate":
            targets.append(URL if key == "samples" else "dynamic")
        try:
            execute(command, targets, given, None, None, Progress())
        except Accepted:
            return None
        except InputError as error:
            errors.append(str(error))
    return errors


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_a_command_takes_every_flag_that_it_offers_and_none_that_it_hides(command, tmp_path, monkeypatch):
    def accept(*_):
        raise Accepted

    monkeypatch.setattr("harness.cli.execute.run_live", accept)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("one two\n")
    (tmp_path / "log.jsonl").write_text('{"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}\n' * 50)
    words = {f"{first}{second}": None for first in ascii_lowercase for second in ascii_lowercase}
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", *words])}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    np.save(tmp_path / "samples.npy", np.zeros((4, 2), "float32"))
    rows = "".join(f"{second},{second},8,4\n" for second in range(60))
    (tmp_path / "trace.csv").write_text(f"timestamp,at,prompt_tokens,output_tokens\n{rows}")
    tenant = '[[tenants]]\nname = "{}"\nprofile = "steady"\nrate = 1\n'
    (tmp_path / "mix.toml").write_text(tenant.format("chat") + tenant.format("bulk"))
    refused = {key: errors for key in offered(command) if (errors := refusal(command, key))}
    assert not refused, "\n".join(map(str, refused.items()))
    assert all(refusal(command, key) for key in command.refused)
