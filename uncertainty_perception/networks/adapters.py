"""Low-rank adapters (Hu et al. 2021) for the linear layers of a transformer."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

ADAPTER_KEY_PART = ".adapter_"  # in the state dictionary key of every adapter tensor


class AdaptedLinear(nn.Linear):
    """A linear layer whose weight is `weight + adapter_up @ adapter_down`."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.adapter_down = nn.Parameter(
            torch.randn(rank, self.in_features) / self.in_features**0.5
        )
        self.adapter_up = nn.Parameter(torch.zeros(self.out_features, rank))

    def compute_weight(self) -> Tensor:
        return self.weight + self.adapter_up @ self.adapter_down

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.compute_weight(), self.bias)


def add_adapters(module: nn.Module, rank: int) -> None:
    """Give each linear layer in `module` an adapter, which initially changes nothing."""
    for parent, name, layer in _find_linear_layers(module):
        setattr(parent, name, AdaptedLinear(layer, rank))


def merge_adapters(module: nn.Module) -> None:
    """Replace each adapted layer in `module` by a linear layer that computes the same."""
    for parent, name, layer in _find_linear_layers(module):
        if isinstance(layer, AdaptedLinear):
            merged = nn.Linear(layer.in_features, layer.out_features, device="meta")
            merged.weight, merged.bias = nn.Parameter(layer.compute_weight().detach()), layer.bias
            setattr(parent, name, merged.train(layer.training))


def _find_linear_layers(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Linear]]:
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                yield parent, name, child
