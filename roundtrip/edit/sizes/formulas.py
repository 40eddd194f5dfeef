"""Recognising the formula behind a constant that lies along changed axes, and writing it for any size."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from roundtrip.edit.sizes.expression import Op, Size

# How much longer than its table a cosine is continued when only its own values tell its frequency.
_MOST_GROWTH = 8


@dataclass
class GridBlock:
    """A constant, or a piece of one, in which each changed axis is an axis of its own."""

    data: Tensor
    axes: tuple[Size, ...]
    # Rounding errors, as a share of the values.
    slack: float
    # For an affine one: its step along each changed axis.
    slopes: dict[int, Tensor] = field(default_factory=dict)

    @property
    def changed(self) -> list[int]:
        return [axis for axis, size in enumerate(self.axes) if size.varies]

    @property
    def base(self) -> Tensor:
        return self.line(None)

    @property
    def is_flat(self) -> Tensor:
        """Which entries of an affine block have no slope along any axis."""
        return torch.stack([slope == 0 for slope in self.slopes.values()]).all(0)

    def line(self, along: int | None) -> Tensor:
        """The entries that are first on each other changed axis."""
        return self.data[
            tuple(slice(1 if s.varies and a != along else None) for a, s in enumerate(self.axes))
        ]

    def near(self, a: Tensor, b: Any) -> Tensor:
        scale = float(self.data.nan_to_num(0, 0, 0).abs().max())
        return torch.isclose(a, torch.as_tensor(b, dtype=a.dtype), rtol=0, atol=self.slack * scale)

    def equals(self, other: Tensor) -> bool:
        return bool(self.near(self.data, other).all())

    def old_steps(self, axis: int) -> Tensor:
        return torch.arange(self.axes[axis].old, dtype=torch.float64).view(self._along(axis))

    def steps(self, axis: int) -> Op:
        return Op("Tensor.view", Op("torch.arange", self.axes[axis]), self._along(axis))

    def expanded(self, entries: Any) -> Op:
        return Op("Tensor.expand", entries, [size if size.varies else -1 for size in self.axes])

    def _along(self, axis: int) -> list[int]:
        return [-1 if other == axis else 1 for other in range(len(self.axes))]


def find_slopes(block: GridBlock, like: GridBlock | None) -> bool:
    """Whether it is affine. An axis of one cell shows no slope, and takes that of the level before."""
    base, slopes = block.base, {}
    fitted = base
    for order, axis in enumerate(block.changed):
        count = block.axes[axis].old
        slope = torch.zeros_like(base)
        if count > 1:
            last = block.line(axis).narrow(axis, count - 1, 1)
            slope = torch.where(block.near(last, base), 0, (last - base) / (count - 1))
        elif like is not None:
            other = like.slopes[like.changed[order]]
            if not bool(((other == 0) | (other == 1) | (like.base != 0)).all()):
                return False
            index = tuple(slice(None if a == b else 1) for a, b in zip(base.shape, other.shape))
            other, start = other[index], like.base[index]
            slope = torch.where(start == 0, other, other * base / start)
        slopes[axis] = slope
        fitted = fitted + slope * block.old_steps(axis)
    moving = sum((slope != 0).int() for slope in slopes.values())
    is_blind = like is None and any(block.axes[axis].old == 1 for axis in slopes)
    # An entry that rises along two axes is a flat index, whose slope is itself a size.
    if not block.equals(fitted) or bool((torch.as_tensor(moving) > (0 if is_blind else 1)).any()):
        return False
    block.slopes = slopes
    return True


def units(block: GridBlock, axis: int, picture: tuple[Size, ...]) -> list[tuple[str, Any]]:
    """What the slope along an axis may be a step in, likeliest first, and the factor by which it changes."""
    size, moves = block.axes[axis], block.slopes[axis] != 0
    slope, base = block.slopes[axis][moves], block.base[moves]
    if not slope.numel():
        return [("cells", 1)]

    def among(values: Tensor, *choices: float) -> bool:
        return bool(sum(torch.isclose(values, values.new_tensor(c), 2e-3, 1e-4) for c in choices).all())  # type: ignore[union-attr]

    found: list[tuple[str, Any]] = []
    strides = [side.old / size.old for side in picture if side.at == (size * (side.old // size.old)).at]
    if size.old > 1 and among(base, -1) and among(slope * (size.old - 1), 2):
        return [("span", (size.old - 1) / (size - 1))] if min(size.at) > 1 else []
    starts_at_edge = among(base / slope, 0, 0.5, -0.5, 1, 2) and bool((slope > 0).all())
    is_stride = bool(strides) and among(slope, *strides)
    if (starts_at_edge and among(slope, 1)) or (is_stride and (starts_at_edge or strides[0] > 1)):
        found.append(("cells", 1))
    spans_unit = among(slope * size.old, 1) and among(base / slope, 0, 0.5, 1)
    if spans_unit or (among(slope * size.old, 2) and among((base + 1) / slope, 0, 0.5)):
        # One cell that spans the picture starts at the same place in either unit.
        found.append(("share", size.old / size))
    if not found and among(base, 0) and among(slope * (size.old - 1), 1) and min(size.at) > 1:
        found.append(("span", (size.old - 1) / (size - 1)))
    if starts_at_edge and not picture and not among(slope, 1):
        found += [("cells", 1), ("share", size.old / size)] if not found else [("cells", 1)]
    return found


def affine(block: GridBlock, chosen: dict[int, tuple[str, Any]], rest: Any = 1) -> Op:
    """`rest` scales the entries that rise along no axis."""
    base, flat = block.base, block.is_flat
    if bool(flat.all()):
        return block.expanded(base if rest == 1 else Op("Tensor.mul", base, rest))
    found: Any = base * flat if rest == 1 else Op("Tensor.mul", base * flat, rest)
    for axis, (unit, factor) in chosen.items():
        slope = block.slopes[axis]
        moves = slope != 0
        # What stays in place when the cells shrink: the picture's edge, or the first point.
        origin = base * moves if unit != "share" else -(moves & (base < 0)).double()
        ramp = Op("Tensor.add", Op("Tensor.mul", slope, block.steps(axis)), base * moves - origin)
        found = Op("Tensor.add", found, Op("Tensor.add", Op("Tensor.mul", ramp, factor), origin))
    return block.expanded(found)


def triangular(block: GridBlock) -> Op | None:
    """A mask that only asks which of two positions comes first."""
    if len(block.changed) != 2:
        return None
    rows, columns = block.changed
    if block.axes[rows].at != block.axes[columns].at or block.axes[rows].old < 2:
        return None
    below, above = (block.line(axis).narrow(axis, 1, 1) for axis in (rows, columns))
    i, j = block.old_steps(rows), block.old_steps(columns)
    if not torch.equal(block.data, torch.where(i > j, below, torch.where(i == j, block.base, above))):
        return None
    steps = block.steps(rows), block.steps(columns)
    rest = Op("torch.where", Op("Tensor.eq", *steps), block.base, above)
    return Op("torch.where", Op("Tensor.gt", *steps), below, rest)


def sinusoidal(block: GridBlock) -> Op | None:
    """Position encodings: each channel is the sine or cosine of a multiple of one position."""
    base = block.base
    is_cosine = block.near(base, 1)
    if not bool((is_cosine | block.near(base, 0)).all()):
        return None
    angles: Any = None
    fitted = torch.zeros_like(base)
    for axis in block.changed:
        size, line = block.axes[axis], block.line(axis)
        if size.old < 3:
            return None
        second, steps = line.narrow(axis, 1, 1).clamp(-1, 1), block.old_steps(axis)
        rate = torch.where(is_cosine, second.acos(), second.asin())
        sines = rate[~is_cosine].abs().unique()
        if sines.count_nonzero():
            # A slow cosine is flat at first, so its sine tells the frequency far better.
            options = torch.cat([sines, sines.new_zeros(1)]).view(-1, *[1] * line.ndim)
            errors = ((options * steps).cos() - line).abs().sum(axis + 1, keepdim=True)
            is_told = errors.amax(0) - errors.amin(0) > 0
            is_clear = (errors <= errors.amin(0) + block.slack / 64).sum(0) == 1
            rate = torch.where(is_cosine & is_told, options.flatten()[errors.argmin(0)], rate)
            is_sure = bool((is_clear | ~is_cosine).all())
        else:
            last = line.narrow(axis, size.old - 1, 1).clamp(-1, 1).acos() / (size.old - 1)
            rate, is_sure = torch.where(rate * size.old < 2, last, rate), False
        if not is_sure and (size.formula or size.new > _MOST_GROWTH * size.old):
            return None
        # A wave that fits the axis a whole number of times is made from its length.
        turns = rate.abs().max() * torch.tensor([size.old, size.old - 1]) / torch.pi
        if bool(((turns - turns.round()).abs() < 1e-3).logical_and(turns > 0.5).any()):
            return None
        if bool(torch.isclose(turns * torch.pi, turns.new_ones(())).any()):
            return None
        fitted = fitted + rate * steps
        term = Op("Tensor.mul", rate, block.steps(axis))
        angles = term if angles is None else Op("Tensor.add", angles, term)
    if not torch.allclose(
        block.data, torch.where(is_cosine, fitted.cos(), fitted.sin()), 0, 16 * block.slack
    ):
        return None
    waves = Op("torch.where", is_cosine, Op("Tensor.cos", angles), Op("Tensor.sin", angles))
    return block.expanded(waves)


def looks_learnt(block: GridBlock) -> bool:
    """A formula leaves entries that repeat along an axis, or that change smoothly."""
    gaps = (block.data.diff(dim=axis) for axis in block.changed if block.axes[axis].old > 1)
    return not any(float(block.near(gap, 0).double().mean()) > 0.2 for gap in gaps)
