"""Decoding ROS image messages to RGB. Messages from rclpy and from a bag have the same fields."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.bit_depth import convert_to_8_bits
from uncertainty_perception.io.image_files import check_image_size, decode_image


class PixelLayout(NamedTuple):
    """An encoding's memory layout. `to_rgb` is an OpenCV color conversion code."""

    channels: int
    to_rgb: int | None
    channel_bytes: int = 1
    rows_per_line: float = 1.0  # planar formats store chroma in extra rows


# OpenCV names a Bayer pattern from its second row and column, ROS from the first.
_BASE_LAYOUTS = {
    "rgb": PixelLayout(3, None),
    "bgr": PixelLayout(3, cv2.COLOR_BGR2RGB),
    "rgba": PixelLayout(4, cv2.COLOR_RGBA2RGB),
    "bgra": PixelLayout(4, cv2.COLOR_BGRA2RGB),
    "mono": PixelLayout(1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": PixelLayout(1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": PixelLayout(1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": PixelLayout(1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": PixelLayout(1, cv2.COLOR_BayerGB2RGB),
}
PIXEL_LAYOUTS = {
    **{
        f"{name}{8 * byte_count}": layout._replace(channel_bytes=byte_count)
        for name, layout in _BASE_LAYOUTS.items()
        for byte_count in (1, 2)
    },
    "8UC1": _BASE_LAYOUTS["mono"],
    "8UC3": _BASE_LAYOUTS["bgr"],
    **dict.fromkeys(("yuv422", "uyvy"), PixelLayout(2, cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), PixelLayout(2, cv2.COLOR_YUV2RGB_YUY2)),
    "nv12": PixelLayout(1, cv2.COLOR_YUV2RGB_NV12, rows_per_line=1.5),
    "nv21": PixelLayout(1, cv2.COLOR_YUV2RGB_NV21, rows_per_line=1.5),
}


def decode_color_message(message: Any, bit_depth: int = 0) -> np.ndarray:
    """Decode an Image or a CompressedImage to (H, W, 3) uint8 RGB.

    `bit_depth` is the number of bits that a 16-bit image uses, or 0 if that is unknown.

    Raises:
        PerceptionError: The encoding is unsupported, or the data is corrupt.
    """
    decode = _decode_raw if hasattr(message, "encoding") else _decode_compressed
    return decode(message, bit_depth)


def _decode_raw(message: Any, bit_depth: int) -> np.ndarray:
    width, height, encoding = message.width, message.height, message.encoding
    if encoding not in PIXEL_LAYOUTS:
        reason = "looks like depth" if encoding in ("16UC1", "32FC1") else "is not known"
        raise PerceptionError(f"encoding {encoding!r} {reason}: expected a color or mono image")
    layout = PIXEL_LAYOUTS[encoding]
    row_count = int(height * layout.rows_per_line)
    pixels = decode_raw_pixels(message, row_count, layout.channels, f"u{layout.channel_bytes}")
    if layout.channel_bytes == 2:
        pixels = convert_to_8_bits(pixels, bit_depth)
    return _convert_to_rgb(
        pixels.reshape(row_count, width, layout.channels), layout, _describe_image(message)
    )


def decode_raw_pixels(message: Any, row_count: int, channels: int, dtype: str) -> np.ndarray:
    """Return an Image's data as (`row_count`, width × `channels`), in native byte order.

    Raises:
        PerceptionError: The size, the step and the length of the data are inconsistent.
    """
    check_image_size(message.width, message.height, "the image")
    stored_dtype = np.dtype(dtype).newbyteorder(">" if message.is_bigendian else "<")
    step, description = message.step, _describe_image(message)
    row_bytes = message.width * channels * stored_dtype.itemsize
    if step < row_bytes:
        raise PerceptionError(f"{description} needs a step of {row_bytes} or more, not {step}")
    if len(message.data) < row_count * step:
        raise PerceptionError(
            f"{description} needs {row_count * step} bytes, not {len(message.data)}"
        )
    padded_rows = np.frombuffer(message.data, np.uint8, row_count * step).reshape(row_count, step)
    content = padded_rows[:, :row_bytes]
    if stored_dtype.itemsize == 1:
        return content
    return np.ascontiguousarray(content).view(stored_dtype).astype(dtype, copy=False)


def _describe_image(message: Any) -> str:
    return f"a {message.width}×{message.height} {message.encoding} image"


def _decode_compressed(message: Any, bit_depth: int) -> np.ndarray:
    # CameraInfo describes the stored pixels, whatever their EXIF orientation is.
    origin = f"the compressed frame ({message.format!r})"
    rgb = decode_image(bytes(message.data), origin, bit_depth, cv2.IMREAD_IGNORE_ORIENTATION)
    source_encoding, _, compression = message.format.partition(";")
    layout = PIXEL_LAYOUTS.get(source_encoding)
    # The plug-in names the encoding to which it has converted, and so demosaiced, the image.
    is_converted = any(name in compression for name in ("bgr", "rgb", "mono"))
    if layout and source_encoding.startswith("bayer") and not is_converted:
        return _convert_to_rgb(rgb[..., 0], layout, "the compressed Bayer image")
    # "compressed rgb8" means that red is in the codec's blue channel.
    return cv2.cvtColor(rgb, cv2.COLOR_BGR2RGB) if "compressed rgb" in compression else rgb


def _convert_to_rgb(pixels: np.ndarray, layout: PixelLayout, description: str) -> np.ndarray:
    if layout.to_rgb is None:
        return pixels
    try:
        return cv2.cvtColor(pixels, layout.to_rgb)
    except cv2.error:
        raise PerceptionError(f"{description} has an invalid size for its encoding") from None
