"""The interface of an API, and the types that all APIs share."""

import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple

from harness.apis.endpoint import Endpoint
from harness.apis.numbers import Rows, rows_in
from harness.apis.route import InputChoice, Location, Route, Template, Tensor
from harness.errors import InputError
from harness.traffic.rows import ChatMessage, as_text

Tokens = Annotated[int, Meta(ge=0, le=2**31)]
Milliseconds = Annotated[float, Meta(ge=0, le=1e9)]
Headers = Mapping[bytes, bytes]
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)

CheckMethod = Literal["copy", "numbers"]
GREEDY = {"temperature": 0}

KindT = TypeVar("KindT")
_UNSEEDED = random.Random()


class Inputs(Struct, gc=False):
    """The content of one request. It has several prompts under `--inputs-per-request`."""

    request_id: str
    prompts: list[list[ChatMessage]]
    longest_tokens: int
    max_tokens: int
    number: int = 0
    """The request's place in the schedule, which is the same for every target."""
    check_seed: str | None = None
    """A checked request has one. Its body must follow from it alone, and ask for the likeliest tokens."""

    def rng(self, purpose: str) -> random.Random:
        return random.Random(f"{self.check_seed} {purpose}") if self.check_seed else _UNSEEDED

    @property
    def texts(self) -> list[str]:
        return [as_text(prompt) for prompt in self.prompts]


class Reported(Struct, gc=False):
    """The counts and times that a server reports in a reply."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    queue_ms: float | None = None
    compute_ms: float | None = None
    reasoning_tokens: int | None = None
    """The part of `output_tokens` that was reasoning, whether or not the reply showed it."""

    def updated(self, later: "Reported") -> "Reported":
        """A stream may report some figures at its start, and others at its end."""
        return Reported(*(old if new is None else new for old, new in zip(astuple(self), astuple(later), strict=True)))


class ParsedReply(Struct, frozen=True, gc=False):
    """What a whole reply, or one event of a stream, contains."""

    has_output: bool = False
    text: str = ""
    """The answer's text, which the next turn of a conversation carries."""
    aside: str = ""
    """Any other text that was generated: reasoning, or the arguments of a tool call."""
    is_blank: bool = False
    """Whether it has a place for a token's text and no text, as for a special token."""
    finish_reason: str | None = None
    results: int | None = None
    reported: Reported | None = None
    error: Any = None
    error_cause: str | None = None
    """The cause of failure to record, if it is more specific than an error in the reply."""
    choices: tuple[int, ...] = (0,)
    """The index of each choice that has output, or that is blank."""
    has_reasoning: bool = False


OUTPUT = ParsedReply(has_output=True)
BLANK = ParsedReply(is_blank=True)


class Response(NamedTuple):
    status: int
    body: bytes


class ControlCall(NamedTuple):
    """The gRPC call that stands for one of an API's untimed HTTP routes."""

    method: str
    request: bytes
    as_json: Callable[[bytes], object]
    """Turns the reply into what the HTTP route would have answered."""


class Client(Protocol):
    """Sends untimed requests. An API uses it to ask about models, and so opens no socket itself."""

    endpoint: Endpoint

    def request(self, place: str) -> Response: ...

    def read(self, place: str, kind: type[KindT], method: str = "GET") -> KindT | None: ...


class Server(NamedTuple):
    """A running server, with the parts of its target file that shape requests."""

    label: str
    location: Location
    client: Client
    template: Template | None
    input_choices: Mapping[str, InputChoice]


class ListedModel(Struct):
    """A model in a server's list. Only the reference server gives the fields from `kind` on."""

    id: str
    root: str | None = None
    owned_by: Any = None
    kind: str | None = None
    kv_tokens: int | None = None
    attention: str | None = None
    attention_failure: str | None = None


class _ModelList(Struct):
    """The three common shapes of a list of models."""

    data: list[ListedModel] = []
    models: list[object] = []
    model_id: str | None = None


class Api(ABC):
    """The class methods find routes before a trial. An instance builds one route's requests and parses its replies."""

    url_pattern: ClassVar[str]
    """Matches the end of a URL that names this API's route. It may have the groups `model` and `version`."""
    listing_route: ClassVar[str] = "/health"
    """A route that is harmless to request, even if it does not exist, and that lists the models if possible."""
    takes_several_inputs: ClassVar[bool] = True
    has_chat_template: ClassVar[bool] = False
    """Whether the server wraps a prompt in a chat template, in place of the tokenizer's special tokens."""
    takes_media: ClassVar[bool] = False
    takes_recording: ClassVar[bool] = False
    sends_prompt: ClassVar[bool] = True
    """Whether the prompts are all that a server would count as a request's input."""
    converses: ClassVar[bool] = False
    """Whether its replies have a text for the next turn to carry."""

    method = "POST"
    content_type = "application/json"
    headers: Mapping[str, str] = {}
    """The headers that the API requires, in lower case. The user's own replace them."""
    streamed = False
    generates = False
    """Whether requests ask for a number of output tokens."""
    has_end_marker = False
    """Whether a complete stream says so, which lets us detect a stream that was cut off."""

    @classmethod
    def locate(cls, origin: str, path: str, requested: type["Api"] | None) -> Location | None:
        """Return the location if the path ends in this API's route. `requested` is the API that the user named."""
        found = re.search(f"{cls.url_pattern}/*$", path)
        if not found:
            return None
        groups = found.groupdict("")
        model = unquote(groups.get("model", "")) or None
        return Location(origin, path[: found.start()], model=model, version=groups.get("version", ""))

    @classmethod
    def locate_without_route(cls, origin: str, path: str) -> Location:
        return Location(origin, path.rstrip("/").removesuffix("/v1"))

    @classmethod
    def listing_path(cls, location: Location) -> str:
        return location.root.rstrip("/") + cls.listing_route

    @classmethod
    def list_models(cls, server: Server, response: Response) -> list[ListedModel]:
        """Read the models from the response to `listing_path`. A server need not list any."""
        try:
            listing = msgspec.json.decode(response.body, type=_ModelList)
        except UNREADABLE:
            return []
        names = [name for name in (*listing.models, listing.model_id) if isinstance(name, str)]
        return listing.data or [ListedModel(name) for name in names]

    @classmethod
    def dialect(cls, server: Server) -> str | None:
        """The name of another API to use, if this server has the same route with other fields."""
        return None

    @classmethod
    def needs_model_name(cls, template: Template | None) -> bool:
        return True

    @classmethod
    def check_several_inputs(cls, name: str, label: str, template: Template | None) -> None:
        """Raise `InputError` unless a request can hold more than one prompt."""
        if not cls.takes_several_inputs:
            raise InputError(f"a {name} request has one input: with --inputs-per-request, give another --api")

    @classmethod
    @abstractmethod
    def request_path(cls, server: Server, model: str) -> str: ...

    @classmethod
    def input_tensors(cls, server: Server, model: str) -> list[Tensor]:
        """Ask the server for the model's input tensors, if this API has any."""
        return []

    @classmethod
    def statistics_path(cls, location: Location, model: str) -> str | None:
        """The route of the model's batch statistics, if this API has one."""
        return None

    @classmethod
    def control_call(cls, path: str) -> ControlCall | None:
        """For an API over gRPC, what to call in place of this HTTP route."""
        return None

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        self.inputs = inputs
        self._route = route
        self._extra_body = endpoint.extra_body

    @abstractmethod
    def body(self, inputs: Inputs) -> bytes: ...

    @abstractmethod
    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        """Parse a reply, or one event of a stream. Raises one of `UNREADABLE` if the data is not of this API."""

    @property
    def check_method(self) -> CheckMethod | None:
        """How a reply under load can be compared with one alone, if it can."""
        if self.streamed or self.takes_recording or self.generates:
            return None
        return "numbers"

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        """Read the numbers of a successful reply. Raises one of `UNREADABLE`."""
        return rows_in(msgspec.json.decode(data), self.inputs)

    def logged_body(self, body: bytes, sets_model: bool, max_tokens: int | None) -> bytes:
        """A logged body, changed only as the user asked."""
        changes = {"model": self._route.model} if sets_model else {}
        return with_fields(body, changes | self._extra_body)

    def _with_extra_body(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return merged(fields, self._extra_body)

    def body_headers(self) -> Mapping[str, str]:
        """The headers that the most recent body needs."""
        return {}


def merged(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to None removes the field."""
    result = {**fields, **changes}
    for name, value in changes.items():
        if value is None:
            del result[name]
    return result


def with_fields(body: bytes, changes: Mapping[str, object]) -> bytes:
    if not changes:
        return body
    return msgspec.json.encode(merged(msgspec.json.decode(body, type=dict[str, msgspec.Raw]), changes))


class _Failure(Struct):
    error: Any = None
    message: Any = None
    detail: Any = None


def redirection(location: str) -> str:
    """What stands for the message of a redirect. Its query is left out, since that may hold a key."""
    return f"it redirects to {location.partition('?')[0]}"


def error_in(body: bytes) -> Any:
    """Extract the error object or text from a failed reply, in any of the usual wrappers."""
    try:
        failure = msgspec.json.decode(body, type=_Failure)
    except UNREADABLE:
        failure = _Failure()
    return failure.error or failure.message or failure.detail or body.decode(errors="replace")
