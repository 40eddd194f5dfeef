"""Determinants, and the inverses of small matrices. ONNX has no operator that inverts or solves."""

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports

# Elimination is spelt out for each column.
_LARGEST = 16


@exports("torch.det", "torch.linalg.det")
def det(op: Builder, x: Value) -> Value:
    return op.full(op.sizes(x)[:-2], 1, x.dtype) if 0 in x.shape else op.Det(x)


@exports("torch.inverse", "torch.linalg.inv")
def inverse(op: Builder, x: Value) -> Value:
    """Gauss-Jordan elimination, which takes each column's largest unused row as its pivot."""
    size = x.shape[-1]
    if type(size) is not int or size > _LARGEST:
        raise NotImplementedError(f"its rule takes matrices of a fixed size up to {_LARGEST}")
    if size == 0:
        return x
    identity = op.constant(torch.eye(size, device="cpu"), x.dtype)
    both = op.Concat(x, op.expand(identity, op.sizes(x)), axis=-1)
    rows, unused, pivots = op.unsqueeze(op.arange(size), 1), op.cast(1, x.dtype), []
    for index in range(size):
        column = op.slice(both, -1, index, index + 1)
        chosen = op.cast(op.Equal(op.ArgMax(op.Mul(op.Abs(column), unused), axis=-2), rows), x.dtype)
        pivots.append(op.transpose(chosen, -2, -1))
        row = op.Div(op.MatMul(pivots[-1], both), op.MatMul(pivots[-1], column))
        others = op.Sub(1, chosen)
        both = op.Add(op.Mul(op.Sub(both, op.Mul(column, row)), others), op.Mul(chosen, row))
        unused = op.Mul(unused, others)
    return op.MatMul(op.Concat(*pivots, axis=-2), op.slice(both, -1, size))


@exports("torch.linalg.solve")
def solve(op: Builder, a: Value, b: Value, *, left: bool = True) -> Value:
    if b.rank == 1 or len(op.result.shape) < a.rank:
        return op.Squeeze(op.MatMul(inverse(op, a), op.unsqueeze(b, -1)), [-1])
    return op.MatMul(inverse(op, a), b) if left else op.MatMul(b, inverse(op, a))
