"""The topics that perception_node publishes per frame, and their message builders."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import cv2
import numpy as np
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2
from std_msgs.msg import Float32, Header

from uncertainty_perception.core.camera import CameraModel, compute_pixel_rays
from uncertainty_perception.inference.point_cloud import build_point_cloud
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.ros.common.conversions import (
    build_camera_info_message,
    build_image_message,
    build_jpeg_message,
    build_point_cloud_message,
)
from uncertainty_perception.visualization.dashboard import FrameViews


class FrameResult(NamedTuple):
    """`camera_model` is scaled to the maps' size. It is None only for a model without depth."""

    header: Header
    prediction: Prediction
    camera_model: CameraModel | None
    views: FrameViews


class TopicOutput(NamedTuple):
    message_type: type
    build: Callable[[FrameResult], Any]


def _create_image_output(
    attribute_path: str, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> TopicOutput:
    """Return an Image output for the `FrameResult` attribute at the dotted `attribute_path`."""
    get_array = attrgetter(attribute_path)
    return TopicOutput(
        Image, lambda result: build_image_message(convert(get_array(result)), result.header)
    )


def _create_probability_output(attribute_path: str) -> TopicOutput:
    """Return a mono8 output that scales probabilities from [0, 1] to [0, 255]."""
    return _create_image_output(
        attribute_path, lambda values: cv2.convertScaleAbs(values, alpha=255)
    )


def _create_view_outputs(topic: str, view_name: str) -> dict[str, TopicOutput]:
    """Return the outputs of a `FrameViews` attribute: raw, and as image_transport's JPEG."""
    get_view = attrgetter(f"views.{view_name}")
    return {
        topic: _create_image_output(f"views.{view_name}"),
        f"{topic}/compressed": TopicOutput(
            CompressedImage, lambda result: build_jpeg_message(get_view(result), result.header)
        ),
    }


def _build_camera_info(result: FrameResult) -> CameraInfo:
    if result.camera_model:
        return build_camera_info_message(result.camera_model, result.header)
    width, height = result.prediction.size
    return CameraInfo(header=result.header, width=width, height=height)  # K = 0: uncalibrated


def _build_points(result: FrameResult) -> PointCloud2:
    prediction = result.prediction
    assert prediction.depth and result.camera_model
    points = build_point_cloud(
        prediction.depth, prediction.segmentation, compute_pixel_rays(result.camera_model)
    )
    return build_point_cloud_message(points, result.header)


DEPTH_OUTPUTS = {
    "depth/camera_info": TopicOutput(CameraInfo, _build_camera_info),
    "depth/image": _create_image_output("prediction.depth.mean"),
    "depth/aleatoric_std": _create_image_output("prediction.depth.aleatoric_std"),
    "depth/epistemic_std": _create_image_output("prediction.depth.epistemic_std"),
    "depth/lower": _create_image_output("prediction.depth.lower"),
    "depth/upper": _create_image_output("prediction.depth.upper"),
    "depth/confidence": _create_probability_output("prediction.depth.confidence"),
    "points": TopicOutput(PointCloud2, _build_points),
    **_create_view_outputs("view/depth", "depth"),
}
SEGMENTATION_OUTPUTS = {
    "segmentation/camera_info": TopicOutput(CameraInfo, _build_camera_info),
    "segmentation/mask": _create_image_output("prediction.segmentation.labels"),
    "segmentation/confidence": _create_probability_output("prediction.segmentation.confidence"),
    "segmentation/aleatoric": _create_image_output("prediction.segmentation.aleatoric"),
    "segmentation/epistemic": _create_image_output("prediction.segmentation.epistemic"),
    **_create_view_outputs("view/segmentation", "segmentation"),
}
COMMON_OUTPUTS = {
    **_create_view_outputs("view/picture", "camera"),
    "confidence": TopicOutput(Float32, lambda result: Float32(data=result.prediction.confidence)),
    **_create_view_outputs("view/aleatoric", "aleatoric"),
    **_create_view_outputs("view/epistemic", "epistemic"),
    **_create_view_outputs("view/dashboard", "dashboard"),
}


def select_outputs(spec: ModelSpec) -> dict[str, TopicOutput]:
    """Return the model's outputs by topic, in publishing order: `view/*` comes last."""
    outputs = {
        **COMMON_OUTPUTS,
        **(DEPTH_OUTPUTS if spec.training_camera else {}),
        **(SEGMENTATION_OUTPUTS if spec.classes else {}),
    }
    return dict(sorted(outputs.items(), key=lambda item: item[0].startswith("view/")))
