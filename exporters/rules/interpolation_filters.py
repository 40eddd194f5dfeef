"""Interpolation filters: the weight of a pixel, from its distance to the point that is sampled."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from roundtrip.exporters.lower.builder import Builder, Value


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Builder, Value], Value]


def _triangle(op: Builder, distance: Value) -> Value:
    return op.Relu(op.Sub(1, op.Abs(distance)))


def _cubic(a: float, op: Builder, distance: Value) -> Value:
    # Each piece is 0 at the ends of its range, so clipping chooses between them.
    near, far = op.Clip(op.Abs(distance), 0, 1), op.Clip(op.Abs(distance), 1, 2)
    inner = _polynomial(op, near, a + 2, -(a + 3), 0, 1)
    return op.Add(inner, _polynomial(op, far, a, -5 * a, 8 * a, -4 * a))


def _lanczos(op: Builder, distance: Value) -> Value:
    angle = op.Mul(op.Clip(op.Abs(distance), 1e-9, 3), math.pi)
    third = op.Div(angle, 3)
    return op.Mul(op.Div(op.Sin(angle), angle), op.Div(op.Sin(third), third))


def _polynomial(op: Builder, x: Value, *coefficients: float) -> Value:
    total = op.cast(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = op.Add(op.Mul(total, x), coefficient)
    return total


LINEAR = Filter(1, _triangle)
CUBIC = Filter(2, partial(_cubic, -0.75))
# With antialiasing, torch follows Pillow.
SMOOTH_CUBIC = Filter(2, partial(_cubic, -0.5))
LANCZOS = Filter(3, _lanczos)
