"""A layer and its activation as one module."""

from typing import Any

from torch import nn


class Fused(nn.Module):
    """A layer and the activation that alone reads it.

    It holds the layer and is no subclass of it: LoRA, pruning and BatchNorm folding assume that an
    `nn.Linear` is linear.

    >>> block = roundtrip.nn.Fused(nn.Linear(4, 8), nn.ReLU())
    >>> block.layer.out_features
    8
    """

    def __init__(self, layer: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.activation = activation

    def forward(self, input: Any) -> Any:
        return self.activation(self.layer(input))
