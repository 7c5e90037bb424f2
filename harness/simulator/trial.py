"""Converts the simulator's log into the records of a live trial, so that both go through the same analysis."""

import itertools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import to_builtins
from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.simulator.arrivals import arrivals_of
from harness.simulator.clients import TIMEOUT, Attempt, Clients, Habits
from harness.simulator.cost_model import cost_ms
from harness.store.manifest import CostModel
from harness.store.records import CANCELLED, GAVE_UP, RETRIED, TrialInfo
from harness.store.tables import schema_of
from harness.store.tenants import tenant_infos
from harness.traffic.outline import ALL_NEW
from harness.traffic.rows import MAX_TOKENS
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload
from targets.batch_log import Batch, Visit
from targets.settings import Deployment
from targets.simulator import ModelTraits, Shape, SimulatedServer

UNLIMITED_KV_TOKENS = 2**20
SIMULATED_ROUND = 10**6
"""No live round has this number, so simulations get a schedule of their own."""
BEYOND, SHARE_BEYOND = 1.25, 0.05
"""A trial is extrapolated if over `SHARE_BEYOND` of its time is in steps over `BEYOND` times the largest fitted."""


def traits_of(deployment: Deployment, cost: CostModel) -> ModelTraits:
    common = deployment.common
    blocks = common.kv_blocks or -(-(cost.kv_tokens or UNLIMITED_KV_TOKENS) // common.block_size)
    return ModelTraits(
        kind=cost.kind, max_context_tokens=2 * MAX_TOKENS, vocabulary_size=1, device="", kv_blocks=blocks
    )


def first_attempts(schedule: np.ndarray, inward_s: float = 0, start: int = 0) -> list[Attempt]:
    return [
        Attempt(row, 0, prompt_tokens, output_tokens, due_s + inward_s, due_s + inward_s)
        for row, (due_s, prompt_tokens, output_tokens, *_) in enumerate(schedule[start:].tolist(), start)
    ]


class Played:
    """What a simulation made of a schedule."""

    attempts: list[Attempt]
    batches: Sequence[Batch] = ()
    visits: Sequence[Visit] = ()
    _all_s = _beyond_s = 0.0
    """The time in all steps, and in those that are larger than the calibration's."""

    def __init__(self, deployment: Deployment, cost: CostModel, workload: Workload, schedule: np.ndarray) -> None:
        self._workload = workload
        self._cost = cost
        self._model = deployment.common.model
        self._schedule = schedule
        self._kv_tokens = traits_of(deployment, cost).kv_blocks * deployment.common.block_size
        self._overhead_s = np.zeros(len(schedule))
        self._inward_s = 0.0

    @property
    def is_extrapolated(self) -> bool:
        return self._beyond_s > SHARE_BEYOND * self._all_s

    def trial(self, with_log: bool = False) -> Digest:
        """Return the simulation as a digest. A request that was unfinished when it stopped counts as a timeout."""
        workload = self._workload
        timing = self._workload.timing
        zero_s = 0.0
        # A closed loop's window is the last three quarters of the time that its requests took.
        if workload.concurrency:
            span_s = self.batches[-1].end_s if self.batches else 1
            timing = replace(timing, warmup_s=span_s / 4, duration_s=0.75 * span_s)
            zero_s = timing.warmup_s
        records = self._records(timing, zero_s)
        if workload.has_sessions or workload.patience.retries:
            records = records.sort_values("due_s", ignore_index=True, kind="stable")
        info = TrialInfo(
            target="simulated",
            profile=workload.name,
            role="probe" if workload.concurrency else "measured",
            round=0,
            model=self._model,
            device=None,
            kv_tokens=self._kv_tokens,
            timing=timing,
            timeout_s=workload.timeout_s,
            rate_rps=workload.rate_rps,
            concurrency=workload.concurrency,
            spikes=workload.arrivals.spikes,
            stages=workload.arrivals.stages,
            gap_cv=workload.gap_cv,
            patience=workload.patience,
            tenants=tenant_infos(workload),
            raised_tenant=workload.raised_tenant,
            load_s=timing.warmup_s + max(timing.duration_s, float(records.ended_s.max()) if len(records) else 0),
            expected_requests=len(records),
            generator_cpu_fraction=0,
        )
        tables = ((self.batches, Batch), (self.visits, Visit)) if with_log else ()
        return Digest(
            info,
            records,
            *(pa.Table.from_pylist(to_builtins(rows), schema_of(kind)).to_pandas() for rows, kind in tables),
        )

    def _records(self, timing: Timing, zero_s: float) -> pd.DataFrame:
        """`zero_s` is the start of the window on the server's clock."""
        workload = self._workload
        attempts = self.attempts

        def column(name: str, kind: type = float) -> np.ndarray:
            return np.array(list(map(attrgetter(name), attempts)), kind)

        rows, positions, numbers = (column(name, int) for name in ("row", "position", "number"))
        schedule = self._schedule[rows]
        was_retried = column("was_retried", bool)
        errors = pd.Series(column("error", object), dtype="str")
        sent_s = column("due_s") - self._inward_s - zero_s
        first_due_s = column("first_due_s") - self._inward_s - zero_s
        if not workload.concurrency:  # No rounding may move an arrival across the edge of the window.
            first_due_s = np.where(positions == 0, schedule["due_s"], first_due_s)
            sent_s = np.where(numbers == 1, first_due_s, sent_s)
        due_s = np.where(was_retried, sent_s, first_due_s)
        phases = np.where(due_s < 0, "warmup", np.where(due_s < timing.duration_s, "measured", "cooldown"))
        outward_s = self._overhead_s[rows] - self._inward_s - zero_s
        outputs_s = [each.outputs_s for each in attempts]
        edges_s = np.array([(each[0], each[-1]) if len(each) else (np.nan, np.nan) for each in outputs_s])
        first_s, last_s = edges_s.reshape(-1, 2).T + outward_s
        has_hung_up = errors.isin([GAVE_UP, CANCELLED, TIMEOUT])
        ended_s = column("ended_s") + np.where(has_hung_up, -self._inward_s - zero_s, outward_s)
        prompt_tokens = column("prompt_tokens", int)
        output_tokens = column("output_tokens", int)
        tenants = np.array([each.tenant and each.tenant.name for each in workload.classes])
        turns = np.array([each is not None for each in workload.think_s_by_class])[schedule["length_class"]]
        is_generated = not any(each.prompts for each in workload.classes)
        no_gaps = np.zeros(0)
        return pd.DataFrame(
            {
                "id": pd.array([each.id for each in attempts], dtype="str"),
                "phase": np.where(was_retried, RETRIED, phases),
                "length_class": np.array([each.name for each in workload.classes])[schedule["length_class"]],
                "model": self._model,
                "due_s": due_s,
                "sent_s": sent_s,
                "first_output_s": np.nan if self._cost.kind == "encoder" else first_s,
                "last_output_s": last_s,
                "ended_s": np.where(np.isnan(ended_s), sent_s, ended_s),
                "itl_ms": pd.Series(
                    [np.diff(each) * 1000 if len(each) > 1 else no_gaps for each in outputs_s], dtype=object
                ),
                "chunks": list(map(len, outputs_s)),
                **dict.fromkeys(["first_read_lag_ms", "last_read_lag_ms", "late_gaps"], 0),
                "requested_prompt_tokens": prompt_tokens,
                "requested_output_tokens": output_tokens,
                "prompt_tokens": pd.Series(prompt_tokens).where(errors.isna()),
                "output_tokens": pd.Series(output_tokens).where(errors.isna()),
                "cached_tokens": column("cached_tokens"),
                **dict.fromkeys(["server_queue_ms", "server_compute_ms"], np.nan),
                **dict.fromkeys(["choices", "hidden_tokens", "first_output_tokens", "was_resent"], np.nan),
                "turn": pd.Series(positions + 1).where(turns),
                "continues": pd.Series(positions).where(is_generated & (positions > 0)),
                "outline": ALL_NEW if is_generated else None,
                "tenant": pd.array(tenants[schedule["length_class"]], dtype="str"),
                "attempt": numbers if workload.patience.retries else np.nan,
                "retrying_s": np.where((numbers > 1) & ~was_retried, sent_s - due_s, np.nan),
                **dict.fromkeys(["checksum", "loop", "check_number", "check_words", "reply"], np.nan),
                **dict.fromkeys(["error", "error_message"], errors),
            }
        )


class Simulated(Played):
    """The real scheduler, step by step."""

    def __init__(
        self,
        deployment: Deployment,
        cost: CostModel,
        workload: Workload,
        schedule: np.ndarray,
        seed: int,
        longest_wait_s: float = 0,
        slowness: Callable[[float], float] = lambda at_s: 1,
        until_s: float = math.inf,
    ) -> None:
        """`slowness` multiplies the cost of a step that starts at that time. No request arrives after `until_s`.

        An overloaded simulation stops early, once a request has waited for `longest_wait_s`.
        """
        super().__init__(deployment, cost, workload, schedule)
        rng = np.random.default_rng(seed)
        # The inbound delay is constant, half the smallest overhead, so requests reach the scheduler in their order.
        self._overhead_s = rng.choice(cost.overhead_ms, len(schedule)) / 1000
        self._inward_s = min(cost.overhead_ms) / 2000
        noise = itertools.cycle(rng.choice(cost.noise, 4099).tolist())
        limits = [BEYOND * each for each in cost.fitted_up_to.values()]

        def step_s(shape: Shape, rest_s: float) -> float:
            self._now_s += rest_s if math.isfinite(rest_s) else 0
            took_s = cost_ms(cost, shape, rest_s) * next(noise) * slowness(self._now_s) / 1000
            self._now_s += took_s
            self._all_s += took_s
            if any(0 < limit < value for value, limit in zip(shape, limits, strict=True)):
                self._beyond_s += took_s
            return float(took_s)

        self._now_s = float(np.nan_to_num(schedule["due_s"][0])) + self._inward_s if len(schedule) else 0
        arrivals = arrivals_of(workload, schedule, seed, self._inward_s, cost.generated_fraction)
        server = SimulatedServer(deployment, traits_of(deployment, cost), step_s)
        clients = Clients(server, itertools.takewhile(lambda _: self._now_s < until_s, arrivals), self._habits(seed))
        self.attempts = clients.play(longest_wait_s)
        self.batches = server.batches
        self.visits = server.visits
        if clients.is_overloaded and not workload.concurrency:
            begun = sum(each.position == 0 and each.number == 1 for each in self.attempts)
            self.attempts += first_attempts(schedule, self._inward_s, begun)

    def _habits(self, seed: int) -> Habits:
        workload = self._workload
        timing = self._workload.timing
        round_trip_s = float(self._overhead_s.mean()) + 1e-6
        habits = Habits(users=workload.concurrency, round_trip_s=round_trip_s, patience=workload.patience, seed=seed)
        if not workload.concurrency:
            habits = habits._replace(last_turn_s=timing.duration_s + timing.cooldown_s + self._inward_s)
        if workload.patience:
            # Patient users are played to the end, so that a setting that is too slow still gets its true latency.
            window_s = self._inward_s, timing.duration_s + self._inward_s
            habits = habits._replace(timeout_s=workload.timeout_s, window_s=window_s)
        return habits
