"""Inputs on which the network alone would be confidently wrong."""

import cv2
import numpy as np
import pytest

from uncertainty_perception import Estimator, PerceptionError
from uncertainty_perception.core.resize import resize_labels
from uncertainty_perception.inference.missing_regions import find_missing_regions
from uncertainty_perception.inference.prediction import MAP_FIELDS

FX = 995.0


def predict(rgb, *arguments, output_size="native", **options):
    """Use a new estimator, so that every call has the same dropout masks."""
    return Estimator(device="cpu", output_size=output_size)(rgb, *arguments, **options)


@pytest.fixture(scope="module")
def upright(sample_image):
    return predict(sample_image, FX)


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_rolled_camera_gives_the_upright_maps(sample_image, upright, turns):
    """A camera that is rolled clockwise shows the scene turned counterclockwise."""
    rolled = predict(np.rot90(sample_image, turns), FX, camera_roll=turns * np.pi / 2)
    assert np.array_equal(rolled.segmentation.labels, np.rot90(upright.segmentation.labels, turns))
    assert rolled.depth.mean == pytest.approx(np.rot90(upright.depth.mean, turns), rel=1e-4)


@pytest.mark.parametrize("turns", [1, 2])
def test_rolled_camera_is_anchored_as_an_upright_one(sample_image, turns):
    pose = {"camera_height": 1.087, "camera_pitch": 0.264}
    expected = predict(sample_image, FX, **pose).depth
    depth = predict(np.rot90(sample_image, turns), FX, camera_roll=turns * np.pi / 2, **pose).depth
    assert depth.anchors == expected.anchors
    assert np.median(np.abs(np.log(depth.mean / np.rot90(expected.mean, turns)))) < 0.03


@pytest.mark.parametrize(
    ("region", "color"),
    [
        (np.s_[384:], 0),
        (np.s_[:96], 0),
        (np.s_[200:260], 128),
        (np.s_[:, 540:], (0, 135, 0)),
        (np.s_[400:], 255),
        (np.s_[300:, 200:400], 0),
    ],
)
def test_fill_has_no_confidence_and_no_depth(estimator, sample_image, region, color):
    rgb, is_fill = sample_image.copy(), np.zeros(sample_image.shape[:2], np.uint8)
    rgb[region], is_fill[region] = color, 1
    prediction = estimator(rgb, FX)
    is_fill = cv2.resize(is_fill, prediction.size) > 0
    assert prediction.segmentation.confidence[is_fill].max() == 0
    assert (prediction.depth.upper / prediction.depth.lower)[is_fill].min() > 9000
    # Each side has a margin of up to two samples.
    assert is_fill.mean() <= prediction.missing_fraction < is_fill.mean() + 4 * 16 / 480


@pytest.mark.parametrize("padding", [b"", bytes(20_000)])
def test_end_of_a_damaged_jpeg_is_missing(sample_image, padding):
    jpeg = cv2.imencode(".jpg", sample_image)[1].tobytes()
    damaged = jpeg[: len(jpeg) * 85 // 100] + padding + jpeg[-2:]
    rgb = cv2.imdecode(np.frombuffer(damaged, np.uint8), cv2.IMREAD_COLOR)
    is_wrong = cv2.absdiff(rgb, sample_image).mean((1, 2)) > 8
    is_missing = find_missing_regions(rgb, (640, 480))
    assert is_wrong.any() and is_missing[is_wrong].all() and not is_missing[:300].any()


def test_repeated_last_row_is_missing(sample_image):
    rgb = sample_image.copy()
    rgb[400:] = rgb[399]
    is_missing = find_missing_regions(rgb, (640, 480))
    assert is_missing[400:].all() and not is_missing[:350].any()


def test_saturated_sky_and_shadows_are_not_missing(sample_image):
    rgb = cv2.circle(sample_image.copy(), (300, 300), 120, (0, 0, 0), cv2.FILLED)
    rgb[:100] = 255
    assert find_missing_regions(rgb, (160, 120)) is None


def test_measurements_survive_in_a_missing_region(sample_image, upright):
    rgb = sample_image.copy()
    rgb[384:] = 0
    depth = predict(rgb, FX, measured_depth=upright.depth.mean).depth
    assert np.median((depth.upper / depth.lower)[-10:]) < 1.5


@pytest.mark.parametrize("field_of_view", [45, 90])
def test_intervals_cover_an_unknown_lens(sample_image, field_of_view):
    known = predict(sample_image, 320 / np.tan(np.radians(field_of_view / 2))).depth
    unknown = predict(sample_image).depth
    assert (unknown.lower < known.mean).all() and (known.mean < unknown.upper).all()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"fx": 3.6}, "field of view of 179°"),
        ({"fx": 3150}, "field of view of 12°"),
        ({"fx": 500, "cx": 960}, "cx must be from 0 to 640"),
        ({"camera_roll": 5}, "camera_roll is 5, expected radians"),
    ],
)
def test_implausible_geometry_is_rejected(estimator, sample_image, options, expected_message):
    with pytest.raises(PerceptionError, match=expected_message):
        estimator(sample_image, **options)


def test_too_close_to_measure_is_a_near_obstacle(sample_image, upright):
    measured = cv2.resize(upright.depth.mean, (320, 240))
    measured[100:200, 120:200] = -np.inf
    depth = predict(sample_image, FX, measured_depth=measured, output_size="image").depth
    assert depth.upper[220:380, 260:380].max() < 0.3


def test_output_size_image_enlarges_every_map(sample_image, upright):
    prediction = predict(sample_image, FX, output_size="image")
    assert prediction.confidence == upright.confidence
    for task, fields in MAP_FIELDS.items():
        for field in fields:
            values, native = (getattr(getattr(it, task), field) for it in (prediction, upright))
            assert (values.shape, values.dtype) == (sample_image.shape[:2], native.dtype)
            assert values.mean() == pytest.approx(native.mean(), rel=0.02)
    with pytest.raises(PerceptionError, match="output_size"):
        Estimator(output_size="full")


def test_resized_labels_follow_a_diagonal():
    def draw_diagonal(size):
        return np.where(np.add(*np.indices((size, size))) < size, np.uint8(3), np.uint8(9))

    boundary = (resize_labels(draw_diagonal(8), (64, 64)) == 3).sum(1)[16:48]
    assert np.abs(np.diff(boundary)).max() <= 3  # nearest-neighbor has steps of 8
