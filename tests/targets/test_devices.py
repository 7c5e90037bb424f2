"""Tests of GPU code that need no GPU. They use torch's `meta` device and a fake NVML."""

import asyncio
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from targets.models.decoder import Decoder
from targets.models.device import Placement
from targets.models.encoder import Encoder
from targets.models.tiny import tiny_encoder, tiny_llama
from targets.scheduling.work import Job, Row
from targets.server.gpu import sample_gpus
from tests.support.inference import assert_bfloat16_agrees_with_float32

META = Placement(torch.device("meta"), torch.bfloat16)


class Operations(TorchDispatchMode):
    """Counts operations, and checks that a tensor on the host is only ever copied to the device."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        devices = {leaf.device.type for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)}
        assert devices <= {"meta"} or function.__name__.startswith(("_to_copy", "to.", "lift_fresh")), function
        return function(*args, **(kwargs or {}))


def row(start, tokens, width):
    return Row(Job(0, "", 0, [1] * (start + tokens), 1, block_table=list(range(20))), start, tokens, width)


@pytest.mark.slow
def test_a_decoder_step_stays_on_its_device_and_takes_no_more_calls_for_more_rows():
    # A meta tensor has no values, so any synchronisation with the device inside the step would raise.
    decoder, counts = Decoder(tiny_llama(), META, kv_blocks=32, block_size=16), []
    for copies in (2, 20):
        rows = [row(0, 30, 40), row(0, 33, 33), row(64, 9, 9), row(64, 7, 7), row(200, 1, 1), Row(None, 0, 0, 1)]
        with Operations() as operations:
            _, logits = decoder.logits(rows * copies)
        counts.append(operations.count)
        assert logits.device.type == "meta"
        assert logits.dtype == torch.bfloat16
        assert len(logits) == 6 * copies
    assert counts[0] == counts[1]


def test_an_encoder_step_stays_on_its_device():
    encoder = Encoder(tiny_encoder(), META)
    with Operations():
        embeddings = encoder.embeddings([row(0, 3, 9), row(0, 9, 9)])
    assert embeddings.device.type == "meta"
    assert embeddings.shape == (2, 128)


@pytest.mark.slow
def test_bfloat16_on_the_cpu_agrees_with_float32():
    assert_bfloat16_agrees_with_float32("dtype=bfloat16")


def test_nvml_is_sampled_until_it_fails(monkeypatch, capsys):
    readings = iter([40, 90])

    def utilisation(handle):
        if (percent := next(readings, None)) is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return SimpleNamespace(gpu=percent)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-1": 7}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilisation)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(used=handle * 100))
    samples = []
    asyncio.run(sample_gpus({"GPU-1": "cuda:1"}, samples.append))
    found = [(sample.device, sample.busy_fraction, sample.memory_used_bytes) for sample in samples]
    assert found == [("cuda:1", 0.4, 700), ("cuda:1", 0.9, 700)]
    assert "GPU is lost" in capsys.readouterr().err
