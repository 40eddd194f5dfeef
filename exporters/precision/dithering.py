"""Keeping what tuning has changed in weights that came from a quantised file.

Such weights lie close to the integers that they were, and tuning moves most by less than half a step.
Rounding to the nearest would take all of that back. Rounding at random keeps it on average, and leaves a
weight that has not moved as it was.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SAMPLE = 1 << 20


class Grid(NamedTuple):
    """How a quantiser will round a tensor. Zero is always one of the levels."""

    # The steps from zero to the largest magnitude if it is symmetric, and else from the least to the largest.
    steps: int
    symmetric: bool
    # Each slice along this axis has a scale, or the whole tensor has one.
    axis: int | None = None
    # If it is not zero, each run of this many values in a slice has a scale.
    block: int = 0


def dithered(values: NDArray[Any], grid: Grid) -> NDArray[Any]:
    """Values that are rounded already, if they lay near the grid. Others lose least by the usual rounding."""
    moved = values[None] if grid.axis is None else np.moveaxis(values, grid.axis, 0)
    rows = moved.reshape(len(moved), -1)
    length = rows.shape[1]
    if grid.block:
        rows = np.pad(rows, [(0, 0), (0, -length % grid.block)]).reshape(-1, grid.block)
    low, high = rows.min(1, keepdims=True, initial=0), rows.max(1, keepdims=True, initial=0)
    if grid.symmetric:
        low, high = np.minimum(low, -high), np.maximum(high, -low)
    step = np.maximum((high if grid.symmetric else high - low) / grid.steps, np.finfo(np.float32).tiny)
    # The extremes stay, since the scale follows from them.
    levels, inner = rows / step, (rows > low) & (rows < high)
    if not _is_near_integers(levels[inner][:_SAMPLE]):
        return values
    rounded = np.floor(levels + np.random.default_rng(0).random(rows.shape, np.float32)) * step
    rows = np.where(inner, rounded.clip(low, high), rows)
    moved = rows.reshape(len(moved), -1)[:, :length].reshape(moved.shape)
    return moved[0] if grid.axis is None else np.moveaxis(moved, 0, grid.axis)


def _is_near_integers(levels: NDArray[Any]) -> bool:
    # Weights crowd around zero in any case.
    levels = levels[np.abs(levels) > 1.5]
    # Adam's first step moves every weight equally far. A quarter of a step shows only in the second harmonic.
    waves = (abs(np.cos(2 * np.pi * harmonic * levels).mean()) for harmonic in (1, 2))
    return bool(levels.size) and max(waves) > 0.03 + 3 / levels.size**0.5
