"""A scheduler class for vLLM that writes a batch log. It schedules exactly as vLLM's own class does.

    BATCHLENS_LOG=batches.jsonl vllm serve MODEL --scheduler-cls targets.vllm_plugin.LoggingScheduler
    bench run http://localhost:8000 --batch-log batches.jsonl

It is a scheduler and not a stat logger, because a stat logger is not told which requests a step held.
"""

import os
import re
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from targets.batch_logger import BatchLogger

ENGINE_ID = re.compile(r"[a-z]+-([0-9a-f]{8}-[\d_]+)(-|$)")
"""vLLM wraps a request's `X-Request-ID`, as in `chatcmpl-ID-suffix`."""


class LoggingScheduler(Scheduler):
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "LoggingScheduler":
        """vLLM uses a custom class whether or not it schedules asynchronously, so the choice is made here."""
        return object.__new__(_AsyncLoggingScheduler if vllm_config.scheduler_config.async_scheduling else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._log = BatchLogger(os.environ.get("BATCHLENS_LOG", "batches.jsonl"))
        self._worker, self._last_end_s = os.getpid(), 0.0
        self._batches: dict[int, dict[str, Any]] = {}
        """The steps that are scheduled and have not ended, by the identity of vLLM's description of each."""
        self._visits: dict[str, tuple[Any, dict[str, Any]]] = {}

    def add_request(self, request: Any) -> None:
        # The engine takes requests only between steps, so the arrival is the front end's time, on the wall clock.
        arrived_s = time.monotonic() - (time.time() - request.arrival_time)
        name = found[1] if (found := ENGINE_ID.match(request.request_id)) else request.request_id
        visit = {"type": "visit", "id": name, "arrived_s": arrived_s, "last_output_s": None, "worker": self._worker}
        self._visits[request.request_id] = request, visit
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        start_s, step = time.monotonic(), super().schedule(*args, **kwargs)
        if names := [self._visits[name][1]["id"] for name in step.num_scheduled_tokens]:
            self._batches[id(step)] = {
                "type": "batch",
                "start_s": start_s,
                "requests": names,
                "worker": self._worker,
                "max_size": self.max_num_running_reqs,
                "queue_depth": len(self.waiting),
                "kv_used_fraction": self.kv_cache_manager.usage,
                "preemptions": len(step.preempted_req_ids or ()),
            }
        return step

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        records, end_s = [], time.monotonic()
        if batch := self._batches.pop(id(scheduler_output), None):
            # Asynchronous scheduling plans a step while the previous one still runs.
            records.append(batch | {"start_s": max(batch["start_s"], self._last_end_s), "end_s": end_s})
            self._last_end_s = end_s
            for name in self._visits.keys() & scheduler_output.num_scheduled_tokens:
                self._visits[name][1]["last_output_s"] = end_s
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        ended = [name for name, (request, _) in self._visits.items() if request.is_finished()]
        if records := records + [self._visits.pop(name)[1] for name in ended]:
            self._log.write(records)
        return outputs


class _AsyncLoggingScheduler(LoggingScheduler, AsyncScheduler):
    pass
