"""Operators that rearrange, join and cut tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from roundtrip.errors import CallError, UnsupportedError
from roundtrip.importers.operators.axes import at, is_literal, of_one_sign
from roundtrip.importers.operators.common import whole
from roundtrip.importers.registry import imports

# Producers write the largest int32 or int64 for "to the end".
_TO_THE_END = 2**31 - 1


@imports("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(list(x.shape[start:end]), dtype=torch.int64, device=x.device)


@imports("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(math.prod(x.shape), device=x.device)


@imports("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    sizes = [
        x.shape[axis] if is_literal(size, 0) and not allowzero else size for axis, size in enumerate(shape)
    ]
    return x.reshape(*sizes) if sizes else x.reshape(())


@imports("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis + x.ndim if axis < 0 else axis
    if axis == 0:
        return x.reshape(1, -1)
    if axis == x.ndim:
        return x.reshape(-1, 1)
    return x.flatten(1) if axis == 1 else x.flatten(axis).flatten(0, axis - 1)


@imports("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None) -> Tensor:
    if axes and all(is_literal(x.shape[axis], 1) for axis in axes):
        return x.squeeze(*axes)
    return _checked_squeeze(x, axes) if axes else x.squeeze()


@whole
def _checked_squeeze(x: Tensor, axes: list[int]) -> Tensor:
    """torch would leave a longer axis in place, and so would a model that is saved at a guessed size."""
    if any(x.shape[axis] != 1 for axis in axes):
        raise CallError(
            f"the model drops the axes {axes} of a tensor of shape {tuple(x.shape)}. Check the inputs' sizes."
        )
    return x.squeeze(*axes)


@imports("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    # The axes are the result's, so work inwards from the end that they count from.
    for axis in sorted(of_one_sign(axes, x, len(axes)), key=abs):
        x = x.unsqueeze(axis)
    return x


@imports("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None) -> Tensor:
    order = list(reversed(range(x.ndim))) if perm is None else perm
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if not moved:
        return x
    return x.transpose(*moved) if len(moved) == 2 else x.permute(*order)


@imports("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    # Unlike torch's, this broadcasts both ways: a 1 in `shape` keeps the input's size.
    wanted = [1] * (x.ndim - len(shape)) + shape
    new = len(wanted) - x.ndim
    sizes = wanted[:new] + [_expanded(old, size) for old, size in zip(x.shape, wanted[new:])]
    return x.expand(*sizes) if sizes else x


def _expanded(old: int, wanted: int) -> int:
    # Sizes compare to a plain True only if they are equal for certain.
    if is_literal(wanted, 1) or (old == wanted) is True or (type(old) is int and old != 1):
        return -1
    return wanted if is_literal(old, 1) or wanted != 1 else -1


@imports("Tile", since=6)
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(*repeats) if repeats else x


@imports("Concat")
def concatenate(*inputs: Tensor, axis: int = 1) -> Tensor:
    return torch.cat(list(inputs), axis) if inputs[1:] else inputs[0]


@imports("Split", since=2)
def split_up(
    x: Tensor, split: list[int] | None, *, axis: int, outputs: int, num_outputs: int | None
) -> tuple[Tensor, ...]:
    if num_outputs not in (None, outputs):
        raise UnsupportedError(f"Split has num_outputs={num_outputs}, but {outputs} outputs.")
    if outputs == 1:
        return (x,)
    if split:
        return tuple(x.split(split, axis))
    size = x.shape[axis]
    if type(size) is int and size % outputs:
        # `chunk` would leave out empty parts at the end.
        step = -(-size // outputs)
        return tuple(x.split([max(0, min(step, size - step * part)) for part in range(outputs)], axis))
    return tuple(x.chunk(outputs, axis))


@imports("Slice")
def slice_of(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None, steps: list[int] | None = None
) -> Tensor:
    slices = {}
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        if step < 0:
            # torch only steps forwards. ONNX moves a start before the first element onto that element.
            x = x.flip(axis)
            start = min(-1 - start, x.shape[axis] - 1) if start < -1 else -1 - start
            end, step = -1 - end, -step
        if (part := _tidy_slice(start, end, step)) is not None:
            slices[axis] = part
    return at(x, slices)


def _tidy_slice(start: int, end: int, step: int) -> Any:
    """The slice as a person would write it, or None if it takes everything."""
    parts = (
        None if is_literal(start, 0) else start,
        None if type(end) is int and end >= _TO_THE_END else end,
        None if step == 1 else min(step, _TO_THE_END),
    )
    return None if all(part is None for part in parts) else slice(*parts)
