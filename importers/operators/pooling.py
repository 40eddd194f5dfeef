"""Pools. Those that torch cannot spell are reductions over a view of the windows."""

import math

import torch
from torch import Tensor

from roundtrip.importers.operators.common import HALVES, as_type, widened
from roundtrip.importers.operators.sliding_window import Ints, Window, compact, for_rank, pad_sides, unusual
from roundtrip.importers.registry import imports


@imports("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    kernel_shape: list[int],
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    window = Window.of(kernel_shape, pads, strides, dilations).auto_padded(x, auto_pad)
    real = x if x.dtype.is_floating_point else x.float()
    if outputs == 1 and _torch_can_pad(window):
        y = _pool("max_pool", real, window, padding=window.before, ceil_mode=bool(ceil_mode))
        return (as_type(y, x.dtype),)
    window = window.rounded_up(x) if ceil_mode else window
    padded = window.pad(real, -math.inf)
    if outputs == 1 and window.rank <= 3:
        return (as_type(_pool("max_pool", padded, window), x.dtype),)
    y, taps = window.patches(padded).flatten(-window.rank).max(-1)
    positions = window.patches(window.pad(_positions(x, storage_order))).flatten(-window.rank)
    return as_type(y, x.dtype), positions.gather(-1, taps[..., None])[..., 0]


def _positions(x: Tensor, column_major: int) -> Tensor:
    """Each element's index in the flattened tensor."""
    order = [0, 1, *reversed(range(2, x.ndim))] if column_major else list(range(x.ndim))
    return torch.arange(x.numel(), device=x.device).reshape([x.shape[axis] for axis in order]).permute(order)


@imports("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints,
    strides: Ints,
) -> Tensor:
    window = Window.of(kernel_shape, pads, strides, None)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after)
    sizes = [(size - 1) * stride + kernel - before - after for size, stride, kernel, before, after in axes]
    shape = output_shape or [*x.shape[:2], *sizes]
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)


@imports("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = Window.of(kernel_shape, pads, strides, dilations).auto_padded(x, auto_pad)
    # torch's 3-D pool refuses an input that only its padding makes as large as the kernel.
    native = _torch_can_pad(window) and max(window.dilations) == 1
    if native and (window.rank < 3 or not (any(window.before) or ceil_mode or x.dtype in HALVES)):
        counted = bool(count_include_pad) or not any(window.before)
        settings = {"padding": window.before, "ceil_mode": bool(ceil_mode), "count_include_pad": counted}
        return _pool("avg_pool", x, window, **settings)
    reach = window.rounded_up(x) if ceil_mode else window
    y = _mean(reach.pad(x), window)
    if count_include_pad and not ceil_mode:
        return y
    counts = window.pad(torch.ones_like(x[:1, :1]), count_include_pad)
    overhang = [end - after for end, after in zip(reach.after, window.after)]
    return y / _mean(pad_sides(counts, [0] * window.rank, overhang), window)


def _mean(padded: Tensor, window: Window) -> Tensor:
    if window.rank < 3 and max(window.dilations) == 1:
        return _pool("avg_pool", padded, window)
    return window.patches(padded).mean(tuple(range(-window.rank, 0)))


@imports("LpPool")
def lp_pool(
    x: Tensor,
    *,
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Ints,
    kernel_shape: list[int],
    p: float,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    window = Window.of(kernel_shape, pads, strides, dilations).auto_padded(x, auto_pad)
    window = window.rounded_up(x) if ceil_mode else window
    return _norm(window.patches(window.pad(x)), p, tuple(range(-window.rank, 0)), keepdim=False)


@imports("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial(x), keepdim=True) if x.ndim > 2 else x


@imports("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial(x), keepdim=True) if x.ndim > 2 else x


@imports("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    return _norm(x, p, _spatial(x), keepdim=True) if x.ndim > 2 else x.abs()


def _spatial(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _norm(x: Tensor, p: float, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    return as_type(torch.linalg.vector_norm(widened(x), p, axes, keepdim), x.dtype)


def _torch_can_pad(window: Window) -> bool:
    small = (2 * size <= kernel for size, kernel in zip(window.before, window.kernel))
    return window.rank <= 3 and window.is_even and all(small)


def _pool(name: str, x: Tensor, window: Window, **settings: object) -> Tensor:
    sizes = compact(window.kernel), compact(window.strides)
    y: Tensor = for_rank(name, window.rank)(x, *sizes, **unusual(dilation=window.dilations, **settings))
    return y
