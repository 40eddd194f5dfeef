"""Reading an image at computed points."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.interpolation_filters import CUBIC, LINEAR, Filter
from roundtrip.exporters.rules.spatial import trailing

# Moves coordinates on an axis of the given size.
Mapping = Callable[[Value, Size], Value]


@exports("F.grid_sample")
def grid_sample(
    op: Builder,
    x: Value,
    grid: Value,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Value:
    if op.opset >= (16 if x.rank == 4 else 20):
        name = mode.removeprefix("bi") if op.opset >= 20 else mode
        return op.GridSample(
            x, grid, mode=name, padding_mode=padding_mode, align_corners=int(bool(align_corners))
        )
    sizes = op.sizes(x)[2:]
    grid = op.cast(grid, torch.promote_types(grid.dtype, torch.float32))
    points = []
    for axis, size in enumerate(sizes):
        # The grid lists the last axis first.
        unit = op.Add(op.Gather(grid, len(sizes) - 1 - axis, axis=-1), 1)
        points.append(op.Div(op.Mul(unit, size - 1) if align_corners else op.Sub(op.Mul(unit, size), 1), 2))
    inward = partial(_inward, op, padding_mode, bool(align_corners))
    if mode == "bicubic":
        return sample(op, x, points, CUBIC, inward)
    return sample(op, x, list(map(inward, points, sizes)), LINEAR if mode == "bilinear" else None)


@exports("F.affine_grid")
def affine_grid(op: Builder, theta: Value, size: Sequence[Size], align_corners: bool | None = None) -> Value:
    axes = len(size) - 2
    theta = op.unsqueeze(theta, *range(1, axes + 1))
    grid = op.Gather(theta, axes, axis=-1)
    for column, count in enumerate(reversed(size[2:])):
        offsets = op.Sub(op.arange(count, theta.dtype), (count - 1) / 2)
        steps = op.Div(offsets, (op.greatest(count - 1, 1) if align_corners else count) / 2)
        grid = op.Add(grid, op.Mul(op.Gather(theta, column, axis=-1), trailing(op, steps, column + 1)))
    return grid


def sample(
    op: Builder,
    x: Value,
    points: list[Value],
    kernel: Filter | None,
    inward: Mapping | None = None,
) -> Value:
    """`x` at pixel coordinates, given for each spatial axis as (batch, ...). It is 0 beyond its edges."""
    batch, channels, *sizes = op.sizes(x)
    dtype, rank = points[0].dtype, points[0].rank
    rows = op.reshape(op.permute(x, [0, *range(2, x.rank), 1]), [op.product([batch, *sizes]), channels])
    taps = [_taps(op, point, size, kernel, inward) for point, size in zip(points, sizes)]
    terms = []
    for corner in itertools.product(*taps):
        row = trailing(op, op.arange(batch), rank - 1)
        for (position, _), size in zip(corner, sizes):
            row = op.Add(op.Mul(row, size), position)
        weight = reduce(op.Mul, [weight for _, weight in corner])
        terms.append(op.Mul(op.Gather(op.cast(rows, dtype), row), trailing(op, weight, 1)))
    return op.permute(reduce(op.Add, terms), [0, rank, *range(1, rank)])


def _taps(
    op: Builder, point: Value, size: Size, kernel: Filter | None, inward: Mapping | None
) -> list[tuple[Value, Value]]:
    """The pixels that count along one axis, with their weights."""
    offsets = range(1 - kernel.radius, 1 + kernel.radius) if kernel else [0]
    taps = []
    for offset in offsets:
        pixel = op.Add(op.Floor(point), offset) if kernel else op.Round(point)
        source = inward(pixel, size) if inward else pixel
        inside = op.cast(op.And(op.Greater(source, -1), op.Less(source, size)), point.dtype)
        weight = op.Mul(kernel.weight(op, op.Sub(pixel, point)), inside) if kernel else inside
        taps.append((op.cast(op.Mul(source, inside), torch.int64), weight))
    return taps


def _inward(op: Builder, padding_mode: str, align_corners: bool, point: Value, size: Size) -> Value:
    if padding_mode == "zeros":
        return point
    if padding_mode == "reflection":
        edge, span = (0, op.greatest(size - 1, 1)) if align_corners else (-0.5, size)
        shifted = op.Sub(point, edge)
        laps = op.Floor(op.Add(op.Div(shifted, 2 * span), 0.5))
        point = op.Add(op.Abs(op.Sub(shifted, op.Mul(laps, 2 * span))), edge)
    return op.extreme("Min", op.Relu(point), op.cast(size - 1, point.dtype))
