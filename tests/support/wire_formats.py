"""A streamed reply in the wire format of each API that generates text. It shares no code with the product."""

import json
from typing import NamedTuple

APIS = ["chat", "completions", "responses", "messages", "ollama-chat", "ollama-generate"]


class Usage(NamedTuple):
    tokens: int
    reasoning: int | None = None


def content_type(api):
    return "application/x-ndjson" if api.startswith("ollama") else "text/event-stream"


def framed(api, *values):
    layout = "{}\n" if api.startswith("ollama") else "data: {}\n\n"
    return "".join(layout.format(each if isinstance(each, str) else json.dumps(each)) for each in values).encode()


def text_chunk(api, text, is_reasoning=False, running=None):
    """`running` is the count of tokens so far, which only chat and completions can carry."""
    usage = {"usage": {"prompt_tokens": 8, "completion_tokens": running}} if running else {}
    kind = "response.reasoning_summary_text.delta" if is_reasoning else "response.output_text.delta"
    block = {"type": "thinking_delta", "thinking": text} if is_reasoning else {"type": "text_delta", "text": text}
    by_api = {
        "chat": {"choices": [{"delta": {"reasoning_content" if is_reasoning else "content": text}}], **usage},
        "completions": {"choices": [{"text": text}], **usage},
        "responses": {"type": kind, "delta": text},
        "messages": {"type": "content_block_delta", "delta": block},
        "ollama-chat": {"message": {"thinking" if is_reasoning else "content": text}, "done": False},
        "ollama-generate": {"thinking" if is_reasoning else "response": text, "done": False},
    }
    return framed(api, by_api[api])


def ending(api, usage, at_limit=True):
    reason = "length" if at_limit else "stop"
    if api.startswith("ollama"):
        return framed(api, {"done": True, "done_reason": reason} | ({"eval_count": usage.tokens} if usage else {}))
    if api == "responses":
        response = {"status": "completed"}
        if at_limit:
            response = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if usage:
            details = {"reasoning_tokens": usage.reasoning}
            response["usage"] = {"output_tokens": usage.tokens, "output_tokens_details": details}
        return framed(api, {"type": f"response.{response['status']}", "response": response})
    if api == "messages":
        last = {"type": "message_delta", "delta": {"stop_reason": "max_tokens" if at_limit else "end_turn"}}
        if usage:
            last["usage"] = {
                "output_tokens": usage.tokens,
                "output_tokens_details": {"thinking_tokens": usage.reasoning},
            }
        return framed(api, last, {"type": "message_stop"})
    last = {"choices": [{"finish_reason": reason} | ({"delta": {}} if api == "chat" else {"text": ""})]}
    if not usage:
        return framed(api, last, "[DONE]")
    counts = {"completion_tokens": usage.tokens, "completion_tokens_details": {"reasoning_tokens": usage.reasoning}}
    return framed(api, last, {"choices": [], "usage": counts}, "[DONE]")
