"""Checks that load does not change a target's replies: checked requests under load, then the doubtful ones alone.

They have trials of their own, so they move no figure of the user's traffic. They take their lengths from a hold of
that traffic, and keep as many in flight as its busiest moments did.
"""

import math
from collections.abc import Sequence

import numpy as np

from harness.analysis.digest import Digest, trials_of
from harness.analysis.fleet.load import Load
from harness.analysis.replies import speaks_no_language, verified
from harness.analysis.replies.outcomes import Verification
from harness.analysis.verdicts.clauses import RISK
from harness.analysis.verdicts.reply_checks import allowed_wrong_fraction, wrong_rate_check
from harness.plan.design import CHECKS_IN_A_ROUND, LONGEST_REPLY_ALONE_TOKENS, SCREENED
from harness.stats.intervals import requests_needed
from harness.store.records import Role
from harness.store.summary import Check
from harness.studies.experiment import Experiment
from harness.studies.study import PlannedTrial, Script
from harness.traffic.check_profile import CheckProfile
from harness.traffic.profile import ProfileSettings
from harness.traffic.rows import Checks, RequestClass
from harness.traffic.schedule import LengthOverrides, Lengths
from harness.traffic.timing import MAX_DURATION_S, Timing
from harness.traffic.workload import Workload

MAX_ROUNDS, MAX_GROWTH, SPARE = 4, 2, 1.1
"""A later round has at most `MAX_GROWTH` times the requests of the first."""
MAX_IN_FLIGHT, BUSY_QUANTILE = 256, 0.99
ENOUGH_WRONG = 10
"""These show what the wrong replies share, so a check that has failed need find no more."""
LISTS_AT_ONCE, HOPELESS = 3, 12
"""So many doubtful lists are sent alone between looks, since a gross fault is proven long before all have been.

Once `HOPELESS` have failed alone too, with none answered rightly, no more are tried.
"""


def verify(experiment: Experiment, trial: PlannedTrial, hold: Digest) -> Script[None]:
    """`trial` and `hold` are of the same target and profile."""
    if not _is_wanted(experiment, hold):
        return
    verifier = _Verifier(experiment, trial, hold)
    yield from verifier.screen()
    if not verifier.verification().answers_alone:
        return
    needed = requests_needed(0, allowed_wrong_fraction(experiment.manifest.question), RISK) or 0
    first_count = count = max(CHECKS_IN_A_ROUND, math.ceil(SPARE * needed), verifier.in_flight)
    for _ in range(MAX_ROUNDS):
        if not verifier.may_go_on:
            return
        yield from verifier.send_under_load(count)
        yield from verifier.resend_alone()
        check = verifier.check()
        if check.verdict != "inconclusive" or not check.can_pass:
            return
        lacking = (check.needed_requests or math.inf) - len(verifier.verification().judged)
        count = math.ceil(min(max(CHECKS_IN_A_ROUND, verifier.in_flight, SPARE * lacking), MAX_GROWTH * first_count))


def _is_wanted(experiment: Experiment, hold: Digest) -> bool:
    """Unasked, a gate needs the baseline's replies only to tell how far its numbers depend on the batch."""
    info, manifest = hold.info, experiment.manifest
    if not manifest.design.verifies or hold.crashed or hold.succeeded.empty or speaks_no_language(info):
        return False
    if any(each.info.role == "alone" for each in trials_of(experiment.digests, info.target, info.profile)):
        return False
    is_baseline = info.target == manifest.targets[0].label
    return manifest.question.verifies or not is_baseline or bool(hold.records.requested_output_tokens.isna().all())


class _Verifier:
    def __init__(self, experiment: Experiment, trial: PlannedTrial, hold: Digest) -> None:
        self._experiment, self._trial, self._hold = experiment, trial, hold
        manifest = experiment.manifest
        # A later run must not find its prompts in the server's cache.
        key = f"{manifest.created} {hold.info.seed} {hold.info.target} {hold.info.profile}"
        source = Checks(key, keeps_text=manifest.question.verifies)
        self._classes, self._lengths = _like_requests_of(hold, trial.workload.classes, source)
        self._sent = SCREENED
        curve = manifest.design.curves.get(hold.info.profile)
        largest_burst = max(each.requests for each in curve.bursts) if curve else 1
        if curve:
            largest_burst = curve.largest_burst.get(hold.info.target, largest_burst)
        self.in_flight = min(MAX_IN_FLIGHT, max(largest_burst, _busiest(hold)))

    @property
    def may_go_on(self) -> bool:
        return self._left_s > 0

    @property
    def _left_s(self) -> float:
        """Only the user's own budget limits the check."""
        return self._experiment.left_s if self._experiment.inputs.plan.budget_s else MAX_DURATION_S

    def verification(self) -> Verification:
        info = self._hold.info
        trials = trials_of(self._experiment.digests, info.target, info.profile)
        return Verification(trials, self._experiment.manifest.question.max_distance)

    def check(self) -> Check:
        return wrong_rate_check(verified(self.verification(), self._hold.info), self._experiment.manifest.question)

    def screen(self) -> Script[None]:
        """A request alone shows whether the model can be checked at all. If it fails, a few more get their chance."""
        for numbers in (range(1), range(1, SCREENED)):
            if self.may_go_on and not self.verification().answers_alone:
                yield from self._send("alone", [number * Checks.WORDINGS for number in numbers])

    def send_under_load(self, count: int) -> Script[None]:
        numbers = range(self._sent, self._sent + count)
        self._sent += count
        yield from self._send("checked", [number * Checks.WORDINGS for number in numbers])

    def resend_alone(self) -> Script[None]:
        while self.may_go_on:
            verification = self.verification()
            wrong = sum(each.status == "wrong" for each in verification.judged)
            if wrong >= ENOUGH_WRONG and self.check().verdict == "fail":
                return
            still_open = [each for each in verification.outcomes if each.status == "open"]
            unchecked = sum(each.status == "unchecked" for each in verification.outcomes)
            if not still_open or (unchecked >= HOPELESS and not verification.judged):
                return
            chosen = still_open[:LISTS_AT_ONCE] if still_open[0].request.words else still_open
            items = [each.request.number * Checks.WORDINGS + each.next_wording for each in chosen]
            alone = yield from self._send("alone", items)
            if len(alone.records) < len(items):
                return

    def _send(self, role: Role, items: Sequence[int]) -> Script[Digest]:
        numbers = np.array(items) // Checks.WORDINGS
        rows = self._lengths.take(numbers % len(self._lengths.item))
        outputs = rows.output_tokens.clip(max=LONGEST_REPLY_ALONE_TOKENS) if role == "alone" else rows.output_tokens
        source = CheckProfile(
            own_classes=self._classes,
            warnings=[],
            settings=ProfileSettings(),
            rows=Lengths(rows.prompt_tokens, outputs, rows.length_class, np.array(items)),
        )
        traffic = self._trial.workload
        workload = Workload(
            name=traffic.name,
            source=source,
            overrides=LengthOverrides(),
            timing=Timing(0, self._left_s, 0),
            concurrency=1 if role == "alone" else self.in_flight,
            requests=len(items),
            inputs_per_request=traffic.inputs_per_request,
            timeout_s=traffic.timeout_s,
        )
        title = "replies alone" if role == "alone" else "replies under load"
        [digest] = yield from self._experiment.play(PlannedTrial(title, self._trial.target, workload, role, 1))
        return digest


def _busiest(hold: Digest) -> int:
    others = Load.in_flight(hold.records).before(hold.records.sent_s)
    return hold.info.concurrency or math.ceil(np.quantile(others, BUSY_QUANTILE)) + 1


def _like_requests_of(
    hold: Digest, classes: Sequence[RequestClass], source: Checks
) -> tuple[list[RequestClass], Lengths]:
    """The hold's successes in random order. Their lengths are the real ones, even of logged bodies and later turns."""
    requests = hold.succeeded.sample(frac=1, random_state=0)
    inputs = hold.info.inputs_per_request
    prompt_tokens = requests.requested_prompt_tokens.fillna(requests.prompt_tokens).fillna(inputs) // inputs
    output_tokens = requests.requested_output_tokens.fillna(requests.tokens).fillna(inputs) // inputs
    numbers = np.zeros(len(requests), np.int64)
    for number, each in enumerate(classes):
        is_own = requests.length_class == each.name
        if each.model:
            is_own &= requests.model == each.model
        if each.tenant:
            is_own &= requests.tenant == each.tenant.name
        numbers[is_own] = number
    prompts, outputs = (each.clip(lower=1).to_numpy(np.int64) for each in (prompt_tokens, output_tokens))
    return [each._replace(prompts=source) for each in classes], Lengths(prompts, outputs, numbers, numbers)
