"""Comparisons, boolean and bitwise operators, and choosing by a mask."""

from functools import partial
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Value
from roundtrip.exporters.lower.formulas import inputs_of, is_range, scalar_of
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.arithmetic import is_negative
from roundtrip.exporters.rules.indexing import nonzero
from roundtrip.exporters.rules.masks import unexpanded
from roundtrip.exporters.rules.old_opsets import equal

_ORDERS = {
    "Less": "operator.lt torch.lt torch.less",
    "Greater": "operator.gt torch.gt torch.greater",
    "LessOrEqual": "operator.le torch.le torch.less_equal",
    "GreaterOrEqual": "operator.ge torch.ge torch.greater_equal",
}


def _compare(operator: str, op: Builder, x: Operand, other: Operand) -> Value:
    a, b = op.promote(x, other)
    # transformers makes a mask that shows every key from `positions >= 0`.
    counted = next(iter(inputs_of(a, "Unsqueeze")), a)
    if operator == "GreaterOrEqual" and is_range(counted) and scalar_of(b) == 0:
        return op.full(op.sizes(a), True, torch.bool)
    return op.node(operator, a, b)


def _logical(operator: str, op: Builder, x: Operand, other: Operand) -> Value:
    return op.node(operator, op.cast(x, torch.bool), op.cast(other, torch.bool))


def _bitwise(operator: str, op: Builder, x: Operand, other: Operand) -> Value:
    a, b = op.promote(x, other)
    if operator == "And" and a.dtype == torch.bool and scalar_of(unexpanded(a)) is True:
        return op.Expand(b, op.vector(op.sizes(a))) if a.rank else b
    return op.node(operator if a.dtype == torch.bool else f"Bitwise{operator}", a, b)


for _operator, _targets in _ORDERS.items():
    exports(*_targets.split())(partial(_compare, _operator))
for _name, _target in (("and", "operator.and_"), ("or", "operator.or_"), ("xor", "operator.xor")):
    exports(f"torch.logical_{_name}")(partial(_logical, _name.title()))
    exports(f"torch.bitwise_{_name}", _target)(partial(_bitwise, _name.title()))


@exports("torch.eq", "operator.eq")
def eq(op: Builder, x: Operand, other: Operand) -> Value:
    return equal(op, x, other)


@exports("torch.ne", "torch.not_equal", "operator.ne")
def ne(op: Builder, x: Operand, other: Operand) -> Value:
    return op.Not(equal(op, x, other))


@exports("torch.logical_not")
def logical_not(op: Builder, x: Value) -> Value:
    return op.Not(op.cast(x, torch.bool))


@exports("torch.bitwise_not", "operator.invert")
def bitwise_not(op: Builder, x: Value) -> Value:
    return op.Not(x) if x.dtype == torch.bool else op.Sub(-1, x)


def _test(operator: str, settings: dict[str, int], op: Builder, x: Value) -> Value:
    if x.dtype.is_floating_point:
        return op.node(operator, x, **settings)
    return op.full(op.sizes(x), False, torch.bool)


isnan = exports("torch.isnan")(partial(_test, "IsNaN", {}))
isinf = exports("torch.isinf")(partial(_test, "IsInf", {}))
exports("torch.isposinf")(partial(_test, "IsInf", {"detect_negative": 0}))
exports("torch.isneginf")(partial(_test, "IsInf", {"detect_positive": 0}))


@exports("torch.isfinite")
def isfinite(op: Builder, x: Value) -> Value:
    return op.Not(op.Or(isnan(op, x), isinf(op, x)))


@exports("torch.signbit")
def signbit(op: Builder, x: Value) -> Value:
    return is_negative(op, x) if x.dtype.is_floating_point else op.Less(x, 0)


@exports("torch.isclose")
def isclose(
    op: Builder, x: Value, other: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    a, b, _ = op.promote(x, other, 1.0)
    gap = op.Abs(op.Sub(a, b))
    near = op.And(op.LessOrEqual(gap, op.Add(op.Mul(op.Abs(b), rtol), atol)), isfinite(op, gap))
    close = op.Or(equal(op, x, other), near)
    return op.Or(close, op.And(op.IsNaN(a), op.IsNaN(b))) if equal_nan else close


@exports("torch.isin")
def isin(
    op: Builder,
    elements: Operand,
    test_elements: Operand,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Value:
    a, b = op.promote(elements, test_elements)
    matches = op.cast(equal(op, op.unsqueeze(a, -1), op.flat(b)), torch.int64)
    found = op.cast(op.ReduceSum(matches, axes=[a.rank], keepdims=0), torch.bool)
    return op.Not(found) if invert else found


@exports("torch.where")
def where(op: Builder, condition: Value, input: Operand | None = None, other: Operand | None = None) -> Any:
    if input is None:
        return nonzero(op, condition, as_tuple=True)
    # `where(condition, x.detach(), x)` only cuts a gradient.
    if input is other and isinstance(input, Value) and input.shape == op.result.shape:
        return input
    return op.Where(op.cast(condition, torch.bool), *[op.cast(x, op.result.dtype) for x in (input, other)])


@exports("Tensor.where")
def where_method(op: Builder, x: Value, condition: Value, other: Operand) -> Any:
    return where(op, condition, x, other)


@exports("torch.masked_fill")
def masked_fill(op: Builder, x: Value, mask: Value, value: Operand) -> Any:
    return where(op, mask, value, x)


@exports("torch.heaviside")
def heaviside(op: Builder, x: Value, values: Value) -> Value:
    return op.Where(op.cast(x, torch.bool), op.cast(op.Greater(x, 0), x.dtype), values)


@exports("torch.triu")
def triu(op: Builder, x: Value, diagonal: Any = 0) -> Value:
    return op.Trilu(x, diagonal, upper=1)


@exports("torch.tril")
def tril(op: Builder, x: Value, diagonal: Any = 0) -> Value:
    return op.Trilu(x, diagonal, upper=0)
