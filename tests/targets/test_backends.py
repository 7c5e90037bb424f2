"""Compares the paged backends with the plain backend, which test_models.py compares with transformers.

The Triton kernels run on the GPU if there is one, and otherwise in Triton's interpreter. The interpreter is slow, so
most of their cases have the `kernels` mark.
"""

import math
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from targets.models.backends.cpu import CpuBackend
from targets.models.backends.plain import PlainBackend
from targets.models.backends.self_check import relative_error
from targets.models.device import Placement
from targets.models.kv_cache import KvCache
from targets.models.llama import Llama
from targets.scheduling.work import Job, Row
from tests.support.checkpoints import VOCABULARY_SIZE, checkpoint_with

cuda = pytest.importorskip("targets.models.backends.cuda", reason="Triton exists only on Linux")

HAS_GPU = torch.cuda.is_available()
BLOCKS = 400
KERNELS = ["cpu", pytest.param("triton", marks=pytest.mark.kernels)]
BACKENDS = [*KERNELS, pytest.param("graphs", marks=pytest.mark.kernels)]


def backends(name, shape=(4, 2, 16), block_size=16, dtype=torch.float32, layers=2):
    """Return a paged backend and a plain float32 one. The paged cache is poisoned, so that any stray read shows."""
    checkpoint, cpu = checkpoint_with(*shape, layers), Placement(torch.device("cpu"), torch.float32)
    reference = Llama(checkpoint, cpu)
    plain = PlainBackend(reference, KvCache(reference, BLOCKS, block_size, cpu), cpu)
    placement = Placement(torch.device("cuda" if HAS_GPU and name != "cpu" else "cpu"), dtype)
    llama = Llama(checkpoint, placement)
    cache = KvCache(llama, BLOCKS, block_size, placement)
    if name == "cpu":  # The CPU backend copies whole blocks for a later prompt chunk, so the poison must be finite.
        for layer in cache.layers:
            layer.fill_(1000)
        return CpuBackend(llama, cache, placement), plain
    for layer in cache.layers:
        layer.fill_(math.nan)
    # Like a graph, this stand-in runs the same launches on the same buffers at every replay.
    capture = cuda.CudaGraphs() if HAS_GPU else lambda launch: launch
    return cuda.CudaBackend(llama, cache, placement, 6, capture if name == "graphs" else None), plain


def jobs_with(lengths, block_size=16):
    """Return jobs with random tokens, whose blocks are scattered over the cache."""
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "triton", "graphs"])
def test_each_backend_matches_the_plain_one_on_a_prefill_step_and_a_mixed_step(name):
    """This case is small enough for the default run, and still launches every kernel of a forward pass."""
    first, second = jobs_with([18, 3])
    steps = [[chunk(first, 0, 17)], [decode(first), chunk(second, 0, 3)]]
    assert_agree(*backends(name, shape=(2, 1, 16), layers=1), steps)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", [(2, 2, 32), (6, 2, 16), (7, 1, 24), (20, 1, 8)], ids=str)
def test_mixed_prefill_and_decode_steps_are_correct_for_each_grouping_of_heads(name, shape):
    assert_agree(*backends(name, shape), mixed_steps())


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("block_size", [1, 5, 64])
def test_attention_is_correct_for_each_block_size(name, block_size):
    assert_agree(*backends(name, block_size=block_size), mixed_steps(block_size))


@pytest.mark.parametrize("name", BACKENDS)
def test_attention_is_correct_for_contexts_that_end_near_a_block_or_tile_boundary(name):
    jobs = jobs_with([16, 17, 18, 32, 33, 65])
    prompts = [chunk(job, 0, len(job.tokens) - 1) for job in jobs]
    assert_agree(*backends(name), [prompts, [decode(job) for job in jobs], [decode(jobs[-1])]])


@pytest.mark.parametrize("name", BACKENDS)
def test_rows_can_share_the_blocks_of_a_prefix(name):
    first, second, third = jobs = jobs_with([40, 45, 33])
    for job in (second, third):
        job.tokens[:32], job.block_table[:2] = first.tokens[:32], first.block_table[:2]
    steps = [[chunk(first, 0, 39)], [chunk(second, 32, 44), decode(third), decode(first)], [*map(decode, jobs)]]
    assert_agree(*backends(name), steps)


@pytest.mark.parametrize("name", BACKENDS)
def test_padding_and_idle_slots_do_not_change_the_logits(name):
    jobs = jobs_with([2, 21, 41])
    idle = Row(None, 0, 0, 1)
    steps = [[Row(job, 0, len(job.tokens) - 1, 40) for job in jobs], [decode(jobs[0]), idle, decode(jobs[2]), idle]]
    assert_agree(*backends(name), steps)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_step_with_more_rows_than_any_graph_holds_is_still_correct(name):
    jobs = jobs_with([3] * 7)
    assert_agree(*backends(name), [[chunk(job, 0, 2) for job in jobs], [decode(job) for job in jobs]])


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", [(6, 2, 64), (4, 1, 128), (2, 1, 256)], ids=str)
def test_16_bit_types_agree_with_float32(name, shape):
    # The interpreter cannot multiply bfloat16 matrices, and the CPU kernel does not read float16.
    tolerances = {torch.bfloat16: 0.05} if name == "cpu" or HAS_GPU else {}
    tolerances |= {} if name == "cpu" else {torch.float16: 0.007}
    for dtype, tolerance in tolerances.items():
        assert_agree(*backends(name, shape, dtype=dtype), mixed_steps(), tolerance)


def test_a_step_reports_its_graph_padding_tokens():
    graphs, _ = backends("graphs")
    [job] = jobs_with([200])
    padding = [
        graphs.prepare(rows).graph_padding_tokens
        for rows in ([decode(job)] * 3, [decode(job)] * 4, [decode(job), chunk(job, 0, 20)], [chunk(job, 0, 200)] * 2)
    ]
    assert padding == [4 - 3, 0, 32 - 21, None]


def test_swiglu_is_correct_when_a_row_spans_several_programs():
    gate_up = torch.randn(3, 2 * 2500, device="cuda" if HAS_GPU else "cpu")
    expected = torch.nn.functional.silu(gate_up[:, :2500]) * gate_up[:, 2500:]
    torch.testing.assert_close(cuda.swiglu(gate_up), expected)


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_sampling_takes_the_first_of_the_highest_logits(name):
    logits = -1 - torch.rand(4, 40_000, device="cuda" if HAS_GPU and name != "cpu" else "cpu")
    logits[0, 39_999] = logits[1, 0] = -0.5
    logits[2, [20_000, 16_384 + 20_000, 32_769]] = 3
    logits[3] = math.nan
    assert backends(name)[0].sample(logits).tolist() == [39_999, 0, 20_000, 0]


def test_each_devices_graphs_are_captured_on_a_stream_of_that_device(monkeypatch):
    """torch's own `graph` chooses the stream here. Only the calls that need a GPU are replaced."""
    captured_on = []
    current = SimpleNamespace(device=0)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(device=current.device))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    for name in ("graph_pool_handle", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    monkeypatch.setattr(torch.cuda.graph, "__enter__", lambda self: captured_on.append(self.capture_stream.device))
    monkeypatch.setattr(torch.cuda.graph, "__exit__", lambda *_: None)
    for device in (0, 1):
        current.device = device
        cuda.CudaGraphs()(lambda: None)
    assert captured_on == [0, 1]
