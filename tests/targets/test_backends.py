"""The paged backends against the plain one, which test_models.py checks against transformers.

The Triton kernels run on the card if there is one, and in Triton's interpreter if not.
"""

import math
import random

import pytest
import torch

from targets.models.backends.cpu import CpuBackend
from targets.models.backends.plain import PlainBackend
from targets.models.backends.self_check import relative_error
from targets.models.device import Placement
from targets.models.kv_cache import KvCache
from targets.models.llama import Checkpoint, Llama
from targets.scheduling.work import Job, Row

cuda = pytest.importorskip("targets.models.backends.cuda", reason="Triton exists only on Linux")

HAS_GPU = torch.cuda.is_available()
VOCABULARY_SIZE, HIDDEN, INTERMEDIATE, BLOCKS = 50, 48, 72, 400
KERNELS = ["cpu", "triton"]
BACKENDS = [*KERNELS, "graphs"]


def checkpoint_with(heads, kv_heads, head_size, layers=2):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "self_attn.q_proj": (heads * head_size, HIDDEN),
        "self_attn.k_proj": (kv_heads * head_size, HIDDEN),
        "self_attn.v_proj": (kv_heads * head_size, HIDDEN),
        "self_attn.o_proj": (HIDDEN, heads * head_size),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY_SIZE, HIDDEN), "model.norm": (HIDDEN,)}
    weights = {
        f"{name}.weight": torch.randn(shape, generator=generator) / math.prod(shape[1:]) ** 0.5
        for name, shape in shapes.items()
    }
    return Checkpoint(
        weights=weights,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        norm_epsilon=1e-5,
        rope_frequencies=10_000 ** -(torch.arange(0, head_size, 2) / head_size),
        max_context_tokens=300,
    )


def backends(name, shape=(4, 2, 16), block_size=16, dtype=torch.float32):
    """A paged backend whose cache is full of NaNs, so that any stray read shows, and a plain one in float32."""
    checkpoint, cpu = checkpoint_with(*shape), Placement(torch.device("cpu"), torch.float32)
    reference = Llama(checkpoint, cpu)
    plain = PlainBackend(reference, KvCache(reference, BLOCKS, block_size, cpu), cpu)
    placement = Placement(torch.device("cuda" if HAS_GPU and name != "cpu" else "cpu"), dtype)
    llama = Llama(checkpoint, placement)
    cache = KvCache(llama, BLOCKS, block_size, placement)
    if name == "cpu":  # It copies whole blocks for a later chunk of a prompt, so it needs them finite.
        for layer in cache.layers:
            layer.fill_(1000)
        return CpuBackend(llama, cache, placement), plain
    for layer in cache.layers:
        layer.fill_(math.nan)
    # Like a graph, this stand-in runs the same launches on the same buffers at every replay.
    capture = cuda.CudaGraphs() if HAS_GPU else lambda launch: launch
    return cuda.CudaBackend(llama, cache, placement, 6, capture if name == "graphs" else None), plain


def jobs_with(lengths, block_size=16):
    """Jobs with random tokens, whose blocks are scattered over the cache."""
    generator = random.Random(0)
    free = generator.sample(range(BLOCKS), BLOCKS)
    return [
        Job(
            *(0, "", 0, generator.choices(range(VOCABULARY_SIZE), k=length), 1),
            block_table=[free.pop() for _ in range(0, length, block_size)],
        )
        for length in lengths
    ]


def chunk(job, start, end):
    return Row(job, start, end - start, end - start)


def decode(job):
    return chunk(job, len(job.tokens) - 1, len(job.tokens))


@torch.inference_mode()
def assert_agree(paged, plain, steps, tolerance=1e-5):
    for rows in steps:
        real = [index for index, row in enumerate(rows) if row.job]
        found, expected = (backend.prepare(rows).logits().cpu()[real] for backend in (paged, plain))
        assert relative_error(found, expected) < tolerance


def mixed_steps(block_size=16):
    long, short, single = jobs_with([70, 12, 2], block_size)
    return [
        [chunk(long, 0, 37), chunk(single, 0, 1)],
        [decode(single), chunk(long, 37, 69), chunk(short, 0, 11)],
        [decode(long), decode(short), decode(single)],
    ]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", [(2, 2, 32), (6, 2, 16), (7, 1, 24), (20, 1, 8)], ids=str)
def test_prompts_and_decoding_rows_in_one_step_for_each_grouping_of_heads(name, shape):
    assert_agree(*backends(name, shape), mixed_steps())


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("block_size", [1, 5, 64])
def test_each_block_size(name, block_size):
    assert_agree(*backends(name, block_size=block_size), mixed_steps(block_size))


@pytest.mark.parametrize("name", BACKENDS)
def test_contexts_that_end_before_on_and_after_the_edge_of_a_block_or_a_tile(name):
    jobs = jobs_with([16, 17, 18, 32, 33, 65])
    prompts = [chunk(job, 0, len(job.tokens) - 1) for job in jobs]
    assert_agree(*backends(name), [prompts, [decode(job) for job in jobs], [decode(jobs[-1])]])


@pytest.mark.parametrize("name", BACKENDS)
def test_rows_that_share_the_blocks_of_a_prefix(name):
    first, second, third = jobs = jobs_with([40, 45, 33])
    for job in (second, third):
        job.tokens[:32], job.block_table[:2] = first.tokens[:32], first.block_table[:2]
    steps = [[chunk(first, 0, 39)], [chunk(second, 32, 44), decode(third), decode(first)], [*map(decode, jobs)]]
    assert_agree(*backends(name), steps)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_gang_with_padded_prompts_and_idle_slots(name):
    jobs = jobs_with([2, 21, 41])
    idle = Row(None, 0, 0, 1)
    steps = [[Row(job, 0, len(job.tokens) - 1, 40) for job in jobs], [decode(jobs[0]), idle, decode(jobs[2]), idle]]
    assert_agree(*backends(name), steps)


@pytest.mark.parametrize("name", BACKENDS)
def test_more_rows_than_any_graph_holds(name):
    jobs = jobs_with([3] * 7)
    assert_agree(*backends(name), [[chunk(job, 0, 2) for job in jobs], [decode(job) for job in jobs]])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", [(6, 2, 64), (4, 1, 128), (2, 1, 256)], ids=str)
def test_16_bit_types_agree_with_float32(name, shape):
    # The interpreter cannot multiply bfloat16 matrices, and the CPU kernel does not read float16.
    tolerances = {torch.bfloat16: 0.05} if name == "cpu" or HAS_GPU else {}
    tolerances |= {} if name == "cpu" else {torch.float16: 0.007}
    for dtype, tolerance in tolerances.items():
        assert_agree(*backends(name, shape, dtype=dtype), mixed_steps(), tolerance)


def test_a_step_reports_the_tokens_that_fill_its_graph():
    graphs, _ = backends("graphs")
    [job] = jobs_with([200])
    padding = [
        graphs.prepare(rows).graph_padding_tokens
        for rows in ([decode(job)] * 3, [decode(job)] * 4, [decode(job), chunk(job, 0, 20)], [chunk(job, 0, 200)] * 2)
    ]
    assert padding == [4 - 3, 0, 32 - 21, None]


def test_swiglu_over_more_columns_than_one_program_takes():
    gate_up = torch.randn(3, 2 * 2500, device="cuda" if HAS_GPU else "cpu")
    expected = torch.nn.functional.silu(gate_up[:, :2500]) * gate_up[:, 2500:]
    torch.testing.assert_close(cuda.swiglu(gate_up), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_sampling_takes_the_first_of_the_highest_logits(name):
    logits = -1 - torch.rand(4, 40_000, device="cuda" if HAS_GPU and name != "cpu" else "cpu")
    logits[0, 39_999] = logits[1, 0] = -0.5
    logits[2, [20_000, 16_384 + 20_000, 32_769]] = 3
    logits[3] = math.nan
    assert backends(name)[0].sample(logits).tolist() == [39_999, 0, 20_000, 0]
