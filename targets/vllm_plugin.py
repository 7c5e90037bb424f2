"""A scheduler class for vLLM that writes a batch log. It schedules exactly as vLLM's own class does.

    BATCHLENS_LOG=batches.jsonl vllm serve MODEL --scheduler-cls targets.vllm_plugin.LoggingScheduler
    bench run http://localhost:8000 --batch-log batches.jsonl

It is a scheduler and not a stat logger, because a stat logger is not told which requests a step held.
For the Responses API, also pass `--middleware targets.vllm_plugin.ResponseIds`.
"""

import json
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from targets.batch_logger import BatchLogger

ENGINE_ID = re.compile(r"(\d+_)?[a-z]+-(?P<name>[0-9a-f]{8}-[\d_]+)(-|$)")
"""vLLM wraps a request's `X-Request-ID`, as in `chatcmpl-ID-suffix`. One of several choices has its index in front."""
NO_ID = "The batch log cannot name Responses requests: start vLLM with --middleware targets.vllm_plugin.ResponseIds"

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]


@dataclass
class _Visit:
    """A client's request, which has a sequence in the engine for each of its prompts and choices."""

    arrived_s: float
    last_output_s: float | None = None
    sequences: list[Any] = field(default_factory=list)


def _name_of(engine_id: str) -> str:
    found = ENGINE_ID.match(engine_id)
    return found["name"] if found else engine_id


class LoggingScheduler(Scheduler):
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "LoggingScheduler":
        """vLLM uses a custom class whether or not it schedules asynchronously, so the choice is made here."""
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            cause = "under pipeline parallelism the steps overlap, which a batch log cannot describe"
            raise ValueError(f"{cause}: leave out --scheduler-cls, or --pipeline-parallel-size")
        return object.__new__(_AsyncLoggingScheduler if vllm_config.scheduler_config.async_scheduling else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._log = BatchLogger(os.environ.get("BATCHLENS_LOG", "batches.jsonl"))
        self._worker = os.getpid()
        self._last_end_s = 0.0
        # Releases that have --max-num-active-seqs admit requests by that limit.
        self._max_size = getattr(self, "max_num_active_reqs", self.max_num_running_reqs)
        self._batches: dict[int, dict[str, Any]] = {}
        """The steps that are scheduled and have not ended, by the identity of vLLM's description of each."""
        self._visits: dict[str, _Visit] = {}
        self._has_warned = False

    def add_request(self, request: Any) -> None:
        if request.request_id.startswith("resp_") and not self._has_warned:
            logging.getLogger("vllm").warning(NO_ID)
            self._has_warned = True
        # The engine takes requests only between steps, so the arrival is the front end's time, on the wall clock.
        arrived_s = time.monotonic() - (time.time() - request.arrival_time)
        visit = self._visits.setdefault(_name_of(request.request_id), _Visit(arrived_s))
        visit.sequences.append(request)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        start_s = time.monotonic()
        step = super().schedule(*args, **kwargs)
        if step.num_scheduled_tokens:
            _, waiting = self.get_request_counts()  # Requests wait in several queues, and this counts them all.
            self._batches[id(step)] = {
                "type": "batch",
                "start_s": start_s,
                "requests": list(map(_name_of, step.num_scheduled_tokens)),
                "worker": self._worker,
                "max_size": self._max_size,
                "queue_depth": waiting,
                "kv_used_fraction": self.kv_cache_manager.usage,
                "preemptions": len(step.preempted_req_ids or ()),
            }
        return step

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        end_s = time.monotonic()
        records = []
        batch = self._batches.pop(id(scheduler_output), None)
        if batch:
            # Asynchronous scheduling plans a step while the previous one still runs.
            records.append(batch | {"start_s": max(batch["start_s"], self._last_end_s), "end_s": end_s})
            self._last_end_s = end_s
            for name in self._visits.keys() & batch["requests"]:
                self._visits[name].last_output_s = end_s
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        for name, visit in list(self._visits.items()):
            if all(each.is_finished() for each in visit.sequences):
                del self._visits[name]
                times = {"arrived_s": visit.arrived_s, "last_output_s": visit.last_output_s}
                records.append({"type": "visit", "id": name, "worker": self._worker, **times})
        if records:
            self._log.write(records)
        return outputs


class _AsyncLoggingScheduler(LoggingScheduler, AsyncScheduler):
    pass


class ResponseIds:
    """ASGI middleware. vLLM's Responses route ignores `X-Request-ID`, so this copies it to the body's `request_id`."""

    def __init__(self, app: Callable[[Message, Receive, Any], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Any) -> None:
        name = dict(scope.get("headers", ())).get(b"x-request-id")
        if not (name and scope["path"].endswith("/responses")):
            return await self._app(scope, receive, send)

        async def receive_with_id() -> Message:
            message = await receive()
            body = message.get("body", b"")
            while message.get("more_body"):
                message = await receive()
                body += message.get("body", b"")
            return message | {"body": _with_id(body, f"resp-{name.decode('latin-1')}-0")}

        return await self._app(scope, receive_with_id, send)


def _with_id(body: bytes, request_id: str) -> bytes:
    """A body that is no JSON object is left for vLLM to refuse."""
    try:
        return json.dumps({"request_id": request_id} | json.loads(body)).encode()
    except (ValueError, TypeError):
        return body
