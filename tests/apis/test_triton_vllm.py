"""Triton's vLLM backend: a decoupled model that takes its length in a JSON input, over gRPC and HTTP."""

import json
import time

import numpy as np
import pytest
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

from harness.errors import InputError
from tests.support.commands import bench
from tests.support.first_request import first_reply
from tests.support.grpc_server import REPLY, grpc_server
from tests.support.mock_server import mock_server

INPUTS = [("text_input", "BYTES", [1]), ("stream", "BOOL", [1]), ("sampling_parameters", "BYTES", [1])]
GRPC_INPUTS = [(name, datatype, [-1, *shape]) for name, datatype, shape in INPUTS]
DEFAULT_TOKENS = 16


def sampling_in(request):
    data = dict(zip((each.name for each in request.inputs), request.raw_input_contents, strict=True))
    return json.loads(deserialize_bytes_tensor(data["sampling_parameters"])[0]) if len(data) == 3 else {}


def serialized(text):
    return serialize_byte_tensor(np.array([text.encode()], object)).item()


def generate(request, context):
    return [{"infer_response": REPLY}] * sampling_in(request).get("max_tokens", DEFAULT_TOKENS)


def http_routes():
    served = []

    def generate_stream(request):
        served.append(request)
        time.sleep(0.2)
        sampling = json.loads(json.loads(request.body).get("sampling_parameters", "{}"))
        event = b'data: {"model_name": "m", "model_version": "1", "text_output": "a"}\n\n'
        return 200, event * sampling.get("max_tokens", DEFAULT_TOKENS), {"content-type": "text/event-stream"}

    def statistics(_):
        sizes = [{"batch_size": 1, "compute_infer": {"count": len(served), "ns": 1000 * len(served)}}]
        counts = {"inference_count": len(served), "execution_count": len(served), "batch_stats": sizes}
        return {"model_stats": [{"name": "m", **counts}]}

    return {
        "/v2/models/m": {"inputs": [dict(zip(("name", "datatype", "shape"), each, strict=True)) for each in INPUTS]},
        "/v2/models/m/config": {
            "max_batch_size": 0,
            "input": [{"name": name, "optional": True} for name in ("stream", "sampling_parameters")],
            "model_transaction_policy": {"decoupled": True},
        },
        "/v2/models/m/stats": statistics,
        "/v2/models/m/infer": (501, {"error": "HTTP end point doesn't support models with decoupled policy"}, {}),
        "/v2/models/m/generate": {"model_name": "m", "text_output": "a a a"},
        "/v2/models/m/generate_stream": generate_stream,
    }


def test_over_grpc_the_length_and_the_users_parameters_go_in_the_sampling_input():
    extra_body = {"parameters": {"temperature": 0.5, "priority": 1}}
    with grpc_server(GRPC_INPUTS, stream=generate) as (url, calls):
        reply = first_reply(url, output_tokens=5, ignore_eos=True, extra_body=extra_body)
    assert len(reply.output_times_s) == 5
    assert sampling_in(calls[0].request) == {"max_tokens": 5, "ignore_eos": True, "temperature": 0.5}


def test_a_target_files_sampling_input_keeps_its_fields_and_gains_the_length(tmp_path):
    with grpc_server(GRPC_INPUTS, stream=generate) as (url, calls):
        path = tmp_path / "t.toml"
        path.write_text(f"""url = "{url}"\ninputs.sampling_parameters.value = '{{"top_k": 3}}'""")
        first_reply(str(path), output_tokens=5)
        path.write_text(f"""url = "{url}"\ninputs.sampling_parameters.value = 'greedy'""")
        with pytest.raises(InputError, match="takes a JSON object"):
            first_reply(str(path))
    assert sampling_in(calls[0].request) == {"max_tokens": 5, "top_k": 3}


def test_a_reply_that_was_asked_for_whole_is_not_a_stream_of_one_token():
    with grpc_server(GRPC_INPUTS, stream=lambda *_: [{"infer_response": REPLY}]) as (url, _):
        over_grpc = first_reply(url, stream=False)
    with mock_server(http_routes()) as (url, _):
        over_http = first_reply(f"{url}/v2/models/m", stream=False)
    assert [(each.fault, each.streamed) for each in (over_grpc, over_http)] == [(None, False)] * 2


def test_the_text_of_each_response_shows_how_many_tokens_it_holds():
    texts = [" a b c", "", " d"]
    replies = [
        {"infer_response": {"outputs": [{"name": "text_output"}], "raw_output_contents": [serialized(text)]}}
        for text in texts
    ]
    with grpc_server(GRPC_INPUTS, stream=lambda *_: replies) as (url, _):
        over_grpc = first_reply(url)
    events = b"".join(b"data: %s\n\n" % json.dumps({"text_output": text}).encode() for text in texts)
    stream = 200, events, {"content-type": "text/event-stream"}
    with mock_server(http_routes() | {"/v2/models/m/generate_stream": stream}) as (url, _):
        over_http = first_reply(f"{url}/v2/models/m")
    for [outputs] in (over_grpc.choices, over_http.choices):
        assert (outputs.size().least, len(outputs.blank_times_s)) == (4, 1)


def test_an_error_in_an_http_stream_is_a_failure():
    failure = 200, b'data: {"error": "out of memory"}\n\n', {"content-type": "text/event-stream"}
    with mock_server(http_routes() | {"/v2/models/m/generate_stream": failure}) as (url, _):
        assert first_reply(f"{url}/v2/models/m").fault == ("error_in_reply", "out of memory")


@pytest.mark.load
def test_over_http_replies_have_the_length_asked_for_and_tritons_batch_of_one_is_not_shown(tmp_path):
    with mock_server(http_routes()) as (url, _):
        run = bench(f"run {url}/v2/models/m -p steady --output-tokens 40 --concurrency 1 --requests 10", tmp_path)
    assert run.exit_code == 0, run.stderr
    assert set(run.table("requests").chunks) == {40}
    assert run.result["batches"] is None
