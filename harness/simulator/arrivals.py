"""Turns the rows of a schedule into the sessions that the generator would make of them."""

import math
import random
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from harness.simulator.clients import Arrival, Text
from harness.traffic.rows import Prefixes, RequestClass, Row, Texts
from harness.traffic.sessions import Turn
from harness.traffic.workload import Workload

ROWS_AT_ONCE = 1024
"""A closed loop may use few of its rows."""


def arrivals_of(
    workload: Workload, schedule: np.ndarray, seed: int, inward_s: float = 0, generated_fraction: float = 1
) -> Iterator[Arrival]:
    """`inward_s` is the time that a request takes to reach the server."""
    classes = workload.classes
    rng = random.Random(seed)
    blocks = _BlockTokens()
    priorities = [priority_of(each) for each in classes]
    for row in _rows(schedule):
        due_s, _, _, item, number, _ = row
        turns = workload.turns_of(row, rng)
        prompts = classes[number].prompts
        if isinstance(prompts, Prefixes):
            turns = [_without_prefix(each, prompts) for each in turns]
        if isinstance(prompts, Texts) and prompts.has_follow_ups:
            turns = _as_recorded(turns, prompts, item, keeps_answers=not workload.overrides.output_tokens)
        if generated_fraction != 1:
            turns = [replace(each, output_tokens=math.ceil(generated_fraction * each.output_tokens)) for each in turns]
        at_s = inward_s if math.isnan(due_s) else due_s + inward_s
        yield Arrival(at_s, turns, priorities[number], blocks.text_of)


def priority_of(request_class: RequestClass) -> int:
    priority = request_class.tenant.extra_body.get("priority") if request_class.tenant else None
    return priority if isinstance(priority, int) else 0


def has_priorities(workload: Workload) -> bool:
    return len(set(map(priority_of, workload.classes))) > 1


def shares_prefixes(workload: Workload) -> bool:
    return workload.has_sessions or any(isinstance(each.prompts, Prefixes) for each in workload.classes)


class _BlockTokens:
    """Gives each block a token of its own."""

    def __init__(self) -> None:
        self._tokens: dict[tuple[int, int], int] = {}

    def text_of(self, turn: Turn) -> Text:
        block_ids = (each for first, count in turn.blocks for each in range(first, first + count))
        runs = []
        made = 0
        for number, block_id in enumerate(block_ids, 1):
            end = min(turn.prompt_tokens, round(number * turn.block_tokens))
            if end > made:
                token = self._tokens.setdefault((turn.block_scope, block_id), len(self._tokens) + 1)
                runs.append((token, end - made))
                made = end
        return tuple(runs)


def _rows(schedule: np.ndarray) -> Iterator[Row]:
    for start in range(0, len(schedule), ROWS_AT_ONCE):
        yield from schedule[start : start + ROWS_AT_ONCE].tolist()


def _without_prefix(turn: Turn, prefixes: Prefixes) -> Turn:
    """A later question of a conversation is as long as the first, apart from its shared prefix."""
    if turn.continues and prefixes.block_tokens < turn.prompt_tokens:
        return replace(turn, prompt_tokens=max(1, round(turn.prompt_tokens - prefixes.block_tokens)))
    return turn


def _as_recorded(turns: list[Turn], texts: Texts, item: int, keeps_answers: bool) -> list[Turn]:
    """A later question from a file is taken to have as many tokens to a character as the first."""
    first, *later = turns
    recorded = texts.item(item)
    tokens_per_character = first.prompt_tokens / max(1, sum(len(content) for _, content in recorded.messages))
    played = [first]
    for turn, follow_up in zip(later, recorded.follow_ups, strict=False):
        prompt_tokens = max(1, round(tokens_per_character * len(follow_up.text)))
        output_tokens = turn.output_tokens
        if follow_up.output_tokens and keeps_answers:
            output_tokens = max(1, round(follow_up.output_tokens * texts.answer_scale))
        played.append(replace(turn, prompt_tokens=prompt_tokens, output_tokens=output_tokens))
    return played
