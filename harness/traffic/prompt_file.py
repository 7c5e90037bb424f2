"""Prompts from a file: JSON, CSV, Parquet or plain text, also as ShareGPT, Alpaca or an OpenAI batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

from harness.errors import InputError, unreadable
from harness.traffic.rows import MAX_TOKENS, ChatMessage, FollowUp, as_text
from harness.traffic.table import TABLE_SUFFIXES, Table, format_suffix, open_text, plain, read_table

COLUMNS = {
    "prompt": ("messages", "conversations", "prompt", "text", "question", "instruction", "input"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "output": ("output_tokens", "max_tokens", "max_completion_tokens", "output_length"),
}
PARTS = ("system", "instruction", "input")
SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant"), "assistant")
CHARACTERS_PER_TOKEN = 4

CountTokens = Callable[[list[str]], list[int]]


@dataclass(frozen=True)
class PromptFile:
    prompts: list[list[ChatMessage]]
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.float64]
    """The length is NaN where the file does not give one."""
    counted: bool
    """Whether a tokenizer gave the lengths."""
    left_out: list[str]
    """The names of the file's fields that are not sent."""
    follow_ups: list[list[FollowUp]]
    """The later questions of each prompt. The list is empty unless the file was read as conversations, and has any."""


class _Entry(NamedTuple):
    prompt: list[ChatMessage]
    answer: str = ""
    """The answer that was recorded for the prompt."""
    output_tokens: float = np.nan
    later: Sequence[tuple[str, str]] = ()
    """Each later question, with its recorded answer."""


class _Turn(Struct):
    role: str | None = None
    content: str | None = None
    tool_calls: Any = None
    tool_call_id: Any = None
    speaker: str | None = field(name="from", default=None)
    value: str | None = None


def read_prompt_file(
    path: Path, count_prompts: CountTokens | None, count_answers: CountTokens | None, as_conversations: bool = False
) -> PromptFile:
    left_out: dict[str, None] = {}
    try:
        is_table = format_suffix(path) in TABLE_SUFFIXES
        entries = _from_table(path, left_out, as_conversations) if is_table else _from_text(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not entries:
        raise InputError(f"{path} holds no prompt")
    prompts, answers, stated, later = (list(column) for column in zip(*entries, strict=True))
    prompt_tokens = np.array((count_prompts or _estimate)([as_text(prompt) for prompt in prompts]))
    if prompt_tokens.max() > MAX_TOKENS:
        raise InputError(f"{path}: prompt {prompt_tokens.argmax() + 1} is over the limit of {MAX_TOKENS:,} tokens")
    answered = np.where([bool(answer) for answer in answers], (count_answers or _estimate)(answers), np.nan)
    lengths = iter((count_answers or _estimate)([answer for own in later for _, answer in own]))
    follow_ups = [[FollowUp(text, next(lengths) or None) for text, _ in own] for own in later] if any(later) else []
    output_tokens = np.where(np.isnan(stated), answered, stated)
    return PromptFile(prompts, prompt_tokens, output_tokens, count_prompts is not None, list(left_out), follow_ups)


def _from_text(path: Path) -> list[_Entry]:
    with open_text(path) as lines:
        return [_Entry([ChatMessage("user", line.strip())]) for line in lines if line.strip()]


def _from_table(path: Path, left_out: dict[str, None], as_conversations: bool) -> list[_Entry]:
    """The names of the fields that are not sent are added to `left_out`."""
    table = read_table(path, COLUMNS, ["prompt"], is_prose=True)
    if table.cells.empty:
        return []
    left_out |= dict.fromkeys(table.unread)
    stated = table.tokens("output", may_be_empty=True) if "output" in table.names else np.full(len(table.cells), np.nan)
    others = [table.text(role).tolist() if role in table.names else [""] * len(stated) for role in PARTS]
    holds_messages, entries = table.names["prompt"] in ("messages", "conversations"), []
    for (line, cell), output_tokens, system, instruction, context in zip(
        table.cells.prompt.items(), stated, *others, strict=True
    ):
        opening = [ChatMessage("system", system)] * bool(system)
        if isinstance(cell, Raw) or (holds_messages and cell.startswith("[")):
            left_out |= {table.spellings[role]: None for role in PARTS[1:] if role in table.names}
            if entry := _exchange(table, line, cell, left_out, as_conversations):
                entries.append(entry._replace(prompt=opening + entry.prompt, output_tokens=output_tokens))
        elif cell.strip() and cell.strip() == instruction:
            entries.append(
                _Entry([*opening, ChatMessage("user", f"{instruction}\n\n{context}".strip())], "", output_tokens)
            )
        elif cell.strip():
            # A finished prompt may repeat its parts, as in Alpaca's `text`. Any part that it lacks goes before it.
            parts = [each for each in (instruction, context) if each not in cell]
            entries.append(_Entry([*opening, ChatMessage("user", "\n\n".join([*parts, cell]))], "", output_tokens))
        else:
            raise table.fault(line, "the prompt is empty")
    return entries


def _exchange(
    table: Table, line: object, cell: str | Raw, left_out: dict[str, None], as_conversation: bool
) -> _Entry | None:
    """A list of messages is sent up to its last question. As a conversation, it starts with its first."""
    try:
        turns = msgspec.json.decode(cell, type=list[_Turn])
    except msgspec.DecodeError as error:
        raise table.fault(line, f"a prompt is a text, or a list of messages with texts: {error}") from None
    if all(turn.speaker for turn in turns):
        # ShareGPT: use the first question. The data has empty conversations, and some that start with an answer.
        messages = [ChatMessage(SHAREGPT_ROLES.get(plain(t.speaker or ""), ""), t.value or "") for t in turns]
        asked = next((n for n, each in enumerate(messages) if each.role == "user" and each.content.strip()), None)
        if not all(each.role for each in messages[:asked]):
            raise table.fault(line, f"a turn before the question is from none of {', '.join(SHAREGPT_ROLES)}")
        if asked is None:
            left_out["conversations with no question"] = None
            return None
        prompt = [each for each in messages[:asked] if each.role == "system"] + [messages[asked]]
    else:
        messages = [ChatMessage(turn.role or "", turn.content or "") for turn in turns]
        questions = [n for n, each in enumerate(messages) if each.role == "user" and each.content]
        asked = (min if as_conversation else max)(questions, default=None)
        if asked is None or not all(each.role for each in messages):
            raise table.fault(line, "each message needs a role, and one must be the user's, with content")
        prompt = messages[: asked + 1]
        if any(turn.tool_calls or turn.tool_call_id for turn in (turns if as_conversation else turns[:asked])):
            # A server would refuse a tool's result without its call.
            left_out["tool_calls and their results"] = None
            prompt = [each for each in prompt if each.content and each.role != "tool"]
    pairs = [
        (question.content, answer.content * (answer.role == "assistant"))
        for question, answer in pairwise([*messages[asked:], ChatMessage("", "")])
        if question.role == "user" and question.content.strip()
    ]
    return _Entry(prompt, pairs[0][1] if pairs else "", later=pairs[1:] if as_conversation else ())


def _estimate(texts: list[str]) -> list[int]:
    return [-(-len(text) // CHARACTERS_PER_TOKEN) for text in texts]
