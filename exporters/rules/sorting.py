"""Sorting, ranks and searching. TopK is stable: of equal elements, the earlier comes first."""

from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.reductions import count_nonzero
from roundtrip.exporters.rules.shapes import axis_of, movedim
from roundtrip.exporters.rules.substitutes import equal


@exports("torch.topk")
def topk(
    op: Builder, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    if x.rank == 0:
        return [x, op.constant(0)]
    if largest or op.opset >= 11 or not x.dtype.is_floating_point:
        return op.multi("TopK", 2, x, [k], axis=axis_of(x, dim), largest=int(largest))
    values, places = topk(op, op.Neg(x), k, dim)
    return [op.Neg(values), places]


@exports("torch.sort")
def sort(op: Builder, x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> list[Value]:
    return topk(op, x, op.size(x, dim) if x.rank else 1, dim, descending)


@exports("torch.argsort")
def argsort(op: Builder, x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> Value:
    return sort(op, x, dim, descending)[1]


@exports("torch.msort")
def msort(op: Builder, x: Value) -> Value:
    return sort(op, x, 0)[0]


@exports("torch.kthvalue")
def kthvalue(op: Builder, x: Value, k: Size, dim: int = -1, keepdim: bool = False) -> list[Value]:
    smallest = topk(op, x, k, dim, largest=False)
    return [op.Gather(y, [k - 1] if keepdim else k - 1, axis=dim) if x.rank else y for y in smallest]


@exports("torch.median")
def median(op: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(op, op.flat(x), 0)[0]
    return kthvalue(op, x, (op.size(x, dim) + 1) // 2 if x.rank else 1, dim, keepdim)


@exports("torch.quantile")
def quantile(
    op: Builder,
    x: Value,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Value:
    line, axis = (op.flat(x), 0) if dim is None or x.rank == 0 else (x, dim)
    ordered = movedim(op, sort(op, line, axis)[0], axis, 0)
    rank = op.Mul(op.cast(q, x.dtype), op.size(ordered, 0) - 1)

    def at(rounding: str) -> Value:
        return op.Gather(ordered, op.cast(op.node(rounding, rank), torch.int64))

    if rounding := {"lower": "Floor", "higher": "Ceil", "nearest": "Round"}.get(interpolation):
        result = at(rounding)
    else:
        fraction = op.unsqueeze(op.Sub(rank, op.Floor(rank)), *range(rank.rank, rank.rank + line.rank - 1))
        gap = op.Sub(at("Ceil"), at("Floor"))
        result = op.Add(at("Floor"), op.Mul(gap, fraction if interpolation == "linear" else 0.5))
    kept = [] if not keepdim else range(x.rank) if line is not x or dim is None else [dim % x.rank]
    return op.unsqueeze(result, *[rank.rank + axis for axis in kept])


@exports("torch.searchsorted")
def searchsorted(
    op: Builder,
    sorted_sequence: Value,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    # The place is the number of smaller elements, whatever their order.
    bounds, x = op.promote(sorted_sequence, input)
    bounds = op.unsqueeze(bounds, -2) if bounds.rank > 1 else bounds
    after = op.node("Greater" if right or side == "right" else "GreaterOrEqual", bounds, op.unsqueeze(x, -1))
    return count_nonzero(op, op.Not(after), -1)


@exports("torch.bucketize")
def bucketize(
    op: Builder, x: Operand, boundaries: Value, *, out_int32: bool = False, right: bool = False
) -> Value:
    return searchsorted(op, boundaries, x, right=right)


@exports("torch.unique")
def unique(
    op: Builder,
    x: Value,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Value]:
    source = op.flat(x) if dim is None else x
    values, _, inverse, counts = op.multi("Unique", 4, source, axis=dim)
    if dim is None:
        inverse = op.reshape(inverse, op.sizes(x))
    return [values] + [inverse] * return_inverse + [counts] * return_counts


@exports("torch.unique_consecutive")
def unique_consecutive(
    op: Builder, x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> list[Value]:
    if dim is not None and x.rank > 1:
        raise NotImplementedError("its rule compares only single elements")
    flat = op.flat(x)
    places = op.arange(op.size(flat, 0))
    earlier = op.Gather(flat, op.extreme("Max", op.Sub(places, 1), op.constant(0)))
    is_new = op.Or(op.Equal(places, 0), op.Not(equal(op, flat, earlier)))
    starts = op.Squeeze(op.NonZero(is_new), [0])
    inverse = op.reshape(op.Sub(op.CumSum(op.cast(is_new, torch.int64), 0), 1), op.sizes(x))
    counts = op.Sub(op.slice(op.Concat(starts, op.Shape(flat), axis=0), 0, 1), starts)
    return [op.Gather(flat, starts)] + [inverse] * return_inverse + [counts] * return_counts
