"""Writes a recognised formula as its own operator, or in older opsets the way that optimisers know it."""

import math
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.formulas import inputs_of, rms_norm_of, rotation_of, scalar_of
from roundtrip.exporters.rules.masks import padding_bias
from roundtrip.exporters.rules.normalization import rms_norm
from roundtrip.exporters.rules.positions import let_embeddings_fuse


def fused_norm(op: Builder, y: Value) -> Value:
    """A product or a quotient, which may be the last step of an RMS norm."""
    norm = rms_norm_of(y)
    if norm is None or (norm.weight and not op.has("RMSNormalization")):
        return y
    return rms_norm(op, norm.x, norm.x.shape[-1:], norm.weight, norm.eps)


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
    if not (rotation := rotation_of(op, y)) or y.rank != 4 or any(map(op.may_be_empty, y.shape)):
        return y
    x, sizes = rotation.x, op.sizes(rotation.x)
    tables = [op.unsqueeze(table, *range(4 - table.rank)) for table in (rotation.cos, rotation.sin)]
    # The operator turns all heads alike. They are the second axis or the third.
    heads = next((axis for axis in (1, 2) if all(table.shape[axis] == 1 for table in tables)), None)
    if heads is None or type(x.shape[heads]) is not int:
        return y
    batch, length, width = sizes[0], sizes[3 - heads], sizes[3]
    cos, sin = (op.expand(op.Squeeze(table, [heads]), [batch, length, width // 2]) for table in tables)
    if heads == 1:
        return op.RotaryEmbedding(x, cos, sin)
    flat = op.reshape(x, [batch, length, sizes[2] * width])
    return op.reshape(op.RotaryEmbedding(flat, cos, sin, num_heads=sizes[2]), sizes, x.shape)
