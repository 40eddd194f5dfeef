"""Operators that read or write the elements which another tensor picks."""

import torch
from torch import Tensor

from roundtrip.importers.operators.axes import at, positions
from roundtrip.importers.operators.casts import is_float8
from roundtrip.importers.operators.common import as_type, expect, whole
from roundtrip.importers.operators.unsigned import ordered, selecting, signed, wrapping
from roundtrip.importers.registry import imports

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@imports("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return at(x, {axis: indices})


@imports("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _from_front(indices, x.shape[axis]))


@imports("GatherND")
@whole
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [positions(indices, axis, indices.ndim - 1) for axis in range(batch_dims)]
    return x[*batches, *_coordinates(indices)]


@imports("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    expect("reduction", reduction, ("none", *_REDUCTIONS))
    indices = _from_front(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "mean":
        # The sum must not overflow.
        wide = torch.float64 if x.dtype.is_floating_point else torch.int64
        return x.to(wide).scatter_reduce(axis, indices, updates.to(wide), "mean").to(x.dtype)

    def combine(x: Tensor, updates: Tensor) -> Tensor:
        return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])

    return (selecting if reduction in ("max", "min") else wrapping)(combine)(x, updates)


@imports("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    coordinates = _coordinates(indices)
    if reduction == "none" and coordinates:
        return wrapping(torch.index_put)(x, coordinates, updates)
    # Number the addressed slices, and scatter along that one axis.
    addressed = x.shape[: len(coordinates)]
    rows = torch.arange(addressed.numel(), device=x.device).view(addressed)
    picked = rows[coordinates].expand(indices.shape[:-1]).reshape(-1, 1)
    width = x.shape[len(coordinates) :].numel()
    flat, updates = x.reshape(rows.numel(), width), updates.reshape(picked.shape[0], width)
    y = scatter_elements(flat, picked.expand_as(updates), updates, axis=0, reduction=reduction)
    return y.reshape_as(x)


@imports("TensorScatter")
@whole
def update_cache(cache: Tensor, update: Tensor, starts: Tensor | None, *, axis: int, mode: str) -> Tensor:
    expect("mode", mode, ("linear", "circular"))
    places = positions(update, axis % cache.ndim, cache.ndim)
    if starts is not None:
        places = places + starts.view(-1, *[1] * (cache.ndim - 1))
    if mode == "circular":
        places = places % cache.shape[axis]
    if is_float8(cache.dtype):
        return cache.float().scatter(axis, places.expand_as(update), update.float()).to(cache.dtype)
    return cache.scatter(axis, places.expand_as(update), update)


@imports("ReverseSequence")
@whole
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    steps = positions(x, time_axis, x.ndim)
    lengths = lengths.view(-1, *[1] * (x.ndim - batch_axis - 1))
    return x.gather(time_axis, torch.where(steps < lengths, lengths - 1 - steps, steps).expand_as(x))


@imports("Compress")
@whole
def compress(x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    kept = condition.nonzero().flatten()
    return x.flatten()[kept] if axis is None else x.index_select(axis, kept)


@imports("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return signed(x).nonzero().t()


@imports("Trilu")
@wrapping
def triangle(x: Tensor, k: int | None, *, upper: int) -> Tensor:
    diagonal = 0 if k is None else k
    return x.triu(diagonal) if upper else x.tril(diagonal)


@imports("OneHot", since=11)
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int) -> Tensor:
    return _one_hot(_from_front(indices, depth), depth, values, axis)


@imports("OneHot")
def one_hot_of_naturals(indices: Tensor, depth: int, values: Tensor, *, axis: int) -> Tensor:
    # Before opset 11, a negative index is out of range and sets nothing.
    return _one_hot(as_type(indices, torch.int64), depth, values, axis)


def _one_hot(indices: Tensor, depth: int, values: Tensor, axis: int) -> Tensor:
    hot = indices.unsqueeze(-1) == torch.arange(depth, device=indices.device)
    return torch.where(hot if axis == -1 else hot.movedim(-1, axis), values[1], values[0])


@imports("TopK")
@whole
@selecting
def top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    # Any order suits `sorted=0`. One more than asked for shows whether the last place is tied.
    values, indices = x.topk(min(k + 1, x.shape[axis]), axis, bool(largest))
    if x.is_meta or (values.diff(dim=axis) == 0).any() or values.isinf().any():
        # Of equal values ONNX wants the first, which `topk` does not promise.
        values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


@imports("Unique")
@whole
def unique(x: Tensor, *, axis: int | None, sorted: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    along, x = (0, x.flatten()) if axis is None else (axis, x)
    inverse = _ranks(ordered(x.detach()).movedim(along, 0))
    counts = inverse.bincount()
    first = inverse.argsort(stable=True)[counts.cumsum(0) - counts]
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(along, first), first, inverse, counts


def _ranks(x: Tensor) -> Tensor:
    """For each slice along the first axis, its place among the distinct ones. NaNs are equal, and last."""
    if not x.numel():
        return x.new_zeros(len(x), dtype=torch.int64)
    known = ~x.isnan()
    ranks = torch.full_like(x, x.numel(), dtype=torch.int64)
    ranks[known] = x[known].unique(return_inverse=True)[1]
    inverse: Tensor = ranks.unique(return_inverse=True, dim=0 if x.ndim > 1 else None)[1]
    return inverse


def _from_front(indices: Tensor, size: int) -> Tensor:
    indices = as_type(indices, torch.int64)
    return torch.where(indices < 0, indices + size, indices)


def _coordinates(indices: Tensor) -> tuple[Tensor, ...]:
    return tuple(indices[..., axis] for axis in range(indices.shape[-1]))
