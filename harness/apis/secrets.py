"""What counts as a secret: a value under a credential's name, a password or a query in a URL, or a key by its form."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

from harness.apis.placeholders import is_placeholder, texts_in

HIDDEN = "[hidden]"
PUBLIC_QUERY_KEYS = ("api-version",)
SHORTEST_KEY = 6
"""A shorter text may be part of anything, so it is hidden only where it stands alone."""
SHORTEST_NUMERIC_KEY = 10**8
"""A smaller number under a name such as `token_budget` is a quantity."""

_CREDENTIAL = r"auth(?!or\b)|key|token(?!s|izer)|secret|passw|pwd|cookie|credential|bearer|signature(?!_name)"
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^/\s]+)@")
_URL_QUERY = re.compile(r"(://[^?\s]*\?)(\S+)")
_ISSUED_KEY = re.compile(r"\b(?:sk-|sk_|hf_|gsk_|xai-|nvapi-|ghp_|glpat-|AIza|eyJ)(?=[\w-]*[0-9A-Z])[\w.-]{12,}")
"""Services give their keys such prefixes, so that they can be found."""
_ASSIGNED_KEY = re.compile(
    r"""(?i)((?:api[_-]?key|access[_-]?token|secret|password)["']?(?:=|: ?["']))([^\s"',&\\]{6,})"""
)
_RANDOM_WORD = re.compile(r"(?<![^\W_])(?=[a-zA-Z]*[0-9])(?=[0-9]*[a-zA-Z])[a-zA-Z0-9]{20,}")
_QUANTITY = re.compile(r"[0-9]{0,8}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?|true|false")
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def is_credential(name: str) -> bool:
    """Whether a header, variable, setting or field with this name is likely to hold a secret."""
    return bool(re.search(f"(?i){_CREDENTIAL}", name))


def is_secret(name: str, value: object) -> bool:
    """Whether the whole of a named value is a secret."""
    if isinstance(value, str):
        return bool(value) and is_credential(name) and not is_placeholder(value)
    return type(value) is int and value >= SHORTEST_NUMERIC_KEY and is_credential(name)


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """The secrets in a JSON-like value that the user wrote."""
    if is_secret(name, value):
        yield str(value)
    elif is_credential(name):
        yield from (text for text in texts_in(value) if is_secret(name, text))
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from secrets_in(each, key)
    elif isinstance(value, list):
        for each in value:
            yield from secrets_in(each)
    elif isinstance(value, str):
        yield from _secrets_in_text(value)


def _secrets_in_text(text: str) -> Iterator[str]:
    yield from url_passwords(text)
    for _, query in _URL_QUERY.findall(text):
        yield from query_secrets(query)
    yield from _ISSUED_KEY.findall(text)
    yield from (key for _, key in _ASSIGNED_KEY.findall(text))
    yield from (word for word in _RANDOM_WORD.findall(text) if not _HASH.fullmatch(word))


def url_passwords(text: str) -> list[str]:
    return [password for _, quoted in _URL_PASSWORD.findall(text) for password in (quoted, unquote(quoted))]


def query_secrets(query: str) -> list[str]:
    return [value for name, value in parse_qsl(query) if name not in PUBLIC_QUERY_KEYS]


def without_evident_secrets(text: str) -> str:
    """Hide what is a secret by its form alone. This suits any text, such as a log or an error message."""
    text = _URL_PASSWORD.sub(rf"\1{HIDDEN}@", text)
    text = _ASSIGNED_KEY.sub(rf"\1{HIDDEN}", text)
    return _ISSUED_KEY.sub(HIDDEN, text)


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Put `...` in place of each secret in a target's text or a flag's value, as in `FILE.toml:api_key=...`."""

    def setting(found: re.Match[str]) -> str:
        name = found[1]
        value = found[2].strip()
        return f"{name}=..." if is_secret(name, value) and not _QUANTITY.fullmatch(value) else found[0]

    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_KEY:
            text = text.replace(secret, "...")
    text = re.sub(r"(?<=[:,])(\s*[\w-]+\s*)=([^,]+)", setting, without_query_secrets(text))
    return without_evident_secrets(text).replace(HIDDEN, "...")


def without_secret_values(settings: Mapping[str, Any], secrets: Collection[str] = ()) -> dict[str, Any]:
    """A target's settings, as they may be stored and shown."""

    def shown(name: str, value: Any) -> Any:
        if is_secret(name, value) or (isinstance(value, str) and value in secrets):
            return HIDDEN
        return without_secrets(value, secrets) if isinstance(value, str) else value

    return {name: shown(name, value) for name, value in settings.items()}


def without_query_secrets(text: str) -> str:
    """Put `...` in place of the values in a URL's query. The URL may be part of a longer text."""

    def field(text: str) -> str:
        name, equals, _ = text.partition("=")
        if name in PUBLIC_QUERY_KEYS:
            return text
        return f"{name}=..." if equals else "..."

    return _URL_QUERY.sub(lambda found: found[1] + "&".join(map(field, found[2].split("&"))), text)
