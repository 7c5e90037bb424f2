"""Keeps secrets out of text that will be stored or shown, such as a server's error messages and its log."""

import base64
import binascii
import html
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import parse_qsl, quote, unquote

HIDDEN = "[hidden]"
HIDDEN_LINE = "[hidden, as it repeats part of a key]"
PUBLIC_QUERY_KEYS = ("api-version",)
SHORTEST_KEY, FRAGMENT = 6, 10
"""A line is hidden if it holds a whole key of at least the first length, or a fragment of the second."""

_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^/\s]+)@")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}))")


class Redactor:
    def __init__(self, texts: Iterable[str], keys: Iterable[str]) -> None:
        """`texts` may be secrets, and are replaced where they appear. `keys` are, so no part of one may be left."""
        parts = [part for key in keys for part in _parts(key)]
        self._forms = encodings([*texts, *parts], shortest=4)
        self._fragments = {
            letters[start : start + FRAGMENT]
            for letters in map(_letters, parts)
            if len(letters) >= SHORTEST_KEY
            for start in range(max(1, len(letters) - FRAGMENT + 1))
        }

    def __call__(self, text: str) -> str:
        text = _URL_PASSWORD.sub(rf"\1{HIDDEN}@", text)
        for form in self._forms:
            text = text.replace(form, HIDDEN)
        if not self._has_fragment(text):
            return text
        return "\n".join(HIDDEN_LINE if self._has_fragment(line) else line for line in text.split("\n"))

    def _has_fragment(self, text: str) -> bool:
        """An encoding mostly changes punctuation, so only letters and digits are compared, after undoing escapes."""
        if not self._fragments:
            return False
        unescaped = _ESCAPE.sub(lambda found: chr(int(found[1] or found[2], 16)), text)
        letters = f"{_letters(text)} {_letters(unquote(html.unescape(html.unescape(unescaped))))}"
        return any(fragment in letters for fragment in self._fragments)


def is_credential(name: str) -> bool:
    """Whether a header or environment variable with this name is likely to hold a secret."""
    return bool(re.search(r"(?i)auth|key|token(?!s|izer)|secret|passw|cookie|credential", name))


def url_passwords(text: str) -> list[str]:
    return [password for _, quoted in _URL_PASSWORD.findall(text) for password in (quoted, unquote(quoted))]


def query_secrets(query: str) -> list[str]:
    return [value for name, value in parse_qsl(query) if name not in PUBLIC_QUERY_KEYS]


def without_query_secrets(text: str) -> str:
    """Put `...` in place of the values in a URL's query. The URL may be part of a longer text."""

    def field(text: str) -> str:
        name, equals, _ = text.partition("=")
        return text if name in PUBLIC_QUERY_KEYS else f"{name}=..." if equals else "..."

    return re.sub(r"(://[^?\s]*\?)(\S+)", lambda found: found[1] + "&".join(map(field, found[2].split("&"))), text)


def encodings(values: Iterable[str], shortest: int) -> list[str]:
    """The common forms in which a server may echo the values, longest first.

    Each may come with or without its scheme, such as Bearer, and as plain text, escaped for JSON or quoted for a URL.
    """
    plain = {secret for value in values for secret in (value, value.rpartition(" ")[2]) if len(secret) >= shortest}
    in_json = {json.dumps(secret)[1:-1] for secret in plain}
    encoded = (
        plain | in_json | {each.replace("/", r"\/") for each in in_json} | {quote(each, safe="") for each in plain}
    )
    return sorted(encoded, key=len, reverse=True)


def _parts(key: str) -> Iterator[str]:
    """The key without its scheme, the value of each cookie in it, and the password of Basic authentication."""
    scheme, _, rest = key.partition(" ")
    yield rest if rest and scheme.isalpha() else key
    yield from re.findall(r'=\s*"?([^=;,"\s][^;,"\s]*)', key)
    if scheme.lower() == "basic":
        with suppress(binascii.Error, ValueError):
            user, _, password = base64.b64decode(rest).decode(errors="replace").partition(":")
            yield password or user


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).lower()
