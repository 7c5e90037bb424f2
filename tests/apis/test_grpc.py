"""KServe over gRPC, against grpcio and the messages of Triton's own client."""

import subprocess
import sys
import time
from threading import Barrier

import grpc
import numpy as np
import pytest
from pytest import approx
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from harness.apis.tensors import STRUCT_CODES
from harness.errors import InputError, TargetError
from tests.support.commands import bench
from tests.support.first_request import first_reply
from tests.support.grpc_server import REPLY, grpc_server
from tests.support.mock_server import mock_server

TEXT_MODEL = [("text_input", "BYTES", [-1, 1]), ("max_tokens", "INT32", [-1, 1]), ("stream", "BOOL", [-1, 1])]


def test_every_datatype_has_the_bytes_that_its_shape_needs():
    inputs = [(kind.lower(), kind, [-1, -1, 3]) for kind in (*STRUCT_CODES, "BYTES")] + [("spare", "FP32", [-1, 1])]
    with grpc_server(inputs) as (url, calls):
        assert first_reply(url, inputs_per_request=2).fault is None
    *numbers, (text, text_data) = zip(calls[0].request.inputs, calls[0].request.raw_input_contents, strict=True)
    assert [tensor.datatype for tensor, _ in numbers] == list(STRUCT_CODES)
    for tensor, data in numbers:
        values = np.frombuffer(data, triton_to_np_dtype(tensor.datatype.replace("BF16", "FP16")))
        assert (tensor.shape, values.size) == ([2, 8, 3], 48)
    assert (text.shape, [len(each.split()) for each in deserialize_bytes_tensor(text_data)]) == ([2, 1, 3], [8] * 6)


def test_a_call_carries_the_version_parameters_metadata_and_deadline():
    parameters = {"priority": 0, "on": False, "name": "é", "scale": 0.5}
    with grpc_server() as (url, calls):
        flags = {"header": "X-Team: a", "timeout": 20, "extra_body": {"parameters": parameters}}
        first_reply(f"{url}/v2/models/m/versions/3", **flags)
    [(request, metadata, time_left_s)] = calls
    sent = {name: getattr(each, each.WhichOneof("parameter_choice")) for name, each in request.parameters.items()}
    assert (request.model_name, request.model_version, sent) == ("m", "3", parameters)
    assert (metadata["x-team"], metadata["x-request-id"]) == ("a", request.id)
    assert time_left_s == approx(20, abs=5)


def test_tensors_and_replies_of_megabytes_pass():
    def echo(request, context):
        return type(REPLY)(outputs=[{"name": "Y"}], raw_output_contents=request.raw_input_contents)

    with grpc_server([("X", "FP32", [-1, 3, 1024, 1024])], echo) as (url, calls):
        assert first_reply(url).fault is None
    assert len(calls[0].request.raw_input_contents[0]) == 12 * 2**20


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ({"infer_response": {}}, None),
        ({"error_message": "out of memory"}, "error_in_reply"),
        ({"error_message": "Exceeds maximum queue size"}, "overload_in_reply"),
    ],
)
def test_a_decoupled_model_streams_and_only_responses_with_outputs_are_timed(ending, cause):
    with grpc_server(TEXT_MODEL, stream=lambda *_: [{"infer_response": REPLY}] * 3 + [ending]) as (url, calls):
        reply = first_reply(url)
    assert (len(reply.output_times_s), reply.streamed, reply.fault and reply.fault.cause) == (3, True, cause)
    assert calls[0].request.raw_input_contents[1:] == [(16).to_bytes(4, "little"), b"\1"]


@pytest.mark.parametrize(
    ("tail", "flags", "words"),
    [
        ("/v2/models/other", {}, "no model called other, é"),
        ("/v1/chat/completions", {}, "has no gRPC form"),
        ("", {"api": "chat"}, "--api has no gRPC form"),
        ("?key=1", {}, "has no query"),
        ("", {"extra_body": {"temperature": 0}}, "no place for temperature"),
        ("/v1/models/m:predict", {}, "check the URL"),
        ("", {"header": "Authorization: wrong"}, "does not accept the key"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(tail, flags, words):
    def refuse(request, context):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")

    with grpc_server(infer=refuse) as (url, _), pytest.raises(InputError, match=words):
        first_reply(url + tail, **flags)


def test_an_http_port_is_not_taken_for_grpc():
    with mock_server({}) as (url, _), pytest.raises(TargetError, match="gRPC port"):
        first_reply(url.replace("http", "grpc"))


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["hpack", "google.protobuf"])
def test_without_the_extra_the_install_line_is_given(missing, tmp_path):
    script = f"import sys; sys.modules[{missing!r}] = None; from harness.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "run", "grpc://127.0.0.1:1/v2/models/m"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "pip install '.[grpc]'" in done.stderr) == (2, True)


@pytest.mark.load
@pytest.mark.parametrize("workers", [1, 2])
def test_a_limit_of_one_stream_queues_nothing_in_the_client(tmp_path, pem, workers):
    together = Barrier(40, timeout=20)

    def wait_for_all(request, context):
        if "preflight" not in request.id:
            together.wait()

    with grpc_server(infer=wait_for_all, pem=pem, options=[("grpc.max_concurrent_streams", 1)]) as (url, calls):
        run = bench(
            f"run {url} --ca-file {pem.with_name('ca.pem')} --rate 50 --requests 40 --workers {workers}", tmp_path
        )
    assert run.result["requests"] == {"scheduled": 40, "ok": 40, "failed": 0}
    assert sorted(run.table("requests").id) == sorted(each.request.id for each in calls[1:])


@pytest.mark.load
def test_statuses_are_the_kinds_of_error_and_unavailable_is_overload(tmp_path):
    codes = [None, grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INTERNAL]

    def fail(request, context):
        if code := codes[int(request.id.rpartition("-")[2]) % 4]:
            context.abort(code, "no")

    with grpc_server(infer=fail) as (url, _):
        result = bench(f"run {url} --rate 100 --requests 40", tmp_path).result
    assert result["errors"] == {"grpc_unavailable": 10, "grpc_resource_exhausted": 10, "grpc_internal": 10}
    assert result["overloaded"]


@pytest.mark.load
def test_a_stream_has_its_token_times_while_the_server_retires_connections(tmp_path):
    def generate(request, context):
        for pause_s in (0.2, 0.05, 0.05, 0.05):
            time.sleep(pause_s)
            yield {"infer_response": REPLY}

    with grpc_server(TEXT_MODEL, stream=generate, options=[("grpc.max_connection_age_ms", 500)]) as (url, _):
        run = bench(f"run {url} -p steady --output-tokens 4 --rate 20 --requests 40", tmp_path)
    records = run.table("requests")
    assert (run.result["errors"], set(records.chunks)) == ({}, {4})
    assert (records.first_output_s - records.due_s).min() >= 0.2
    assert (records.last_output_s - records.due_s).min() >= 0.35
