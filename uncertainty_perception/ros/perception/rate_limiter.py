"""Drops the frames beyond a rate."""

import math


class RateLimiter:
    def __init__(self) -> None:
        self._due_time = -math.inf

    def accept_frame(self, now: float, max_rate: float) -> bool:
        """Return whether a frame at `now` seconds is due. A `max_rate` of 0 accepts every one."""
        period = 1 / max_rate if max_rate else 0.0
        if 0 < self._due_time - now <= period:  # more only after the clock has jumped back
            return False
        # A frame that is a little late keeps the schedule, so that the mean rate is `max_rate`.
        is_on_schedule = 0 <= now - self._due_time < period
        self._due_time = (self._due_time if is_on_schedule else now) + period
        return True
