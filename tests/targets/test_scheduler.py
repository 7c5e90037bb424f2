import pytest
from hypothesis import given
from hypothesis import strategies as st

from targets.policies import Gang, Policy, Step, Wait
from targets.scheduling.decisions import PolicyFault
from targets.scheduling.work import Output, Row
from tests.support.virtual_clock import jobs_of, new_scheduler, play

MODES = [
    "bucketed:max_batch_size=4,buckets=8+16,",
    "adaptive:max_batch_size=6,target_latency_ms=100,",
    "none:",
    "static:batch_size=3,",
    "dynamic:max_batch_size=4,",
    "dynamic:max_batch_size=5,preferred_batch_sizes=2+4,",
    "continuous:max_num_seqs=4,max_num_batched_tokens=16,",
    "continuous:max_num_seqs=4,max_num_batched_tokens=16,chunked_prefill=false,",
]
REQUESTS = st.lists(st.tuples(st.floats(0, 0.5), st.integers(1, 40), st.integers(1, 25)), min_size=1, max_size=25)


@pytest.mark.parametrize("mode", MODES)
@given(
    requests=REQUESTS,
    kind=st.sampled_from(["decoder", "encoder", "one-step"]),
    kv_blocks=st.sampled_from([10, 17, 500]),
    limits=st.sampled_from(["", "max_queue_size=3", "queue_timeout_ms=40"]),
)
def test_every_request_ends_once_within_the_limits_and_leaks_no_blocks(mode, requests, kind, kv_blocks, limits):
    scheduler = new_scheduler(f"{mode}kv_blocks={kv_blocks},block_size=4,{limits}", kind)
    decoder = kind == "decoder"
    jobs = jobs_of(*requests)

    def step_s(rows):
        blocks = [block for job in jobs for block in job.block_table]
        assert len(blocks) == len(set(blocks))
        assert not decoder or all(len(row.job.block_table) * 4 >= row.start + row.tokens for row in rows if row.job)
        return 0.01

    history = play(scheduler, jobs, step_s)
    assert sorted(key for key, _, _ in history.ended) == list(range(len(jobs)))
    for job, outcome in zip(jobs, history.outcomes, strict=True):
        assert (outcome == "too_long") == (decoder and job.prompt_tokens + job.max_tokens > 4 * kv_blocks)
        assert limits or outcome in ("length", "too_long")
        assert len(job.tokens) == job.prompt_tokens + job.max_tokens * (outcome == "length")
    assert all(0 < len(batch.requests) <= scheduler.policy.max_batch_size for batch in history.batches)
    if decoder:
        assert scheduler.pool.used_fraction == 0
        needed = sum(len(job.tokens) - 1 for job in jobs if len(job.tokens) > job.prompt_tokens)
        assert sum(batch.useful_tokens - batch.recomputed_tokens for batch in history.batches) == needed
    if decoder and mode.endswith("tokens=16,"):
        assert all(batch.computed_tokens <= 16 for batch in history.batches)


def test_the_newest_request_is_preempted_and_then_recomputed():
    history = play(new_scheduler("continuous:kv_blocks=4,block_size=4"), jobs_of((0, 4, 10), (0, 4, 10)))
    # Each fills two blocks in five steps. The older then needs a third, so the newer loses its 8 cached tokens.
    assert [batch.requests for batch in history.batches] == [["0", "1"]] * 5 + [["0"]] * 5 + [["1"]] * 5
    assert [batch.preemptions for batch in history.batches].index(1) == 5
    assert sum(batch.recomputed_tokens for batch in history.batches) == 8


def test_a_gang_is_cut_to_what_the_cache_can_hold():
    batches = play(new_scheduler("static:batch_size=3,kv_blocks=2"), jobs_of(*[(0, 8, 1)] * 3)).batches
    assert [(len(batch.requests), batch.trigger) for batch in batches] == [(2, "kv_full"), (1, "flush")]


def test_queue_limits_refuse_the_newest_and_time_out_the_oldest():
    assert play(new_scheduler("none:max_queue_size=2"), jobs_of(*[(0, 1, 1)] * 3)).outcomes[2] == "queue_full"
    history = play(new_scheduler("static:queue_timeout_ms=50"), jobs_of((1, 1, 1)))
    assert history.ended == [(0, 1.05, "queue_timeout")]


def test_a_job_cancelled_while_on_the_device_frees_its_blocks_and_idles_its_slot():
    scheduler = new_scheduler("static:batch_size=2,kv_blocks=4")
    for job in jobs_of((0, 4, 5), (0, 4, 5)):
        scheduler.submit(job)
    plan = scheduler.plan(0)
    scheduler.cancel(0)
    scheduler.complete(plan, [Output(0, [1]), Output(1, [1])], 0, 1)
    assert scheduler.pool.used_fraction == 0.25
    assert [row.job and row.job.key for row in scheduler.plan(1).rows] == [None, 1]


def test_a_failed_step_fails_only_its_own_requests():
    scheduler = new_scheduler("none")
    for job in jobs_of((0, 4, 5), (0, 4, 5)):
        scheduler.submit(job)
    assert [failure.key for failure in scheduler.fail(scheduler.plan(0), "out of memory")] == [0]
    assert play(scheduler, []).ended == [(1, pytest.approx(0.05), "length")]


@pytest.mark.parametrize(
    ("decide", "fault"),
    [
        (lambda state: Gang([state.waiting[0]] * 2, ""), "twice"),
        (lambda state: Gang(list(state.waiting), ""), "over its max_batch_size"),
        (lambda state: Gang([], ""), "no progress"),
        (lambda state: Gang(jobs_of((0, 1, 1)), ""), "neither waiting nor running"),
        (lambda state: Wait(state.now_s), "no progress"),
        (lambda state: Wait(float("inf")), "no progress"),
        (lambda state: Step([(state.waiting[0], 5)]), "asked for 5 tokens"),
        (lambda state: None, "returned None"),
        (lambda state: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_an_invalid_decision_raises_a_policy_fault(decide, fault):
    policy = type("Mine", (Policy,), {"max_batch_size": 2, "decide": staticmethod(decide)})()
    with pytest.raises(PolicyFault, match=f"policy Mine .*{fault}"):
        play(new_scheduler("none", policy=policy), jobs_of(*[(0, 4, 1)] * 3))


def running_with_a_new_prompt(mode):
    """Return a scheduler in mid-step, with two requests in decode and, if the mode admits it, a third in prefill."""
    scheduler, jobs = new_scheduler(mode), jobs_of((0, 5, 9), (1, 5, 9), (2, 40, 9))
    for job in jobs[:2]:
        scheduler.submit(job)
    scheduler.complete(scheduler.plan(3), [Output(0, [1]), Output(1, [1])], 3, 4)
    scheduler.submit(jobs[2])
    return scheduler, jobs, scheduler.plan(4)


@pytest.mark.parametrize("ending", ["complete", "fail", "shed"])
@pytest.mark.parametrize("mode", ["continuous", "dynamic"])
def test_a_request_cancelled_during_its_step_keeps_its_blocks_until_that_step_ends(mode, ending):
    scheduler, jobs, plan = running_with_a_new_prompt(mode)
    for job in jobs:
        scheduler.cancel(job.key)
    assert all(len(row.job.block_table) * 16 >= row.start + row.tokens for row in plan.rows)
    if ending == "complete":
        scheduler.complete(plan, [Output(job.key, [1]) for job in plan.jobs], 4, 5)
    else:
        assert getattr(scheduler, ending)(plan, "") == []
    assert scheduler.pool.used_fraction == 0


def test_running_out_of_memory_sheds_the_prompts_first_and_then_the_newest_request():
    scheduler, jobs, plan = running_with_a_new_prompt("continuous")
    assert [(each.key, each.cause) for each in scheduler.shed(plan, "")] == [(2, "out_of_memory")]
    assert [each.key for each in scheduler.shed(scheduler.plan(5), "")] == [1]
    assert scheduler.plan(6).rows == [Row(jobs[0], 5, 1, 1)]
