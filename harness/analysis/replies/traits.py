"""What the wrong replies have in common, by the batch log and the records."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.replies.outcomes import Outcome
from harness.stats.counts import chance_of_so_few
from harness.store.replies import Trait

RISK = 0.01
MOST = 0.8


def traits_of(outcomes: Sequence[Outcome], trials: Sequence[Digest]) -> list[Trait]:
    """The most telling come first."""
    facts = pd.concat(map(_facts_in, trials), keys=range(len(trials)))
    facts = facts.loc[[(each.request.trial, each.request.row) for each in outcomes]]
    is_wrong = np.array([each.status == "wrong" for each in outcomes])
    wrong_count, right_count = int(is_wrong.sum()), int((~is_wrong).sum())
    found = []
    for description, has_it in _candidates(facts, facts[is_wrong]):
        trait = Trait(description=description, wrong=int(has_it[is_wrong].sum()), right=int(has_it[~is_wrong].sum()))
        chance = chance_of_so_few([trait.right], [right_count], [trait.wrong], [wrong_count])
        if trait.wrong >= MOST * wrong_count and chance < RISK:
            found.append((chance, trait))
    return [trait for _, trait in sorted(found, key=lambda each: each[0])]


def _candidates(facts: pd.DataFrame, wrong: pd.DataFrame) -> Iterator[tuple[str, "pd.Series[bool]"]]:
    yield "were preempted", facts.was_preempted.eq(True)
    yield "ran in a batch with padding", facts.had_padding.eq(True)
    yield "hit the prefix cache", facts.cached_tokens > 0
    if wrong.largest_batch.notna().all():
        size = wrong.largest_batch.min()
        yield f"ran in a batch of {size:.0f} or more", facts.largest_batch >= size
    if wrong.prompt_tokens.notna().all():
        shortest, longest = wrong.prompt_tokens.min(), wrong.prompt_tokens.max()
        yield f"had {shortest:,.0f} or more prompt tokens", facts.prompt_tokens >= shortest
        yield f"had at most {longest:,.0f} prompt tokens", facts.prompt_tokens <= longest
    for replica in wrong.replica.dropna().unique():
        yield f"were served by {replica}", facts.replica == replica


def _facts_in(trial: Digest) -> pd.DataFrame:
    records = trial.records
    facts = records[["prompt_tokens", "cached_tokens"]].assign(replica=records.replica.fillna(records.address))
    return facts.join(_batch_facts_in(trial))


def _batch_facts_in(trial: Digest) -> pd.DataFrame:
    """A request was preempted if it is missing from its worker's next batch, which preempted some, and comes back."""
    pairs = list(trial.batch_members()) if trial.batches is not None and len(trial.batches) else []
    if trial.batches is None or not pairs:
        return pd.DataFrame(columns=["largest_batch", "had_padding", "was_preempted"], dtype=float)
    batches = trial.batches.reset_index(drop=True)
    by_worker = batches.assign(number=batches.index).groupby("worker")
    next_batch = by_worker.number.shift(-1).to_numpy()
    next_preempts = (by_worker.preemptions.shift(-1) > 0).to_numpy(bool)
    has_padding = (batches.computed_tokens > batches.useful_tokens).to_numpy(bool)
    numbers, rows = np.concatenate(pairs, axis=1)
    own_next_batch = pd.Series(numbers).groupby(rows).shift(-1).to_numpy()
    steps = pd.DataFrame(
        {
            "largest_batch": trial.batch_sizes[numbers],
            "had_padding": has_padding[numbers],
            "was_preempted": next_preempts[numbers] & (own_next_batch > next_batch[numbers]),
        }
    )
    return steps.groupby(rows).max()
