"""Rerank requests in each form, and transcriptions beside those of OpenAI's client."""

import io
import json
import wave
from email.parser import BytesParser

import openai
import pytest
from pytest import approx

from harness.errors import InputError
from tests.support.commands import bench
from tests.support.first_request import first_exchange
from tests.support.mock_server import mock_server

RANKS = [{"index": index, "relevance_score": 0.5} for index in range(3)]
TRANSCRIBE = "/v1/audio/transcriptions"


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_each_input_is_a_document_and_each_must_be_ranked(route):
    routes, flags = {route: {"results": RANKS}}, {"model": "m", "inputs_per_request": 3}
    sent, reply = first_exchange(routes, "{}" + route, **flags)
    body = json.loads(sent.body)
    assert (reply.fault, body.keys(), len(set(body["documents"]))) == (None, {"model", "query", "documents"}, 3)
    flags["inputs_per_request"] = 5
    assert first_exchange(routes, "{}" + route, **flags, extra_body={"top_n": 3})[1].fault is None
    with pytest.raises(InputError, match="5 inputs got 3 results"):
        first_exchange(routes, "{}" + route, **flags)


def test_tei_is_recognised_and_gets_its_own_form():
    routes = {"/info": {"model_id": "m", "max_client_batch_size": 32}, "/rerank": (200, RANKS, {"x-queue-time": "4"})}
    sent, reply = first_exchange(routes, "{}/rerank", inputs_per_request=3)
    assert (len(json.loads(sent.body)["texts"]), reply.fault, reply.reported.queue_ms) == (3, None, 4)


def form_in(sent):
    message = BytesParser().parsebytes(
        b"content-type: %s\r\n\r\n%s" % (sent.headers["content-type"].encode(), sent.body)
    )
    return {
        each.get_param("name", header="content-disposition"): each.get_payload(decode=True)
        for each in message.get_payload()
    }


def test_a_transcription_is_the_form_that_openais_client_sends(tmp_path):
    with wave.open(str(path := tmp_path / "a.wav"), "wb") as sound:
        sound.setparams((2, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 100)
    routes = {TRANSCRIBE: {"text": ""}}
    with mock_server(routes) as (url, seen), openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
        client.audio.transcriptions.create(model="m", file=path, language="en", temperature=0.5)
    flags = {"model": "m", "samples": path, "extra_body": {"language": "en", "temperature": 0.5}}
    sent, reply = first_exchange(routes, "{}" + TRANSCRIBE, **flags)
    ours, theirs = form_in(sent), form_in(seen[0])
    assert ours.pop("file")[:-8] == theirs.pop("file")[:-8]
    assert (ours, reply.fault) == (theirs, None)


@pytest.mark.load
def test_the_audio_a_second_is_the_throughput_times_each_recordings_length(tmp_path):
    with mock_server({TRANSCRIBE: {"text": "a"}}) as (url, seen):
        run = bench(f"run {url}{TRANSCRIBE} --model m --audio 2.5 --rate 20 --requests 20", tmp_path)
    files = {form_in(each)["file"] for each in seen if each.method == "POST"}
    with wave.open(io.BytesIO(min(files))) as sound:
        assert (len(files), sound.getnframes() / sound.getframerate()) == (21, 2.5)
    assert run.result["audio_s_per_s"] == approx(2.5 * run.result["throughput_rps"])
    assert "seconds of audio a second" in run.stdout
