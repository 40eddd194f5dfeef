"""Quantised operators between floats. Their gradients pass straight through the rounding.

Those of our own domain stand for a few standard nodes each, and are saved as those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundtrip.importers.operators.common import MICROSOFT, as_type
from roundtrip.importers.operators.convolutions import conv
from roundtrip.importers.operators.quantisation import dequantize, quantize, quantize_dynamically
from roundtrip.importers.operators.quantised_matmul import conv_integer, matmul_integer_to_float
from roundtrip.importers.operators.sliding_window import Ints
from roundtrip.importers.registry import imports
from roundtrip.nn.operators import OWN_DOMAIN

Function = Callable[[Tensor], Tensor]


class _StraightThrough(torch.autograd.Function):
    """The result of one function, with the gradient of a linear one. It keeps no float copy of a weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, rounded: Function, linear: Function) -> Tensor:
        context.shape, context.linear = x.shape, linear
        # Autograd forbids changing a view in place, if it comes from here.
        return rounded(x).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with torch.enable_grad():
            y = context.linear(x := gradient.new_zeros(context.shape, requires_grad=True))
        return torch.autograd.grad(y, x, gradient, create_graph=torch.is_grad_enabled())[0], None, None


def _straight_through(x: Tensor, rounded: Function, linear: Function) -> Tensor:
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    return _StraightThrough.apply(x, rounded, linear) if needs_gradient else rounded(x)


@imports("QuantizeDequantize", domain=OWN_DOMAIN)
def quantize_and_dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    stored = quantize(x.detach(), scale, zero)
    y = dequantize(stored, scale, zero)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return y
    # Outside the range there is no gradient, as for the ReLU that a quantiser may have folded into it.
    limits = torch.iinfo(stored.dtype)
    low, high = (dequantize(stored.new_full((), end), scale, zero) for end in (limits.min, limits.max))
    inside = x.clamp(low, high)
    return y + (inside - inside.detach())


@imports("DynamicMatMul", domain=OWN_DOMAIN)
@imports("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    def rounded(x: Tensor) -> Tensor:
        a, a_scale, a_zero = quantize_dynamically(x)
        return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero)

    y = _straight_through(x, rounded, lambda x: x @ as_type(dequantize(b, b_scale, b_zero, axis=-1), x.dtype))
    return y if bias is None else y + bias


@imports("DynamicConv", domain=OWN_DOMAIN)
def dynamic_quantize_conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints,
    group: int = 1,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    window: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    window |= {"group": group, "kernel_shape": kernel_shape}

    def rounded(x: Tensor) -> Tensor:
        stored, x_scale, x_zero = quantize_dynamically(x)
        sums = conv_integer(stored, weight, x_zero, zero, **window)
        return as_type(sums.float() * (x_scale.float() * scale.float()), x.dtype)

    return _straight_through(x, rounded, lambda x: conv(x, dequantize(weight, scale, zero, axis=0), **window))
