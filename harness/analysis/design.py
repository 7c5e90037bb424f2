"""Describes how a run used its time, and what its confidence intervals cover."""

from collections import Counter
from collections.abc import Iterator, Sequence

from harness.analysis.digest import Digest
from harness.analysis.pairing import DRIFT_SD, PROCESS_SD
from harness.store.records import Manifest
from harness.store.summary import TimeUse


def time_use(manifest: Manifest, digests: Sequence[Digest]) -> TimeUse:
    live = [each for each in digests if not each.info.is_stored]
    slices: Counter[str] = Counter()
    for each in live:
        if each.info.role != "bursts":
            slices[each.info.target] += len(each.info.slices)
    return TimeUse(
        kind="interleaved" if slices.total() else "fresh" if manifest.design.order == "fresh" else "blocked",
        slices=max(slices.values(), default=0),
        starts=len({(each.info.target, each.info.start) for each in live if each.info.start}),
        stopped_by=manifest.stopped_by,
        load_s=round(sum(each.info.load_s or 0 for each in live), 3),
        budget_s=manifest.design.budget_s,
        caveats=list(_caveats(manifest, [each for each in live if each.info.role in ("measured", "sliced")])),
    )


def _caveats(manifest: Manifest, timed: Sequence[Digest]) -> Iterator[str]:
    if differences := {key: None for each in manifest.targets for key in each.request_differences(manifest.targets[0])}:
        yield f"The targets were sent different requests: they differ in {', '.join(differences)}."
    if any(each.info.slices for each in timed):
        yield "Latencies and ratios come from all of the traffic, and their causes from the unbroken part of it."
    if len(manifest.targets) > 1 and not manifest.question.finds_rate:
        yield f"Each ratio's interval allows for processes of the same code differing in speed by {PROCESS_SD:.0%}."
        if any(each.origin for each in manifest.targets):
            yield f"It also allows for the machine's speed differing by {DRIFT_SD:.0%} from one run to another."
    elif len({each.info.start for each in timed}) < len(timed):
        remedy = " (see --fresh)" if any(each.info.start for each in timed) else ""
        yield f"The intervals leave out how a new process of the same server would differ{remedy}."
