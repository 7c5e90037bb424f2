"""What a record says of the generator's own lateness. Times are given, not measured."""

import errno

import pytest
from pytest import approx

from tests.support.replies import DONE, delta
from tests.support.streams import END, chunk, record

TOKEN = delta(content="a")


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
