"""Ask a server for its models, and settle the route of each class of requests."""

from collections.abc import Sequence
from urllib.parse import quote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import msgspec
from msgspec import Struct

from harness.apis.location import OPENAI_ROUTES, Location
from harness.apis.placeholders import fill, names_in
from harness.apis.route import Api, Route
from harness.apis.signature import tensors_of
from harness.endpoints.client import ControlClient, NoResponse
from harness.endpoints.spec import Spec
from harness.endpoints.target import ExternalTarget, Target
from harness.errors import InputError, TargetError
from harness.traffic.rows import RequestClass

UNNAMED = "an unnamed model"


class ListedModel(Struct):
    id: str
    root: str | None = None
    kind: str | None = None
    kv_tokens: int | None = None
    attention: str | None = None
    attention_failure: str | None = None
    """Only the reference server gives the fields from `kind` on."""


class _Listing(Struct):
    """OpenAI's, KServe's or TEI's."""

    data: list[ListedModel] = []
    models: list[object] = []
    model_id: str | None = None


class _TritonModel(Struct):
    name: str
    state: str = ""


def list_models(label: str, location: Location, client: ControlClient) -> list[ListedModel]:
    """Also shows that something answers. A server need not list its models."""
    is_kserve = location.api in ("kserve", "kserve-binary")
    try:
        status, body = client.ask(listing_path(location))
    except NoResponse as error:
        fix = "check the URL, and that it is up"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            fix = "if its certificate is from your own authority, give that with --ca-file"
        elif proxy_is_bypassed(location):
            fix += "; bench connects directly, and bypasses the proxy in your environment"
        raise TargetError(f"{label} does not answer: {error}; {fix}") from None
    try:
        listing = msgspec.json.decode(body, type=_Listing)
    except (UnicodeDecodeError, msgspec.DecodeError):
        listing = _Listing()
    names = [name for name in (*listing.models, listing.model_id) if isinstance(name, str)]
    if is_kserve and not names:
        index = client.read(f"{location.root}/v2/repository/index", list[_TritonModel], "POST") or []
        names = list(dict.fromkeys(model.name for model in index if model.state == "READY"))
    if status == 401 and not location.model and (location.api or "chat") in OPENAI_ROUTES:
        raise InputError(f"{label} answered 401: {key_advice(client)}")
    return listing.data or [ListedModel(name) for name in names]


def listing_path(location: Location) -> str:
    """Harmless to ask for, even where it does not exist."""
    if (location.api or "chat") in OPENAI_ROUTES:
        return f"{location.openai_root}/models"
    paths = {"kserve": "/v2/models", "kserve-binary": "/v2/models", "tei": "/info", "torchserve": "/ping"}
    return location.root.rstrip("/") + paths.get(str(location.api), "/health")


def key_advice(client: ControlClient) -> str:
    if client.endpoint.keys:
        return "it does not accept the key that it was sent"
    return "put its key in an environment variable, and name that with --api-key-env"


def proxy_is_bypassed(location: Location) -> bool:
    url, proxies = urlsplit(location.origin), getproxies_environment()
    return bool(proxies.get(url.scheme) or proxies.get("all")) and not proxy_bypass(url.netloc)


def choose_models(
    target: Target, spec: Spec, listed: Sequence[ListedModel], classes: Sequence[RequestClass]
) -> list[str]:
    known, location = [model.id for model in listed], spec.location
    names = ", ".join(known[:20]) or "no model"
    is_external = isinstance(target, ExternalTarget)
    default = location.model or (known[0] if len(known) == 1 else None)
    if location.api == "tei" or (spec.request and "model" not in names_in([spec.request.path, spec.request.body])):
        default = default or UNNAMED
    models = []
    for each in classes:
        if not (model := each.model or default):
            fix = "name one with --model" if is_external else "use a profile that names them, such as two-models"
            hint = ", and if it is not OpenAI-compatible, its --api" if not (known or location.api) else ""
            raise InputError(f"{target.label} lists {names}: {fix}{hint}")
        if not is_external and model not in known:
            raise InputError(
                f"the profile asks for the model {model}, and {target.label} has {names}: use a setup file"
            )
        models.append(model)
    return models


def find_routes(
    target: Target, spec: Spec, client: ControlClient, classes: Sequence[RequestClass], inputs: int
) -> tuple[list[Route], list[ListedModel]]:
    location = spec.location
    listed = list_models(target.label, location, client)
    encoders = {model.id for model in listed if model.kind == "encoder"}
    routes = []
    for each, model in zip(classes, choose_models(target, spec, listed, classes), strict=True):
        api = location.api or ("embeddings" if model in encoders else "chat")
        check_inputs(target, api, inputs)
        path = location.path(api, model)
        if spec.request:
            own = fill(spec.request.path, {"model": quote(model, safe="")})
            path = location.root.rstrip("/") + own if own else location.root
        tensors = tensors_of(target.label, spec, client, model, inputs)
        routes.append(Route(each.name, model, api, path, each.prompts, tensors, spec.request))
    return routes, listed


def check_inputs(target: Target, api: Api | None, inputs: int) -> None:
    template = target.spec.request
    if inputs == 1:
        return
    if api in ("chat", "torchserve"):
        raise InputError(f"a {api} request has one input: with --inputs-per-request, give another --api")
    if template and "prompts" not in names_in(template.body):
        raise InputError(
            f'the body of {target.label} has one input: with --inputs-per-request, use "{{prompts}}" in it'
        )
    if api == "completions" and not isinstance(target, ExternalTarget):
        raise InputError("the reference server takes several inputs only for embeddings: give --model tiny-encoder")


def describe_models(routes: Sequence[Route], listed: Sequence[ListedModel]) -> str:
    """An alias of the reference server's never hides that its model is synthetic."""
    roots = {model.id: model.root for model in listed if model.kind and model.root != model.id}
    models = dict.fromkeys(route.model for route in routes)
    return " + ".join(f"{model} ({roots[model]})" if model in roots else model for model in models)
