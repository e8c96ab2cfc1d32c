"""Decoding depth image messages."""

import io
import struct
from typing import Any

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.color_messages import decode_raw_pixels
from uncertainty_perception.io.image_files import load_image
from uncertainty_perception.io.rvl import decode_rvl

DEPTH_DTYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}  # floats are meters
COMPRESSED_HEADER = struct.Struct("<iff")  # the format, and two quantization parameters
MAX_DEPTH_M = 65.5
SATURATED_DEPTH = 65535  # a depth camera's value for out of range


def is_depth_message(topic: str, message: Any) -> bool:
    """Return whether an Image or a CompressedImage on `topic` contains depth."""
    if hasattr(message, "format"):
        return "compressedDepth" in message.format
    return message.encoding in DEPTH_DTYPES and (message.encoding != "mono16" or "depth" in topic)


def decode_depth_message(message: Any, too_close_depth: float = 0) -> np.ndarray:
    """Return (H, W) uint16 millimeters, with 0 for no measurement and beyond `MAX_DEPTH_M`.

    -Inf, which means too close to measure, becomes `too_close_depth` meters.

    Raises:
        PerceptionError: The encoding is not one of depth, or the data is corrupt.
    """
    values = _decode_values(message)
    if values.dtype.kind == "f":
        values = np.where(values == -np.inf, too_close_depth, values)
        values = np.where((values > 0) & (values < MAX_DEPTH_M), values, 0) * 1000 + 0.5
    return values.astype(np.uint16)


def decode_depth_meters(message: Any) -> np.ndarray:
    """Return (H, W) float32 meters. 0, NaN and +Inf are no measurement, and -Inf is too close.

    Raises:
        PerceptionError: As `decode_depth_message`, or the image holds no measurement.
    """
    values = _decode_values(message)
    check_measured(values)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    return values * np.float32(0.001)


def check_measured(depth: np.ndarray) -> None:
    """Raise `PerceptionError` for the image of a dead or covered depth camera."""
    if not ((depth != 0) & (depth < np.inf)).any():
        raise PerceptionError("the depth image holds no measurement")


def _decode_values(message: Any) -> np.ndarray:
    if hasattr(message, "format"):
        values = _decode_compressed_depth(message)
    elif message.encoding in DEPTH_DTYPES:
        values = decode_raw_pixels(message, message.height, 1, DEPTH_DTYPES[message.encoding])
    else:
        raise PerceptionError(f"encoding {message.encoding!r} is neither 16UC1 nor 32FC1")
    return values if values.dtype.kind == "f" else values * (values != SATURATED_DEPTH)


def _decode_compressed_depth(message: Any) -> np.ndarray:
    content, origin = bytes(message.data), f"a depth frame ({message.format!r})"
    payload = content[COMPRESSED_HEADER.size :]
    if message.format.endswith("rvl"):
        values = decode_rvl(payload, origin)
    else:
        values = np.asarray(load_image(io.BytesIO(payload), origin))
    if not message.format.startswith("32FC1"):
        return values
    # Floats are stored as quantized inverse depth.
    _, scale, offset = COMPRESSED_HEADER.unpack_from(content)
    return np.divide(scale, values - np.float64(offset), np.zeros(values.shape), where=values > 0)
