import numpy as np
import pytest

from uncertainty_perception.ros.perception.rate_limiter import RateLimiter


@pytest.mark.parametrize(
    ("max_rate", "expected_rate"), [(0, 30), (4, 4), (10, 10), (20, 20), (60, 30)]
)
def test_mean_rate_of_a_jittering_camera_is_the_limit(max_rate, expected_rate):
    limiter, stamps = (
        RateLimiter(),
        np.arange(900) / 30 + np.random.default_rng(0).normal(0, 0.002, 900),
    )
    accepted_count = sum(limiter.accept_frame(stamp, max_rate) for stamp in stamps)
    assert accepted_count / 30 == pytest.approx(expected_rate, rel=0.02)


def test_clock_that_jumps_back_or_ahead_gives_neither_a_stall_nor_a_burst():
    limiter = RateLimiter()
    stamps = (100.0, 5.0, 5.125, 500.0, 500.125, 500.25)
    assert [limiter.accept_frame(it, 4) for it in stamps] == [True, True, False, True, False, True]
