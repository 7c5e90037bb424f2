"""Servers that look quick because they fail, do less or remember, and the load that a gate's bursts put on a URL."""

import json
import time
from contextlib import contextmanager
from itertools import count

import pytest

from tests.support.commands import bench, truth
from tests.support.mock_server import mock_server
from tests.support.replies import CHAT

pytestmark = pytest.mark.load
# With replies of 50 ms, this keeps two requests in flight, and Poisson arrivals at its rate would bring up to five.
TWO_IN_FLIGHT = "--rate 36 --arrivals even --output-tokens 8 --no-stream --duration 1 --warmup 0.1 --rounds 2"


@contextmanager
def chat_server(answer):
    with mock_server({"/v1/models": {"data": [{"id": "m"}]}, "/v1/chat/completions": answer}) as (url, _):
        yield url


def in_full(request):
    body = json.loads(request.body)
    usage = {"prompt_tokens": len(body["messages"][0]["content"].split()), "completion_tokens": body["max_tokens"]}
    time.sleep(0.05)
    return {"choices": [{"message": {"content": " a" * body["max_tokens"]}, "finish_reason": "length"}], "usage": usage}


def test_a_gates_bursts_give_a_url_no_more_at_once_than_its_load_would(truth_server, tmp_path):
    urls = [truth_server("--ttft-ms", 15) for _ in range(2)]
    run = bench(f"gate {' '.join(urls)} {TWO_IN_FLIGHT}", tmp_path)
    largest = [curve["largest_burst"] for curve in run.summary["curves"]]
    assert largest == [5, 5]
    assert [truth(url)["peak_in_flight"] for url in urls] == largest


def test_a_candidate_that_fails_requests_only_while_it_is_busy_does_not_pass(tmp_path):
    in_flight, busy_arrivals = set(), count()

    def fails_when_busy(request):
        in_flight.add(request.headers["x-request-id"])
        reply = in_full(request) if len(in_flight) < 4 or next(busy_arrivals) % 10 >= 3 else (500, {}, {})
        in_flight.remove(request.headers["x-request-id"])
        return reply

    with chat_server(in_full) as baseline, chat_server(fails_when_busy) as candidate:
        run = bench(f"gate {baseline} {candidate} {TWO_IN_FLIGHT} --tolerance error_rate=5%", tmp_path)
    [errors] = run.summary["checks"]
    assert run.exit_code in (1, 3)
    assert errors["candidate_value"] > 0.05
    assert run.summary["curves"][1]["failed_requests"] > 0


def test_a_candidate_that_only_says_sorry_does_not_pass(tmp_path):
    sorry = {"choices": [{"message": {"content": "Sorry."}, "finish_reason": "stop"}]}
    with chat_server(in_full) as baseline, chat_server(sorry) as candidate:
        run = bench(f"gate {baseline} {candidate} {TWO_IN_FLIGHT}", tmp_path)
    [median] = (check for check in run.summary["checks"] if check["metric"] == "latency.p50")
    assert run.exit_code == 3
    assert "less work" in median["reason"]


@pytest.mark.parametrize(
    ("new_s", "flags", "passes"), [(0.3, "", False), (0.3, "--rounds 5", False), (0.02, "--rounds 5", True)]
)
def test_a_replay_passes_only_if_no_cache_answered_it(tmp_path, new_s, flags, passes):
    cache = set()

    def caching(request):
        is_cached = request.body in cache
        cache.add(request.body)
        time.sleep(0.02 if is_cached else new_s)
        return CHAT

    bodies = [{"model": "m", "messages": [{"role": "user", "content": f"question {n}"}]} for n in range(40)]
    lines = [json.dumps({"timestamp": n / 50, "request": body}) for n, body in enumerate(bodies)]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    with chat_server(caching) as url:
        run = bench(f"run {url} --replay log.jsonl --slo 'latency.p50<100ms' {flags}", tmp_path)
    assert run.exit_code in ((0,) if passes else (1, 3)), run.stdout
