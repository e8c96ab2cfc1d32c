"""Reading and writing image files, and decoding compressed images in memory."""

import io
import re
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.io.bit_depth import convert_to_8_bits

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
MAX_PIXEL_COUNT = 64_000_000
JPEG_END_MARKER = b"\xff\xd9"


def list_images(directory: Path) -> list[Path]:
    """Return the image files in natural order: frame9 before frame10."""
    paths = [
        path
        for path in directory.iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
    ]
    return sort_naturally(paths)


def sort_naturally(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(30), path.name))


def check_image_size(width: int, height: int, origin: object) -> None:
    """Raise `PerceptionError`, naming `origin`, for an empty or oversized image."""
    if not 0 < width * height <= MAX_PIXEL_COUNT:
        raise PerceptionError(
            f"{origin} is {width}×{height}, expected 1 to {MAX_PIXEL_COUNT:,} pixels"
        )


def read_image(path: Path, bit_depth: int = 0) -> np.ndarray:
    """Return (H, W, 3) uint8 RGB, or raise `PerceptionError` for an unreadable file."""
    try:
        return decode_image(path.read_bytes(), path, bit_depth)
    except OSError as error:
        raise PerceptionError(f"cannot read {path}: {error.strerror}") from None


def decode_image(content: bytes, origin: object, bit_depth: int = 0, flags: int = 0) -> np.ndarray:
    """Return (H, W, 3) uint8 RGB, or raise `PerceptionError` that names `origin`.

    Args:
        bit_depth: The bits that a 16-bit image uses, unless it declares its range. 0 is unknown.
        flags: Further `cv2.IMREAD_*` flags.
    """
    stream = io.BytesIO(content)
    try:
        # Pillow reads only the header, so that an oversized image is rejected before decoding.
        header = Image.open(stream)
    except Image.DecompressionBombError:
        raise PerceptionError(f"{origin} has more than {MAX_PIXEL_COUNT:,} pixels") from None
    except (OSError, ValueError):
        raise PerceptionError(f"{origin} is not an image in a known format") from None
    check_image_size(*header.size, origin)
    # OpenCV 4.5, which Humble has, would pad a truncated JPEG without an error.
    is_truncated = (
        header.format in ("JPEG", "MPO") and content.rfind(JPEG_END_MARKER) < stream.tell()
    )
    if header.format == "WEBP" and not flags:  # OpenCV 4 ignores this format's orientation
        return np.array(load_image(io.BytesIO(content), origin).convert("RGB"))
    bgr = None
    with suppress(cv2.error):
        flags |= cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        bgr = None if is_truncated else cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if bgr is None:
        raise PerceptionError(f"{origin} is a corrupt or truncated image")
    if bgr.dtype not in (np.uint8, np.uint16):
        raise PerceptionError(f"{origin} holds {bgr.dtype} values, expected 8 or 16 bits unsigned")
    max_value = (
        _parse_netpbm_maximum(content[: header.tile[0][2]]) if header.format == "PPM" else 255
    )
    if max_value not in (255, 65535):
        bgr = cv2.convertScaleAbs(bgr, alpha=255 / max_value)
    elif bgr.dtype == np.uint16:
        try:
            bgr = convert_to_8_bits(bgr, bit_depth)
        except PerceptionError as error:
            raise PerceptionError(f"{origin}: {error}") from None
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


def _parse_netpbm_maximum(header: bytes) -> int:
    """Return the value of white in a PGM or PPM as OpenCV decodes it."""
    magic, *fields = re.sub(rb"#.*", b"", header).split()
    if magic in (b"P1", b"P4"):  # one bit
        return 255
    # OpenCV applies maxval only to 8-bit text files.
    return int(fields[2]) if magic in (b"P5", b"P6") else max(int(fields[2]), 255)


def load_image(source: Path | io.BytesIO, origin: object) -> Image.Image:
    """Return the image in its stored mode, turned by its EXIF orientation as `read_image` does."""
    try:
        with Image.open(source) as image:
            check_image_size(*image.size, origin)
            image.load()
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise PerceptionError(f"{origin} has more than {MAX_PIXEL_COUNT:,} pixels") from None
    except PerceptionError:
        raise
    except (OSError, SyntaxError, ValueError):
        raise PerceptionError(f"{origin} is a corrupt or truncated image") from None


def encode_image(rgb: np.ndarray, suffix: str) -> bytes:
    """Return (H, W, 3) uint8 RGB as the content of a file with that suffix."""
    return cv2.imencode(suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes()


def write_image(path: Path, rgb: np.ndarray) -> None:
    # Not imwrite, which reports a full disk only by its return value.
    path.write_bytes(encode_image(rgb, path.suffix))
