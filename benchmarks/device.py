"""The reference server on a CUDA device, with `random-1b` in bfloat16. Usage: device.py [NAME...]"""

import random
import statistics
import sys
import time

import pynvml
import torch
from runs import bench, main, table

from targets.models import random_llama
from targets.models.loading import Model, load_model
from targets.scheduling.work import Job, Row
from targets.settings import parse_setup

CONTEXT_TOKENS, BLOCK_SIZE = 1024, 16
BATCH_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
BACKENDS = {
    "paged": "attention=paged",
    "paged, no graphs": "attention=paged,cuda_graphs=false",
    "plain": "attention=plain",
}
REPEATS = 50


def load(keys: str) -> Model:
    blocks = max(BATCH_SIZES) * CONTEXT_TOKENS // BLOCK_SIZE
    mode = f"continuous:model=random-1b,device=cuda,max_num_seqs={max(BATCH_SIZES)},kv_blocks={blocks},{keys}"
    return load_model(parse_setup(mode).models["random-1b"])


def prefilled_jobs(model: Model) -> list[Job]:
    """Jobs whose contexts are in the cache, in blocks scattered all over it."""
    generator = random.Random(0)
    blocks = generator.sample(range(model.traits.kv_blocks), model.traits.kv_blocks)
    jobs = []
    for key in range(max(BATCH_SIZES)):
        tokens = generator.choices(range(model.traits.vocabulary_size), k=CONTEXT_TOKENS)
        jobs.append(Job(key, "", 0, tokens, 1, block_table=blocks[key :: max(BATCH_SIZES)]))
        model.run([Row(jobs[-1], 0, CONTEXT_TOKENS, CONTEXT_TOKENS)])
    return jobs


def decode_rows(jobs: list[Job]) -> list[Row]:
    return [Row(job, CONTEXT_TOKENS - 1, 1, 1) for job in jobs]


def step_ms(model: Model, rows: list[Row]) -> float:
    """Time a step on the host's clock, from rows to tokens, including input packing and both transfers."""
    started_s = time.perf_counter()
    model.run(rows)
    return (time.perf_counter() - started_s) * 1000


def bytes_read(batch_size: int) -> int:
    """The minimum that a decode step reads: every weight once, and each context's keys and values once."""
    weights = sum(torch.Size(shape).numel() for shape in random_llama.SHAPES.values())
    per_token = random_llama.LAYERS * 2 * random_llama.KV_HEADS * random_llama.HEAD_SIZE
    return (weights + batch_size * CONTEXT_TOKENS * per_token) * torch.bfloat16.itemsize


def peak_bytes_per_s() -> float:
    """The GPU's rated memory bandwidth: the bus transfers its width twice in each clock cycle."""
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    cycles_per_s = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM) * 1e6
    return 2 * cycles_per_s * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8


def decode() -> None:
    peak = peak_bytes_per_s()
    print(f"\n{torch.cuda.get_device_name()}, rated at {peak / 1e12:.2f} TB/s; torch {torch.__version__}\n")
    print(f"| batch | bound, ms | {', ms | '.join(BACKENDS)}, ms | paged, on the GPU, ms | bound / paged |")
    print("|--:" * (len(BACKENDS) + 4) + "|")
    times_ms: dict[int, list[float]] = {size: [] for size in BATCH_SIZES}
    device_ms = {}
    for name, keys in BACKENDS.items():
        model = load(keys)
        jobs = prefilled_jobs(model)
        for size in BATCH_SIZES:
            steps = [(step_ms(model, decode_rows(jobs[:size])), model.last_step.device_ms) for _ in range(REPEATS)]
            times_ms[size].append(statistics.median(host for host, _ in steps))
            device_ms[name, size] = statistics.median(device for _, device in steps)
        del model
    for size, times in times_ms.items():
        bound_ms = bytes_read(size) / peak * 1000
        cells = " | ".join(f"{each:.2f}" for each in (bound_ms, *times, device_ms["paged", size]))
        print(f"| {size} | {cells} | {bound_ms / times[0]:.0%} |", flush=True)


def new_shapes() -> None:
    """Check whether a step stalls the first time its shape occurs. Each random step runs once, then five more times."""
    print("\n| backend | steps | median, ms | first run over the later ones: median, ms | p99 | most |")
    print("|---" + "|--:" * 5 + "|")
    for name in ("paged", "plain"):
        model, generator = load(BACKENDS[name]), random.Random(0)
        jobs, usual_ms, excess_ms = prefilled_jobs(model), [], []
        for _ in range(200):
            chosen = generator.sample(jobs, generator.randint(7, 64))
            prompts = generator.choice([0, 0, 1, 1, 2, 6])
            rows = [Row(job, generator.randrange(CONTEXT_TOKENS), 1, 1) for job in chosen[prompts:]]
            for job in chosen[:prompts]:
                width = generator.randint(2, CONTEXT_TOKENS)
                rows.append(Row(job, generator.choice([0, CONTEXT_TOKENS - width]), width, width))
            first_ms, *later_ms = (step_ms(model, rows) for _ in range(6))
            usual_ms.append(statistics.median(later_ms))
            excess_ms.append(first_ms - usual_ms[-1])
        figures = [*map(statistics.median, (usual_ms, excess_ms)), sorted(excess_ms)[-3], max(excess_ms)]
        print(f"| {name} | {len(usual_ms)} | {' | '.join(f'{each:.2f}' for each in figures)} |", flush=True)
        del model


def modes() -> None:
    torch.cuda.empty_cache()
    results = bench("compare none dynamic continuous --device cuda --model random-1b --rounds 1")
    times = ("latency_ms.p50", "latency_ms.p99", "ttft_ms.p99", "tpot_ms.p50")
    table(results, "peak_rps", "offered_rps", *times, "batches.graph_padding_ratio", "batches.device_time_fraction")
    if not all(result["valid"] and result["attention"] == "paged" for result in results):
        sys.exit("A result is invalid, or was not measured with paged attention.")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device on this machine.")
    main({each.__name__: each for each in (decode, new_shapes, modes)})
