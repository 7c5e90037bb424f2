"""What `bench tune` stores of its simulation. Nothing here was measured, but for the cost model's data."""

from typing import Literal

from msgspec import Struct

TERMS = ("step", "sequence", "prefill", "prompt_token", "context_token", "attention_pair", "wake")


class StepCost(Struct, frozen=True, kw_only=True):
    cost_ms: dict[str, float]
    """For each of `TERMS`. `prefill` is paid once by a step that computes any prompt, and `wake` by one that
    follows a rest, whose caches have gone cold."""
    exponent: float
    """Of the number of sequences."""
    batches: int
    held_out_error: float
    """The median relative error, on batches that the fit did not see."""
    fitted_up_to: dict[str, float]


class CostModel(StepCost, frozen=True, kw_only=True):
    kind: Literal["decoder", "encoder", "one-step"]
    kv_tokens: int | None
    noise: list[float]
    """Equally likely factors of a step's cost, with a mean of 1."""
    overhead_ms: list[float]
    """Equally likely times that a request spends outside the batcher."""


class Prediction(Struct, kw_only=True):
    """One setting, on the worst of the profiles for each figure."""

    target: str
    rate_rps: float | None
    """Of `figures`, in a search for the highest rate."""
    figures: dict[str, float | None]
    margin: float | None
    """The share of its limit that the tightest clause has to spare. None if it was overloaded."""
    extrapolated: bool
    """Whether its batches, at that rate, went beyond those of the calibration."""
    peak_extrapolated: bool


class Simulation(Struct, kw_only=True):
    cost: CostModel
    predictions: list[Prediction]
    """The best first."""
    simulation_s: float
