"""Latency measurement."""

import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from uncertainty_perception.inference.prediction import MAP_FIELDS
from uncertainty_perception.inference.predictor import Predictor

ROUND_COUNT = 10

Case = TypeVar("Case")


def predict_all_maps(predictor: Predictor, rgb: np.ndarray) -> None:
    """Predict from (H, W, 3) uint8, and compute every lazy map."""
    prediction = predictor(rgb, fx=rgb.shape[1])
    for task, fields in MAP_FIELDS.items():
        for field in fields:
            getattr(getattr(prediction, task), field, None)


def time_interleaved(
    cases: Mapping[Case, Callable[[], object]], seconds: float
) -> dict[Case, np.ndarray]:
    """Run each case for `seconds` in total, and return its latencies in milliseconds.

    The cases alternate, so that a change in system load affects all of them equally.
    """
    latencies: dict[Case, list[float]] = {case: [] for case in cases}
    for _ in range(ROUND_COUNT):
        for case, run in cases.items():
            run()  # warms the caches
            deadline, now = time.perf_counter() + seconds / ROUND_COUNT, -math.inf
            while now < deadline:
                start = time.perf_counter()
                run()
                latencies[case].append(1000 * ((now := time.perf_counter()) - start))
    return {case: np.array(values) for case, values in latencies.items()}


def format_latency(latencies: np.ndarray) -> str:
    """Format the median of (N,) milliseconds, with the 5th and 95th percentiles."""
    return "{:.1f} ms ({:.1f} to {:.1f})".format(*np.percentile(latencies, [50, 5, 95]))
