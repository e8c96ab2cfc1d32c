"""Warnings that are throttled per cause, so that one cause cannot suppress another."""

import re
import time

from rclpy.node import Node

THROTTLE_PERIOD_SECONDS, MAX_TRACKED_CAUSES = 10.0, 20


class ThrottledLogger:
    def __init__(self, node: Node) -> None:
        self._logger = node.get_logger()
        self._last_log_times: dict[str, float] = {}

    def warning(self, message: str) -> None:
        """Log `message` at most once per period. Messages that differ only in numbers are one."""
        now, cause = time.monotonic(), re.sub(r"[\d.-]+", "", message)
        self._last_log_times = {
            logged_cause: log_time
            for logged_cause, log_time in self._last_log_times.items()
            if now - log_time < THROTTLE_PERIOD_SECONDS
        }
        if cause not in self._last_log_times and len(self._last_log_times) < MAX_TRACKED_CAUSES:
            self._last_log_times[cause] = now
            self._logger.warning(message)
