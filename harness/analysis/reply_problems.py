"""The problems in what a server's replies held: other lengths than were asked for, no output, or no streaming."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.store.records import TrialInfo
from harness.store.result import Problem
from harness.store.token_metrics import MIN_STREAM_CHUNKS

CHAT_TEMPLATE_TOKENS = 64
LENGTH_SLACK = 0.05
SHORTEST_CONTEXT = 128


class Tokens(NamedTuple):
    given: float
    asked: float


class WorkDone:
    """What the measured successes of a trial held, against what was asked of them."""

    def __init__(self, succeeded: pd.DataFrame) -> None:
        self.silent = int((succeeded.chunks == 0).sum())
        self.outputs = _tokens(succeeded.tokens, succeeded.requested_output_tokens.fillna(1))
        asked = succeeded.requested_output_tokens * succeeded.choices.fillna(1).clip(1)
        self.forced_outputs = _tokens(succeeded.tokens, asked.where(succeeded.is_length_forced))
        self.prompts = _tokens(succeeded.prompt_tokens, succeeded.requested_prompt_tokens)
        ceiling = _ceiling(succeeded)
        self.truncated_at = ceiling if ceiling and ceiling >= SHORTEST_CONTEXT else None
        """The context length to which the server cut longer prompts. A lower ceiling is a count that means nothing."""


def share_given(counts: Iterable[Tokens]) -> float:
    """It is NaN if no tokens were counted."""
    given, asked = np.sum([Tokens(0, 0), *counts], axis=0)
    return float(given / asked) if asked else math.nan


def reply_problems(succeeded: pd.DataFrame, info: TrialInfo) -> Iterator[Problem]:
    yield from _prompt_problems(succeeded, info)
    yield from _output_length_problems(succeeded)
    yield from _stream_problems(succeeded)
    yield from _output_problems(succeeded)


def _tokens(given: "pd.Series[float]", asked: "pd.Series[float]") -> Tokens:
    is_counted = given.notna() & asked.notna()
    return Tokens(float(given[is_counted].sum()), float(asked[is_counted].sum()))


def _prompt_problems(succeeded: pd.DataFrame, info: TrialInfo) -> Iterator[Problem]:
    actual, asked = succeeded[["prompt_tokens", "requested_prompt_tokens"]].dropna().mean()
    if ceiling := _ceiling(succeeded):
        cause = f"the server counted at most {ceiling:,} prompt tokens, though longer prompts were sent"
        yield Problem("prompt_length_mismatch", f"{cause}, so it truncates them: raise its context length")
    elif lengths := _mismatch("prompt", actual, asked, CHAT_TEMPLATE_TOKENS if info.added_tokens is None else 1):
        if info.added_tokens is None:
            remedy = "prompts are sized in words, which this model tokenizes differently; give --tokenizer"
        else:
            remedy = f"prompts were sized for the run's first server, which adds {info.added_tokens:g} tokens to each"
        doubt = "it may truncate them, or " if actual < asked else ""
        yield Problem("prompt_length_mismatch", f"{lengths}: {doubt}{remedy}")


def _output_length_problems(succeeded: pd.DataFrame) -> Iterator[Problem]:
    actual, asked = succeeded[["output_tokens", "requested_output_tokens"]].dropna().mean()
    asked *= succeeded.choices.fillna(1).clip(1).mean()  # Each choice gets the length that was asked for.
    if cause := _mismatch("output", actual, asked, allowance=0):
        if succeeded.is_length_forced.all():
            remedy = "it does not honour --ignore-eos or the length"
        else:
            remedy = "pass --ignore-eos, if the server has it, so that every target does the same work"
        yield Problem("output_length_mismatch", f"{cause}: {remedy}")


def _mismatch(side: str, actual: float, asked: float, allowance: int) -> str | None:
    if actual < (1 - LENGTH_SLACK) * asked or actual > (1 + LENGTH_SLACK) * asked + allowance:
        return f"the server counted {actual:.1f} {side} tokens per request, but {asked:.1f} were asked for"
    return None


def _ceiling(succeeded: pd.DataFrame) -> int | None:
    """The count at which longer prompts all stop. A tokenizer that merely differs would keep them in proportion."""
    prompts = succeeded[["prompt_tokens", "requested_prompt_tokens"]].dropna()
    counted = prompts.prompt_tokens
    asked = prompts.requested_prompt_tokens
    longer = asked[counted == counted.max()]
    if len(longer) < 2:
        return None
    highest = int(counted.max())
    if (counted[asked > longer.min()] < highest).any() or longer.max() < 1.05 * highest:
        return None
    is_usual_context = highest >= SHORTEST_CONTEXT and -highest % 2 ** round(math.log2(highest)) <= 8
    return highest if longer.max() > 1.2 * longer.min() or is_usual_context else None


def _stream_problems(succeeded: pd.DataFrame) -> Iterator[Problem]:
    streams = succeeded.loc[succeeded.first_output_s.notna(), ["output_tokens", "tokens", "chunks", "is_buffered"]]
    if (streams.output_tokens.isna() & streams.tokens.notna()).any():
        cause = "the server gave no usable count of tokens"
        yield Problem("tokens_are_chunks", f"{cause}, so they are counted in the stream")
    if streams.is_buffered[streams.chunks >= MIN_STREAM_CHUNKS].mean() > 0.5:
        cause = "most streams arrived in a single read, so their TTFT is their latency"
        yield Problem("buffered_stream", f"{cause}: look for a proxy that buffers replies")


def _output_problems(succeeded: pd.DataFrame) -> Iterator[Problem]:
    if silent := int((succeeded.chunks == 0).sum()):
        cause = f"{silent:,} of {len(succeeded):,} replies ended with no visible output, so they have no TTFT"
        remedy = "raise --output-tokens if the model reasons first, or give real --prompts if it stops at once"
        yield Problem("no_output", f"{cause}, and are not goodput: {remedy}", invalidates=2 * silent > len(succeeded))
    streams = succeeded[succeeded.first_output_s.notna() & succeeded.choices.notna()]
    hidden = streams.hidden_tokens[streams.hidden_tokens > 0]
    if hidden.any():
        cause = f"{len(hidden):,} replies had hidden reasoning, of {hidden.mean():.0f} tokens on average"
        yield Problem("hidden_reasoning", f"{cause}: TTFT includes it, and TPOT covers only the visible tokens")
