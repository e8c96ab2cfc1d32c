"""Conversion of NumPy arrays and camera models to sensor_msgs messages."""

from array import array

import cv2
import numpy as np
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2, PointField
from std_msgs.msg import Header

from uncertainty_perception.core.camera import CameraModel

JPEG_QUALITY = 80
ENCODINGS = {("uint8", 2): "mono8", ("uint8", 3): "rgb8", ("float32", 2): "32FC1"}
FIELD_TYPES = {"float32": PointField.FLOAT32, "uint32": PointField.UINT32}


def build_image_message(pixels: np.ndarray, header: Header) -> Image:
    """Convert (H, W) uint8, (H, W, 3) uint8 RGB or (H, W) float32 `pixels`."""
    message = Image(
        header=header,
        height=pixels.shape[0],
        width=pixels.shape[1],
        encoding=ENCODINGS[pixels.dtype.name, pixels.ndim],
        step=pixels[0].nbytes,
    )
    message.data = _to_byte_array(pixels)
    return message


def build_jpeg_message(rgb: np.ndarray, header: Header) -> CompressedImage:
    """Compress (H, W, 3) uint8 `rgb`."""
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    _, jpeg = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))
    message = CompressedImage(header=header, format="rgb8; jpeg compressed bgr8")
    message.data = _to_byte_array(jpeg)
    return message


def build_camera_info_message(camera: CameraModel, header: Header) -> CameraInfo:
    if not camera.is_calibrated:
        return CameraInfo(header=header, height=camera.height, width=camera.width)  # K = 0
    return CameraInfo(
        header=header,
        height=camera.height,
        width=camera.width,
        distortion_model=camera.distortion_model,
        d=list(camera.distortion),
        k=camera.matrix.ravel(),
        r=np.eye(3).ravel(),
        p=np.column_stack([camera.matrix, np.zeros(3)]).ravel(),
    )


def build_point_cloud_message(
    points: np.ndarray, header: Header, dense: bool = True
) -> PointCloud2:
    """Convert an (H, W) structured array of float32 and uint32 fields. NaN is not `dense`."""
    layout = points.dtype.fields
    assert layout is not None
    message = PointCloud2(
        header=header,
        height=points.shape[0],
        width=points.shape[1],
        fields=[
            PointField(name=name, offset=offset, datatype=FIELD_TYPES[dtype.name], count=1)
            for name, (dtype, offset, *_) in layout.items()
        ],
        point_step=points.itemsize,
        row_step=points[0].nbytes,
        is_dense=dense,
    )
    message.data = _to_byte_array(points)
    return message


def _to_byte_array(values: np.ndarray) -> "array[int]":
    # Humble's rclpy validates any other sequence type byte by byte.
    payload = array("B")
    payload.frombytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return payload
