"""Hold the batches and splits that are estimated from timing against the server's own figures.

`llama` and `triton` need `make test-servers`. `vllm` needs a running vLLM with the plug-in, whose URL and batch log are
in VLLM_URL and BATCHLENS_LOG. `litserve` needs a Python that has LitServe, in LITSERVE_PYTHON.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit
from types import SimpleNamespace
from typing import Any

from msgspec.structs import asdict
from runs import BENCH, main, summary
from verdicts import MAKE_GGUF, SERVERS

from harness.analysis.digest import Digest
from harness.analysis.estimates import add_estimates
from harness.analysis.evidence import Evidence
from harness.analysis.result import merge
from harness.store.folder import ResultsFolder
from harness.store.result import PartialSplit, Result, Split
from targets.batch_logger import BatchLogger, arrived

ROOT = Path(__file__).parent.parent
DECODER, ONE_STEP = "--model synthetic-decoder", "--model synthetic --no-stream"
LOADS = [
    *(f"continuous:max_num_seqs=8 {DECODER} --rate {rate}" for rate in (15, 45, 70)),
    *(f"continuous:max_num_seqs=8,fixed_ms=2,per_item_ms=0.1 {DECODER} --rate {rate}" for rate in (40, 120, 200)),
    *(f"dynamic:fixed_ms=10,per_item_ms=1.5 {ONE_STEP} --rate {rate}" for rate in (50, 350, 560)),
    *(f"dynamic {ONE_STEP} --rate {rate}" for rate in (100, 800, 1400)),
]
PLANTED = [
    f"dynamic:max_wait_ms=50 {ONE_STEP} -p steady --rate 60",
    f"static {ONE_STEP} -p steady --rate 100",
    f"none {ONE_STEP} -p steady --rate 180",
    f"dynamic:max_batch_size=2 {ONE_STEP} -p steady --rate 340",
    f"dynamic:max_wait_ms=0,fixed_ms=20 {ONE_STEP} -p spiky --rate 300",
    f"none {DECODER} -p steady --rate 10",
    f"dynamic:max_wait_ms=300 {DECODER} -p steady --rate 10",
    f"continuous:max_num_seqs=2 {DECODER} -p steady --rate 20",
    f"continuous {DECODER} -p steady --concurrency 16",
    f"continuous:max_num_batched_tokens=256 {DECODER} -p {ROOT}/benchmarks/long-prompts.toml --rate 15",
]
HEADER = (
    "| run | mean batch | estimated | tail's queue share | estimated | main cause | estimated |\n" + "|---" * 7 + "|"
)


def measured(line: str, duration_s: float = 6) -> list[Digest]:
    out = Path(tempfile.mkdtemp(prefix="explain-"))
    command = [BENCH, "run", *shlex.split(line), "--duration", str(duration_s), "--cooldown", "1", "--out", str(out)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if not (out / "summary.json").exists():
        sys.exit(done.stderr)
    return [Digest.of(each) for each in ResultsFolder(out).read_trials().values() if each.info.gives_results]


def row(name: str, rounds: list[Digest]) -> None:
    """The estimate comes from the same requests as the truth, with everything that the server said taken away."""
    truth = merge(Evidence(rounds), [])
    blind = Evidence([Digest(each.info, each.records) for each in rounds])
    add_estimates(estimate := merge(blind, []), blind)
    assert estimate.timing
    sizes = [truth.batches and truth.batches.mean_size, estimate.timing.mean_size]
    shares, causes = zip(_tail(truth.tail_ms), _tail(estimate.estimated_tail_ms), strict=True)
    cells = [name + _marks(truth), *(f"{size:.2f}" if size else "–" for size in sizes), *shares, *causes]
    print(f"| {' | '.join(cells)} | {estimate.timing.reason or ''}", flush=True)


def _marks(result: Result) -> str:
    return " (overloaded)" * result.overloaded + " (invalid)" * (not result.valid)


def _tail(split: Split | PartialSplit | None) -> tuple[str, str]:
    if not split:
        return "–", "–"
    parts = {part: value or 0 for part, value in asdict(split).items()}
    return f"{(split.fill_wait + split.busy_wait) / sum(parts.values()):.0%}", max(parts, key=parts.__getitem__)


def table(lines: list[str], duration_s: float = 6) -> None:
    print(HEADER)
    for line in lines:
        row(line, measured(line, duration_s))


def llama() -> None:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as model:
        subprocess.run([SERVERS / "triton/bin/python", MAKE_GGUF, model.name, "12"], check=True)
        target = f"examples/targets/llama.toml:gguf={model.name},threads=1,parallel=4"
        table([f"{target} -p steady --load {load}" for load in (0.3, 0.8, 1.3)], 15)


def triton() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target = f"tests/servers/triton.toml:trace={folder}/trace --triton-trace {folder}/trace"
        table([f"{target} --rate {rate}" for rate in (60, 400, 1000)])


def vllm() -> None:
    target = f"{os.environ['VLLM_URL']} --batch-log {os.environ['BATCHLENS_LOG']} --ignore-eos -p steady"
    table([f"{target} --load {load}" for load in (0.3, 0.8, 1.3)], 30)


def litserve() -> None:
    with tempfile.NamedTemporaryFile() as log:
        target = f"examples/targets/litserve.toml:python={os.environ['LITSERVE_PYTHON']},log={log.name}"
        table([f"{target} --rate {rate}" for rate in (50, 300)])


def overhead() -> None:
    """Triton's is measured live. The others are too small for that, so their own calls are timed."""
    with tempfile.TemporaryDirectory() as folder:
        targets = f"plain=tests/servers/triton.toml traced=tests/servers/triton.toml:trace={folder}/trace"
        for each in summary(f"compare {targets} -p steady --rate 400 --rounds 6 --duration 4")["comparisons"]:
            print(f"{each['metric']}: {each['ratio']:.3f} ({each['low']:.3f} to {each['high']:.3f})")
        log, os.environ["BATCHLENS_LOG"] = BatchLogger(f"{folder}/log"), f"{folder}/log"
        for size in (1, 16, 256):
            steps = {"helper": partial(_helper_step, log, size), "vLLM plug-in": _plugin_step(size)}
            for name, step in steps.items():
                print(f"the {name}, for a batch of {size}: {timeit(step, number=1000):.3f} ms")


def _helper_step(log: BatchLogger, size: int) -> None:
    with log.batch([arrived(f"0123abcd-{number}") for number in range(size)]):
        pass


class _IdleScheduler:
    """Stands in for vLLM's scheduler and does nothing, so that only the plug-in takes time."""

    max_num_running_reqs, waiting, kv_cache_manager = 256, (), SimpleNamespace(usage=0)

    def __init__(self, config: object, step: object) -> None:
        self._step = step

    def schedule(self) -> object:
        return self._step

    def add_request(self, request: object) -> None: ...

    def update_from_output(self, step: object) -> None: ...


def _plugin_step(size: int) -> Callable[[], object]:
    stand_in: Any = SimpleNamespace(Scheduler=_IdleScheduler, AsyncScheduler=_IdleScheduler)
    sys.modules.update({f"vllm.v1.core.sched.{name}": stand_in for name in ("scheduler", "async_scheduler")})
    from targets.vllm_plugin import LoggingScheduler

    names = [f"chatcmpl-0123abcd-{number}-0123abcd" for number in range(size)]
    config = SimpleNamespace(scheduler_config=SimpleNamespace(async_scheduling=False))
    scheduler = LoggingScheduler(config, SimpleNamespace(num_scheduled_tokens=names, preempted_req_ids=None))
    for name in names:
        scheduler.add_request(SimpleNamespace(request_id=name, arrival_time=0, is_finished=lambda: False))
    return lambda: scheduler.update_from_output(scheduler.schedule())


if __name__ == "__main__":
    os.environ["PATH"] = f"{SERVERS}/triton/bin:{SERVERS}/llama/bin:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib"
    servers = {each.__name__: each for each in (llama, triton, vllm, litserve, overhead)}
    main({"loads": lambda: table(LOADS), "planted": lambda: table(PLANTED), **servers})
