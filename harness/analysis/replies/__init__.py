"""Whether a target's replies were right. It looks for gross faults, and measures no model's quality."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from harness.analysis.digest import Digest, finished, trials_of
from harness.analysis.replies.degenerate import fingerprints_of, on_one_side, under_load
from harness.analysis.replies.outcomes import Outcome, Verification
from harness.analysis.replies.traits import traits_of
from harness.analysis.verdicts.clauses import RISK, SECTIONS
from harness.stats.blocks import share
from harness.stats.intervals import Risks, proportion
from harness.store.manifest import Manifest, TargetInfo
from harness.store.records import TrialInfo
from harness.store.replies import Degenerate, Replies, WrongReply
from targets.settings import BUILT_IN

PROVING_COUNT = 3
"""Fewer wrong replies may be near ties that rounding decided, unless one holds another request's words."""
EXAMPLES, SHOWN_CHARACTERS, SHOWN_NUMBERS = 5, 300, 4


def replies_by_target(manifest: Manifest, digests: Sequence[Digest], profile: str) -> dict[str, Replies]:
    """A target is left out if it was not to be checked, and nothing was noticed."""
    trials = {each.label: finished(trials_of(digests, each.label, profile)) for each in manifest.targets}
    targets = [each for each in manifest.targets if trials[each.label]]
    degenerate = _degenerate(targets, trials)
    found = {}
    for target in targets:
        own = trials[target.label]
        if manifest.question.verifies or any(each.info.role == "alone" for each in own):
            found[target.label] = verified(Verification(own, manifest.question.max_distance), own[-1].info)
        if target.label in degenerate:
            found[target.label] = replace(found.get(target.label, Replies()), degenerate=degenerate[target.label])
    return found


def verified(verification: Verification, info: TrialInfo) -> Replies:
    judged = verification.judged
    wrong = [each for each in judged if each.status == "wrong"]
    if not (wrong or (judged and verification.tells_inputs_apart)):
        if reason := _why_unfinished(verification, info):
            return Replies(unchecked_reason=reason)
        return Replies(unchecked_reason=_why_uncheckable(verification, info), is_checkable=False)
    has_lists = {bool(each.request.words) for each in judged}
    is_wrong = np.array([each.status == "wrong" for each in judged], float)
    risks = Risks(RISK, RISK)
    exact = proportion(len(wrong), len(judged), risks)
    foreign = sum(bool(each.owner) for each in wrong)
    return Replies(
        checked=len(judged),
        wrong=len(wrong),
        failed=verification.failed,
        method="copy and numbers" if len(has_lists) > 1 else "copy" if any(has_lists) else "numbers",
        in_flight=verification.loaded[0].info.concurrency,
        low=exact.low,
        # A fault strikes a batch at a time, so the upper bound also covers how unevenly they came.
        high=share(np.array_split(is_wrong, SECTIONS), risks).high if len(judged) >= SECTIONS else exact.high,
        foreign=foreign,
        is_proven=len(wrong) >= PROVING_COUNT or foreign > 0,
        traits=traits_of(judged, verification.loaded) if wrong else [],
        examples=[_example(each) for each in sorted(wrong, key=lambda each: not each.owner)[:EXAMPLES]],
    )


def speaks_no_language(info: TrialInfo) -> bool:
    """Whether it is a decoder that comes with the reference server."""
    return info.model in BUILT_IN and info.model_kind != "encoder"


def _why_unfinished(verification: Verification, info: TrialInfo) -> str | None:
    if not verification.alone_trials and not speaks_no_language(info):
        return "the run ended before any was sent"
    if not verification.answers_alone:
        return None
    if not verification.loaded:
        return "the run ended before any was sent under load"
    return _refusal(verification.loaded)


def _refusal(trials: Sequence[Digest]) -> str | None:
    for trial in trials:
        if not trial.requests.ok.any():
            message = next(iter(trial.records.error_message.dropna()), "none was sent")
            return f"every checked request failed: {message}"
    return None


def _why_uncheckable(verification: Verification, info: TrialInfo) -> str:
    if speaks_no_language(info):
        return f"{info.model} has no trained weights, so it cannot copy a list of words"
    trials = [*verification.alone_trials, *verification.loaded]
    if refusal := _refusal(trials):
        return refusal
    if not any(each.records.reply.notna().any() for each in trials):
        return "its replies hold neither numbers with fractions, nor text that can be asked for at temperature 0"
    if any(each.records.check_words.notna().any() for each in trials):
        return "the model does not copy a list of words, even alone"
    if verification.tells_inputs_apart:
        return "its numbers change from one request to the next, even alone"
    return "different inputs get the same numbers, to within --verify-limit"


def _example(outcome: Outcome) -> WrongReply:
    request = outcome.request
    shown = _start_of_text if request.words else _start_of_numbers
    return WrongReply(
        request_id=request.id,
        reply=shown(request.reply or ""),
        right=shown(outcome.alone or request.words or ""),
        owner=outcome.owner.id if outcome.owner else None,
        distance=outcome.distance,
    )


def _start_of_text(text: str) -> str:
    return text.strip()[:SHOWN_CHARACTERS]


def _start_of_numbers(stored: str) -> str:
    numbers = [number for row in msgspec.json.decode(stored or "[]") for number in row]
    shown = ["NaN" if each is None else f"{each:.3g}" for each in numbers[:SHOWN_NUMBERS]]
    return ", ".join([*shown, "…"] if len(numbers) > SHOWN_NUMBERS else shown)


def _degenerate(targets: Sequence[TargetInfo], trials: dict[str, list[Digest]]) -> dict[str, Degenerate]:
    tables = {each.label: fingerprints_of(trials[each.label]) for each in targets}
    found = {}
    for target in targets:
        own = tables[target.label]
        if own.empty:
            continue
        contrasts = [under_load(own)]
        for other in targets:
            ours, theirs = trials[target.label], trials[other.label]
            if other is not target and _can_be_compared(ours, theirs):
                are_alike = _serves_alike(ours[0].info, theirs[0].info) and not target.request_differences(other)
                contrasts.append(on_one_side(own, tables[other.label], other.label, are_alike))
        if first := next(filter(None, contrasts), None):
            found[target.label] = first
    return found


def _can_be_compared(ours: Sequence[Digest], theirs: Sequence[Digest]) -> bool:
    """Equal prompts may rightly get equal replies, and the reference server's own models are known to babble."""
    repeats_prompts = any(each.info.first_repeat is not None for each in ours)
    is_other_model = ours[0].info.model != theirs[0].info.model
    return not (repeats_prompts or (is_other_model and speaks_no_language(ours[0].info)))


def _serves_alike(one: TrialInfo, other: TrialInfo) -> bool:
    """Servers differ in how they sample by default."""
    return (one.model, one.server, one.api) == (other.model, other.server, other.api)
