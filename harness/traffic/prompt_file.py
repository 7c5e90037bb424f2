"""Prompts from a file: JSON Lines, CSV, plain text or ShareGPT."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic.rows import MAX_TOKENS, ChatMessage, as_text
from harness.traffic.table import JSON_SUFFIXES, Table, check_size, plain, read_table

COLUMNS = {
    "prompt": ("messages", "conversations", "prompt", "text", "question", "input"),
    "output": ("output_tokens", "max_tokens", "max_completion_tokens", "output_length"),
}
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


class _Turn(Struct):
    role: str | None = None
    content: str | None = None
    speaker: str | None = field(name="from", default=None)
    value: str | None = None


def read_prompt_file(path: Path, count_prompts: CountTokens | None, count_answers: CountTokens | None) -> PromptFile:
    try:
        entries = _from_table(path) if path.suffix.lower() in (*JSON_SUFFIXES, ".csv", ".tsv") else _from_text(path)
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
    return PromptFile(prompts, prompt_tokens, np.where(np.isnan(stated), answered, stated), count_prompts is not None)


def _from_text(path: Path) -> list[tuple[list[ChatMessage], str, float]]:
    """Read one prompt per line, as tuples of the prompt, its recorded answer and its stated output length."""
    check_size(path)
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return [([ChatMessage("user", line.strip())], "", np.nan) for line in lines if line.strip()]


def _from_table(path: Path) -> list[tuple[list[ChatMessage], str, float]]:
    table = read_table(path, COLUMNS, ["prompt"], is_prose=True)
    stated = table.tokens("output", may_be_empty=True) if "output" in table.names else np.full(len(table.cells), np.nan)
    entries = []
    for (line, cell), output_tokens in zip(table.cells.prompt.items(), stated, strict=True):
        if isinstance(cell, Raw) or (table.names["prompt"] in ("messages", "conversations") and cell.startswith("[")):
            if exchange := _exchange(table, line, cell):
                entries.append((*exchange, output_tokens))
        elif cell.strip():
            entries.append(([ChatMessage("user", cell)], "", output_tokens))
        else:
            raise table.fault(line, "the prompt is empty")
    return entries


def _exchange(table: Table, line: object, cell: str | Raw) -> tuple[list[ChatMessage], str] | None:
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
            return None
        prompt = [each for each in messages[:asked] if each.role == "system"] + [messages[asked]]
    else:
        messages = [ChatMessage(turn.role or "", turn.content or "") for turn in turns]
        asked = max((n for n, each in enumerate(messages) if each.role == "user" and each.content), default=None)
        if asked is None or not all(each.role for each in messages):
            raise table.fault(line, "each message needs a role, and one must be the user's, with content")
        prompt = messages[: asked + 1]
    return prompt, next((each.content for each in messages[asked + 1 : asked + 2] if each.role == "assistant"), "")


def _estimate(texts: list[str]) -> list[int]:
    return [-(-len(text) // CHARACTERS_PER_TOKEN) for text in texts]
