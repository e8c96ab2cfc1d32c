import math

import cv2
import numpy as np
import pytest

from support.synthetic_scene import (
    BOX,
    CAMERA_HEIGHT,
    CAMERA_MODEL,
    CAMERA_PITCH,
    CLASSES,
    EXTRINSICS,
    POLE,
    render_scene,
)
from uncertainty_perception import Estimator, PerceptionError
from uncertainty_perception.core.camera import compute_pixel_rays
from uncertainty_perception.core.extrinsics import CameraExtrinsics, GroundConfig
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.inference.prediction import Depth, Prediction, Segmentation
from uncertainty_perception.inference.range_fusion import RangeFusion
from uncertainty_perception.inference.viewpoint import estimate_viewpoint
from uncertainty_perception.model_format.calibration import DepthCalibration, ViewpointRange

SCENE = render_scene(BOX)
HAND_HELD = ViewpointRange(center=(math.log(1.4), 0.25, 0.1), radius=(0.3, 0.3, 0.1))
UNCALIBRATED = DepthCalibration.create_uncalibrated("gaussian")
SHAPE = SCENE.depth.shape


class Network:
    """Predicts a scene with a scale error and a smooth random error, and fuses the result."""

    def __init__(self, scale=1.7, viewpoints=None, classes=CLASSES):
        self.scale, self.shift = scale, 0.3
        self.rng = np.random.default_rng(0)
        self.fusion = RangeFusion(classes, GroundConfig())
        self._calibration = UNCALIBRATED.replace(viewpoints=viewpoints)

    def predict(self, scene=SCENE, count=1, **context):
        for _ in range(count):
            error = cv2.resize(self.rng.normal(0, 0.1, (3, 4)), SHAPE[::-1])
            mean = (self.scale * scene.depth * np.exp(error)).astype(np.float32)
            variance = np.full(SHAPE, 0.01, np.float32)
            depth = Depth(mean, variance, variance / 4, self._calibration)
            labels = Segmentation(scene.labels, scene.confidence, variance, variance)
            prediction = Prediction(depth, labels, 1, self.shift, None, None, 0, None)
            rgb = np.dstack([scene.labels * 80] * 3)
            depth, self.report = self.fusion.fuse(
                prediction, rgb, CAMERA_MODEL, FrameContext(**context)
            )
        return depth

    def measure(self, scene=SCENE, count=200, noise=0.02):
        measured = np.zeros(SHAPE, np.float32)
        indices = self.rng.choice(measured.size, count, replace=False)
        measured.flat[indices] = scene.depth.flat[indices] * self.rng.lognormal(0, noise, count)
        return measured


def compute_error(depth, scene=SCENE, mask=...):
    return np.abs(np.log(depth.mean / scene.depth))[mask].mean()


def compute_coverage(depth, scene=SCENE, mask=...):
    return ((depth.lower <= scene.depth) & (scene.depth <= depth.upper))[mask].mean()


def compute_width(depth, mask=...):
    return np.median((depth.upper / depth.lower)[mask])


@pytest.mark.parametrize("classes", [CLASSES, []])
@pytest.mark.parametrize("scale", [0.9, 1.7, 3.5])
def test_ground_plane_corrects_the_scale_on_and_off_the_floor(scale, classes):
    depth = Network(scale, classes=classes).predict(extrinsics=EXTRINSICS)
    assert depth.anchors == ("ground_plane",) and depth.mean.dtype == np.float32
    assert compute_error(depth, mask=SCENE.labels == 1) < 0.03
    assert compute_error(depth, mask=SCENE.labels != 1) < 0.12 and compute_coverage(depth) > 0.9
    assert compute_width(depth, np.s_[100:]) < 1.2 < compute_width(depth, np.s_[:20])
    assert np.median((depth.aleatoric_std / depth.mean)[100:]) < 0.05


def test_ground_plane_works_for_a_rolled_camera():
    rolled = SCENE._replace(
        **{k: v[::-1, ::-1].copy() for k, v in list(SCENE._asdict().items())[1:5]}
    )
    extrinsics = CameraExtrinsics.from_angles(CAMERA_HEIGHT, CAMERA_PITCH, math.pi)
    assert compute_error(Network().predict(rolled, extrinsics=extrinsics), rolled) < 0.06


def test_table_labeled_floor_stays_off_the_plane():
    depth, is_table = SCENE.depth.copy(), np.zeros(SHAPE, bool)
    is_table[80:, :70] = True
    depth[is_table] *= 0.5
    scene = SCENE._replace(depth=depth)
    fused = Network(scale=1.3).predict(scene, extrinsics=EXTRINSICS)
    assert compute_error(fused, scene, is_table) < 0.25 and compute_error(fused, scene) < 0.1


@pytest.mark.parametrize(
    "scene",
    [
        render_scene(BOX, pitch=CAMERA_PITCH + 0.03),
        render_scene(BOX, pitch=CAMERA_PITCH - 0.03),
        render_scene(ramp_slope=0.08),
    ],
)
def test_tilted_floor_is_covered_and_a_sensor_corrects_it(scene):
    network = Network()
    depth = network.predict(scene, count=25, extrinsics=EXTRINSICS)
    assert network.report.disagreement is None and compute_coverage(depth, scene) > 0.85
    depth = network.predict(scene, extrinsics=EXTRINSICS, measured_depth=network.measure(scene, 64))
    assert depth.anchors == ("ground_plane", "measured_depth")
    assert compute_error(depth, scene) < 0.04


def test_intervals_are_narrow_near_measurements_and_wide_far_from_them():
    measured = np.zeros(SHAPE, np.float32)
    measured[30, ::3] = SCENE.depth[30, ::3]
    depth = Network().predict(measured_depth=measured, count=10)
    assert compute_width(depth, np.s_[27:34]) < 1.2 < 1.4 < compute_width(depth, np.s_[100:])
    assert compute_error(depth, mask=np.s_[:60]) < 0.08


@pytest.mark.parametrize("factor", [1, 4, 4.5, 0.25])
def test_sparse_measurements_of_any_size_are_used(factor):
    size = round(160 * factor), round(120 * factor)
    depth = cv2.resize(SCENE.depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    measured = np.full_like(depth, np.nan)
    indices = np.random.default_rng(0).choice(depth.size, 150)
    measured.flat[indices] = depth.flat[indices]
    measured[0, :3] = np.inf, -np.inf, -1
    assert compute_error(Network().predict(measured_depth=measured)) < 0.04


def test_outliers_do_not_move_the_depth_or_inflate_the_intervals():
    network = Network()
    for _ in range(15):
        measured = network.measure()
        is_outlier = network.rng.random(SHAPE) < 0.15
        measured[is_outlier] *= network.rng.choice([0.3, 3], is_outlier.sum())
        depth = network.predict(measured_depth=measured)
    assert compute_error(depth) < 0.03 and compute_width(depth) < 1.2
    assert compute_error(depth, mask=is_outlier & (measured > 0)) < 0.1
    assert network.report.disagreement is None


def test_dense_depth_is_kept_with_thin_obstacles_and_its_holes_are_filled():
    scene, is_hole = render_scene(BOX, POLE), np.zeros(SHAPE, bool)
    is_hole[20:80, 90:140] = True
    measured = np.kron(np.where(is_hole, 0, scene.depth), np.ones((4, 4), np.float32))
    depth = Network().predict(SCENE, measured_depth=measured)  # the network misses the pole
    assert np.allclose(depth.mean[~is_hole], scene.depth[~is_hole], rtol=1e-3)
    assert compute_error(depth, scene, is_hole) < 0.06
    assert compute_width(depth, ~is_hole) < compute_width(depth, is_hole)


def test_points_that_the_camera_cannot_see_are_ignored():
    rays = np.dstack([compute_pixel_rays(CAMERA_MODEL), np.ones(SHAPE, np.float32)])
    visible = (rays * SCENE.depth[..., None])[::4, ::4].reshape(-1, 3)
    occluded = (rays * render_scene().depth[..., None])[1::4, 1::4][SCENE.labels[1::4, 1::4] == 2]
    points = np.vstack([visible, occluded, -visible, visible * (50, 1, 1)]).astype(np.float32)
    depth = Network().predict(points=points)
    assert compute_error(depth, mask=SCENE.labels == 2) < 0.06 and compute_error(depth) < 0.03


def test_held_out_coverage_adapts_the_intervals_to_a_noisy_sensor():
    network, coverages = Network(), []
    for _ in range(40):
        depth = network.predict(measured_depth=network.measure(noise=0.15))
        coverages.append(network.report.coverage)
    assert coverages[0] < 0.6 and coverages[-1] == pytest.approx(0.9, abs=0.04)
    assert network.report.interval_scale > 2 and compute_coverage(depth) > 0.9
    network.predict(count=400)
    assert network.report.coverage is None and network.report.interval_scale < 1.05


def test_scale_carries_over_frames_without_anchors_and_fades_until_reset():
    network = Network()
    network.predict(extrinsics=EXTRINSICS, count=10, timestamp=0.0)
    errors = []
    for timestamp in (0.1, 5.0, 100.0):
        depth = network.predict(timestamp=timestamp)
        errors.append(np.log(depth.mean / SCENE.depth).mean())
        assert not depth.anchors and (timestamp > 10 or compute_coverage(depth) > 0.9)
    assert abs(errors[0]) < 0.1 < errors[1] < errors[2] == pytest.approx(math.log(1.7), abs=0.1)
    network.predict(extrinsics=EXTRINSICS)
    network.fusion.reset()
    assert compute_error(network.predict()) > 0.4


def test_under_shift_only_confident_labels_anchor_and_nothing_disagrees():
    network, unlabeled_network = Network(), Network(classes=[])
    network.shift = unlabeled_network.shift = 2
    uncertain = SCENE._replace(confidence=SCENE.confidence / 2)
    assert network.predict(extrinsics=EXTRINSICS).anchors
    assert not network.predict(uncertain, extrinsics=EXTRINSICS).anchors
    assert not unlabeled_network.predict(extrinsics=EXTRINSICS).anchors
    too_high = CameraExtrinsics.from_angles(3.0, CAMERA_PITCH)
    assert not network.predict(count=30, extrinsics=too_high).anchors
    assert network.report.disagreement is None


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"extrinsics": CameraExtrinsics.from_angles(3.0, CAMERA_PITCH)}, "ground_plane"),
        ({"extrinsics": CameraExtrinsics.from_angles(CAMERA_HEIGHT, -0.2)}, "ground_plane"),
        (
            {
                "extrinsics": CameraExtrinsics.from_angles(0.25, CAMERA_PITCH),
                "measured_depth": SCENE.depth,
            },
            "ground_plane",
        ),
        ({"measured_depth": SCENE.depth * 10}, "measured_depth"),
        ({"measured_depth": SCENE.depth / 10}, "measured_depth"),
        ({"measured_depth": SCENE.depth[::-1].copy()}, "measured_depth"),
    ],
)
def test_only_lasting_disagreement_is_reported_and_it_ends_with_the_fault(context, expected):
    network, healthy = Network(), {"extrinsics": EXTRINSICS, "measured_depth": SCENE.depth}
    states = []
    for count, frame_context in ((5, context), (10, healthy), (25, context), (25, healthy)):
        network.predict(count=count, **frame_context)
        states.append(network.report.disagreement)
    assert states == [None, None, expected, None]


def test_uncalibrated_viewpoint_widens_intervals_and_lowers_confidence():
    viewpoint = estimate_viewpoint(SCENE.depth, SCENE.labels == 1, CAMERA_MODEL)
    assert viewpoint[:2] == pytest.approx([math.log(CAMERA_HEIGHT), CAMERA_PITCH], abs=1e-3)
    familiar = Network(1, HAND_HELD.replace(center=viewpoint.tolist())).predict()
    network = Network(viewpoints=HAND_HELD)
    novel = network.predict()
    assert compute_width(familiar) == pytest.approx(compute_width(Network().predict()), rel=0.01)
    assert (
        compute_coverage(novel) > 0.9 and novel.confidence.max() < 0.5 < familiar.confidence.min()
    )
    assert compute_width(network.predict(render_scene(wall=0.5))) > 3  # no floor in view


def test_estimator_passes_anchors_to_fusion(sample_image):
    estimator = Estimator(device="cpu")
    measured = np.full((48, 64), 2.5)
    prediction = estimator(sample_image, 500.0, cx=300, cy=250, measured_depth=measured)
    assert prediction.depth.anchors == ("measured_depth",)
    assert np.allclose(prediction.depth.mean, 2.5) and prediction.fusion.coverage is not None
    for _ in range(25):
        prediction = estimator(sample_image, 500.0, measured_depth=measured * 20)
    assert prediction.not_sure and prediction.fusion.disagreement == "measured_depth"
    estimator.reset()
    assert estimator(sample_image).fusion == (None, 1, None, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"camera_height": -1}, "camera_height must be from 0.02 to 100 meters, not -1"),
        ({"camera_height": math.nan}, "camera_height must be"),
        ({"camera_height": 1, "camera_pitch": 20}, "camera_pitch must be .* radians, not 20"),
        ({"camera_pitch": 0.3}, "needs camera_height"),
        ({"cx": "320"}, "cx must be"),
        ({"measured_depth": np.ones((4, 4), np.uint16)}, "float32 in meters, not .* uint16"),
        ({"measured_depth": np.ones((4, 4, 3))}, "must be H×W"),
        ({"measured_depth": [[1.0]]}, "NumPy array, not list"),
    ],
)
def test_invalid_anchor_arguments_raise(estimator, sample_image, arguments, message):
    with pytest.raises(PerceptionError, match=message):
        estimator(sample_image, **arguments)
