"""Activations and dropout."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto

from roundtrip.importers.frontend.queries import Weight, dims, tidy
from roundtrip.importers.patterns.formula import Term, close, op
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.patterns.layouts import channels_at
from roundtrip.importers.patterns.registry import Rule, layer, recognises, require
from roundtrip.ir.graph import CallNode, ForwardGraph, Ref
from roundtrip.ir.program import ClassSpec, ModuleSpec
from roundtrip.onnx.graph import Value


def spelt(name: str, formula: Callable[..., Term], **settings: Any) -> None:
    """Register a formula of `x` alone."""

    @recognises(formula)
    def activation(x: Value) -> Rule:
        require(x.is_float, "the layer is for floating point")
        return layer(name, **settings)


def clipped(x: Term, low: float, high: float) -> Term:
    return op.Clip(x, min=low, max=high) | op.Min(op.Max(x, low), high) | op.Max(op.Min(x, high), low)


def relu6(x: Term) -> Term:
    return clipped(x, 0.0, 6.0) | op.Min(op.Relu(x), 6.0)


def softplus(x: Term) -> Term:
    return op.Softplus(x) | op.Log(1 + op.Exp(x))


def gelu_tanh(x: Term) -> Term:
    slope = math.sqrt(2 / math.pi)
    inner = slope * (x + 0.044715 * x * x * x) | slope * x * (1 + 0.044715 * x * x)
    return 0.5 * x * (1 + op.Tanh(inner))


def gelu(x: Term) -> Term:
    erf = op.Erf(x / math.sqrt(2))
    return 0.5 * x * (1 + erf) | x * (0.5 + 0.5 * erf)


spelt("GELU", gelu, approximate="none")
spelt("GELU", gelu_tanh, approximate="tanh")
spelt("GELU", lambda x: op.Gelu(x), approximate="none")
spelt("GELU", lambda x: op.Gelu(x, approximate="tanh"), approximate="tanh")
spelt("SiLU", lambda x: x * op.Sigmoid(x) | x * op.Sigmoid(1.0 * x) | op.Swish(x))
spelt("Mish", lambda x: x * op.Tanh(softplus(x)) | op.Mish(x))
spelt("Hardswish", lambda x: x * relu6(x + 3) / 6 | op.HardSwish(x))
spelt("Hardsigmoid", lambda x: relu6(x + 3) / 6)
spelt("Hardsigmoid", lambda x: clipped(x / 6 + 0.5, 0.0, 1.0))
spelt("ReLU6", relu6)
spelt("ReLU", lambda x: op.Relu(x) | op.Max(x, 0.0) | op.Clip(x, min=0.0))
spelt("LogSigmoid", lambda x: op.Log(op.Sigmoid(x)))
spelt("Tanhshrink", lambda x: x - op.Tanh(x))
spelt("Sigmoid", lambda x: op.Sigmoid(x))
spelt("Tanh", lambda x: op.Tanh(x))
spelt("Softsign", lambda x: op.Softsign(x) | x / (1 + op.Abs(x)))


def _require_sixth(alpha: float) -> None:
    require(close(alpha, 1 / 6, torch.float32), "torch's slope is 1/6")


@recognises(lambda x, alpha: x * op.HardSigmoid(x, alpha=alpha))
def hardswish(x: Value, alpha: float) -> Rule:
    _require_sixth(alpha)
    return layer("Hardswish")


@recognises(lambda x, alpha: op.HardSigmoid(x, alpha=alpha))
def hardsigmoid(x: Value, alpha: float) -> Rule:
    _require_sixth(alpha)
    return layer("Hardsigmoid")


@recognises(lambda x, alpha, beta: op.HardSigmoid(x, alpha=alpha, beta=beta))
def other_hardsigmoid(x: Value, alpha: float, beta: float) -> Rule:
    """Keras and Paddle have a slope of 0.2. torch has no layer for that, so it gets a class of its own."""
    require(x.code != TensorProto.DOUBLE, "its numbers are not as short as they look")
    given, scaled, shifted, y = map(Ref, "0123")
    nodes = (
        CallNode(scaled, "operator.mul", (given, tidy(alpha))),
        CallNode(shifted, "operator.add", (scaled, tidy(beta))),
        CallNode(y, "Tensor.clamp", (shifted, 0, 1)),
    )
    return RecognisedLayer(
        ModuleSpec(class_spec=ClassSpec("HardSigmoid", (ForwardGraph({"x": given}, nodes, y),)))
    )


@recognises(lambda x, low, high: op.Clip(x, min=low, max=high))
def hardtanh(x: Value, low: Any, high: Any) -> Rule:
    require(type(low) is float and type(high) is float, "it is not a float between two bounds")
    require(-1e30 < low < 0 < high < 1e30 and low == -high, "it clamps, but is no activation")
    return layer("Hardtanh", min_val=tidy(low), max_val=tidy(high))


def _softplus(x: Term, beta: Term, share: Term, threshold: Term) -> Term:
    curve = share * op.Softplus(beta * x)
    return op.Where(op.Greater(beta * x, threshold), x, curve) | curve


@recognises(_softplus)
def scaled_softplus(x: Value, beta: float, share: float, threshold: float | None) -> Rule:
    require(beta > 0 and close(beta * share, 1, torch.float32), "it is not scaled back")
    return layer("Softplus", beta=tidy(beta), threshold=20.0 if threshold is None else tidy(threshold))


def _hardshrink(x: Term, high: Term, low: Term) -> Term:
    tests = op.Greater(x, high), op.Less(x, low)
    outside = op.Or(*(test | op.Cast(test, to=TensorProto.BOOL) for test in tests))
    return op.Where(op.LessOrEqual(op.Abs(x), high), 0.0, x) | op.Where(outside, x, 0.0)


def _softshrink(x: Term, high: Term, low: Term) -> Term:
    halves = op.Where(op.Greater(x, high), x - high, 0.0) + op.Where(op.Less(x, low), x + high, 0.0)
    return op.Where(op.Greater(op.Abs(x), high), x - op.Mul(op.Sign(x), high), op.Mul(x, 0.0)) | halves


def _shrink(kind: str, formula: Callable[..., Term]) -> None:
    @recognises(formula)
    def shrink(x: Value, high: float, low: float | None) -> Rule:
        require(high >= 0 and low in (None, -high), "the gap is not around zero")
        return layer(kind, lambd=tidy(high))


_shrink("Hardshrink", _hardshrink)
_shrink("Softshrink", _softshrink)


@recognises(lambda x, alpha: op.Max(op.Mul(x, alpha), x))
def spelt_leaky_relu(x: Value, alpha: float) -> Rule:
    require(0 < alpha < 1, "the slope is on the other side")
    return leaky_relu(x, alpha)


@recognises(lambda x, alpha: op.LeakyRelu(x, alpha=alpha))
def leaky_relu(x: Value, alpha: float) -> Rule:
    return layer("LeakyReLU", negative_slope=tidy(alpha))


@recognises(lambda x, alpha: op.Elu(x, alpha=alpha))
def elu(x: Value, alpha: float) -> Rule:
    return layer("ELU", alpha=tidy(alpha))


@recognises(lambda x, alpha: op.Celu(x, alpha=alpha))
def celu(x: Value, alpha: float) -> Rule:
    require(alpha > 0, "torch defines it otherwise for these")
    return layer("CELU", alpha=tidy(alpha))


@recognises(lambda x, alpha, gamma: op.Selu(x, alpha=alpha, gamma=gamma))
def selu(x: Value, alpha: float, gamma: float) -> Rule:
    require(close(alpha, 1.67326324, torch.float32), "alpha is not torch's")
    require(close(gamma, 1.05070099, torch.float32), "gamma is not torch's")
    return layer("SELU")


@recognises(lambda x, slope: op.PRelu(x, slope))
def prelu(x: Value, slope: Weight) -> Rule:
    size, rank = slope.tensor.numel(), len(dims(x))
    require(size == 1 or (rank > 1 and slope.lies_along(1, size, rank)), "the slope is not by channel")
    return layer("PReLU", {"weight": slope.reshape(size)}, num_parameters=size)


@recognises(lambda x, slope: op.Relu(x) + op.Mul(slope, op.Relu(op.Neg(x))))
def spelt_prelu(x: Value, slope: Weight) -> Rule:
    """Keras's, which holds the slope negated."""
    size, rank = slope.tensor.numel(), len(dims(x))
    axes = [axis for axis in range(1, rank) if slope.lies_along(axis, size, rank) and dims(x)[axis] == size]
    require(axes and len(slope.value.uses) == 1, "the slope is not by channel, or is shared")
    weight = Weight(slope.value, -slope.tensor.reshape(size))
    return channels_at(axes[0], layer("PReLU", {"weight": weight}, num_parameters=size))


@recognises(lambda x, given: op.Dropout(x, others=given))
def dropout(x: Value, given: Any) -> Rule:
    require(not given.get("training_mode") and given.get("is_test", 1), "it drops in inference too")
    ratio = given.get("ratio", 0.5)
    require(type(ratio) is float and 0 <= ratio <= 1, "the ratio is not a probability")
    return layer("Dropout", p=tidy(ratio))
