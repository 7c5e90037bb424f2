"""A model that only sleeps, for a time given by a formula: the known truth for queueing experiments."""

import time
from collections.abc import Sequence

from targets.models.options import SyntheticOptions
from targets.models.words import VOCABULARY_SIZE
from targets.scheduling.work import ModelTraits, Output, Row


class Synthetic:
    traits = ModelTraits(
        autoregressive=False, max_context_tokens=131_072, vocabulary_size=VOCABULARY_SIZE, device="cpu"
    )

    def __init__(self, options: SyntheticOptions) -> None:
        self._options = options

    def run(self, rows: Sequence[Row]) -> list[Output]:
        options = self._options
        if cost_ms := options.fixed_ms + options.per_item_ms * len(rows) ** options.exponent:
            time.sleep(cost_ms / 1000)
        return [Output(row.job.key, [0] * row.job.max_tokens) for row in rows if row.job]
