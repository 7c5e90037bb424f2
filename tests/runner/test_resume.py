"""Which edits of a target file let a stopped sweep go on."""

import json
import sys

import pytest

from harness.errors import InputError
from harness.runner.resume import was_stopped
from harness.settings import Plan
from harness.store.folder import ResultsFolder
from harness.studies.study import Observer
from harness.studies.sweep import Sweep

TARGET = f"""
url = "http://127.0.0.1:{{port}}/v1/chat/completions"
model = "small"
[settings]
slots = 4
[start]
command = [
    "{sys.executable}", "serve.py", "--slots={{slots}}", "--threads", 2, "--token-budget", 512,
    "--api-key", "abc", "--password=1234", "--verbose", "sk-0123456789ABCDEF",
]
environment = {{ DEVICES = "0", HF_TOKEN = "xyz" }}
"""


def manifest_for(path, text):
    path.write_text(text)
    manifest = Sweep.prepare([str(path)], Plan.of(), Observer()).manifest
    manifest.command = "sweep"
    manifest.ended_early = "it was interrupted"
    return manifest


@pytest.fixture
def stopped(tmp_path):
    results = ResultsFolder.create(tmp_path / "out", "sweep")
    results.write_manifest(manifest_for(tmp_path / "t.toml", TARGET))
    return results


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"--threads", 2', '"--threads", 8', "another start command"),
        ("serve.py", "other.py", "another start command"),
        ("512", "1024", "another start command"),
        ('DEVICES = "0"', 'DEVICES = "0,1"', "another start command, environment"),
        ("[start]", "[start]\npin = true", "another start command"),
        ('"small"', '"large"', "or model for"),
        ("slots = 4", "slots = 8", "other targets"),
    ],
)
def test_a_sweep_does_not_go_on_with_another_server(tmp_path, stopped, old, new, words):
    with pytest.raises(InputError, match=words):
        was_stopped(stopped, manifest_for(tmp_path / "t.toml", TARGET.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"abc"', '"a-much-longer-key"'),
        ("=1234", "=4321"),
        ('"xyz"', '"zyx"'),
        ("ABCDEF", "FEDCBA"),
        ("[start]", "[start]\nready_timeout_s = 2000"),
    ],
)
def test_nothing_that_is_stored_depends_on_a_secret_or_a_timeout(tmp_path, stopped, old, new):
    manifest = manifest_for(tmp_path / "t.toml", TARGET.replace(old, new))
    assert manifest.targets == stopped.read_manifest().targets
    assert was_stopped(stopped, manifest)


def test_a_sweep_of_an_earlier_release_goes_on(tmp_path, stopped):
    path = stopped.path / "manifest.json"
    stored = json.loads(path.read_text())
    del stored["targets"][0]["start"]
    path.write_text(json.dumps(stored))
    assert was_stopped(stopped, manifest_for(tmp_path / "t.toml", TARGET))
