"""The cost of one frame in the estimator, in range fusion, and in each topic, up to 4K."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import click
import cv2
import numpy as np
from skimage.data import stereo_motorcycle
from std_msgs.msg import Header

from uncertainty_perception import Estimator
from uncertainty_perception.cli import options
from uncertainty_perception.core.camera import CameraModel, compute_pixel_rays
from uncertainty_perception.core.extrinsics import CameraExtrinsics, GroundConfig
from uncertainty_perception.core.frame_context import FrameContext, Pose2D
from uncertainty_perception.core.robot_frames import RobotFrames
from uncertainty_perception.core.transform_buffer import TransformBuffer
from uncertainty_perception.evaluation.latency import predict_all_maps, time_interleaved
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.inference.range_fusion import RangeFusion
from uncertainty_perception.io.range_messages import decode_point_cloud
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.local_map import LocalMap
from uncertainty_perception.navigation.observation import PerceptionFrame
from uncertainty_perception.ros.common.conversions import build_point_cloud_message
from uncertainty_perception.ros.navigation.outputs import OUTPUTS, XYZ_DTYPE
from uncertainty_perception.ros.perception.outputs import FrameResult, select_outputs
from uncertainty_perception.visualization.dashboard import FrameViews

SIZES = [(640, 480), (1920, 1080), (3840, 2160)]
EXTRINSICS = CameraExtrinsics.from_angles(height=1.1, pitch=0.26)
CLOUD_POINT_COUNT = 100_000

Cases = dict[str, Callable[[], object]]


def create_fusion_cases(
    prediction: Prediction, rgb: np.ndarray, camera: CameraModel, classes: list[str]
) -> Cases:
    """Each case checks that its anchors were used, since a rejected one would cost nothing."""
    fusion, rng = RangeFusion(classes, GroundConfig()), np.random.default_rng(0)
    prediction = replace(prediction, shift=0.0)
    anchored = fusion.fuse(prediction, rgb, camera, FrameContext(EXTRINSICS))[0].mean
    dense = cv2.resize(anchored, (640, 480)) * rng.normal(1, 0.02, (480, 640)).astype(np.float32)
    sparse = dense * (rng.random(dense.shape) < 200 / dense.size)
    rays = np.dstack([compute_pixel_rays(camera.resize(640, 480)), np.ones_like(dense)])
    points = rng.choice((rays * dense[..., None]).reshape(-1, 3), CLOUD_POINT_COUNT)
    cloud = build_point_cloud_message(points.view(XYZ_DTYPE).T, Header())
    frames = RobotFrames(TransformBuffer(), GroundConfig())

    def fuse(anchor_count: int, **context: object) -> None:
        fresh = replace(prediction, depth=replace(prediction.depth))
        depth, _ = fusion.fuse(fresh, rgb, camera, FrameContext(**context))
        assert len(depth.anchors) == anchor_count

    def decode_cloud() -> np.ndarray:
        return frames.transform_to_camera(decode_point_cloud(cloud), "camera", 0, "camera", 0)

    return {
        "fusion, no anchors": lambda: fuse(0),
        "fusion, plane": lambda: fuse(1, extrinsics=EXTRINSICS),
        "fusion, 200 points": lambda: fuse(1, measured_depth=sparse),
        "fusion, VGA depth": lambda: fuse(1, measured_depth=dense),
        "fusion, cloud": lambda: fuse(1, points=decode_cloud()),
        "fusion, plane, VGA depth": lambda: fuse(2, extrinsics=EXTRINSICS, measured_depth=dense),
        "fusion, plane, cloud": lambda: fuse(2, extrinsics=EXTRINSICS, points=decode_cloud()),
    }


def create_cases(estimator: Estimator, size: tuple[int, int]) -> Cases:
    rgb, header = cv2.resize(stereo_motorcycle()[0], size), Header()
    camera = CameraModel.from_focal_lengths(*size, 1.34 * size[0], 2 * size[1])
    unanchored = estimator.predict(rgb, camera)
    prediction = estimator.predict(rgb, camera, FrameContext(EXTRINSICS))
    estimator.reset()
    depth, segmentation = prediction.depth, prediction.segmentation
    scores = FrameScores.from_prediction(prediction, rgb, estimator.manifest.baseline)
    map_camera = camera.resize(*prediction.size)
    frame = PerceptionFrame(
        map_camera,
        *((depth.mean, depth.lower) if depth else (None, None)),
        *((segmentation.labels, segmentation.confidence) if segmentation else ()),
    )
    local_map, timestamps = LocalMap(NavigationConfig(), estimator.classes), itertools.count(0, 0.1)

    def create_result() -> FrameResult:
        fresh = replace(prediction, depth=depth and replace(depth))
        views = FrameViews(rgb, fresh, scores, estimator.classes)
        return FrameResult(header, fresh, map_camera, views)

    def navigate(topics: list[str]) -> None:
        timestamp = next(timestamps)
        view = local_map.update(frame, EXTRINSICS, Pose2D(0.5 * timestamp), timestamp, True)
        for topic in topics:
            OUTPUTS[topic][1](view, header)

    return {
        "estimator": lambda: predict_all_maps(estimator, rgb),
        **(create_fusion_cases(unanchored, rgb, camera, estimator.classes) if depth else {}),
        **{
            topic: lambda output=output: output.build(create_result())
            for topic, output in select_outputs(estimator.manifest.spec).items()
        },
        "grid and occupancy": lambda: navigate(["occupancy"]),
        "grid and all its topics": lambda: navigate(list(OUTPUTS)),
    }


@click.command()
@options.model
def main(model: str) -> None:
    estimator = Estimator(model)
    columns = {size: create_cases(estimator, size) for size in SIZES}
    click.echo(f"{'median ms':<26}" + "".join(f"{'{}×{}'.format(*size):>12}" for size in SIZES))
    for name in columns[SIZES[0]]:
        times = time_interleaved({size: cases[name] for size, cases in columns.items()}, 0.5)
        medians = (f"{np.median(values):12.2f}" for values in times.values())
        click.echo(f"{name:<26}" + "".join(medians))


if __name__ == "__main__":
    main()
