"""Table look-ups."""

import math

import torch

from roundtrip.exporters.lower.builder import Builder, Number, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.reductions import length
from roundtrip.exporters.rules.spatial import trailing


@exports("F.embedding")
def embedding(
    op: Builder,
    ids: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    rows = op.Gather(weight, ids)
    if max_norm is None:
        return rows
    shrink = op.Clip(op.Div(max_norm, op.Add(length(op, rows, norm_type, -1), 1e-7)), None, 1)
    return op.Mul(rows, op.cast(shrink, rows.dtype))


@exports("torch.embedding")
def builtin_embedding(op: Builder, weight: Value, indices: Value, *unused: object) -> Value:
    return op.Gather(weight, indices)


@exports("F.embedding_bag")
def embedding_bag(
    op: Builder,
    ids: Value,
    weight: Value,
    offsets: Value | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    counted = None
    if offsets:
        positions, counted = _bags(op, op.cast(offsets, torch.int64), op.size(ids, 0), include_last_offset)
        ids = op.Gather(ids, positions)
        per_sample_weights = per_sample_weights and op.Gather(per_sample_weights, positions)
    if padding_idx is not None:
        real = op.Not(op.Equal(ids, padding_idx % op.size(weight, 0)))
        counted = op.And(counted, real) if counted else real
    rows = embedding(op, ids, weight, None, max_norm, norm_type)
    rows = op.Mul(rows, trailing(op, per_sample_weights, 1)) if per_sample_weights else rows
    along = {"axes": [1], "keepdims": 0}
    if not counted:
        return op.node(f"Reduce{mode.title()}", rows, **along)
    counted = trailing(op, counted, 1)
    counts = op.ReduceSum(op.cast(counted, rows.dtype), **along)
    if mode == "max":
        return op.Where(op.Greater(counts, 0), op.ReduceMax(op.Where(counted, rows, -math.inf), **along), 0)
    total = op.ReduceSum(op.Where(counted, rows, 0), **along)
    return total if mode == "sum" else op.Div(total, op.Clip(counts, 1))


@exports("F.one_hot")
def one_hot(op: Builder, tensor: Value, num_classes: Size = -1) -> Value:
    # Not OneHot, which several runtimes lack and onnxruntime has for few types.
    if num_classes == -1:
        num_classes = _largest(op, tensor) + 1
    return op.Equal(trailing(op, tensor, 1), op.arange(num_classes, tensor.dtype))


def _bags(op: Builder, offsets: Value, total: Size, has_end: bool) -> tuple[Value, Value]:
    """A row of positions for each bag, as long as the largest, and which of them are in the bag."""
    bounds = offsets if has_end else op.Concat(offsets, op.vector([total]), axis=0)
    starts, ends = trailing(op, op.slice(bounds, 0, 0, -1), 1), trailing(op, op.slice(bounds, 0, 1), 1)
    positions = op.Add(starts, op.arange(_largest(op, op.Sub(ends, starts))))
    inside = op.Less(positions, ends)
    return op.Mul(positions, op.cast(inside, torch.int64)), inside


def _largest(op: Builder, x: Value) -> Number:
    return Number(op, op.vector([op.ReduceMax(x, keepdims=0)]), natural=True)
