"""The commands that run a study. To add one, write its study in `harness.studies` and add a line to `COMMANDS`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple, cast

from harness.settings import SETTINGS

if TYPE_CHECKING:
    from harness.studies.study import Study


class Command(NamedTuple):
    name: str
    study: str
    """The study's class, as `module:Class`. It is imported on first use, so that `bench --help` is quick."""
    help: str
    own_settings: tuple[str, ...] = ()
    """The settings that it takes, beyond those that no command lists here and that all therefore take."""
    targets: tuple[str, ...] = ()
    """The names of its positional arguments. If there are none, it takes any number of targets."""
    targets_help: str = "Modes, URLs or TOML files."
    default_targets: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    """The settings for which it takes several values."""
    without: tuple[str, ...] = ()
    """The settings that other commands all take, and that mean nothing to it."""
    refused: tuple[str, ...] = ()
    """The settings that no help offers, and that its study refuses with a reason, even from a config file."""
    main: tuple[str, ...] = ()
    """The settings that `--help` shows, in that order. `--help-all` shows the rest."""

    @property
    def study_class(self) -> type["Study"]:
        return cast("type[Study]", resolve_name(f"harness.studies.{self.study}"))

    @property
    def settings(self) -> list[str]:
        restricted = {key for command in COMMANDS for key in command.own_settings}
        taken = [key for key in SETTINGS if key in self.own_settings or key not in restricted]
        return [key for key in taken if key not in self.without]


WORK = ("profile", "prompt_tokens", "output_tokens", "model")

COMPARE = Command(
    "compare",
    "compare:Compare",
    "Send several targets the same traffic, and say why each tail is slow.",
    ("load", "concurrency", "vary"),
    targets_help="Modes like dynamic:max_wait_ms=10, URLs or TOML files. The first is the baseline.",
    default_targets=("none", "static", "dynamic", "continuous"),
    main=("rate", *WORK, "vary", "slo", "budget"),
)
RUN = Command(
    "run",
    "compare:Measure",
    "Measure one target. With --slo, also judge it.",
    ("load", "concurrency", "slo_window", "abort_early"),
    ("target",),
    "A mode like dynamic:max_wait_ms=10, a URL or a TOML file.",
    main=("slo", "rate", "concurrency", "duration", *WORK, "verify", "api_key_env"),
)
GATE = Command(
    "gate",
    "gate:Gate",
    """Judge whether a change made a server slower.

Exits 0 for a pass, 1 for a fail, 3 if inconclusive and 4 if invalid. By default it checks the cost curve at 10%, \
the medians of latency and TPOT at 25%, the tails of latency and TTFT at 50%, and errors.""",
    ("load", "concurrency", "tolerance"),
    ("baseline", "candidate"),
    "A mode, a URL, a TOML file, or a results FOLDER[:LABEL].",
    main=("tolerance", "rate", *WORK, "budget", "verify", "on_inconclusive"),
)
CAPACITY = Command(
    "capacity",
    "capacity:CapacitySearch",
    "Find the highest rate that meets --slo, or else the saturation rate.",
    ("max_rate", "launch_rate"),
    refused=("max_requests",),
    main=("slo", "launch_rate", "max_rate", *WORK, "budget", "api_key_env"),
)
TUNE = Command(
    "tune",
    "tune:Tune",
    """Search settings in simulation, and confirm the best one live.

With a rate, it finds the setting with the most margin under --slo. Without one, it finds the highest rate.""",
    ("load", "vary", "calibration"),
    targets_help="Modes or TOML files, each with its starting setting; or one URL.",
    refused=("replay", "images", "image_size", "audio", "max_requests", "inputs_per_request"),
    main=("slo", "vary", "rate", *WORK, "budget"),
)
SWEEP = Command(
    "sweep",
    "sweep:Sweep",
    """Measure every combination of concurrency or rate, prompt length and output length.

Give lists, as in --concurrency 1,4,16 --prompt-tokens 128,1024. After a stop, repeat it with the same --out.""",
    ("concurrency",),
    lists=("concurrency", "rate", "prompt_tokens", "output_tokens"),
    refused=("budget", "speed"),
    main=("concurrency", "rate", *WORK, "slo", "duration"),
)
PROBE = Command(
    "probe",
    "probe:Probe",
    """Measure a server's cost curve: prefill, step time by batch size, and the batch limit.

It briefly fills the server, unless --rate or --concurrency says how much load it is meant for.""",
    ("concurrency",),
    without=(
        *("slo", "on_inconclusive", "cost_per_hour", "requests", "max_requests", "rounds"),
        *("duration", "warmup", "cooldown", "workers", "remote_workers", "master", "join_timeout"),
        *("give_up_after", "retries", "verify", "verify_limit", "keep_replies"),
    ),
    refused=("speed", "loop"),
    main=(*WORK, "rate", "concurrency", "replica_header", "api_key_env"),
)
COMMANDS = [
    COMPARE,
    RUN,
    GATE,
    CAPACITY,
    TUNE,
    SWEEP,
    PROBE,
]
BY_NAME = {command.name: command for command in COMMANDS}
