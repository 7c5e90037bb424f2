"""What a record says of the generator's own lateness. Times are given, not measured."""

import errno
import time
from types import SimpleNamespace

import pytest
from pytest import approx

from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.generator.exchange import Exchange
from harness.generator.jobs import LoadPlan
from harness.generator.requests import Prepared
from harness.traffic.timing import Timing
from tests.support.replies import DONE, HEAD, api_for, delta

PLAN = LoadPlan(endpoint=Endpoint(origin=""), trial_id="", routes=[], timing=Timing(0, 1, 0), timeout_s=9)
TOKEN, END = delta(content="a"), b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def record(*reads, stamped=True, error=None):
    """Build a record from reads. Each read is its bytes, its time, and the time of the previous poll."""
    poll_clock, ended = SimpleNamespace(polled_s=0), []
    exchange = Exchange(Prepared("id", Route("", "", "chat", ""), api_for(), 1, 1, b""), 0, poll_clock, ended.append)
    zero_s = time.monotonic()
    for data, read_s, polled_s in [(HEAD, 0, 0), *reads]:
        poll_clock.polled_s = zero_s + polled_s
        exchange.received(data, zero_s + read_s, stamped)
    if error:
        exchange.broke(error)
    assert ended == [exchange]
    return exchange.record(PLAN, zero_s)


def lags(made):
    return made.first_read_lag_ms, made.last_read_lag_ms, made.late_gaps


def test_an_output_that_ends_its_read_is_exact_however_late_the_read_was():
    made = record(*((chunk(TOKEN), second, 0) for second in range(1, 41)), (chunk(DONE) + END, 50, 0))
    assert made.first_output_s == approx(1)
    assert made.last_output_s == approx(40)
    assert made.itl_ms == [1000] * 39
    assert lags(made) == (0, 0, 0)


def test_outputs_that_share_a_read_may_be_as_old_as_the_last_poll():
    made = record((chunk(TOKEN) * 2, 1, 0.7), (chunk(TOKEN) + chunk(DONE) + END, 2, 1.999))
    assert lags(made) == approx((300, 1, 2))


def test_without_the_kernels_timestamps_every_read_may_be_as_old_as_the_last_poll():
    made = record((chunk(TOKEN), 1, 0.998), (chunk(TOKEN), 2, 1.997), (chunk(DONE) + END, 3, 0), stamped=False)
    assert lags(made) == approx((2, 3, 0))


@pytest.mark.parametrize(("number", "cause"), [(errno.ECONNRESET, "cut_stream"), (errno.ENOBUFS, "generator_limit")])
def test_outputs_before_a_break_are_kept(number, cause):
    made = record((chunk(TOKEN), 1, 1), (chunk(TOKEN), 2, 2), error=OSError(number, ""))
    assert made.error == cause
    assert made.chunks == 2
