"""Writing by index: `x[...] = value` and the functions like it."""

from collections.abc import Sequence
from typing import Any

import torch

from roundtrip.exporters.lower.builder import END, Builder, Operand, Size, TooOld, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.arithmetic import floor_divide, scaled
from roundtrip.exporters.rules.shapes import axis_of, broadcast_tensors, diagonal, movedim, with_rank
from roundtrip.exporters.rules.subscripts import Subscript, from_start, sliced

_REDUCTIONS = {"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


@exports("operator.setitem")
def setitem(op: Builder, x: Value, index: Any, value: Any, reduction: str | None = None) -> Value:
    subscript, value = Subscript(op, x, index), op.cast(value, x.dtype)
    view = subscript.view(x)
    if subscript.tensors:
        view = _put(op, subscript, view, value, reduction)
    else:
        view = op.broadcast(value, op.sizes(view))
    view = op.Squeeze(view, subscript.new_axes) if subscript.new_axes else view
    slices = subscript.slices | {axis: _only(op, place) for axis, place in subscript.integers.items()}
    return _paste(op, x, slices, op.unsqueeze(view, *subscript.integers))


def _only(op: Builder, place: Any) -> slice:
    """The slice of one position."""
    if isinstance(place, int):
        return slice(place, place + 1 or None)
    return slice(place, op.Add(op.Add(place, 1), op.Mul(op.cast(op.Equal(place, -1), torch.int64), END)))


def _put(op: Builder, subscript: Subscript, view: Value, value: Value, reduction: str | None) -> Value:
    (start, first), *others = subscript.tensors.items()
    if first.dtype == torch.bool and not others and not reduction and all(size == 1 for size in value.shape):
        mask = op.unsqueeze(first, *range(first.rank, view.rank - start))
        return op.Where(mask, op.reshape(value, []), view)
    merged, axis, places = subscript.merged(view)
    sizes, count = op.sizes(merged), op.numel(places)
    before, after = sizes[:axis], sizes[axis + 1 :]
    updates = op.reshape(op.broadcast(value, [*before, *op.sizes(places), *after]), [*before, count, *after])
    places = places if op.opset >= 11 else from_start(op, places, sizes[axis])
    merged = _along(op, merged, axis, op.reshape(places, [count]), updates, reduction)
    moved = movedim(op, view, subscript.axes, subscript.moved_to)
    return movedim(op, op.reshape(merged, op.sizes(moved)), subscript.moved_to, subscript.axes)


def _along(op: Builder, x: Value, axis: int, places: Value, updates: Value, reduction: str | None) -> Value:
    """Put each slice of `updates` at its place on an axis."""
    updates = with_rank(op, updates, 1)
    return _scatter(op, x, axis, _spread(op, places, axis, updates), updates, reduction)


def _spread(op: Builder, places: Value, axis: int, updates: Value) -> Value:
    column = op.reshape(op.cast(places, torch.int64), [op.numel(places), *[1] * (updates.rank - axis - 1)])
    return op.expand(column, op.sizes(updates))


def _scatter(op: Builder, x: Value, axis: int, index: Value, updates: Value, reduction: str | None) -> Value:
    if 0 in index.shape:
        return x
    if reduction in ("min", "max") and op.opset < 18:
        raise TooOld(f"ScatterElements cannot take the {reduction}")
    # onnxruntime does not reduce 16-bit floats, nor order bools.
    if reduction and (x.dtype == torch.bool or (x.dtype.is_floating_point and x.dtype.itemsize < 4)):
        wide = _scatter(
            op, op.cast(x, torch.float32), axis, index, op.cast(updates, torch.float32), reduction
        )
        return op.cast(wide, x.dtype)
    result = op.ScatterElements(x, index, updates, axis=axis, reduction=reduction).declare(x.shape)
    if reduction in ("min", "max") and x.dtype.is_floating_point:
        # These may skip NaN. The sum of the magnitudes does not, and is otherwise no less than the result.
        return op.Min(result, _scatter(op, op.Abs(x), axis, index, op.Abs(updates), "add"))
    return result


def _paste(op: Builder, x: Value, slices: dict[int, slice], patch: Value) -> Value:
    """`x` with the part that the slices select replaced."""
    if not slices:
        return patch
    (axis, part), *rest = slices.items()
    band = sliced(op, x, {axis: part})
    patch = _paste(op, band, dict(rest), patch)
    if part.step not in (None, 1):
        return _along(op, x, axis, sliced(op, op.arange(op.size(x, axis)), {0: part}), patch, None)
    start, stop = part.start or 0, END if part.stop is None else part.stop
    before = op.slice(x, axis, 0, start)
    is_fixed = isinstance(start, int) and isinstance(stop, int)
    if not (start == 0 or stop == END or (is_fixed and (0 <= start <= stop or start <= stop < 0))):
        # The slice may end before it starts.
        stop = op.size(before, axis) + op.size(band, axis)
    pieces = [before] * (start != 0) + [patch] + [op.slice(x, axis, stop)] * (stop != END)
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or [patch]
    return op.Concat(*pieces, axis=axis).declare(x.shape) if len(pieces) > 1 else pieces[0]


@exports("torch.index_put")
def index_put(
    op: Builder, x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False
) -> Value:
    index = [
        slice(None) if item is None else item if item.rank else op.unsqueeze(item, 0) for item in indices
    ]
    return setitem(op, x, tuple(index), values, "add" if accumulate else None)


@exports("torch.put")
def put(op: Builder, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    flat, index, source = (op.flat(y) for y in (x, index, source))
    return op.reshape(index_put(op, flat, [index], source, accumulate), op.sizes(x))


@exports("torch.slice_scatter")
def slice_scatter(
    op: Builder, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Value:
    return _paste(op, x, {axis_of(x, dim): slice(start, end, step)}, op.cast(src, x.dtype))


@exports("torch.select_scatter")
def select_scatter(op: Builder, x: Value, src: Value, dim: int, index: Size) -> Value:
    return setitem(op, x, (*[slice(None)] * axis_of(x, dim), index), src)


@exports("torch.diagonal_scatter")
def diagonal_scatter(
    op: Builder, x: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    places = op.reshape(op.arange(op.numel(x)), op.sizes(x))
    return put(op, x, diagonal(op, places, offset, dim1, dim2), src)


@exports("torch.index_copy")
def index_copy(op: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _along(op, x, axis_of(x, dim), index, source, None)


@exports("torch.index_add")
def index_add(op: Builder, x: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1) -> Value:
    return _along(op, x, axis_of(x, dim), index, scaled(op, source, alpha), "add")


@exports("torch.index_fill")
def index_fill(op: Builder, x: Value, dim: int, index: Value, value: Operand) -> Value:
    return setitem(op, x, (*[slice(None)] * axis_of(x, dim), index), value)


@exports("torch.index_reduce")
def index_reduce(
    op: Builder, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    spread = _spread(op, index, axis_of(x, dim), with_rank(op, source, 1))
    return scatter_reduce(op, x, dim, spread, source, reduce, include_self=include_self)


@exports("torch.scatter")
def scatter(
    op: Builder,
    x: Value,
    dim: int,
    index: Value,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str | None = None,
) -> Value:
    if 0 in index.shape:
        return x
    axis, index = axis_of(x, dim), op.cast(with_rank(op, index, 1), torch.int64)
    src = op.cast(value if src is None else src, x.dtype)
    if src.rank:
        larger = [other for other in range(index.rank) if src.shape[other] != index.shape[other]]
        src = sliced(op, src, {other: slice(op.size(index, other)) for other in larger}).declare(index.shape)
    return _scatter(op, x, axis, index, op.expand(src, op.sizes(index)), reduce and _REDUCTIONS[reduce])


@exports("torch.scatter_add")
def scatter_add(op: Builder, x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter(op, x, dim, index, src, reduce="add")


@exports("torch.scatter_reduce")
def scatter_reduce(
    op: Builder, x: Value, dim: int, index: Value, src: Value, reduce: str, *, include_self: bool = True
) -> Value:
    if not include_self:
        # Start from something that changes nothing: for an extreme, any of the values that go there.
        x = scatter(op, x, dim, index, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, src))
    result = scatter(op, x, dim, index, src, reduce=reduce)
    if reduce != "mean":
        return result
    counts = op.full(op.sizes(x), 1, x.dtype)
    counts = scatter(
        op, counts if include_self else scatter(op, counts, dim, index, 0), dim, index, 1, reduce="add"
    )
    return op.Div(result, counts) if x.dtype.is_floating_point else floor_divide(op, result, counts)


@exports("torch.masked_scatter")
def masked_scatter(op: Builder, x: Value, mask: Value, source: Value) -> Value:
    x, mask = broadcast_tensors(op, x, mask)
    flat, mask, source = (op.flat(y) for y in (x, mask, source))
    places = op.Squeeze(op.NonZero(mask), [0])
    return op.reshape(
        op.ScatterElements(flat, places, op.slice(source, 0, 0, op.size(places, 0))), op.sizes(x)
    )


@exports("torch.bincount")
def bincount(op: Builder, x: Value, weights: Value | None = None, minlength: Size = 0) -> Value:
    places, dtype = op.cast(x, torch.int64), op.result.dtype
    length = op.ReduceMax(op.Concat(op.Add(places, 1), op.vector([minlength]), axis=0), keepdims=0)
    return scatter(op, op.full([length], 0, dtype), 0, places, weights or 1, reduce="add")


@exports("torch.histc")
def histc(op: Builder, x: Value, bins: Size = 100, min: Operand = 0, max: Operand = 0) -> Value:
    values = op.flat(op.cast(x, torch.promote_types(x.dtype, torch.float32)))
    low, high = op.cast(min, values.dtype), op.cast(max, values.dtype)
    if isinstance(min, Value) or isinstance(max, Value) or min == max:
        # Without a range torch takes that of the data, and widens it if it is still a single point.
        is_point = op.Equal(low, high)
        low = op.Where(is_point, op.ReduceMin(values, keepdims=0), low)
        high = op.Where(is_point, op.ReduceMax(values, keepdims=0), high)
        margin = op.cast(op.Equal(low, high), values.dtype)
        low, high = op.Sub(low, margin), op.Add(high, margin)
    is_inside = op.And(op.GreaterOrEqual(values, low), op.LessOrEqual(values, high))
    places = op.Div(op.Mul(op.Sub(op.Where(is_inside, values, low), low), bins), op.Sub(high, low))
    places = op.extreme("Min", op.cast(places, torch.int64), op.cast(bins - 1, torch.int64))
    return scatter(op, op.full([bins], 0, values.dtype), 0, places, is_inside, reduce="add")
