"""Keeps secrets out of text that will be stored or shown, such as a server's error messages and its log."""

import base64
import binascii
import html
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import quote, unquote

from harness.apis.secrets import HIDDEN, SHORTEST_KEY, without_evident_secrets

HIDDEN_LINE = "[hidden, as it repeats part of a key]"
FRAGMENT = 10
"""A line is hidden if it holds a whole key, or a fragment of this length."""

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
        for form in self._forms:
            text = text.replace(form, HIDDEN)
        text = without_evident_secrets(text)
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
