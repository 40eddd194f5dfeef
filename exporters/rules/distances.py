"""Distances between vectors, and scaling them to unit length."""

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.reductions import length


@exports("F.normalize")
def normalize(op: Builder, x: Value, p: float = 2.0, dim: int | list[int] = 1, eps: float = 1e-12) -> Value:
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
