"""Decoding image messages and image files."""

import contextlib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from support.encoded_images import encode_image
from support.reference_bridge import decode_with_cv_bridge
from uncertainty_perception import PerceptionError
from uncertainty_perception.io.color_messages import PIXEL_LAYOUTS, decode_color_message
from uncertainty_perception.io.image_files import read_image

GRAY_ENCODINGS = {"mono8", "mono16", "8UC1"}


def compute_difference(actual, expected):
    return np.abs(actual.astype(int) - expected)


@pytest.mark.parametrize("encoding", PIXEL_LAYOUTS)
def test_each_encoding_decodes_to_the_original_image(sample_image, encoding):
    expected = sample_image[..., [1, 1, 1]] if encoding in GRAY_ENCODINGS else sample_image
    decoded = decode_color_message(encode_image(sample_image, encoding))
    assert decoded.dtype == np.uint8
    is_subsampled = encoding.startswith(("bayer", "yu", "uy", "nv"))
    assert compute_difference(decoded, expected).mean() <= (5 if is_subsampled else 0)


@pytest.mark.parametrize("encoding", PIXEL_LAYOUTS)
def test_padding_and_byte_order_do_not_change_the_result(sample_image, encoding):
    padded = encode_image(sample_image, encoding, padding=13, big_endian=True)
    assert np.array_equal(
        decode_color_message(padded), decode_color_message(encode_image(sample_image, encoding))
    )


def test_decoding_matches_cv_bridge(sample_image):
    messages = [encode_image(sample_image, encoding) for encoding in PIXEL_LAYOUTS]
    unsupported = set()
    for message, reference in zip(messages, decode_with_cv_bridge(messages, "rgb8"), strict=True):
        if reference is None:
            unsupported.add(message.encoding)
        else:
            assert compute_difference(decode_color_message(message), reference).max() <= 1, (
                message.encoding
            )
    assert unsupported <= {"8UC1", "8UC3", "uyvy", "yuyv", "yuv422_yuy2", "nv12", "nv21"}


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"encoding": "16UC1"}, "looks like depth"),
        ({"encoding": "cmyk"}, "'cmyk' is not known"),
        ({"step": 0}, "step of 1920"),
        ({"data": b"\0" * 100}, "needs 921600 bytes, not 100"),
        ({"width": 0}, "0×480"),
        ({"width": 20000, "height": 20000}, "expected 1 to 64,000,000 pixels"),
        ({"encoding": "nv12", "width": 639, "height": 4}, "invalid size for its encoding"),
    ],
)
def test_invalid_message_raises(sample_image, overrides, expected_message):
    message = SimpleNamespace(**{**vars(encode_image(sample_image, "rgb8")), **overrides})
    with pytest.raises(PerceptionError, match=expected_message):
        decode_color_message(message)


@given(
    st.builds(
        SimpleNamespace,
        encoding=st.sampled_from(sorted(PIXEL_LAYOUTS)),
        width=st.integers(0, 9),
        height=st.integers(0, 9),
        step=st.integers(0, 80),
        is_bigendian=st.integers(0, 1),
        data=st.integers(0, 1200).map(bytes),
    )
)
def test_arbitrary_message_decodes_or_raises_perception_error(message):
    with contextlib.suppress(PerceptionError):
        assert decode_color_message(message).shape == (message.height, message.width, 3)


def build_compressed_message(pixels, suffix, format_text):
    return SimpleNamespace(format=format_text, data=cv2.imencode(suffix, pixels)[1].tobytes())


@pytest.mark.parametrize("format_text", ["", "png", "rgb8; png compressed bgr8"])
def test_compressed_image_accepts_any_format_string(sample_image, format_text):
    assert np.array_equal(
        decode_color_message(
            build_compressed_message(sample_image[..., ::-1], ".png", format_text)
        ),
        sample_image,
    )


def test_compressed_rgb_and_bayer_images_decode_to_rgb(sample_image):
    swapped = build_compressed_message(sample_image, ".png", "rgb8; png compressed rgb8")
    assert np.array_equal(decode_color_message(swapped), sample_image)
    mosaic = np.frombuffer(encode_image(sample_image, "bayer_grbg8").data, np.uint8).reshape(
        480, 640
    )
    decoded = decode_color_message(
        build_compressed_message(mosaic, ".png", "bayer_grbg8; png compressed ")
    )
    assert compute_difference(decoded, sample_image).mean() < 5


@pytest.mark.parametrize("length", [0, 40, 20000])
def test_truncated_jpeg_raises(sample_image, length):
    message = build_compressed_message(sample_image, ".jpg", "jpeg")
    message.data = message.data[:length]
    with pytest.raises(PerceptionError, match="compressed frame"):
        decode_color_message(message)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow on corrupt tags
@settings(max_examples=300)
@given(
    st.sampled_from([".jpg", ".png", ".tiff", ".webp", ".bmp", ".ppm"]),
    st.dictionaries(st.integers(0, 30) | st.integers(0, 700), st.integers(0, 255), max_size=4),
    st.sampled_from(["", "jpeg", "bayer_rggb8; png compressed ", "rgb8; jpeg compressed rgb8"]),
)
def test_corrupt_compressed_image_decodes_or_raises_perception_error(
    suffix, corruption, format_text
):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    message = build_compressed_message(pixels, suffix, format_text)
    message.data = bytes(corruption.get(index, byte) for index, byte in enumerate(message.data))
    with contextlib.suppress(PerceptionError):
        assert decode_color_message(message).shape[2] == 3


def test_read_image_applies_exif_orientation(sample_image, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(sample_image)).save(tmp_path / "phone.JPG", exif=exif, quality=95)
    assert compute_difference(read_image(tmp_path / "phone.JPG"), sample_image).mean() < 4


def test_oversized_image_is_rejected_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 9000 9000 255 ")
    with pytest.raises(PerceptionError, match="9000×9000"):
        read_image(tmp_path / "huge.pgm")
