"""What a URL says: the server's root and, if it ends in a route, the API and the model."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from harness.apis.route import Api
from harness.errors import InputError

OPENAI_ROUTES: dict[Api, str] = {
    "chat": "/chat/completions",
    "completions": "/completions",
    "embeddings": "/embeddings",
}
OTHER_ROUTES: dict[Api, str] = {
    "kserve": r"/v2(/models/(?P<model>[^/]+)(?P<version>/versions/[^/]+)?(/infer)?)?",
    "tf-serving": r"/v1/models/(?P<model>[^/]+)(?P<version>/(versions|labels)/[^/]+)?:predict",
    "torchserve": r"/predictions/(?P<model>[^/]+)(?P<version>/[^/]+)?",
    "tei": r"/embed",
}


class Location(NamedTuple):
    origin: str
    root: str
    """The path under which the server has its routes, `/metrics` and `/telemetry`."""
    openai_root: str
    api: Api | None
    model: str | None
    version: str = ""

    def model_path(self, api: Api, model: str) -> str:
        prefix = {"tf-serving": "/v1/models", "torchserve": "/predictions"}.get(api, "/v2/models")
        return f"{self.root}{prefix}/{quote(model, safe='')}{self.version}"

    def path(self, api: Api, model: str) -> str:
        if api in OPENAI_ROUTES:
            return self.openai_root + OPENAI_ROUTES[api]
        if api == "tei":
            return f"{self.root}/embed"
        return self.model_path(api, model) + {"tf-serving": ":predict", "torchserve": ""}.get(api, "/infer")


def locate(text: str, api: Api | None, model: str | None) -> Location:
    """What the URL says beats `api` and `model`."""
    check_url(text)
    url = urlsplit(text)
    origin, path = f"{url.scheme}://{url.netloc}", url.path.rstrip("/")
    if api == "template":
        return Location(origin, url.path, "", api, model)
    for named, route in OPENAI_ROUTES.items():
        if path.endswith(route):
            return Location(origin, (base := path.removesuffix(route)).removesuffix("/v1"), base, named, model)
    for named, pattern in OTHER_ROUTES.items():
        if (found := re.search(f"{pattern}$", path)) and not (found[0] == "/v2" and api in OPENAI_ROUTES):
            parts = found.groupdict()
            own_api = api if (named, api) == ("kserve", "kserve-binary") else named
            own_model = unquote(parts.get("model") or "") or model
            return Location(origin, path[: found.start()], "", own_api, own_model, parts.get("version") or "")
    root = path.removesuffix("/v1")
    return Location(origin, root, f"{root}/v1", api, model)


def check_url(text: str) -> None:
    if re.search(r"://[^/]*@|[?#]", text):  # the URL itself is left out of this message
        raise InputError("a URL is stored with the results, so it cannot hold a password or a query: use --header")
    try:
        url = urlsplit(text)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not re.search(r"\s", text)
    except ValueError:
        usable = False
    if not usable or not text.isascii():
        raise InputError(f"{text!r} is not a usable URL: write one like http://localhost:8000")
