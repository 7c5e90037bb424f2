"""All that is settled with a server that is up, before any load: its routes, a first request, and its metrics."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.contact import Contact
from harness.experiment.discovery import ListedModel, find_routes
from harness.experiment.options import Options
from harness.experiment.preflight import preflight
from harness.experiment.spec import Spec
from harness.experiment.target import ReferenceTarget, Target
from harness.load.route import Route
from harness.telemetry.scraper import Scraper
from harness.telemetry.tables import read_metrics_table
from harness.traffic.rows import RequestClass


class Ready(NamedTuple):
    routes: list[Route]
    listed: list[ListedModel]
    scraper: Scraper


def get_ready(
    target: Target, spec: Spec, contact: Contact, classes: Sequence[RequestClass], options: Options, is_new: bool
) -> Ready:
    """A server that `is_new` gets the first request. That comes before the metrics, as some have none until then."""
    inputs, location = options.request.inputs_per_request, spec.location
    routes, listed = find_routes(target, spec, contact, classes, inputs)
    by_model = {route.model: route for route in routes}
    for route in by_model.values() if is_new else ():
        preflight(target.label, contact, route, listed, options)
    usual = "/monitoring/prometheus/metrics" if location.api == "tf-serving" else "/metrics"
    guesses = (
        [] if isinstance(target, ReferenceTarget) else list(dict.fromkeys([location.root.rstrip("/") + usual, usual]))
    )
    stats_paths = [
        f"{location.model_path(route.api, model)}/stats"
        for model, route in by_model.items()
        if route.api.startswith("kserve")
    ]
    own_table = read_metrics_table(Path(spec.metrics_table)) if spec.metrics_table else None
    return Ready(routes, listed, Scraper(contact, spec.metrics_urls, guesses, stats_paths, own_table))
