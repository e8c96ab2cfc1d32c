"""A camera's intrinsics, and the conversion between its pixels and rays."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from pydantic import Field

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import PerceptionError

FISHEYE_MODELS = ("equidistant", "fisheye", "kannala_brandt", "kannala_brandt4", "kb4")
PINHOLE_MODELS = (
    *("plumb_bob", "rational_polynomial", "brown_conrady", "radtan", "radial-tangential"),
    *("pinhole", "none", ""),
)
MIN_FIELD_OF_VIEW, MAX_FIELD_OF_VIEW = 15, 150  # degrees along the longer side, as a pinhole
DISTORTION_TABLE_OVERSAMPLING = 3
INTRINSICS_TOLERANCE = 0.01  # of the focal length: two calibrations of one camera differ by less


class PinholeIntrinsics(Config, frozen=True):
    """An image size and its focal lengths, in pixels."""

    width: int = Field(gt=0)
    height: int = Field(gt=0)
    fx: float = Field(gt=0)
    fy: float = Field(gt=0)


@dataclass(frozen=True)
class CameraModel:
    """Intrinsics in the pixels of one image size. Pixel centers have integer coordinates.

    `is_calibrated` is false where the values are only an assumption.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion_model: str = "plumb_bob"
    distortion: tuple[float, ...] = (0.0,) * 5
    is_calibrated: bool = True

    @classmethod
    def from_focal_lengths(cls, width: int, height: int, fx: float, fy: float) -> "CameraModel":
        """Return the undistorted camera whose principal point is the image center."""
        return cls(width, height, fx, fy, (width - 1) / 2, (height - 1) / 2)

    @classmethod
    def from_intrinsics(cls, intrinsics: PinholeIntrinsics) -> "CameraModel":
        return cls.from_focal_lengths(**dict(intrinsics))

    def to_intrinsics(self) -> PinholeIntrinsics:
        return PinholeIntrinsics(width=self.width, height=self.height, fx=self.fx, fy=self.fy)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def matrix(self) -> np.ndarray:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    @property
    def is_fisheye(self) -> bool:
        return self.distortion_model in FISHEYE_MODELS

    def validate(self, max_center_offset: float = 0.5) -> "CameraModel":
        """Return `self`, or raise `PerceptionError` for values that no usable camera has.

        Args:
            max_center_offset: Of the principal point, as a fraction of the width or height.
        """
        size = f"{self.width}×{self.height}"
        for name, focal_length in (("fx", self.fx), ("fy", self.fy)):
            field_of_view = math.degrees(2 * math.atan2(max(self.size) / 2, focal_length))
            if not MIN_FIELD_OF_VIEW <= field_of_view <= MAX_FIELD_OF_VIEW:
                raise PerceptionError(
                    f"{name} {focal_length:g} implies a field of view of {field_of_view:.0f}° at "
                    f"{size} (cx {self.cx:g}, cy {self.cy:g}), expected {MIN_FIELD_OF_VIEW}° to "
                    f"{MAX_FIELD_OF_VIEW}°: the focal length is in pixels of this image size"
                )
        for name, center, length in (("cx", self.cx, self.width), ("cy", self.cy, self.height)):
            low, high = (0.5 - max_center_offset) * length, (0.5 + max_center_offset) * length
            if not low - 0.5 <= center <= high:
                raise PerceptionError(
                    f"{name} is {center:g} (fx {self.fx:g}, fy {self.fy:g}), expected {low:.0f} to "
                    f"{high:.0f} at {size}: the intrinsics may be for another image size"
                )
        if not (self.is_fisheye or self.distortion_model in PINHOLE_MODELS):
            raise PerceptionError(
                f"distortion_model is {self.distortion_model!r}, expected plumb_bob, "
                "rational_polynomial, equidistant or kannala_brandt: use the rectified image"
            )
        if not math.isfinite(sum(self.distortion)):
            raise PerceptionError(f"the distortion {self.distortion} is not finite")
        return self

    def rotate(self, quarter_turns: int) -> "CameraModel":
        """Return the intrinsics of `np.rot90(image, quarter_turns)`. The distortion stays."""
        camera = self
        for _ in range(quarter_turns % 4):
            camera = replace(
                camera,
                width=camera.height,
                height=camera.width,
                fx=camera.fy,
                fy=camera.fx,
                cx=camera.cy,
                cy=camera.width - 1 - camera.cx,
            )
        return camera

    def resize(self, width: int, height: int) -> "CameraModel":
        x_scale, y_scale = width / self.width, height / self.height
        return replace(
            self,
            width=width,
            height=height,
            fx=self.fx * x_scale,
            fy=self.fy * y_scale,
            cx=(self.cx + 0.5) * x_scale - 0.5,
            cy=(self.cy + 0.5) * y_scale - 0.5,
        )


@lru_cache(maxsize=4)
def compute_pixel_rays(camera: CameraModel) -> np.ndarray:
    """Return (H, W, 2) float32: the x and y that each pixel sees at a depth of one meter."""
    pixels = np.dstack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)))
    pixels = pixels.reshape(-1, 1, 2).astype(np.float64)
    distorted = (pixels - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    coefficients = np.array(camera.distortion + (0.0,) * 14)
    if camera.is_fisheye:
        rays = cv2.fisheye.undistortPoints(pixels, camera.matrix, coefficients[:4])
    else:
        rays = cv2.undistortPoints(pixels, camera.matrix, coefficients[:14])
    rays = rays.reshape(pixels.shape)
    # A wide lens's model is not invertible in the corners, which take the largest valid stretch.
    is_valid = np.linalg.norm(_distort_rays(camera, rays) - pixels, axis=2, keepdims=True) < 1
    lengths = np.linalg.norm([rays, distorted], axis=3, keepdims=True)
    stretch = (lengths[0] / lengths[1].clip(min=1e-9)).max(where=is_valid, initial=1)
    rays = np.where(is_valid, rays, stretch * distorted)
    return rays.reshape(camera.height, camera.width, 2).astype(np.float32)


def project_to_pixel_indices(
    camera: CameraModel, x: np.ndarray, y: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """Return the flat pixel index of each point of the optical frame, or -1 outside the image."""
    table = None
    if camera.is_fisheye or any(camera.distortion):
        camera, table = _build_distortion_table(camera)
    is_in_front = z > 1e-6
    inverse_z = 1 / np.where(is_in_front, z, 1)
    columns = x * inverse_z * camera.fx + (camera.cx + 0.5)
    rows = y * inverse_z * camera.fy + (camera.cy + 0.5)
    is_inside = is_in_front & (columns >= 0) & (columns < camera.width)
    is_inside &= (rows >= 0) & (rows < camera.height)
    indices = np.full(z.shape, -1)
    inside = rows[is_inside].astype(np.intp) * camera.width + columns[is_inside].astype(np.intp)
    indices[is_inside] = inside if table is None else table[inside]
    return indices


def _distort_rays(camera: CameraModel, rays: np.ndarray) -> np.ndarray:
    """Project (N, 1, 2) float64 rays to pixel coordinates of the same shape."""
    coefficients = np.array(camera.distortion + (0.0,) * 14)
    if camera.is_fisheye:
        pixels = cv2.fisheye.distortPoints(rays, camera.matrix, coefficients[:4])
    else:
        points, zero = cv2.convertPointsToHomogeneous(rays), np.zeros(3)
        pixels = cv2.projectPoints(points, zero, zero, camera.matrix, coefficients[:14])[0]
    return pixels.reshape(rays.shape)


@lru_cache(maxsize=2)
def _build_distortion_table(camera: CameraModel) -> tuple[CameraModel, np.ndarray]:
    """Return a pinhole camera that spans `camera`'s rays, and `camera`'s index for its pixels."""
    rays = compute_pixel_rays(camera).reshape(-1, 2).astype(np.float64)
    size = DISTORTION_TABLE_OVERSAMPLING * np.array(camera.size)
    focal_lengths = (size - 1) / np.ptp(rays, axis=0)
    center = -rays.min(0) * focal_lengths
    pinhole = CameraModel(*size.tolist(), *focal_lengths.tolist(), *center.tolist())
    table_rays = (np.dstack(np.meshgrid(*map(np.arange, size))) - center) / focal_lengths
    pixels = np.rint(_distort_rays(camera, table_rays.reshape(-1, 1, 2))[:, 0])
    is_inside = ((pixels >= 0) & (pixels < camera.size)).all(1)
    return pinhole, np.where(is_inside, pixels @ (1, camera.width), -1).astype(np.intp)
