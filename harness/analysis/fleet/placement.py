"""Which replica served each request, from the best source at hand."""

from dataclasses import dataclass

import pandas as pd

from harness.analysis.fleet.clusters import Clusters, find_clusters
from harness.analysis.fleet.scraped import matching_sources, sources_by_name
from harness.store.result import ReplicaSource
from harness.store.trial import Trial

MAX_REPLICAS, MIN_REQUESTS_EACH = 256, 2
"""A header with more values than these allow names something else, such as the request."""
MIN_AGREEMENT = 0.9


@dataclass(frozen=True)
class Placement:
    source: ReplicaSource
    names: "pd.Series[str]"
    """The replica of each record. It is missing where that is not known."""
    lanes: "pd.Series[int]"
    """A number for each record that is known to have shared its steps with the others of that number, and no more."""
    has_own_names: bool = True
    """If not, the replicas are only numbered, and another trial numbers them differently."""

    @property
    def count(self) -> int:
        return self.names.nunique()


def place(trial: Trial) -> Placement | None:
    header = told_by("header", trial)
    address = told_by("address", trial)
    logged = told_by("batch_log", trial)
    if names_replicas(header.names):
        return header
    if logged.count > 1:  # A request that a replica never ended is not in its log, but has its address.
        return address if names_replicas(address.names) else logged
    if trial.visits is not None and len(trial.visits) and not logged.count:  # One server's log has these requests.
        return None
    clusters = find_clusters(trial)
    if names_replicas(address.names) and not (clusters and _crosses(address.names, clusters)):
        return address
    return _estimated(trial, clusters) if clusters else None


def names_replicas(names: "pd.Series[str]") -> bool:
    return 1 < names.nunique() <= min(MAX_REPLICAS, names.count() / MIN_REQUESTS_EACH)


def told_by(source: ReplicaSource, trial: Trial) -> Placement:
    """What the trial's stored facts say, even if they name one replica or none."""
    told = {"header": trial.records.get("replica"), "address": trial.records.get("address")}
    if source == "batch_log" and trial.visits is not None and "replica" in trial.visits:
        told[source] = trial.request_visits.replica if trial.visits.replica.notna().any() else None
    names = pd.Series(told.get(source), trial.records.index, str)
    known = names.dropna()
    return Placement(source, names, pd.Series(pd.factorize(known, sort=True)[0], known.index))


def _crosses(addresses: "pd.Series[str]", clusters: Clusters) -> bool:
    """Whether streams to different addresses shared their steps. Then those are the addresses of proxies."""
    counts = pd.crosstab(clusters.replicas, addresses[clusters.replicas.index])
    return bool(counts.max(axis=1).sum() < MIN_AGREEMENT * len(clusters.replicas))


def _estimated(trial: Trial, clusters: Clusters) -> Placement | None:
    """Groups that each serve another model may well be parts of one server."""
    if clusters.replicas.groupby(trial.records.model).nunique().max() < 2:
        return None
    numbered = clusters.replicas.map(lambda number: f"#{number + 1}").reindex(trial.records.index)
    scraped = matching_sources(trial, sources_by_name(trial), numbered)
    return Placement("timing", numbered.replace(scraped), clusters.lanes, len(scraped) == numbered.nunique())
