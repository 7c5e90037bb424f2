"""`--traceparent`, as OpenTelemetry's own parser reads it at the server."""

import hashlib

import pytest
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tests.support.commands import bench
from tests.support.grpc_server import grpc_server
from tests.support.mock_server import mock_server

pytestmark = pytest.mark.load

EMBEDDING = {"data": [{"index": 0, "embedding": [0.5]}]}
FLAGS = "--model m --api embeddings --prompt-tokens 8 --no-telemetry"


def traces_in(all_headers):
    """The id of each request that was part of a trial, by its trace id."""
    traces = {}
    for headers in all_headers:
        if not headers["x-request-id"].startswith("preflight"):
            context = trace.get_current_span(TraceContextTextMapPropagator().extract(headers)).get_span_context()
            assert context.is_valid and context.trace_flags.sampled
            assert trace.format_trace_id(context.trace_id) not in traces
            traces[trace.format_trace_id(context.trace_id)] = headers["x-request-id"]
    return traces


def documented_traces(run):
    ids = run.table("requests", "*").id
    return {hashlib.sha256(each.encode()).hexdigest()[:32]: each.partition(".")[0] for each in ids}


def test_each_attempt_has_the_trace_that_its_record_leads_to(tmp_path):
    def refuse_the_third(request):
        return (503, {}, {}) if request.headers["x-request-id"].endswith("-2") else EMBEDDING

    with mock_server({"/v1/embeddings": refuse_the_third}) as (url, seen):
        run = bench(f"run {url} {FLAGS} --rate 50 --requests 8 --retries 1 --traceparent", tmp_path)
    traces = traces_in(each.headers for each in seen if each.method == "POST")
    assert traces == documented_traces(run)
    assert any(each.endswith("~2") for each in traces.values())


def test_bursts_over_grpc_repeat_their_request_ids_but_no_trace(tmp_path):
    with grpc_server() as (url, calls):
        run = bench(f"probe {url} --concurrency 2 --budget 1 --traceparent --out out", tmp_path)
    traces = traces_in(each.metadata for each in calls)
    assert traces == documented_traces(run)
    assert len(set(traces.values())) < len(traces)


def test_none_is_sent_unasked_and_a_users_own_is_never_doubled(tmp_path):
    with mock_server({"/v1/embeddings": EMBEDDING}) as (url, seen):
        bench(f"run {url} {FLAGS} --rate 50 --requests 4", tmp_path)
        assert not any("traceparent" in each.headers for each in seen)
        run = bench(f"run {url} {FLAGS} --rate 50 --traceparent --header 'TraceParent: mine' --out both", tmp_path)
    assert (run.exit_code, "is given a traceparent header" in run.stderr) == (2, True)
