"""The traffic of checked requests: the lengths, models and tenants of real requests, with prompts of our own."""

from dataclasses import dataclass

import numpy as np

from harness.traffic.profile import RowProfile
from harness.traffic.schedule import Lengths


@dataclass(frozen=True, kw_only=True)
class CheckProfile(RowProfile):
    """Each row keeps its item, which says which checked request it is."""

    def draw_lengths(self, requests: int, inputs: int, rng: np.random.Generator) -> Lengths:
        return self.rows.take(np.arange(requests).repeat(inputs) % len(self.rows.item))
