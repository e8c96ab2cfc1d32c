"""Graph inputs. Dropout masks are inputs, since ONNX Runtime and TensorRT remove Dropout nodes."""

import numpy as np

from uncertainty_perception.backends.base import NamedArrays
from uncertainty_perception.model_format.calibration import Calibration
from uncertainty_perception.model_format.preprocessing import resize_to_input
from uncertainty_perception.model_format.signature import (
    HEAD_DROPOUT_MASKS,
    IMAGE,
    TRUNK_DROPOUT_MASKS,
)
from uncertainty_perception.model_format.spec import ModelSpec


def draw_channel_masks(
    rng: np.random.Generator, row_count: int, channel_count: int, rate: float
) -> np.ndarray:
    """Return (row_count, channel_count) float32 masks, scaled so that each entry's mean is 1."""
    is_kept = rng.random((row_count, channel_count)) >= rate
    return is_kept.astype(np.float32) / np.float32(1 - rate)


def draw_dropout_masks(
    rng: np.random.Generator, row_count: int, spec: ModelSpec, trunk_channels: int
) -> NamedArrays:
    """Return both mask inputs. A row holds one sample of every member, concatenated."""
    method = spec.method
    head_channels = method.member_count * spec.architecture.channels
    return {
        HEAD_DROPOUT_MASKS: draw_channel_masks(rng, row_count, head_channels, method.dropout),
        TRUNK_DROPOUT_MASKS: draw_channel_masks(
            rng, row_count, trunk_channels, method.trunk_dropout
        ),
    }


def build_graph_inputs(
    rgb: np.ndarray,
    spec: ModelSpec,
    calibration: Calibration,
    rng: np.random.Generator,
    samples_per_member: int,
    trunk_channels: int,
) -> NamedArrays:
    """Return every input in `signature.INPUT_NAMES` for an (H, W, 3) uint8 image of any size."""
    return {
        IMAGE: resize_to_input(rgb, spec.preprocessing),
        **draw_dropout_masks(rng, samples_per_member, spec, trunk_channels),
        **calibration.get_logit_scaling(len(spec.classes)),
    }
