"""Sample requests, and helpers that run them through a real model in the test process."""

import random

import numpy as np
import torch

from targets.models.loading import load_model
from targets.scheduling.work import Job, Row
from tests.support.virtual_clock import deployment_of, new_scheduler, play

SMOL, MINI = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
MODES = ["none:", "static:batch_size=3,", "dynamic:", "bucketed:", "adaptive:", "continuous:"]
CHUNKED = "continuous:max_num_seqs=8,max_num_batched_tokens=23,"
LENGTHS = [(1, 12), (5, 3), (17, 30), (64, 9), (70, 20), (300, 6), (33, 100), (9, 120), (20, 110), (2, 1)]
REQUESTS = [(random.Random(size).choices(range(3, 1000), k=size), count) for size, count in LENGTHS]
"""Each request is (prompt token ids, number of output tokens)."""


def serve(mode, requests):
    """Serve the requests, which arrive during the first few steps. Return each one's tokens, and the batches."""
    model = load_model(deployment_of(mode))
    jobs = [Job(key, str(key), key * 0.004, list(p), n, ignore_eos=True) for key, (p, n) in enumerate(requests)]
    history = play(new_scheduler(mode, traits=model.traits), jobs, model=model.run)
    return [job.tokens for job in jobs], history.batches


def embed(model, prompts):
    """Embed the prompts as one padded batch."""
    width = max(map(len, prompts))
    outputs = model.run([Row(Job(0, "", 0, prompt, 0), 0, len(prompt), width) for prompt in prompts])
    return np.array([np.frombuffer(output.embedding, "<f4") for output in outputs])


def assert_bfloat16_agrees_with_float32(keys):
    """Check that `tiny-decoder` with these settings runs in bfloat16, and that its logits match float32 on the CPU."""
    rows = [
        Row(Job(0, "", 0, p, 1, block_table=list(range(20 * n, 20 * n + 20))), 0, len(p), len(p))
        for n, (p, _) in enumerate(REQUESTS)
    ]
    exact, rough = (load_model(deployment_of(mode)).logits(rows)[1] for mode in ("none", f"none:{keys}"))
    assert rough.dtype == torch.bfloat16, f"the logits are {rough.dtype}"
    similarity = torch.cosine_similarity(exact, rough.float().cpu()).min()
    assert similarity > 0.99, f"the lowest cosine similarity is {similarity}"
