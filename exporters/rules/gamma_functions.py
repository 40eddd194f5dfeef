"""The logarithm of the gamma function and its slope, which the densities of many distributions need."""

import math
from functools import reduce

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports

# Stirling's series is taken this far to the right, where its terms reach a double's precision.
_SHIFT = 12
_BERNOULLI_NUMBERS = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}


@exports("torch.lgamma", "torch.special.gammaln")
def lgamma(op: Builder, x: Value) -> Value:
    x = op.cast(x, torch.float64)
    z, passed = _shifted(op, x)
    series = op.Div(_series(op, z, [b / (n * (n - 1)) for n, b in _BERNOULLI_NUMBERS.items()]), z)
    leading = op.Add(op.Mul(op.Sub(z, 0.5), op.Sub(op.Log(z), 1)), (math.log(2 * math.pi) - 1) / 2)
    # Each factor is taken relative to `z`, so that their product cannot overflow.
    product = reduce(op.Mul, (op.Div(factor, z) for factor in passed))
    right = op.Sub(op.Add(leading, series), op.Add(op.Log(product), op.Mul(op.Log(z), _SHIFT)))
    left = op.Sub(op.Log(op.Div(math.pi, op.Abs(op.Sin(_angle(op, x))))), right)
    return op.Where(op.IsInf(x), math.inf, op.Where(op.Less(x, 0), left, right))


@exports("torch.digamma", "torch.special.digamma", "torch.special.psi")
def digamma(op: Builder, x: Value) -> Value:
    x = op.cast(x, torch.float64)
    z, passed = _shifted(op, x)
    series = op.Div(_series(op, z, [b / n for n, b in _BERNOULLI_NUMBERS.items()]), op.Mul(z, z))
    right = reduce(op.Sub, [op.Log(z), op.Div(0.5, z), series, *map(op.Reciprocal, passed)])
    sine = op.Sin(angle := _angle(op, x))
    left = op.Sub(right, op.Div(op.Mul(op.Sin(op.Add(angle, math.pi / 2)), math.pi), sine))
    return op.Where(op.Less(x, 0), op.Where(op.cast(sine, torch.bool), left, math.nan), right)


def _shifted(op: Builder, x: Value) -> tuple[Value, list[Value]]:
    """Where the series is taken, and the points on the way there. A negative `x` is reflected first."""
    start = op.Where(op.Less(x, 0), op.Sub(1, x), x)
    return op.Add(start, _SHIFT), [start, *(op.Add(start, step) for step in range(1, _SHIFT))]


def _series(op: Builder, z: Value, coefficients: list[float]) -> Value:
    """A polynomial in `1 / z ** 2`."""
    total = op.cast(coefficients[-1], torch.float64)
    for coefficient in coefficients[-2::-1]:
        total = op.Add(op.Div(total, op.Mul(z, z)), coefficient)
    return total


def _angle(op: Builder, x: Value) -> Value:
    """`pi * x` without its half turns, so that it is exactly 0 at the poles."""
    return op.Mul(op.Sub(x, op.Round(x)), math.pi)
