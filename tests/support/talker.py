"""A mock of a language model: it repeats a list if asked for one, and otherwise says something new for each prompt."""

import json
import random
import re
import threading
import time
from contextlib import contextmanager

from tests.support.mock_server import mock_server

PRIVATE = "confidential"
"""Every ordinary reply starts with this."""


def answer_to(prompt, tokens):
    if listed := re.search(r'The list is: "[^"]+"', prompt):
        return listed[0]
    rng = random.Random(prompt)
    return " ".join([PRIVATE, *(f"w{rng.randrange(10**4)}" for _ in range(tokens - 1))])


@contextmanager
def talker(fault=lambda own, others: own, delay_s=0.04, slots=1000):
    """`fault` gets the right answer and those of the other requests in flight, and returns what to send."""
    in_flight, lock = [], threading.Lock()
    free_slots = threading.Semaphore(slots)

    def chat(request):
        body = json.loads(request.body)
        prompt, tokens = body["messages"][0]["content"], body["max_tokens"]
        own = answer_to(prompt, tokens)
        with lock:
            text = fault(own, list(in_flight))
            in_flight.append(own)
        with free_slots:
            time.sleep(delay_s)
        with lock:
            in_flight.remove(own)
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": tokens}
        return {"choices": [{"message": {"content": text}, "finish_reason": "length"}], "usage": usage}

    with mock_server({"/v1/models": {"data": [{"id": "m"}]}, "/v1/chat/completions": chat}) as (url, seen):
        yield url, seen


def shouts_when_busy(own, others):
    return "!!!!" if len(others) >= 4 else own
