"""The paged Llama against the one in transformers, which shares no code with it."""

import random

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from virtual import new_scheduler, play

from targets.models import tiny, words
from targets.models.loading import load_model
from targets.scheduling.work import Job
from targets.settings import parse_deployment

LENGTHS = [(1, 12), (5, 3), (17, 30), (64, 9), (70, 20), (300, 6), (33, 100), (9, 120), (20, 110), (2, 1)]
PROMPTS = [random.Random(length).choices(range(words.VOCABULARY_SIZE), k=length) for length, _ in LENGTHS]


@pytest.fixture(scope="module")
def expected():
    checkpoint = tiny.tiny_llama()
    config = LlamaConfig(
        vocab_size=words.VOCABULARY_SIZE,
        hidden_size=tiny.HIDDEN,
        intermediate_size=tiny.INTERMEDIATE,
        num_hidden_layers=tiny.LAYERS,
        num_attention_heads=tiny.HEADS,
        num_key_value_heads=tiny.KV_HEADS,
        rms_norm_eps=checkpoint.norm_epsilon,
    )
    reference = LlamaForCausalLM(config).eval()
    reference.load_state_dict(checkpoint.weights)
    sequences = [list(prompt) for prompt in PROMPTS]
    with torch.no_grad():
        for tokens, (_, count) in zip(sequences, LENGTHS, strict=True):
            for _ in range(count):
                tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert len(set(sequences[2][-30:])) > 20  # a model stuck on one token would agree with anything
    return sequences


@pytest.mark.parametrize(
    "mode",
    [
        "none",
        "static:batch_size=3",
        "dynamic",
        "continuous",
        "continuous:max_num_seqs=8,max_num_batched_tokens=23",
        "continuous:kv_blocks=78,block_size=4",
    ],
)
def test_greedy_tokens_are_those_of_transformers_in_every_mode(mode, expected):
    model = load_model(parse_deployment(mode))
    jobs = [Job(key, str(key), key * 0.004, list(PROMPTS[key]), count) for key, (_, count) in enumerate(LENGTHS)]
    history = play(new_scheduler(mode, traits=model.traits), jobs, model=model.run)
    assert [job.tokens for job in jobs] == expected
    assert (max(len(batch.requests) for batch in history.batches) > 1) == (mode != "none")
    assert any(batch.preemptions for batch in history.batches) == ("kv_blocks" in mode)


def test_generated_words_read_back_as_the_same_tokens():
    tokens = list(range(words.VOCABULARY_SIZE))
    assert words.encode(words.decode(tokens)) == tokens
