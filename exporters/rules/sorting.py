"""Sorting, ranks and searching.

TopK is stable: of equal elements, the earlier comes first.
From version 1.32, onnxruntime's ranks NaN above infinity, as torch does.
"""

import math
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.exact_integers import halves
from roundtrip.exporters.rules.indexing import gather
from roundtrip.exporters.rules.old_opsets import equal
from roundtrip.exporters.rules.reductions import any_, count_nonzero, position, with_nan
from roundtrip.exporters.rules.shapes import axis_of, movedim
from roundtrip.onnx.integer_ranges import rounds_in_doubles


@exports("torch.topk")
def topk(
    op: Builder, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    if x.rank == 0:
        return [x, op.constant(0)]
    axis = axis_of(x, dim)
    if op.opset >= 11 or (largest and not rounds_in_doubles(x)):
        return op.multi("TopK", 2, x, [k], axis=axis, largest=int(largest))
    # Until then TopK takes only floats, and finds only the largest.
    *minor, major = _keys(op, x, largest)
    if not minor:
        places = topk(op, major, k, axis)[1]
    else:
        order = topk(op, minor[0], op.size(x, axis), axis)[1]
        places = gather(op, order, axis, topk(op, gather(op, major, axis, order), k, axis)[1])
    return [gather(op, x, axis, places), places]


def _keys(op: Builder, x: Value, largest: bool) -> list[Value]:
    """One or two keys, the less significant first, whose descending order is the one wanted of `x`."""
    if not x.dtype.is_floating_point:
        parts = halves(op, x, 2**32)[::-1] if rounds_in_doubles(x) else [x]
        keys = [op.cast(part, torch.float64) for part in parts]
        return keys if largest else [op.Neg(key) for key in keys]
    if x.dtype == torch.float64 or not op.has("Where"):
        return [op.Neg(x), op.cast(op.Not(op.IsNaN(x)), torch.float32)]
    # NaN comes after infinity, and doubles have room for both.
    negated = op.extreme("Max", op.cast(op.Neg(x), torch.float64), op.constant(-1e300, torch.float64))
    return [op.Where(op.IsNaN(x), -math.inf, negated)]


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
    k = op.number(k)
    smallest = topk(op, x, k, dim, largest=False)
    return [op.Gather(y, [k - 1] if keepdim else k - 1, axis=dim) if x.rank else y for y in smallest]


@exports("torch.median")
def median(op: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(op, op.flat(x), 0)[0]
    values, places = kthvalue(op, x, (op.size(x, axis_of(x, dim)) + 1) // 2, dim, keepdim)
    if not x.dtype.is_floating_point:
        return values, places
    values = with_nan(op, values, x, dim, keepdim)
    return values, op.Where(op.IsNaN(values), position("ArgMax", op, x, dim, keepdim), places)


@exports("torch.nanmedian")
def nanmedian(op: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    if not x.dtype.is_floating_point:
        return median(op, x, dim, keepdim)
    if dim is None:
        return nanmedian(op, op.flat(x), 0)[0]
    axis = axis_of(x, dim)
    middle = op.Div(op.Sub(count_nonzero(op, op.Not(op.IsNaN(x)), axis, True), 1), 2)
    picked = [op.GatherElements(y, middle, axis=axis) for y in sort(op, x, axis)]
    return picked if keepdim else [op.Squeeze(y, [axis]) for y in picked]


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
    return op.unsqueeze(with_nan(op, result, line, axis), *[rank.rank + axis for axis in kept])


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
    if source.rank == 1 and x.dtype.is_floating_point:
        values, inverse, counts = _unique_floats(op, source)
    else:
        values, _, inverse, counts = op.multi("Unique", 4, source, axis=dim)
    if dim is None:
        inverse = op.reshape(inverse, op.sizes(x))
    return [values] + [inverse] * return_inverse + [counts] * return_counts


def _unique_floats(op: Builder, x: Value) -> tuple[Value, Value, Value]:
    """Unique takes NaN to equal any number. In torch it equals none, and comes last."""
    numbers, nans = (op.Squeeze(op.NonZero(mask), [0]) for mask in (op.Not(op.IsNaN(x)), op.IsNaN(x)))
    values, _, inverse, counts = op.multi("Unique", 4, op.Gather(x, numbers))
    last = op.Add(op.arange(op.size(nans, 0)), op.Shape(values))
    order, inverse = op.Concat(numbers, nans, axis=0), op.Concat(inverse, last, axis=0)
    return (
        op.Concat(values, op.Gather(x, nans), axis=0),
        op.ScatterElements(inverse, order, inverse).declare(x.shape),
        op.Concat(counts, op.Expand(op.constant(1), op.Shape(nans)), axis=0),
    )


@exports("torch.unique_consecutive")
def unique_consecutive(
    op: Builder, x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> list[Value]:
    source, axis = (op.flat(x), 0) if dim is None else (x, axis_of(x, dim))
    size = op.size(source, axis)
    places = op.arange(size)
    earlier = op.Gather(source, op.extreme("Max", op.Sub(places, 1), op.constant(0)), axis=axis)
    others = [other for other in range(source.rank) if other != axis]
    is_new = op.Or(op.Equal(places, 0), any_(op, op.Not(equal(op, source, earlier)), others))
    starts = op.Squeeze(op.NonZero(is_new), [0])
    inverse = op.Sub(op.CumSum(op.cast(is_new, torch.int64), 0), 1)
    inverse = op.reshape(inverse, op.sizes(x)) if dim is None else inverse
    counts = op.Sub(op.slice(op.Concat(starts, op.vector([size]), axis=0), 0, 1), starts)
    return [op.Gather(source, starts, axis=axis)] + [inverse] * return_inverse + [counts] * return_counts
