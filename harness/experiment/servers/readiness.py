"""What an external server gets once, before any load: a first request, and a search for its metrics."""

from collections.abc import Sequence
from pathlib import Path

from harness.contact import Contact
from harness.experiment.plan.options import Options
from harness.experiment.servers.discovery import find_routes
from harness.experiment.servers.preflight import preflight
from harness.experiment.servers.spec import Spec
from harness.experiment.servers.target import Target
from harness.telemetry.locating import Metrics, find_metrics
from harness.telemetry.tables import read_metrics_table
from harness.traffic.rows import RequestClass


def check_server(
    target: Target, spec: Spec, contact: Contact, classes: Sequence[RequestClass], options: Options
) -> Metrics | None:
    """The first request comes before the metrics, as some servers have none until then."""
    routes, listed = find_routes(target, spec, contact, classes, options.request.inputs_per_request)
    location, by_model = spec.location, {route.model: route for route in routes}.values()
    for route in by_model:
        preflight(target.label, contact, route, listed, options)
    usual = "/monitoring/prometheus/metrics" if location.api == "tf-serving" else "/metrics"
    guesses = list(dict.fromkeys([location.root.rstrip("/") + usual, usual]))
    stats_paths = [
        f"{location.model_path(each.api, each.model)}/stats" for each in by_model if each.api.startswith("kserve")
    ]
    own_table = read_metrics_table(Path(spec.metrics_table)) if spec.metrics_table else None
    return find_metrics(contact, spec.metrics_urls, guesses, stats_paths, own_table)
