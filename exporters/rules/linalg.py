"""Determinants, inverses and Cholesky factors. ONNX has no operator that inverts or solves."""

from collections.abc import Callable

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports

# Up to this size, an inverse is spelt out for each column, since some runtimes have no Loop.
_LARGEST_UNROLLED = 16


def _for_each_column(op: Builder, size: Size, step: Callable[..., list[Value]], *state: Value) -> list[Value]:
    """A Loop in which `step` gets the column's index and the state, and returns the next state."""
    given = op.cast(True, torch.bool), *state
    graph = op.subgraph(lambda at, go_on, *now: [go_on, *step(at, *now)], Value.of(torch.int64, ()), *given)
    results = op.multi("Loop", len(state), op.cast(size, torch.int64), *given, body=graph)
    return [op.declare(y, start.shape) for y, start in zip(results, state)]


@exports("torch.det", "torch.linalg.det")
def det(op: Builder, x: Value) -> Value:
    return op.full(op.sizes(x)[:-2], 1, x.dtype) if 0 in x.shape else op.Det(x)


@exports("torch.slogdet", "torch.linalg.slogdet")
def slogdet(op: Builder, x: Value) -> tuple[Value, Value]:
    """Gaussian elimination in a Loop, since the determinant of a large matrix is out of a float's range."""

    def eliminate(index: Value, rest: Value, unused: Value, sign: Value, size: Value) -> list[Value]:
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
    *_, sign, size = _for_each_column(op, length, eliminate, op.cast(x, torch.float64), *starts)
    return op.Squeeze(sign, [x.rank - 2]), op.Squeeze(size, [x.rank - 2])


@exports("torch.logdet")
def logdet(op: Builder, x: Value) -> Value:
    sign, size = slogdet(op, x)
    return op.Add(size, op.Log(sign))


@exports("torch.inverse", "torch.linalg.inv")
def inverse(op: Builder, x: Value) -> Value:
    """Gauss-Jordan elimination, which takes each column's largest unused row as its pivot."""

    def eliminate(index: Value, both: Value, unused: Value, order: Value) -> list[Value]:
        column = op.Gather(both, op.unsqueeze(index, 0), axis=x.rank - 1)
        best = op.ArgMax(op.Mul(op.Abs(column), unused), axis=x.rank - 2)
        chosen = op.cast(op.Equal(best, rows), x.dtype)
        pivot, others = op.transpose(chosen, -2, -1), op.Sub(1, chosen)
        row = op.Div(op.MatMul(pivot, both), op.MatMul(pivot, column))
        return [
            op.Add(op.Mul(op.Sub(both, op.Mul(column, row)), others), op.Mul(chosen, row)),
            op.Mul(unused, others),
            op.Add(order, op.Mul(op.cast(op.Equal(rows, index), x.dtype), pivot)),
        ]

    *batch, size = op.sizes(x)[:-1]
    rows = op.unsqueeze(op.arange(size), 1)
    identity = op.broadcast(op.cast(op.Equal(rows, op.arange(size)), x.dtype), op.sizes(x))
    state = [op.Concat(x, identity, axis=x.rank - 1), op.full([*batch, size, 1], 1, x.dtype)]
    state.append(op.full(op.sizes(x), 0, x.dtype))
    if type(size) is int and size <= _LARGEST_UNROLLED:
        for index in range(size):
            state = eliminate(op.cast(index, torch.int64), *state)
    else:
        state = _for_each_column(op, size, eliminate, *state)
    return op.MatMul(state[2], op.slice(state[0], -1, size))


@exports("torch.linalg.solve")
def solve(op: Builder, a: Value, b: Value, *, left: bool = True) -> Value:
    if b.rank == 1 or len(op.result.shape) < a.rank:
        return op.Squeeze(op.MatMul(inverse(op, a), op.unsqueeze(b, -1)), [-1])
    return op.MatMul(inverse(op, a), b) if left else op.MatMul(b, inverse(op, a))


@exports("torch.linalg.solve_triangular")
def solve_triangular(
    op: Builder, a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    """Substitution, in which each round settles one row of the result and takes it out of the others."""

    def substitute(count: Value, rest: Value) -> list[Value]:
        at = op.unsqueeze(op.Sub(op.Sub(op.cast(size, torch.int64), 1), count) if upper else count, 0)
        column, row = op.Gather(a, at, axis=a.rank - 1), op.Gather(rest, at, axis=rest.rank - 2)
        row = row if unitriangular else op.Div(row, op.Gather(column, at, axis=a.rank - 2))
        is_open = op.Less(rows, at) if upper else op.Greater(rows, at)
        reduced = op.Where(is_open, op.Sub(rest, op.Mul(column, row)), rest)
        return [op.Where(op.Equal(rows, at), row, reduced)]

    if not left:
        a, b = op.transpose(a, -2, -1), op.transpose(b, -2, -1)
        solved = solve_triangular(op, a, b, upper=not upper, unitriangular=unitriangular)
        return op.transpose(solved, -2, -1)
    *batch, size, _ = op.sizes(a)
    rows = op.unsqueeze(op.arange(size), 1)
    return _for_each_column(op, size, substitute, op.Add(b, op.full([*batch, 1, 1], 0, b.dtype)))[0]


@exports("torch.linalg.cholesky")
def cholesky(op: Builder, x: Value, *, upper: bool = False) -> Value:
    """A matrix that is not positive definite gives NaN, since ONNX cannot raise."""

    def eliminate(index: Value, rest: Value, factor: Value) -> list[Value]:
        at = op.unsqueeze(index, 0)
        column = op.Where(op.Less(rows, at), 0, op.Gather(rest, at, axis=x.rank - 1))
        column = op.Div(column, op.Sqrt(op.Gather(column, at, axis=x.rank - 2)))
        return [
            op.Sub(rest, op.Mul(column, op.transpose(column, -2, -1))),
            op.Where(op.Equal(op.transpose(rows, 0, 1), at), column, factor),
        ]

    if upper:
        return op.transpose(cholesky(op, op.transpose(x, -2, -1)), -2, -1)
    rows = op.unsqueeze(op.arange(size := op.size(x, -1)), 1)
    return _for_each_column(op, size, eliminate, x, x)[1]
