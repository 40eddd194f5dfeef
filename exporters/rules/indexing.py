"""Reading by index: `x[...]` and the functions like it."""

from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.positions import leading_positions
from roundtrip.exporters.rules.shapes import axis_of, broadcast_tensors
from roundtrip.exporters.rules.subscripts import Subscript, take


@exports("operator.getitem")
def getitem(op: Builder, x: Value, index: Any) -> Value:
    subscript = Subscript(op, x, index)
    return subscript.pick(leading_positions(op, subscript.view(x)))


@exports("torch.select")
def select(op: Builder, x: Value, dim: int, index: Size) -> Value:
    return take(op, x, axis_of(x, dim), index)


@exports("torch.narrow", "torch.narrow_copy")
def narrow(op: Builder, x: Value, dim: int, start: Any, length: Size) -> Value:
    axis = axis_of(x, dim)
    if isinstance(start, int) and start >= 0:
        return op.slice(x, axis, start, start + length)
    return op.slice(op.slice(x, axis, start), axis, 0, length)


@exports("torch.index_select")
def index_select(op: Builder, x: Value, dim: int, index: Value) -> Value:
    return op.Gather(x, op.flat(index), axis=axis_of(x, dim))


@exports("torch.take")
def take_flat(op: Builder, x: Value, index: Value) -> Value:
    return take(op, op.flat(x), 0, index)


@exports("torch.gather")
def gather(op: Builder, x: Value, dim: int, index: Value) -> Value:
    axis = axis_of(x, dim)
    if 0 in index.shape:
        return op.full(op.sizes(index), 0, x.dtype)
    index = op.cast(index if index.rank else op.unsqueeze(index, 0), torch.int64)
    if op.has("GatherElements"):
        return op.reshape(op.GatherElements(x, index, axis=axis), op.sizes(index), op.result.shape)
    places = op.constant(0)
    for other in range(x.rank):
        along = op.unsqueeze(op.arange(op.size(index, other)), *range(1, x.rank - other))
        places = op.Add(op.Mul(places, op.size(x, other)), index if other == axis else along)
    return op.Gather(op.flat(x), places)


@exports("torch.take_along_dim")
def take_along_dim(op: Builder, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take_flat(op, x, op.flat(indices))
    axis = axis_of(x, dim)
    sizes = [op.size(indices if x.shape[other] == 1 else x, other) for other in range(x.rank)]
    x, indices = (op.expand(y, [*sizes[:axis], op.size(y, axis), *sizes[axis + 1 :]]) for y in (x, indices))
    return gather(op, x, axis, indices)


@exports("torch.nonzero", "torch.argwhere")
def nonzero(op: Builder, x: Value, *, as_tuple: bool = False) -> Any:
    found = op.NonZero(op.cast(x if x.rank else op.unsqueeze(x, 0), torch.bool))
    if as_tuple:
        return [op.Gather(found, axis) for axis in range(max(x.rank, 1))]
    return op.transpose(found if x.rank else op.slice(found, 0, 0, 0), 0, 1)


@exports("torch.masked_select")
def masked_select(op: Builder, x: Value, mask: Value) -> Value:
    x, mask = (op.flat(y) for y in broadcast_tensors(op, x, mask))
    return getitem(op, x, mask)
