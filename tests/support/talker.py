"""A mock of a language model: it repeats a list if asked for one, and otherwise says something new for each prompt.

`python -m tests.support.talker PORT LISTS` serves it until it has been asked for that many lists, and then crashes.
"""

import json
import os
import random
import re
import sys
import threading
import time
from contextlib import contextmanager
from itertools import count

from tests.support.mock_server import mock_server

PRIVATE = "confidential"
"""Every ordinary reply starts with this."""


def answer_to(prompt, tokens):
    if listed := re.search(r'The list is: "[^"]+"', prompt):
        return listed[0]
    rng = random.Random(prompt)
    return " ".join([PRIVATE, *(f"w{rng.randrange(10**4)}" for _ in range(tokens - 1))])


@contextmanager
def talker(fault=lambda own, others: own, delay_s=0.04, slots=1000, port=0):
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

    routes = {"/v1/models": {"data": [{"id": "m"}]}, "/v1/chat/completions": chat}
    with mock_server(routes, port=port) as (url, seen):
        yield url, seen


def shouts_when_busy(own, others):
    return "!!!!" if len(others) >= 4 else own


def crashes_after(lists):
    numbers = count()

    def fault(own, others):
        if not own.startswith(PRIVATE) and next(numbers) == lists:
            os._exit(1)
        return own

    return fault


if __name__ == "__main__":
    with talker(crashes_after(int(sys.argv[2])), delay_s=0.1, port=int(sys.argv[1])):
        threading.Event().wait()
