"""Fake quantisation, as the QuantizeLinear and DequantizeLinear pairs that runtimes fuse."""

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.shapes import axis_of
from roundtrip.exporters.rules.spatial import trailing


@exports("torch.fake_quantize_per_tensor_affine")
def per_tensor(
    op: Builder, x: Value, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> Value:
    step, zero = (op.reshape(op.tensor(item), []) for item in (scale, zero_point))
    return _rounded(op, x, step, op.cast(zero, torch.int32), None, quant_min, quant_max)


@exports("torch.fake_quantize_per_channel_affine")
def per_channel(
    op: Builder, x: Value, scale: Value, zero_point: Value, axis: int, quant_min: int, quant_max: int
) -> Value:
    return _rounded(op, x, scale, zero_point, axis_of(x, axis), quant_min, quant_max)


def _rounded(
    op: Builder, x: Value, scale: Value, zero: Value, axis: int | None, low: int, high: int
) -> Value:
    x, scale = op.cast(x, torch.float32), op.cast(scale, torch.float32)
    later = 0 if axis is None else x.rank - axis - 1
    step, offset = trailing(op, scale, later), trailing(op, op.cast(zero, torch.float32), later)
    storage = torch.uint8 if low >= 0 else torch.int8
    limits = torch.iinfo(storage)
    has_operators = op.opset >= (10 if axis is None else 13) and limits.min <= low and high <= limits.max
    if zero.dtype.is_floating_point or not has_operators:
        steps = op.Mul(x, op.Div(1.0, step))
        # torch rounds after it adds a zero point that is a float, and before it adds an integer.
        is_float = zero.dtype.is_floating_point
        levels = op.Round(op.Add(steps, offset)) if is_float else op.Add(op.Round(steps), offset)
        return op.Mul(op.Sub(op.Clip(levels, low, high), offset), step)
    # QuantizeLinear saturates only at the ends of its type.
    for operator, level, limit in (("Max", low, limits.min), ("Min", high, limits.max)):
        if level != limit:
            x = op.extreme(operator, x, op.Mul(op.Sub(level, offset), step))
    zero = op.cast(zero, storage)
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero, axis=axis), scale, zero, axis=axis)
