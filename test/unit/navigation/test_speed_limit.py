import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from uncertainty_perception.navigation.speed_limit import (
    Limit,
    SpeedLimitArbiter,
    Vote,
    compute_speed_percent,
)


def test_limit_falls_smoothly_from_typical_confidence_to_minimum():
    limits = np.array([compute_speed_percent(percent / 100, 0.7, 10) for percent in range(101)])
    assert (limits[70:] == 100).all() and limits[69] < 100 and limits[0] == 10
    assert 0 <= np.diff(limits).min() <= np.diff(limits).max() < 4
    assert compute_speed_percent(math.nan, 0.7, 10) == 10


@given(st.floats(), st.floats(0, 1), st.floats(1, 100), st.floats(0.01, 100), st.booleans())
def test_limit_is_positive_and_never_exceeds_speed_filter(
    confidence, typical_confidence, min_percent, filter_limit, is_percentage
):
    percent = compute_speed_percent(confidence, typical_confidence, min_percent)
    limit = Limit(filter_limit, is_percentage).reduce_to(percent)
    assert 0 < limit.value <= filter_limit * (1 + 1e-12) and limit.is_percentage == is_percentage


def test_lowest_vote_wins_and_missing_vote_gives_minimum():
    arbiter = SpeedLimitArbiter()

    def vote_for_two_seconds(start_time, **percents):
        for now in start_time + np.arange(20) / 10:
            for name, percent in percents.items():
                arbiter.add_vote(name, Vote(percent, name != "a", now))
            limit = arbiter.update_percent(now, 3, 10)
        return limit, arbiter.get_leader(now)

    assert vote_for_two_seconds(0, b=100, c=60) == (10, "b")
    assert vote_for_two_seconds(2, a=80, b=100, c=60) == (60, "b")
    assert vote_for_two_seconds(4, a=80, c=100) == (10, "c")
    assert arbiter.describe_missing_votes(5.9, 3) == "no word from b"
    assert vote_for_two_seconds(6, a=100, b=100, c=100) == (100, "b")
