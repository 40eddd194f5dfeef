"""The result shapes of layers whose fake kernels would specialise a size, or ask for data."""

import math
from functools import partial
from typing import Any

import sympy
import torch

from roundtrip._torch import TruncToInt
from roundtrip.tracer.shapes.common_layers import adaptive_pool
from roundtrip.tracer.shapes.registry import Meta, Shaper, dim_of, dims_of, per_axis, shapes
from roundtrip.tracer.symbolic_sizes import plain


def adaptive_max_pool(rank: int, s: Shaper, x: Meta, size: Any, return_indices: bool = False) -> Any:
    values = adaptive_pool(rank, s, x, size)
    return values and ((values, Meta(torch.int64, values.shape)) if return_indices else values)


for _rank in (1, 2, 3):
    shapes(f"F.adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
    shapes(f"F.adaptive_max_pool{_rank}d_with_indices")(
        partial(adaptive_max_pool, _rank, return_indices=True)
    )


@shapes("F.interpolate")
def interpolate(
    s: Shaper, x: Meta, size: Any = None, scale_factor: Any = None, **settings: Any
) -> Meta | None:
    axes = len(x.shape) - 2
    if (size is None) == (scale_factor is None) or axes < 1:
        return None
    sizes = dims_of(per_axis(size, axes))
    if size is None:
        sizes = [
            old * int(factor)
            if isinstance(factor, int | float) and factor % 1 == 0
            else _truncated(old * factor)
            for old, factor in zip(x.shape[2:], per_axis(scale_factor, axes))
        ]
    return Meta(x.dtype, (*x.shape[:2], *sizes)) if sizes and len(sizes) == axes else None


def _truncated(size: Any) -> Any:
    return plain(TruncToInt(size)) if isinstance(size, sympy.Basic) else math.trunc(size)


@shapes("F.affine_grid")
def affine_grid(s: Shaper, theta: Meta, size: Any, align_corners: Any = None) -> Meta | None:
    sizes = dims_of(size)
    if not sizes or not all(map(s.match, theta.shape, (sizes[0], len(sizes) - 2, len(sizes) - 1))):
        return None
    return Meta(theta.dtype, (theta.shape[0], *sizes[2:], len(sizes) - 2))


@shapes("F.conv_transpose1d", "F.conv_transpose2d", "F.conv_transpose3d")
def conv_transpose(
    s: Shaper,
    x: Meta,
    weight: Meta,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Meta | None:
    s.one_dtype(x, weight, bias)
    if len(x.shape) != len(weight.shape) or not s.match(x.shape[1], weight.shape[0]):
        return None
    settings = (per_axis(item, len(x.shape) - 2) for item in (stride, padding, output_padding, dilation))
    sizes = [
        plain((size - 1) * step - 2 * pad + gap * (kernel - 1) + extra + 1)
        for size, kernel, step, pad, extra, gap in zip(x.shape[2:], weight.shape[2:], *settings)
    ]
    if len(sizes) != len(x.shape) - 2 or any(s.hint(n) is not None and s.hint(n) < 1 for n in sizes):
        return None
    return Meta(x.dtype, (x.shape[0], weight.shape[1] * dim_of(groups), *sizes))


@shapes("torch.fused_moving_avg_obs_fake_quant")
def observe_and_quantise(s: Shaper, x: Meta, *args: Any) -> Meta:
    return Meta(x.dtype, x.shape)


@shapes("F.conv_tbc")
def conv_tbc(s: Shaper, x: Meta, weight: Meta, bias: Meta, pad: Any = 0) -> Meta | None:
    length = plain(x.shape[0] + 2 * dim_of(pad) - weight.shape[0] + 1)
    return (
        Meta(x.dtype, (length, x.shape[1], weight.shape[2])) if s.match(x.shape[2], weight.shape[1]) else None
    )


@shapes("F.mse_loss", "F.smooth_l1_loss", "F.huber_loss")
@shapes("F.binary_cross_entropy", "F.binary_cross_entropy_with_logits")
def elementwise_loss(
    s: Shaper, x: Meta, target: Meta, reduction: str = "mean", **settings: Any
) -> Meta | None:
    is_alike = (x.dtype, len(x.shape)) == (target.dtype, len(target.shape))
    if not is_alike or not all(map(s.match, x.shape, target.shape)) or settings.keys() - {"beta", "delta"}:
        return None
    return Meta(x.dtype, x.shape if reduction == "none" else ())


@shapes("F.gaussian_nll_loss")
def gaussian_nll(s: Shaper, x: Meta, target: Meta, var: Any, reduction: str = "mean", **settings: Any) -> Any:
    shape = s.broadcast(x.shape, target.shape)
    return None if shape is None else Meta(x.dtype, shape if reduction == "none" else ())


@shapes("torch.istft")
def istft(s: Shaper, z: Meta, n_fft: int, *args: Any, **kwargs: Any) -> Meta | None:
    names = "hop_length win_length window center normalized onesided length return_complex"
    settings = dict(zip(names.split(), args)) | kwargs
    bins = n_fft if s.hint(z.shape[-2]) == n_fft else n_fft // 2 + 1
    if settings.get("return_complex") or not s.match(z.shape[-2], bins):
        return None
    span = n_fft % 2 if settings.get("center", True) else n_fft
    hop = settings.get("hop_length") or n_fft // 4
    length = dim_of(settings.get("length")) or hop * (z.shape[-1] - 1) + span
    return Meta(z.dtype.to_real(), (*z.shape[:-2], length))
