"""Trials written by hand, whose right answers are known."""

import msgspec
import pandas as pd
import pyarrow as pa

from harness.analysis.join import split_latencies
from harness.analysis.summarize import summarize
from harness.results.records import Manifest, ProfileInfo, RequestRecord, TargetInfo, TrialInfo
from harness.results.tables import schema_of
from harness.results.trial import Trial
from harness.traffic.timing import Timing
from targets.batch_log import Batch, Visit


def record(name, due_s, latency_s, lag_s=0.0, **fields):
    defaults = {
        "id": str(name),
        "phase": Timing(1, 10, 1).phase(due_s),
        "length_class": "all",
        "model": "m",
        "due_s": due_s,
        "sent_s": due_s + lag_s,
        "first_output_s": None,
        "last_output_s": due_s + latency_s,
        "ended_s": due_s + latency_s,
        "first_read_lag_ms": 0,
        "last_read_lag_ms": 0,
        "itl_ms": [],
        "late_gaps": 0,
        "chunks": 1,
        "requested_prompt_tokens": 8,
        "requested_output_tokens": 4,
        "prompt_tokens": 8,
        "output_tokens": 4,
        "error": None,
        "error_message": fields.get("error"),
    }
    return RequestRecord(**defaults | fields)


def evenly(latency_s, count=1000, **fields):
    """Over a 10 s window. Any argument may be a function of the request's number."""

    def at(value, number):
        return value(number) if callable(value) else value

    return [
        record(n, n * 10 / count, at(latency_s, n), **{key: at(value, n) for key, value in fields.items()})
        for n in range(count)
    ]


def trial(records, batches=None, visits=None, metrics=None, **fields):
    defaults = {
        "target": "a",
        "profile": "p",
        "kind": "round",
        "round": 1,
        "started_at": 0,
        "model": "m",
        "device": None,
        "timing": Timing(1, 10, 1),
        "rate_rps": 100,
        "concurrency": None,
        "spikes": None,
        "expected_requests": len(records),
        "generator_cpu_fraction": 0.1,
        "target_exit_code": None,
        "telemetry_gaps": [],
    }
    tables = [
        None if rows is None else pa.Table.from_pylist(msgspec.to_builtins(rows), schema_of(kind)).to_pandas()
        for rows, kind in ((records, RequestRecord), (batches, Batch), (visits, Visit))
    ]
    return Trial(TrialInfo(**defaults | fields), *tables, metrics)


def summary_of(*trials):
    targets = [TargetInfo(label=label, settings={}) for label in "ab"]
    profiles = [ProfileInfo(name="p", settings={})]
    manifest = Manifest(
        command="", created="", targets=targets, profiles=profiles, settings={}, versions={}, machine={}
    )
    return summarize(manifest, trials, pd.concat(map(split_latencies, trials)))
