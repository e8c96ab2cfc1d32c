"""Random corruptions and occlusions, for the degradation head and its calibration.

Each function draws from a wide family and imitates no single fault, so that the head generalizes.
Its `strength` runs from 0 to 1, and its image is (H, W, 3) float32 in 0..255.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

REFERENCE_SIDE = 400  # sizes below are in pixels of an image whose mean side is this long


def apply_random_corruption(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply one to three corruptions of any strength to all or part of an (H, W, 3) uint8 image."""
    image = rgb.astype(np.float32)
    for _ in range(rng.choice([1, 2, 3], p=[0.6, 0.3, 0.1])):
        corrupt = CORRUPTIONS[rng.integers(len(CORRUPTIONS))]
        image = corrupt(image, rng.random(), rng).clip(0, 255).astype(np.float32)
    if rng.random() < 0.2:
        region = (_draw_noise_field(image, rng, 60, 300) * 6 + rng.normal(0, 3)).clip(0, 1)
        image = rgb + region * (image - rgb)
    return image.round().astype(np.uint8)


def apply_random_occlusion(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Occlude any fraction of an (H, W, 3) uint8 image. The occluder can resemble a wall."""
    height, width = rgb.shape[:2]
    coordinates = np.indices((height, width), np.float32) / np.float32(
        REFERENCE_SIDE * _get_size_ratio(rgb)
    )
    offsets = coordinates - rng.random((2, 1, 1)) * coordinates[:, -1:, -1:]
    if rng.random() < 0.5:
        offsets = np.einsum("ab,bhw->ahw", np.eye(2) + rng.normal(0, 0.4, (2, 2)), offsets)
    radii = _draw_log_uniform(rng, 0.1, 0.6) * np.exp(rng.normal(0, 0.3, (2, 1, 1)))
    order = float(rng.choice([2, 2, np.inf]))
    distance = np.linalg.norm(offsets / radii, order, axis=0)[..., None]
    distance *= 1 + rng.choice([0, 0.15]) * _draw_noise_field(rgb, rng, 20, 100)
    covers_all = rng.random() < 0.2
    opacity = 1 if covers_all else ((1 - distance) * _draw_log_uniform(rng, 3, 100)).clip(0, 1)
    transmitted = cv2.resize(rgb, (4, 3), interpolation=cv2.INTER_AREA)
    color = _draw_log_uniform(rng, 20, 220) * np.exp(rng.normal(0, 0.25, 3))
    fill = color * (1 + _draw_log_uniform(rng, 0.005, 0.3) * _draw_noise_field(rgb, rng, 2, 300))
    fill += rng.choice([0, 0.2]) * (cv2.resize(transmitted, (width, height)) - fill)
    return (rgb + opacity * (fill - rgb)).clip(0, 255).round().astype(np.uint8)


def _draw_log_uniform(rng: Generator, minimum: float, maximum: float) -> float:
    return math.exp(rng.uniform(math.log(minimum), math.log(maximum)))


def _get_size_ratio(image: np.ndarray) -> float:
    return math.sqrt(image.shape[0] * image.shape[1]) / REFERENCE_SIDE


def _draw_noise_field(
    image: np.ndarray, rng: Generator, min_grain: float, max_grain: float, channels: int = 1
) -> np.ndarray:
    """Return (H, W, `channels`) noise with std 1: smooth or blocky, isotropic or stretched."""
    height, width = image.shape[:2]
    grain = _draw_log_uniform(rng, min_grain, max_grain) * _get_size_ratio(image)
    grains = np.array([grain, grain])
    if rng.random() < 0.3:
        grains[rng.integers(2)] *= _draw_log_uniform(rng, 2, 200)
    blocks = rng.random() < 0.2
    field: np.ndarray = np.zeros((height, width, channels), np.float32)
    for octave in range(1 if blocks else rng.integers(1, 5)):
        cells = np.ceil([height, width] / np.maximum(grains / 2.5**octave, 1)).astype(int) + 1
        coarse = 0.55**octave * rng.standard_normal((*cells, channels), np.float32)
        interpolation = cv2.INTER_NEAREST if blocks else cv2.INTER_CUBIC
        field += cv2.resize(coarse, (width, height), None, 0, 0, interpolation).reshape(field.shape)
    if rng.random() < 0.25:
        shear = np.array([[1, rng.normal(0, 0.6), 0], [rng.normal(0, 0.3), 1, 0]])
        sheared = cv2.warpAffine(field, shear, (width, height), borderMode=cv2.BORDER_REFLECT)
        field = sheared.reshape(field.shape)
    return (field - field.mean()) / (field.std() + 1e-6)


def _draw_color(rng: Generator) -> np.ndarray:
    gray = rng.choice([0, 255, *rng.uniform(0, 255, 3)])
    return (gray + rng.normal(0, _draw_log_uniform(rng, 2, 70), 3)).clip(0, 255).astype(np.float32)


def _blur(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Blur, or oversharpen."""
    sigmas = np.full(2, 0.4 * 30**strength * _get_size_ratio(image))
    if rng.random() < 0.4:
        sigmas[rng.integers(2)] *= rng.uniform(0.02, 0.5)
    smooth = cv2.GaussianBlur(image, (0, 0), sigmas[0], None, sigmas[1])
    if rng.random() < 0.2:
        return image + _draw_log_uniform(rng, 0.5, 6) * (image - smooth)
    return smooth


def _add_ghosting(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Add displaced copies, or subtract them, which sharpens."""
    size, copies = image.shape[1::-1], []
    for _ in range(rng.integers(1, 7)):
        translation = np.eye(2, 3)
        translation[:, 2] = rng.normal(0, 0.5 * 30**strength * _get_size_ratio(image), 2)
        copies.append(cv2.warpAffine(image, translation, size, borderMode=cv2.BORDER_REFLECT))
    weight = rng.uniform(0.4, 1) if rng.random() < 0.75 else -rng.uniform(0.3, 3)
    channel_weights = np.float32(weight) * (rng.permutation(3) > 0 if rng.random() < 0.15 else 1)
    return image + channel_weights * (sum(copies) / len(copies) - image)


def _add_noise(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    grain, channels = int(rng.choice([1, 4, 30])), int(rng.choice([1, 3]))
    noise = _draw_noise_field(image, rng, 0.4, grain, channels)
    if rng.random() < 0.3:
        noise = noise * noise * noise / 4
    return image + 2 * 40**strength * noise


def _change_exposure(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Underexpose or overexpose, uniformly or locally."""
    stops = strength * rng.choice([-6, -6, 3.5])
    if rng.random() < 0.3:
        return image * np.exp2(stops * (_draw_noise_field(image, rng, 30, 300) + 0.5).clip(0, 1))
    return image * np.float32(2**stops)


def _distort_tone_curve(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    tones = np.linspace(0, 1, 256) ** math.exp(strength * rng.normal(0, 1))
    knots = np.linspace(0, 1, rng.integers(2, 7))
    tones = np.interp(tones, knots, knots + strength * rng.normal(0, 0.3, len(knots)))
    steps = 255 if rng.random() < 0.7 else round(2 * 16 ** (1 - strength))
    table = (255 * np.round(tones * steps) / steps).astype(np.float32)
    return cv2.LUT(image.astype(np.uint8), table)


def _mix_channels(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    mixing = np.eye(3)[rng.permutation(3)] if rng.random() < 0.3 else np.eye(3)
    change = strength * rng.normal(0, _draw_log_uniform(rng, 0.2, 2), (3, 3))
    if rng.random() < 0.5:
        change -= change.mean(1, keepdims=True)  # gray is unchanged
    return cv2.transform(image, mixing + change)


def _add_haze(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    unevenness = rng.choice([0, 0.1, 0.25]) * _draw_noise_field(image, rng, 10, 300)
    opacity = (1 - 0.03**strength * (1 + 2 * unevenness)).clip(0, 1)
    return image + opacity * (_draw_color(rng) - image)


def _add_occlusions(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Occlude with specks, streaks or patches, uniform or textured."""
    edge = _draw_log_uniform(rng, 1, 20)
    shape = _draw_noise_field(image, rng, *((1, 15), (10, 300))[rng.integers(2)])
    opacity = ((shape - 2.6 + 3.4 * strength) * edge).clip(0, min(rng.uniform(0.5, 1.5), 1))
    texture = _draw_log_uniform(rng, 1, 50) * _draw_noise_field(image, rng, 1, 100)
    return image + opacity * (_draw_color(rng) + texture - image)


def _displace(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    displacements = (
        0.3 * 60**strength * _get_size_ratio(image) * _draw_noise_field(image, rng, 1, 60, 2)
    )
    coordinates = np.indices(image.shape[:2], np.float32)[::-1].transpose(1, 2, 0) + displacements
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)


def _compress(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    zoom, quality = _draw_log_uniform(rng, 0.3, 1.5), round(90 * 0.03**strength)
    stored = cv2.resize(image, None, fx=zoom, fy=zoom).astype(np.uint8)
    content = cv2.imencode(".jpg", stored, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.resize(np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR)), image.shape[1::-1])


CORRUPTIONS: list[Callable[[np.ndarray, float, Generator], np.ndarray]] = [
    _blur,
    _add_ghosting,
    _add_noise,
    _change_exposure,
    _distort_tone_curve,
    _mix_channels,
    _add_haze,
    _add_occlusions,
    _add_occlusions,
    _displace,
    _compress,
]
