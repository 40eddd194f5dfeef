"""A layer and its activation as one module."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from roundtrip._torch import may_have_global_hooks

# Their result is a new tensor, which nothing else holds.
_ALLOCATING = {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm}
_ALLOCATING |= {nn.ConvTranspose1d, nn.ConvTranspose2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d}
_IN_PLACE: dict[type[nn.Module], Any] = {
    nn.ReLU: lambda module, x: x.relu_(),
    nn.ReLU6: lambda module, x: F.hardtanh_(x, module.min_val, module.max_val),
    nn.LeakyReLU: lambda module, x: F.leaky_relu_(x, module.negative_slope),
    nn.GELU: lambda module, x: torch.ops.aten.gelu_.default(x, approximate=module.approximate),
    nn.SiLU: lambda module, x: F.silu(x, inplace=True),
    nn.Hardswish: lambda module, x: F.hardswish(x, inplace=True),
}


class Fused(nn.Module):
    """A layer and the activation that alone reads it.

    It holds the layer and is no subclass of it: LoRA, pruning and BatchNorm folding assume that an
    `nn.Linear` is linear. In inference the usual activations run in place, unless a hook could see that.

    >>> block = roundtrip.nn.Fused(nn.Linear(4, 8), nn.ReLU())
    >>> block.layer.out_features
    8
    """

    def __init__(self, layer: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.activation = activation
        # What an activation with weights was called beside its layer, and so in an unfused `state_dict`.
        self.activation_name = ""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.layer(input)
        # TorchScript skips a block only under this test alone.
        if not is_scripting():  # noqa: SIM102
            if _can_overwrite(output, self.layer, self.activation):
                _IN_PLACE[type(self.activation)](self.activation, output)
                return output
        activated: torch.Tensor = self.activation(output)
        return activated


def _can_overwrite(output: Any, layer: nn.Module, activation: nn.Module) -> bool:
    """Whether the activation can run in place, with no gradient, tracer, hook or patch to notice."""
    if type(activation) not in _IN_PLACE:
        return False
    if type(output) is not torch.Tensor or output.requires_grad or type(layer) not in _ALLOCATING:
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    if torch.func.debug_unwrap(output) is not output:  # Under `vmap` and its like.
        return False
    own = layer._forward_hooks or activation._forward_hooks or activation._forward_pre_hooks
    return not (own or may_have_global_hooks() or "forward" in vars(layer) or "forward" in vars(activation))
