"""Compares our models with those of transformers, which share no code with them."""

import numpy as np
import pytest
import torch
import transformers

from targets.models import tiny, words
from targets.models.loading import load_model
from targets.settings import InputError
from tests.support.inference import CHUNKED, MINI, MODES, REQUESTS, SMOL, embed, serve
from tests.support.virtual_clock import deployment_of, jobs_of, new_scheduler, play

# The default run covers padded batches (dynamic), chunked prefill and preemption. `make test-kernels` runs the rest.
MODE_SWEEP = [pytest.param(mode, marks=() if mode == "dynamic:" else pytest.mark.kernels) for mode in MODES]
SMALL = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def greedy(reference, requests):
    settings = {"do_sample": False, "eos_token_id": None, "repetition_penalty": 1.0}
    return [reference.generate(torch.tensor([p]), max_new_tokens=n, **settings)[0].tolist() for p, n in requests]


def mean_pooled(reference, prompts):
    with torch.no_grad():
        means = [reference(torch.tensor([prompt])).last_hidden_state[0].mean(0) for prompt in prompts]
    return torch.nn.functional.normalize(torch.stack(means)).numpy()


@pytest.fixture(scope="module")
def tiny_tokens():
    checkpoint = tiny.tiny_llama()
    config = transformers.LlamaConfig(
        vocab_size=words.VOCABULARY_SIZE,
        hidden_size=tiny.HIDDEN,
        intermediate_size=tiny.INTERMEDIATE,
        num_hidden_layers=tiny.LAYERS,
        num_attention_heads=tiny.HEADS,
        num_key_value_heads=tiny.KV_HEADS,
        rms_norm_eps=checkpoint.norm_epsilon,
    )
    reference = transformers.LlamaForCausalLM(config).eval()
    reference.load_state_dict(checkpoint.weights)
    sequences = greedy(reference, REQUESTS)
    assert len(set(sequences[2][-30:])) > 20  # A model that is stuck on one token would agree with anything.
    return sequences


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MODE_SWEEP, CHUNKED, "continuous:kv_blocks=78,block_size=4"])
@pytest.mark.parametrize("attention", ["paged", "plain"])
def test_the_tiny_decoder_gives_the_same_greedy_tokens_in_every_mode(mode, attention, tiny_tokens):
    tokens, batches = serve(f"{mode},attention={attention}", REQUESTS)
    assert tokens == tiny_tokens
    assert (max(len(batch.requests) for batch in batches) > 1) == (mode != "none:")
    assert any(batch.preemptions for batch in batches) == ("kv_blocks" in mode)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_each_decoder_family_loads_from_a_folder(family, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
    extra = {"rope_parameters": {**rope, "low_freq_factor": 1.0, "high_freq_factor": 4.0}} if family == "llama" else {}
    config = transformers.AutoConfig.for_model(family, **SMALL, num_attention_heads=4, num_key_value_heads=2, **extra)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    # Biases start at 0 and norm weights at 1, which would hide a loader that ignored them.
    for parameter in reference.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path)
    assert serve(f"{CHUNKED}model={tmp_path},attention=paged", REQUESTS[:5])[0] == greedy(reference, REQUESTS[:5])


@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet", "roberta", "xlm-roberta"])
def test_each_encoder_family_matches_transformers_on_a_padded_batch(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, **SMALL, num_attention_heads=4, max_position_embeddings=80)
    reference = transformers.AutoModel.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    model = load_model(deployment_of(f"none:model={tmp_path}"))
    prompts = [REQUESTS[5][0][:length] for length in (1, 17, model.traits.max_context_tokens)]
    assert embed(model, prompts) == pytest.approx(mean_pooled(reference, prompts), abs=1e-5)


def test_the_tiny_encoder_gives_the_same_embeddings_batched_and_alone():
    model, prompts = load_model(deployment_of("none:model=tiny-encoder")), [prompt for prompt, _ in REQUESTS]
    alone = np.concatenate([embed(model, [prompt]) for prompt in prompts])
    assert embed(model, prompts) == pytest.approx(alone, abs=1e-5)
    assert alone[0] @ alone[1] < 0.9


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.GPT2Config(), "the architecture gpt2"),
        (transformers.LlamaConfig(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "rope_type dynamic"),
        (transformers.LlamaConfig(mlp_bias=True), "mlp_bias"),
        (transformers.LlamaConfig(), "cannot load the model"),
    ],
)
def test_an_unsupported_model_is_rejected_with_the_reason(config, message, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        load_model(deployment_of(f"none:model={tmp_path}"))


def test_the_synthetic_decoders_step_time_includes_idle_slots_and_padding():
    model = load_model(deployment_of("none:model=synthetic-decoder,fixed_ms=4,per_item_ms=1,per_token_ms=0.5"))
    history = play(new_scheduler("static:batch_size=2"), jobs_of((0, 10, 1), (0, 30, 2)), model.cost_ms)
    assert [batch.end_s - batch.start_s for batch in history.batches] == [4 + 2 + 0.5 * 60, 4 + 2]


def test_generated_words_read_back_as_the_same_tokens():
    tokenizer, tokens = words.WordTokenizer(), list(range(words.VOCABULARY_SIZE))
    assert tokenizer.encode(tokenizer.new_decoder()(tokens)) == tokens


@pytest.fixture(scope="module")
def smol():
    texts = [
        "Hi",
        "The capital of France is",
        "def fibonacci(n):",
        "Once upon a time, " * 14,
        "Why is the sky blue? It",
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    requests = [(tokenizer.encode(text), count) for text, count in zip(texts, (28, 24, 26, 6, 12), strict=True)]
    return requests, greedy(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), requests)


@pytest.mark.download
@pytest.mark.parametrize(
    "keys", [*(f"{mode}kv_blocks=64" for mode in [*MODES, CHUNKED]), "continuous:kv_blocks=20,block_size=4"]
)
def test_smollm2_gives_the_greedy_tokens_of_transformers_in_every_mode(keys, smol):
    requests, expected = smol
    tokens, batches = serve(f"{keys},model={SMOL},attention=paged", requests)
    assert tokens == expected
    assert any(batch.preemptions for batch in batches) == ("block_size" in keys)


@pytest.mark.download
def test_minilm_matches_transformers_on_a_padded_batch():
    texts = ["Hi", "A man is eating a piece of bread.", "Batching trades latency for throughput. " * 9]
    prompts = transformers.AutoTokenizer.from_pretrained(MINI)(texts).input_ids
    expected = mean_pooled(transformers.AutoModel.from_pretrained(MINI), prompts)
    assert embed(load_model(deployment_of(f"none:model={MINI}")), prompts) == pytest.approx(expected, abs=1e-5)
