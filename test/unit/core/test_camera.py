from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from uncertainty_perception.core.camera import (
    CameraModel,
    compute_pixel_rays,
    project_to_pixel_indices,
)
from uncertainty_perception.core.extrinsics import CameraExtrinsics, get_upright_turns
from uncertainty_perception.core.ground_projection import GroundProjection
from uncertainty_perception.io.camera_info import parse_camera_info
from uncertainty_perception.io.frames import CameraImage

IMAGE = np.zeros((480, 640, 3), np.uint8)


def create_camera_info(roi=(0, 0, 0, 0), **overrides):
    fields = {
        "width": 640,
        "height": 480,
        "k": [500, 0, 319.5, 0, 510, 239.5, 0, 0, 1],
        "p": [450, 0, 300, 0, 0, 460, 230, 0, 0, 0, 1, 0],
        "d": [-0.2, 0.05, 0, 0, 0],
        "distortion_model": "plumb_bob",
        "binning_x": 0,
        "binning_y": 0,
    }
    roi_fields = dict(zip(("x_offset", "y_offset", "width", "height"), roi, strict=True))
    return SimpleNamespace(**{**fields, **overrides}, roi=SimpleNamespace(**roi_fields))


def test_raw_image_uses_k_and_rectified_image_uses_p():
    raw = parse_camera_info(create_camera_info(), "/camera/image_raw", IMAGE)
    assert (raw.fx, raw.fy, raw.cx, raw.distortion[0]) == (500, 510, 319.5, -0.2)
    assert parse_camera_info(create_camera_info(), "/camera/image_rect", IMAGE) == CameraModel(
        640, 480, 450, 460, 300, 230
    )


def test_binned_roi_preserves_optical_axis():
    camera = parse_camera_info(
        create_camera_info(roi=(160, 120, 320, 240)), "image", IMAGE[:120, :160]
    )
    assert (camera.fx, camera.fy, camera.cx, camera.cy) == (250, 255, 79.5, 59.5)


def create_k(fx, cx=320, cy=240):
    return [fx, 0, cx, 0, fx, cy, 0, 0, 1]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"k": create_k(0)}, ""),
        ({"k": create_k(3.6)}, "fx 3.6 implies a field of view of 179°"),
        *(({"k": create_k(fx)}, "field of view") for fx in (1e300, -500, np.nan, np.inf)),
        ({"k": create_k(3150, 1920, 1440)}, "fx 3150 implies a field of view of 12° at 640×480"),
        ({"k": create_k(1050, 640, 480)}, "cx is 640 (fx 1050"),
        ({"k": create_k(262, 160, 120)}, "cx is 160"),
        ({"k": create_k(900, 640, 360), "width": 1280, "height": 720}, "describes 1280×720"),
        ({"distortion_model": "double_sphere"}, "'double_sphere'"),
        ({"d": [np.nan] * 5}, "not finite"),
    ],
)
def test_implausible_intrinsics_count_as_uncalibrated(overrides, expected_message):
    image = CameraImage.from_camera_info(IMAGE, create_camera_info(**overrides), "image")
    assert image.camera_model is None and expected_message in image.intrinsics_error


def test_unequal_binning_is_not_another_aspect_ratio():
    camera = parse_camera_info(create_camera_info(binning_y=2), "image", IMAGE[::2])
    assert (camera.fx, camera.fy) == (500, 255)


@pytest.mark.parametrize(
    ("model", "d"),
    [("equidistant", [0] * 4), ("equidistant", []), ("kannala_brandt", [0.05, 0, 0, 0])],
)
def test_fisheye_rays_have_true_angles(model, d):
    info = create_camera_info(k=create_k(300), distortion_model=model, d=d)
    camera = parse_camera_info(info, "image", IMAGE).resize(160, 120)
    x, y = compute_pixel_rays(camera)[60, 159]
    angle = np.arctan(np.hypot(x, y))
    assert angle * (1 + sum(d) * angle**2) == pytest.approx((159 - camera.cx) / camera.fx, abs=1e-3)
    point = np.array([[0.99 * x], [y], [1]])
    assert project_to_pixel_indices(camera, *point)[0] == 60 * 160 + 159


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotated_camera_sees_the_same_ground(turns):
    camera = CameraModel(16, 12, 14, 15, 7, 5)
    extrinsics = CameraExtrinsics.from_angles(1, 0.4, 0.1 - turns * np.pi / 2)
    assert get_upright_turns(extrinsics.roll) == turns
    assert extrinsics.rotate(turns).roll == pytest.approx(0.1)
    upright = GroundProjection(camera.rotate(turns), extrinsics.rotate(turns))
    expected = np.rot90(GroundProjection(camera, extrinsics).descent, turns)
    assert upright.descent == pytest.approx(expected, abs=1e-6)


def test_rays_reproject_to_their_pixels():
    camera = parse_camera_info(create_camera_info(), "image", IMAGE).resize(160, 120)
    points = np.dstack([compute_pixel_rays(camera), np.ones((120, 160))]).reshape(-1, 3)
    zero_vector = np.zeros(3)
    pixels, _ = cv2.projectPoints(
        points, zero_vector, zero_vector, camera.matrix, np.array(camera.distortion)
    )
    expected = np.dstack(np.meshgrid(np.arange(160), np.arange(120)))
    assert np.abs(pixels.reshape(120, 160, 2) - expected).max() < 0.05


@pytest.mark.parametrize(
    ("model", "d"), [("plumb_bob", (-0.4, 0, 0, 0, 0)), ("equidistant", (-0.3, 0.02, 0, 0))]
)
def test_non_invertible_distortion_keeps_corner_rays_outward(model, d):
    rays = compute_pixel_rays(CameraModel(160, 120, 95, 95, 79.5, 59.5, model, d))
    assert (rays[:60, :80] < 0).all() and (rays[60:, 80:] > 0).all()
    assert 79.5 / 95 < np.abs(rays).max() < 20
