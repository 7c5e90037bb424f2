"""Services that refuse a field or a length, redirect, or can be reached only through a proxy or with a certificate."""

import json
import ssl
import subprocess

import pytest

from tests.support.commands import bench
from tests.support.grpc_server import grpc_server
from tests.support.mock_server import mock_server
from tests.support.proxy import PASSWORD, proxy_server
from tests.support.replies import CHAT

pytestmark = pytest.mark.load
FEW = "--model m --rate 40 --requests 30"
RESPONSE = {"status": "completed", "output": [{"type": "message", "content": [{"text": "a"}]}]}
MESSAGE = {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}


def refusing(objection, answer=CHAT):
    """`objection` takes a request's body, and gives the message of a 400 or nothing."""

    def route(request):
        message = objection(json.loads(request.body))
        return (400, {"error": {"message": message}}, {}) if message else answer

    return route


def load_bodies(seen):
    ids = [each.headers.get("x-request-id", "preflight") for each in seen]
    return [json.loads(each.body) for each, own in zip(seen, ids, strict=True) if not own.startswith("preflight")]


def test_a_refused_field_is_named_with_the_flag_that_leaves_it_out(tmp_path):
    route = refusing(lambda body: "stream_options" in body and "Unknown parameter: 'stream_options'.")
    flag = """--extra-body '{"stream_options": null}'"""
    with mock_server({"/v1/chat/completions": route}) as (url, _):
        refused, run = bench(f"run {url} {FEW}", tmp_path), bench(f"run {url} {FEW} {flag}", tmp_path)
    assert (refused.exit_code, flag in refused.stderr) == (2, True)
    assert run.result["requests"]["ok"] == 30


def test_a_service_that_wants_max_completion_tokens_gets_it(tmp_path):
    message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    with mock_server({"/v1/chat/completions": refusing(lambda body: "max_tokens" in body and message)}) as (url, seen):
        run = bench(f"run {url} {FEW} --output-tokens 7", tmp_path)
    assert run.result["requests"]["ok"] == 30
    assert {body["max_completion_tokens"] for body in load_bodies(seen)} == {7}


@pytest.mark.parametrize(
    "objection",
    [
        lambda body: body["max_output_tokens"] < 16 and "Expected a value >= 16.",
        lambda body: body["max_output_tokens"] > 32 and "Expected a value <= 32.",
        lambda body: len(body["input"][0]["content"].split()) > 100 and "Expected a shorter context.",
    ],
)
def test_a_length_that_the_service_refuses_is_found_before_the_load(tmp_path, objection):
    with mock_server({"/v1/responses": refusing(objection, RESPONSE)}) as (url, seen):
        run = bench(f"run {url}/v1/responses --model m --rate 50 --requests 100", tmp_path)
    assert (run.exit_code, "Expected a" in run.stderr, "--output-tokens" in run.stderr) == (2, True, True)
    assert load_bodies(seen) == []


def test_a_thinking_budget_runs(tmp_path):
    route = refusing(lambda body: body["max_tokens"] <= body["thinking"]["budget_tokens"] and "Too few.", MESSAGE)
    thinking = json.dumps({"thinking": {"type": "enabled", "budget_tokens": 1024}})
    with mock_server({"/v1/messages": route}) as (url, _):
        run = bench(f"run {url}/v1/messages {FEW} --output-tokens 4096 --extra-body '{thinking}'", tmp_path)
    assert run.result["requests"]["ok"] == 30


@pytest.mark.parametrize("model", ["--model m", ""])
def test_a_redirect_shows_where_it_leads(tmp_path, model):
    moved = (307, b"", {"location": "http://127.0.0.1:1/new/place?key=hunter2"})
    with mock_server({"/v1/chat/completions": moved, "/v1/models": moved}) as (url, _):
        run = bench(f"run {url} {model} --rate 1", tmp_path)
    assert (run.exit_code, "http://127.0.0.1:1/new/place" in run.stderr, "hunter2" in run.stderr) == (2, True, False)


@pytest.mark.parametrize(("flags", "stored"), [("", False), ("""--extra-body '{"store": true}'""", True)])
@pytest.mark.parametrize("traffic", ["--output-tokens 16 --requests 3", "--replay log.jsonl"])
def test_the_responses_api_is_told_not_to_keep_requests(tmp_path, traffic, flags, stored):
    (tmp_path / "log.jsonl").write_text('{"model": "m", "input": "private", "max_output_tokens": 16}\n' * 3)
    with mock_server({"/v1/responses": RESPONSE}) as (url, seen):
        bench(f"run {url}/v1/responses --model m --rate 30 {traffic} {flags}", tmp_path)
    assert len(load_bodies(seen)) == 3
    assert {json.loads(each.body).get("store", True) for each in seen if each.method == "POST"} == {stored}


@pytest.mark.parametrize("scheme", ["http", "https", "grpc"])
def test_load_goes_through_a_proxy_to_a_name_that_only_it_knows(truth_server, tmp_path, pem, scheme):
    with grpc_server() as (grpc_url, _), proxy_server() as (proxy, seen):
        url = f"{grpc_url}/v2/models/m" if scheme == "grpc" else truth_server(*[f"--pem={pem}"] * (scheme == "https"))
        line = f"run {url.replace('127.0.0.1', 'behind.invalid')} --insecure -p steady --rate 40 --requests 30"
        refused = bench(f"{line} --proxy http://{proxy} --out refused", tmp_path)
        run = bench(f"{line} --proxy http://ann:{PASSWORD}@{proxy}", tmp_path)
    assert (refused.exit_code in (2, 4), "proxy" in refused.stderr) == (True, True)
    assert run.result["requests"]["ok"] == 30
    assert ("CONNECT" in {method for method, _ in seen}) == (scheme != "http")
    assert not any(PASSWORD.encode() in each.read_bytes() for each in run.folder.rglob("*") if each.is_file())


def test_a_server_that_wants_a_client_certificate_gets_it(tmp_path, pem):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=client -keyout key.pem -out client.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "client.pem")
    context.load_cert_chain(pem)
    context.verify_mode = ssl.CERT_REQUIRED
    with mock_server({"/v1/chat/completions": CHAT}, tls=context) as (url, _):
        line = f"run {url} {FEW} --ca-file ca.pem"
        refused = bench(f"{line} --out refused", tmp_path)
        keyless = bench(f"{line} --client-cert client.pem", tmp_path)
        run = bench(f"{line} --client-cert client.pem --client-key key.pem", tmp_path)
    assert (refused.exit_code, "--client-cert" in refused.stderr) == (4, True)
    assert (keyless.exit_code, "client.pem" in keyless.stderr) == (2, True)
    assert run.result["requests"]["ok"] == 30
