"""Describes the design that a run followed, and what its confidence intervals cover."""

from collections import Counter
from collections.abc import Iterator, Sequence

from harness.analysis.digest import Digest
from harness.analysis.sides import PROCESS_SD
from harness.store.records import DesignKind, Manifest
from harness.store.summary import Design


def describe_design(manifest: Manifest, digests: Sequence[Digest]) -> Design | None:
    question = manifest.question
    if not question.design:
        return None
    live = [each for each in digests if not each.info.is_stored]
    slices: Counter[str] = Counter()
    for each in live:
        slices[each.info.target] += len(each.info.slices)
    kind: DesignKind = "interleaved" if slices.total() else "fresh" if question.design == "fresh" else "blocked"
    return Design(
        kind=kind,
        slices=max(slices.values(), default=0),
        starts=len({(each.info.target, each.info.start) for each in live if each.info.start}),
        stopped_by=manifest.stopped_by,
        load_s=round(sum(each.info.load_s or 0 for each in live), 3),
        budget_s=question.budget_s,
        caveats=list(_caveats(manifest, kind, [each for each in live if each.info.role in ("measured", "sliced")])),
    )


def _caveats(manifest: Manifest, kind: DesignKind, timed: Sequence[Digest]) -> Iterator[str]:
    question, compares = manifest.question, len(manifest.targets) > 1 and not manifest.question.finds_rate
    shares_processes = len({(each.info.target, each.info.start) for each in timed}) < len(timed)
    if differences := {key: None for each in manifest.targets for key in each.request_differences(manifest.targets[0])}:
        yield f"The targets were sent different requests: they differ in {', '.join(differences)}."
    if kind == "interleaved":
        yield "Ratios come from the slices, and absolute figures from the unbroken trials."
    if compares and question.is_adaptive:
        yield f"Each ratio's interval allows for processes of the same code differing in speed by {PROCESS_SD:.0%}."
    if shares_processes and not (compares and question.is_adaptive):
        remedy = " (see --fresh)" if any(each.info.start for each in timed) else ""
        yield f"The intervals leave out how a new process of the same server would differ{remedy}."
    if compares and question.runs_in_blocks:
        yield "The targets could not run side by side, so the intervals leave out drift between their blocks of trials."
