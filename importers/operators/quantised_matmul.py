"""Matrix products and convolutions of quantised tensors, with the sums that integer arithmetic gives."""

import math
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip._torch import byte_product
from roundtrip.importers.operators.common import MICROSOFT, absent, as_type, expect
from roundtrip.importers.operators.convolutions import conv, expect_conv
from roundtrip.importers.operators.quantisation import (
    FIELD_BITS,
    block_weight,
    quantize,
    spread,
)
from roundtrip.importers.operators.sliding_window import Ints, channels_back, channels_first
from roundtrip.importers.registry import imports

_BYTES = (torch.int8, torch.uint8)
# How many products of two centred bytes float32 can add up exactly.
_EXACT_TERMS = 2**24 // 255**2


@imports("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return as_type(_product(a, b, a_zero, b_zero), torch.int32)


def _product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    a_zero = a.new_zeros(()) if a_zero is None else _by_row(a_zero, a)
    b_zero = b.new_zeros(()) if b_zero is None else _by_column(b_zero)
    usual = b.ndim == 2 and a_zero.ndim == 0 and b_zero.ndim < 2 and a.dtype in _BYTES and b.dtype in _BYTES
    # The fast path reads the zero points, which a traced tensor does not have.
    if not (
        usual and type(a) is Tensor and a.numel() and min(b.shape) > 1 and a.is_cpu and _has_byte_products()
    ):
        left, right = a.float() - a_zero.float(), b.float() - b_zero.float()
        if a.dtype not in _BYTES or a.shape[-1] <= _EXACT_TERMS:
            return left @ right
        # In runs that float32 adds up exactly, since some devices have no float64.
        runs = zip(left.split(_EXACT_TERMS, -1), right.split(_EXACT_TERMS, max(b.ndim - 2, 0)))
        parts: Iterator[Tensor] = ((one @ other).int() for one, other in runs)
        return reduce(torch.add, parts)
    # With a's zero point as one more row, the product includes what has to be taken off each column.
    rows = _signed(torch.cat([a.reshape(-1, len(b)), a_zero.expand(1, len(b))]))
    sums: Tensor = byte_product()(rows, _signed(b))
    if (offsets := _signed(b_zero)).any():
        sums -= rows.sum(1, keepdim=True, dtype=torch.int32) * offsets.int()
    return (sums[:-1] - sums[-1]).reshape(*a.shape[:-1], -1)


@cache
def _has_byte_products() -> bool:
    """Without these instructions torch multiplies bytes in a plain loop, far slower than floats."""
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(byte_product() and torch.backends.mkldnn.is_available() and features.get("avx512_vnni"))


def _signed(x: Tensor) -> Tensor:
    """Unsigned bytes less 128, which leaves their differences as they were."""
    return x if x.dtype == torch.int8 else (x ^ 128).view(torch.int8)


def _by_row(values: Tensor, a: Tensor) -> Tensor:
    return spread(values, a, -2) if values.ndim < 2 or values.numel() == 1 else values


def _by_column(values: Tensor) -> Tensor:
    return values.reshape(()) if values.numel() == 1 else values


@imports("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = _product(a, b, a_zero, b_zero).float() * (_by_row(a_scale, a).float() * _by_column(b_scale).float())
    return as_type(y if bias is None else y + bias, a_scale.dtype)


@imports("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    ratio = _by_row(a_scale, a).float() * _by_column(b_scale).float() / _by_column(scale).float()
    return _requantize(_product(a, b, a_zero, b_zero), ratio, zero, axis=-2)


@imports("QGemm", domain=MICROSOFT)
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    sums, ratio = sums if bias is None else sums + bias, alpha * a_scale * b_scale
    return sums * ratio if scale is None else _requantize(sums, ratio / scale, zero)


def _requantize(sums: Tensor, ratio: Tensor, zero: Tensor | None, axis: int = 1) -> Tensor:
    return quantize(sums.float() * ratio, ratio.new_ones(()), zero, axis=axis)


@imports("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    expect_conv(weight, auto_pad, pads, strides, dilations)
    centred, rest = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    window: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    # The weights are split into digits, small enough for float32 to add up their products exactly.
    base = max(2**24 // (255 * max(math.prod(weight.shape[1:]), 1)) + 1, 2)
    parts, unit = [], 1
    while unit <= 255:
        sums = conv(centred, rest.fmod(base), group=group, kernel_shape=kernel_shape, **window)
        parts.append(sums.round().int() * unit)
        rest, unit = rest.div(base, rounding_mode="trunc"), unit * base
    return reduce(torch.add, parts)


@imports("QLinearConv")
@imports("QLinearConv", domain=MICROSOFT)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints,
    group: int = 1,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    expect_conv(weight, auto_pad, pads, strides, dilations)
    # The sums are scaled in float32, so they need no more precision than that.
    operands = _centred(channels_first(x, channels_last), x_zero, 1), _centred(weight, weight_zero, 0)
    window: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    sums = conv(
        *operands, None if bias is None else bias.float(), group=group, kernel_shape=kernel_shape, **window
    )
    return channels_back(
        _requantize(sums, spread(x_scale * weight_scale / scale, sums, 1), zero), channels_last
    )


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return x.float() if zero is None else x.float().sub_(spread(zero, x, axis))


@imports("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,  # The least precision allowed for `x`, which keeps all of its own.
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Tensor:
    expect("bits", bits, FIELD_BITS)
    absent(g_idx=group_indices)
    expect("weight_prepacked", weight_prepacked, (0,))
    return F.linear(x, block_weight(packed, scales, zeros, K=K, N=N, bits=bits, block_size=block_size), bias)
