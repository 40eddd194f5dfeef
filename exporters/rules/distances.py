"""Distances between vectors, and scaling them to unit length."""

import math

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.spatial import Sizes, per_axis


def length(op: Builder, x: Value, p: float, dim: Sizes, keepdim: bool = True) -> Value:
    x = op.cast(x, torch.promote_types(x.dtype, torch.float32))
    if x.rank == 0:
        return length(op, op.unsqueeze(x, 0), p, 0, False)
    along = {"axes": per_axis(dim, 1), "keepdims": int(keepdim)}
    if p in (1, 2):
        return op.node(f"ReduceL{int(p)}", x, **along)
    if math.isinf(p):
        return op.node("ReduceMax" if p > 0 else "ReduceMin", op.Abs(x), **along)
    if p == 0:
        return op.ReduceSum(op.cast(op.cast(x, torch.bool), x.dtype), **along)
    return op.Pow(op.ReduceSum(op.Pow(op.Abs(x), op.cast(p, x.dtype)), **along), op.cast(1 / p, x.dtype))


@exports("F.normalize")
def normalize(op: Builder, x: Value, p: float = 2.0, dim: Sizes = 1, eps: float = 1e-12) -> Value:
    norm = length(op, x, p, dim)
    return op.Div(op.cast(x, norm.dtype), op.Clip(norm, eps))


@exports("F.pairwise_distance")
def pairwise_distance(
    op: Builder, x1: Value, x2: Value, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    return length(op, op.Add(op.Sub(*op.promote(x1, x2, 1.0)[:2]), eps), p, -1, keepdim)


@exports("F.cosine_similarity")
def cosine_similarity(op: Builder, x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    x1, x2 = op.promote(x1, x2)
    rank = max(x1.rank, x2.rank, 1)
    x1, x2 = (op.unsqueeze(x, *range(rank - x.rank)) for x in (x1, x2))
    if x1.shape[dim] != x2.shape[dim]:
        # The lengths are those of the vectors after broadcasting.
        x1, x2 = (op.Expand(x, op.Shape(op.Add(x1, x2))).declare(op.Add(x1, x2).shape) for x in (x1, x2))
    return op.ReduceSum(op.Mul(*[normalize(op, x, 2, dim, eps) for x in (x1, x2)]), axes=[dim], keepdims=0)


@exports("F.pdist")
def pdist(op: Builder, x: Value, p: float = 2.0) -> Value:
    count = op.size(x, 0)
    distances = length(op, op.Sub(op.unsqueeze(x, 1), x), p, -1, False)
    later = op.Less(op.unsqueeze(op.arange(count), 1), op.arange(count))
    return op.Compress(distances, op.reshape(later, [count * count]))
