"""The perturbations that `evaluate --shift` applies."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import cv2
import numpy as np
from imagecorruptions import corrupt, get_corruption_names

from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import resize_antialiased, resize_nearest
from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.data.dataset import Example

# imagecorruptions defines severities in pixels, so larger images would stay nearly clean.
MAX_PIXEL_COUNT, MIN_SIDE_LENGTH = 640 * 480, 32
DARKENING_FACTORS = (0.5, 0.25, 0.15, 0.08, 0.04)
# The types that random_corruptions.py also produces.
FITTED_CORRUPTION_TYPES = {
    *("gaussian_noise", "gaussian_blur", "brightness", "contrast", "saturate"),
    *("elastic_transform", "jpeg_compression"),
}
SELF_SEEDED_CORRUPTIONS = {"impulse_noise", "glass_blur"}  # the rest use NumPy's global RNG


class Perturbation(NamedTuple):
    """A transform of an example without `camera_model` and `context`, which it does not update.

    Attributes:
        severity: 1 to 5, or None if the transform has no severity.
        group: `fitted` for a corruption type used in training and calibration, `held_out` for
            any other corruption, and `harmless` for a benign perturbation.
    """

    name: str
    severity: int | None
    group: Literal["clean", "harmless", "held_out", "fitted"]
    apply: Callable[[Example], Example]


def generate_perturbations(severities: list[int], seed: int) -> Iterator[Perturbation]:
    """Yield the identity, the benign perturbations, and each corruption at each severity."""
    rng = np.random.default_rng(seed)
    yield Perturbation("clean", None, "clean", lambda example: example)
    for name, apply in BENIGN_PERTURBATIONS.items():
        yield Perturbation(name, None, "harmless", apply)
    for name in sorted(get_corruption_names("all"), key=FITTED_CORRUPTION_TYPES.__contains__):
        for severity in severities:
            apply = _wrap_image_transform(partial(_corrupt, name, severity, rng))
            yield Perturbation(
                name, severity, "fitted" if name in FITTED_CORRUPTION_TYPES else "held_out", apply
            )
    for name, fault in (("dark", _darken), ("covered", _cover)):
        for severity in severities:
            yield Perturbation(
                name, severity, "fitted", _wrap_image_transform(partial(fault, severity))
            )
    yield Perturbation("upside_down", None, "fitted", partial(_flip_example, (0, 1)))


def prepare_example(example: Example, map_size: tuple[int, int]) -> Example:
    """Downsample the image to `MAX_PIXEL_COUNT`, and resize the ground truth to `map_size`.

    Raises:
        PerceptionError: A side of the resized image is shorter than `MIN_SIDE_LENGTH`.
    """
    height, width = example.rgb.shape[:2]
    example = _resize_example(min(math.sqrt(MAX_PIXEL_COUNT / (width * height)), 1), example)
    if min(example.rgb.shape[:2]) < MIN_SIDE_LENGTH:
        raise PerceptionError(
            f"--shift cannot corrupt a {width}×{height} image: expected sides of at least "
            f"{MIN_SIDE_LENGTH} pixels after resizing to at most {MAX_PIXEL_COUNT} pixels"
        )
    return _transform_ground_truth(partial(resize_nearest, size=map_size), example)


def _wrap_image_transform(
    transform: Callable[[np.ndarray], np.ndarray],
) -> Callable[[Example], Example]:
    return lambda example: replace(example, rgb=transform(example.rgb))


def _transform_ground_truth(
    transform: Callable[[np.ndarray], np.ndarray], example: Example
) -> Example:
    maps = {name: getattr(example, name) for name in ("depth", "valid_depth_mask", "labels")}
    transformed: dict = {
        name: transform(values) for name, values in maps.items() if values is not None
    }
    return replace(example, **transformed)


def _flip_example(axes: tuple[int, ...], example: Example) -> Example:
    flip = partial(np.flip, axis=axes)
    return _transform_ground_truth(flip, _wrap_image_transform(flip)(example))


def _resize_example(scale: float, example: Example) -> Example:
    width, height = (round(scale * side) for side in example.rgb.shape[1::-1])
    camera = example.camera and example.camera.replace(
        width=width, height=height, fx=scale * example.camera.fx, fy=scale * example.camera.fy
    )
    return replace(example, rgb=resize_antialiased(example.rgb, (width, height)), camera=camera)


def _corrupt(name: str, severity: int, rng: np.random.Generator, rgb: np.ndarray) -> np.ndarray:
    seed = int(rng.integers(2**31))
    np.random.seed(seed)  # noqa: NPY002
    with np.errstate(invalid="ignore", divide="ignore"):  # on a uniform image
        return corrupt(
            rgb, severity, name, **({"seed": seed} if name in SELF_SEEDED_CORRUPTIONS else {})
        )


def _darken(severity: int, rgb: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(rgb, alpha=DARKENING_FACTORS[severity - 1])


def _cover(severity: int, rgb: np.ndarray) -> np.ndarray:
    covered_width = rgb.shape[1] * severity // 5
    return np.hstack([CAMERA_FAULTS["covered"](rgb)[:, :covered_width], rgb[:, covered_width:]])


def _compress_jpeg(rgb: np.ndarray) -> np.ndarray:
    content = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])[1]
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR))[..., ::-1]


BENIGN_PERTURBATIONS: dict[str, Callable[[Example], Example]] = {
    "mirrored": partial(_flip_example, (1,)),
    "exposure_up_15": _wrap_image_transform(partial(cv2.convertScaleAbs, alpha=1.15)),
    "exposure_down_15": _wrap_image_transform(partial(cv2.convertScaleAbs, alpha=0.85)),
    "jpeg_quality_70": _wrap_image_transform(_compress_jpeg),
    "two_thirds_size": partial(_resize_example, 2 / 3),
    "double_size": partial(_resize_example, 2),
}
