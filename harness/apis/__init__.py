"""The APIs that a target may speak. Each file holds all that is known of one: its routes, requests and replies.

To add an API, subclass `harness.apis.base.Api` in a new file and add one line to `APIS`.
"""

import re
from collections.abc import Container
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, cast
from urllib.parse import urlsplit

from harness.errors import InputError

if TYPE_CHECKING:
    from harness.apis.base import Api
    from harness.apis.route import Location

# The classes are imported on first use, so that `bench --help` can list their names without loading them.
APIS = {
    "chat": "openai:Chat",
    "completions": "openai:Completions",
    "embeddings": "openai:Embeddings",
    "responses": "responses:Responses",
    "messages": "messages:Messages",
    "rerank": "rerank:Rerank",
    "tei-rerank": "rerank:TeiRerank",
    "transcriptions": "transcriptions:Transcriptions",
    "ollama-chat": "ollama:OllamaChat",
    "ollama-generate": "ollama:OllamaGenerate",
    "kserve": "kserve:KServe",
    "kserve-binary": "kserve:KServeBinary",
    "tei": "tei:Tei",
    "tf-serving": "tf_serving:TfServing",
    "torchserve": "torchserve:TorchServe",
    "template": "template:Templated",
}
GRPC_APIS = {"kserve-grpc": "kserve_grpc:KServeGrpc", "tf-serving-grpc": "tf_serving_grpc:TfServingGrpc"}
"""These are chosen by a URL's scheme, and not by name."""
DEFAULT_API = "chat"
SCHEMES = ("http", "https", "grpc", "grpcs")

if TYPE_CHECKING:
    ApiName = str
else:
    ApiName = Literal[tuple(APIS)]


def api_class(name: ApiName | None) -> type["Api"]:
    return cast("type[Api]", resolve_name(f"{__name__}.{(APIS | GRPC_APIS)[name or DEFAULT_API]}"))


def locate(url: str, api: ApiName | None, model: str | None) -> "Location":
    """Split a URL into its parts. If it ends in an API's route, that route overrides `api` and `model`."""
    check_url(url, SCHEMES)
    parts = urlsplit(url)
    if parts.scheme.startswith("grpc"):
        return _locate_grpc(f"{parts.scheme}://{parts.netloc}", parts.path, api, model)
    origin = f"{parts.scheme}://{parts.netloc}"
    requested = api_class(api) if api else None
    for name in dict.fromkeys([api, *APIS] if api else APIS):
        location = api_class(name).locate(origin, parts.path, requested)
        if location:
            return location._replace(api=name, model=location.model or model)
    return api_class(api).locate_without_route(origin, parts.path)._replace(api=api, model=model)


def _locate_grpc(origin: str, path: str, api: ApiName | None, model: str | None) -> "Location":
    """A gRPC call has no such path. The URL borrows the HTTP route, which names the API and the model."""
    try:
        for module in ("hpack", "google.protobuf"):
            import_module(module)
    except ImportError:
        fix = "in your clone of batchlens, run pip install '.[grpc]'"
        raise InputError(f"a grpc:// target needs the grpc extra: {fix}") from None
    found = locate("http://server" + path, api or "kserve", model)
    name = f"{(found.api or '').removesuffix('-binary')}-grpc"
    if name not in GRPC_APIS or found.root:
        forms = f"{origin}/v2/models/NAME for KServe and Triton, or {origin}/v1/models/NAME:predict for TF Serving"
        raise InputError(f"this {'--api' if api and not found.root else 'route'} has no gRPC form: write {forms}")
    return found._replace(origin=origin, api=name)


def check_url(text: str, schemes: Container[str] = SCHEMES[:2]) -> None:
    if re.search(r"://[^/]*@|[?#]", text):  # the message leaves out the URL, which may hold a secret
        raise InputError("a URL cannot hold a password, and only a target's own URL may have a query: use --header")
    try:
        url = urlsplit(text)
        usable = url.scheme in schemes and url.hostname and url.port != 0 and not re.search(r"\s", text)
    except ValueError:
        usable = False
    if not usable or not text.isascii():
        raise InputError(f"{text!r} is not a usable URL: write one like http://localhost:8000")
