"""A file of real samples reaches the model unchanged, in each of its layouts and over each transport."""

import json

import numpy as np
import pytest

from harness.apis.route import Tensor
from harness.endpoints.samples import samples_for
from harness.errors import InputError
from tests.support.commands import bench
from tests.support.first_request import first_exchange, first_reply
from tests.support.grpc_server import grpc_server

INPUTS = [("ids", "INT32", [-1, -1, 2]), ("text", "BYTES", [-1, 1])]
IDS, TEXTS = np.arange(18).reshape(3, 3, 2), ["é", "", "c"]
ROWS = [{"ids": ids.tolist(), "text": text} for ids, text in zip(IDS, TEXTS, strict=True)]
FOR_PERF_ANALYZER = [
    {"ids": {"content": np.ravel(row["ids"]).tolist(), "shape": [3, 2]}, "text": [row["text"]]} for row in ROWS
]
LAYOUTS = {
    "a.npz": lambda path: np.savez_compressed(path, ids=IDS, text=TEXTS),
    "a.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "a.jsonl": lambda path: path.write_text("\ufeff" + "".join(json.dumps(row) + "\r\n" for row in ROWS)),
    "perf.json": lambda path: path.write_text(json.dumps({"data": FOR_PERF_ANALYZER})),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_tensors_over_grpc_and_in_json(tmp_path, name):
    LAYOUTS[name](path := tmp_path / name)
    with grpc_server(INPUTS) as (url, calls):
        first_reply(url, samples=path, inputs_per_request=2)
    assert [each.shape for each in calls[0].request.inputs] == [[2, 3, 2], [2, 1]]
    assert calls[0].request.raw_input_contents == [IDS[:2].astype("<i4").tobytes(), b"\2\0\0\0\xc3\xa9\0\0\0\0"]
    metadata = {"inputs": [dict(zip(("name", "datatype", "shape"), each, strict=True)) for each in INPUTS]}
    routes = {"/v2/models/m": metadata, "/v2/models/m/infer": {"outputs": [{}]}}
    sent, _ = first_exchange(routes, "{}/v2/models/m", samples=path, inputs_per_request=2)
    assert [each["data"] for each in json.loads(sent.body)["inputs"]] == [list(range(12)), TEXTS[:2]]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"idz": [1, 2]}], "idz"),
        ([ROWS[0], {"ids": [[1, 2, 3]], "text": "a"}], r"sample 2 of ids: it has the shape \[1, 3\]"),
        ([{"ids": [1.5, 2]}], "INT32 cannot hold"),
        ([{"ids": [2**40, 2]}], "INT32 cannot hold"),
        ([{"ids": [None, 2]}], "not numbers"),
        ([{"text": 1}], "takes text"),
        ([ROWS[0], {"text": "a"}], "from 1 to 2 samples"),
        ([{"ids": [[1, 2], [3]]}], "lists differ in length"),
        ([{"ids": [[1, 2]]}, {"text": "a"}], "name different inputs"),
        ([[1, 2]], "names no input"),
        ([], "holds no sample"),
    ],
)
def test_a_sample_that_the_model_could_not_take_is_refused(tmp_path, rows, words):
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    with grpc_server(INPUTS) as (url, calls), pytest.raises(InputError, match=words):
        first_reply(url, samples=path)
    assert not calls


@pytest.mark.load
def test_requests_go_through_the_samples_in_order(tmp_path):
    np.save(tmp_path / "a.npy", samples := np.arange(12, dtype=np.float32).reshape(3, 4))
    with grpc_server() as (url, calls):
        bench(f"run {url} --samples a.npy --rate 100 --requests 7", tmp_path)
    sent = {int(each.request.id.rpartition("-")[2]): each.request.raw_input_contents[0] for each in calls}
    assert sent == {number: samples[number % 3].tobytes() for number in range(7)}


def test_texts_are_not_padded_and_a_number_among_them_is_refused(tmp_path):
    tensors = [Tensor("text", "BYTES", [-1])]
    [sample] = samples_for(tensors, {"text": [["a" * 10**6, *[""] * 10**5]]}, tmp_path)["text"]
    assert len(sample.data) == 10**6 + 4 * (10**5 + 1)
    with pytest.raises(InputError, match="takes text"):
        samples_for(tensors, {"text": [["a", 1]]}, tmp_path)
