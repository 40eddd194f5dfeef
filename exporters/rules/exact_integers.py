"""Exact forms of the operators that would take integers through doubles, in onnxruntime or at an old opset.

The builder puts them in by itself. Each returns None where the operator is exact as it is.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.registry import Function
from roundtrip.onnx.integer_ranges import EXACT_IN_DOUBLES, LARGEST_SIZE, magnitude, rounds_in_doubles

# Doubles add up 2**31 digits of this base exactly, and three of them make an int64.
_BASE = 2**22


def on_integers(operator: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        Builder.for_integers[operator] = function
        return function

    return register


def halves(op: Builder, x: Value, base: int) -> tuple[Value, Value]:
    """The truncated quotient and its remainder, whose lexicographic order is that of `x`."""
    high = op.Div(x, base)
    return high, op.Sub(x, op.Mul(high, base))


def wrapped(number: int) -> int:
    """As an int64 that has overflowed."""
    return (number + 2**63) % 2**64 - 2**63


def _axes(x: Value, axes: Any, noop_with_empty_axes: int) -> list[int]:
    """Those of a reduction, last first."""
    if isinstance(axes, Value):
        if axes.constant is None:
            raise NotImplementedError("an exact reduction of integers needs fixed axes")
        axes = axes.constant.flatten().tolist()
    every = () if noop_with_empty_axes else range(x.rank)
    return sorted((axis % x.rank for axis in axes or every), reverse=True)


def _count(x: Value, axes: list[int]) -> int:
    """The most elements that go into one result."""
    dims = [x.shape[axis] for axis in axes]
    return math.prod(dims) if all(type(dim) is int for dim in dims) else LARGEST_SIZE


def _by_axis(op: Builder, along: Callable[..., Value], x: Value, axes: list[int], keepdims: int) -> Value:
    result = along(op, op.flat(x), 0) if len(axes) == x.rank else reduce(partial(along, op), axes, x)
    return op.unsqueeze(result, *sorted(axes)) if keepdims else result


@on_integers("ReduceSum")
def total(
    op: Builder, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value | None:
    summed = _axes(x, axes, noop_with_empty_axes)
    if not summed or x.dtype != torch.int64 or magnitude(x) * _count(x, summed) < EXACT_IN_DOUBLES:
        return None
    if op.has("CumSum") and not x.loose:
        return _by_axis(op, _sum_along, x, summed, keepdims)
    rest, low = halves(op, x, _BASE)
    sums = [
        op.cast(op.ReduceSum(op.cast(digits, torch.float64), axes=axes, keepdims=keepdims), x.dtype)
        for digits in (*halves(op, rest, _BASE), low)
    ]
    return reduce(lambda high, low: op.Add(op.Mul(high, _BASE), low), sums)


def _sum_along(op: Builder, x: Value, axis: int) -> Value:
    if type(x.shape[axis]) is not int:
        # An empty axis has no last element.
        x = op.Pad(x, [int(at == axis) for at in range(2 * x.rank)])
    return op.Gather(op.CumSum(x, axis), -1, axis=axis)


@on_integers("ReduceProd")
def product(
    op: Builder, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value | None:
    axes = _axes(x, axes, noop_with_empty_axes)
    bits = math.log2(max(magnitude(x), 1)) * _count(x, axes)
    if not axes or x.dtype != torch.int64 or bits < math.log2(EXACT_IN_DOUBLES):
        return None
    return _by_axis(op, _product_along, x, axes, keepdims)


def _product_along(op: Builder, x: Value, axis: int) -> Value:
    if type(length := x.shape[axis]) is not int:
        one = op.full([1 if at == axis else size for at, size in enumerate(op.sizes(x))], 1, x.dtype)
        return op.Gather(op.CumProd(op.Concat(one, x, axis=axis), axis), op.size(x, axis), axis=axis)
    if length == 1:
        return op.Squeeze(x, [axis])
    first, second, *odd = op.multi(
        "Split", 2 + length % 2, x, [length // 2] * 2 + [1] * (length % 2), axis=axis
    )
    result = _product_along(op, op.Mul(first, second), axis)
    return op.Mul(result, op.Squeeze(odd[0], [axis])) if odd else result


@on_integers("Pow")
def power(op: Builder, x: Any, exponent: Any) -> Value | None:
    x, exponent = op.tensor(x), op.tensor(exponent)
    if x.dtype.is_floating_point or exponent.dtype.is_floating_point:
        return None
    base, exponent = op.cast(x, torch.int64), op.cast(exponent, torch.int64)
    if (fixed := _scalar(exponent)) is not None and fixed >= 0:
        return op.cast(_to_fixed_power(op, base, fixed), x.dtype)
    if (fixed := _scalar(base)) is not None and fixed % 2 == 0:
        # An even number's negative powers are 0, and so are those from 64 on, which overflow.
        table = op.constant([0, *[wrapped(fixed**n) for n in range(65)]], torch.int64)
        return op.cast(op.Gather(table, op.Add(op.Clip(exponent, -1, 64), 1)), x.dtype)
    return op.cast(_to_any_power(op, base, exponent), x.dtype)


def _scalar(x: Value) -> int | None:
    return int(x.constant) if x.constant is not None and x.rank == 0 else None


def _to_fixed_power(op: Builder, x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else op.full(op.sizes(x), 1, x.dtype)
    even = _to_fixed_power(op, op.Mul(x, x), exponent // 2)
    return op.Mul(even, x) if exponent % 2 else even


def _to_any_power(op: Builder, x: Value, exponent: Value) -> Value:
    """Exponentiation by squaring, with a step for each bit that the exponent can have."""
    if op.opset < 9:
        raise TooOld("Pow takes no integers")
    # Only 1 and -1 have negative powers other than 0.
    start = op.cast(op.Or(op.GreaterOrEqual(exponent, 0), op.Equal(op.Abs(x), 1)), x.dtype)
    places = op.constant([2**n for n in range(min(int(magnitude(exponent)).bit_length(), 63) or 1)])

    def step(result: Value, square: Value, place: Value) -> list[Value]:
        is_set = op.cast(op.Mod(op.Div(exponent, place), 2), torch.bool)
        return [op.Where(is_set, op.Mul(result, square), result).declare(start.shape), op.Mul(square, square)]

    body = op.subgraph(step, start, x, op.constant(1))
    result, square = op.multi("Scan", 2, start, x, places, body=body, num_scan_inputs=1)
    square.declare(x.shape)
    return result.declare(start.shape)


@on_integers("Less")
def less(op: Builder, a: Any, b: Any) -> Value | None:
    if op.opset >= 9 or op.result_type(a, b) != torch.int64:
        return None
    a, b = op.promote(a, b)
    x, y = op.cast(a, torch.float64), op.cast(b, torch.float64)
    if not (rounds_in_doubles(a) and rounds_in_doubles(b)):
        return op.Less(x, y)
    # Integers that round to the same double are close, so their difference does not overflow.
    is_below = op.Less(op.cast(op.Sub(a, b), torch.float64), 0)
    return op.Or(op.Less(x, y), op.And(is_below, op.Not(op.Greater(x, y))))


@on_integers("Greater")
def greater(op: Builder, a: Any, b: Any) -> Value | None:
    return less(op, b, a)


@on_integers("Clip")
def clip(op: Builder, x: Value, min: Any = None, max: Any = None) -> Value | None:
    if op.opset >= 12 or x.dtype.is_floating_point:
        return None
    x = x if min is None else op.extreme("Max", x, op.cast(min, x.dtype))
    return x if max is None else op.extreme("Min", x, op.cast(max, x.dtype))


@on_integers("Relu")
def relu(op: Builder, x: Value) -> Value | None:
    return op.extreme("Max", x, op.constant(0)) if x.dtype == torch.int64 else None


@on_integers("MatMul")
def matmul(op: Builder, a: Value, b: Value) -> None:
    if op.opset < 9:
        raise TooOld("MatMul takes no integers")
