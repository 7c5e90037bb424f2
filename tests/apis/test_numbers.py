"""Each API gives the numbers of its replies, and builds a checked request the same each time."""

import base64
import json

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from harness.apis.base import Inputs
from harness.apis.route import Template, Tensor
from harness.traffic.rows import ChatMessage
from tests.support.replies import api_for

ROWS = [[0.5, -1.0], [0.25, 2.0]]
FLAT = np.array(ROWS, "<f4").ravel()
TENSORS = [Tensor("X", "FP32", [20], batched=True), Tensor("ids", "INT64", [-1], batched=True)]


def as_json(value):
    return json.dumps(value).encode()


def in_binary(datatype, data):
    outputs = [
        {"name": "class", "datatype": "INT32", "parameters": {"binary_data_size": 4}},
        {"name": "Y", "datatype": datatype, "parameters": {"binary_data_size": len(data)}},
    ]
    head = as_json({"outputs": outputs})
    return head + b"1234" + data, {b"inference-header-content-length": b"%d" % len(head)}


def over_grpc(output, **fields):
    return service_pb2.ModelInferResponse(
        outputs=[{"name": "Y", "datatype": "FP32", **output}], **fields
    ).SerializeToString()


@pytest.mark.parametrize(
    ("api", "data", "headers"),
    [
        ("embeddings", as_json({"data": [{"embedding": each} for each in ROWS], "usage": {"prompt_tokens": 3}}), {}),
        (
            "embeddings",
            as_json({"data": [{"embedding": base64.b64encode(each).decode()} for each in FLAT.reshape(2, 2)]}),
            {},
        ),
        ("tei", as_json([[0.5, -1], [0.25, 2]]), {}),
        ("kserve", as_json({"outputs": [{"name": "Y", "datatype": "FP32", "data": ROWS}]}), {}),
        ("kserve-binary", *in_binary("FP16", FLAT.astype("<f2").tobytes())),
        ("kserve-grpc", over_grpc({}, raw_output_contents=[FLAT.tobytes()]), {}),
        ("kserve-grpc", over_grpc({"contents": {"fp32_contents": FLAT}}), {}),
        ("tf-serving", as_json({"predictions": [{"class": 3, "scores": each} for each in ROWS]}), {}),
    ],
)
def test_each_input_has_a_row_and_whole_numbers_are_left_out(api, data, headers):
    assert api_for(api, inputs=2).numbers(data, headers) == ROWS


def test_scores_are_put_in_the_order_of_the_documents():
    cohere = {"results": [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0.1}]}
    assert api_for("rerank", inputs=2).numbers(as_json(cohere), {}) == [[0.1, 0.9]]


@pytest.mark.parametrize("api", ["rerank", "kserve", "kserve-grpc", "tf-serving", "tf-serving-grpc"])
def test_only_a_checked_request_is_the_same_each_time(api):
    def body(seed):
        return api_for(api, tensors=TENSORS).body(Inputs("id", [[ChatMessage("user", "a")]], 16, 1, check_seed=seed))

    assert body("a") == body("a") != body("b")
    assert body(None) != body(None)


@pytest.mark.parametrize(("options", "method"), [({}, None), ({"temperature": 0}, "copy"), ({"temperature": 1}, None)])
def test_a_template_that_may_sample_is_not_checked(options, method):
    template = Template(body={"text": "{prompt}", "options": {"n": "{max_tokens}", **options}}, output="text")
    assert api_for("template", template=template).check_method == method
