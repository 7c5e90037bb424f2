"""Finds replies that loop, or that are the same for different prompts, from the fingerprints of ordinary traffic.

Neither is a fault in itself: a mock always says one thing, and random weights or forced lengths end in loops. So each
is counted only against replies that should be like them. Those are the target's own under light load, since the load
that a request meets does not depend on its prompt, or those of another target for the same work.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.fleet.load import Load
from harness.stats.counts import chance_of_so_few
from harness.store.records import CHECKING
from harness.store.replies import Degenerate, DegenerateKind

RISK = 1e-4
MIN_COUNT, MIN_FRACTION, MIN_OTHERS = 5, 0.02, 2
GROSS = 5
"""They must be this many times as frequent as among the others."""
LOADS = tuple(2**power for power in range(10))
SENT_TOGETHER_S = 0.001
OPENING_TOKENS = 16
"""Replies of this length or more show a loop at their start equally well."""
ALIKE_FRACTION, UNLIKE_FRACTION = 0.2, 0.9
"""The share of one side's replies that it takes, if both sides are the same model asked in the same way, and if not."""
VARIED_FRACTION = 0.1
SENDER = ["model", "tenant", "is_logged"]
COLUMNS = ["checksum", "loop", "kind", "length_class", "is_later_turn", "prompt_tokens", "output_tokens", "in_flight"]


def fingerprints_of(trials: Sequence[Digest]) -> pd.DataFrame:
    """A row for each reply with a text. The times of slices overlap, so their load is not known."""
    usable = [each for each in trials if each.info.role not in CHECKING]
    whole = [each for each in usable if each.info.role == "bursts" or not each.info.slices]
    tables = [_fingerprints_in(each) for each in whole if each.records.checksum.notna().any()]
    if not tables:
        return pd.DataFrame(columns=COLUMNS + SENDER)
    early = max((each.info.early_replies for each in whole), key=len)
    rows = [
        (each.fingerprint.checksum, each.fingerprint.loop, "early", each.length_class, False, 1, each.output_tokens, 1)
        for each in early
    ]
    return pd.concat([*tables, pd.DataFrame(rows, columns=COLUMNS)] if rows else tables, ignore_index=True)


def _fingerprints_in(trial: Digest) -> pd.DataFrame:
    records, slices = trial.records, trial.info.slices
    if slices:
        sizes = np.array([each.burst.requests if each.burst else 0 for each in slices])
        in_flight = sizes[np.searchsorted([each.start_s for each in slices], records.due_s, "right") - 1]
    else:
        load = Load.in_flight(records)
        just_after_s = np.minimum(records.sent_s + SENT_TOGETHER_S, records.ended_s)
        in_flight = np.maximum(load.before(records.sent_s) + 1, load.before(just_after_s))
    table = records[["checksum", "loop", "length_class", "model"]].assign(
        tenant=records.tenant.fillna(""),
        is_logged=records.requested_prompt_tokens.isna() & records.outline.isna(),
        kind="bursts" if slices else "traffic",
        is_later_turn=records.turn.fillna(1) > 1,
        prompt_tokens=records.requested_prompt_tokens.fillna(1),
        output_tokens=records.requested_output_tokens.fillna(1),
        in_flight=in_flight,
    )
    return table.loc[records.checksum.notna(), COLUMNS + SENDER]


def under_load(replies: pd.DataFrame) -> Degenerate | None:
    """Bursts and early replies have other lengths than the rest, so only the start of those is compared.

    So it is for logged requests: a busy moment of a log may be one client's, whose replies are rightly alike.
    """
    traffic = replies[(replies.kind == "traffic") & replies.is_logged.eq(False)]
    by_opening = [
        replies.kind == "bursts",
        replies.length_class,
        replies.is_later_turn,
        replies.output_tokens.clip(upper=OPENING_TOKENS),
    ]
    by_lengths: list[Any] = [
        traffic.length_class,
        traffic.model,
        traffic.tenant,
        traffic.is_later_turn,
        np.log2(traffic.output_tokens.astype(float).clip(lower=1)) // 1,
        np.log2(traffic.prompt_tokens.astype(float).clip(lower=1)) // 2,
    ]
    found = [
        *_load_contrasts(
            "looping", _has_commonest(replies.checksum.where(replies.loop == "start")), replies, by_opening
        ),
        *_load_contrasts("looping", traffic.loop.notna(), traffic, by_lengths),
        *_load_contrasts("same", _has_commonest(traffic.checksum), traffic, by_lengths),
    ]
    return max(found, key=lambda each: each.count / each.of - each.other_count / each.other_of, default=None)


def _has_commonest(checksums: "pd.Series[float]") -> "pd.Series[bool]":
    return checksums.isin(checksums.value_counts().index[:1])


def _load_contrasts(
    kind: DegenerateKind, is_marked: "pd.Series[bool]", replies: pd.DataFrame, strata: Sequence[Any]
) -> Iterator[Degenerate]:
    """Try each load as the line between light and heavy. Only replies of one stratum are compared."""
    if is_marked.sum() < MIN_COUNT or is_marked.all():
        return
    stratum = is_marked.groupby(list(strata)).ngroup().to_numpy()
    marked = is_marked.to_numpy(bool)
    for load in LOADS:
        is_light = (replies.in_flight <= load).to_numpy(bool)
        parts = [is_light, is_light & marked, ~is_light, ~is_light & marked]
        counts = np.array([np.bincount(stratum, weights=part) for part in parts], dtype=int)
        light, light_marked, heavy, heavy_marked = counts[:, (counts[0] > 0) & (counts[2] > 0)]
        if light.sum() < MIN_OTHERS or heavy_marked.sum() < max(MIN_COUNT, MIN_FRACTION * heavy.sum()):
            continue
        if GROSS * light_marked.sum() > (light * heavy_marked / heavy).sum():
            continue
        if chance_of_so_few(light_marked, light, heavy_marked, heavy) < RISK:
            yield Degenerate(
                kind=kind,
                count=int(heavy_marked.sum()),
                of=int(heavy.sum()),
                other_count=int(light_marked.sum()),
                other_of=int(light.sum()),
                above_in_flight=load,
            )


def on_one_side(own: pd.DataFrame, other: pd.DataFrame, other_target: str, are_alike: bool) -> Degenerate | None:
    """The other side must be seen to vary its replies. If it does not, both may be mocks."""
    for kind in ("traffic", "bursts"):
        ours, theirs = own[own.kind == kind], other[other.kind == kind]
        if ours.empty or not _is_varied(theirs):
            continue
        is_looping = [each.loop == "start" for each in (ours, theirs)]
        is_same = [_has_commonest(each.checksum) for each in (ours, theirs)]
        features: dict[DegenerateKind, list[pd.Series[bool]]] = {"looping": is_looping, "same": is_same}
        for name, (marked, other_marked) in features.items():
            count, other_count = int(marked.sum()), int(other_marked.sum())
            is_frequent = count >= max(MIN_COUNT, (ALIKE_FRACTION if are_alike else UNLIKE_FRACTION) * len(ours))
            is_gross = marked.mean() >= GROSS * other_marked.mean()
            if is_frequent and is_gross and chance_of_so_few([other_count], [len(theirs)], [count], [len(ours)]) < RISK:
                return Degenerate(
                    kind=name,
                    count=count,
                    of=len(ours),
                    other_count=other_count,
                    other_of=len(theirs),
                    other_target=other_target,
                )
    return None


def _is_varied(replies: pd.DataFrame) -> bool:
    """A mock's replies differ only by their length, so those of one length are compared."""
    comparable = replies.duplicated("output_tokens").sum()
    repeated = replies.duplicated(["output_tokens", "checksum"]).sum()
    return bool(comparable >= MIN_COUNT and repeated <= VARIED_FRACTION * comparable)
