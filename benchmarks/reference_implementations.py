"""Our network in the form that other MC dropout libraries take, and as a deterministic pass."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from uncertainty_perception.backends.base import NamedArrays, select_output_names
from uncertainty_perception.backends.onnx_cpu import OnnxCpuBackend
from uncertainty_perception.backends.onnx_gpu import OnnxGpuBackend
from uncertainty_perception.export.float16 import convert_trunk_to_float16
from uncertainty_perception.export.onnx_export import OPSET
from uncertainty_perception.export.quantization import quantize_graph
from uncertainty_perception.model_format.directory import GRAPH_FILENAME
from uncertainty_perception.model_format.migration import to_stored_tensor_name
from uncertainty_perception.model_format.preprocessing import resize_to_input
from uncertainty_perception.model_format.signature import HEAD_DROPOUT_MASKS, IMAGE, INPUT_NAMES
from uncertainty_perception.networks.heads import Head, HeadOutput
from uncertainty_perception.networks.network import Network
from uncertainty_perception.networks.sampler import (
    Sampler,
    Samples,
    select_labels,
    upsample_to_output,
)
from uncertainty_perception.networks.weights import load_network


def _to_pointwise_convolution(layer: nn.Linear, output_count: int | None = None) -> nn.Conv2d:
    weight, bias = layer.weight[:output_count], layer.bias[:output_count]
    convolution = nn.Conv2d(layer.in_features, len(weight), 1)
    convolution.load_state_dict({"weight": weight[..., None, None], "bias": bias})
    return convolution


def _to_convolutional_head(head: Head, output_count: int | None = None) -> nn.Sequential:
    return nn.Sequential(
        _to_pointwise_convolution(head.hidden),
        nn.ReLU(),
        _to_pointwise_convolution(head.output, output_count),
    )


class DropoutNetwork(nn.Module):
    """The same weights, with a dropout module in place of masks."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        (branch,) = network.branches
        self.backbone, self.decoder = branch.backbone, branch.decoder
        self.dropout = nn.Dropout2d(network.spec.method.dropout)
        self.heads = nn.ModuleList(
            _to_convolutional_head(head) for (head,) in branch.heads.values()
        )

    def forward(self, images: Tensor) -> Tensor:
        self.feature_maps = self.backbone(images)
        normalized = self.backbone.normalize(images) if self.backbone.is_transformer else None
        self.features = self.decoder(self.feature_maps, normalized)
        features = self.dropout(self.features)
        return torch.cat([head(features) for head in self.heads], 1)


def _create_loop_sampler(model: DropoutNetwork, samples: int) -> Callable[[Tensor], Tensor]:
    model.dropout.train()
    return lambda image: torch.cat([model(image) for _ in range(samples)])


def _create_torch_uncertainty_sampler(
    model: DropoutNetwork, samples: int
) -> Callable[[Tensor], Tensor]:
    from torch_uncertainty.methods import mc_dropout

    return mc_dropout(model, samples, task="segmentation").eval()


def _create_baal_sampler(model: DropoutNetwork, samples: int) -> Callable[[Tensor], Tensor]:
    from baal.bayesian import caching_utils, dropout

    dropout.patch_module(caching_utils.patch_module(model)).eval()
    return lambda image: torch.cat([model(image) for _ in range(samples)])


LIBRARIES = {
    "torch loop": _create_loop_sampler,
    "torch-uncertainty": _create_torch_uncertainty_sampler,
    "baal": _create_baal_sampler,
}


class ReferenceImplementation:
    """A backend in which `library` draws the samples, and our reduction computes the maps."""

    trunk_channels = 0

    def __init__(self, library: str, model_directory: Path, samples: int, device: str) -> None:
        network = load_network(model_directory).to(device)
        self.device, self._sampler = device, Sampler(network)
        self._model = DropoutNetwork(network).eval().to(device, memory_format=torch.channels_last)
        self._draw_samples = LIBRARIES[library](self._model, samples)
        self._output_counts = {
            task: head.values for task, (head,) in network.branches[0].heads.items()
        }

    @torch.no_grad()
    def __call__(self, inputs: NamedArrays, include_logits: bool = False) -> NamedArrays:
        image, _, _, *calibration = (
            torch.tensor(inputs[name]).to(self.device) for name in INPUT_NAMES
        )
        samples = self._draw_samples(image[None])
        parts = iter(
            samples.split(
                [size for width in self._output_counts.values() for size in (width, 1)], 1
            )
        )
        outputs = {task: HeadOutput(next(parts), next(parts)) for task in self._output_counts}
        feature_maps = [values[:1] for values in self._model.feature_maps]
        branch = self._sampler.network.branches[0]
        weights = branch.run_upsampler(image[None], self._model.features[:1])
        maps = self._sampler.reduce(image, Samples(outputs, feature_maps, weights), *calibration)
        return {
            name: maps[name].cpu().numpy() for name in select_output_names(maps, include_logits)
        }


class SinglePassNetwork(nn.Module):
    """Labels and depth without uncertainty. `masks` only marks where the float16 trunk ends."""

    def __init__(self, network: Network, is_on_gpu: bool) -> None:
        super().__init__()
        self.branch, self.is_on_gpu = network.branches[0], is_on_gpu
        heads = self.branch.heads.items()
        self.heads = nn.ModuleDict(
            {task: _to_convolutional_head(head, head.values) for task, (head,) in heads}
        )

    def forward(self, image: Tensor, masks: Tensor) -> list[Tensor]:
        images = image.float()[None]
        features, _ = self.branch.run_trunk(images, masks)
        weights = self.branch.run_upsampler(images, features)
        features = features * masks if self.is_on_gpu else features
        return [
            upsample_to_output(head(features), image, weights).exp()
            if task == "depth"
            else select_labels(head(features), image, weights)[0]
            for task, head in self.heads.items()
        ]


def create_single_pass(model_directory: Path, rgb: np.ndarray, device: str) -> Callable[[], object]:
    """Return a function that runs `SinglePassNetwork` with the model's runtime and precision."""
    network = load_network(model_directory)
    preprocessing, module = (
        network.spec.preprocessing,
        SinglePassNetwork(network, device != "cpu").eval(),
    )
    inputs = {
        IMAGE: resize_to_input(rgb, preprocessing),
        HEAD_DROPOUT_MASKS: np.ones(1, np.float32),
    }
    example = tuple(map(torch.tensor, inputs.values()))
    input_names = [to_stored_tensor_name(name) for name in inputs]
    program = torch.onnx.export(
        module, example, input_names=input_names, opset_version=OPSET, dynamo=True, verbose=False
    )
    graph = program.model_proto.SerializeToString()
    if device != "cpu":
        backend = OnnxGpuBackend(convert_trunk_to_float16(graph), device)
    elif any(
        node.op_type == "QuantizeLinear"
        for node in onnx.load(model_directory / GRAPH_FILENAME).graph.node
    ):
        backend = OnnxCpuBackend(quantize_graph(graph, [inputs]))
    else:
        backend = OnnxCpuBackend(graph)
    return lambda: backend(inputs | {IMAGE: resize_to_input(rgb, preprocessing)})
