"""Writes a recognised formula as its own operator, or in older opsets the way that optimisers know it."""

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.formulas import rms_norm_of, rotation_of
from roundtrip.exporters.rules.normalization import rms_norm


def fused_norm(op: Builder, y: Value) -> Value:
    """A product or a quotient, which may be the last step of an RMS norm."""
    norm = rms_norm_of(y)
    if norm is None or (norm.weight and not op.has("RMSNormalization")):
        return y
    return rms_norm(op, norm.x, norm.x.shape[-1:], norm.weight, norm.eps)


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
