"""Attention masks, as biases on the scores and as the Attention operator takes them."""

import math

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.formulas import inputs_of, operands_of, scalar_of

_REARRANGING = ("Expand", "Unsqueeze", "Reshape", "Slice", "Transpose")


def additive(op: Builder, mask: Value, dtype: torch.dtype) -> Value:
    """A mask in which True shows a key, as a bias."""
    return op.Where(mask, op.cast(0, dtype), -math.inf) if mask.dtype == torch.bool else op.cast(mask, dtype)


def hiding(op: Builder, mask: Value, dtype: torch.dtype) -> Value:
    return additive(op, op.Not(mask) if mask.dtype == torch.bool else mask, dtype)


def both(op: Builder, a: Value | None, b: Value | None) -> Value | None:
    return op.Add(a, b) if a and b else a or b


def causal(op: Builder, queries: Size, keys: Size, dtype: torch.dtype) -> Value:
    return additive(op, op.Not(op.Greater(op.arange(keys), op.unsqueeze(op.arange(queries), 1))), dtype)


def unexpanded(mask: Value) -> Value:
    """What a mask was broadcast from, since adding it to the scores does that anyway."""
    while inputs := inputs_of(mask, "Expand"):
        mask = inputs[0]
    return mask


def sighted_queries(op: Builder, bias: Value) -> Value:
    """Whether each query sees a key."""
    seen = op.cast(op.Not(op.Less(bias, torch.finfo(bias.dtype).min)), torch.float32)
    # Not ReduceMax, whose shape onnxruntime's tools cannot infer from opset 18 on.
    return op.Greater(op.ReduceSum(seen, axes=[-1]) if bias.rank else seen, 0)


def is_finite(bias: Value) -> bool:
    """Whether a bias hides keys with a large number, and so leaves no softmax without a result."""
    if bias.constant is not None:
        return bool(bias.constant.isfinite().all())
    if inputs := inputs_of(bias, "Where"):
        return all(x.constant is not None and is_finite(x) for x in inputs[1:])
    for hidden, fill in operands_of(bias, "Mul"):
        # `(1 - mask) * fill`, for a mask of zeros and ones.
        if fill.constant is not None and (terms := inputs_of(hidden, "Sub")) and scalar_of(terms[0]) == 1:
            mask = inputs_of(terms[1], "Cast")
            return bool(mask) and not mask[0].dtype.is_floating_point and is_finite(fill)
    return any(is_finite(x) for operator in _REARRANGING for x in inputs_of(bias, operator)[:1])


def swamps(bias: Value, steps: int = 8) -> bool:
    """Whether a float16 bias is made from a number so low that adding it rounds the scores away."""
    if bias.constant is not None:
        return bool(((bias.constant <= -1e4) & bias.constant.isfinite()).any())
    operators = (*_REARRANGING, "Where", "Mul", "Cast", "Trilu") if steps else ()
    given = (x for operator in operators for x in inputs_of(bias, operator) if x and x.is_float)
    return any(swamps(x, steps - 1) for x in given)


def padding_bias(op: Builder, bias: Value) -> Value | None:
    """`where(mask, 0, fill)` for a mask of keys alone, in the spelling that onnxruntime's optimiser fuses."""
    if not (inputs := inputs_of(bias, "Where")) or scalar_of(inputs[1]) != 0:
        return None
    mask, fill = unexpanded(inputs[0]), scalar_of(inputs[2])
    if fill is None or not -math.inf < fill < 0 or mask.loose or mask.rank != 4 or mask.shape[1:3] != (1, 1):
        return None
    rows = op.reshape(mask, op.sizes(mask)[::3], mask.shape[::3])
    return op.Mul(op.Sub(1, op.cast(op.Unsqueeze(op.Unsqueeze(rows, [1]), [2]), bias.dtype)), fill)


def for_operator(op: Builder, mask: Value, queries: Size, keys: Size) -> Value:
    if mask.dtype == torch.float16 and mask.rank:
        # torch adds the mask in float32, where a row that is low throughout does not swamp its scores.
        mask = op.Sub(mask, op.Max(op.ReduceMax(mask, axes=[-1]), torch.finfo(mask.dtype).min))
    elif mask.dtype.is_floating_point:
        # onnxruntime takes the lowest number for minus infinity, and would give zeros for a row of it.
        lowest = torch.tensor(torch.finfo(mask.dtype).min, dtype=mask.dtype, device="cpu")
        mask = op.Where(op.Equal(mask, lowest.item()), lowest.nextafter(-lowest).item(), mask)
    # A last axis of 1 would be padded, not broadcast.
    return op.expand(mask, [*op.sizes(mask)[:-2], queries, keys])
