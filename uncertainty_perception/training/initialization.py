"""The initial weights of a training run, and the export check of a new backbone."""

from pathlib import Path

import numpy as np
import torch

from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.export.onnx_export import export_graph
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.model_format.manifest import Manifest
from uncertainty_perception.model_format.spec import ModelSpec
from uncertainty_perception.networks.adapters import merge_adapters
from uncertainty_perception.networks.network import Network
from uncertainty_perception.networks.weights import load_network
from uncertainty_perception.training.config import TrainingConfig


def initialize_network(
    spec: ModelSpec, initial_model: Path | None, config: TrainingConfig
) -> Network:
    """Copy every tensor of `initial_model` whose shape fits. Added members get new heads."""
    source = load_network(initial_model) if initial_model else None
    torch.manual_seed(config.seed)
    network = Network(spec, pretrained=source is None)
    if source is None:
        return network
    if source.spec.architecture.adapter_rank != spec.architecture.adapter_rank:
        merge_adapters(source)
    if network.degradation_head and source.degradation_head and config.keeps_degradation_head:
        network.degradation_head.load_state_dict(source.degradation_head.state_dict())
        # The output of a task that the initial model lacks was trained to 0, and would stay there.
        if spec.classes and not source.spec.classes:
            network.degradation_head.copy_task_output(1)
        elif spec.training_camera and not source.spec.training_camera:
            network.degradation_head.copy_task_output(0)
    for index, branch in enumerate(network.branches):
        shapes = {name: tensor.shape for name, tensor in branch.state_dict().items()}
        excluded_prefixes: tuple[str, ...] = ("heads.",) if index >= len(source.branches) else ()
        if spec.classes != source.spec.classes:
            excluded_prefixes += ("heads.segmentation.",)
        weights = {
            name: tensor
            for name, tensor in source.branches[index % len(source.branches)].state_dict().items()
            if shapes.get(name) == tensor.shape and not name.startswith(excluded_prefixes)
        }
        branch.load_state_dict(weights, strict=False)
    return network


def check_exportable(network: Network) -> None:
    """Export and run `network`, so that an unsupported backbone fails before training."""
    name = network.spec.architecture.backbone
    try:
        backend = OnnxCpuBackend(export_graph(network))
        predictor = Predictor(Manifest.create_uncalibrated(network.spec), backend, samples=2)
        for shape in ((480, 640, 3), (640, 360, 3)):
            predictor(np.zeros(shape, np.uint8))
    except Exception as error:  # the exporter and the runtime raise many types
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise PerceptionError(f"the backbone {name} does not run as a graph: {cause}") from None
