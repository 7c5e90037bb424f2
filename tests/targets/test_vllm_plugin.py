"""The vLLM plug-in, over a stand-in with the names and ids of vLLM 0.36's scheduler."""

import asyncio
import json
import runpy
import sys
import time
from types import SimpleNamespace

import pytest

from tests.support.paths import ROOT

NAME = "0123abcd-7"


class Scheduler:
    """It runs the first two sequences, and each needs `steps` steps."""

    max_num_running_reqs = 8
    max_num_active_reqs = 2
    kv_cache_manager = SimpleNamespace(usage=0.5)

    def __init__(self, vllm_config):
        self.running, self.waiting, self.kv_holding_waiting, self.async_kv_waiting = [], [], [], []

    def add_request(self, request):
        self.waiting.append(request)

    def get_request_counts(self):
        return len(self.running), len(self.waiting + self.kv_holding_waiting + self.async_kv_waiting)

    def schedule(self):
        while self.waiting and len(self.running) < self.max_num_active_reqs:
            self.running.append(self.waiting.pop(0))
        return SimpleNamespace(num_scheduled_tokens={each.request_id: 1 for each in self.running}, preempted_req_ids=())

    def update_from_output(self, step):
        for each in self.running:
            each.steps -= 1
        self.running = [each for each in self.running if each.steps]


class Request:
    def __init__(self, request_id, steps=1):
        self.request_id = request_id
        self.steps = steps
        self.arrival_time = time.time()

    def is_finished(self):
        return not self.steps


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    module = SimpleNamespace(Scheduler=Scheduler, AsyncScheduler=type("AsyncScheduler", (Scheduler,), {}))
    for name in ("scheduler", "async_scheduler"):
        monkeypatch.setitem(sys.modules, f"vllm.v1.core.sched.{name}", module)
    monkeypatch.setenv("BATCHLENS_LOG", str(tmp_path / "log"))
    return SimpleNamespace(**runpy.run_path(str(ROOT / "targets/vllm_plugin.py")))


def scheduler_of(plugin, stages=1):
    return plugin.LoggingScheduler(
        SimpleNamespace(
            scheduler_config=SimpleNamespace(async_scheduling=False),
            parallel_config=SimpleNamespace(pipeline_parallel_size=stages),
        )
    )


def log_of(scheduler, requests, folder):
    for request in requests:
        scheduler.add_request(request)
    while scheduler.running or scheduler.waiting:
        scheduler.update_from_output(scheduler.schedule())
    records = list(map(json.loads, (folder / "log").read_text().splitlines()))
    return ([each for each in records if each["type"] == kind] for kind in ("batch", "visit"))


@pytest.mark.parametrize("pattern", ["{}_chatcmpl-%s-9f8e7d6c", "{}_cmpl-%s-0-9f8e7d6c", "cmpl-%s-{}-9f8e7d6c"])
def test_the_choices_or_prompts_of_a_request_are_one_visit_that_ends_with_the_last(plugin, tmp_path, pattern):
    requests = [Request(pattern.format(index) % NAME, steps=index + 1) for index in range(2)]
    batches, visits = log_of(scheduler_of(plugin), requests, tmp_path)
    assert [each["requests"] for each in batches] == [[NAME, NAME], [NAME]]
    assert [(each["id"], each["last_output_s"]) for each in visits] == [(NAME, batches[-1]["end_s"])]


def test_the_limit_is_that_of_active_sequences_and_the_depth_that_of_every_queue(plugin, tmp_path):
    scheduler = scheduler_of(plugin)
    scheduler.kv_holding_waiting.append(Request("held"))
    scheduler.async_kv_waiting.append(Request("loading"))
    batches, _ = log_of(scheduler, map(Request, "abc"), tmp_path)
    assert [(each["max_size"], each["queue_depth"]) for each in batches] == [(2, 3), (2, 2)]


def test_pipeline_parallelism_is_refused_by_name(plugin):
    with pytest.raises(ValueError, match="pipeline parallelism"):
        scheduler_of(plugin, stages=2)


def test_a_responses_request_is_named_through_the_middleware(plugin, tmp_path):
    pieces = [{"body": b'{"input":', "more_body": True}, {"body": b' "Hi"}'}]
    bodies = []

    async def receive():
        return pieces.pop(0)

    async def app(scope, receive, send):
        bodies.append(json.loads((await receive())["body"]))

    scope = {"path": "/v1/responses", "headers": [(b"x-request-id", NAME.encode())]}
    asyncio.run(plugin.ResponseIds(app)(scope, receive, None))
    [body] = bodies
    _, [visit] = log_of(scheduler_of(plugin), [Request(f"{body['request_id']}_0-9f8e7d6c")], tmp_path)
    assert (body["input"], visit["id"]) == ("Hi", NAME)


def test_without_the_middleware_the_servers_log_names_it(plugin, tmp_path, caplog):
    log_of(scheduler_of(plugin), [Request("resp_5a4b3c2d_0-9f8e7d6c")], tmp_path)
    assert "--middleware targets.vllm_plugin.ResponseIds" in caplog.text
