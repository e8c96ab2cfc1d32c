"""An image in each ROS encoding, built from the encodings' definitions."""

from types import SimpleNamespace

import cv2
import numpy as np

ALIASES = {"8UC1": "mono8", "8UC3": "bgr8", "yuv422": "uyvy", "yuv422_yuy2": "yuyv"}


def encode_image(rgb, encoding, padding=0, big_endian=False):
    """Return an object with an Image message's fields, and `padding` bytes after each row."""
    height, width = rgb.shape[:2]
    pixels = _convert_pixels(rgb, ALIASES.get(encoding, encoding))
    if encoding.endswith("16"):
        values = np.minimum(pixels.astype(np.uint32) * 257 + 3, 65535)  # so that byte order matters
        pixels = values.astype(">u2" if big_endian else "<u2")
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=77)
    return SimpleNamespace(
        height=height,
        width=width,
        encoding=encoding,
        is_bigendian=int(big_endian),
        step=rows.shape[1],
        data=rows.tobytes(),
    )


def _convert_pixels(rgb, encoding):
    name = encoding.removesuffix("8").removesuffix("16")
    if name == "mono":
        return rgb[..., 1]
    if name.startswith("bayer_"):
        mosaic = np.empty(rgb.shape[:2], np.uint8)
        for (row, column), color in zip(np.ndindex(2, 2), name[-4:], strict=True):
            mosaic[row::2, column::2] = rgb[row::2, column::2, "rgb".index(color)]
        return mosaic
    if name in ("uyvy", "yuyv", "nv12", "nv21"):
        planes = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        luma = planes[: len(rgb)]
        u, v = planes[len(rgb) :].reshape(2, len(rgb) // 2, -1)
        chroma = np.dstack((v, u) if name == "nv21" else (u, v)).reshape(len(u), -1)
        if name.startswith("nv"):
            return np.vstack([luma, chroma])
        chroma = chroma.repeat(2, axis=0)
        return np.dstack((chroma, luma) if name == "uyvy" else (luma, chroma))
    rgba = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    return rgba[..., ["rgba".index(channel) for channel in name]]
