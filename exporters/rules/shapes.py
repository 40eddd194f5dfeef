"""Views and other calls that only rearrange elements."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from roundtrip.exporters.lower.builder import END, Builder, NoAxes, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.onnx.dtypes import ONNX_DTYPES

Axes = int | Sequence[int]


def listed(spread: Sequence[Any], keyword: Any = None) -> list[Any]:
    """torch takes `f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))` alike."""
    items = spread if keyword is None else [keyword]
    return list(items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items)


def axis_of(x: Value, dim: int) -> int:
    if x.rank == 0:
        raise NoAxes("its rule takes no tensor without axes")
    return dim % x.rank


@exports("Tensor.view", "torch.view_copy", "torch.reshape")
def reshape(op: Builder, x: Value, *sizes: Any, shape: Any = None, size: Any = None) -> Value:
    target = listed(sizes, size if shape is None else shape)
    if target and isinstance(target[0], torch.dtype):
        return x if target[0] == x.dtype else _bit_cast(op, x, target[0])
    return op.reshape(x, target, op.result.shape)


def _bit_cast(op: Builder, x: Value, dtype: torch.dtype) -> Value:
    if dtype.itemsize != x.dtype.itemsize:
        raise NotImplementedError("ONNX cannot view a tensor as a dtype of another width")
    if dtype.is_floating_point or x.dtype.is_floating_point:
        return op.BitCast(x, to=ONNX_DTYPES[dtype])
    return op.cast(x, dtype)


@exports("Tensor.view_as", "Tensor.reshape_as")
def reshape_as(op: Builder, x: Value, other: Value) -> Value:
    return op.reshape(x, op.sizes(other))


@exports("torch.flatten", "torch.ravel")
def flatten(op: Builder, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, stop = start_dim % max(x.rank, 1), end_dim % max(x.rank, 1) + 1
    if (start, stop) == (1, x.rank) and x.rank > 2:
        return op.Flatten(x, axis=1)
    sizes = op.sizes(x)
    return op.reshape(x, [*sizes[:start], op.product(sizes[start:stop]), *sizes[stop:]], op.result.shape)


@exports("torch.unflatten")
def unflatten(op: Builder, x: Value, dim: int, sizes: Sequence[Size]) -> Value:
    axis, old = axis_of(x, dim), op.sizes(x)
    known = op.product([size for size in sizes if size != -1])
    new = [old[axis] // known if size == -1 else size for size in sizes]
    return op.reshape(x, [*old[:axis], *new, *old[axis + 1 :]], op.result.shape)


@exports("torch.squeeze")
def squeeze(op: Builder, x: Value, *dims: Any, dim: Axes | None = None) -> Value:
    asked = listed(dims, dim)
    if not dims and dim is None:
        if any(type(size) is not int for size in x.shape):
            # Which axes go is known only when the model runs.
            result = op.Squeeze(x).declare(op.result.shape)
            result.loose = True
            return result
        asked = list(range(x.rank))
    if x.rank and any(x.shape[axis] in op.axes for axis in asked):
        return _squeeze_if_one(op, x, {axis % x.rank for axis in asked})
    axes = sorted({axis % x.rank for axis in asked if x.rank and x.shape[axis] == 1})
    return op.Squeeze(x, axes) if axes else x


def _squeeze_if_one(op: Builder, x: Value, axes: set[int]) -> Value:
    """ONNX's Squeeze fails on a longer axis, where torch leaves it in place."""
    sizes = op.Shape(x)
    goes = op.Equal(sizes, [1 if axis in axes else -1 for axis in range(x.rank)])
    result = op.Reshape(x, op.Compress(sizes, op.Not(goes), axis=0)).declare(op.result.shape)
    result.loose = True
    return result


@exports("torch.unsqueeze")
def unsqueeze(op: Builder, x: Value, dim: int) -> Value:
    return op.unsqueeze(x, dim)


@exports("torch.atleast_1d", "torch.atleast_2d", "torch.atleast_3d")
def at_least(op: Builder, *tensors: Any) -> list[Value]:
    return [with_rank(op, x, len(y.shape)) for x, y in zip(listed(tensors), listed([op.result]))]


def with_rank(op: Builder, x: Value, rank: int) -> Value:
    """As `torch.atleast_1d` to `atleast_3d` do."""
    x = op.unsqueeze(x, *range(min(rank, 2) - x.rank))
    return op.unsqueeze(x, *range(x.rank, rank))


@exports("torch.permute")
def permute(op: Builder, x: Value, *order: Any, dims: Axes | None = None) -> Value:
    return op.permute(x, listed(order, dims))


@exports("torch.transpose", "torch.swapaxes", "torch.swapdims")
def transpose(op: Builder, x: Value, dim0: int, dim1: int) -> Value:
    return op.transpose(x, dim0, dim1)


@exports("torch.t", "Tensor.T", "Tensor.H")
def reverse_axes(op: Builder, x: Value) -> Value:
    return op.permute(x, range(x.rank)[::-1])


@exports("Tensor.mT", "Tensor.mH", "torch.adjoint")
def transpose_matrices(op: Builder, x: Value) -> Value:
    return op.transpose(x, -2, -1)


@exports("torch.movedim", "torch.moveaxis")
def movedim(op: Builder, x: Value, source: Axes, destination: Axes) -> Value:
    moved = {axis_of(x, to): axis_of(x, axis) for axis, to in zip(listed([source]), listed([destination]))}
    rest = (axis for axis in range(x.rank) if axis not in moved.values())
    return op.permute(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.rank)])


@exports("Tensor.expand", "torch.expand_copy", "torch.broadcast_to")
def expand(op: Builder, x: Value, *sizes: Any, size: Any = None, implicit: bool = False) -> Value:
    target = listed(sizes, size)
    return op.expand(x, [op.size(x, i - len(target)) if n == -1 else n for i, n in enumerate(target)])


@exports("Tensor.expand_as")
def expand_as(op: Builder, x: Value, other: Value) -> Value:
    return op.expand(x, op.sizes(other))


@exports("torch.broadcast_tensors")
def broadcast_tensors(op: Builder, *tensors: Value) -> list[Value]:
    rank = max(x.rank for x in tensors)
    sizes = [broadcast_size(op, [x for x in tensors if x.rank >= -axis], axis) for axis in range(-rank, 0)]
    return [op.expand(x, sizes) for x in tensors]


def broadcast_size(op: Builder, tensors: Sequence[Value], axis: int) -> Size:
    sizes = {x.shape[axis]: op.size(x, axis) for x in tensors if x.shape[axis] != 1}.values()
    if not sizes or any(isinstance(size, int) for size in sizes):
        return next((size for size in sizes if isinstance(size, int)), 1)
    # Of two different dynamic sizes, either may be 1. The other may then be 0.
    return reduce(lambda a, b: op.greatest(a, b) * op.least(op.least(a, b), 1), sizes)


@exports("torch.meshgrid")
def meshgrid(op: Builder, *tensors: Any, indexing: str | None = None) -> list[Value]:
    lines = listed(tensors)
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    sizes = [op.numel(lines[axis]) for axis in axes]
    columns = [op.reshape(x, [op.numel(x), *[1] * (len(lines) - axis - 1)]) for x, axis in zip(lines, axes)]
    return [op.expand(column, sizes) for column in columns]


@exports("Tensor.repeat", "torch.tile")
def repeat(op: Builder, x: Value, *counts: Any, repeats: Any = None, dims: Any = None) -> Value:
    times = listed(counts, dims if repeats is None else repeats)
    x = op.unsqueeze(x, *range(len(times) - x.rank))
    return x if all(count == 1 for count in times) else op.Tile(x, [1] * (x.rank - len(times)) + times)


@exports("torch.repeat_interleave")
def repeat_interleave(
    op: Builder, x: Value, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Value:
    if repeats is None:
        x, repeats = op.cast(op.arange(op.numel(x)), x.dtype), x
    x = op.flat(x) if dim is None else x
    axis, sizes = axis_of(x, dim or 0), op.sizes(x)
    if type(repeats) is Value:
        ends = op.CumSum(op.expand(op.cast(repeats, torch.int64), [sizes[axis]]), 0)
        places = op.unsqueeze(op.Range(0, op.Gather(ends, -1), 1), 1)
        sources = op.ReduceSum(op.cast(op.GreaterOrEqual(places, ends), torch.int64), axes=[1], keepdims=0)
        return op.Gather(x, sources, axis=axis)
    before, after = sizes[:axis], sizes[axis + 1 :]
    spread = op.expand(op.unsqueeze(x, axis + 1), [*before, sizes[axis], repeats, *after])
    return op.reshape(spread, [*before, sizes[axis] * repeats, *after], op.result.shape)


@exports("torch.flip")
def flip(op: Builder, x: Value, *axes: Any, dims: Axes | None = None) -> Value:
    flipped = [axis for axis in listed(axes, dims) if x.rank and x.shape[axis] not in (0, 1)]
    if op.opset >= 10 and flipped:
        count = len(flipped)
        return op.Slice(x, [-1] * count, [-END] * count, [axis % x.rank for axis in flipped], [-1] * count)
    for axis in flipped:
        x = op.Gather(x, op.Sub(op.size(x, axis) - 1, op.arange(op.size(x, axis))), axis=axis)
    return x


@exports("torch.fliplr")
def fliplr(op: Builder, x: Value) -> Value:
    return flip(op, x, 1)


@exports("torch.flipud")
def flipud(op: Builder, x: Value) -> Value:
    return flip(op, x, 0)


@exports("torch.rot90")
def rot90(op: Builder, x: Value, k: int = 1, dims: Sequence[int] = (0, 1)) -> Value:
    flipped = flip(op, x, [[], dims[1:], dims, dims[:1]][k % 4])
    return op.transpose(flipped, *dims) if k % 2 else flipped


@exports("torch.roll")
def roll(op: Builder, x: Value, shifts: Any, dims: Axes | None = None) -> Value:
    if dims is None or not listed([dims]):
        return op.reshape(roll(op, op.flat(x), shifts, 0), op.sizes(x))
    for shift, axis in zip(listed([shifts]), listed([dims])):
        size = op.size(x, axis)
        if size != 0 and (cut := -op.number(shift) % size) != 0:
            x = op.Concat(op.slice(x, axis, cut), op.slice(x, axis, 0, cut), axis=axis)
    return x


@exports("Tensor.unfold", "torch.unfold_copy")
def unfold(op: Builder, x: Value, dimension: int, size: Size, step: Size) -> Value:
    axis = axis_of(x, dimension)
    starts = op.Mul(op.arange((op.size(x, axis) - size) // step + 1), step)
    windows = op.Gather(x, op.Add(op.unsqueeze(starts, 1), op.arange(size)), axis=axis)
    return movedim(op, windows, axis + 1, -1)


@exports("torch.as_strided", "Tensor.as_strided")
def as_strided(
    op: Builder, x: Value, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
) -> Value:
    """The tracer has made sure that `x` is contiguous and fills its storage."""
    places = op.cast(storage_offset or 0, torch.int64)
    for count, step in zip(size, stride):
        places = op.Add(op.unsqueeze(places, -1), op.Mul(op.arange(count), step))
    return op.Gather(op.flat(x), places)


@exports("torch.diagonal")
def diagonal(op: Builder, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = movedim(op, x, [dim1, dim2], [-2, -1])
    *rest, rows, columns = op.sizes(x)
    count = op.greatest(op.least(rows - max(-offset, 0), columns - max(offset, 0)), 0)
    places = op.Add(op.Mul(op.arange(count), columns + 1), offset if offset >= 0 else columns * -offset)
    return op.Gather(op.reshape(x, [*rest, rows * columns]), places, axis=len(rest))


@exports("torch.linalg.diagonal")
def linalg_diagonal(op: Builder, x: Value, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    return diagonal(op, x, offset, dim1, dim2)


@exports("torch.diag_embed")
def diag_embed(op: Builder, x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    margins = [op.full([*op.sizes(x)[:-1], abs(offset)], 0, x.dtype)] if offset else []
    rows = op.Concat(*([x, *margins] if offset > 0 else [*margins, x]), axis=-1) if offset else x
    places = op.arange(op.size(x, -1) + abs(offset))
    on_diagonal = op.Equal(op.unsqueeze(op.Add(places, offset), 1), places)
    return movedim(op, op.Where(on_diagonal, op.unsqueeze(rows, -1), 0), [-2, -1], [dim1, dim2])


@exports("torch.diagflat")
def diagflat(op: Builder, x: Value, offset: int = 0) -> Value:
    return diag_embed(op, op.flat(x), offset)


@exports("torch.diag")
def diag(op: Builder, x: Value, diagonal: int = 0) -> Value:
    return diag_embed(op, x, diagonal) if x.rank == 1 else linalg_diagonal(op, x, offset=diagonal)
