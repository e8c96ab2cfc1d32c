"""Hyperparameters, and resolving the options of `train` into a model spec."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Optional

from pydantic import Field

from uncertainty_perception.core.config import Config
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.model_format.directory import read_manifest
from uncertainty_perception.model_format.spec import Architecture, Method, ModelSpec
from uncertainty_perception.networks.backbone import get_backbone_info


class TrainingConfig(Config, frozen=True):
    """How a network is trained and calibrated. Inference needs none of it."""

    epochs: int = Field(default=150, ge=0)
    minutes: Optional[float] = Field(default=None, gt=0, lt=1e6)  # replaces `epochs`
    batch_size: int = Field(default=8, ge=2)
    unlabeled_fraction: float = Field(default=0.75, gt=0, lt=1)
    seed: int = Field(default=0, ge=0)
    freeze: bool = False
    # The initial model's task for which no dataset has ground truth.
    kept_task: Optional[Literal["segmentation", "depth"]] = None
    augmentation_count: int = Field(default=4, ge=1)
    crop: float = Field(default=1.0, gt=0, le=1)
    adversarial: float = Field(default=0.0, ge=0, le=255)
    sky_class: Optional[str] = None
    weight_decay: float = Field(default=0.05, ge=0)
    soft_iou_weight: float = Field(default=0.5, ge=0)
    depth_weight: float = Field(default=0.3, gt=0)
    depth_structure_weight: float = Field(default=1.0, ge=0)
    learning_rate: float = Field(default=2e-3, gt=0, le=1)
    label_calibration: str = "temperature"
    depth_calibration: str = "conformal"

    @property
    def keeps_degradation_head(self) -> bool:
        """The head reads the backbone, so it stays valid only if that is frozen."""
        return self.freeze and self.epochs > 0

    @property
    def trains_only_depth_head(self) -> bool:
        """Whether everything that the labels depend on stays fixed."""
        return self.freeze and self.kept_task == "segmentation"


FROZEN_BACKBONE_CONFIG = TrainingConfig(freeze=True, epochs=25, depth_weight=0.7)
DEPTH_HEAD_LEARNING_RATE = 5e-3

TRANSFORMER_CHANNELS = 96
DEGRADATION_HEAD_WIDTH, UPSAMPLER_WIDTH = 96, 48
MAX_NARROW_HEAD_CLASS_COUNT = 16

logger = logging.getLogger(__name__)


def resolve_config(
    splits: Sequence[DatasetSplit],
    initial_model: Path | None,
    overrides: dict[str, dict[str, Any]],
) -> tuple[ModelSpec, TrainingConfig]:
    """Apply `overrides` to the spec of `initial_model`, or to the backbone's defaults.

    Args:
        splits: The training split of each dataset. The first with depth gives the camera.
        overrides: Field values under "training_config", "preprocessing", "architecture", "method".
    """
    sections = {
        name: overrides.get(name, {}) for name in ("preprocessing", "architecture", "method")
    }
    config_overrides = overrides.get("training_config", {})
    backbone, classes = sections["architecture"].get("backbone"), _get_common_classes(splits)
    if initial_model and backbone:
        raise PerceptionError("give --backbone or --model, not both")
    if {"epochs", "minutes"} <= config_overrides.keys():
        raise PerceptionError("give --epochs or --minutes, not both")
    initial = (
        read_manifest(initial_model).spec if initial_model else _create_spec(classes, backbone)
    )
    # The depth head predicts meters in its own training camera, so that camera is kept.
    camera = next(
        (initial.training_camera or split.camera for split in splits if split.camera), None
    )
    spec = initial.replace(
        classes=classes,
        training_camera=camera,
        **{name: getattr(initial, name).replace(**values) for name, values in sections.items()},
    )
    kept_task = None
    if initial_model:
        spec, kept_task = _keep_missing_task(spec, initial)

    architecture = spec.architecture
    is_transformer = get_backbone_info(architecture.backbone).patch_size is not None
    trains_adapters = bool(sections["architecture"].get("adapter_rank"))
    freezes_by_default = (is_transformer or kept_task == "segmentation") and not trains_adapters
    freeze = config_overrides.get("freeze", freezes_by_default)
    config = (FROZEN_BACKBONE_CONFIG if freeze else TrainingConfig()).replace(kept_task=kept_task)
    if config.trains_only_depth_head:
        config = config.replace(learning_rate=DEPTH_HEAD_LEARNING_RATE)
    config = config.replace(**config_overrides)
    if trains_adapters and (freeze or not is_transformer):
        raise PerceptionError(
            f"--adapter-rank is {architecture.adapter_rank}, which needs a vision transformer "
            f"that is not frozen, but {architecture.backbone} is "
            + ("frozen" if is_transformer else "convolutional")
        )
    merges_adapters = initial.architecture.adapter_rank not in (0, architecture.adapter_rank)
    keeps_base_weights = (freeze or architecture.adapter_rank > 0) and not merges_adapters
    # From a fixed camera, a floor pixel's row gives its depth, and frozen features do not hold it.
    adapts_to_camera = config.trains_only_depth_head and config.epochs > 0 and config.crop == 1
    has_new_head = not (initial.has_degradation_head and config.keeps_degradation_head)
    spec = spec.replace(
        architecture=architecture.replace(
            use_hub_weights=architecture.use_hub_weights and keeps_base_weights,
            degradation_head_width=DEGRADATION_HEAD_WIDTH,
            has_spectrum_inputs=architecture.has_spectrum_inputs or has_new_head,
            has_row_inputs=architecture.has_row_inputs or adapts_to_camera,
        )
    )
    if not config.epochs and not (initial_model and _is_same_network(spec, initial)):
        raise PerceptionError("--epochs 0 needs --model, with its own tasks, classes and method")
    if spec.preprocessing.fixed_size and (config.crop < 1 or sections["preprocessing"]):
        raise PerceptionError(
            f"{architecture.backbone} takes only the size {spec.preprocessing.fixed_size}, "
            "so neither --size nor --crop"
        )
    if config.sky_class is not None and config.sky_class not in classes:
        raise PerceptionError(f"--sky-class is '{config.sky_class}', expected one of {classes}")
    return spec, config


def _keep_missing_task(spec: ModelSpec, initial: ModelSpec) -> tuple[ModelSpec, str | None]:
    """Return `spec` with the task of `initial` that the datasets lack, and that task's name."""
    if initial.classes and not spec.classes:
        task, kept = "segmentation", spec.replace(classes=initial.classes)
    elif initial.training_camera and not spec.training_camera:
        task, kept = "depth", spec.replace(training_camera=initial.training_camera)
    else:
        return spec, None
    if spec.replace(classes=initial.classes, training_camera=initial.training_camera) == initial:
        return kept, task
    logger.warning(
        "The new model has no %s: the data has no ground truth for it, and the options change the "
        "network that --model was calibrated with.",
        task,
    )
    return spec, None


def _get_common_classes(splits: Sequence[DatasetSplit]) -> list[str]:
    classes = next((split.classes for split in splits if split.classes), [])
    for split in splits:
        if split.classes not in ([], classes):
            raise PerceptionError(
                f"{split.directory} has the classes {split.classes}, expected {classes} "
                "as in the first dataset with labels"
            )
    return classes


def _is_same_network(spec: ModelSpec, initial: ModelSpec) -> bool:
    architecture = spec.architecture.replace(
        degradation_head_width=initial.architecture.degradation_head_width,
        has_spectrum_inputs=initial.architecture.has_spectrum_inputs,
    )
    return spec.replace(architecture=architecture) == initial


def _create_spec(classes: list[str], backbone: str | None) -> ModelSpec:
    architecture = Architecture(
        backbone=backbone or Architecture().backbone,
        use_hub_weights=True,
        upsampler_width=UPSAMPLER_WIDTH,
    )
    info = get_backbone_info(architecture.backbone)
    if len(classes) <= MAX_NARROW_HEAD_CLASS_COUNT:
        architecture = architecture.replace(segmentation_width=architecture.segmentation_width // 2)
    if info.patch_size:
        # Normalizing over a small batch costs accuracy, and disturbs each image's depth scale.
        architecture = architecture.replace(channels=TRANSFORMER_CHANNELS, batch_norm=False)
    return ModelSpec(
        classes=[],
        preprocessing=info.preprocessing,
        architecture=architecture,
        method=Method(likelihood="gaussian"),
    )
