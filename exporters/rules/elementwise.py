"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable
from functools import partial

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.arithmetic import clamp, truncated

Formula = Callable[[Builder, Value], Value]

_OPERATORS = {
    "Abs": "torch.abs torch.absolute abs operator.abs",
    "Neg": "torch.neg torch.negative operator.neg",
    "Sigmoid": "torch.sigmoid torch.special.expit",
    "Log1p": "torch.log1p torch.special.log1p",
    "Expm1": "torch.expm1 torch.special.expm1",
    "Erf": "torch.erf torch.special.erf",
}
_OPERATORS |= {name.title(): f"torch.{name}" for name in ("exp", "log", "sqrt", "reciprocal")}
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _OPERATORS |= {_name.title(): f"torch.{_name}", f"A{_name}": f"torch.a{_name} torch.arc{_name}"}

_FORMULAS: dict[str, Formula] = {
    "torch.positive operator.pos": lambda op, x: x,
    "torch.square": lambda op, x: op.Mul(x, x),
    "torch.rsqrt": lambda op, x: op.Reciprocal(op.Sqrt(x)),
    "torch.log2": lambda op, x: op.Div(op.Log(x), math.log(2)),
    "torch.log10": lambda op, x: op.Div(op.Log(x), math.log(10)),
    "torch.exp2 torch.special.exp2": lambda op, x: op.Pow(op.cast(2, x.dtype), x),
    "torch.special.ndtr": lambda op, x: op.Mul(op.Add(op.Erf(op.Mul(x, math.sqrt(0.5))), 1), 0.5),
    "torch.deg2rad": lambda op, x: op.Mul(x, math.pi / 180),
    "torch.rad2deg": lambda op, x: op.Mul(x, 180 / math.pi),
    "torch.floor": lambda op, x: op.Floor(x) if x.dtype.is_floating_point else x,
    "torch.ceil": lambda op, x: op.Ceil(x) if x.dtype.is_floating_point else x,
    "torch.trunc torch.fix": truncated,
    "torch.frac": lambda op, x: op.Sub(x, truncated(op, x)),
    "torch.sinc torch.special.sinc": lambda op, x: op.Where(
        op.cast(x, torch.bool), op.Div(op.Sin(op.Mul(x, math.pi)), op.Mul(x, math.pi)), 1
    ),
}


def _operator(operator: str, op: Builder, x: Value) -> Value:
    return op.node(operator, op.cast(x, op.result.dtype))


def _formula(formula: Formula, op: Builder, x: Value) -> Value:
    return formula(op, op.cast(x, op.result.dtype))


for _name, _targets in _OPERATORS.items():
    exports(*_targets.split())(partial(_operator, _name))
for _targets, _function in _FORMULAS.items():
    exports(*_targets.split())(partial(_formula, _function))


@exports("torch.erfc", "torch.special.erfc")
def erfc(op: Builder, x: Value) -> Value:
    x = op.cast(x, op.result.dtype)
    return _by_side(op, x, op.Sub(1, op.Erf(x)), op.Mul(op.Exp(op.Neg(op.Mul(x, x))), _scaled_tail(op, x)))


@exports("torch.special.erfcx")
def erfcx(op: Builder, x: Value) -> Value:
    x = op.cast(x, op.result.dtype)
    return _by_side(op, x, op.Mul(op.Exp(op.Mul(x, x)), op.Sub(1, op.Erf(x))), _scaled_tail(op, x))


@exports("torch.special.log_ndtr")
def log_ndtr(op: Builder, x: Value) -> Value:
    t = op.Mul(op.cast(x, op.result.dtype), -math.sqrt(0.5))
    far = op.Sub(op.Log(op.Mul(_scaled_tail(op, t), 0.5)), op.Mul(t, t))
    return _by_side(op, t, op.Log(op.Mul(op.Sub(1, op.Erf(t)), 0.5)), far)


def _by_side(op: Builder, x: Value, near: Value, far: Value) -> Value:
    """Beyond 2, `1 - erf(x)` has few digits left."""
    return op.Where(op.Greater(x, 2), far, near)


def _scaled_tail(op: Builder, x: Value) -> Value:
    """`exp(x ** 2) * erfc(x)` for x above 2, as Laplace's continued fraction."""
    fraction = x
    for term in range(40 if x.dtype == torch.float64 else 14, 0, -1):
        fraction = op.Add(x, op.Div(term / 2, fraction))
    return op.Div(1 / math.sqrt(math.pi), fraction)


@exports("torch.round", "torch.special.round")
def round_(op: Builder, x: Value, *, decimals: int = 0) -> Value:
    if not x.dtype.is_floating_point:
        return x
    if decimals < 0:
        return op.Mul(op.Round(op.Div(x, 10.0**-decimals)), 10.0**-decimals)
    return op.Div(op.Round(op.Mul(x, 10.0**decimals)), 10.0**decimals) if decimals else op.Round(x)


@exports("torch.logit", "torch.special.logit")
def logit(op: Builder, x: Value, eps: float | None = None) -> Value:
    x = op.cast(x, op.result.dtype)
    if eps is not None and eps >= 0:
        x = op.Where(op.Less(x, eps), eps, clamp(op, x, None, 1 - eps))
    return op.Log(op.Div(x, op.Sub(1, x)))


@exports("torch.nan_to_num")
def nan_to_num(
    op: Builder, x: Value, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    info = torch.finfo(x.dtype)
    y = op.Where(op.Greater(x, info.max), info.max if posinf is None else posinf, x)
    y = op.Where(op.Less(x, info.min), info.min if neginf is None else neginf, y)
    return op.Where(op.IsNaN(x), nan or 0, y)


@exports("torch.sign", "torch.sgn")
def sign(op: Builder, x: Value) -> Value:
    # The sign of NaN is 0 in torch. So it is from the comparisons that stand for Sign at old opsets.
    return (
        op.Where(op.IsNaN(x), 0, op.Sign(x)) if x.dtype.is_floating_point and op.has("Sign") else op.Sign(x)
    )


@exports("torch.angle")
def angle(op: Builder, x: Value) -> Value:
    turn = op.Mul(op.cast(op.Less(x, 0), op.result.dtype), math.pi)
    return op.Where(op.IsNaN(x), x, turn) if x.dtype.is_floating_point else turn
