"""The calibration and the shift baseline of a network that has been trained."""

import logging
from collections.abc import Sequence

import numpy as np

from uncertainty_perception.backends.base import Backend
from uncertainty_perception.calibration.baseline import BASELINE_SAMPLE_COUNT, fit_baseline
from uncertainty_perception.calibration.sites import add_site
from uncertainty_perception.calibration.task_calibration import fit_calibration
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.selection import select_even_indices
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.baseline import Baseline
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.training.augmented_dataset import AugmentedDataset
from uncertainty_perception.training.baseline_images import generate_baseline_images
from uncertainty_perception.training.config import TrainingConfig

BASELINE_FRAME_COUNT = 600

logger = logging.getLogger(__name__)


def calibrate_manifest(
    manifest: Manifest, backend: Backend, examples: Sequence[Example], config: TrainingConfig
) -> Manifest:
    methods = config.label_calibration, config.depth_calibration
    return manifest.replace(
        calibration=fit_calibration(manifest, backend, examples, *methods, seed=config.seed)
    )


def select_kept_baseline(
    initial: Manifest, spec: ModelSpec, config: TrainingConfig
) -> Baseline | None:
    """Return the initial baseline if it stays valid, with the degradation head that it belongs to.

    The shift score reads only the backbone and the labels. A refit on one site would flag more.
    """
    is_valid = (
        config.trains_only_depth_head
        and config.epochs
        and initial.spec.training_camera
        and initial.spec.architecture.degradation_head_width
        == spec.architecture.degradation_head_width
    )
    return initial.baseline if is_valid else None


def extend_baseline(manifest: Manifest, backend: Backend, examples: Sequence[Example]) -> Manifest:
    """Return `manifest` with the scenes of `examples` as a further site.

    They may come from a recording of alerts, so the site tolerates no more degradation.
    """
    indices = select_even_indices(len(examples), BASELINE_FRAME_COUNT)
    images = (examples[index].rgb for index in indices)
    predictor = Predictor(manifest, backend, BASELINE_SAMPLE_COUNT)
    try:
        baseline, _ = add_site(predictor, images, "the dataset", keeps_epistemic_threshold=True)
    except PerceptionError as error:
        logger.warning("The alarm stays as it was: %s", error)
        return manifest
    return manifest.replace(baseline=baseline)


def replace_baseline(
    manifest: Manifest,
    backend: Backend,
    statistics: np.ndarray,
    dataset: AugmentedDataset,
    seed: int,
) -> Manifest:
    """Return `manifest` with a baseline of `statistics`, and thresholds from `dataset`."""
    unlabeled_images = (
        image.cpu().numpy()
        for store in dataset.stores
        if not store.is_labeled
        for image in store.tensors["images"]
    )
    images = generate_baseline_images(dataset, dataset.list_rows(True), BASELINE_FRAME_COUNT, seed)
    predictor = Predictor(manifest, backend, BASELINE_SAMPLE_COUNT)
    return manifest.replace(baseline=fit_baseline(predictor, statistics, images, unlabeled_images))
