"""Bit depths, converted Bayer images, and depth images."""

import struct
from itertools import groupby
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from support.synthetic_bag import build_image
from uncertainty_perception import PerceptionError
from uncertainty_perception.io.color_messages import decode_color_message
from uncertainty_perception.io.depth_messages import decode_depth_message, decode_depth_meters
from uncertainty_perception.io.image_files import decode_image

GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def expand_gray(max_value):
    return (GRAY * (max_value / 255)).round().astype(np.uint16)


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_partial_range_needs_bit_depth(bit_depth):
    pixels = expand_gray(2**bit_depth - 1)
    png = SimpleNamespace(format="mono16; png compressed", data=cv2.imencode(".png", pixels)[1])
    for message in (build_image(0, "mono16", pixels), png):
        assert np.array_equal(decode_color_message(message, bit_depth)[..., 0], GRAY)
        assert decode_color_message(message, 16).max() <= 64
        with pytest.raises(PerceptionError, match=f"is {pixels.max()}: set bit_depth"):
            decode_color_message(message)
        with pytest.raises(PerceptionError, match="bit_depth is 9"):
            decode_color_message(message, 9)


@pytest.mark.parametrize("max_value", [100, 255, 1023, 4095, 65535])
@pytest.mark.parametrize("magic", ["P5", "P2"])
def test_pgm_maxval_is_honored(magic, max_value):
    pixels = expand_gray(max_value)
    content = pixels.astype(">u2" if max_value > 255 else "u1").tobytes()
    if magic == "P2":
        content = "".join(f"{value}\n" for value in pixels.ravel()).encode()
    header = f"{magic}\n# 1 2 3\n16 16\n{max_value}\n".encode()
    assert decode_image(header + content, "a.pgm")[..., 0] == pytest.approx(GRAY * 1.0, abs=2)


def test_bayer_that_the_plugin_converted_to_gray_stays_gray():
    data = cv2.imencode(".jpg", np.tile(np.uint8([[0, 200]]), (16, 8)))[1]
    message = SimpleNamespace(format="bayer_rggb8; jpeg compressed mono8", data=data)
    assert np.array_equal(decode_color_message(message), cv2.imdecode(data, cv2.IMREAD_COLOR))


def encode_rvl(depth):
    """Encode pixel by pixel, as Wilson (2017) describes it."""
    numbers, previous = [], 0
    for is_measured, run in groupby(depth.ravel().tolist(), bool):
        run = list(run)
        numbers += [0] * (is_measured and not numbers) + [len(run)]
        for value in run if is_measured else ():
            delta, previous = (value - previous + 2**15) % 2**16 - 2**15, value
            numbers.append(2 * delta if delta >= 0 else -2 * delta - 1)
    digits = ""
    for number in [*numbers, 0]:
        while number > 7:
            digits, number = digits + f"{8 | number & 7:x}", number >> 3
        digits += f"{number:x}"
    words = [int(digits[i : i + 8].ljust(8, "0"), 16) for i in range(0, len(digits), 8)]
    return bytes(12) + struct.pack(f"<{2 + len(words)}I", *depth.shape[::-1], *words)


def test_rvl_depth_is_decoded():
    rng = np.random.default_rng(0)
    depth = rng.integers(1, 65000, (24, 32), np.uint16) * (rng.random((24, 32)) < 0.8)
    message = SimpleNamespace(format="16UC1; compressedDepth rvl", data=encode_rvl(depth))
    assert np.array_equal(decode_depth_message(message), depth)
    message.data = message.data[:500]
    with pytest.raises(PerceptionError, match="truncated RVL"):
        decode_depth_message(message)


@pytest.mark.parametrize(
    ("encoding", "value"),
    [("16UC1", np.uint16(0)), ("16UC1", np.uint16(65535)), ("32FC1", np.float32("nan"))],
)
def test_depth_image_without_measurements_is_an_error(encoding, value):
    with pytest.raises(PerceptionError, match="holds no measurement"):
        decode_depth_meters(build_image(0, encoding, np.full((4, 4), value)))


def test_too_close_is_near_for_navigation_and_no_ground_truth():
    message = build_image(0, "32FC1", np.float32([[-np.inf, np.inf, 1]]))
    assert decode_depth_message(message, 0.2).tolist() == [[200, 0, 1000]]
    assert decode_depth_message(message).tolist() == [[0, 0, 1000]]
