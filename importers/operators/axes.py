"""Axes and sizes, for rules whose sizes may be proxies and whose rank may be unknown."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundtrip import budget, limits
from roundtrip.importers.registry import Untraceable

EVERYTHING = slice(None)


def is_literal(size: Any, number: int) -> bool:
    """Whether a size is this number for certain. A proxy never is."""
    return type(size) is int and size == number


def precompute(elements: int) -> None:
    """Call it before making a table in numpy. One that is too large for `load` is left to `forward`."""
    if not budget.try_spend(max(elements, 0)):
        raise Untraceable


def of_one_sign(axes: Sequence[int], x: Tensor, added: int = 0) -> list[int]:
    """Axes that all count from one end. Only a mix needs the rank, which is `x`'s plus `added`."""
    if any(abs(axis) > limits.MAX_RANK for axis in axes):
        raise ValueError(f"{list(axes)} are not axes")
    mixed = len({axis < 0 for axis in axes}) > 1
    return [axis % (x.ndim + added) for axis in axes] if mixed else list(axes)


def at(x: Tensor, indices: dict[int, Any]) -> Tensor:
    """Index some axes and leave the others whole: `at(x, {1: i})` is `x[:, i]`."""
    chosen = dict(zip(of_one_sign(list(indices), x), indices.values()))
    if not chosen:
        return x
    if min(chosen) < 0:
        return x[..., *[chosen.get(axis, EVERYTHING) for axis in range(min(chosen), 0)]]
    index = tuple(chosen.get(axis, EVERYTHING) for axis in range(max(chosen) + 1))
    return x[index if len(index) > 1 else index[0]]


def positions(x: Tensor, axis: int, rank: int) -> Tensor:
    """0, 1, 2, ... for each place on an axis of `x`, to broadcast with tensors of `rank` axes."""
    return torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (rank - axis - 1))
