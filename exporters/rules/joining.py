"""Joining tensors and cutting them apart. No sequence is made: the number of pieces is fixed."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from roundtrip.exporters.lower.builder import END, Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.shapes import axis_of, meshgrid, with_rank


@exports("torch.cat", "torch.concat", "torch.concatenate")
def cat(op: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    # torch skips a tensor of shape (0,) whatever the rank of the others.
    parts = [x for x in tensors if x.shape != (0,) and x.shape[dim] != 0]
    parts = [op.cast(x, op.result.dtype) for x in parts or [max(tensors, key=lambda x: x.rank)]]
    return op.Concat(*parts, axis=dim) if len(parts) > 1 else parts[0]


@exports("torch.stack")
def stack(op: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat(op, [op.unsqueeze(x, dim) for x in tensors], dim)


@exports("torch.hstack")
def hstack(op: Builder, tensors: Sequence[Value]) -> Value:
    return cat(op, [with_rank(op, x, 1) for x in tensors], int(tensors[0].rank > 1))


@exports("torch.vstack", "torch.row_stack")
def vstack(op: Builder, tensors: Sequence[Value]) -> Value:
    return cat(op, [with_rank(op, x, 2) for x in tensors], 0)


@exports("torch.dstack")
def dstack(op: Builder, tensors: Sequence[Value]) -> Value:
    return cat(op, [with_rank(op, x, 3) for x in tensors], 2)


@exports("torch.column_stack")
def column_stack(op: Builder, tensors: Sequence[Value]) -> Value:
    return cat(op, [op.unsqueeze(x, *range(x.rank, 2)) for x in tensors], 1)


@exports("torch.cartesian_prod")
def cartesian_prod(op: Builder, *tensors: Value) -> Value:
    return stack(op, [op.flat(x) for x in meshgrid(op, tensors)], 1) if tensors[1:] else tensors[0]


@exports("torch.block_diag")
def block_diag(op: Builder, *tensors: Value) -> Value:
    blocks = [with_rank(op, x, 2) for x in tensors]

    def cell(row: int, column: int) -> Value:
        sizes = [op.size(blocks[row], 0), op.size(blocks[column], 1)]
        return blocks[row] if row == column else op.full(sizes, 0, op.result.dtype)

    places = range(len(blocks))
    return cat(op, [cat(op, [cell(row, column) for column in places], 1) for row in places])


@exports("torch.split_with_sizes")
def split_with_sizes(op: Builder, x: Value, split_sizes: Sequence[Any], dim: int = 0) -> list[Value]:
    if len(split_sizes) == 1:
        return [x]
    if op.opset >= 13 or not any(isinstance(size, Value) for size in split_sizes):
        return op.multi("Split", len(split_sizes), x, split_sizes, axis=dim)
    return _between(op, x, list(accumulate(split_sizes[:-1])), dim)


def _between(op: Builder, x: Value, cuts: Sequence[Any], dim: int) -> list[Value]:
    return [op.slice(x, axis_of(x, dim), start, stop) for start, stop in pairwise([0, *cuts, END])]


@exports("torch.split", "torch.unsafe_split")
def split(op: Builder, x: Value, split_size_or_sections: Any, dim: int = 0) -> list[Value]:
    size = split_size_or_sections
    if isinstance(size, list | tuple):
        return split_with_sizes(op, x, size, dim)
    whole = len(op.result) - 1
    return split_with_sizes(op, x, [*[size] * whole, op.size(x, dim) - size * whole], dim)


@exports("Tensor.split")
def split_method(op: Builder, x: Value, split_size: Any, dim: int = 0) -> list[Value]:
    return split(op, x, split_size, dim)


@exports("torch.chunk", "torch.unsafe_chunk")
def chunk(op: Builder, x: Value, chunks: Size, dim: int = 0) -> list[Value]:
    size = (op.size(x, dim) + (chunks - 1)) // chunks
    if isinstance(size, int) or chunks in (1, 2):
        return split(op, x, size, dim)
    # At some sizes torch returns fewer pieces. The last ones are then empty.
    return _between(op, x, [size * index for index in range(1, len(op.result))], dim)


@exports("torch.tensor_split")
def tensor_split(op: Builder, x: Value, indices_or_sections: Any, dim: int = 0) -> list[Value]:
    cuts, count = indices_or_sections, len(op.result)
    if isinstance(cuts, Value) and cuts.rank:
        cuts = [op.Gather(cuts, [index]) for index in range(count - 1)]
    elif not isinstance(cuts, list | tuple):
        size: Size = op.size(x, dim)
        cuts = [size // count * index + op.least(size % count, index) for index in range(1, count)]
    return _between(op, x, cuts, dim)


def _split_along(axis: int, op: Builder, x: Value, indices_or_sections: Any) -> list[Value]:
    return tensor_split(op, x, indices_or_sections, min(axis, x.rank - 1))


for _axis, _target in enumerate(("torch.vsplit", "torch.hsplit", "torch.dsplit")):
    exports(_target)(partial(_split_along, _axis))


@exports("torch.unbind")
def unbind(op: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [op.Gather(x, index, axis=dim) for index in range(len(op.result))]


@exports("torch.diff")
def diff(
    op: Builder,
    x: Value,
    n: int = 1,
    dim: int = -1,
    prepend: Value | None = None,
    append: Value | None = None,
) -> Value:
    x = cat(op, [part for part in (prepend, x, append) if part], dim) if n else x
    for _ in range(n):
        later, earlier = op.slice(x, axis_of(x, dim), 1), op.slice(x, axis_of(x, dim), 0, -1)
        x = op.Sub(later, earlier)
    return x
