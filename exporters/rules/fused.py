"""Writes a recognised formula as its own operator, or in older opsets the way that optimisers know it."""

import math
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.formulas import inputs_of, rms_norm_of, rotation_of, scalar_of, setting_of
from roundtrip.exporters.rules.masks import padding_bias
from roundtrip.exporters.rules.normalization import rms_norm
from roundtrip.exporters.rules.positions import let_embeddings_fuse


def fused_norm(op: Builder, y: Value) -> Value:
    """A product or a quotient, which may be the last step of an RMS norm."""
    norm = rms_norm_of(y)
    if norm is None or (norm.weight and not op.has("RMSNormalization")):
        return y
    return rms_norm(op, norm.x, norm.x.shape[-1:], norm.weight, norm.eps)


def unlike_a_norm(op: Builder, x: Value, divisor: Value) -> Value:
    """onnxruntime would take a root mean square that has lost its axis for one that has kept it."""
    sums = [term for root in inputs_of(divisor, "Sqrt") for term in inputs_of(root, "Add")]
    drops_axis = any(inputs_of(term, "ReduceMean") and setting_of(term, "keepdims") == 0 for term in sums)
    return op.unsqueeze(divisor, 0) if drops_axis and divisor.rank < x.rank else divisor


def is_usual_scale(scale: Any, query: Value) -> bool:
    """onnxruntime's optimiser assumes this scale, so no other is written where it looks for attention."""
    if query.dtype != torch.float32 or type(scale) is not float or type(query.shape[-1]) is not int:
        return False
    return math.isclose(scale * math.sqrt(query.shape[-1]), 1, rel_tol=1e-7)


def scaled_for_fusion(op: Builder, product: Value, scale: float) -> Value:
    let_embeddings_fuse(op)
    return op.Div(product, 1 / scale)


def masked_scores(op: Builder, scores: Value, bias: Value) -> Value | None:
    """The sum, if it is of the scaled scores of spelt-out attention and a padding mask."""
    scaled = inputs_of(scores, "Mul") or inputs_of(scores, "Div")
    if not scaled or not (factors := inputs_of(scaled[0], "MatMul")) or not (number := scalar_of(scaled[1])):
        return None
    scale = number if inputs_of(scores, "Mul") else 1 / number
    if scores.rank != 4 or not is_usual_scale(scale, factors[0]):
        return None
    # The new bias is not expanded, so the scores must have all of its axes already.
    if any(own == 1 and other != 1 for own, other in zip(scores.shape[::-1], bias.shape[::-1])):
        return None
    padding = padding_bias(op, bias)
    return padding and op.Add(scaled_for_fusion(op, scaled[0], scale), padding)


def fused_rotation(op: Builder, y: Value) -> Value:
    """A sum, which may be the last step of a rotary embedding."""
    if not op.has("RotaryEmbedding") or y.dtype not in (torch.float32, torch.float16):
        return y
    halves = rotation_of(op, y)
    rotation, interleaved = (halves, None) if halves else (rotation_of(op, y, interleaved=True), 1)
    if not rotation or rotation.x.rank != 4:
        return y
    x, cos, sin = (op.unsqueeze(item, *range(4 - item.rank)) for item in rotation)
    # The operator turns all heads alike. They are the second axis or the third.
    heads = next((axis for axis in (1, 2) if cos.shape[axis] == 1 and type(x.shape[axis]) is int), None)
    if heads is None or cos.shape != sin.shape or any(map(op.may_be_empty, x.shape + cos.shape)):
        return y
    # It does not broadcast, so `x` and the angles are each expanded to the other's batch and length.
    count, width = x.shape[heads], x.shape[3]
    own = [op.size(x, 0), op.size(x, 3 - heads), width // 2]
    tables = [op.Squeeze(table, [heads]) for table in (cos, sin)]
    if all(size in (1, other) for size, other in zip(cos.shape[:3], x.shape)):
        cos, sin = (op.expand(table, own) for table in tables)
    else:
        cos, sin = (op.Expand(table, own) for table in tables)
        x = op.Expand(x, [*op.sizes(rotation.cos)[:-1], 1])
    if heads == 1:
        return op.RotaryEmbedding(x, cos, sin, interleaved=interleaved)
    turned = op.RotaryEmbedding(
        op.Reshape(x, [0, 0, count * width]), cos, sin, num_heads=count, interleaved=interleaved
    )
    return op.Reshape(turned, [0, 0, count, width])
