"""Small training runs and their metrics, each computed once and cached in a directory."""

import json
import time
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from uncertainty_perception.backends.pytorch import TorchBackend
from uncertainty_perception.calibration.task_calibration import fit_calibration
from uncertainty_perception.core.filesystem import compute_sha256
from uncertainty_perception.core.resize import resize_nearest
from uncertainty_perception.data.dataset import DatasetSplit, Example
from uncertainty_perception.evaluation.evaluator import Evaluator, predict_example
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.preprocessing import resize_to_input
from uncertainty_perception.model_format.spec import Architecture, Method, ModelSpec, Preprocessing
from uncertainty_perception.networks.feature_cache import save_tensors_atomically
from uncertainty_perception.networks.network import Network
from uncertainty_perception.networks.weights import get_stored_weights
from uncertainty_perception.training.augmented_dataset import AugmentedDataset
from uncertainty_perception.training.config import FROZEN_BACKBONE_CONFIG, TrainingConfig
from uncertainty_perception.training.image_store import load_labeled_store
from uncertainty_perception.training.train_step import compute_class_weights
from uncertainty_perception.training.trainer import PHASES, train_network

DINO = Architecture(
    backbone="vit_small_patch14_dinov2.lvd142m",
    use_hub_weights=True,
    channels=48,
    token_width=96,
    token_blocks=1,
    batch_norm=False,
)
MOBILENET = Architecture(channels=48)
OTHER_DATASET = {"nyuv2": "camvid", "camvid": "nyuv2"}
SHIFTED_IMAGE_COUNT = 200


@dataclass(frozen=True)
class TrainingRun:
    """One network, trained on one `step`-th of a dataset, always for the same number of steps."""

    data: str
    method: Method = field(default_factory=Method)
    architecture: Architecture = field(default_factory=lambda: DINO)
    training_config: TrainingConfig = field(
        default_factory=lambda: FROZEN_BACKBONE_CONFIG.replace(epochs=10, augmentation_count=2)
    )
    step: int = 1
    is_plain_classifier: bool = False  # no depth and no class weights, as in a plain classifier
    augmented: bool = True

    def with_overrides(self, **parts: dict[str, Any]) -> "TrainingRun":
        changed = {name: getattr(self, name).replace(**values) for name, values in parts.items()}
        return replace(self, **changed)


@dataclass(frozen=True)
class Experiment:
    """An ensemble of a run's first `seeds` seeds, as it is calibrated and evaluated."""

    run: TrainingRun
    seeds: int = 1
    first_seed: int = 0
    samples: int = 10
    label_calibration: str = "temperature"
    depth_calibration: str = "conformal"
    shifted: bool = False
    cross_validated: bool = False

    @property
    def member_runs(self) -> list[TrainingRun]:
        seeds = range(self.first_seed, self.first_seed + self.seeds)
        return [self.run.with_overrides(training_config={"seed": seed}) for seed in seeds]


@dataclass(frozen=True)
class ExperimentRunner:
    data: Path
    cache: Path

    def train(self, run: TrainingRun) -> Path:
        path = self._get_cache_path(run, ".safetensors")
        if path.exists():
            return path
        split, spec = DatasetSplit(self.data / run.data, "train"), self._create_spec(run)
        weights = compute_class_weights(_count_class_pixels(self.data / run.data))
        weights = torch.ones_like(weights) if run.is_plain_classifier else weights
        training_config = run.training_config.replace(
            epochs=run.step * run.training_config.epochs,
            depth_structure_weight=0,  # the papers compare likelihoods alone
        )
        count = training_config.augmentation_count if training_config.freeze else None
        # The first images, so that a subset has fewer scenes and not only fewer frames of each.
        store = load_labeled_store(split, spec, self.cache).select_rows(
            slice(len(split) // run.step)
        )
        dataset = AugmentedDataset([store], spec, count if run.augmented else 1)
        torch.manual_seed(training_config.seed)
        network = Network(spec, pretrained=True)
        with network.use_feature_cache(self._get_feature_cache(run)):
            for phase in PHASES:
                train_network(network, dataset, weights, training_config, phase)
        save_tensors_atomically(get_stored_weights(network.cpu()), path)
        return path

    def compute_metrics(self, experiment: Experiment) -> dict[str, float]:
        """Return the metrics on `test`, on `val` (val_*) and on the other dataset (other_*)."""
        path = self._get_cache_path(experiment, ".json")
        if not path.exists():
            network = self._load_ensemble(experiment)
            with network.use_feature_cache(self._get_feature_cache(experiment.run)):
                path.write_text(json.dumps(self._evaluate_experiment(experiment, network)))
        return json.loads(path.read_text())

    def measure_latency(self, experiment: Experiment) -> float:
        """Return a frame's median milliseconds, with the backbone's features cached."""
        network = self._load_ensemble(experiment)
        predictor = Predictor(
            Manifest.create_uncalibrated(network.spec), TorchBackend(network), experiment.samples
        )
        times = []
        with network.use_feature_cache(self._get_feature_cache(experiment.run)):
            for example in self._load_examples(experiment.run, experiment.run.data, "val")[:40]:
                start = time.perf_counter()
                predictor(example.rgb)
                times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))

    def _evaluate_experiment(self, experiment: Experiment, network: Network) -> dict[str, float]:
        run, backend = experiment.run, TorchBackend(network)
        val, test = (self._load_examples(run, run.data, name) for name in ("val", "test"))

        def calibrate(examples: list[Example]) -> Predictor:
            manifest = Manifest.create_uncalibrated(network.spec)
            methods = experiment.label_calibration, experiment.depth_calibration
            calibration = fit_calibration(manifest, backend, examples, *methods)
            predictor = Predictor(
                manifest.replace(calibration=calibration), backend, experiment.samples
            )
            predictor.keep_logits = True
            return predictor

        predictor = calibrate(val)
        if experiment.cross_validated:
            first, second = val[: len(val) // 2], val[len(val) // 2 :]
            folds = _evaluate(calibrate(first), second), _evaluate(calibrate(second), first)
            held_out = {name: (folds[0][name] + folds[1][name]) / 2 for name in folds[0]}
        else:
            held_out = _evaluate(predictor, val)
        metrics = _evaluate(predictor, test) | {f"val_{k}": v for k, v in held_out.items()}
        if experiment.shifted:
            others = self._load_examples(run, OTHER_DATASET[run.data], "test")
            subset = others[:: len(others) // SHIFTED_IMAGE_COUNT + 1]
            images = [Example(example.rgb, None, None, None, None) for example in subset]
            metrics |= {f"other_{k}": v for k, v in _evaluate(predictor, images).items()}
        return metrics

    def _load_ensemble(self, experiment: Experiment) -> Network:
        spec = self._create_spec(experiment.run)
        if experiment.seeds > 1:
            method = spec.method.replace(member_count=experiment.seeds, ensemble="networks")
            spec = spec.replace(method=method)
        network = Network(spec)
        for index, member in enumerate(experiment.member_runs):
            weights = load_file(self.train(member)).items()
            renamed = {
                name.replace("branch0", f"branch{index}"): tensor for name, tensor in weights
            }
            assert not network.load_state_dict(renamed, strict=False).unexpected_keys
        return network.eval()

    def _create_spec(self, run: TrainingRun) -> ModelSpec:
        split = DatasetSplit(self.data / run.data, "train")
        return ModelSpec(
            classes=split.classes,
            training_camera=None if run.is_plain_classifier else split.camera,
            preprocessing=Preprocessing(
                pixel_count=_get_pixel_count(run), size_divisor=_get_size_divisor(run)
            ),
            architecture=run.architecture,
            method=run.method,
        )

    def _load_examples(self, run: TrainingRun, data: str, split: str) -> list[Example]:
        return _load_downsampled(
            self.data / data, split, _get_pixel_count(run), _get_size_divisor(run)
        )

    def _get_feature_cache(self, run: TrainingRun) -> Path | None:
        return self.cache / "features" if run.training_config.freeze else None

    def _get_cache_path(self, key: TrainingRun | Experiment, suffix: str) -> Path:
        return self.cache / "experiments" / (compute_sha256(repr(key).encode())[:16] + suffix)


def _get_pixel_count(run: TrainingRun) -> int:
    return 224 * 168 if run.training_config.freeze else 128 * 96


def _get_size_divisor(run: TrainingRun) -> int:
    return 14 if run.training_config.freeze else 16


@cache
def _count_class_pixels(root: Path) -> np.ndarray:
    return DatasetSplit(root, "train").validate_and_count_classes()


@cache
def _load_downsampled(root: Path, name: str, pixel_count: int, size_divisor: int) -> list[Example]:
    """Return images at the input size and ground truth at the output size, for speed."""
    examples = []
    for example in DatasetSplit(root, name):
        rgb = resize_to_input(
            example.rgb, Preprocessing(pixel_count=pixel_count, size_divisor=size_divisor)
        )
        (height, width), camera = rgb.shape[:2], example.camera
        if camera:
            fx, fy = camera.fx * width / camera.width, camera.fy * height / camera.height
            camera = camera.replace(width=width, height=height, fx=fx, fy=fy)
        targets = (example.depth, example.valid_depth_mask, example.labels)
        size = width // 2, height // 2
        downsampled = (None if maps is None else resize_nearest(maps, size) for maps in targets)
        examples.append(Example(rgb, camera, *downsampled))
    return examples


def _evaluate(predictor: Predictor, examples: list[Example]) -> dict[str, float]:
    """Return the metrics of `evaluate`, and the mean of each type of uncertainty."""
    evaluator, means = Evaluator(predictor.manifest), []
    for example in examples:
        prediction = predict_example(predictor, example)
        evaluator.update(prediction, example)
        labels, depth = prediction.segmentation, prediction.depth
        assert labels
        maps = {"aleatoric": labels.aleatoric, "epistemic": labels.epistemic}
        if depth:
            maps["depth_aleatoric"] = depth.raw_aleatoric_variance
            maps["depth_epistemic"] = depth.log_epistemic_variance
        means.append({name: float(values.mean()) for name, values in maps.items()})
    return evaluator.compute() | {name: np.mean([row[name] for row in means]) for name in means[0]}
