"""Conversion of 16-bit images, whose sensors often fill only the low 10, 12 or 14 bits."""

import cv2
import numpy as np

from uncertainty_perception.core.errors import PerceptionError

MAX_PARTIAL_BIT_DEPTH = 14


def convert_to_8_bits(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Scale uint16 `pixels` of `bit_depth` bits to uint8. A `bit_depth` of 0 is unknown.

    Raises:
        PerceptionError: The values exceed `bit_depth`, or leave the full range in doubt.
    """
    maximum = int(pixels.max())
    if not bit_depth and 0 < maximum.bit_length() <= MAX_PARTIAL_BIT_DEPTH:
        raise PerceptionError(
            f"the largest value of a 16-bit image is {maximum}: set bit_depth (--bit-depth) to "
            "the sensor's, such as 10 or 12, or to 16 if the scene is just too dark"
        )
    if bit_depth and maximum.bit_length() > bit_depth:
        raise PerceptionError(f"bit_depth is {bit_depth}, but the image holds the value {maximum}")
    return cv2.convertScaleAbs(pixels, alpha=255 / (2 ** (bit_depth or 16) - 1))
