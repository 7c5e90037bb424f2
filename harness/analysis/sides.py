"""Ways in which the targets of a comparison were not measured alike."""

from collections.abc import Iterator

from harness.results.records import Manifest, TargetInfo, TrialInfo
from harness.results.summary import Problem


def origin_problems(target: TargetInfo, manifest: Manifest) -> Iterator[Problem]:
    if not target.origin:
        return
    cause = f"it was measured apart, on {target.origin.created}"
    yield Problem("stored_side", f"{cause}, so no interval covers a change in the machine since")
    others = [
        each.origin.machine if each.origin else manifest.machine for each in manifest.targets if each is not target
    ]
    theirs, ours = target.origin.machine, next(iter(others), {})
    if differences := [f"{key} {theirs.get(key)}, not {ours[key]}" for key in ours if theirs.get(key) != ours[key]]:
        cause = f"it was measured on another machine ({'; '.join(differences)})"
        yield Problem("other_machine", f"{cause}: take the comparison as advice, or measure both here")


def unlike_sides(candidate: TrialInfo, baseline: TrialInfo) -> Iterator[Problem]:
    pairs = {key: (getattr(candidate, key), getattr(baseline, key)) for key in ("model", "device", "attention", "api")}
    unlike = [
        f"its {key} is {own}, and the baseline's {other}"
        for key, (own, other) in pairs.items()
        if own and other and own != other
    ]
    if unlike:
        yield Problem("unlike_sides", f"{'; '.join(unlike)}: check that this is meant")
