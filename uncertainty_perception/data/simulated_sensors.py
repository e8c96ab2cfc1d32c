"""Sparse range sensors, simulated from ground-truth depth."""

import math
from dataclasses import replace

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.ground_projection import GroundProjection, get_ground_projection
from uncertainty_perception.data.dataset import DatasetSplit, Example

SENSOR_TYPES = ("grid", "points", "scan")
RELATIVE_NOISE_STD = 0.02
GRID_SIZE, POINT_COUNT = 8, 200
SCAN_HEIGHT_M, SCAN_RESOLUTION = 0.2, math.radians(0.25)
# Adjacent pixels whose log depths differ by more lie on two surfaces, with a gap between them.
MAX_SURFACE_LOG_STEP = 0.1


def validate_sensor(sensor_type: str, split: DatasetSplit) -> None:
    """Raise `PerceptionError` if `split` lacks what simulating the sensor needs."""
    if not split.has_depth:
        raise PerceptionError(f"--measurements {sensor_type} needs {split.directory / 'depth'}")
    if sensor_type == "scan" and not split.extrinsics:
        raise PerceptionError(
            "--measurements scan needs extrinsics: set them in dataset.yaml, or give "
            "--camera-height and --camera-pitch"
        )


def add_measurements(example: Example, sensor_type: str, seed: int, index: int) -> Example:
    """Return the example at `index` of its split, with a simulated `context.measured_depth`."""
    measured_depth = simulate_sensor(example, sensor_type, np.random.default_rng([seed, index]))
    return replace(example, context=example.context._replace(measured_depth=measured_depth))


def simulate_sensor(example: Example, sensor_type: str, rng: np.random.Generator) -> np.ndarray:
    """Return noisy measurements as (H, W) float32 meters, with 0 for no measurement.

    Args:
        example: It must have depth, and for a scan also intrinsics and extrinsics.
        sensor_type: One of `SENSOR_TYPES`.
    """
    depth = example.depth
    assert depth is not None
    if sensor_type == "grid":
        indices = _select_grid_pixels(depth)
    elif sensor_type == "points":
        candidates = np.flatnonzero(depth > 0)
        indices = rng.choice(candidates, min(POINT_COUNT, len(candidates)), replace=False)
    elif sensor_type == "scan":
        assert example.camera_model and example.context.extrinsics
        projection = get_ground_projection(example.camera_model, example.context.extrinsics)
        indices = _select_scan_pixels(depth, projection)
    else:
        raise PerceptionError(f"sensor_type is {sensor_type!r}, expected one of {SENSOR_TYPES}")
    noise = rng.normal(1, RELATIVE_NOISE_STD, len(indices))
    measured_depth = np.zeros(depth.shape, np.float32)
    measured_depth.flat[indices] = depth.take(indices) * noise
    return measured_depth


def _select_grid_pixels(depth: np.ndarray) -> np.ndarray:
    """Return the flat index of each grid cell's center."""
    centers = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
    rows, columns = ((centers * size).astype(np.intp) for size in depth.shape)
    return (rows[:, None] * depth.shape[1] + columns).ravel()


def _select_scan_pixels(depth: np.ndarray, projection: GroundProjection) -> np.ndarray:
    """Return, for each bearing, the flat index of the nearest surface in the scan's plane."""
    offsets = projection.compute_heights(depth) - SCAN_HEIGHT_M
    log_depth = np.log(np.where(depth > 0, depth, np.nan))
    is_crossing = np.zeros(depth.shape, bool)
    for first, second in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        crosses = (offsets[first] > 0) != (offsets[second] > 0)
        crosses &= np.abs(log_depth[first] - log_depth[second]) < MAX_SURFACE_LOG_STEP
        is_first_closer = np.abs(offsets[first]) <= np.abs(offsets[second])
        is_crossing[first] |= crosses & is_first_closer
        is_crossing[second] |= crosses & ~is_first_closer
    indices = np.flatnonzero(is_crossing)
    indices = indices[np.argsort(depth.take(indices) * projection.planar_range.take(indices))]
    beams = np.floor(projection.bearing.take(indices) / SCAN_RESOLUTION)
    return indices[np.unique(beams, return_index=True)[1]]
