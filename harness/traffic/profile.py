"""A profile: arrivals, and weighted classes of lengths."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray

from harness.traffic.arrivals import Arrivals
from harness.traffic.prompt_file import PromptFile
from harness.traffic.rows import MAX_CLASSES, OPENING_WORDS, Prefixes, PromptSource, RequestClass
from harness.traffic.schedule import Lengths, Source, tokens_at
from harness.traffic.spread import MAX_TURNS, Seconds, Spread, TimeSpread, Tokens
from harness.traffic.tenant import MAX_TENANTS, Tenant
from harness.traffic.timing import Positive


class SharedPrefix(Struct, frozen=True, forbid_unknown_fields=True):
    """Each prompt starts with one of `count` shared texts, which counts towards its length."""

    tokens: Tokens
    count: Annotated[int, Meta(ge=1, le=100_000)] = 1


class LengthClass(Struct, frozen=True, forbid_unknown_fields=True):
    prompt_tokens: Tokens | Spread | None = None
    output_tokens: Tokens | Spread | None = None
    name: str = ""
    weight: Positive = 1
    model: str | None = None
    """If this is unset, requests go to the target's only model, or to the one that --model names."""
    shared_prefix: SharedPrefix | None = None
    prompts: str | None = None
    """The path of a prompt file, relative to the profile's folder, or a data set's `hf://` name."""
    verbatim: bool = False

    def __post_init__(self) -> None:
        if self.prompts and (self.prompt_tokens or self.shared_prefix):
            raise ValueError("a prompts file is sent as it is written: leave out prompt_tokens and shared_prefix")
        if not self.prompts and not (self.prompt_tokens and self.output_tokens):
            raise ValueError("a class needs prompt_tokens and output_tokens, or a prompts file")

    def request_class(self, number: int, files: Mapping[str, PromptFile]) -> RequestClass:
        prompts: PromptSource | None = None
        if self.prompts:
            prompts = structs.replace(files[self.prompts].texts, verbatim=self.verbatim)
        elif self.shared_prefix:
            prefix = self.shared_prefix
            offsets = np.arange(prefix.count + 1, dtype=np.int64)
            prompts = Prefixes(prefix.tokens, offsets.tobytes(), (offsets[:-1] * MAX_CLASSES + number).tobytes())
        return RequestClass(self.name or self.model or f"class {number}", self.model, prompts)


class ProfileSettings(Arrivals, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The contents of a profile's TOML file."""

    lengths: Annotated[list[LengthClass], Meta(min_length=1, max_length=MAX_CLASSES)] = msgspec.field(
        default_factory=list
    )
    tenants: Annotated[list[Tenant], Meta(max_length=MAX_TENANTS)] = msgspec.field(default_factory=list)
    description: str = ""
    turns: Annotated[int, Meta(ge=1, le=MAX_TURNS)] | Spread | None = None
    think_s: Seconds | TimeSpread | None = None


@dataclass(frozen=True)
class Profile(Source):
    settings: ProfileSettings
    prompt_files: Mapping[str, PromptFile] = field(default_factory=dict)

    @property
    def own_rps(self) -> float | None:
        return self.settings.own_rps

    @property
    def description(self) -> str:
        """A description of lengths and shared prefixes does not hold for prompts that come from a file."""
        if all(each.prompts for each in self.settings.lengths):
            files = self.prompt_files.items()
            names = [f"{name} ({file.version})" if file.version else name for name, file in files]
            return f"Prompts from {', '.join(names)}"
        if self.classes != self.own_classes:
            return "The profile's arrivals, with lengths from the flags in place of those that define its classes"
        return self.settings.description

    def with_replaced_lengths(self, prompts: bool, outputs: bool) -> "Profile":
        """A class keeps its name only while it has its own prompts, and something still tells it from the others."""
        own_prompts = {(each.prompt_tokens, each.shared_prefix, each.prompts) for each in self.settings.lengths}
        return replace(self, has_one_label=prompts or (outputs and len(own_prompts) == 1))

    def draw_lengths(self, requests: int, inputs: int, rng: np.random.Generator) -> Lengths:
        """Draw a row for each input. The inputs of one request share its class and its output length."""
        # One row of draws for each input, so that a longer schedule starts with the same requests.
        which, prompt, output, prefix = rng.random((requests * inputs, 4)).T
        weights = np.cumsum([each.weight for each in self.settings.lengths])
        classes = np.searchsorted(weights / weights[-1], which[::inputs], side="right").repeat(inputs)
        prompt_tokens, output_tokens, items = np.zeros((3, len(classes)), np.int64)
        for number, each in enumerate(self.settings.lengths):
            rows = np.flatnonzero(classes == number)
            if each.prompt_tokens:
                prompt_tokens[rows] = tokens_at(prompt[rows], each.prompt_tokens)
            if each.output_tokens:
                output_tokens[rows] = tokens_at(output[rows], each.output_tokens)
            if each.shared_prefix:
                items[rows] = prefix[rows] * each.shared_prefix.count
        for name, file in sorted(self.prompt_files.items()):
            [own_rng] = rng.spawn(1)
            rows = np.flatnonzero(np.array([each.prompts == name for each in self.settings.lengths])[classes])
            passes = np.tile(np.arange(len(file.turns)), (len(rows) // len(file.turns) + 1, 1))
            chosen = own_rng.permuted(passes, axis=1).ravel()[: len(rows)]
            items[rows] = len(file.texts.prompts) + chosen
            openings = np.array([0 if each.verbatim else OPENING_WORDS for each in self.settings.lengths])
            prompt_tokens[rows] = file.prompt_tokens[chosen] + openings[classes[rows]]
            stated = file.output_tokens[chosen]
            output_tokens[rows] = np.where(np.isnan(stated), output_tokens[rows], stated)
        return Lengths(prompt_tokens, output_tokens[::inputs].repeat(inputs), classes, items)

    def most_turns(self, schedule: NDArray[np.void]) -> NDArray[np.int64]:
        """The questions that each row can ask. They run out only if its file holds conversations."""
        turns = np.full(len(schedule), MAX_TURNS)
        for number, each in enumerate(self.settings.lengths):
            file = self.prompt_files.get(each.prompts or "")
            if file and file.texts.has_follow_ups:
                rows = schedule["length_class"] == number
                turns[rows] = file.turns[schedule["item"][rows] - len(file.texts.prompts)]
        return turns


@dataclass(frozen=True, kw_only=True)
class RowProfile(Profile):
    """The rows of a file that has no times. They are sent in order, at a profile's arrival times."""

    rows: Lengths
    labels_lengths: bool = False
    """Whether the names of the classes may stand for lengths, as those of models do not."""

    @property
    def description(self) -> str:
        return self.settings.description

    def with_replaced_lengths(self, prompts: bool, outputs: bool) -> "RowProfile":
        return replace(self, has_one_label=self.labels_lengths and self.rows.lose_their_classes(prompts, outputs))

    def draw_lengths(self, requests: int, inputs: int, rng: np.random.Generator) -> Lengths:
        positions = np.arange(requests).repeat(inputs)
        return replace(self.rows.take(positions % len(self.rows.item)), item=positions)


@dataclass(frozen=True, kw_only=True)
class SessionProfile(RowProfile):
    """Recorded sessions, at a profile's arrival times. Each is played once before any is repeated."""

    def draw_lengths(self, requests: int, inputs: int, rng: np.random.Generator) -> Lengths:
        count = len(self.rows.item)
        passes = np.tile(np.arange(count), (requests // count + 1, 1))
        return self.rows.take(rng.permuted(passes, axis=1).ravel()[:requests])
