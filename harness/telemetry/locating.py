"""Where a server's metrics are, and which table reads them."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.contact import Contact, NoAnswer
from harness.errors import InputError
from harness.results.metrics_table import MetricsTable
from harness.telemetry.tables import built_in_tables, recognise
from harness.telemetry.triton_stats import read_statistics

TIMEOUT_S = 5


class Metrics(NamedTuple):
    table: MetricsTable
    urls: list[str]
    stats_paths: list[str]


def find_metrics(
    contact: Contact, given: Sequence[str], guesses: Sequence[str], stats_paths: Sequence[str], own: MetricsTable | None
) -> Metrics | None:
    """Each of `given` must work. Without those, the first of `guesses` that does is used."""
    tables = {url: _insist_on(contact, url, own) for url in given}
    for url in guesses:
        if not tables and (table := recognise(metrics_text(contact, url) or "", own)):
            tables[url] = table
    if own and not tables:
        raise InputError(f"no metrics at {' or '.join(guesses)} fit the table {own.name}: give --metrics-url")
    if len(names := {each.name for each in tables.values()}) > 1:
        raise InputError(f"the metrics given are those of {' and '.join(sorted(names))}: give replicas of one server")
    # They are one server's, so they would misdescribe several replicas.
    stats_paths = [path for path in stats_paths if len(tables) < 2 and read_statistics(contact, path) is not None]
    if not (tables or stats_paths):
        return None
    return Metrics(next(iter(tables.values()), None) or built_in_tables()["triton"], list(tables), stats_paths)


def metrics_text(contact: Contact, url: str) -> str | None:
    try:
        status, body = contact.ask(url, timeout_s=TIMEOUT_S)
    except NoAnswer:
        return None
    return body.decode(errors="replace") if status == 200 else None


def _insist_on(contact: Contact, url: str, own: MetricsTable | None) -> MetricsTable:
    try:
        status, body = contact.ask(url)
    except NoAnswer as error:
        raise InputError(f"the metrics at {url} do not answer: {error}; check that URL") from None
    if status != 200:
        raise InputError(f"the metrics at {url} answered {status}: check that URL, and that the server has them on")
    if not (table := recognise(body.decode(errors="replace"), own)):
        raise InputError(f"the metrics at {url} are of no known server: describe them with --metrics-table")
    return table
