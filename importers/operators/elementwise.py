"""Arithmetic, comparison and logic, element by element."""

import operator
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from roundtrip.importers.operators.common import expect, whole
from roundtrip.importers.operators.unsigned import (
    WIDE_UNSIGNED,
    divide_64,
    ordered,
    selecting,
    shift_right_64,
    signed,
    wrapping,
)
from roundtrip.importers.registry import imports

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]


def _unary(function: Unary) -> Unary:
    return lambda x: function(x)


def _binary(function: Binary) -> Binary:
    return lambda a, b: function(a, b)


def _comparison(function: Binary) -> Binary:
    return lambda a, b: function(ordered(a), ordered(b))


# torch has these under the same names.
_PLAIN = (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p "
    "Reciprocal Round Sin Sinh Sqrt Tan"
)
for _name in _PLAIN.split():
    imports(_name)(_unary(getattr(torch, _name.lower())))
imports("Neg")(_unary(operator.neg))
imports("Not", "BitwiseNot")(wrapping(_unary(operator.invert)))

imports("Add", since=7)(wrapping(_binary(operator.add)))
imports("Sub", since=7)(wrapping(_binary(operator.sub)))
imports("Mul", since=7)(wrapping(_binary(operator.mul)))
imports("And", "BitwiseAnd", since=7)(wrapping(_binary(operator.and_)))
imports("Or", "BitwiseOr", since=7)(wrapping(_binary(operator.or_)))
imports("Xor", "BitwiseXor", since=7)(wrapping(_binary(operator.xor)))

imports("Equal", since=7)(_binary(operator.eq))
imports("Less", since=7)(_comparison(operator.lt))
imports("Greater", since=7)(_comparison(operator.gt))
imports("LessOrEqual")(_comparison(operator.le))
imports("GreaterOrEqual")(_comparison(operator.ge))


@imports("Abs")
def absolute(x: Tensor) -> Tensor:
    return x if x.dtype in WIDE_UNSIGNED else x.abs()


@imports("Sign")
def sign(x: Tensor) -> Tensor:
    return x.bool().to(x.dtype) if x.dtype in WIDE_UNSIGNED else x.sign()


@imports("Erf")
def erf(x: Tensor) -> Tensor:
    return torch.erf(x) if x.dtype.is_floating_point else torch.erf(x.double()).to(x.dtype)


@imports("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = x.float() if x.dtype.itemsize == 1 else x
    if detect_negative:
        return x.isinf() if detect_positive else x == -torch.inf
    return x == torch.inf if detect_positive else torch.zeros_like(x, dtype=torch.bool)


@imports("Div", since=7)
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_floating_point:
        return a / b
    if a.dtype == torch.uint64:
        return wrapping(divide_64)(a, b)
    return wrapping(torch.div)(a, b, rounding_mode="trunc")


@imports("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if a.dtype == torch.uint64:
        return wrapping(lambda a, b: a - divide_64(a, b) * b)(a, b)  # type: ignore[no-any-return]
    if fmod:
        return wrapping(torch.fmod)(a, b)
    # A zero has the divisor's sign too.
    return (a % b).copysign(b) if a.dtype.is_floating_point else wrapping(_binary(operator.mod))(a, b)


@imports("Pow", since=7)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype == exponent.dtype:
        return base**exponent
    widened = base.double() if exponent.dtype.is_floating_point and not base.dtype.is_floating_point else base
    return (widened ** signed(exponent)).to(base.dtype)


@imports("BitShift")
@whole
def shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    expect("direction", direction, ("LEFT", "RIGHT"))
    if direction == "LEFT":
        return wrapping(_binary(operator.lshift))(x, by)
    return wrapping(shift_right_64 if x.dtype == torch.uint64 else _binary(operator.rshift))(x, by)


@imports("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)


@imports("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return total(*inputs) / len(inputs)


@imports("Max")
@selecting
def maximum(*inputs: Tensor) -> Tensor:
    return reduce(torch.maximum, inputs)


@imports("Min")
@selecting
def minimum(*inputs: Tensor) -> Tensor:
    return reduce(torch.minimum, inputs)


@imports("Clip", since=11)
@selecting
def clip(x: Tensor, min: Tensor | None, max: Tensor | None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@imports("Clip")
def clip_by_attributes(x: Tensor, *, min: float | None, max: float | None) -> Tensor:
    # The defaults are float32's limits, which torch refuses to convert to float16.
    largest = torch.finfo(x.dtype).max
    low = -torch.inf if min is None or min < -largest else min
    return x.clamp(low, torch.inf if max is None or max > largest else max)


@imports("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@imports("Identity")
def identity(x: object) -> object:
    return x
