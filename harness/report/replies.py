"""What a report says of the content of replies: whether they were checked, and each wrong one beside the right one."""

from collections.abc import Iterable, Iterator
from textwrap import shorten

import msgspec

from harness.analysis.digest import Digest
from harness.report import checks, notes
from harness.report.text import MISSING, Detail, Exhibit, Row, Table
from harness.store.replies import Replies, WrongReply
from harness.store.result import Result
from harness.store.summary import NOT_DEGENERATE, WRONG_RATE, Check, Summary

QUOTED_CHARACTERS = 100
LIMITS = (
    "This finds gross faults of batching, such as swapped rows. It says nothing of the model's quality, "
    "or of a fault that also occurs alone."
)


def is_on_replies(check: Check) -> bool:
    return check.rule == NOT_DEGENERATE or check.metric == WRONG_RATE


def failures(summary: Summary) -> list[Check]:
    return [each for each in summary.checks if is_on_replies(each) and each.verdict == "fail"]


def sentences(summary: Summary, was_asked: bool) -> Iterator[str]:
    """The cause of each failure, and what is known of the other targets that were to be checked."""
    failed = {(each.target, each.profile) for each in failures(summary)}
    for check in failures(summary):
        yield _about(check.target, check.profile, summary, f"{check.reason}.")
    for result, replies in _with_replies(summary):
        if replies.is_proven and (was_asked or replies.method == "numbers"):
            yield _example_in_words(replies.examples[0])
        elif replies.is_proven:
            yield "Only the listed words of those replies were stored. To read them whole, give --verify."
        if (result.target, result.profile) in failed or replies.degenerate:
            continue
        text = _about(result.target, result.profile, summary, _state_in_words(replies))
        yield text if was_asked or replies.wrong else Detail(text)


def _about(target: str, profile: str, summary: Summary, text: str) -> str:
    subject = notes.subject_of(target, profile, summary)
    return f"For {subject}, {text}" if subject else text[0].upper() + text[1:]


def _state_in_words(replies: Replies) -> str:
    if not replies.checked:
        return f"the replies are unchecked, as {replies.unchecked_reason}."
    counts = f"{replies.wrong:,} of {replies.checked:,} checked replies were wrong with {replies.in_flight} in flight"
    doubt = ", which rounding may explain" if replies.wrong and not replies.is_proven else ""
    if replies.failed:
        doubt += f", and {replies.failed:,} more got an error"
    return f"{counts}{doubt}: under {checks.figure(replies.high, 'fraction')} have a gross fault of batching."


def _example_in_words(example: WrongReply) -> str:
    wrong, right = (shorten(each, QUOTED_CHARACTERS, placeholder=" …") for each in (example.reply, example.right))
    owner = f", which belongs to {example.owner}," if example.owner else ""
    return f"The request {example.request_id} got “{wrong}”{owner} in place of “{right}”."


def _with_replies(summary: Summary) -> list[tuple[Result, Replies]]:
    return [(each, each.replies) for each in summary.results if each.replies]


def exhibits(summary: Summary) -> Iterator[Exhibit]:
    for result, replies in _with_replies(summary):
        if not replies.checked:
            continue
        shared = [
            f"{each.wrong} of the {replies.wrong} wrong ones {each.description}, "
            f"against {each.right} of the {replies.checked - replies.wrong} right ones."
            for each in replies.traits
        ]
        tables = [Table.of([_counts_row(replies)]), Table.of(map(_example_row, replies.examples))]
        yield Exhibit(f"Checked replies of {result.target} on {result.profile}", tables, [*shared, LIMITS])


def _counts_row(replies: Replies) -> Row:
    return {
        "method": replies.method or MISSING,
        "in flight": f"{replies.in_flight:,}",
        "checked": f"{replies.checked:,}",
        "wrong": f"{replies.wrong:,}",
        "failed": f"{replies.failed:,}",
        "another\nrequest's": f"{replies.foreign:,}",
        "wrong rate\nat least": checks.figure(replies.low, "fraction"),
        "wrong rate\nat most": checks.figure(replies.high, "fraction"),
    }


def _example_row(example: WrongReply) -> Row:
    return {
        "request": example.request_id,
        "distance": MISSING if example.distance is None else f"{example.distance:.3g}",
        "belongs to": example.owner or MISSING,
        "under load": example.reply or "(nothing)",
        "right reply": example.right,
    }


def kept_as_json_lines(trials: Iterable[Digest]) -> bytes:
    """The sample of `--keep-replies`."""
    rows = []
    for trial in trials:
        records = trial.records
        kept = records[records.reply.notna() & records.check_number.isna()]
        for request_id, reply in zip(kept.id, kept.reply, strict=True):
            rows.append({"target": trial.info.target, "profile": trial.info.profile, "id": request_id, "reply": reply})
    return msgspec.json.Encoder().encode_lines(rows)
