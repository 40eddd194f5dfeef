"""Between real numbers and their quantised form: `real = (stored - zero) * scale`."""

import math

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.casts import convert, torch_dtype
from roundtrip.importers.operators.common import MICROSOFT, along, as_type, expect, whole, widened
from roundtrip.importers.registry import imports
from roundtrip.onnx.dtypes import PACKED_DTYPES, from_numpy

# The widths of the fields that a byte can be unpacked into.
FIELD_BITS = (2, 4, 8)


@imports("QuantizeLinear")
@imports("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int | None = None,
    saturate: int = 1,
) -> Tensor:
    check_block_size(block_size)
    if output_dtype in PACKED_DTYPES:
        bits, dtype = PACKED_DTYPES[output_dtype]
        if dtype.is_floating_point:
            raise UnsupportedError("torch cannot round to a floating-point type of under 8 bits.")
    else:
        dtype = torch_dtype(output_dtype) if output_dtype else torch.uint8 if zero is None else zero.dtype
        bits = 8 * dtype.itemsize
    # Before there was a `precision`, that of the division was open. onnxruntime's is float32.
    by_scale = precision == 0 and scale.dtype.is_floating_point and scale.dtype.itemsize > 1
    divided_as = torch_dtype(precision) if precision else scale.dtype if by_scale else torch.float32
    steps = widened(x.to(divided_as) / spread(scale.to(divided_as), x, axis, block_size))
    steps = steps if dtype.is_floating_point else steps.round_()
    if zero is not None:
        steps = steps.add_(spread(zero.float(), x, axis, block_size))
    if dtype.is_floating_point:
        return convert(steps, dtype, saturate)
    lowest = -(2 ** (bits - 1)) if dtype.is_signed else 0
    return (steps.double() if bits > 16 else steps).clamp_(lowest, lowest + 2**bits - 1).to(dtype)


@imports("DequantizeLinear")
@imports("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    check_block_size(block_size)
    dtype = torch_dtype(output_dtype) if output_dtype else scale.dtype
    steps = x.float() if zero is None else x.float() - spread(zero.float(), x, axis, block_size)
    y = steps * spread(widened(scale), x, axis, block_size)
    return as_type(y, dtype)


def check_block_size(block_size: int, least: int = 0) -> None:
    if block_size < least:
        raise UnsupportedError(f"block_size is {block_size}, and must be at least {least}.")


def spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each slice or for each block, to broadcast with it."""
    if values.numel() == 1:
        return values.reshape(())
    if block_size:
        return values.repeat_interleave(min(block_size, x.shape[axis]), axis).narrow(axis, 0, x.shape[axis])
    return along(values, axis, x.ndim)


@imports("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = widened(x.detach() if x.numel() else x.new_zeros(1)).aminmax()
    low = low.clamp(max=0)
    scale = (high.clamp(min=0) - low) / 255
    scale = scale.masked_fill(scale == 0, 1)
    zero = (-low / scale).round().clamp(0, 255).to(torch.uint8)
    return quantize(x.detach(), scale, zero), as_type(scale, x.dtype), zero


@imports("DequantizePacked")
@whole
def dequantize_packed(x: Tensor, *, format: str, output_dtype: int, shape: list[int]) -> Tensor:
    dtype = torch_dtype(output_dtype)
    # The formats are defined by codebooks that ship with onnx, and bytes have no gradient to lose.
    from onnx.reference import ReferenceEvaluator

    def decoded(data: NDArray[np.uint8], sizes: list[int]) -> Tensor:
        node = onnx.helper.make_node("DequantizePacked", ["x"], ["y"], format=format, shape=sizes)
        try:
            (y,) = ReferenceEvaluator(node).run(None, {"x": data})
        except ValueError as error:
            raise UnsupportedError(f"its bytes cannot be decoded: {error}") from error
        return from_numpy(np.asarray(y))

    # Decoding no rows checks the format and the row length, and needs no data.
    decoded(np.zeros(0, np.uint8), [0, *shape[-1:]])
    return decoded(x.numpy(force=True), shape).to(x.device, dtype)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte along the last axis, lowest first."""
    expect("bits", bits, FIELD_BITS)
    if bits == 8:
        return packed
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


def block_weight(
    packed: Tensor, scales: Tensor, zeros: Tensor | None, *, K: int, N: int, bits: int, block_size: int
) -> Tensor:
    """The (N, K) matrix that MatMulNBits stores."""
    check_block_size(block_size, least=1)
    if not packed.numel():
        return scales.new_zeros(N, K)
    blocks = math.ceil(K / block_size)
    steps = unpack(packed.reshape(N, blocks, -1), bits).to(scales.dtype)
    if zeros is None:
        steps -= 2 ** (bits - 1)
    else:
        rows = zeros.reshape(N, -1)
        steps -= (rows if rows.dtype.is_floating_point else unpack(rows, bits))[:, :blocks, None]
    return steps.mul_(scales.reshape(N, blocks, 1)).flatten(1)[:, :K]


@imports("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    default_zero: int | None = None,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    expect("bits", bits, FIELD_BITS)
    check_block_size(block_size)
    expect("gather_axis", gather_axis % table.ndim, (0,))
    expect("quantize_axis", quantize_axis % table.ndim, range(1, table.ndim))
    inside = (indices >= -len(table)) & (indices < len(table))
    rows = (indices * inside).flatten()
    chosen = (
        table[rows],
        scales.expand(len(table), *scales.shape[1:])[rows],
        None if zeros is None else zeros[rows],
    )
    y = dequantize_table(
        *chosen, bits=bits, block_size=block_size, default_zero=default_zero, quantize_axis=quantize_axis
    )
    return y.masked_fill(~along(inside.flatten(), 0, y.ndim), 0).reshape(*indices.shape, *y.shape[1:])


def dequantize_table(
    table: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    default_zero: int | None = None,
    quantize_axis: int = 1,
) -> Tensor:
    """The values that GatherBlockQuantized stores."""
    if table.dtype == torch.uint8:
        table = unpack(table, bits)
        middle = 2 ** (bits - 1) if default_zero is None else default_zero
        zeros = torch.full_like(scales, middle) if zeros is None else unpack(zeros, bits)
        zeros = zeros[..., : scales.shape[-1]]
    return dequantize(
        table, scales, zeros, axis=quantize_axis, block_size=block_size or table.shape[quantize_axis]
    )
