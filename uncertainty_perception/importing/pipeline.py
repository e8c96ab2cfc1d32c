"""The workflow of `import`: from a user's network to a model directory."""

import timeit
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.calibration.baseline import BASELINE_SAMPLE_COUNT, fit_baseline
from uncertainty_perception.calibration.degradation_penalty import fit_degradation_penalties
from uncertainty_perception.calibration.sites import THRESHOLD_MARGIN
from uncertainty_perception.calibration.task_calibration import (
    CALIBRATION_SAMPLE_COUNT,
    fit_calibration,
)
from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import compute_sha256, create_directory_atomically
from uncertainty_perception.core.selection import select_even_indices
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.data.dataset_config import DATASET_CONFIG_FILENAME
from uncertainty_perception.evaluation.evaluator import evaluate_examples, remove_context
from uncertainty_perception.importing.attached_heads import AttachedHeads
from uncertainty_perception.importing.config import ImportConfig
from uncertainty_perception.importing.graph_assembly import assemble_graph
from uncertainty_perception.importing.head_training import fit_heads
from uncertainty_perception.importing.import_data import (
    ImportData,
    create_image_store,
    open_import_data,
)
from uncertainty_perception.importing.network_source import convert_torch_module, read_onnx_file
from uncertainty_perception.importing.output_formats import DepthFormat, ScoreFormat
from uncertainty_perception.importing.scoring import Scorer
from uncertainty_perception.importing.tensor_selection import (
    OutputTensor,
    select_features,
    select_output,
)
from uncertainty_perception.importing.user_network import (
    PIXELS,
    NetworkRunner,
    UserNetwork,
    check_input_size,
    wrap_network,
)
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.calibration import DegradationPenalty
from uncertainty_perception.model_format.directory import GRAPH_FILENAME, write_manifest
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.spec import Architecture, Method, ModelSpec, Preprocessing
from uncertainty_perception.training.augmented_dataset import AugmentedDataset
from uncertainty_perception.training.config import DEGRADATION_HEAD_WIDTH
from uncertainty_perception.training.image_store import concatenate_examples

ARCHITECTURE = Architecture(
    backbone="", channels=64, segmentation_width=32, degradation_head_width=DEGRADATION_HEAD_WIDTH
)
SCORED_IMAGE_COUNT = 24
# A network that takes longer than this for a frame gets proportionally fewer corrupted frames.
FULL_EFFORT_SECONDS, MIN_EFFORT = 0.035, 0.15
GROUP_COUNT, PENALTY_FRAME_COUNT = 900, 300
TOLERATED_DEGRADATION = 0.02  # less than a shipped model, which must suit every camera
# Without ground truth: a typical error of log depth, and a confidence of at most 1 - degradation.
UNCALIBRATED_DEPTH_VARIANCE = 0.3**2
UNCALIBRATED_PENALTY = DegradationPenalty(cell_threshold=0.3, cell_weight=1)


def import_model(
    model: str | Path | torch.nn.Module,
    dataset: str | Path,
    output_directory: str | Path,
    **options: Any,
) -> Manifest:
    """Write a model directory that adds calibrated uncertainty and the alarm to a network.

    Args:
        model: An ONNX file, or a module that takes a normalized (1, 3, H, W) float32 tensor.
        dataset: A dataset, or for the alarm alone a directory of images, a video or a bag.
        options: The options of the `import` command, with underscores.

    Raises:
        PerceptionError: An input is invalid, or an option is missing or seems wrong.
    """
    config = ImportConfig.from_mapping(options, "invalid option")
    config.get_normalization()
    with (
        create_directory_atomically(Path(output_directory)) as directory,
        torch.random.fork_rng([]),
    ):
        source = model if isinstance(model, torch.nn.Module) else read_onnx_file(Path(model))
        data = open_import_data(str(dataset), config.fx)
        if isinstance(source, torch.nn.Module):
            source = convert_torch_module(source, check_input_size(config.size or data.size))
        network = wrap_network(source, config, data.size)
        output = select_output(network, config)
        classes, channel_order = _resolve_classes(output, data, config)
        if not (classes or data.camera):
            raise PerceptionError("depth needs the focal length of the images: give --fx")
        examples = _select_scored_examples(data.held_out)
        scorer = Scorer(output, classes, channel_order, config)
        output_format = scorer.find_output_format(network, examples)
        spec = _create_spec(network, classes, output_format, data)
        # `val` alone may be one scene, so the rest of `train` calibrates too where it is as hard.
        is_overfitted = scorer.is_overfitted(
            network, _select_scored_examples(data.familiar), examples
        )
        labeled = concatenate_examples([data.held_out, () if is_overfitted else data.familiar])

        features = select_features(network, output)
        names = [PIXELS, output.tensor, *(feature.tensor for feature in features)]
        runner = NetworkRunner(network, names)
        seconds = min(timeit.repeat(lambda: runner(examples[0].rgb), number=1, repeat=3))
        effort = float(np.clip(FULL_EFFORT_SECONDS / seconds, MIN_EFFORT, 1))
        torch.manual_seed(0)
        heads = AttachedHeads(spec, output, output_format, features)
        images = AugmentedDataset([create_image_store(data.fitting, network.size)], spec)
        statistics = fit_heads(heads, runner, images, data.fitting, round(effort * GROUP_COUNT))
        graph = assemble_graph(network, names, heads, spec)
        (directory / GRAPH_FILENAME).write_bytes(graph)
        manifest = _fit_manifest(spec, graph, statistics, data, labeled, effort)
        write_manifest(directory, manifest)
    return manifest


def _select_scored_examples(examples: Sequence[Example]) -> list[Example]:
    return [examples[index] for index in select_even_indices(len(examples), SCORED_IMAGE_COUNT)]


def _resolve_classes(
    output: OutputTensor, data: ImportData, config: ImportConfig
) -> tuple[list[str], tuple[int, ...]]:
    """Return the classes, which are empty for depth, and `ScoreFormat.channel_order`."""
    task = config.task or ("depth" if config.depth_type else None)
    names = config.classes or data.classes
    if task is None and output.channel_count == 1:
        if (len(names) == 2) == data.has_depth:
            raise PerceptionError(
                f"the output {output.name!r} has one channel, which may be depth or a binary "
                "mask: give --task depth or --task segmentation"
            )
        task = "depth" if data.has_depth else "segmentation"
    if task == "depth":
        if output.channel_count > 1:
            raise PerceptionError(
                f"depth has one channel, and {output.name!r} has {output.channel_count}"
            )
        return [], ()
    count = max(output.channel_count, 2)
    names = names or [f"class_{index}" for index in range(count)]
    if len(set(names)) != count or len(names) != count or count > IGNORE_INDEX:
        raise PerceptionError(
            f"the output {output.name!r} has {count} classes, of at most {IGNORE_INDEX}, but "
            f"{'--classes' if config.classes else DATASET_CONFIG_FILENAME} names {len(set(names))}"
        )
    if not data.has_labels or names == data.classes:
        return names, ()
    if differing := sorted(set(names) ^ set(data.classes)):
        raise PerceptionError(f"--classes and {DATASET_CONFIG_FILENAME} differ in {differing}")
    return data.classes, tuple(map(names.index, data.classes))


def _create_spec(
    network: UserNetwork,
    classes: list[str],
    output_format: ScoreFormat | DepthFormat,
    data: ImportData,
) -> ModelSpec:
    mean, std, _ = network.normalization
    learns_variance = data.splits and (
        data.splits[0].classes if classes else data.splits[0].has_depth
    )
    return ModelSpec(
        classes=classes,
        training_camera=None if classes else data.camera,
        preprocessing=Preprocessing(
            pixel_count=network.size[0] * network.size[1],
            fixed_size=network.size,
            mean=mean,
            std=std,
        ),
        architecture=ARCHITECTURE,
        method=Method(aleatoric="heteroscedastic" if learns_variance else "none"),
        is_imported=True,
        has_relative_depth=isinstance(output_format, DepthFormat)
        and output_format.type != "metric",
    )


def _fit_manifest(
    spec: ModelSpec,
    graph: bytes,
    statistics: np.ndarray,
    data: ImportData,
    examples: Sequence[Example],
    effort: float,
) -> Manifest:
    """`examples` give the calibration."""
    manifest = Manifest.create_uncalibrated(spec).replace(graph_sha256=compute_sha256(graph))
    backend = OnnxCpuBackend(graph)
    has_ground_truth = data.has_labels if spec.classes else data.has_depth
    if has_ground_truth:
        calibration = fit_calibration(
            manifest, backend, examples, "isotonic", "conformal", spec.has_relative_depth
        )
    else:
        calibration = manifest.calibration.replace(
            depth=manifest.calibration.depth.replace(variance_floor=UNCALIBRATED_DEPTH_VARIANCE),
            segmentation_penalty=UNCALIBRATED_PENALTY,
            depth_penalty=UNCALIBRATED_PENALTY,
        )
    manifest = manifest.replace(calibration=calibration)
    images = ((example.rgb, True) for example in chain(data.held_out, data.familiar))
    predictor = Predictor(manifest, backend, BASELINE_SAMPLE_COUNT)
    baseline = fit_baseline(
        predictor, statistics, images, (), TOLERATED_DEGRADATION, THRESHOLD_MARGIN
    )
    manifest = manifest.replace(baseline=baseline)
    if not has_ground_truth:
        return manifest
    frame_count = round(effort * PENALTY_FRAME_COUNT)
    calibration = fit_degradation_penalties(manifest, backend, examples, frame_count)
    manifest = manifest.replace(calibration=calibration)
    predictor = Predictor(manifest, backend, CALIBRATION_SAMPLE_COUNT)
    progress_bar = tqdm(map(remove_context, examples), "evaluating", len(examples), unit="image")
    return manifest.with_metrics("val", evaluate_examples(predictor, progress_bar))
