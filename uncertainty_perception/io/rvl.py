"""The RVL codec of compressed_depth_image_transport (Wilson 2017)."""

import struct

import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.image_files import check_image_size

SIZE_HEADER = struct.Struct("<II")  # the width and the height


def decode_rvl(content: bytes, origin: object) -> np.ndarray:
    """Return (H, W) uint16, or raise `PerceptionError` that names `origin`.

    The stream repeats a count of zeros, a count of other pixels, and those pixels' differences.
    """
    try:
        width, height = SIZE_HEADER.unpack_from(content)
        check_image_size(width, height, origin)
        numbers = _decode_numbers(content[SIZE_HEADER.size :])
        is_difference = np.zeros(len(numbers), bool)
        is_measured = np.zeros(width * height, bool)
        index = pixel = 0
        while pixel < len(is_measured):
            start, count = pixel + int(numbers[index]), int(numbers[index + 1])
            pixel, index = start + count, index + 2 + count
            is_measured[start:pixel] = is_difference[index - count : index] = True
        zigzag = numbers[is_difference]
        depth = np.zeros(is_measured.shape, np.uint16)
        depth[is_measured] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    except PerceptionError:
        raise
    except (struct.error, IndexError, ValueError):
        raise PerceptionError(f"{origin} is corrupt or truncated RVL") from None
    return depth.reshape(height, width)


def _decode_numbers(content: bytes) -> np.ndarray:
    """A number has three bits in each nibble, the lowest first. The fourth bit continues it."""
    # A little-endian word holds eight nibbles, the first in its highest bits.
    octets = np.frombuffer(content, "<u4", len(content) // 4).byteswap().view(np.uint8)
    nibbles = np.column_stack([octets >> 4, octets & 15]).ravel()
    ends = np.flatnonzero(nibbles < 8) + 1
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    shifts = 3 * (np.arange(ends[-1]) - np.repeat(starts, lengths))
    return np.add.reduceat(
        (nibbles[: ends[-1]] & 7).astype(np.int64) << shifts.clip(max=30), starts
    )
