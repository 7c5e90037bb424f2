"""Tests of setup files, and of how several models share a device."""

import pytest

from targets.scheduling.model_selector import ModelSelector
from targets.scheduling.work import Output
from targets.settings import InputError, parse_setup
from tests.support.commands import bench
from tests.support.paths import ROOT
from tests.support.virtual_clock import jobs_of, new_scheduler

SETUPS = ROOT / "examples/setups"


def turns(shared, arrivals, mode="none", tokens=1):
    """Return the model that runs in each step, given the order in which requests for the models arrived."""
    schedulers = {name: new_scheduler(mode) for name in "sf"}
    for name, job in zip(arrivals, jobs_of(*((at_s, 1, tokens) for at_s in range(len(arrivals)))), strict=True):
        schedulers[name].submit(job)
    selector, order = ModelSelector(schedulers, shared), ""
    while turn := selector.plan(100):
        name, plan = turn
        schedulers[name].complete(plan, [Output(job.key, [1]) for job in plan.jobs], 0, 1)
        order += name
    return order


def test_a_shared_queue_is_first_come_first_served_and_per_model_queues_are_round_robin():
    assert turns(True, "sssff") == "sssff"
    assert turns(False, "sssff") == "sfsfs"


def test_the_head_of_a_shared_queue_is_batched_with_later_requests_for_the_same_model():
    assert turns(True, "sfsf", "dynamic", tokens=2) == "ssff"
    assert turns(False, "sfsf", "dynamic", tokens=2) == "sfsf"


def test_a_setups_keys_can_be_set_from_the_command_line():
    setup = parse_setup(f"{SETUPS}/shared-queue.toml:queues=pools,fast.max_batch_size=3")
    assert setup.workers == [["fast"], ["slow"]]
    assert setup.models["fast"].new_policy().max_batch_size == 3


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ('queue = "shared"\n[models]\na = "none"', "", "did you mean 'queues'"),
        ('queues = "pool"\n[models]\na = "none"', "", "did you mean 'pools'"),
        ('[models]\na = "dynamic:max_wait=1"', "", "did you mean 'max_wait_ms'"),
        ('[models]\na = "none"', ":b.device=cpu", "MODEL.key for one of a"),
        ("[models]", "", "models"),
    ],
)
def test_the_error_for_an_invalid_setup_file_names_the_cause(tmp_path, content, keys, message):
    (tmp_path / "setup.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        parse_setup(f"{tmp_path}/setup.toml{keys}")


@pytest.mark.load
def test_a_slow_model_blocks_a_fast_one_unless_it_has_its_own_worker(tmp_path):
    targets = f"shared={SETUPS}/shared-queue.toml pools={SETUPS}/worker-pools.toml"
    run = bench(f"compare {targets} -p two-models --rate 70 --duration 2 --warmup 0 --rounds 1", tmp_path)
    assert run.summary["results"][0]["model"] == "fast (synthetic) + slow (synthetic)"
    assert [group["name"] for group in run.summary["results"][0]["groups"]] == ["fast", "slow"]
    shared, pools = (
        run.table("requests", trials).merge(run.table("split", trials)).query("model == 'fast'").busy_wait_ms
        for trials in ("*-shared-*measured1", "*-pools-*measured1")
    )
    assert pools.quantile(0.9) < 50
    assert shared.quantile(0.9) > 100
