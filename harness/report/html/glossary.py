"""Explains each term of a page once, below the block in which it first names a figure."""

import re

from harness.report.content import TERMS

MEANINGS = {
    **{name: meaning for name, meaning in TERMS.items() if name[0].isalpha()},
    "latency": "the time from when a request was due to the end of its reply",
    "p50": "the median: half of the requests were at least this fast",
    "p90": "90% of the requests were at least this fast",
    "p95": "95% of the requests were at least this fast",
    "p99": "99% of the requests were at least this fast",
    "ITL": "inter-token latency, the gap between two chunks of a stream",
    "SLO": "service-level objective: the limits that the server must meet",
    "tolerance": "the largest change that passes the gate",
    "interval": "the range in which the true figure lies, allowing for noise",
    "tenant": "one of the kinds of client that share the server, with its own traffic and rules",
    "replica": "one of the copies of the server that share the load",
    "round": "one trial of each target, all on the same requests",
    "closed loop": "a fixed number of users, each of whom sends again when answered",
    "joined": "the share of the requests whose batches are known",
    "utilisation": "the share of the time for which the device was running a batch",
    "token efficiency": "the share of a decoder's slots that gave a token that was wanted",
    "KV use": "how full the cache of attention keys and values was",
    "prefill": "reading the prompt, before the first token",
    "burst": "a fixed piece of work, sent at once to an idle server",
    "cost curve": "the time that a server needs for prompts and batches of each size",
    "frontier": "the choices that no other beats on both axes",
}


class Glossary:
    """Templates hand it the labels of columns and charts. It never sees sentences, whose words have other senses."""

    terms = MEANINGS.keys()

    def __init__(self) -> None:
        self._left = dict(MEANINGS)
        self._due: dict[str, str] = {}

    def note(self, *labels: str) -> str:
        """Return nothing to print, since a template calls it."""
        for text in labels:
            own_words = re.sub(r"\[.*", "", text).replace("\n", " ")  # A group in brackets has a user's name.
            found = {name: re.search(rf"(?i)(?<![\w-]){name}(?![\w-]|\.\d)", own_words) for name in self._left}
            for _, name in sorted((match.start(), name) for name, match in found.items() if match):
                self._due[name] = self._left.pop(name)
        return ""

    def take(self) -> dict[str, str]:
        """The terms that were noted since the last call, and never before."""
        due, self._due = self._due, {}
        return due
