"""Operators that old opsets lack, from those that they have. The builder puts them in by itself."""

import math
from collections.abc import Callable
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.registry import Function

Combine = Callable[[Value, Value], Value]


def replaces(operator: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        Builder.substitutes[operator] = function
        return function

    return register


def equal(op: Builder, a: Any, b: Any) -> Value:
    a, b = op.promote(a, b)
    if op.opset >= 11 or not a.dtype.is_floating_point:
        return op.Equal(a, b)
    # Before opset 11, Equal takes no floats. NaN is all that is neither positive, negative nor zero.
    apart = op.Or(op.Less(a, b), op.Greater(a, b))
    return op.Not(op.Or(apart, op.Or(is_nan(op, a), is_nan(op, b))))


@replaces("IsNaN")
def is_nan(op: Builder, x: Value) -> Value:
    return op.IsNaN(x) if op.has("IsNaN") else op.Not(op.Or(op.Less(x, 1), op.Greater(x, 0)))


@replaces("IsInf")
def is_inf(op: Builder, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    largest = torch.finfo(x.dtype).max
    if not detect_positive:
        return op.Less(x, -largest)
    return op.Greater(op.Abs(x) if detect_negative else x, largest)


@replaces("GreaterOrEqual")
def greater_or_equal(op: Builder, a: Any, b: Any) -> Value:
    a, b = op.promote(a, b)
    return op.Or(op.Greater(a, b), equal(op, a, b)) if a.dtype.is_floating_point else op.Not(op.Less(a, b))


@replaces("LessOrEqual")
def less_or_equal(op: Builder, a: Any, b: Any) -> Value:
    return greater_or_equal(op, b, a)


@replaces("Sign")
def sign(op: Builder, x: Value) -> Value:
    return op.Sub(op.cast(op.Greater(x, 0), x.dtype), op.cast(op.Less(x, 0), x.dtype))


@replaces("Round")
def round_half_even(op: Builder, x: Value) -> Value:
    # Adding a number whose last bit is worth 1 rounds as the hardware does.
    limit = 1 / torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    wide = op.cast(x, torch.promote_types(x.dtype, torch.float32))
    shift = op.Mul(op.Mul(op.Sign(wide), limit), op.cast(op.Less(op.Abs(wide), limit), wide.dtype))
    return op.cast(op.Sub(op.Add(wide, shift), shift), x.dtype)


@replaces("Mod")
def mod(op: Builder, a: Any, b: Any, fmod: int = 0) -> Value:
    a, b = op.promote(a, b)
    if a.dtype.is_floating_point:
        raise TooOld("there is no Mod")
    rest = op.Sub(a, op.Mul(op.Div(a, b), b))
    return rest if fmod else op.Add(rest, op.Mul(op.cast(differ_in_sign(op, rest, b), a.dtype), b))


def differ_in_sign(op: Builder, rest: Value, divisor: Value) -> Value:
    """Where a truncating division has to be corrected to round down."""
    return op.And(op.cast(rest, torch.bool), op.Xor(op.Less(rest, 0), op.Less(divisor, 0)))


@replaces("Sinh")
def sinh(op: Builder, x: Value) -> Value:
    return op.Mul(op.Tanh(x), cosh(op, x))


@replaces("Cosh")
def cosh(op: Builder, x: Value) -> Value:
    return op.Add(op.Exp(op.Sub(x, math.log(2))), op.Exp(op.Sub(-math.log(2), x)))


@replaces("Expm1")
def expm1(op: Builder, x: Value) -> Value:
    # Unlike exp(x) - 1, this keeps its digits near 0.
    return op.Mul(op.Tanh(op.Mul(x, 0.5)), op.Add(op.Exp(x), 1))


@replaces("Log1p")
def log1p(op: Builder, x: Value) -> Value:
    # The quotient undoes the rounding of the sum.
    total = op.Add(x, 1)
    corrected = op.Mul(op.Log(total), op.Div(x, op.Sub(total, 1)))
    return op.Where(equal(op, total, 1), x, op.Where(op.IsInf(x), op.Log(x), corrected))


@replaces("Expand")
def expand(op: Builder, x: Value, shape: Any) -> Value:
    target = op.tensor(shape, torch.int64)
    ones = op.Tile(op.constant(torch.ones([1] * target.shape[0], device="cpu"), torch.float32), target)
    wide = torch.float32 if x.dtype == torch.bool else x.dtype
    return op.cast(op.Mul(op.cast(x, wide), op.cast(ones, wide)), x.dtype)


@replaces("Range")
def arange(op: Builder, start: Any, limit: Any, delta: Any) -> Value:
    start, limit, delta = op.promote(start, limit, delta)
    span = op.Div(op.cast(op.Sub(limit, start), torch.float64), op.cast(delta, torch.float64))
    count = op.cast(op.Ceil(op.Relu(span)), torch.int64)
    positions = op.Reshape(op.NonZero(op.Expand(op.constant(True), op.Reshape(count, [1]))), [-1])
    return op.Add(op.Mul(op.cast(positions, start.dtype), delta), start)


@replaces("Trilu")
def trilu(op: Builder, x: Value, k: Any = 0, upper: int = 1) -> Value:
    offsets = op.Sub(op.arange(op.size(x, -1)), op.unsqueeze(op.arange(op.size(x, -2)), 1))
    return op.Where(op.GreaterOrEqual(offsets, k) if upper else op.LessOrEqual(offsets, k), x, 0)


@replaces("ScatterElements")
def scatter(
    op: Builder, x: Value, index: Value, updates: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    if reduction != "none":
        raise TooOld("Scatter cannot accumulate")
    return op.Scatter(x, index, updates, axis=axis)


@replaces("CumProd")
def cumprod(op: Builder, x: Value, axis: int) -> Value:
    return running(op, op.Mul, x, axis, 1)


@replaces("CumSum")
def cumsum(op: Builder, x: Value, axis: int, exclusive: int = 0, reverse: int = 0) -> Value:
    if reverse:
        raise TooOld("there is no CumSum")
    totals = running(op, op.Add, x, axis, 0)
    return op.Sub(totals, x) if exclusive else totals


def running(op: Builder, combine: Combine, x: Value, axis: int, neutral: float | None = None) -> Value:
    """For each position on an axis, everything up to it combined. With no `neutral`, repeats are harmless."""
    axis %= x.rank
    if type(length := x.shape[axis]) is int:
        # Each round doubles the span that a position covers.
        for span in (2**power for power in range(max(length - 1, 0).bit_length())):
            longer = combine(op.slice(x, axis, 0, -span), op.slice(x, axis, span))
            x = op.Concat(op.slice(x, axis, 0, span), longer, axis=axis).declare(x.shape)
        return x
    if op.opset < 9:
        raise TooOld("Scan needs a batch axis")
    if op.may_be_empty(length):
        # onnxruntime's Scan needs at least one step.
        one = op.full([1 if at == axis else size for at, size in enumerate(op.sizes(x))], 0, x.dtype)
        totals = _scanned(op, combine, op.Concat(x, one, axis=axis), axis, neutral)
        return op.slice(totals, axis, 0, -1).declare(x.shape)
    return _scanned(op, combine, x, axis, neutral)


def _scanned(op: Builder, combine: Combine, x: Value, axis: int, neutral: float | None) -> Value:
    rows = op.transpose(x, 0, axis)
    start = op.Gather(rows, 0) if neutral is None else op.full(op.sizes(rows)[1:], neutral, x.dtype)
    body = op.subgraph(lambda total, row: [combine(total, row)] * 2, start, start)
    last, totals = op.multi("Scan", 2, start, rows, body=body, num_scan_inputs=1)
    last.declare(start.shape)
    return op.transpose(totals.declare(rows.shape), 0, axis)
