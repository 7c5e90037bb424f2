"""Prompts from a file: JSON, CSV, Parquet or plain text, also as ShareGPT, Alpaca or an OpenAI batch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic.rows import MAX_TOKENS, ChatMessage, as_text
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


class _Turn(Struct):
    role: str | None = None
    content: str | None = None
    tool_calls: Any = None
    tool_call_id: Any = None
    speaker: str | None = field(name="from", default=None)
    value: str | None = None


def read_prompt_file(path: Path, count_prompts: CountTokens | None, count_answers: CountTokens | None) -> PromptFile:
    left_out: dict[str, None] = {}
    try:
        entries = _from_table(path, left_out) if format_suffix(path) in TABLE_SUFFIXES else _from_text(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    if not entries:
        raise InputError(f"{path} holds no prompt")
    prompts, answers, stated = (list(column) for column in zip(*entries, strict=True))
    prompt_tokens = np.array((count_prompts or _estimate)([as_text(prompt) for prompt in prompts]))
    if prompt_tokens.max() > MAX_TOKENS:
        raise InputError(f"{path}: prompt {prompt_tokens.argmax() + 1} is over the limit of {MAX_TOKENS:,} tokens")
    answered = np.where([bool(answer) for answer in answers], (count_answers or _estimate)(answers), np.nan)
    return PromptFile(
        prompts, prompt_tokens, np.where(np.isnan(stated), answered, stated), count_prompts is not None, list(left_out)
    )


def _from_text(path: Path) -> list[tuple[list[ChatMessage], str, float]]:
    """Read one prompt per line, as tuples of the prompt, its recorded answer and its stated output length."""
    with open_text(path) as lines:
        return [([ChatMessage("user", line.strip())], "", np.nan) for line in lines if line.strip()]


def _from_table(path: Path, left_out: dict[str, None]) -> list[tuple[list[ChatMessage], str, float]]:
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
            if exchange := _exchange(table, line, cell, left_out):
                entries.append((opening + exchange[0], exchange[1], output_tokens))
        elif cell.strip() and cell.strip() == instruction:
            entries.append(([*opening, ChatMessage("user", f"{instruction}\n\n{context}".strip())], "", output_tokens))
        elif cell.strip():
            # A finished prompt may repeat its parts, as in Alpaca's `text`. Any part that it lacks goes before it.
            parts = [each for each in (instruction, context) if each not in cell]
            entries.append(([*opening, ChatMessage("user", "\n\n".join([*parts, cell]))], "", output_tokens))
        else:
            raise table.fault(line, "the prompt is empty")
    return entries


def _exchange(
    table: Table, line: object, cell: str | Raw, left_out: dict[str, None]
) -> tuple[list[ChatMessage], str] | None:
    """The messages to send, and the answer that was recorded for them."""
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
        asked = max((n for n, each in enumerate(messages) if each.role == "user" and each.content), default=None)
        if asked is None or not all(each.role for each in messages):
            raise table.fault(line, "each message needs a role, and one must be the user's, with content")
        prompt = messages[: asked + 1]
        if any(turn.tool_calls or turn.tool_call_id for turn in turns[:asked]):
            # A server would refuse a tool's result without its call.
            left_out["tool_calls and their results"] = None
            prompt = [each for each in prompt if each.content and each.role != "tool"]
    return prompt, next((each.content for each in messages[asked + 1 : asked + 2] if each.role == "assistant"), "")


def _estimate(texts: list[str]) -> list[int]:
    return [-(-len(text) // CHARACTERS_PER_TOKEN) for text in texts]
