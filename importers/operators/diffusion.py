"""What onnxruntime's optimiser fuses in diffusion models. Images have their channels last."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.common import MICROSOFT, as_type, expect
from roundtrip.importers.operators.convolutions import conv
from roundtrip.importers.operators.sliding_window import Ints, channels_back, channels_first
from roundtrip.importers.registry import imports


@imports("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    *,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> Tensor:
    expect("activation", activation, (0, 1))
    weights = as_type(scale, x.dtype), as_type(offset, x.dtype)
    y = channels_back(
        torch.group_norm(channels_first(x, channels_last), groups, *weights, epsilon), channels_last
    )
    return F.silu(y) if activation else y


@imports("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> tuple[Tensor, Tensor]:
    expect("channels_last", channels_last, (1,))
    total = (x if bias is None else x + bias) + (skip[:, None, None] if skip.ndim == 2 else skip)
    return group_norm(total, scale, offset, activation=activation, epsilon=epsilon, groups=groups), total


@imports("NhwcConv", domain=MICROSOFT)
def nhwc_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints,
    group: int = 1,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    convolve = partial(conv, auto_pad=auto_pad, dilations=dilations, kernel_shape=kernel_shape, pads=pads)
    return convolve(x.movedim(-1, 1), weight.movedim(-1, 1), bias, group=group, strides=strides).movedim(
        1, -1
    )


@imports("BiasAdd", domain=MICROSOFT)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@imports("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    linear, gate = (x + bias).chunk(2, -1)
    return linear * F.gelu(gate)
