"""What the rules for images and other tensors laid out as (batch, channels, *space) have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, Size, Value
from roundtrip.exporters.lower.registry import Function, exports

# A setting for all spatial axes, or one for each.
Sizes = int | Sequence[int]


def exports_1d_to_3d(*patterns: str) -> Callable[[Function], Function]:
    """Like `exports`, for names like "F.max_pool{}d". The rule takes the number of spatial axes first."""

    def register(function: Function) -> Function:
        for axes in (1, 2, 3):
            exports(*[pattern.format(axes) for pattern in patterns])(partial(function, axes))
        return function

    return register


def per_axis(setting: Any, axes: int) -> list[Any]:
    items = list(setting) if isinstance(setting, list | tuple) else [setting]
    return items * axes if len(items) == 1 else items


def batched(op: Builder, x: Value, axes: int, function: Callable[[Value], Value]) -> Value:
    """Apply `function`, which needs the batch axis that torch lets a caller leave out."""
    return function(x) if x.rank == axes + 2 else op.Squeeze(function(op.unsqueeze(x, 0)), [0])


def trailing(op: Builder, x: Value, count: int) -> Value:
    """Add axes of size 1 at the end."""
    return op.unsqueeze(x, *range(x.rank, x.rank + count))


def whole(op: Builder, size: Any) -> Size:
    """A scaled size, rounded down."""
    if not isinstance(size, Value):
        return int(size)
    if isinstance(size, Number) and size.dtype == torch.int64:
        return size
    return Number(op, op.vector([size]), natural=True)
