"""The workflow of `train`: from datasets to a model directory."""

import fcntl
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from uncertainty_perception.backends.base import Backend
from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.backends.pytorch import TorchBackend
from uncertainty_perception.calibration.degradation_penalty import fit_degradation_penalties
from uncertainty_perception.calibration.task_calibration import (
    CALIBRATION_SAMPLE_COUNT,
)
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import (
    STAGING_PREFIX,
    check_directory_empty,
    create_directory_atomically,
)
from uncertainty_perception.data.dataset import DatasetSplit, open_train_and_val
from uncertainty_perception.evaluation.evaluator import evaluate_examples
from uncertainty_perception.export.onnx_export import write_model
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.io.sources import sample_frames
from uncertainty_perception.model_format.directory import (
    find_model,
    read_graph,
    read_manifest,
    write_manifest,
)
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.preprocessing import resize_to_input
from uncertainty_perception.model_format.spec import Architecture, ModelSpec
from uncertainty_perception.networks.network import Network, select_torch_device
from uncertainty_perception.networks.weights import (
    check_has_weights,
    compute_model_digest,
    save_weights,
)
from uncertainty_perception.training.augmented_dataset import AugmentedDataset
from uncertainty_perception.training.config import TrainingConfig, resolve_config
from uncertainty_perception.training.degradation_trainer import train_degradation_head
from uncertainty_perception.training.depth_completion import DepthCompleter
from uncertainty_perception.training.distillation import (
    Teacher,
    attach_distillation_heads,
    select_teacher_targets,
)
from uncertainty_perception.training.image_store import (
    ImageStore,
    check_unlabeled_source,
    compute_cache_key,
    concatenate_examples,
    load_labeled_store,
    load_unlabeled_store,
)
from uncertainty_perception.training.initialization import check_exportable, initialize_network
from uncertainty_perception.training.manifest_fitting import (
    calibrate_manifest,
    extend_baseline,
    replace_baseline,
    select_kept_baseline,
)
from uncertainty_perception.training.train_step import compute_class_weights
from uncertainty_perception.training.trainer import PHASES, train_network

EXPORTABLE_BACKBONES = (
    Architecture().backbone,
    "efficientnet_b0.ra_in1k",
    "vit_small_patch14_dinov2.lvd142m",
)
MAX_OOD_IMAGE_COUNT = 250
HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.1, 300  # of each unlabeled source


def train_model(
    datasets: Sequence[Path],
    output_directory: Path,
    model: str | None = None,
    *,
    teacher: str | None = None,
    unlabeled_sources: Sequence[str] = (),
    ood_source: str | None = None,
    cache_directory: Path | None = None,
    weights_only: bool = False,
    **overrides: dict[str, Any],
) -> Manifest:
    """Train, export and calibrate a model, and write it to `output_directory`.

    Args:
        model: The name or directory of the model to start from.
        unlabeled_sources: Sources of in-distribution images. They train the degradation head and
            fit the baseline, and with a `teacher` they also train the network.
        ood_source: A source of images that the model must flag.
        weights_only: Write no graph, calibration or baseline. That suffices for a teacher.
        overrides: See `resolve_config`.
    """
    check_directory_empty(output_directory)
    initial_model, teacher_model = (find_model(name) if name else None for name in (model, teacher))
    for directory in filter(None, (initial_model, teacher_model)):
        check_has_weights(directory)
    train_splits, val_splits = zip(*map(_open_splits, datasets), strict=True)
    spec, config = resolve_config(train_splits, initial_model, overrides)
    if weights_only:  # an untrained degradation head would distort the metrics
        spec = spec.replace(architecture=spec.architecture.replace(degradation_head_width=0))
    teachers = _select_teachers(initial_model, teacher_model, spec, config)
    for source in unlabeled_sources:
        check_unlabeled_source(source)
    ood_images = _read_ood_images(ood_source, spec) if ood_source else []
    kept_baseline = None
    if initial_model and not (unlabeled_sources or ood_images):
        kept_baseline = select_kept_baseline(read_manifest(initial_model), spec, config)
    pixel_counts = _validate_and_count_classes(train_splits)
    class_weights = compute_class_weights(np.resize(pixel_counts, len(spec.classes)))
    _validate_and_count_classes(val_splits)
    network = initialize_network(spec, initial_model, config)
    if not (initial_model or weights_only or spec.architecture.backbone in EXPORTABLE_BACKBONES):
        check_exportable(network)
    augmentation_count = config.augmentation_count if _is_cacheable(network, config) else None

    with _lock_working_directory(output_directory) as working_directory:
        cache_root = cache_directory or working_directory
        feature_cache = None
        if augmentation_count:
            feature_cache = _get_feature_cache_directory(cache_root, initial_model)
        completer = DepthCompleter(initial_model) if initial_model else None
        labeled = [load_labeled_store(split, spec, cache_root, completer) for split in train_splits]
        unlabeled, held_out = _load_unlabeled_stores(unlabeled_sources, spec, cache_root)

        if config.epochs:
            stores = labeled + unlabeled if teacher_model else labeled
            for directory, targets in teachers:
                labeler = Teacher(directory, train_splits[0], cache_root)
                stores = [labeler.add_pseudo_labels(store, targets) for store in stores]
                del labeler  # frees the teacher's GPU memory
            # A checkpoint belongs to one run: other data or settings start from the beginning.
            digest = initial_model and compute_model_digest(initial_model)
            run_key = compute_cache_key(spec, config, digest, [store.key for store in stores])
            dataset = AugmentedDataset(
                stores, spec, augmentation_count, config.sky_class, config.trains_only_depth_head
            )
            with network.use_feature_cache(feature_cache), _enable_fast_gpu_kernels():
                _train_phases(network, dataset, class_weights, config, working_directory / run_key)
            del dataset

        with (
            create_directory_atomically(output_directory, working_directory) as model_directory,
            network.use_feature_cache(feature_cache),
        ):
            manifest, examples = (
                Manifest.create_uncalibrated(spec),
                concatenate_examples(val_splits),
            )
            if initial_model and config.kept_task:  # nothing can recalibrate that task
                manifest = manifest.replace(calibration=read_manifest(initial_model).calibration)
            if weights_only:
                save_weights(network, model_directory)
                backend: Backend = TorchBackend(network.to(select_torch_device()))
            else:
                if not kept_baseline:
                    dataset = AugmentedDataset(labeled + unlabeled, spec, augmentation_count)
                    statistics = train_degradation_head(network, dataset, ood_images)
                with network.use_feature_cache(None):
                    manifest = write_model(network, manifest, model_directory)
                backend = _create_fitting_backend(network, manifest, model_directory)
                manifest = calibrate_manifest(manifest, backend, examples, config)
                if kept_baseline:
                    site = concatenate_examples([*train_splits, *val_splits])
                    manifest = extend_baseline(
                        manifest.replace(baseline=kept_baseline), backend, site
                    )
                else:
                    stores = [load_labeled_store(split, spec, cache_root) for split in val_splits]
                    dataset = AugmentedDataset(stores + held_out, spec, augmentation_count)
                    manifest = replace_baseline(manifest, backend, statistics, dataset, config.seed)
                calibration = fit_degradation_penalties(manifest, backend, examples)
                manifest = manifest.replace(calibration=calibration)
            predictor = Predictor(manifest, backend, CALIBRATION_SAMPLE_COUNT)
            progress_bar = tqdm(examples, desc="evaluating", unit="image")
            manifest = manifest.with_metrics("val", evaluate_examples(predictor, progress_bar))
            write_manifest(model_directory, manifest)
    return manifest


def _select_teachers(
    initial_model: Path | None, teacher_model: Path | None, spec: ModelSpec, config: TrainingConfig
) -> list[tuple[Path, list[str]]]:
    """Return each teacher and its targets. The initial model teaches a task that is kept."""
    teachers = []
    if initial_model and config.kept_task and not config.trains_only_depth_head:
        target = "teacher_depth" if config.kept_task == "depth" else "teacher_probabilities"
        teachers.append((initial_model, [target]))
    if teacher_model:
        teacher_spec = read_manifest(teacher_model).spec
        teachers.append((teacher_model, select_teacher_targets(teacher_spec, spec, config.freeze)))
    return teachers


def _create_fitting_backend(network: Network, manifest: Manifest, directory: Path) -> Backend:
    """Return the exported graph, or torch where a feature cache or a GPU makes it much faster."""
    backbone, device = network.branches[0].backbone, select_torch_device()
    if backbone.feature_cache_directory or (backbone.is_transformer and device.type == "cuda"):
        return TorchBackend(network.to(device))
    return OnnxCpuBackend(read_graph(directory, manifest))


def _open_splits(dataset: Path) -> tuple[DatasetSplit, DatasetSplit]:
    train, val = open_train_and_val(dataset)
    if (val.classes, val.has_depth) != (train.classes, train.has_depth):
        raise PerceptionError(
            f"{val.directory} and {train.directory} must hold the same types of ground truth"
        )
    return train, val


def _validate_and_count_classes(splits: Sequence[DatasetSplit]) -> np.ndarray:
    """Read every example, and return the (K,) pixel counts of the classes."""
    counts = [split.validate_and_count_classes() for split in splits]
    return np.sum([split_counts for split_counts in counts if split_counts.size] or counts, 0)


def _read_ood_images(source: str, spec: ModelSpec) -> list[np.ndarray]:
    frames = sample_frames(source, None, MAX_OOD_IMAGE_COUNT)
    return [resize_to_input(frame.rgb, spec.preprocessing) for frame in frames]


def _load_unlabeled_stores(
    sources: Sequence[str], spec: ModelSpec, cache_root: Path
) -> tuple[list[ImageStore], list[ImageStore]]:
    """Return the stores for training, and the last frames of each, which set the thresholds."""
    training, held_out = [], []
    for source in sources:
        store = load_unlabeled_store(source, spec, cache_root)
        boundary = len(store) - min(int(HELD_OUT_FRACTION * len(store)), MAX_HELD_OUT_COUNT)
        training.append(store.select_rows(slice(boundary)))
        if boundary < len(store):
            held_out.append(store.select_rows(slice(boundary, None)))
    return training, held_out


def _is_cacheable(network: Network, config: TrainingConfig) -> bool:
    """Whether the network has one transformer, whose features of an image never change."""
    backbone, *other_backbones = {branch.backbone for branch in network.branches}
    is_constant = config.freeze and not (config.adversarial or network.spec.method.trunk_dropout)
    # A GPU computes features faster than it reads them from disk.
    is_on_cpu = select_torch_device().type == "cpu"
    return is_constant and is_on_cpu and backbone.is_transformer and not other_backbones


def _get_feature_cache_directory(cache_root: Path, model_directory: Path | None) -> Path:
    """Return the directory for a backbone's features. Unmodified hub weights share one."""
    if model_directory:
        architecture = read_manifest(model_directory).spec.architecture
        if architecture.adapter_rank or not architecture.use_hub_weights:
            return cache_root / f"features-{compute_model_digest(model_directory)}"
    return cache_root / "features"


@contextmanager
def _lock_working_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a directory that remains only if the run is interrupted.

    It is inside an existing `output_directory`, which may be a volume in a read-only parent.
    """
    output_directory = output_directory.resolve()
    working_directory = (
        output_directory / f"{STAGING_PREFIX}training"
        if output_directory.exists()
        else output_directory.with_name(f".{output_directory.name}.training")
    )
    working_directory.mkdir(parents=True, exist_ok=True)
    with (working_directory / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PerceptionError(f"another run is training {output_directory}") from None
        yield working_directory
    shutil.rmtree(working_directory)


@contextmanager
def _enable_fast_gpu_kernels() -> Iterator[None]:
    """Enable cuDNN's kernel search and TensorFloat-32 matrix products within the context."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = cudnn.benchmark, matmul.allow_tf32
    cudnn.benchmark = matmul.allow_tf32 = True
    try:
        yield
    finally:
        cudnn.benchmark, matmul.allow_tf32 = previous


def _train_phases(
    network: Network,
    dataset: AugmentedDataset,
    class_weights: torch.Tensor,
    config: TrainingConfig,
    checkpoint_stem: Path,
) -> None:
    with attach_distillation_heads(network, dataset):
        for phase in PHASES:
            checkpoint_path = checkpoint_stem.with_suffix(f".{phase.name}.pt")
            train_network(network, dataset, class_weights, config, phase, checkpoint_path)
