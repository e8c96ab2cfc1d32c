"""Validation of the arguments that users pass to `Estimator`."""

import math
from numbers import Real
from typing import Any

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.extrinsics import (
    MAX_OFFSET_M,
    MAX_PITCH,
    MIN_CAMERA_HEIGHT_M,
    CameraExtrinsics,
    reject_degrees,
)


def validate_image(rgb: Any) -> None:
    if not isinstance(rgb, np.ndarray):
        raise PerceptionError(f"the image must be a NumPy array, not {type(rgb).__name__}")
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
        raise PerceptionError(f"the image must be H×W×3 uint8, not {rgb.shape} {rgb.dtype}")


def validate_number(name: str, value: Any, minimum: float, maximum: float, unit: str) -> None:
    """Accept None, or a number from `minimum` to `maximum`."""
    if value is not None and not (isinstance(value, Real) and minimum <= float(value) <= maximum):
        raise PerceptionError(
            f"{name} must be from {minimum:.4g} to {maximum:.4g} {unit}, not {value!r}"
        )


def validate_focal_lengths(fx: Any, fy: Any) -> None:
    for name, value in (("fx", fx), ("fy", fy)):
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise PerceptionError(f"{name} must be a positive number of pixels, not {value!r}")
    if fx is None and fy is not None:
        raise PerceptionError("fy needs fx")


def parse_extrinsics(height: Any, pitch: Any, roll: Any) -> CameraExtrinsics | None:
    """Return None for a `height` of None or 0, as the nodes' parameter of that name does."""
    validate_number("camera_pitch", pitch, -MAX_PITCH, MAX_PITCH, "radians")
    validate_number("camera_roll", roll, -math.tau, math.tau, "radians")
    if height is None or (isinstance(height, Real) and height == 0):
        if pitch:
            raise PerceptionError("camera_pitch needs camera_height")
        reject_degrees(roll or 0)
        return None
    validate_number("camera_height", height, MIN_CAMERA_HEIGHT_M, MAX_OFFSET_M, "meters")
    return CameraExtrinsics.from_angles(height, pitch or 0, roll or 0)


def parse_measured_depth(depth: Any) -> np.ndarray | None:
    if depth is None:
        return None
    if not isinstance(depth, np.ndarray):
        raise PerceptionError(f"measured_depth must be a NumPy array, not {type(depth).__name__}")
    # Integers are most likely a depth camera's millimeters.
    if depth.dtype.kind != "f" or depth.ndim != 2 or not depth.size:
        raise PerceptionError(
            f"measured_depth must be H×W float32 in meters, not {depth.shape} {depth.dtype}"
        )
    return np.ascontiguousarray(np.ma.filled(depth, 0), np.float32)
