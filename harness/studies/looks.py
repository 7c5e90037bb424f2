"""Joins the rounds of one target's long requests into one hold, which is judged while its load goes on."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from harness.analysis.digest import Digest
from harness.plan.workloads import MAX_TRIAL_INPUTS
from harness.store.manifest import Design
from harness.studies.experiment import Experiment
from harness.studies.study import Looks, PlannedTrial
from harness.traffic.timing import MAX_DURATION_S
from harness.traffic.workload import Workload

DELAY_LATENCIES = 2
"""A look waits for the requests of its round to end, and then for those that ran beside them."""


def may_go_on(workload: Workload, experiment: Experiment) -> bool:
    """Whether a hold may last beyond its round. --duration limits each trial, and --fresh restarts between rounds."""
    return workload.is_endless and not experiment.inputs.plan.duration_s and experiment.design.order != "fresh"


def with_looks(
    trial: PlannedTrial,
    design: Design,
    *,
    rounds_played: int,
    left_s: float,
    latency_s: float,
    is_answered: Callable[[Digest], bool],
) -> PlannedTrial:
    """Lengthen a hold of one round to the last look that there is time for, within the limits of a trial.

    It is not drained, since any hold that follows has a warm-up of two latencies.
    """
    workload = trial.workload
    timing = trial.workload.timing
    delay_s = DELAY_LATENCIES * latency_s
    most_scheduled_s = MAX_TRIAL_INPUTS / max(1, workload.requests_per_s * workload.inputs_per_request)
    fitting = (min(left_s, most_scheduled_s, MAX_DURATION_S) - timing.warmup_s - delay_s) / timing.duration_s
    rounds = [each - rounds_played for each in design.looks if 0 < each - rounds_played <= fitting] or [1]
    longest = structs.replace(timing, duration_s=rounds[-1] * timing.duration_s)
    looks = Looks(timing.duration_s, rounds, delay_s, is_answered)
    return replace(trial, workload=replace(workload, timing=longest), looks=looks, drains=False)
