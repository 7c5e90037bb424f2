"""The interface between a study and the runner."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, TypeVar

from harness.analysis.digest import Digest
from harness.analysis.summary import EvidenceByResult, add_comparisons, check_slos, conclude, describe, gather_evidence
from harness.endpoints.target import Target
from harness.settings import Plan
from harness.store.manifest import Manifest, TargetInfo
from harness.store.records import Role
from harness.store.summary import Summary
from harness.studies.predictions import add_predictions
from harness.studies.replica_needs import losses_in
from harness.traffic.rows import RequestClass, Vocabulary
from harness.traffic.slices import Bursts, Slicing
from harness.traffic.workload import Workload

ResultT = TypeVar("ResultT")


class Looks(NamedTuple):
    """Lets a hold of several rounds end as soon as its question is answered."""

    round_s: float
    rounds: Sequence[int]
    """The rounds after which it may end. It does end after the last."""
    delay_s: float
    """How long after a round its look comes, unless requests turn out to take longer."""
    is_answered: Callable[[Digest], bool]


@dataclass(frozen=True)
class PlannedTrial:
    title: str
    """How the progress display names it, such as "round 2/5"."""
    target: Target
    workload: Workload
    role: Role
    round: int = 0
    turns: Slicing | Bursts | None = None
    """If set, the trials of one yield take turns, piece by piece."""
    restart: bool = False
    """Whether the target's server should be a new process."""
    drains: bool = True
    """Whether to wait for the replies that are not measured, so that the next trial finds the server empty."""
    seed: int | None = None
    """The seed of a hold's schedule, if it is not the plan's."""
    looks: Looks | None = None
    burst_streams: int | None = None
    """The most streams that the target ran at once in the bursts that sized the run."""
    kept_replies: int = 0

    @property
    def classes(self) -> list[RequestClass]:
        """A burst has new prompts of its own lengths, whatever file the traffic's come from."""
        classes = self.workload.classes
        return [each._replace(prompts=None) for each in classes] if self.role == "bursts" else classes

    def renewed(self) -> "PlannedTrial":
        return replace(self, restart=True)


Script = Generator[Sequence[PlannedTrial], Sequence[Digest], ResultT]
"""A study's procedure, written as a generator: it yields trials, and receives their digests in the same order.

The runner plays the trials of one yield in order, or in turns.
"""


class Requirements(NamedTuple):
    """What the runner must check and set up before the first trial."""

    plan: Plan
    targets: Sequence[Target]
    classes: Sequence[RequestClass]
    vocabulary: Vocabulary


class Judgement(NamedTuple):
    summary: Summary
    evidence: EvidenceByResult


class Observer:
    """A study's only contact with the outside while it runs. This base class ignores it all."""

    def say(self, text: str) -> None:
        pass

    def announce(self, trials: Sequence[PlannedTrial], targets: Sequence[TargetInfo]) -> None:
        """These trials are played next. `targets` are all of the run's."""

    def expect(self, workloads: Sequence[Workload]) -> None:
        """Announce the trials that are known to come next, for an estimate of the time left."""

    def limit(self, load_left_s: float) -> None:
        """Announce the most time that the rest of the study may spend under load."""

    def now_s(self) -> float:
        """The time, which a study may report but never bases a decision on."""
        return 0


class Study:
    can_resume: ClassVar[bool] = False
    """Whether its trials stand alone, so that a run that was stopped can go on in the same folder."""

    def __init__(
        self,
        manifest: Manifest,
        script: Script[None] | None = None,
        requirements: Requirements | None = None,
        stored: Sequence[Digest] = (),
    ) -> None:
        """A study made from a manifest alone asks for no trials, and can judge those of a results folder.

        The script adds to the manifest what it settles along the way. `stored` are trials taken from earlier runs.
        """
        self.manifest = manifest
        self.requirements = requirements
        self.stored = stored
        self._script = script
        self._waiting_for: Sequence[PlannedTrial] | None = None
        self._digests_used = len(stored)

    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        """Read the user's files, and check all that can be checked without a server."""
        raise NotImplementedError

    def next(self, digests: Sequence[Digest]) -> Sequence[PlannedTrial]:
        """The trials to play next, or none once the study is done.

        `digests` holds `stored`, followed by the digest of every trial asked for so far.
        """
        if self._script is None:
            return []
        try:
            if self._waiting_for is None:
                self._waiting_for = next(self._script)
            while len(fresh := digests[self._digests_used :]) >= (count := len(self._waiting_for)):
                self._digests_used += count
                self._waiting_for = self._script.send(fresh[:count])
        except StopIteration:
            self._script = None
            return []
        return self._waiting_for[len(fresh) :]

    def can_judge(self, digests: Sequence[Digest]) -> bool:
        """A run that ended during its probes can still report the peaks that they found."""
        has_peak = any(each.info.role == "probe" and each.peak_rps for each in digests)
        has_curve = any(each.info.role == "bursts" and each.info.round for each in digests)
        return (
            bool(gather_evidence(self.manifest, digests)) or has_curve or (has_peak and bool(self.manifest.ended_early))
        )

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        """By default, describe each target, check any SLO, and compare and rank the targets."""
        manifest = self.manifest
        summary = describe(manifest, digests, evidence := gather_evidence(manifest, digests))
        summary.checks = check_slos(manifest, manifest.targets, evidence)
        add_comparisons(summary, manifest, digests, evidence, rank=True)
        add_predictions(summary, manifest, evidence)
        summary.one_lost = list(losses_in(summary, manifest.question, digests))
        conclude(summary, manifest, digests)
        return Judgement(summary, evidence)
