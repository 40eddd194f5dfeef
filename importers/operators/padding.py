"""Operators that add a border to a tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.axes import at, is_literal
from roundtrip.importers.operators.casts import is_float8
from roundtrip.importers.operators.common import expect, whole
from roundtrip.importers.registry import imports

# The amounts before and after, by axis counted from the end.
Borders = dict[int, tuple[int, int]]

_TORCH_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@imports("Pad", since=2)
def pad(
    x: Tensor, pads: list[int], value: float | None, axes: list[int] | None = None, *, mode: str
) -> Tensor:
    expect("mode", mode, ("constant", *_TORCH_MODES))
    count = len(pads) // 2
    from_end = [axis % x.ndim - x.ndim for axis in axes] if axes is not None else range(-count, 0)
    borders = {
        axis: (before, after)
        for axis, before, after in zip(from_end, pads, pads[count:])
        if not (is_literal(before, 0) and is_literal(after, 0))
    }
    if not borders:
        return x
    if mode == "constant":
        return _pad_with_value(x, borders, value)
    # torch wants amounts for all axes but the first one or two.
    padded_axes = max(-min(borders), x.ndim - 2)
    if padded_axes <= min(3, x.ndim - 1) and _torch_can_copy(x, borders):
        return F.pad(x, _amounts(borders, padded_axes), _TORCH_MODES[mode])
    for axis, (before, after) in borders.items():
        x = _pad_with_copies(x, axis, before, after, mode)
    return x


def _amounts(borders: Borders, axes: int) -> tuple[int, ...]:
    return tuple(amount for axis in range(-1, -axes - 1, -1) for amount in borders.get(axis, (0, 0)))


def _pad_with_value(x: Tensor, borders: Borders, value: float | None) -> Tensor:
    amounts = _amounts(borders, -min(borders))
    if all(type(amount) is int for amount in amounts) and min(amounts) < 0 < max(amounts):
        # torch crops first, and so cannot crop into the new border.
        grown = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in borders.items()}
        return F.pad(_pad_with_value(x, grown, value), tuple(min(amount, 0) for amount in amounts))
    if not value:
        return F.pad(x, amounts)
    # `F.pad` passes its value as a double, which does not hold every 64-bit integer.
    return (
        F.pad(x, amounts, value=value)
        if x.dtype.is_floating_point
        else torch.constant_pad_nd(x, amounts, value)
    )


def _torch_can_copy(x: Tensor, borders: Borders) -> bool:
    fits = all(
        min(border) >= 0 and (type(x.shape[axis]) is not int or max(border) < x.shape[axis])
        for axis, border in borders.items()
    )
    filled = not any(is_literal(size, 0) for size in x.shape)
    return fits and filled and x.dtype.is_floating_point and not is_float8(x.dtype)


@whole
def _pad_with_copies(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    # A negative amount crops, and that comes first.
    if min(before, after) < 0:
        x = at(x, {axis: slice(max(-before, 0), after if after < 0 else None)})
    size = x.shape[axis]
    places = torch.arange(-max(before, 0), size + max(after, 0), device=x.device)
    if mode == "wrap":
        return x.index_select(axis, places % size)
    if mode == "reflect" and size > 1:
        return x.index_select(axis, size - 1 - (places % (2 * size - 2) - (size - 1)).abs())
    return x.index_select(axis, places.clamp(0, size - 1))
