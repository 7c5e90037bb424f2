"""Reading replies: each way in which a load tester has mistimed or miscounted one."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.apis.base import Reported
from harness.generator.events import EventReader
from harness.generator.http import HttpReply
from tests.support.replies import DONE, HEAD, api_for, delta, event


def stream(*reads, end=b"0\r\n\r\n"):
    """Parse a stream whose nth read arrives at n seconds."""
    reply = HttpReply(api_for())
    reply.feed(HEAD, 0)
    for second, data in enumerate(reads, 1):
        reply.feed(b"%x\r\n%s\r\n" % (len(data), data), second)
    reply.feed(end, 99)
    assert reply.ended
    return reply


def whole(body, status=200, stream=False):
    reply = HttpReply(api_for(stream=stream))
    head = b"HTTP/1.1 %d -\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (status, len(body))
    reply.feed(head + body[:1], 1)
    reply.feed(body[1:], 2)
    assert reply.ended
    return reply


def test_only_output_is_timed():
    usage = event(choices=[], usage={"prompt_tokens": 3, "completion_tokens": 2})
    reads = [delta(role="assistant", content=""), b": ping\n\n", delta(content="a"), delta(content="b")]
    reply = stream(*reads, delta("stop"), usage, DONE)
    assert reply.output_times_s == [3, 4]
    assert reply.reported.output_tokens == 2
    assert reply.fault is None
    assert reply.reusable


@pytest.mark.parametrize("output", [{"reasoning": "a"}, {"reasoning_content": "a"}, {"tool_calls": [{"index": 0}]}])
def test_reasoning_and_tool_calls_are_output(output):
    assert stream(delta(content=None), delta(**output), delta("stop"), DONE).output_times_s == [2]


def test_an_event_cut_inside_a_character_is_timed_when_it_is_whole():
    data = delta("length", content="é")
    cut = data.index("é".encode()) + 1
    reply = stream(data[:cut], data[cut:])
    assert reply.output_times_s == [2]
    assert reply.fault is None


@pytest.mark.parametrize(
    ("reads", "end", "cause"),
    [
        ([delta(content="a"), event(error={"message": "died"}), DONE], b"0\r\n\r\n", "error_in_reply"),
        ([delta(content="a"), b'error: {"code":500,"message":"full"}\n\n', DONE], b"0\r\n\r\n", "error_in_reply"),
        ([delta(content="a"), b"event: error\n", event(message="died"), DONE], b"0\r\n\r\n", "error_in_reply"),
        ([delta(content="a"), delta("abort"), DONE], b"0\r\n\r\n", "error_in_reply"),
        ([delta(content="a")], b"", "cut_stream"),
        ([delta(content="a")], b"0\r\n\r\n", "cut_stream"),
        ([delta(role="assistant"), DONE], b"0\r\n\r\n", "empty_reply"),
        ([b"data: {nope\n\n", DONE], b"0\r\n\r\n", "malformed_reply"),
        ([delta(content="a")], b"not a chunk", "malformed_reply"),
    ],
)
def test_a_stream_that_goes_wrong_after_a_200_is_a_failure(reads, end, cause):
    assert stream(*reads, end=end).fault.cause == cause


def test_a_close_after_done_is_no_failure():
    reply = stream(delta("stop", content="a"), DONE, end=b"")
    assert reply.fault is None
    assert not reply.reusable


def test_a_finish_reason_without_output_is_a_success():
    reply = stream(delta("stop"), DONE)
    assert reply.fault is None
    assert reply.output_times_s == []
    assert reply.finished_s == 1


@pytest.mark.parametrize("asked_to_stream", [False, True])
def test_a_whole_reply_is_timed_at_its_last_byte_and_has_no_ttft(asked_to_stream):
    reply = whole(b'{"choices": [{"message": {"content": "a"}}]}', stream=asked_to_stream)
    assert reply.output_times_s == [2]
    assert not reply.streamed
    assert reply.fault is None


@pytest.mark.parametrize(
    ("status", "body", "fault"),
    [
        (503, b'{"error": {"message": "full"}}', ("http_503", "full")),
        (400, b'{"object": "error", "message": "flat"}', ("http_400", "flat")),
        (502, b"<h1>Bad Gateway</h1>", ("http_502", "<h1>Bad Gateway</h1>")),
        (200, b'{"error": "inside"}', ("error_in_reply", "inside")),
    ],
)
def test_an_error_keeps_its_message(status, body, fault):
    assert whole(body, status).fault == fault


@given(st.lists(st.sampled_from(["data", "data:", "data: ", "é", " ", ":", "event", "\n", "\n", "\n\n", "\r", "\r\n"])))
def test_any_stream_cut_at_any_byte_gives_the_events_of_the_standards_algorithm(parts):
    wanted, buffer = [], ""
    for line in re.split(r"\r\n|\r|\n", "".join(parts))[:-1]:
        name, _, value = line.partition(":")
        if name == "data":
            buffer += value.removeprefix(" ") + "\n"
        elif not line:
            wanted, buffer = wanted + [buffer[:-1].encode()] * bool(buffer), ""
    data = "".join(parts).encode()
    for reads in [*([data[:cut], data[cut:]] for cut in range(len(data) + 1)), [bytes([byte]) for byte in data]]:
        reader = EventReader()
        assert [each for read in reads for each in reader.feed(read)] == wanted


@given(ending=st.sampled_from([b"\n", b"\r\n", b"\r"]), cuts=st.sets(st.integers(0, 70)))
def test_events_follow_the_sse_grammar_wherever_the_reads_end(ending, cuts):
    text = "\ufeffdata:é\n\n: note\n\nevent: x\ndata:  two\ndata\ndata: lines\n\ndata: unfinished\n"
    data = text.encode().replace(b"\n", ending)
    edges = [0, *sorted(cuts), len(data) + 70]
    reader = EventReader()
    events = [each for start, end in itertools.pairwise(edges) for each in reader.feed(data[start:end])]
    assert events == ["é".encode(), b" two\n\nlines"]


@pytest.mark.parametrize(
    ("name", "chunks", "tokens", "cause"),
    [
        ("vllm/chat_stream_no_usage.sse", 2, None, None),
        ("llama/chat_stream.sse", 8, 8, None),
        ("llamacpp_chat_reasoning_tools.sse", 47, 72, None),
        ("tgi_chat.sse", 10, None, None),
        ("vllm/error_overload_200.txt", 0, None, "overload_in_reply"),
    ],
)
def test_streams_recorded_from_real_servers(shared_data, name, chunks, tokens, cause):
    reply = stream((shared_data / "servers" / name).read_bytes())
    assert len(reply.output_times_s) == chunks
    assert reply.reported.output_tokens == tokens
    assert (reply.fault and reply.fault.cause) == cause


@pytest.mark.parametrize(
    ("name", "reported"),
    [
        (
            "vllm/chat_stream.sse",
            Reported(36, 8, 0, pytest.approx(0.0657, abs=1e-4), pytest.approx(215.0 + 576.4, abs=0.1)),
        ),
        ("llama/chat_stream.sse", Reported(23, 8, 0, None, pytest.approx(24.059 + 18.333))),
    ],
)
def test_times_in_recorded_replies(shared_data, name, reported):
    assert stream((shared_data / "servers" / name).read_bytes()).reported == reported


def test_tgis_empty_finish_reason_is_none(shared_data):
    chunks = json.loads((shared_data / "servers/tgi_completions_chunks.json").read_text())
    reads = [event(**chunk) for chunk in chunks if chunk["choices"][0]["index"] == 3]
    assert stream(*reads).finished_s == 10
    assert stream(*reads).reported.output_tokens == 10
    assert stream(*reads[:-1]).fault.cause == "cut_stream"
