"""The steps of `action.yml`, run as GitHub's runner would run them, against a stand-in for GitHub's API."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.mock_server import mock_server
from tests.support.paths import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
INSTALL, GATE, COMMENT = ACTION["runs"]["steps"]
ISSUES = "/api/v3/repos/o/r/issues"
BOT, PERSON = {"login": "github-actions[bot]", "type": "Bot"}, {"login": "someone", "type": "User"}
AWKWARD = '-a "$(touch ran)" `touch ran` ${{ github.token }}'


class GitHub:
    """It serves as the routes of a `mock_server`, with two comments to a page."""

    def __init__(self):
        self.comments = []

    def get(self, path, missing):
        return self.answer

    def answer(self, request):
        token = request.headers["authorization"].removeprefix("Bearer ")
        if request.path.endswith("/user"):
            return PERSON if token == "personal" else (403, {}, {})
        if request.method == "GET":
            start = int(request.path.partition("start=")[2] or 0)
            link = f'<http://{request.headers["host"]}{ISSUES}/7/comments?start={start + 2}>; rel="next"'
            return 200, self.comments[start : start + 2], {"link": link} if self.comments[start + 2 :] else {}
        if token == "read-only":
            return 403, {"message": "Resource not accessible by integration"}, {}
        body = json.loads(request.body)["body"]
        if len(body) > 65_536:
            return 422, {}, {}
        if (request.method, request.path) == ("POST", f"{ISSUES}/7/comments"):
            self.add(body, PERSON if token == "personal" else BOT)
            return 201, self.comments[-1], {}
        assert request.method == "PATCH"
        self.comments[int(request.path.removeprefix(f"{ISSUES}/comments/"))]["body"] = body
        return {}

    def add(self, body, user):
        self.comments.append({"id": len(self.comments), "body": body, "user": user})


class Job:
    def __init__(self, folder, github, url):
        self.folder, self.github = folder, github
        self.event = {"pull_request": {"number": 7, "head": {"sha": "abc123"}}}
        self.variables = os.environ | {
            "RUNNER_TEMP": str(folder / "temp"),
            "GITHUB_ACTION_PATH": str(folder / "action"),
            "GITHUB_API_URL": f"{url}/api/v3",
            "GITHUB_REPOSITORY": "o/r",
            "GITHUB_RUN_ID": "9",
            **{f"GITHUB_{name}": str(folder / name) for name in ("OUTPUT", "EVENT_PATH", "STEP_SUMMARY")},
        }

    def run(self, steps, exit_code="", **inputs):
        """Return the last step that ran. `exit_code` is the gate's, if that step is left out."""
        (self.folder / "EVENT_PATH").write_text(json.dumps(self.event))
        defaults = {name: each.get("default") for name, each in ACTION["inputs"].items()}
        inputs = defaults | {"token": "workflow", "config": "bench.toml"} | inputs
        context = {f"inputs.{name}": value for name, value in inputs.items()}
        context["steps.gate.outputs.exit-code"] = str(exit_code)
        for step in steps:
            (self.folder / "OUTPUT").write_text("")
            own = {name: _value_of(expression, context) for name, expression in step["env"].items()}
            shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            done = subprocess.run(shell, cwd=self.folder, env=self.variables | own, capture_output=True, text=True)
            if done.returncode:
                break
            for name, value in re.findall("(.*?)=(.*)", (self.folder / "OUTPUT").read_text()):
                context[f"steps.{step['id']}.outputs.{name}"] = value
        return done

    def use_this_environment(self):
        (self.folder / "temp").mkdir()
        (self.folder / "temp/batchlens").symlink_to(Path(sys.executable).parents[1])
        return self

    def comment(self, summary, exit_code=0, **inputs):
        (self.folder / "gate").mkdir(exist_ok=True)
        (self.folder / "gate/summary.md").write_text(summary)
        return self.run([COMMENT], exit_code, **inputs)

    @property
    def texts(self):
        return [each["body"] for each in self.github.comments]


def _value_of(expression, context):
    values = [context[name] for name in expression.removeprefix("${{ ").removesuffix(" }}").split(" || ")]
    return next(filter(None, values), "")


@pytest.fixture
def job(tmp_path):
    github = GitHub()
    with mock_server(github) as (url, _):
        (tmp_path / "with spaces é").mkdir()
        yield Job(tmp_path / "with spaces é", github, url)


def test_no_script_holds_an_expression_and_only_the_comment_gets_the_token():
    assert not any("${{" in step["run"] for step in (INSTALL, GATE, COMMENT))
    assert "token" not in json.dumps([INSTALL, GATE])


@pytest.mark.slow
def test_one_comment_is_updated_and_nobody_elses(job):
    job.use_this_environment()
    assert job.comment("first", token="personal").returncode == 0
    job.github.add("A remark from an account that is gone.", None)
    assert job.comment(AWKWARD).returncode == 0
    assert AWKWARD in job.texts[2] and "abc123" in job.texts[2]
    assert job.comment("slower\n\n" + "long\n\n" * 20_000, exit_code=1).returncode == 1
    job.comment("second", token="personal")
    job.comment("another gate", name="other")
    assert [text.splitlines()[1] for text in job.texts if "\n" in text] == ["second", "slower", "another gate"]
    assert not (job.folder / "ran").exists()


@pytest.mark.slow
def test_a_forks_token_changes_no_exit_code_and_a_push_gets_no_comment(job):
    job.use_this_environment()
    for exit_code in (0, 3):
        done = job.comment("text", exit_code, token="read-only")
        assert done.returncode == exit_code
        assert done.stdout.startswith("::warning::") and "pull-requests: write" in done.stderr
    job.event = {"ref": "refs/heads/main"}
    assert job.comment("text").stdout == ""
    assert job.texts == []


@pytest.mark.slow
def test_a_gate_that_cannot_run_takes_down_an_earlier_pass(job):
    job.use_this_environment().comment("PASS", name="one")
    done = job.run([GATE, COMMENT], config=AWKWARD, name="one")
    [text] = job.texts
    assert (done.returncode, "exit code 2" in text, "PASS" in text) == (2, True, False)
    assert not (job.folder / "ran").exists()


@pytest.mark.wheel
def test_the_steps_install_a_small_build_that_fails_a_slower_candidate_and_says_what_it_lacks(job):
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True)
    for name in listed.stdout.split("\0")[:-1]:
        (job.folder / "action" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, job.folder / "action" / name)
    job.variables.pop("PYTHONPATH", None)
    job.variables["HF_HUB_OFFLINE"] = "1"
    for name in ("harness.py", "profiles.py", "targets.py", "locust.py", "pip.py", "venv.py"):
        (job.folder / name).write_text("raise SystemExit('shadowed')")
    config = 'targets = ["none", "none:fixed_ms=20"]\nmodel = "synthetic"\nrate = 20\n'
    (job.folder / AWKWARD).write_text(config)
    done = job.run([INSTALL, GATE, COMMENT], config=AWKWARD, out="my results", python=sys.executable)
    assert done.returncode == 1, done.stderr
    summary = (job.folder / "my results/summary.md").read_text().strip()
    assert summary in job.texts[0] and summary in (job.folder / "STEP_SUMMARY").read_text()
    [packages] = (job.folder / "temp/batchlens").glob("lib/*/site-packages")
    assert sum(each.stat().st_size for each in packages.rglob("*") if each.is_file() and each.suffix != ".pyc") < 500e6
    export = f"--export {job.variables['GITHUB_API_URL']}"
    for flags, package in {"": "torch", export: "opentelemetry", "--prompts hf://o/n": "-U huggingface_hub"}.items():
        command = [job.folder / "temp/batchlens/bin/bench", "run", "none", "--rate", "20", *flags.split()]
        done = subprocess.run(command, cwd=job.folder, env=job.variables, capture_output=True, text=True)
        assert (done.returncode, f"pip install {package}" in done.stderr) == (2, True), done.stderr
    shutil.rmtree(job.folder / "temp")


@pytest.mark.servers
def test_actionlint_accepts_the_example_and_knows_the_actions_inputs(tmp_path):
    def lint(workflow):
        (tmp_path / ".github/workflows/gate.yml").write_text(workflow.replace("OWNER/batchlens@main", "./"))
        command = [ROOT / ".servers/monitoring/bin/actionlint", ".github/workflows/gate.yml"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / ".git").mkdir()
    (tmp_path / ".github/workflows").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path)
    example = (ROOT / "examples/ci/github.yml").read_text()
    done = lint(example)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 'missing input "config"' in lint(example.replace("config:", "confg:")).stdout
