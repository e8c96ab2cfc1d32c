"""Geometric and photometric augmentation of a batch, as tensor operations on any device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

ZoomRange = tuple[float, float, float]  # minimum, mode and maximum
WIDE_ZOOM_RANGE, NARROW_ZOOM_RANGE = (0.7, 1.0, 1.8), (0.8, 1.0, 1.4)
ROLL_STD, PITCH_STD = math.radians(3), math.radians(7)
MAX_OVERHANG = 0.06  # of the source's half size, beyond the offsets that keep a view inside it
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class Augmentation(NamedTuple):
    """The parameters of one augmentation. The defaults leave an image unchanged."""

    zoom: float = 1.0
    stretch: float = 1.0
    mirror: float = 1.0  # -1 mirrors
    roll: float = 0.0
    pitch: float = 0.0
    offset_x: float = 0.0  # from -1 to 1
    offset_y: float = 0.0
    saturation: float = 1.0
    red_gain: float = 1.0
    green_gain: float = 1.0
    blue_gain: float = 1.0
    gamma: float = 1.0
    blur: float = 0.0  # a negative value sharpens
    border_width: float = 0.0  # in pixels
    border_value: float = 0.0

    def keep_viewpoint(self) -> "Augmentation":
        """Return a copy that moves no pixel to another row."""
        return self._replace(zoom=1, stretch=1, roll=0, pitch=0, offset_x=0, offset_y=0)


def draw_augmentation(rng: np.random.Generator, zoom_range: ZoomRange) -> Augmentation:
    red_gain, green_gain, blue_gain = np.exp(rng.uniform(-0.4, 0.25) + rng.uniform(-0.1, 0.1, 3))
    return Augmentation(
        zoom=math.exp(rng.triangular(*np.log(zoom_range))),
        stretch=math.exp(rng.uniform(-0.05, 0.05)),
        mirror=-1 if rng.random() < 0.5 else 1,
        roll=rng.normal(0, ROLL_STD),
        pitch=rng.normal(0, PITCH_STD),
        offset_x=rng.uniform(-1, 1),
        offset_y=rng.uniform(-1, 1),
        saturation=rng.uniform(0.6, 1.35) if rng.random() > 0.05 else 0,
        red_gain=red_gain,
        green_gain=green_gain,
        blue_gain=blue_gain,
        gamma=math.exp(rng.uniform(-0.3, 0.3)),
        blur=rng.uniform(-0.8, 1) if rng.random() < 0.3 else 0,
        # Rectification and some sensors leave a thin black or white border.
        border_width=rng.uniform(0.5, 5) if rng.random() < 0.1 else 0,
        border_value=255 * (rng.random() < 0.5),
    )


class AugmentationBatch:
    """Applies one `Augmentation` to each of N images of `source_size`, to give `output_size`."""

    def __init__(
        self,
        augmentations: list[Augmentation],
        source_size: tuple[int, int],
        output_size: tuple[int, int],
        device: torch.device,
    ) -> None:
        columns = torch.tensor(augmentations, dtype=torch.float32).T.to(device, non_blocking=True)
        self._values = dict(zip(Augmentation._fields, columns[..., None, None], strict=True))
        self._source_size, self._output_size, self._device = source_size, output_size, device

    def compute_grid(self, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return where a map of `size`, which spans the output image, samples the source.

        Returns:
            The (N, height, width, 2) grid for `grid_sample`, and the (N, 1, height, width) factor
            by which objects are larger in the output than in the source, in pixels.
        """
        values, (width, height) = self._values, self._output_size
        scale = values["zoom"] * math.sqrt(width * height / math.prod(self._source_size))
        x = self._get_pixel_centers(size[0], width) * values["mirror"] * values["stretch"]
        y = self._get_pixel_centers(size[1], height)[:, None] / values["stretch"]
        cosine, sine = values["roll"].cos(), values["roll"].sin()
        x, y = x * cosine - y * sine, x * sine + y * cosine
        # The keystone of a pitched camera with a typical focal length.
        magnification = scale * (1 - y * values["pitch"].sin() / math.sqrt(width * height))
        coordinates = []
        for position, offset, output_side, source_side in zip(
            (x, y), ("offset_x", "offset_y"), self._output_size, self._source_size, strict=True
        ):
            max_offset = (1 - output_side / source_side / scale).abs() + MAX_OVERHANG
            center = values[offset] * max_offset
            coordinates.append(position / magnification * (2 / source_side) + center)
        return torch.stack(coordinates, -1), magnification[:, None]

    def augment_images(self, images: Tensor) -> Tensor:
        """Convert (N, H, W, 3) uint8 source images to (N, height, width, 3) uint8 outputs."""
        values = {name: column[:, None] for name, column in self._values.items()}
        images = warp_maps(images.permute(0, 3, 1, 2), self.compute_grid(self._output_size)[0])
        gray = sum(weight * images[:, index, None] for index, weight in enumerate(LUMA_WEIGHTS))
        gains = torch.cat([values[f"{color}_gain"] for color in ("red", "green", "blue")], 1)
        images = (gray + (images - gray) * values["saturation"]) * (gains / 255)
        images = 255 * images.clamp(0, 1) ** values["gamma"]
        images = torch.lerp(images, _blur_images(images), values["blur"])
        x, y = (side / 2 - self._get_pixel_centers(side, side).abs() for side in self._output_size)
        is_border = torch.minimum(x, y[:, None]) < values["border_width"]
        images = torch.where(is_border, values["border_value"], images)
        return images.clamp(0, 255).round().byte().permute(0, 2, 3, 1).contiguous()

    def _get_pixel_centers(self, count: int, side: int) -> Tensor:
        """Return the centers of `count` equal intervals from -`side` / 2 to `side` / 2."""
        return (torch.arange(count, device=self._device) + (1 - count) / 2) * (side / count)


def _blur_images(images: Tensor) -> Tensor:
    """Apply a 3 × 3 binomial filter, as sums of slices: pooling is far slower on a CPU."""
    images = functional.pad(images, (1, 1, 1, 1), "replicate")
    for axis in (2, 3):
        first, center, last = (images.narrow(axis, it, images.shape[axis] - 2) for it in range(3))
        images = (first + last).add_(center, alpha=2)
    return images / 16


def warp_maps(maps: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample (N, C, H, W) `maps` of any dtype at `grid`, reflecting them at the edges."""
    return functional.grid_sample(maps.float(), grid, mode, "reflection", align_corners=False)
