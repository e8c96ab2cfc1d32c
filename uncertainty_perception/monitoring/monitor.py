"""The state machine behind `not_sure`. It reads no clock: the caller passes the time."""

import math
from typing import NamedTuple

from uncertainty_perception.monitoring.causes import VISIBILITY_FAULTS, Alert, Cause, Level
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.monitoring.scores import FrameScores

# As fractions of shift_limit: the alarm level rises above one, and decays fastest below the other.
RISE_THRESHOLD, FAST_DECAY_THRESHOLD = 0.95, 0.75
MIN_DECAY_RATE = 0.25
CAUSE_DEBOUNCE_SECONDS = 2.0
STALE_TIMEOUT_FACTOR = 5  # so that a slow model's cause does not alternate with NO_FRAMES
NAVIGATION_TIMEOUT_SECONDS = 0.5


class _Frame(NamedTuple):
    shift_ratio: float  # shift / shift_limit
    cause: Cause | None


class Monitor:
    """`alert` is None while the result can be trusted. Only good frames make it so.

    The alarm level runs from 0 to 1: an alert starts when it reaches 1, and ends at 0.
    `now` is the node's time, which may be simulated. `steady_time` is real time. Both are seconds.
    """

    def __init__(self, config: MonitorConfig) -> None:
        self.config = config
        self._frame_alert: Alert | None = Alert(Cause.NO_FRAMES_YET)
        self._alarm_level = 1.0
        self._recent_frames: list[_Frame] = []
        self._same_cause_seconds = 0.0
        self._disagreement: Cause | None = None

        self._last_now = math.inf
        self._has_received_frame = False
        self._seconds_since_frame = self._seconds_since_new_image = 0.0

        self._clock_time = self._clock_advance_time = math.nan
        self._is_clock_stopped = False
        self._navigation_alert: Alert | None = None
        self._navigation_time = math.inf

    @property
    def alert(self) -> Alert | None:
        disagreement = self._disagreement and Alert(self._disagreement)
        return self._frame_alert or disagreement or self._navigation_alert

    @property
    def cause(self) -> Cause | None:
        return self.alert.cause if self.alert else None

    @property
    def not_sure(self) -> bool:
        return self.alert is not None

    def observe(
        self, scores: FrameScores, now: float, age: float = 0, repeated: bool = False
    ) -> None:
        """Add a frame. `age` counts from its stamp. A `repeated` image equals a recent one."""
        config = self.config
        if not scores.is_finite:
            self._observe_fault(Alert(Cause.SCORES_NOT_FINITE), now)
        elif config.max_age and not abs(age) <= config.max_age:
            self._observe_fault(Alert(Cause.STALE_RESULT), now)
        elif not self._receive_frame(now):
            return
        elif repeated and config.freeze_time and scores.shift <= config.shift_limit:
            # It carries no new information. A flagged one counts, since a covered lens repeats too.
            if self._seconds_since_new_image > config.freeze_time:
                self._set_fault(Alert(Cause.FROZEN))
        else:
            self._update_alarm_level(scores, self._seconds_since_new_image)
            self._seconds_since_new_image = 0.0
            self._disagreement = scores.disagreement_cause

    def observe_bad_frame(self, message: str, now: float) -> None:
        """Add a frame that gave no result."""
        self._observe_fault(Alert(Cause.BAD_FRAME, message), now)

    def observe_navigation(self, error_message: str | None, steady_time: float) -> None:
        """Add a heartbeat of navigation_node, which is required from then on."""
        self._navigation_time = steady_time
        has_error = error_message is not None
        self._navigation_alert = (
            Alert(Cause.NAVIGATION_FAULT, error_message or "") if has_error else None
        )

    def check_watchdogs(self, now: float, steady_time: float) -> None:
        """Time out what `now` cannot: a stopped simulated clock, and navigation_node."""
        if now != self._clock_time:
            self._clock_time, self._clock_advance_time = now, steady_time
        self._is_clock_stopped = steady_time - self._clock_advance_time > self.config.timeout
        if self._is_clock_stopped:
            self._has_received_frame, self._seconds_since_frame = True, 0.0
            self._set_fault(Alert(Cause.CLOCK_STOPPED))
        if steady_time - self._navigation_time > NAVIGATION_TIMEOUT_SECONDS:
            self._navigation_alert = Alert(Cause.NAVIGATION_STOPPED)

    def tick(self, now: float) -> None:
        """Advance the time, and time out a camera that has stopped."""
        elapsed = max(now - self._last_now, 0)  # a looping bag turns the clock back
        self._last_now = now
        self._seconds_since_frame += elapsed
        self._seconds_since_new_image += elapsed
        factor = STALE_TIMEOUT_FACTOR if self.cause is Cause.STALE_RESULT else 1
        if self._has_received_frame and self._seconds_since_frame > factor * self.config.timeout:
            self._set_fault(Alert(Cause.NO_FRAMES))

    def stop(self) -> None:
        self._set_fault(Alert(Cause.MONITOR_STOPPED))

    def _receive_frame(self, now: float) -> bool:
        """Return whether the frame counts, which it does not while the clock is stopped."""
        self.tick(now)
        self._has_received_frame, self._seconds_since_frame = True, 0.0
        return not self._is_clock_stopped

    def _observe_fault(self, alert: Alert, now: float) -> None:
        if self._receive_frame(now):
            self._set_fault(alert)

    def _set_fault(self, alert: Alert) -> None:
        self._frame_alert, self._alarm_level = alert, 1.0
        self._recent_frames, self._same_cause_seconds = [], 0.0

    def _update_alarm_level(self, scores: FrameScores, seconds: float) -> None:
        threshold, trigger_count = self.config.shift_limit, self.config.trigger_frames
        frame = _Frame(scores.shift / threshold, scores.diagnose_shift(RISE_THRESHOLD * threshold))
        previous = self._recent_frames[-1] if self._recent_frames else _Frame(math.inf, None)
        window_size = 2 * trigger_count - 1
        frames = self._recent_frames = [*self._recent_frames, frame][-window_size:]
        # The time between two frames counts with the worse of them.
        rate = self._get_rise_rate(max(frame.shift_ratio, previous.shift_ratio))
        self._alarm_level = min(max(self._alarm_level + seconds * rate, 0), 1)
        is_flagged = frame.shift_ratio > 1
        is_triggered = is_flagged and sum(ratio > 1 for ratio, _ in frames) >= trigger_count
        if is_triggered or (is_flagged and self._frame_alert):
            self._alarm_level = 1.0

        # One fault gives one alert: its cause changes only to a lasting one, or a visibility fault.
        is_same_cause = frame.cause is previous.cause
        self._same_cause_seconds = self._same_cause_seconds + seconds if is_same_cause else 0.0
        current = self._frame_alert.cause if self._frame_alert else None
        is_newly_blind = frame.cause in VISIBILITY_FAULTS and current not in VISIBILITY_FAULTS
        is_unanimous = [cause for _, cause in frames].count(frame.cause) == window_size
        is_lasting = self._same_cause_seconds >= CAUSE_DEBOUNCE_SECONDS
        if self._alarm_level == 0:
            self._frame_alert = None
        elif current is None:
            if self._alarm_level == 1 and (cause := frame.cause or previous.cause):
                self._frame_alert = Alert(cause)
        elif frame.cause and (
            (is_unanimous and (is_newly_blind or is_lasting))
            or (is_triggered and current.level is Level.ERROR)
        ):
            self._frame_alert = Alert(frame.cause)

    def _get_rise_rate(self, shift_ratio: float) -> float:
        """Return the change of the alarm level in one second."""
        if shift_ratio > RISE_THRESHOLD:
            excess = (shift_ratio - RISE_THRESHOLD) / (1 - RISE_THRESHOLD)
            return min(excess, 1) / self.config.drift_time
        margin = (RISE_THRESHOLD - shift_ratio) / (RISE_THRESHOLD - FAST_DECAY_THRESHOLD)
        return -min(max(margin, MIN_DECAY_RATE), 1) / max(self.config.release_time, 1e-9)
