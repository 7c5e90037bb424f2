"""Responses, Messages and Ollama. The official clients read the same replies, and their types check our bodies."""

import json

import anthropic
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from harness.apis.base import Inputs, Reported
from harness.apis.route import Template
from harness.generator.http import HttpReply
from harness.traffic.rows import ChatMessage
from tests.support.first_request import first_exchange
from tests.support.mock_server import mock_server
from tests.support.replies import HEAD, api_for
from tests.support.streams import END, chunk

TURNS = [ChatMessage("system", "s"), ChatMessage("user", "q"), ChatMessage("assistant", "a"), ChatMessage("user", "r")]
USAGE = {
    "input_tokens": 30,
    "input_tokens_details": {"cached_tokens": 20},
    "output_tokens": 9,
    "output_tokens_details": {"reasoning_tokens": 7},
}
ITEM = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi é"}]}
RESPONSE = {"status": "completed", "output": [{"type": "reasoning", "summary": []}, ITEM], "usage": USAGE}
PLACE = {"output_index": 0, "content_index": 0}
RESPONSE_EVENTS = [
    {"type": "response.created", "response": {"status": "in_progress", "output": []}},
    {"type": "response.output_item.added", "item": ITEM | {"content": []}, **PLACE},
    {"type": "response.content_part.added", "part": {"type": "output_text", "text": ""}, **PLACE},
    {"type": "response.output_text.delta", "delta": "Hi", **PLACE},
    {"type": "response.output_text.delta", "delta": " é", **PLACE},
    {"type": "response.output_text.done", "text": "Hi é", **PLACE},
    {"type": "response.completed", "response": RESPONSE},
]
PROMPT_USAGE = {"input_tokens": 4, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 6}
MESSAGE = {"type": "message", "role": "assistant", "content": [], "usage": PROMPT_USAGE | {"output_tokens": 1}}
MESSAGE_EVENTS = [
    {"type": "message_start", "message": MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "ping"},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " é"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 9}},
    {"type": "message_stop"},
]
EVENTS = {"responses": RESPONSE_EVENTS, "messages": MESSAGE_EVENTS}
LINES_HEAD = HEAD.replace(b"text/event-stream", b"application/x-ndjson")


def as_event(fields):
    return f"event: {fields['type']}\ndata: {json.dumps(fields)}\n\n".encode()


def read(api, pieces, head=HEAD, **route):
    """Piece n arrives at time n."""
    reply = HttpReply(api_for(api, **route))
    reply.feed(head, 0)
    for at_s, piece in enumerate(pieces):
        reply.feed(chunk(piece), at_s)
    reply.feed(END, 99)
    return reply


def read_whole(api, fields):
    return read(api, [json.dumps(fields).encode()], HEAD.replace(b"text/event-stream", b"application/json"))


def serving(api):
    return mock_server(
        {f"/v1/{api}": (200, b"".join(map(as_event, EVENTS[api])), {"content-type": "text/event-stream"})}
    )


@pytest.mark.slow
def test_a_responses_stream_means_what_it_does_to_the_official_client():
    with serving("responses") as (url, seen), openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
        turns = [{"type": "message", "role": each.role, "content": each.content} for each in TURNS]
        with client.responses.stream(model="m", input=turns, max_output_tokens=16, store=False) as stream:
            theirs = stream.get_final_response()
    ours, body = (
        read("responses", map(as_event, RESPONSE_EVENTS)),
        api_for("responses").body(Inputs("", [TURNS], 1, 16)),
    )
    assert json.loads(body) == json.loads(seen[0].body)
    assert json.loads(body).keys() <= ResponseCreateParamsStreaming.__annotations__.keys()
    assert (ours.fault, ours.output_times_s, ours.text) == (None, [3, 4], theirs.output_text)
    usage = theirs.usage
    assert ours.reported == Reported(
        usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens, reasoning_tokens=7
    )
    assert ours.hidden_tokens == usage.output_tokens_details.reasoning_tokens


@pytest.mark.slow
def test_a_messages_stream_means_what_it_does_to_the_official_client(monkeypatch):
    with serving("messages") as (url, seen), anthropic.Anthropic(base_url=url, api_key="k") as client:
        turns = [{"role": each.role, "content": each.content} for each in TURNS[1:]]
        with client.messages.stream(model="m", system="s", messages=turns, max_tokens=16) as stream:
            theirs = stream.get_final_message()
    ours, body = read("messages", map(as_event, MESSAGE_EVENTS)), api_for("messages").body(Inputs("", [TURNS], 1, 16))
    assert json.loads(body) == json.loads(seen[0].body)
    assert json.loads(body).keys() <= MessageCreateParamsStreaming.__annotations__.keys()
    assert (ours.fault, ours.output_times_s, ours.text) == (None, [3, 4], theirs.content[0].text)
    assert ours.reported == Reported(30, theirs.usage.output_tokens, theirs.usage.cache_read_input_tokens)
    monkeypatch.setenv("KEY", "k")
    routes = {"/v1/messages": MESSAGE | {"stop_reason": "end_turn"}}
    sent, _ = first_exchange(routes, "{}/v1/messages", model="m", api_key_env="KEY")
    assert all(sent.headers[name] == seen[0].headers[name] for name in ("authorization", "anthropic-version"))


def test_whole_replies_give_the_same_text_and_counts_as_streams():
    content = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "Hi é"}]
    message = MESSAGE | {"content": content, "stop_reason": "end_turn", "usage": PROMPT_USAGE | {"output_tokens": 9}}
    for api, fields in (("responses", RESPONSE), ("messages", message)):
        whole, streamed = read_whole(api, fields), read(api, map(as_event, EVENTS[api]))
        assert (whole.fault, whole.text, whole.reported) == (None, streamed.text, streamed.reported)


def incomplete(reason):
    return {
        "type": "response.incomplete",
        "response": {"status": "incomplete", "incomplete_details": {"reason": reason}},
    }


@pytest.mark.parametrize(
    ("api", "ending", "cause"),
    [
        ("responses", incomplete("max_output_tokens"), None),
        ("responses", incomplete("content_filter"), "content_filter"),
        ("responses", incomplete("max_tool_calls"), "cut_short"),
        ("responses", incomplete(None), "cut_short"),
        ("messages", {"type": "message_delta", "delta": {"stop_reason": "pause_turn"}}, "cut_short"),
        ("messages", {"type": "error", "error": {"type": "rate_limit_error", "message": "x"}}, "error_in_reply"),
        ("responses", {"type": "response.failed", "response": {"error": {"message": "x"}}}, "error_in_reply"),
        ("responses", {"type": "response.completed", "response": {"status": "failed"}}, "error_in_reply"),
        ("responses", {"type": "error", "code": "server_error", "message": "x"}, "error_in_reply"),
        ("responses", {"type": "response.in_progress"}, "cut_stream"),
        ("messages", {"type": "error", "error": {"type": "overloaded_error", "message": "x"}}, "overload_in_reply"),
        ("messages", {"type": "error", "error": {"type": "api_error", "message": "x"}}, "error_in_reply"),
        ("messages", {"type": "message_delta", "delta": {"stop_reason": "refusal"}}, "content_filter"),
        ("messages", {"type": "ping"}, "cut_stream"),
    ],
)
def test_a_failure_inside_a_200_is_a_failure(api, ending, cause):
    fault = read(api, map(as_event, [*EVENTS[api][:5], ending])).fault
    assert (fault and fault.cause) == cause


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("responses", {"type": "response.reasoning_text.delta", "delta": "hm"}),
        ("responses", {"type": "response.function_call_arguments.delta", "delta": "{"}),
        ("messages", {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "hm"}}),
        ("messages", {"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": "{"}}),
    ],
)
def test_reasoning_and_tool_calls_are_output_but_no_part_of_the_answer(api, event):
    reply = read(api, map(as_event, [*EVENTS[api][:3], event, *EVENTS[api][3:]]))
    assert (reply.output_times_s, reply.text) == ([3, 4, 5], "Hi é")


@pytest.mark.parametrize("api", ["ollama-chat", "ollama-generate"])
def test_ollamas_lines_are_timed_and_its_last_gives_its_own_times(api):
    def line(text, **more):
        return json.dumps(({"message": {"content": text}} if "chat" in api else {"response": text}) | more).encode()

    counts = {"prompt_eval_count": 30, "eval_count": 2}
    times = {"total_duration": 50_000_000, "prompt_eval_duration": 12_000_000, "eval_duration": 8_000_000}
    pieces = [line("a") + b"\n" + line("b")[:9], line("b")[9:] + b"\r\n", line("", done=True, **counts, **times)]
    reply = read(api, pieces, LINES_HEAD)
    assert (reply.fault, reply.output_times_s, reply.text) == (None, [0, 1], "ab")
    assert reply.reported == Reported(30, 2, queue_ms=30, compute_ms=20)
    assert read(api, pieces[:2], LINES_HEAD).fault.cause == "cut_stream"
    assert read(api, [*pieces[:2], b'{"error": "x"}\n'], LINES_HEAD).fault.cause == "error_in_reply"


def test_ollamas_options_are_merged_with_the_length():
    routes = {"/api/tags": {"models": [{"name": "m:latest"}]}, "/api/chat": {"done": True}}
    sent, _ = first_exchange(routes, "{}/api/chat", extra_body={"options": {"seed": 1}})
    assert (json.loads(sent.body)["model"], json.loads(sent.body)["options"]) == ("m", {"num_predict": 16, "seed": 1})


def test_a_template_times_each_line_of_json():
    reply = read(
        "template", [b'{"t": "a"}\n', b'{"t": ""}\n\n', b'{"t": "b"}\n'], LINES_HEAD, template=Template(output="t")
    )
    assert (reply.fault, reply.streamed, reply.output_times_s) == (None, True, [0, 2])
