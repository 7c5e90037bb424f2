"""A schedule as the load process reads it: packed rows, and the prompts that they point to. Imports no numpy."""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, ClassVar, NamedTuple

from msgspec import Raw, Struct, msgpack

from harness.traffic.prose import WORDS
from harness.traffic.spool import Spool
from harness.traffic.tenant import Tenant

MAX_TOKENS = 1_000_000
MAX_CLASSES = 100
ROW_FIELDS = {"due_s": "d", "prompt_tokens": "i", "output_tokens": "i", "item": "i", "length_class": "B", "turns": "H"}
"""A schedule has one row per input of a request, or per conversation. `item` indexes the prompts of the row's class."""
Row = tuple[float, int, int, int, int, int]
AUDIO_BYTES_PER_S = 32_000
"""Generated audio has one channel of 16-bit samples at 16 kHz."""
OPENING_WORDS = 4
"""This many random words are put before a prompt from a file, so that it misses any prefix cache."""

_ROW = struct.Struct("<" + "".join(ROW_FIELDS.values()))


class ChatMessage(Struct, frozen=True):
    role: str
    content: str


class MediaMessage(ChatMessage, frozen=True):
    media: list[Raw]
    """The parts that follow the text, each already encoded as a content part of OpenAI's chat API."""


class Prefixes(Struct, frozen=True, tag=True):
    """Prompts that start with shared blocks of text. Equal block ids give equal text.

    Item n has `ids[offsets[n]:offsets[n + 1]]`. Both are packed 64-bit integers, since a trace has millions. An item
    past the last starts over with new text, so that a second pass of a trace does not hit the cache of the first.
    """

    block_tokens: float
    offsets: bytes
    ids: bytes


class FollowUp(Struct, frozen=True):
    """A later question of a recorded conversation, and the length of its recorded answer, if it has one."""

    text: str
    output_tokens: int | None


class Recorded(Struct, frozen=True, array_like=True):
    """A prompt from a file and its later questions, as a spool holds them. A file's digest is made of these bytes."""

    messages: list[tuple[str, str]]
    follow_ups: list[FollowUp]

    @classmethod
    def of(cls, prompt: list[ChatMessage], follow_ups: list[FollowUp]) -> "Recorded":
        return cls([(message.role, message.content) for message in prompt], follow_ups)

    @classmethod
    def decode(cls, record: bytes) -> "Recorded":
        return msgpack.decode(record, type=cls)

    def encode(self) -> bytes:
        return msgpack.encode(self)

    @property
    def prompt(self) -> list[ChatMessage]:
        return [ChatMessage(role, content) for role, content in self.messages]


class Texts(Struct, frozen=True, tag=True):
    """Prompts that are already written. The first items are those in `prompts`, and the spool's follow them."""

    prompts: list[list[ChatMessage]]
    verbatim: bool
    counted: bool
    """Whether a tokenizer gave their lengths, which are otherwise only estimates."""
    follow_ups: list[list[FollowUp]] = []
    """The later questions of each of `prompts`, if any has them."""
    spool: Spool | None = None
    has_follow_ups: bool = False
    """Whether the file holds conversations, whose own later questions are sent."""
    answer_scale: float = 1
    """What the recorded lengths of later answers are multiplied by."""

    def item(self, number: int) -> Recorded:
        if number < len(self.prompts):
            return Recorded.of(self.prompts[number], self.follow_ups[number] if self.follow_ups else [])
        assert self.spool
        return Recorded.decode(self.spool.read(number - len(self.prompts)))


class Bodies(Struct, frozen=True, tag=True):
    """Whole request bodies. An item past the last starts over."""

    spool: Spool
    sha256: str
    """The hash of the bodies."""
    sets_model: bool
    """Whether to give each body the route's model, in place of any of its own."""
    sets_output_tokens: bool


class Sessions(Struct, frozen=True, tag=True):
    """Recorded sessions. Their turns are numbered through all of them, and an item is the turn that a row starts with.

    An item past the last starts over, with new text.
    """

    offsets: bytes
    """The number of each session's first turn, and then the count of all, as packed 64-bit integers."""
    spool: Spool | None
    """It has a record for each session: the MessagePack of its turns."""
    records: dict[int, bytes] = {}
    """Without a spool, the records of the sessions that are in use."""
    length_scale: float = 1
    pause_scale: float | None = 1
    """It is None if drawn pauses replace the recorded ones."""
    keeps_answer_lengths: bool = True
    """Otherwise every turn asks for as many tokens as its row."""
    longest_tokens: int = 0
    """The largest prompt and output together, as they are played."""


class Checks(Struct, frozen=True, tag=True):
    """Checked requests. An item is a request's number times `WORDINGS`, plus which of its wordings to send."""

    WORDINGS: ClassVar[int] = 4
    """They differ only in a number in the prompt's first line."""

    key: str
    """Equal keys give equal requests."""
    keeps_text: bool


PromptSource = Prefixes | Texts | Bodies | Sessions | Checks


class RequestClass(NamedTuple):
    name: str
    model: str | None = None
    prompts: PromptSource | None = None
    api: str | None = None
    """The API that its logged bodies are written for."""
    tenant: Tenant | None = None

    @property
    def verbatim_prompts(self) -> int:
        """The number of its prompts that are sent word for word, so that a cache can know them again."""
        if isinstance(self.prompts, Texts) and self.prompts.verbatim:
            return len(self.prompts.prompts) + (self.prompts.spool.count if self.prompts.spool else 0)
        return self.prompts.spool.count if isinstance(self.prompts, Bodies) else 0


def tenants_of(classes: Iterable[RequestClass]) -> list[Tenant]:
    return list({each.tenant.name: each.tenant for each in classes if each.tenant}.values())


class Media(Struct, frozen=True):
    """What is generated for each request, beside its text."""

    images: int
    width: int
    height: int
    audio_s: float


def read_rows(file: BinaryIO) -> Iterator[Row]:
    """Read the rows from the start, in small blocks so that memory use does not grow with the schedule."""
    file.seek(0)
    while block := file.read(1024 * _ROW.size):
        yield from _ROW.iter_unpack(block)


def as_text(prompt: list[ChatMessage]) -> str:
    """Join the messages into plain text, for an API that takes no chat messages."""
    return "\n\n".join(message.content for message in prompt)


class Vocabulary(Struct, frozen=True):
    words: tuple[str, ...] = WORDS
    special_tokens: int = 0
    """The number of tokens that the tokenizer adds to plain text, such as a start token."""
    tokens_per_word: float = 1
    added_tokens: float | None = None
    """If a server was asked to count, the tokens that it adds to a prompt, including those of a chat template."""
    is_final: bool = False
    """Whether it must stay as it is. Otherwise the first external server of a run is asked how it counts."""

    @classmethod
    def counted(cls, tokens_per_word: float, added_tokens: float) -> "Vocabulary":
        """Where a word is several tokens, words of one length keep the prompts' counts closest to their mean."""
        words = cls().words if tokens_per_word == 1 else tuple(word for word in cls().words if len(word) == 4)
        return cls(words, 0, tokens_per_word, added_tokens, is_final=True)

    def words_for(self, tokens: int, has_chat_template: bool) -> float:
        """How many words make a prompt of that many tokens."""
        special = 0 if has_chat_template else self.special_tokens
        return (tokens - (special if self.added_tokens is None else self.added_tokens)) / self.tokens_per_word
