"""Arithmetic between tensors and numbers. It is done in the dtype of its result."""

import math
from functools import partial

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Value
from roundtrip.exporters.lower.formulas import scalar_of
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.exact_integers import wrapped
from roundtrip.exporters.rules.fused import fused_norm, fused_rotation, masked_scores, unlike_a_norm
from roundtrip.exporters.rules.masks import swamps
from roundtrip.exporters.rules.old_opsets import differ_in_sign, equal


def in_result_dtype(op: Builder, *operands: Operand) -> list[Value]:
    dtype = op.result.dtype
    # With 16-bit floats, torch keeps a Python number at full precision.
    if dtype.is_floating_point and dtype.itemsize < 4 and any(_loses_range(x, dtype) for x in operands):
        dtype = torch.float32
    return [op.cast(operand, dtype) for operand in operands]


def _loses_range(operand: Operand, dtype: torch.dtype) -> bool:
    info = torch.finfo(dtype)
    if isinstance(operand, Value):
        return False
    return 0 < abs(operand) < info.tiny or info.max < abs(operand) < math.inf


def scaled(op: Builder, x: Value, factor: Operand) -> Value:
    return x if factor == 1 else op.Mul(x, op.cast(factor, x.dtype))


@exports("torch.add", "operator.add")
def add(op: Builder, x: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    a, b = in_result_dtype(op, x, other)
    b = scaled(op, b, alpha)
    if a.dtype == torch.float16 and (swamps(a) or swamps(b)):
        # On a CPU onnxruntime would skip the rounding, which decides the result of a wholly masked row.
        return op.cast(op.Add(op.cast(a, torch.float32), op.cast(b, torch.float32)), a.dtype)
    if a.dtype.is_floating_point:
        return masked_scores(op, a, b) or fused_rotation(op, op.Add(a, b))
    if a.dtype == torch.bool:
        return op.Or(a, b)
    return a if scalar_of(b) == 0 else op.Add(a, b)


@exports("torch.sub", "torch.subtract", "operator.sub")
def sub(op: Builder, x: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    a, b = in_result_dtype(op, x, other)
    return op.Sub(a, scaled(op, b, alpha))


@exports("torch.rsub")
def rsub(op: Builder, x: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    return sub(op, other, x, alpha=alpha)


@exports("torch.mul", "torch.multiply", "operator.mul")
def mul(op: Builder, x: Operand, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    return op.And(a, b) if a.dtype == torch.bool else fused_norm(op, op.Mul(a, b))


@exports("torch.div", "torch.divide", "torch.true_divide", "operator.truediv")
def div(op: Builder, x: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(op, x, other)
    a, b = in_result_dtype(op, x, other)
    quotient = op.Div(a, unlike_a_norm(op, a, b))
    return truncated(op, quotient) if rounding_mode else fused_norm(op, quotient)


def truncated(op: Builder, x: Value) -> Value:
    return op.Mul(op.Floor(op.Abs(x)), op.Sign(x)) if x.dtype.is_floating_point else x


@exports("torch.floor_divide", "operator.floordiv")
def floor_divide(op: Builder, x: Operand, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    if not a.dtype.is_floating_point:
        rounds_up = differ_in_sign(op, fmod(op, a, b), b)
        return op.Sub(op.Div(a, b), op.cast(rounds_up, a.dtype))
    if not isinstance(other, Value) and abs(math.frexp(other)[0]) == 0.5:
        return op.Floor(op.Div(a, b))
    # A rounded quotient can be a whole number when the true one is just below it: 1 // 0.1 is 9.
    rest = op.Mod(a, b, fmod=1)
    quotient = op.Sub(op.Div(op.Sub(a, rest), b), op.cast(differ_in_sign(op, rest, b), a.dtype))
    return op.Where(op.cast(b, torch.bool), op.Round(quotient), op.Div(a, b))


@exports("torch.fmod")
def fmod(op: Builder, x: Operand, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    # onnxruntime's fmod takes integers through doubles.
    return op.Mod(a, b, fmod=1) if a.dtype.is_floating_point else op.Sub(a, op.Mul(op.Div(a, b), b))


@exports("torch.remainder", "operator.mod")
def remainder(op: Builder, x: Operand, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    if not a.dtype.is_floating_point:
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(differ_in_sign(op, rest, b), op.Add(rest, b), rest)


@exports("torch.pow", "torch.float_power", "operator.pow")
def power(op: Builder, x: Operand, exponent: Operand) -> Value:
    return op.Pow(*in_result_dtype(op, x, exponent))


@exports("torch.ldexp")
def ldexp(op: Builder, x: Value, other: Value) -> Value:
    return mul(op, x, power(op, 2, other))


def _extreme(operator: str, op: Builder, x: Operand, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    return op.extreme(operator, a, b)


maximum = exports("torch.maximum")(partial(_extreme, "Max"))
minimum = exports("torch.minimum")(partial(_extreme, "Min"))


def _ignoring_nan(operator: str, op: Builder, x: Value, other: Value) -> Value:
    a, b = in_result_dtype(op, x, other)
    if a.dtype.is_floating_point:
        a, b = op.Where(op.IsNaN(a), b, a), op.Where(op.IsNaN(b), a, b)
    return _extreme(operator, op, a, b)


exports("torch.fmax")(partial(_ignoring_nan, "Max"))
exports("torch.fmin")(partial(_ignoring_nan, "Min"))


@exports("torch.clamp", "torch.clip")
def clamp(op: Builder, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = op.cast(x, op.result.dtype)
    # Clip makes infinities finite on a side with no bound, and passes over a bound that is NaN.
    is_plain = isinstance(min, int | float) and isinstance(max, int | float) and min <= max
    if is_plain and (op.opset >= 12 or x.dtype in (torch.float32, torch.float16)):
        return op.Clip(x, min, max)
    x = x if min is None else maximum(op, x, min)
    return x if max is None else minimum(op, x, max)


@exports("torch.clamp_min")
def clamp_min(op: Builder, x: Value, min: Operand) -> Value:
    return clamp(op, x, min)


@exports("torch.clamp_max")
def clamp_max(op: Builder, x: Value, max: Operand) -> Value:
    return clamp(op, x, None, max)


@exports("torch.addcmul")
def addcmul(op: Builder, x: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1) -> Value:
    return add(op, x, mul(op, tensor1, tensor2), alpha=value)


@exports("torch.addcdiv")
def addcdiv(op: Builder, x: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1) -> Value:
    return add(op, x, div(op, tensor1, tensor2), alpha=value)


@exports("torch.lerp")
def lerp(op: Builder, x: Value, end: Value, weight: Operand) -> Value:
    return add(op, x, sub(op, end, x), alpha=weight)


@exports("torch.hypot")
def hypot(op: Builder, x: Value, other: Value) -> Value:
    # Squaring the operands themselves could overflow.
    a, b = (op.Abs(y) for y in in_result_dtype(op, x, other))
    high = maximum(op, a, b)
    ratio = op.Div(minimum(op, a, b), high)
    length = op.Where(op.Greater(high, 0), op.Mul(high, op.Sqrt(op.Add(op.Mul(ratio, ratio), 1))), high)
    return op.Where(op.Or(op.IsInf(a), op.IsInf(b)), math.inf, length)


def is_negative(op: Builder, x: Value) -> Value:
    """As the sign bit says: true of -0.0."""
    return op.Or(op.Less(x, 0), op.Less(op.Reciprocal(x), 0))


@exports("torch.copysign")
def copysign(op: Builder, x: Value, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    return op.Mul(op.Abs(a), op.Sub(1, op.Mul(op.cast(is_negative(op, b), a.dtype), 2)))


@exports("torch.atan2", "torch.arctan2")
def atan2(op: Builder, y: Value, other: Value) -> Value:
    y, x = in_result_dtype(op, y, other)
    # 0 / 0 and inf / inf are NaN.
    diagonal = op.Mul(op.Sign(y), op.Sign(x))
    angle = op.Atan(op.Where(equal(op, op.Abs(y), op.Abs(x)), diagonal, op.Div(y, x)))
    half_turn = op.Where(is_negative(op, y), op.cast(-math.pi, y.dtype), math.pi)
    return op.Where(is_negative(op, x), op.Add(angle, half_turn), angle)


@exports("torch.logaddexp")
def logaddexp(op: Builder, x: Value, other: Value) -> Value:
    return log_of_sum(op, *in_result_dtype(op, x, other))


def log_of_sum(op: Builder, a: Value, b: Value) -> Value:
    high, low = op.extreme("Max", a, b), op.extreme("Min", a, b)
    return op.Where(op.IsInf(high), high, op.Add(high, op.Log1p(op.Exp(op.Sub(low, high)))))


@exports("torch.xlogy", "torch.special.xlogy")
def xlogy(op: Builder, x: Operand, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    return op.Where(op.Or(op.cast(a, torch.bool), op.IsNaN(b)), op.Mul(a, op.Log(b)), 0)


@exports("torch.special.xlog1py")
def xlog1py(op: Builder, x: Operand, other: Operand) -> Value:
    a, b = in_result_dtype(op, x, other)
    return op.Where(op.Or(op.cast(a, torch.bool), op.IsNaN(b)), op.Mul(a, op.Log1p(b)), 0)


@exports("operator.lshift", "torch.bitwise_left_shift")
def shift_left(op: Builder, x: Operand, other: Operand) -> Value:
    return op.Mul(op.cast(x, torch.int64), _two_to(op, other))


@exports("operator.rshift", "torch.bitwise_right_shift")
def shift_right(op: Builder, x: Operand, other: Operand) -> Value:
    a = op.cast(x, torch.int64)
    # A shift by 63 or more leaves only the sign, and 2**63 is out of range.
    last = op.Add(op.cast(op.Greater(op.cast(other, torch.int64), 62), torch.int64), 1)
    for divisor in (_two_to(op, other, 62), last):
        a = op.Div(op.Sub(a, op.Mod(a, divisor)), divisor)
    return a


def _two_to(op: Builder, exponent: Operand, most: int = 64) -> Value:
    powers = [wrapped(2**n) for n in range(most + 1)]
    if isinstance(exponent, Value):
        return op.Gather(
            op.constant(powers), op.extreme("Min", op.cast(exponent, torch.int64), op.constant(most))
        )
    return op.constant(powers[min(int(exponent), most)])
