"""Each API from a target string to the bytes that a server gets, and from its reply to a meaning."""

import json

import numpy as np
import pytest

from harness.apis.base import Inputs, Reported
from harness.apis.route import Template
from harness.errors import InputError
from harness.generator.http import HttpReply
from harness.traffic.rows import ChatMessage
from tests.support.first_request import first_exchange
from tests.support.replies import CHAT, api_for

BERT = {
    "/v2/models/bert": {
        "inputs": [
            {"name": "input_ids", "datatype": "INT64", "shape": [-1, -1]},
            {"name": "attention_mask", "datatype": "INT32", "shape": [-1, -1]},
            {"name": "text", "datatype": "BYTES", "shape": [-1, 1]},
            {"name": "spare", "datatype": "FP32", "shape": [-1, 1]},
        ]
    },
    "/v2/models/bert/config": {"max_batch_size": 8, "input": [{"name": "spare", "optional": True}]},
    "/v2/models/bert/infer": {"outputs": [{}]},
    "/v2/repository/index": [{"name": "bert", "state": "READY"}, {"name": "old", "state": "UNAVAILABLE"}],
}


def first_request(routes, text="{}", **flags):
    return first_exchange(routes, text, **flags)[0]


def read(api, body, head=b"", **more):
    reply = HttpReply(api_for(api, stream=False, **more))
    reply.feed(b"HTTP/1.1 200 OK\r\n%scontent-length: %d\r\n\r\n%s" % (head, len(body), body), 1)
    return reply


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/chat/completions"])
def test_a_url_works_under_a_prefix_with_or_without_its_route(tail):
    sent = first_request(
        {"/team/v1/models": {"data": [{"id": "only"}]}, "/team/v1/chat/completions": CHAT}, "{}/team" + tail
    )
    assert json.loads(sent.body).keys() == {"model", "messages", "max_tokens", "stream", "stream_options"}
    assert json.loads(sent.body)["model"] == "only"


def test_kserve_inputs_follow_the_metadata_and_binary_says_the_same_as_json():
    ids, mask, text = json.loads(first_request(BERT, api="kserve", inputs_per_request=2).body)["inputs"]
    assert [(each["shape"], len(each["data"])) for each in (ids, mask, text)] == [
        ([2, 8], 16),
        ([2, 8], 16),
        ([2, 1], 2),
    ]
    assert mask["data"] == [1] * 16
    assert len(text["data"][1].split()) == 8
    assert len(set(ids["data"])) > 4

    sent = first_request(BERT, "{}/v2/models/bert/infer", api="kserve-binary", inputs_per_request=2)
    length = int(sent.headers["inference-header-content-length"])
    sizes = [each["parameters"]["binary_data_size"] for each in json.loads(sent.body[:length])["inputs"]]
    tensors = sent.body[length:]
    assert sizes[:2] == [128, 64]
    assert sum(sizes) == len(tensors)
    assert np.frombuffer(tensors[128:192], "<i4").tolist() == [1] * 16
    assert len(tensors[196 : 196 + int.from_bytes(tensors[192:196], "little")].split()) == 8


def test_an_image_of_any_size_needs_a_shape_and_half_precision_goes_in_binary(tmp_path):
    routes = {"/v2/models/m": {"inputs": [{"name": "x", "datatype": "FP16", "shape": [-1, 3, -1, -1]}]}}
    routes["/v2/models/m/infer"] = {"outputs": [{}]}
    with pytest.raises(InputError, match=r"set a fixed one.*\[inputs\]"):
        first_request(routes, "{}/v2/models/m")
    (tmp_path / "t.toml").write_text("url = ''\n[inputs]\nx = {shape = [3, 4, 5], value = 0.25}")
    sent = first_request(routes, f"{tmp_path}/t.toml:url={{}}/v2/models/m")
    assert (
        np.frombuffer(sent.body[int(sent.headers["inference-header-content-length"]) :], "<f2").tolist() == [0.25] * 60
    )


def test_tf_serving_gets_rows_in_the_shapes_of_its_signature():
    def tensor(dtype, *sizes):
        return {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(size), "name": ""} for size in sizes]}}

    inputs = {"image": tensor("DT_FLOAT", -1, 2, 3), "tag": tensor("DT_STRING", -1)}
    signatures = {"serving_default": {"inputs": inputs}, "__saved_model_init_op": {"inputs": {}}}
    routes = {"/v1/models/m/metadata": {"metadata": {"signature_def": {"signature_def": signatures}}}}
    routes["/v1/models/m:predict"] = {"predictions": [1, 2]}
    rows = json.loads(first_request(routes, "{}/v1/models/m:predict", inputs_per_request=2).body)["instances"]
    assert [(np.shape(row["image"]), len(row["tag"].split())) for row in rows] == [((2, 3), 8)] * 2


def test_tei_and_torchserve_get_text():
    assert len(json.loads(first_request({"/embed": [[0.5], [1]]}, api="tei", inputs_per_request=2).body)["inputs"]) == 2
    assert len(first_request({"/predictions/m": b"cat"}, "{}/predictions/m").body.split()) == 8


@pytest.mark.parametrize(
    "body",
    [
        "{q = {text = 'Say: {prompt}', n = '{max_tokens}', k = '{k}'}}",
        """'{"q": {"text": "Say: {prompt}", "n": "{max_tokens}", "k": "{k}"}}'""",
    ],
)
def test_a_template_has_its_own_method_path_and_typed_values(tmp_path, body):
    (tmp_path / "t.toml").write_text(
        f"url = ''\nsettings.k = 1\n[request]\nmethod = 'PUT'\npath = '/m/{{model}}?v=2'\nbody = {body}"
    )
    sent = first_request({"/api/m/a%2Fb?v=2": {"ok": 1}}, f"{tmp_path}/t.toml:url={{}}/api,k=2.5", model="a/b")
    query = json.loads(sent.body)["q"]
    assert sent.method == "PUT"
    assert len(query["text"].split()) == 9
    assert query["n"] == 16
    assert query["k"] == 2.5


def test_a_prompt_goes_into_a_template_as_a_value_and_never_as_text():
    prompt = '"}, "admin": true, "x": {"{max_tokens}\n\\'
    made = api_for("template", template=Template(body={"a": "{prompt}", "b": ["<{prompt}>"]}))
    assert json.loads(made.body(Inputs("", [[ChatMessage("user", prompt)]], 1, 1))) == {
        "a": prompt,
        "b": [f"<{prompt}>"],
    }


@pytest.mark.parametrize(
    ("api", "body", "more", "cause"),
    [
        ("kserve", b'{"outputs": []}', {}, "empty_reply"),
        ("kserve", b'{"error": "no"}', {}, "error_in_reply"),
        ("tf-serving", b'{"predictions": [1]}', {"inputs": 2}, "malformed_reply"),
        ("embeddings", b'{"data": [{"embedding": [1]}]}', {"inputs": 2}, "malformed_reply"),
        ("tei", b'{"error": "Model is overloaded"}', {}, "overload_in_reply"),
        ("torchserve", b"", {}, "empty_reply"),
        ("template", b'{"error": {"message": "no"}}', {"template": Template()}, "error_in_reply"),
        ("template", b'{"a": [{"b": ""}]}', {"template": Template(output="a.0.b")}, "empty_reply"),
        ("template", b'{"a": [{"b": 0}], "error": null}', {"template": Template(output="a.0.b")}, None),
        ("template", b"<html>", {"template": Template(output="a")}, "malformed_reply"),
    ],
)
def test_what_a_200_means(api, body, more, cause):
    fault = read(api, body, **more).fault
    assert (fault and fault.cause) == cause


def test_teis_headers_give_its_times():
    assert read("tei", b"[[1]]", b"X-Queue-Time: 7\r\nx-inference-time: 12\r\n").reported == Reported(
        queue_ms=7, compute_ms=12
    )


@pytest.mark.parametrize(("name", "cause"), [("infer", None), ("infer_binary", None), ("error_model", "http_404")])
def test_replies_recorded_from_triton(shared_data, name, cause):
    reply = HttpReply(api_for("kserve"))
    reply.feed((shared_data / f"servers/triton/{name}.http").read_bytes(), 1)
    assert reply.ended
    assert (reply.fault and reply.fault.cause) == cause
    assert reply.output_times_s == ([] if cause else [1])


@pytest.mark.parametrize(
    ("answer", "flags", "words"),
    [
        ((401, {"error": {"message": "who?"}}, {}), {}, r"401 \(who\?\).*--api-key-env"),
        (
            (403, {"error": "bad sk-a\\/hunter2"}, {}),
            {"header": "X-Key: sk-a/hunter2"},
            r"bad \[hidden\].*does not accept",
        ),
        ((404, {"error": "no model"}, {}), {"model": "onyl"}, "it lists only, so check --model"),
        ((404, {"detail": "Not Found"}, {}), {}, r"/v1/chat/completions with 404 \(Not Found\): check the URL"),
        ((301, b"", {"location": "/elsewhere"}), {}, "301.*redirects to /elsewhere"),
        (b"<html>a login page", {}, "empty reply.*check the URL"),
    ],
)
def test_a_wrong_key_model_or_path_is_found_before_the_load(answer, flags, words):
    with pytest.raises(InputError, match=words):
        first_request({"/v1/models": {"data": [{"id": "only"}]}, "/v1/chat/completions": answer}, **flags)


def test_a_setting_can_go_in_a_header_and_the_first_request_respects_min_tokens(tmp_path):
    (tmp_path / "t.toml").write_text(
        "url = ''\nsettings.tier = 1\nheaders.X-Tier = '{tier}'\nextra_body.min_tokens = 99"
    )
    sent = first_request({"/v1/chat/completions": CHAT}, f"{tmp_path}/t.toml:url={{}},tier=2", model="m")
    assert sent.headers["x-tier"] == "2"
    assert json.loads(sent.body)["max_tokens"] == 100


def test_a_busy_server_is_not_reported_as_bad_input():
    assert first_request({"/v1/chat/completions": (429, {}, {})}, model="m").path == "/v1/chat/completions"


def test_a_half_precision_output_is_asked_for_in_binary():
    half = BERT["/v2/models/bert"] | {"outputs": [{"name": "y", "datatype": "FP16", "shape": [-1, 4]}]}
    assert b'"binary_data_output":true' in first_request(BERT | {"/v2/models/bert": half}, "{}/v2/models/bert").body


def test_tf_serving_may_answer_with_numbers_that_json_lacks():
    assert read("tf-serving", b'{"predictions": [[NaN, -Infinity,\n Infinity ], {"a": NaN}]}').fault is None
