"""Cancelling, expiring and preempting requests at every point of a step, on the real decoder."""

import random

import pytest

from targets.models.loading import load_model
from targets.scheduling.scheduler import Plan
from targets.scheduling.work import Job
from tests.support.virtual_clock import deployment_of, new_scheduler

REQUESTS = [(random.Random(size).choices(range(3, 1000), k=size), 4 + size % 9) for size in range(2, 40, 3)]


def served(mode, model, rng, requests=REQUESTS):
    """Serve the requests in virtual time. With `rng`, cancel some before, during and after each step."""
    scheduler = new_scheduler(mode, traits=model.traits)
    jobs = [Job(key, str(key), 0, list(prompt), count, ignore_eos=True) for key, (prompt, count) in enumerate(requests)]
    lost, preemptions, now_s = set(), 0, 0

    def disturb():
        if rng and rng.random() < 0.08 and not (job := rng.choice(jobs)).ended:
            scheduler.cancel(job.key)
            lost.add(job.key)
        lost.update(failure.key for failure in scheduler.expire(now_s if rng else 0))

    for job in jobs:
        assert scheduler.submit(job) is None
    while plan := scheduler.plan(now_s := now_s + 0.01):
        if isinstance(plan, Plan):
            disturb()
            outputs = model.run(plan.rows)
            disturb()
            preemptions += scheduler.complete(plan, outputs, now_s, now_s).preemptions
        disturb()
    assert scheduler.pool.used_fraction == 0
    return {job.key: job.tokens for job in jobs if job.key not in lost}, preemptions


@pytest.mark.parametrize("attention", ["paged", "plain"])
@pytest.mark.parametrize("mode", ["continuous:max_num_batched_tokens=16,max_num_seqs=8", "dynamic:max_batch_size=4"])
def test_the_other_requests_keep_their_tokens_and_no_block_leaks(mode, attention):
    mode += f",attention={attention},kv_blocks=16,block_size=4,queue_timeout_ms=400"
    model = load_model(deployment_of(mode))
    undisturbed, preemptions = served(mode, model, None)
    assert bool(preemptions) == mode.startswith("continuous")
    for seed in range(4):
        kept, _ = served(mode, model, random.Random(seed))
        assert 0 < len(kept) < len(REQUESTS)
        assert kept == {key: undisturbed[key] for key in kept}


@pytest.mark.parametrize("attention", ["paged", "plain"])
@pytest.mark.parametrize("kv_blocks", [16, 200])
def test_the_prefix_cache_changes_no_token_and_leaks_no_block(attention, kv_blocks):
    starts = [random.Random(seed).choices(range(3, 1000), k=24) for seed in range(2)]
    requests = [(starts[n % 2][: 8 + n] + prompt[: n % 3], count) for n, (prompt, count) in enumerate(REQUESTS * 2)]
    mode = (
        f"continuous:max_num_batched_tokens=16,max_num_seqs=4,attention={attention},kv_blocks={kv_blocks},block_size=4"
    )
    model = load_model(deployment_of(mode))
    uncached, _ = served(mode, model, None, requests)
    assert served(f"{mode},prefix_caching=true", model, None, requests)[0] == uncached
    for seed in range(3):
        kept, _ = served(f"{mode},prefix_caching=true", model, random.Random(seed), requests)
        assert kept == {key: uncached[key] for key in kept}
