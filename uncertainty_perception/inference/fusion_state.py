"""What range fusion carries from frame to frame."""

import math

import numpy as np

TARGET_COVERAGE = 0.9
# Adaptive conformal inference: the change of log width for each unit of excess miss rate.
ADAPTATION_RATE = 1.0
MIN_INTERVAL_SCALE, MAX_INTERVAL_SCALE = 0.7, 8.0
FULL_WEIGHT_SAMPLE_COUNT = 50
COVERAGE_DECAY = 0.9  # for each frame
MEMORY_SECONDS = 10.0  # the time constant with which unconfirmed estimates fade
SCALE_SMOOTHING_SECONDS = 1.0
MIN_REMEMBERED_SCALE_STD = 0.15
IDLE_DECAY_RATIO = 0.2


class CoverageTracker:
    """Scales intervals so that they cover `TARGET_COVERAGE` of held-out measurements."""

    def __init__(self) -> None:
        self._log_scale = 0.0
        self._hit_count = self._sample_count = 0.0

    @property
    def interval_scale(self) -> float:
        return math.exp(self._log_scale)

    @property
    def coverage(self) -> float | None:
        """The recent fraction of held-out measurements inside their intervals."""
        return self._hit_count / self._sample_count if self._sample_count >= 1 else None

    def update(self, is_covered: np.ndarray, may_narrow: bool) -> None:
        """Add one frame's held-out measurements, as (N,) bool."""
        hit_count, sample_count = int(is_covered.sum()), len(is_covered)
        self._hit_count = COVERAGE_DECAY * self._hit_count + hit_count
        self._sample_count = COVERAGE_DECAY * self._sample_count + sample_count
        excess_misses = TARGET_COVERAGE * sample_count - hit_count
        step = ADAPTATION_RATE * excess_misses / max(sample_count, FULL_WEIGHT_SAMPLE_COUNT)
        minimum = math.log(MIN_INTERVAL_SCALE) if may_narrow else 0
        self._log_scale = min(max(self._log_scale + step, minimum), math.log(MAX_INTERVAL_SCALE))

    def fade(self, seconds: float) -> None:
        """Pass a frame without measurements."""
        self._hit_count *= COVERAGE_DECAY
        self._sample_count *= COVERAGE_DECAY
        self._log_scale *= math.exp(-seconds / MEMORY_SECONDS)


class ScaleMemory:
    """The network's scale error in recent frames, for a frame that has no anchors.

    `unverified_std` is the standard deviation of log scale that the last visible floor implied.
    """

    def __init__(self) -> None:
        self.weight = self.unverified_std = 0.0
        self._mean = self._variance = 0.0

    def update(self, log_scale: float, seconds: float) -> None:
        retained = self.weight * math.exp(-seconds / SCALE_SMOOTHING_SECONDS)
        deviation = log_scale - self._mean
        self._mean += (1 - retained) * deviation
        self._variance = retained * (self._variance + (1 - retained) * deviation**2)
        self.weight = 1.0

    def fade(self, seconds: float) -> None:
        decay = math.exp(-seconds / MEMORY_SECONDS)
        self.weight *= decay
        self.unverified_std *= decay

    def predict(self, unverified_std: float) -> tuple[float, float]:
        """Return the mean and variance of log scale: a mixture of the memory and no correction."""
        weight = self.weight
        variance = (
            weight * (self._variance + MIN_REMEMBERED_SCALE_STD**2)
            + (1 - weight) * unverified_std**2
            + weight * (1 - weight) * self._mean**2
        )
        return weight * self._mean, variance


class DisagreementDetector:
    """An integrator with hysteresis: it becomes active at level 1, and inactive at level 0."""

    def __init__(self) -> None:
        self.is_active = False
        self._level = 0.0

    def update(self, disagrees: bool | None, step: float) -> None:
        """`disagrees` is None for a frame without evidence, which lowers the level slowly."""
        direction = -IDLE_DECAY_RATIO if disagrees is None else 1 if disagrees else -1
        self._level = min(max(self._level + direction * step, 0), 1)
        if self._level in (0, 1):
            self.is_active = self._level == 1
