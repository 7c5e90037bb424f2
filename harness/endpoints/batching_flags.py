"""Recognises the batching settings of a known server in the command that starts it."""

import re
from itertools import pairwise
from typing import NamedTuple

from harness.apis.placeholders import as_string
from harness.endpoints.spec import Spec
from harness.servers.catalog import known_servers
from targets.settings import CommonKeys, Deployment

USUAL_TOKEN_BUDGET = 2048
"""It is assumed for a command that sets none."""


class BatchingFlags(NamedTuple):
    """The word after each flag. It is a placeholder if the settings have not been filled in."""

    batch_limit: str
    token_budget: str
    divided_context: str


def batching_flags(spec: Spec) -> BatchingFlags | None:
    """A server is recognised by its flag for the batch limit. A flag that the command lacks has an empty word."""
    arguments = map(as_string, spec.start.command if spec.start else ())
    following = dict(pairwise(word for each in arguments for word in re.split(r"[=\s]+", each)))
    for server in known_servers().values():
        spellings = [getattr(server.flags, name) for name in BatchingFlags._fields]
        found = BatchingFlags(*(_word_after(each, following) for each in spellings))
        if found.batch_limit:
            return found
    return None


def _word_after(spellings: list[str], following: dict[str, str]) -> str:
    return next((following[flag] for flag in spellings if following.get(flag)), "")


def continuous(batch_limit: int, token_budget: int | None) -> Deployment:
    """What stands for such a server in the simulator. Without a budget, it prefills whole prompts."""
    keys = {
        "max_num_seqs": str(batch_limit),
        "max_num_batched_tokens": str(token_budget or max(batch_limit, USUAL_TOKEN_BUDGET)),
        "chunked_prefill": "true" if token_budget else "false",
    }
    return Deployment("continuous", CommonKeys(model="synthetic"), keys, {})
