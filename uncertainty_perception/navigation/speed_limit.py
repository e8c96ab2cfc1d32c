"""The speed limit of one camera, and its arbitration between cameras."""

import math
from typing import NamedTuple

MIN_CONFIDENCE_RATIO = 0.4  # of the typical confidence, at which the limit reaches its minimum
RISE_PERCENT_PER_SECOND = 100.0  # a limit falls at once
VOTE_TIMEOUT_SECONDS = 1.0


class Limit(NamedTuple):
    """In percent of the top speed, or in m/s."""

    value: float = 100.0
    is_percentage: bool = True

    def reduce_to(self, percent: float) -> "Limit":
        """A speed in m/s is scaled, which satisfies both limits whatever the top speed is."""
        value = min(self.value, percent) if self.is_percentage else self.value * percent / 100
        return Limit(value, self.is_percentage)


def compute_speed_percent(
    confidence: float, typical_confidence: float, min_percent: float
) -> float:
    """Rise from `min_percent` to 100 in a smoothstep of the confidence. NaN gives the minimum."""
    ratio = confidence / max(typical_confidence, 1e-6)
    fraction = (ratio - MIN_CONFIDENCE_RATIO) / (1 - MIN_CONFIDENCE_RATIO)
    fraction = min(fraction, 1) if fraction > 0 else 0
    return min_percent + (100 - min_percent) * fraction**2 * (3 - 2 * fraction)


class Vote(NamedTuple):
    """`can_publish` is true where the camera's node has the SpeedLimit message type."""

    percent: float
    can_publish: bool
    timestamp: float


class SpeedLimitArbiter:
    """Each camera's node has one. A camera that has voted once is required from then on."""

    def __init__(self) -> None:
        self._votes: dict[str, Vote] = {}
        self._percent, self._update_time = 0.0, math.inf

    def add_vote(self, node_name: str, vote: Vote) -> None:
        self._votes[node_name] = vote

    def get_leader(self, now: float) -> str | None:
        """Return the one node that publishes the limit."""
        votes = self._get_fresh_votes(now)
        return min((name for name, vote in votes.items() if vote.can_publish), default=None)

    def describe_missing_votes(self, now: float, camera_count: int) -> str | None:
        if timed_out := sorted(self._votes.keys() - self._get_fresh_votes(now).keys()):
            return f"no word from {', '.join(timed_out)}"
        if len(self._votes) < camera_count:
            return f"heard {len(self._votes)} of {camera_count} cameras"
        return None

    def update_percent(self, now: float, camera_count: int, min_percent: float) -> float:
        requested = [vote.percent for vote in self._get_fresh_votes(now).values()]
        if self.describe_missing_votes(now, camera_count):
            requested.append(min_percent)
        rise = RISE_PERCENT_PER_SECOND * max(now - self._update_time, 0)
        self._percent = min(*requested, max(self._percent + rise, min_percent))
        self._update_time = now
        return self._percent

    def _get_fresh_votes(self, now: float) -> dict[str, Vote]:
        votes = self._votes.items()
        return {name: vote for name, vote in votes if now - vote.timestamp < VOTE_TIMEOUT_SECONDS}
