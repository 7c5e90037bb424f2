"""Hold the batches and splits that are estimated from timing against the server's own figures.

`llama` and `triton` need `make test-servers`. `vllm` needs a running vLLM with the plug-in, whose URL and batch log are
in VLLM_URL and BATCHLENS_LOG.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec.structs import asdict
from runs import BENCH, main

from harness.analysis.digest import Digest
from harness.analysis.estimates import add_estimates
from harness.analysis.evidence import Evidence
from harness.analysis.result import merge
from harness.store.folder import ResultsFolder
from harness.store.summary import PartialSplit, Result, Split

ROOT = Path(__file__).parent.parent
SERVERS = ROOT / ".servers"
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
    environment = os.environ | {
        "PATH": f"{SERVERS}/triton/bin:{SERVERS}/llama/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib",
    }
    out = Path(tempfile.mkdtemp(prefix="explain-"))
    command = [BENCH, "run", *shlex.split(line), "--duration", str(duration_s), "--cooldown", "1", "--out", str(out)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)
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
    target = f"examples/targets/llama.toml:gguf={SERVERS}/tiny.gguf,threads=1,parallel=4"
    table([f"{target} {pace}" for pace in ("--load 0.3", "--load 0.8", "--load 1.3", "--concurrency 8")], 10)


def triton() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target = f"tests/servers/triton.toml:trace={folder}/trace --triton-trace {folder}/trace"
        table([f"{target} --rate {rate}" for rate in (60, 400, 1000)])


def vllm() -> None:
    target = f"{os.environ['VLLM_URL']} --batch-log {os.environ['BATCHLENS_LOG']} --ignore-eos -p steady"
    table([f"{target} --load {load}" for load in (0.3, 0.8, 1.3)], 30)


if __name__ == "__main__":
    main(
        {
            "loads": lambda: table(LOADS),
            "planted": lambda: table(PLANTED),
            "llama": llama,
            "triton": triton,
            "vllm": vllm,
        }
    )
