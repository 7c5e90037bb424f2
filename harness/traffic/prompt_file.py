"""Prompts from a file: JSON, CSV, Parquet or plain text. They go to a spool, so memory holds only their lengths."""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec import Raw
from numpy.typing import NDArray

from harness.errors import InputError, unreadable
from harness.traffic.files.columns import Columns, LeftOut, plain
from harness.traffic.files.limits import Limits
from harness.traffic.files.table import TABLE_SUFFIXES, Cell, RowReader, Table, text_of
from harness.traffic.files.text import format_suffix, numbered_lines, open_text
from harness.traffic.messages import Exchange, content_text, read_exchange
from harness.traffic.rows import MAX_TOKENS, ChatMessage, FollowUp, Recorded, Texts, as_text
from harness.traffic.spool import SpoolWriter
from harness.traffic.tokenizer import Tokenizer

COLUMNS = {
    "prompt": (
        *("messages", "conversations", "prompt", "text", "question", "instruction", "input"),
        *("conversation", "turns", "conversation_a", "query", "problem", "inputs", "data"),
    ),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "output": ("output_tokens", "max_tokens", "max_completion_tokens", "output_length"),
    "answer": (),
}
LIST_COLUMNS = ("messages", "conversations", "conversation", "turns")
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
ROW_AS_TEXT = re.compile(rf'\{{.*"({"|".join(COLUMNS["prompt"])})"\s*:.*\}}')
CHARACTERS_PER_TOKEN = 4
BATCH_CHARACTERS = 2**20
BATCH_PROMPTS = 1000
LONGEST_COUNT = 60
DATA_SET_PROMPTS = 50_000
"""The most that are taken from a data set on the hub, which may have billions."""


@dataclass(frozen=True)
class PromptFile:
    texts: Texts
    """The shortest prompt and the longest are in memory, for a run's first requests. The file's rows follow them,
    each a `Recorded` in the spool."""
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.float64]
    """The length is NaN where the file does not give one."""
    turns: NDArray[np.int64]
    """The questions of each prompt. There is one, unless the file was read as conversations."""
    left_out: list[str]
    """The names of the file's fields that are not sent."""
    has_columns: bool
    version: str | None = None
    """For a data set, the config, split and commit that were read."""
    is_cut: bool = False
    """Whether it is only the start of a data set."""


def read_prompts(
    name: str, folder: Path, mapped: Mapping[str, str], tokenizer: Tokenizer | None, as_conversations: bool
) -> PromptFile:
    """`name` is a path from the folder, or a data set's `hf://` name."""
    if not name.startswith("hf://"):
        return read_prompt_file(folder / name, mapped, tokenizer, as_conversations)
    try:
        from harness.traffic.hub import DataSet
    except ImportError:
        raise InputError(f"{name} needs a recent huggingface_hub: run pip install -U huggingface_hub") from None
    data_set = DataSet(name)
    prompts = _Prompts(mapped, tokenizer, as_conversations)
    for path in data_set.files():
        prompts.add_file(path, at_most=DATA_SET_PROMPTS - len(prompts), skips_empty=True)
        if len(prompts) == DATA_SET_PROMPTS:
            break
    is_cut = len(prompts) == DATA_SET_PROMPTS or data_set.fetched < len(data_set.part.files)
    return replace(prompts.finish(name), version=data_set.version, is_cut=is_cut)


def read_prompt_file(
    path: Path, mapped: Mapping[str, str], tokenizer: Tokenizer | None = None, as_conversations: bool = False
) -> PromptFile:
    """`mapped` gives the column name for a role, in place of the usual names."""
    prompts = _Prompts(mapped, tokenizer, as_conversations)
    prompts.add_file(path)
    return prompts.finish(str(path))


class _Prompts:
    """Gathers the prompts of one file, or of several in order."""

    def __init__(self, mapped: Mapping[str, str], tokenizer: Tokenizer | None, as_conversations: bool) -> None:
        self._mapped = mapped
        self._tokenizer = tokenizer
        self._as_conversations = as_conversations
        self._writer = SpoolWriter()
        self._prompt_tokens = array("q")
        self._answer_tokens = array("q")
        self._turns = array("q")
        self._stated_tokens: list[NDArray[np.float64]] = []
        self._left_out = LeftOut()
        self._has_columns = False

    def __len__(self) -> int:
        return len(self._turns)

    def add_file(self, path: Path, at_most: int | None = None, skips_empty: bool = False) -> None:
        """An empty prompt is a mistake in a user's own file, but common in a data set, which they cannot edit."""
        before = len(self)
        try:
            limits = Limits(path)
            is_table = format_suffix(path) in TABLE_SUFFIXES
            table = _PromptTable(limits, self._mapped, self._as_conversations, skips_empty) if is_table else None
            for batch in _batches(limits, islice(table or _lines(limits), at_most)):
                self._add_batch(batch)
        except OSError as error:
            raise unreadable(path, error) from None
        if len(self) == before:
            return
        if table:
            self._stated_tokens.append(table.stated_output_tokens())
            self._left_out.update(table.rows.left_out)
            self._has_columns = True
        else:
            self._stated_tokens.append(np.full(len(self) - before, np.nan))

    def _add_batch(self, batch: list[Exchange]) -> None:
        count = self._tokenizer.count if self._tokenizer else _estimate
        self._prompt_tokens.extend(count([as_text(each.prompt) for each in batch]))
        self._answer_tokens.extend(count([each.answer for each in batch]))
        later_tokens = iter(count([answer for each in batch for _, answer in each.later]))
        for each in batch:
            follow_ups = [FollowUp(text, next(later_tokens) or None) for text, _ in each.later]
            self._writer.add(Recorded.of(each.prompt, follow_ups).encode())
            self._turns.append(1 + len(follow_ups))

    def finish(self, name: str) -> PromptFile:
        if not self._turns:
            raise InputError(f"{name} holds no prompt")
        tokenizer = self._tokenizer
        lengths = np.array(self._prompt_tokens) + (tokenizer.vocabulary.special_tokens if tokenizer else 0)
        if lengths.max() > MAX_TOKENS:
            raise _too_long(name, int(lengths.argmax()) + 1)
        answered = np.where(self._answer_tokens, self._answer_tokens, np.nan)
        stated = np.concatenate(self._stated_tokens)
        spool = self._writer.finish()
        extremes = [Recorded.decode(spool.read(int(at))).prompt for at in (lengths.argmin(), lengths.argmax())]
        has_follow_ups = max(self._turns) > 1
        return PromptFile(
            Texts(extremes, verbatim=False, counted=tokenizer is not None, spool=spool, has_follow_ups=has_follow_ups),
            prompt_tokens=lengths,
            output_tokens=np.where(np.isnan(stated), answered, stated),
            turns=np.array(self._turns),
            left_out=list(self._left_out),
            has_columns=self._has_columns,
        )


def _batches(limits: Limits, exchanges: Iterable[Exchange]) -> Iterator[list[Exchange]]:
    """A tokenizer is quick only on many texts at once, and takes far more memory than they do."""
    batch: list[Exchange] = []
    characters = 0
    messages = 0
    for number, each in enumerate(exchanges, 1):
        messages += each.messages
        limits.check_rows(messages, "messages")
        sizes = [len(as_text(each.prompt)), len(each.answer), *(len(text) for turn in each.later for text in turn)]
        if max(sizes) > MAX_TOKENS * CHARACTERS_PER_TOKEN:
            raise _too_long(limits.path, number)
        batch.append(each)
        characters += sum(sizes)
        if characters >= BATCH_CHARACTERS or len(batch) == BATCH_PROMPTS:
            yield batch
            batch = []
            characters = 0
    yield batch


def _too_long(path: Path | str, number: int) -> InputError:
    return InputError(f"{path}: prompt {number} is over the limit of {MAX_TOKENS:,} tokens")


def _lines(limits: Limits) -> Iterator[Exchange]:
    with open_text(limits) as file:
        for number, line in numbered_lines(limits, file):
            text = line.strip()
            if number == 1 and ROW_AS_TEXT.fullmatch(text[:10_000]):
                cause = f"{limits.path} holds JSON Lines, which would be sent as plain text"
                raise InputError(f"{cause}: end its name in .jsonl")
            if text:
                yield Exchange([ChatMessage("user", text)])


class _PromptTable:
    def __init__(self, limits: Limits, mapped: Mapping[str, str], as_conversations: bool, skips_empty: bool) -> None:
        # A column that the user gave a role has no other. The prompt's may also be its instruction or its input.
        taken = {plain(name) for role, name in mapped.items() if role in COLUMNS and role != "prompt"}
        usual = {role: [name for name in names if plain(name) not in taken] for role, names in COLUMNS.items()}
        self.rows = RowReader(limits, Columns(usual, ["prompt"], mapped), is_prose=True)
        self._as_conversations = as_conversations
        self._skips_empty = skips_empty
        self._numbers = array("q")
        self._output_cells: list[str] = []

    def __iter__(self) -> Iterator[Exchange]:
        for number, cells, names in self.rows:
            try:
                exchange = self._exchange(cells, names)
            except (ValueError, RecursionError) as error:
                raise self.rows.fault(number, str(error)) from None
            if exchange:
                self._numbers.append(number)
                self._output_cells.append(text_of(cells.get("output", ""))[:LONGEST_COUNT])
                yield exchange

    def stated_output_tokens(self) -> NDArray[np.float64]:
        """How a count is written can depend on the whole column, so they are parsed together at the end."""
        rows = self.rows
        cells = pd.DataFrame({"output": self._output_cells}, np.array(self._numbers), dtype=str)
        try:
            return Table(rows.path, cells, rows.spellings, rows.counted_in, []).tokens("output", may_be_empty=True)
        except InputError as error:
            raise InputError(f"{error}. Name a column of recorded answers with --columns answer=NAME") from None

    def _exchange(self, cells: Mapping[str, Cell], names: Mapping[str, str]) -> Exchange | None:
        cell = cells["prompt"]
        if self._skips_empty and isinstance(cell, str) and not cell.strip():
            return None
        if isinstance(cell, str) and not _is_list(cell, names["prompt"]):
            exchange: Exchange | None = Exchange([ChatMessage("user", _whole_question(cell, cells))])
        else:
            parts = [names[role] for role in ("instruction", "input") if role in names]
            self.rows.left_out.update(name for name in parts if name != names["prompt"])
            exchange = read_exchange(cell, names["prompt"], self._as_conversations, self.rows.left_out)
        if not exchange:
            return None
        system = self._content(cells.get("system", ""))
        if system:
            exchange = exchange._replace(prompt=[ChatMessage("system", system), *exchange.prompt])
        answer = self._content(cells.get("answer", ""))
        if answer:
            exchange = exchange._replace(answer=answer)
        return exchange

    def _content(self, cell: Cell) -> str:
        return content_text(msgspec.json.decode(cell) if isinstance(cell, Raw) else cell, self.rows.left_out).strip()


def _is_list(text: str, column: str) -> bool:
    """A CSV file holds a list as JSON in a cell."""
    return text.startswith("[") and (plain(column) in LIST_COLUMNS or bool(MESSAGES_AS_TEXT.match(text)))


def _whole_question(text: str, cells: Mapping[str, Cell]) -> str:
    instruction = text_of(cells.get("instruction", ""))
    context = text_of(cells.get("input", ""))
    if not text.strip():
        raise ValueError("the prompt is empty")
    if text.strip() == instruction:
        return f"{instruction}\n\n{context}".strip()
    # A finished prompt may repeat its parts, as in Alpaca's `text`. Any part that it lacks goes before it.
    return "\n\n".join([*(part for part in (instruction, context) if part not in text), text])


def _estimate(texts: list[str]) -> list[int]:
    return [-(-len(text) // CHARACTERS_PER_TOKEN) for text in texts]
