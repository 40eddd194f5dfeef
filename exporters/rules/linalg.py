"""Determinants, and the inverses of small matrices. ONNX has no operator that inverts or solves."""

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports

# Elimination is spelt out for each column.
_LARGEST = 16


@exports("torch.det", "torch.linalg.det")
def det(op: Builder, x: Value) -> Value:
    return op.full(op.sizes(x)[:-2], 1, x.dtype) if 0 in x.shape else op.Det(x)


@exports("torch.slogdet", "torch.linalg.slogdet")
def slogdet(op: Builder, x: Value) -> tuple[Value, Value]:
    """Gaussian elimination in a Loop, since the determinant of a large matrix is out of a float's range."""

    def eliminate(index: Value, keep_going: Value, *state: Value) -> list[Value]:
        rest, unused, sign, size = state
        column = op.Mul(op.Gather(rest, index, axis=x.rank - 1), unused)
        best = op.ArgMax(op.Add(op.Abs(column), op.Sub(unused, 1)), axis=x.rank - 2)
        chosen = op.cast(op.Equal(best, rows), torch.float64)
        pivot = total(op.Mul(column, chosen))
        # Each unused row above the pivot's is one swap.
        swaps = op.cast(total(op.Mul(unused, op.cast(op.Less(rows, best), torch.float64))), torch.int64)
        parity = op.cast(op.Sub(1, op.Mul(op.Mod(swaps, 2), 2)), torch.float64)
        factors = op.Div(column, op.Add(pivot, op.cast(op.Equal(pivot, 0), torch.float64)))
        row = op.MatMul(op.unsqueeze(chosen, -2), rest)
        return [
            keep_going,
            op.Sub(rest, op.Mul(op.unsqueeze(factors, -1), row)),
            op.Sub(unused, chosen),
            op.Mul(sign, op.Mul(op.Sign(pivot), parity)),
            op.Add(size, op.Log(op.Abs(pivot))),
        ]

    def total(values: Value) -> Value:
        return op.ReduceSum(values, axes=[x.rank - 2], keepdims=1)

    *batch, length, _ = op.sizes(x)
    rows = op.arange(length)
    starts = [op.full([*batch, n], fill, torch.float64) for n, fill in ((length, 1), (1, 1), (1, 0))]
    given = op.cast(True, torch.bool), op.cast(x, torch.float64), *starts
    graph = op.subgraph(eliminate, Value.of(torch.int64, ()), *given)
    results = op.multi("Loop", 4, op.cast(length, torch.int64), *given, body=graph)
    *_, sign, size = (op.declare(y, start.shape) for y, start in zip(results, given[1:]))
    return op.Squeeze(sign, [x.rank - 2]), op.Squeeze(size, [x.rank - 2])


@exports("torch.logdet")
def logdet(op: Builder, x: Value) -> Value:
    sign, size = slogdet(op, x)
    return op.Add(size, op.Log(sign))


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
