"""Convolutions, and Col2Im."""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.common import along, as_type, expect, whole, widened
from roundtrip.importers.operators.sliding_window import (
    Ints,
    Window,
    expect_window,
    for_rank,
    is_same,
    pad_sides,
    unusual,
)
from roundtrip.importers.registry import imports


@imports("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = Window.of(kernel_shape or weight.shape[2:], pads, strides, dilations).auto_padded(x, auto_pad)
    x, padding = (x, window.before) if window.is_even else (window.pad(x), [0])
    settings = unusual(stride=window.strides, padding=padding, dilation=window.dilations, groups=group)
    y: Tensor = for_rank("conv", window.rank)(x, weight, bias, **settings)
    return y


def expect_conv(weight: Tensor, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> None:
    expect_window([1] * (weight.ndim - 2), auto_pad, pads, strides, dilations)
    for_rank("conv", weight.ndim - 2)


@imports("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    output_padding: Ints,
    output_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    window = Window.of(kernel_shape or weight.shape[2:], pads, strides, dilations)
    extras = output_padding or [0] * window.rank
    if is_same(auto_pad) or output_shape:
        window = _cropped_to(window, x, extras, output_shape, auto_pad)
    else:
        window = window.auto_padded(x, auto_pad)
    function = for_rank("conv_transpose", window.rank)
    settings = unusual(stride=window.strides, dilation=window.dilations, groups=group)
    # torch crops both sides alike, then gives back up to a stride at the end.
    ends = [extra + before - after for extra, before, after in zip(extras, window.before, window.after)]
    if all(0 <= end < stride for end, stride in zip(ends, window.strides)):
        y: Tensor = function(
            x, weight, bias, **settings, **unusual(padding=window.before, output_padding=ends)
        )
        return y
    y = function(x, weight, **settings)
    y = pad_sides(y, [-size for size in window.before], [a - b for a, b in zip(extras, window.after)])
    return y if bias is None else y + along(bias, 1, y.ndim)


def _cropped_to(window: Window, x: Tensor, extras: list[int], shape: Ints, auto_pad: str) -> Window:
    """With the pads that give this shape, or else the input's size times the stride."""
    totals = [extra + span - stride for extra, span, stride in zip(extras, window.spans, window.strides)]
    if shape:
        axes = zip(totals, window.strides, x.shape[2:], shape[-window.rank :])
        totals = [int(total + stride * size - wanted) for total, stride, size, wanted in axes]
    # An output larger than the convolution fills grows at its end.
    before = window.sharing([max(total, 0) for total in totals], auto_pad).before
    return replace(window, before=before, after=[total - size for total, size in zip(totals, before)])


@imports("DeformConv")
@whole
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    offset_group: int,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    window = Window.of(kernel_shape or weight.shape[2:], pads, strides, dilations)
    places, taps = offset.shape[2:], math.prod(window.kernel)
    # Each of these is (batch, offset groups, ...), and ends with an axis of every tap at every place.
    shifts = widened(offset).unflatten(1, (offset_group, taps, window.rank)).movedim(3, 0).flatten(3)
    coordinates = [shift + origin for shift, origin in zip(shifts, _tap_coordinates(window, list(places), x))]
    columns = _interpolated(x.unflatten(1, (offset_group, -1)), coordinates)
    if mask is not None:
        columns = columns * mask.unflatten(1, (offset_group, 1, taps)).flatten(3)
    columns = columns.unflatten(3, (taps, -1)).flatten(1, 3)
    return torch.unflatten(F.conv1d(columns, weight.flatten(1)[..., None], bias, groups=group), 2, places)


def _tap_coordinates(window: Window, places: list[int], x: Tensor) -> list[Tensor]:
    """For each axis, where in the input each tap of the kernel falls at each place."""
    grids = torch.meshgrid([torch.arange(n, device=x.device) for n in window.kernel + places], indexing="ij")
    axes = zip(grids, grids[window.rank :], window.dilations, window.strides, window.before)
    return [
        (tap * dilation + place * stride - before).flatten() for tap, place, dilation, stride, before in axes
    ]


def _interpolated(images: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Linear interpolation with zeros outside. Unlike `F.grid_sample`, it is exact at whole coordinates."""
    total: Any = 0
    for corner in itertools.product((0, 1), repeat=len(coordinates)):
        index: Any = 0
        weight: Any = 1
        for side, place, size in zip(corner, coordinates, images.shape[3:]):
            pixel, fraction = place.floor().long() + side, place - place.floor()
            weight = weight * (fraction if side else 1 - fraction) * ((pixel >= 0) & (pixel < size))
            index = index * size + pixel.clamp(0, size - 1)
        values = images.flatten(3).gather(3, index[:, :, None].expand(-1, -1, images.shape[2], -1))
        total = total + values * weight[:, :, None]
    return as_type(total, images.dtype)


@imports("Col2Im")
def col2im(
    x: Tensor, image_shape: list[int], block_shape: list[int], *, dilations: Ints, pads: Ints, strides: Ints
) -> Tensor:
    window = Window.of(block_shape, pads, strides, dilations)
    if window.rank == 2 and window.is_even and x.dtype.is_floating_point:
        settings = unusual(dilation=window.dilations, padding=window.before, stride=window.strides)
        return F.fold(x, tuple(image_shape), tuple(block_shape), **settings)
    padded = [sum(sizes) for sizes in zip(image_shape, window.before, window.after)]
    positions = torch.arange(math.prod(padded), device=x.device).reshape(1, 1, *padded)
    targets = window.patches(positions).reshape(-1, math.prod(window.kernel)).T.flatten()
    columns = x.unflatten(1, (-1, math.prod(window.kernel))).flatten(2)
    image = x.new_zeros(*columns.shape[:2], math.prod(padded)).index_add(2, targets, columns)
    return pad_sides(image.unflatten(2, padded), [-n for n in window.before], [-n for n in window.after])


@imports("CausalConvWithState")
@whole
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    expect("activation", activation, ("none", "silu", "swish"))
    if weight.ndim != 3:
        raise UnsupportedError("the weight must have one spatial axis.")
    history = F.pad(x, ((weight.shape[2] - 1) * dilation, 0)) if past is None else torch.cat([past, x], 2)
    # torch refuses a convolution with no output, so an empty sequence gets one step that is then dropped.
    padded = history if x.shape[2] else F.pad(history, (0, 1))
    y = F.conv1d(padded, weight, bias, dilation=dilation, groups=weight.shape[0])[:, :, : x.shape[2]]
    return y if activation == "none" else F.silu(y), history[:, :, x.shape[2] :]
