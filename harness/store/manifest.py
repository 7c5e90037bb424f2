"""The shape of `manifest.json`: what a run was asked, how it was designed, and what it simulated."""

from typing import Any, Literal

from msgspec import Struct

from harness.apis.secrets import without_secret_values
from harness.traffic.timing import Burst

FORMAT = 2
MAX_DISTANCE = 0.005
"""How far a reply's numbers may move under load. Rounding in bfloat16 moves an embedding a hundred times less."""


class Origin(Struct, frozen=True):
    """The run that a gate's stored side came from."""

    created: str
    machine: dict[str, Any]


class TargetInfo(Struct, kw_only=True):
    label: str
    settings: dict[str, Any]
    origin: Origin | None = None
    request: dict[str, bool | str] | None = None
    """The settings that shape its requests, mostly as hashes. It is None in a folder of release 1.0."""
    cost_per_hour: float | None = None
    start: str | None = None
    """A hash of how a target file starts its server, without its secrets. It is None in older folders."""

    def __post_init__(self) -> None:
        self.settings = without_secret_values(self.settings)  # Release 1.0 stored them, and they must not be shown.

    def request_differences(self, other: "TargetInfo") -> list[str]:
        """The settings in which the two targets' requests are known to differ."""
        if self.request is None or other.request is None:
            return []
        return [key for key in self.request | other.request if self.request.get(key) != other.request.get(key)]

    @property
    def modes(self) -> list[str]:
        """The reference server's batching modes. The list is empty for an external server."""
        if "url" in self.settings:
            return []
        return sorted({str(value) for key, value in self.settings.items() if key.rpartition(".")[2] == "mode"})


class ProfileInfo(Struct, kw_only=True):
    name: str
    settings: dict[str, Any]
    point: dict[str, Any] | None = None
    """In a sweep, the values of the swept settings."""
    load: float | None = None
    """The fraction of a target's peak throughput that gave the profile its rate, if one did."""


class Question(Struct, frozen=True, kw_only=True):
    """What the user asks of the targets."""

    slos: dict[str, list[str]] = {}
    """The clauses of each profile. Every profile of the run is a key."""
    finds_rate: bool = False
    slo_window_s: float | None = None
    """If set, the SLO must also hold in each part of a trial that is this long."""
    on_inconclusive: Literal["pass", "fail"] | None = None
    max_rate_rps: float | None = None
    launch_rate_rps: float | None = None
    verifies: bool = False
    """Whether the user asked for the replies to be checked. A gate may check them unasked."""
    wrong_rate: str | None = None
    """The user's clause or tolerance on wrong replies. It is judged apart from those in `slos`."""
    max_distance: float = MAX_DISTANCE


class CurveDesign(Struct, frozen=True, kw_only=True):
    bursts: list[Burst]
    streams: bool
    """Whether the replies show single steps. If not, the curve is that of whole calls."""
    largest_burst: dict[str, int] = {}
    """A target that is named here is not sent larger bursts."""


Order = Literal["together", "one_at_a_time", "fresh"]
StoppedBy = Literal["decided", "budget", "rounds"]


class Design(Struct, frozen=True, kw_only=True):
    """How a run measures and judges. It is chosen once, before the measured load."""

    order: Order = "together"
    """Whether the targets are up at the same time, or one must stop or pause for another, or each trial starts one."""
    looks: tuple[int, ...] = (1,)
    """The rounds after which a verdict may be given. No round follows the last."""
    first_pass: int = 5
    """The first round after which an SLO can pass, unless a limit ends the run before."""
    limit: Literal["budget", "rounds"] = "rounds"
    """The flag that would give the run more time."""
    budget_s: float | None = None
    round_s: float = 0
    """The time for one round of slices and bursts, over all targets."""
    may_slice: bool = False
    verifies: bool = False
    """Whether each target's replies are checked, after its first hold."""
    restart_rounds: tuple[int, ...] = ()
    """The rounds that begin with a new process of each target that restarts quickly."""
    curves: dict[str, CurveDesign] = {}
    tolerances: dict[str, list[str]] = {}
    """What a gate checks on each profile."""
    not_gated: dict[str, str] = {}
    """The default tolerances that cannot apply, each with the cause."""
    predicted_rps: dict[str, dict[str, float]] = {}
    """The capacity that was predicted before a search, by profile and target."""


TERMS = ("step", "sequence", "prefill", "prompt_token", "context_token", "attention_pair", "wake")


class StepCost(Struct, frozen=True, kw_only=True):
    cost_ms: dict[str, float]
    """The cost of each of `TERMS`.

    A step pays `prefill` once if it processes any prompt, and `wake` if it follows idle time and has cold caches.
    """
    exponent: float
    """The power to which the number of sequences is raised in the `sequence` term."""
    batches: int
    held_out_error: float | None
    """The median relative error, on batches that the fit did not see."""
    bursts: int = 0
    """If there are any, the costs are those of a cost curve, and no batch was timed or held out."""
    fitted_up_to: dict[str, float]


class CostModel(StepCost, frozen=True, kw_only=True):
    kind: Literal["decoder", "encoder", "one-step"]
    kv_tokens: int | None
    noise: list[float]
    """Equally likely multipliers of a step's cost, with a mean of 1."""
    overhead_ms: list[float]
    """Equally likely times that a request spends outside the batcher."""
    generated_fraction: float = 1
    """How much of the output that a request allows the server generates."""


class Prediction(Struct, kw_only=True):
    """The simulated figures of one setting. Each figure comes from the profile on which it is worst."""

    target: str
    rate_rps: float | None
    """The rate at which `figures` were simulated, in a search for the highest rate."""
    figures: dict[str, float | None]
    margin: float | None
    """The headroom of the tightest clause as a fraction of its limit, or None if the setting was overloaded."""
    extrapolated: bool
    """Whether the batches at that rate were larger than those seen in calibration."""
    peak_extrapolated: bool


class Simulation(Struct, kw_only=True):
    cost: CostModel
    predictions: list[Prediction]
    """The predictions are sorted with the best first."""
    simulation_s: float


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    command: str
    arguments: list[str] = []
    """The `bench` arguments that repeat the run, with `...` in place of anything that may be a secret."""
    created: str
    targets: list[TargetInfo]
    profiles: list[ProfileInfo]
    question: Question = Question()
    design: Design = Design()
    settings: dict[str, Any]
    versions: dict[str, str]
    machine: dict[str, Any]
    commit: str | None = None
    ci_job: str | None = None
    """These two come from the environment of a CI job."""
    ended_early: str | None = None
    """Why the run ended early. It is set at the start, in case the run is killed, and cleared when the run finishes."""
    stopped_by: StoppedBy | None = None
    remarks: list[str] = []
    """Remarks about the results folders that were combined for a side-by-side report."""
    simulation: Simulation | None = None

    @property
    def reached_limit(self) -> bool:
        """Whether no further look at the data could have followed."""
        return self.stopped_by in ("budget", "rounds")
