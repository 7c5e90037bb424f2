"""`--export`: what arrives, against the run's own files; and what a collector in trouble costs."""

import json
import math
import threading

import httpx
import msgspec
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from harness.errors import InputError
from harness.runner.export import exporter
from harness.runner.export.live import LiveTrial
from harness.settings import Plan
from harness.store.outcome import Outcome
from harness.store.records import RequestRecord, TrialInfo
from harness.store.summary import Summary
from harness.traffic.timing import Timing
from tests.support.commands import Run, eventually, free_port, running
from tests.support.mock_server import mock_server
from tests.support.paths import ROOT
from tests.support.real_servers import SERVERS, started

PUSH = "/metrics/job/bench"
UNKNOWN = dict.fromkeys(each.name for each in msgspec.structs.fields(RequestRecord) if each.required)


def record(ended_s, latency_s, **fields):
    due_s = ended_s - latency_s
    times = {"due_s": due_s, "sent_s": due_s, "last_output_s": ended_s, "ended_s": ended_s}
    stream = {"first_output_s": due_s + 0.1, "chunks": 5, "output_tokens": 5, "itl_ms": []}
    return msgspec.json.encode(RequestRecord(**UNKNOWN | times | stream | {"phase": "measured"} | fields)) + b"\n"


def live(path, role="measured"):
    info = {"target": "t", "profile": "p", "model": "m", "device": None, "concurrency": None, "spikes": None}
    timing = Timing(5, 100, 0)
    return LiveTrial(TrialInfo(**info, role=role, round=1, timing=timing, rate_rps=2, started_unix_s=1000), path)


def recent(trial, now_s):
    return {(each.name, each.labels.get("stat")): each.value for each in trial.recent_figures(1000 + now_s)}


def test_live_figures_cover_the_requests_that_ended_in_their_span(tmp_path):
    inside = [record(31 + number, (number + 1) / 2) for number in range(20)]
    failures = [record(55, 9, error="timeout"), record(55, 9, error="http_503", phase="retried")]
    outside = [record(57, 9, error="cancelled"), record(60.5, 40)]
    (path := tmp_path / "lines").write_bytes(b"".join([record(29, 40), *inside, *failures, *outside]) + inside[0][:50])
    trial = live(path)
    assert trial.catch_up() == {"ok": 22, "failed": 1}
    figures = recent(trial, 61)
    assert (figures["live_span_start_unix_s", None], figures["live_span_end_unix_s", None]) == (1030, 1060)
    assert [figures[f"live_{name}", None] * 30 for name in ("throughput_rps", "failed_rps")] == approx([20, 1])
    assert figures["live_output_tokens_per_s", None] == approx(100 / 30)
    medians = [figures[f"live_{name}_ms", "p50"] for name in ("latency", "ttft", "tpot")]
    assert medians == approx([5000, 100, 4900 / 4], rel=0.001)
    assert ("live_latency_ms", "p99") not in figures
    with path.open("ab") as file:
        file.write(inside[0][50:])
    path.unlink()
    assert trial.catch_up() == {"ok": 1, "failed": 0}
    stalled = recent(trial, 100)
    assert stalled["live_throughput_rps", None] == 0 and ("live_latency_ms", "p50") not in stalled


def test_quick_load_has_a_shorter_span_and_the_same_rate_and_slices_have_none(tmp_path):
    (path := tmp_path / "lines").write_bytes(b"".join(record(number / 3000, 0.2) for number in range(15_000)))
    hold, slices = live(path), live(path, "sliced")
    assert hold.catch_up() == slices.catch_up() == {"ok": 15_000, "failed": 0}
    assert recent(hold, 5)["live_throughput_rps", None] == approx(3000, rel=0.001)
    assert recent(slices, 5) == {}


def test_a_tpot_that_a_report_would_withhold_is_not_sent(tmp_path):
    bounds = {"least_tokens": 5, "most_tokens": 50, "tpot_low_ms": 1, "tpot_high_ms": 10}
    (path := tmp_path / "lines").write_bytes(record(1, 1, **bounds) * 10)
    (trial := live(path)).catch_up()
    names = {name for name, _ in recent(trial, 5)}
    assert "live_ttft_ms" in names and not names & {"live_tpot_ms", "live_output_tokens_per_s"}


@pytest.mark.parametrize(("turn", "rate_rps"), [(None, 2), (1, None)])
def test_a_rate_of_conversations_is_not_sent_as_one_of_requests(tmp_path, turn, rate_rps):
    (path := tmp_path / "lines").write_bytes(record(1, 1, turn=turn))
    (trial := live(path)).catch_up()
    assert recent(trial, 5).get(("live_rate_rps", None)) == rate_rps


def from_otlp(body):
    [resource] = ExportMetricsServiceRequest.FromString(body).resource_metrics
    for metric in resource.scope_metrics[0].metrics:
        for point in getattr(metric, metric.WhichOneof("data")).data_points:
            yield metric.name, {each.key: each.value.string_value for each in point.attributes}, point.as_double


def from_text(body):
    return (sample[:3] for family in text_string_to_metric_families(body.decode()) for sample in family.samples)


@pytest.fixture(scope="module")
def outcome():
    folder = ROOT / "tests/released/format-1/gate"
    summary = msgspec.json.decode((folder / "summary.json").read_bytes(), type=Summary)
    return Outcome(folder, 1, summary, "")


def exported(url, outcome):
    said = []
    exporting = exporter.UrlExporter(url, said.append)
    exporting.start('a "run"\n\\')
    exporting.finish(outcome)
    return said


@pytest.mark.parametrize(
    ("given", "path", "decode"), [("", "/v1/metrics", from_otlp), (PUSH, f"{PUSH}/part/result", from_text)]
)
def test_the_result_arrives_as_summary_json_has_it(outcome, given, path, decode, monkeypatch):
    monkeypatch.setattr(exporter, "LAST_WAIT_S", 60)
    with mock_server({path: b"", PUSH: b""}) as (url, seen):
        assert exported(url.replace("//", "//user:pass@") + given, outcome) == []
    assert seen[-1].headers["authorization"] == "Basic dXNlcjpwYXNz"
    samples = list(decode(seen[-2].body))
    assert {labels["run"] for _, labels, _ in samples} == {'a "run"\n\\'}

    def values(name, **wanted):
        return [value for each, labels, value in samples if each == name and wanted.items() <= labels.items()]

    summary = json.loads((outcome.folder / "summary.json").read_text())
    assert values("batchlens_verdict", verdict=summary["verdict"]) == [1]
    for result in summary["results"]:
        who = {"target": result["target"], "profile": result["profile"]}
        assert values("batchlens_result_throughput_rps", **who) == [result["throughput_rps"]]
        for stat in ("p50", "p999", "max"):
            figure = result["latency_ms"][stat]
            assert values("batchlens_result_latency_ms", stat=stat, **who) == ([] if figure is None else [figure])
    limits = [check["limit"] for check in summary["checks"] if check["limit"] is not None]
    assert limits and values("batchlens_check_limit") == limits


@pytest.mark.parametrize("path", ["/v1/metrics", PUSH])
@pytest.mark.parametrize("trouble", ["down", "refusing", "hanging"])
def test_a_collector_in_trouble_is_named_once_without_its_secrets(outcome, path, trouble, monkeypatch, caplog):
    """A hanging one is released only once the run is over, so this ends only if the run does not wait for it."""
    monkeypatch.setattr(exporter, "TIMEOUT_S", 86_400 if trouble == "hanging" else 0.5)
    monkeypatch.setattr(exporter, "LAST_WAIT_S", 0.2 if trouble == "hanging" else 60)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "not a header planted1")
    caplog.set_level("INFO")
    released = threading.Event()
    paths = (path, f"{path}/part/result") if trouble == "hanging" else ()
    routes = {f"{each}?key=planted3": lambda _: released.wait() for each in paths}
    with mock_server(routes) as (url, _):
        address = f"127.0.0.1:{free_port()}" if trouble == "down" else url.removeprefix("http://")
        said = exported(f"http://me:planted2@{address}{path}?key=planted3", outcome)
        released.set()
        eventually(lambda: exporter.THREAD not in [each.name for each in threading.enumerate()])
    assert len(said) == 1 and address in said[0]
    assert "planted" not in said[0] + caplog.text


@pytest.mark.parametrize("url", ["localhost:4318", "grpc://host", "http://", "http://a:planted@h:port", "http://a b"])
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match=r"^--export is not an HTTP URL: write one like http://localhost:4318$"):
        Plan.of(export=url)


@pytest.fixture
def monitoring(tmp_path):
    """A Pushgateway's address, and a function that asks the Prometheus that scrapes it."""
    gateway, prometheus = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    job = {"job_name": "push", "honor_labels": True, "scrape_interval": "500ms"}
    (tmp_path / "config").write_text(
        json.dumps({"scrape_configs": [job | {"static_configs": [{"targets": [gateway]}]}]})
    )
    gateway_command = [SERVERS / "pushgateway/usr/bin/prometheus-pushgateway", f"--web.listen-address={gateway}"]
    command = [SERVERS / "monitoring/bin/prometheus", f"--web.listen-address={prometheus}"]
    command += [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]

    def ask(query, **more):
        reply = httpx.get(f"http://{prometheus}/api/v1/query", params={"query": query, **more})
        return [(each["metric"], float(each["value"][1])) for each in reply.raise_for_status().json()["data"]["result"]]

    with (
        started([*gateway_command, "--persistence.file="], f"http://{gateway}/-/ready"),
        started(command, f"http://{prometheus}/-/ready"),
    ):
        eventually(lambda: ask("up == 1"))
        yield gateway, ask


@pytest.mark.servers
def test_a_real_prometheus_shows_the_run_while_it_runs_and_fills_the_dashboard(monitoring, truth_server, tmp_path):
    gateway, ask = monitoring
    load = "--rate 20 --duration 8 --rounds 1 --prompt-tokens 8 --output-tokens 5 --slo 'latency.p50<5s'"
    line = f"run it={truth_server()} {load} --export http://me:planted@{gateway}{PUSH} --out out"
    with running(line, tmp_path) as process:
        [(labels, during_unix_s)] = eventually(lambda: ask('timestamp(batchlens_live_latency_ms{stat="p50"})'), 90)
        run = Run(process.wait(), *process.communicate(), tmp_path / "out")
    eventually(lambda: ask("batchlens_verdict") and ask("batchlens_running == 0"))
    assert "--export" not in run.stderr
    assert not any(b"planted" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())

    def one(query, **more):
        [(_, value)] = ask(query, **more)
        return value

    assert one('batchlens_result_latency_ms{stat="p50"}') == run.result["latency_ms"]["p50"]
    assert one('batchlens_result_requests{outcome="ok"}') == run.result["requests"]["ok"]
    assert one('sum(batchlens_live_requests_total{outcome="ok"})') == run.table("requests", "*").error.isna().sum()
    records = run.table("requests")
    [trial] = run.folder.glob("trials/*measured*/trial.json")
    ended_unix_s = records.ended_s + json.loads(trial.read_text())["started_unix_s"]
    start, end = (one(f"batchlens_live_span_{edge}_unix_s", time=during_unix_s) for edge in ("start", "end"))
    latencies_s = sorted((records.last_output_s - records.due_s)[ended_unix_s.between(start, end)])
    median_ms = 1000 * latencies_s[math.ceil(len(latencies_s) / 2) - 1]
    assert one('batchlens_live_latency_ms{stat="p50"}', time=during_unix_s) == approx(median_ms, rel=0.002)

    for panel in json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$run", labels["run"]).replace("$__range", "30m")
            if panel["title"].endswith("live"):
                assert ask(query, time=during_unix_s) and not ask(query), query
            else:
                query = query.replace("p95", "p50")  # A tail is withheld if a busy machine sent it late.
                assert bool(ask(query)) == (panel["title"] != "Capacity"), query

    assert exported(f"http://{gateway}{PUSH}", None) == []
    eventually(lambda: not ask("batchlens_live_requests_total"))
    assert [each["run"] for each, _ in ask("batchlens_verdict")] == [labels["run"]]
