"""Finds a target's batch logs and metrics: its own or, if it has replicas, those of each."""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from harness.apis.secrets import without_query_secrets
from harness.endpoints.background import Readers
from harness.endpoints.batch_log import Pages, pages_at, pages_in
from harness.endpoints.client import ControlClient
from harness.endpoints.metrics import Metrics, counters_at, find_metrics, memory_at
from harness.endpoints.spec import Spec
from harness.errors import InputError
from harness.servers.catalog import read_metrics_table, server_named, usual_metrics_paths

POLLS = 12
"""If each goes to one of two replicas at random, their counts show no fall once in 300 times."""


class Replica(NamedTuple):
    """One that can be reached without a router."""

    name: str
    origin: str
    batch_log: str | None = None


class Telemetry:
    def __init__(self, label: str, spec: Spec, client: ControlClient, replicas: Sequence[Replica]) -> None:
        self.metrics: Metrics | None = None
        """Those to scrape during a trial."""
        self.occupancy_metrics: Metrics | None = None
        """Those to read between trials, which a server with a batch log has too."""
        self.is_shared = False
        """Whether the target's own address has telemetry that is not used, as it may be that of any replica."""
        self._label = label
        self._spec = spec
        self._client = client
        self._replicas = replicas
        root = spec.location.root.rstrip("/")
        self._own_log = f"{root}/telemetry"
        self._root = root if spec.urls else ""
        """The path of a replica's routes. A router's own prefix is not that."""
        self._log_places = [self._own_log]
        self._memory_readers = Readers[float | None](0)

    @property
    def batch_logs(self) -> dict[str | None, Pages]:
        """By the name of each replica, which a single server does not have."""
        places = self._log_places
        if len(places) == 1:
            return {None: self._pages(places[0])}
        return {name: self._pages(place) for name, place in zip(self._names_of(places), places, strict=True)}

    def find(self, statistics_paths: Sequence[str], is_known_to_be_shared: bool) -> None:
        """This needs a request to have been served, as neither a log nor metrics may exist before that."""
        spec = self._spec
        self._log_places = self._find_logs()
        found = self._find_metrics([] if self._replicas else statistics_paths)
        has_own_log = self._log_places == [self._own_log] and not spec.batch_logs and not self._replicas
        has_own_log = has_own_log and self._pages(self._own_log)(None) is not None
        own_metrics = found if not (spec.metrics_urls or self._replicas) else None
        if has_own_log or own_metrics:
            self.is_shared = is_known_to_be_shared or self._counts_fall(has_own_log, own_metrics)
        if self.is_shared and has_own_log:
            self._log_places = []
        if self.is_shared and own_metrics:
            found = None
        if not found:
            return
        found = found._replace(names=self._names_of(found.urls))
        self.occupancy_metrics = found
        if spec.metrics_table or spec.metrics_urls or not server_named(found.table.name).has_batch_log:
            self.metrics = found
            self._memory_readers = Readers(len(found.urls))

    def memory_bytes(self) -> float | None:
        """The resident memory of all the replicas, if the metrics of each tell it."""
        urls = self.metrics.urls if self.metrics else []
        told: dict[int, float | None] = {}
        self._memory_readers.read(lambda number: memory_at(self._client, urls[number]), told.__setitem__)
        known = [each for each in told.values() if each is not None]
        return sum(known) if known and len(known) == len(urls) else None

    def _find_logs(self) -> list[str]:
        given = self._spec.batch_logs or [each.batch_log for each in self._replicas if each.batch_log]
        if given:
            self._require_logs(given)
            return list(dict.fromkeys(given))
        if not self._replicas:
            return [self._own_log]
        places = [f"{each.origin}{self._root}/telemetry" for each in self._direct_replicas]
        return [place for place in places if self._pages(place)(None)]

    def _require_logs(self, places: Sequence[str]) -> None:
        """Only the replica that served the first request need have logged anything."""
        ends = {place: self._pages(place)(None) for place in places}
        missing = [place for place, end in ends.items() if not end]
        if missing or not any(end and end.end_cursor for end in ends.values()):
            place = without_query_secrets((missing or places)[0])
            cause = f"there is no batch log at {place}, even after a request to {self._label}"
            raise InputError(f"{cause}: check that the server writes it there")

    def _find_metrics(self, statistics_paths: Sequence[str]) -> Metrics | None:
        spec, client = self._spec, self._client
        own_table = read_metrics_table(Path(spec.metrics_table)) if spec.metrics_table else None
        if spec.metrics_urls or not self._replicas:
            guesses = usual_metrics_paths(spec.location.root, spec.location.api)
            return find_metrics(client, spec.metrics_urls, guesses, statistics_paths, own_table)
        paths = usual_metrics_paths(self._root, spec.location.api)
        urls = []
        for replica in self._direct_replicas:
            found = find_metrics(client, [], [replica.origin + path for path in paths], [], own_table)
            if not found:  # The others cannot stand for the whole.
                return None
            urls += found.urls
        return find_metrics(client, urls, [], [], own_table)

    @property
    def _direct_replicas(self) -> list[Replica]:
        return [each for each in self._replicas if each.origin.startswith("http")]

    def _counts_fall(self, has_log: bool, metrics: Metrics | None) -> bool:
        """One server's counts never fall. Those of replicas differ, if only by the first request."""
        if has_log and self._falls(self._end_of_own_log):
            return True
        if not (metrics and metrics.urls):
            return False
        return self._falls(lambda client: counters_at(client, metrics.urls[0], metrics.table))

    def _falls(self, read: Callable[[ControlClient], dict[str, float] | None]) -> bool:
        """Each poll has a connection of its own, since some routers choose a replica for each connection."""
        answers = []
        for _ in range(POLLS):
            with closing(self._spec.client(self._client.endpoint)) as client:
                counts = read(client)
            if counts is None:
                break
            answers.append(counts)
        return any(later.get(name, 0) < earlier[name] for earlier, later in pairwise(answers) for name in earlier)

    def _end_of_own_log(self, client: ControlClient) -> dict[str, float] | None:
        end = pages_at(client, self._own_log)(None)
        return {"end": end.end_cursor} if end else None

    def _pages(self, place: str) -> Pages:
        is_file = "://" not in place and (place != self._own_log or place in self._spec.batch_logs)
        return pages_in(Path(place)) if is_file else pages_at(self._client, place)

    def _names_of(self, places: Sequence[str]) -> list[str]:
        """Each has its short name, unless two would have the same. A single server needs none."""
        if len(places) < 2:
            return []
        known = {urlsplit(each.origin).netloc: each.name for each in self._replicas}
        known |= {each.batch_log: each.name for each in self._replicas if each.batch_log}
        short = [known.get(place) or known.get(_short_name(place)) or _short_name(place) for place in places]
        whole = [place.rpartition("://")[2] for place in places]
        for names in (short, whole):
            shown = [self._client.endpoint.redact(name) for name in names]
            if len(set(shown)) == len(shown):
                return shown
        return [f"replica-{number}" for number in range(len(places))]


def _short_name(place: str) -> str:
    return urlsplit(place).netloc if "://" in place else Path(place).name
