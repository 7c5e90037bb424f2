"""Supervises a trial's load: starts the generator, copies telemetry while it runs, and halts it if necessary."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from harness.endpoints.batch_log import BatchLogClient
from harness.endpoints.metrics import Scraper
from harness.errors import InputError, TargetError
from harness.generator.jobs import HALT, LoadTotals, Refusal, Started, TrialJob, Unstored
from harness.processes import Child
from harness.store.outcome import Interrupted

POLL_S = 0.5
SCRAPES_IN_A_WINDOW, MAX_SCRAPE_GAP_S = 40, 1.5
GRACE_S = 60
"""How long past its last possible timeout a generator may go on before it counts as lost."""
HALT_WITHIN_S = 2


@dataclass(frozen=True)
class Telemetry:
    batch_log: BatchLogClient
    scraper: Scraper


@dataclass(frozen=True)
class Watch:
    telemetry: Telemetry | None
    """A slice collects none, since the server's figures for broken load would mislead."""
    is_dead: Callable[[], bool]
    on_start: Callable[[Started], None]
    on_tick: Callable[[], None]


def apply_load(generator: Child, job: TrialJob, watch: Watch) -> LoadTotals | None:
    """Run the job on the generator and return its totals, or None if the generator crashed or hung."""
    plan = job.plan
    if watch.telemetry:
        watch.telemetry.scraper.scrape()
    generator.send_line(msgspec.json.encode(job))
    deadline_s = time.monotonic() + plan.timing.longest_s + plan.timeout_s + GRACE_S + job.workers.join_timeout_s
    message = _next_message(generator, job, watch, deadline_s)
    if isinstance(message, Started):
        try:
            watch.on_start(message)
            message = _next_message(generator, job, watch, deadline_s)
        except (Interrupted, KeyboardInterrupt):
            generator.send_line(HALT)  # This makes it record the requests in flight, and stop its workers.
            generator.read_line(HALT_WITHIN_S)
            raise
    if isinstance(message, Unstored):
        raise OSError(message.errno, os.strerror(message.errno), job.records_path)
    if isinstance(message, Refusal):
        raise InputError(message.message) if message.is_bad_input else TargetError(message.message)
    if watch.telemetry:
        watch.telemetry.batch_log.finish()
        watch.telemetry.scraper.scrape()
    else:
        watch.on_tick()
    assert not isinstance(message, Started)
    return message


def _next_message(
    generator: Child, job: TrialJob, watch: Watch, deadline_s: float
) -> Started | LoadTotals | Refusal | Unstored | None:
    scrape_gap_s = 0 if job.plan.requests else min(job.plan.timing.duration_s / SCRAPES_IN_A_WINDOW, MAX_SCRAPE_GAP_S)
    scraped_s, halting = time.monotonic(), False
    while (line := generator.read_line(POLL_S)) is None and time.monotonic() < deadline_s:
        if halting:
            continue
        if halting := watch.is_dead():
            generator.send_line(HALT)
            continue
        if watch.telemetry:
            watch.telemetry.batch_log.catch_up()
            if time.monotonic() >= scraped_s + scrape_gap_s:
                watch.telemetry.scraper.scrape()
                scraped_s = time.monotonic()
        watch.on_tick()
    return msgspec.json.decode(line, type=Started | LoadTotals | Refusal | Unstored) if line else None
