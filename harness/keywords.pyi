# Generated from harness/settings.py by `make format`.
# fmt: off
from typing import Any, Literal, TypedDict

def stub() -> str: ...

class Settings(TypedDict, total=False):
    slo: list[str] | str
    tolerance: list[str] | str
    budget: str | float
    slo_window: str | float
    abort_early: bool
    verify: bool
    verify_limit: float
    keep_replies: int
    fresh: bool
    on_inconclusive: Literal['pass', 'fail']
    max_rate: float
    launch_rate: float
    cost_per_hour: float
    vary: list[str] | str
    calibration: str
    profile: list[str] | str
    rate: float
    tenant: str
    load: float
    concurrency: int
    arrivals: Literal['poisson', 'even', 'gamma']
    burstiness: float
    requests: int
    rounds: int
    seed: int
    max_requests: int
    duration: str | float
    warmup: str | float
    cooldown: str | float
    timeout: str | float
    prompt_tokens: str | int
    output_tokens: str | int
    length_scale: float
    prompts: str
    samples: str
    tokenizer: str
    turns: str | int
    think: str | float
    session_header: str
    images: int
    image_size: str
    audio: str | float
    give_up_after: str | float
    retries: int
    replay: str
    speed: float
    loop: bool
    columns: str
    trace_unit: Literal['s', 'ms', 'us', 'ns']
    model: str
    device: str
    api: str
    stream: bool
    extra_body: str | dict[str, Any]
    ignore_eos: bool
    inputs_per_request: int
    header: list[str] | str
    api_key_env: str
    ca_file: str
    insecure: bool
    client_cert: str
    client_key: str
    proxy: str
    replica_header: str
    metrics_url: list[str] | str
    metrics_table: str
    batch_log: list[str] | str
    triton_trace: str
    telemetry: bool
    export: str
    traceparent: bool
    workers: int
    remote_workers: int
    master: str
    join_timeout: str | float
