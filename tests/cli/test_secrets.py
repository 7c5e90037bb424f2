"""A key stays out of every output and stored file, wherever the user puts it, and a server's text stays text."""

import json
import os
import re
import shutil
import sys

import pandas as pd
import pytest

from tests.support.commands import bench
from tests.support.mock_server import mock_server
from tests.support.paths import ROOT
from tests.support.replies import CHAT

pytestmark = pytest.mark.load
PLANTED = re.compile(rb"(?i)planted\w*")
ECHO_SERVER = """
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

told = [sys.argv, {name: value for name, value in os.environ.items() if name.startswith(("SERVER", "DATABASE"))}]
print(told, flush=True)

class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(200, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        time.sleep(float(sys.argv[2]))
        echoes = [self.path, *self.headers.values(), *body.split(","), *sys.argv, *told[1].values()]
        print(echoes, flush=True)
        Handler.count += 1
        if Handler.count % 10 or self.headers["x-request-id"].startswith("preflight"):
            return self.answer(200, {"text": "a"})
        keys = [each for each in echoes if "planted" in each.lower()]
        self.answer(500, {"error": " ".join(keys[Handler.count // 10 % len(keys) :])})

    def answer(self, status, value):
        data = json.dumps(value).encode()
        self.send_response_only(status)
        self.send_header("content-length", len(data))
        self.end_headers()
        self.wfile.write(data)

Handler.count = 0
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
TARGET = """
url = "http://127.0.0.1:{port}/planted01path7Zq9Xw2Lk/{in_path}?key=planted02query&tenant={in_query}"
api_key_env = "BEARER_KEY"
headers = { X-Api-Key = "planted03header", X-Gateway = "{gateway}", X-Other = { env = "OTHER_KEY" } }
extra_body = { api_key = "planted04body", login = { password = "{password}" } }

[settings]
delay_s = 0.005
api_key = "planted05setting"
password = "planted06password"
gateway = "planted07gateway"
from_environment = { env = "SETTING_KEY" }
in_path = "sk-planted08InThePath"
in_query = "planted09query"
argument = "planted10argument"
variable = "planted11variable"
database = "postgres://ann:planted12url@db/main"

[request]
path = "/generate?token=planted13template"
body = { text = "{prompt}", secret = "planted14template", a = "{api_key}", b = "{from_environment}" }

[start]
command = [
  "PYTHON", "{folder}/server.py", "{port}", "{delay_s}", "--api-key", "{argument}", "--hf-token=planted15flag",
]
environment = { SERVER_TOKEN = "{variable}", SERVER_PASSWORD = "planted16variable", DATABASE = "{database}" }
coexist = true
"""
ENVIRONMENT = {"BEARER_KEY": "planted17bearer", "OTHER_KEY": "planted18other", "SETTING_KEY": "planted19setting"}
OVERRIDES = "api_key=planted20new,gateway=planted21new,argument=planted22new,variable=planted23new"


def planted_in(folder, *runs):
    found = [text.encode() for run in runs for text in (run.stdout, run.stderr)]
    for path in folder.rglob("*"):
        found.append(path.name.encode())
        if path.is_file():
            found.append(pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes())
    return {each.decode() for data in found for each in PLANTED.findall(data)}


def test_a_failing_gate_shows_and_stores_none_of_the_keys_in_any_place(tmp_path):
    (tmp_path / "server.py").write_text(ECHO_SERVER)
    (tmp_path / "t.toml").write_text(TARGET.replace("PYTHON", sys.executable))
    (tmp_path / "bench.toml").write_text('header = "X-Config-Key: planted24config"')
    (outputs := tmp_path / "outputs").mkdir()
    job = {"GITHUB_STEP_SUMMARY": str(outputs / "step.md"), "CI_JOB_URL": "https://ci:planted25@ci.test/1?planted26"}
    environment = os.environ | ENVIRONMENT | job | {"BATCHLENS_WORKER_TOKEN": "planted27worker"}
    flags = """--extra-body '{"user": "planted28flag"}' --tolerance latency.p50=10% --rate 40 --duration 1 --warmup 0"""
    line = f"gate t.toml t.toml:delay_s=0.1,{OVERRIDES} --config bench.toml -p steady {flags}"
    gate = bench(f"{line} --rounds 5 --out outputs/gate", tmp_path, env=environment)
    assert gate.exit_code == 1
    assert "delay_s 0.005 → 0.1" in " ".join(gate.stdout.split())
    assert "http_500" in gate.summary["results"][0]["errors"]
    lines = [
        "compare t.toml --vary gateway=planted29a,planted30b --header 'X-Key: planted31' --rate 40 --requests 12",
        "probe t.toml --concurrency 2 --budget 2",
        "report outputs/gate",
        "trend outputs/gate",
        "run t.toml:delay_s=sk-planted32Mistaken --rate 1",
        "run t.toml --rate 1 --remote-workers 1",
    ]
    others = [bench(f"{each} --out outputs/{n}", tmp_path, env=environment) for n, each in enumerate(lines)]
    assert others[1].summary["curves"]
    assert [each.exit_code for each in others[-2:]] == [2, 2]
    assert planted_in(outputs, gate, *others) == set()


def test_a_key_that_an_earlier_release_stored_is_not_shown_again(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/format-1/gate", tmp_path / "old")
    manifest = json.loads((folder / "manifest.json").read_text())
    for number, target in enumerate(manifest["targets"]):
        target["settings"]["api_key"] = f"planted{number}"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    run = bench("report old --out new", tmp_path)
    assert run.summary["comparisons"]
    assert planted_in(run.folder, run) == set()


@pytest.mark.parametrize("line", ["worker", "run http://127.0.0.1:1 --rate 1 --remote-workers 1"])
@pytest.mark.parametrize("host", ["0.0.0.0", "127.master.invalid"])
def test_neither_side_opens_a_channel_off_loopback_without_a_token(tmp_path, line, host):
    run = bench(f"{line} --master {host}", tmp_path, env=os.environ | {"BATCHLENS_WORKER_TOKEN": " "})
    assert (run.exit_code, "set BATCHLENS_WORKER_TOKEN" in run.stderr) == (2, True)


@pytest.mark.parametrize("flag", ["--verbose", "--json"])
def test_a_servers_text_never_becomes_a_command_to_a_ci_runner(tmp_path, flag):
    name = " ".join(["::error::x ##[error]x ##vso[task.complete]"] * 12)
    with mock_server({"/v1/models": {"data": [{"id": name}]}, "/v1/chat/completions": CHAT}) as (url, _):
        run = bench(f"run {url} --rate 40 --requests 5 {flag}", tmp_path)
    assert "error" in run.stdout
    printed = run.stdout + run.stderr + bench("report out", tmp_path).stdout
    assert re.findall(r"(?m)^\s*::|##\w*\[", printed) == []
    assert (json.loads(run.stdout) if flag == "--json" else run.summary)["results"][0]["model"] == name
