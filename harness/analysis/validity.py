"""Finds the problems that invalidate a measurement or call for a caveat. Each message says what to do."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from harness.analysis.lateness import generator_lateness
from harness.analysis.overload import is_throttled
from harness.analysis.reply_problems import reply_problems
from harness.store.manifest import Manifest, TargetInfo
from harness.store.records import CANCELLED, GAVE_UP, GENERATOR_LIMIT, TrialInfo
from harness.store.result import Problem
from harness.store.trial import Trial
from harness.values import in_series

CLOCK_ERROR_MS = 5
UNFILLED_FRACTION = 0.05
BACKLOG_FRACTION = 0.1
STOLEN_FRACTION = 0.1
STALLED_REQUESTS = 10
STALLED_S = 5


def trial_problems(trial: Trial) -> Iterator[Problem]:
    info = trial.info
    if info.partial:
        yield _partial(trial)
    else:
        yield from _count_problems(trial)
    if info.target_exit_code is not None:
        message = f"the server ended with code {info.target_exit_code} under load: see the trial's server.log"
        yield Problem("target_died", message, invalidates=True)
    if info.target_went_silent:
        message = "it stopped answering under load, and did not come back: see its own log"
        yield Problem("target_died", message, invalidates=True)
    yield from _stall_problems(trial)
    if info.attention_failure:
        yield Problem("attention_fallback", f"{info.attention_failure}, so the slower plain backend was measured")
    if info.beside_another_run:
        cause = "another bench run was sending load from this machine, perhaps on the same cores"
        yield Problem("another_run", f"{cause}: run one at a time")
    if info.stolen_cpu_fraction > STOLEN_FRACTION:
        cause = f"CPU steal was {info.stolen_cpu_fraction:.0%}: other virtual machines slowed this one"
        yield Problem("busy_host", f"{cause}, and any server on it. Use a quieter machine")
    if info.proxy_bypassed:
        cause = "requests went straight to it, and not through the proxy in your environment"
        yield Problem("proxy_bypassed", f"{cause}: to use that, give --proxy")
    if is_throttled(trial):
        cause = f"a quota or rate limit refused {trial.measured.hit_quota.sum():,} requests, which is not overload"
        yield Problem("rate_limited", f"{cause}: lower the load, or have the limit raised")
    if "tpot" in trial.withheld:
        cause = "its streams do not show when their tokens were made, as when chunks hold unknown numbers of them"
        yield Problem("tpot_unknown", f"{cause}, so TPOT is not given. Longer outputs narrow the doubt")
    if "output_tokens_per_s" in trial.withheld:
        cause = "the server gave no usable count of tokens, and its chunks are not one token each"
        yield Problem("tokens_unknown", f"{cause}, so output tokens are not given: turn on its usage reports")
    starved = trial.records[trial.records.error == GENERATOR_LIMIT]
    if len(starved):
        cause = f"{len(starved)} requests were never sent ({starved.error_message.iloc[0]})"
        remedy = "raise `ulimit -n` or the range of local ports, or lower the rate"
        yield Problem(GENERATOR_LIMIT, f"{cause}: {remedy}", invalidates=True)
    if lateness := generator_lateness(trial):
        yield lateness
    error_ms = max((worker.clock_error_ms or 0 for worker in info.workers), default=0)
    if error_ms > CLOCK_ERROR_MS:
        cause = f"a worker's clock is known only to {error_ms:.0f} ms, so its requests may be shifted by that much"
        yield Problem("clock_uncertain", f"{cause}: for exact spikes, put the workers nearer the master")
    if info.telemetry_gaps:
        replicas = sorted({each.replica for each in info.telemetry_gaps if each.replica})
        log = f"the batch log of {in_series(replicas)}" if replicas else "the batch log"
        yield Problem("telemetry_gap", f"part of {log} was lost, so the requests around it are not joined")


def result_problems(measured: pd.DataFrame, completed: float, info: TrialInfo) -> Iterator[Problem]:
    """Check the measured requests of all rounds. `completed` is how many were served in the windows."""
    succeeded = measured if measured.ok.all() else measured[measured.ok]
    if measured.empty:
        message = "no request was due inside the window: raise the rate or --duration"
        yield Problem("no_requests", message, invalidates=True)
    elif succeeded.empty:
        remedy = "fix the errors listed"
        if (measured.error == GAVE_UP).all():
            remedy = "their users gave up, so raise --give-up-after or lower the load"
        yield Problem("all_failed", f"all {len(measured)} requests failed: {remedy}", invalidates=True)
    else:
        yield from _window_problems(succeeded, completed, info)
        yield from reply_problems(succeeded, info)
    if resent := int(measured.was_resent.eq(True).sum()):
        cause = f"{resent:,} of the requests had to be sent again, as a kept-alive connection closed before any reply"
        yield Problem("resent", f"{cause}. The latency includes both tries")


def _partial(trial: Trial) -> Problem:
    covered_s = trial.info.timing.duration_s
    message = f"it was stopped early, so it is partial: its figures cover its first {covered_s:.3g} s"
    cancelled = trial.records[trial.records.error == CANCELLED]
    if cancelled.empty:
        message += ", and lack any request that was still in flight at the stop"
    else:
        oldest_s = (cancelled.ended_s - cancelled.due_s).max()
        counted = (cancelled.phase == "measured").sum()
        message += f". {len(cancelled):,} requests were still in flight, the oldest for {oldest_s:.3g} s"
        if counted:
            message += f", and the {counted:,} that were due in that time count as failed"
    return Problem("partial", message)


def _stall_problems(trial: Trial) -> Iterator[Problem]:
    """Detect a frozen engine, whose server may still answer everything except inference requests."""
    records = trial.records
    info = trial.info
    last_s = records.last_output_s.max()
    unanswered = records.error[records.due_s > last_s]
    stopped_in_silence = info.partial and records.ended_s.max() > last_s + STALLED_S
    if (
        len(unanswered) >= STALLED_REQUESTS
        and unanswered.isin(["timeout", CANCELLED] if stopped_in_silence else ["timeout"]).sum() > len(unanswered) / 2
        and not info.target_went_silent
    ):
        cause = f"it gave no output after {last_s:.3g} s, and {len(unanswered):,} later requests got none"
        yield Problem("target_stalled", f"{cause}: it is frozen, or so far behind that every request times out")


def _count_problems(trial: Trial) -> Iterator[Problem]:
    info = trial.info
    if info.expected_requests is None:
        message = "the load generator did not finish: see the trial's generator.log"
        yield Problem("generator_lost", message, invalidates=True)
    elif lost := [worker.name for worker in info.workers if worker.requests is None]:
        cause = f"the worker {in_series(lost)} was lost, with its share of the load and its last records"
        yield Problem("worker_lost", f"{cause}: check its machine and network, and run again", invalidates=True)
    else:
        counts = [(info.expected_requests, len(trial.records)), (info.scheduled_requests, len(trial.measured))]
        counts += [(worker.requests, worker.records) for worker in info.workers]
        for requests, records in counts:
            if requests not in (None, records):
                cause = f"{requests} requests have {records} records"
                yield Problem("records_lost", f"{cause}: see the trial's generator.log", invalidates=True)
                break


def _window_problems(succeeded: pd.DataFrame, completed: float, info: TrialInfo) -> Iterator[Problem]:
    timing = info.timing
    latencies_s = succeeded.latency_ms / 1000
    # If latencies are longer than the warm-up, the window opens that much before completions reach a steady rate.
    unfilled = (latencies_s - timing.warmup_s).clip(0).mean() / timing.duration_s
    usual_shortfall = max(BACKLOG_FRACTION * len(succeeded), 2 * math.sqrt(len(succeeded)))
    if unfilled > UNFILLED_FRACTION or latencies_s.quantile(0.9) > timing.duration_s / 2:
        times = f"a window of {timing.duration_s:.4g} s after {timing.warmup_s:.4g} s of warm-up"
        cause = f"{times} is short for a latency p90 of {latencies_s.quantile(0.9):.3g} s"
        yield Problem("short_window", f"{cause}, so its figures may read low: raise --duration or --warmup")
    elif not info.concurrency and len(succeeded) - completed > usual_shortfall:
        cause = f"it served {1 - completed / len(succeeded):.0%} fewer requests than arrived during the window"
        yield Problem("backlog_left", f"{cause}, so it is at or past its capacity: lower the rate")
    if info.spikes:
        cycles = round(timing.duration_s / info.spikes.every_s, 6)
        if cycles % 1 or cycles < 2:
            cause = "the window is not two or more whole cycles, so the load is off its mean or overload can go unseen"
            yield Problem("partial_cycles", f"{cause}: make --duration a multiple of {info.spikes.every_s:g} s")


def leftover_problems(trials: Sequence[Trial]) -> Iterator[Problem]:
    """Check all of a target's trials, since bursts and slices suffer from earlier load as holds do."""
    if count := sum(trial.info.began_busy for trial in trials):
        cause = f"it was not seen to be idle before {count} of its {len(trials)} trials"
        effect = "so work for clients that had left may have slowed them"
        yield Problem("not_idle", f"{cause}, {effect}: restart it, and lower the load or let clients wait longer")


def origin_problems(target: TargetInfo, manifest: Manifest) -> Iterator[Problem]:
    if not target.origin:
        return
    cause = f"it was measured in a separate run, on {target.origin.created}"
    yield Problem("stored_side", f"{cause}, so each ratio's interval is widened for changes in the machine since")
    others = [(each.origin or manifest).machine for each in manifest.targets if each is not target]
    theirs = target.origin.machine
    ours = next(iter(others), {})
    if differences := [f"{key} {theirs.get(key)}, not {ours[key]}" for key in ours if theirs.get(key) != ours[key]]:
        cause = f"it was measured on another machine ({'; '.join(differences)})"
        yield Problem("other_machine", f"{cause}: measure both here")


def ran_on_unlike_machines(manifest: Manifest) -> bool:
    """Whether servers that `bench` started had different processors or cores. A URL's own machine is not known."""
    started = [each for each in manifest.targets if "url" not in each.settings or "program" in each.settings]
    machines = [(each.origin or manifest).machine for each in started]
    return len({(each.get("processor"), each.get("cores")) for each in machines}) > 1


def unlike_sides(candidate: TrialInfo, baseline: TrialInfo, request_differences: Sequence[str]) -> Iterator[Problem]:
    unlike = []
    for key in ("model", "device", "attention", "api"):
        own = getattr(candidate, key)
        other = getattr(baseline, key)
        if own and other and own != other:
            unlike.append(f"its {key} is {own}, and the baseline's {other}")
    if request_differences:
        unlike.append(f"its requests differ from the baseline's in {', '.join(request_differences)}")
    if unlike:
        yield Problem("unlike_sides", f"{'; '.join(unlike)}: check that this is intended")
