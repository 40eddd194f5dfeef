"""Activations, softmax and dropout. The formulas are spelt the way that onnxruntime knows how to fuse."""

import math

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.arithmetic import clamp
from roundtrip.exporters.rules.spatial import trailing


@exports("F.relu", "torch.relu")
def relu(op: Builder, x: Value) -> Value:
    return op.Relu(x) if x.dtype.is_floating_point else clamp(op, x, 0)


@exports("F.relu6")
def relu6(op: Builder, x: Value) -> Value:
    return clamp(op, x, 0, 6)


@exports("F.hardtanh")
def hardtanh(op: Builder, x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return clamp(op, x, min_val, max_val)


@exports("F.leaky_relu")
def leaky_relu(op: Builder, x: Value, negative_slope: float = 0.01) -> Value:
    return op.LeakyRelu(x, alpha=float(negative_slope))


@exports("F.prelu", "torch.prelu")
def prelu(op: Builder, x: Value, weight: Value) -> Value:
    return op.PRelu(x, trailing(op, weight, x.rank - 2) if x.rank else op.reshape(weight, []))


@exports("F.rrelu", "torch.rrelu")
def rrelu(op: Builder, x: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Value:
    if not training:
        return leaky_relu(op, x, (lower + upper) / 2)
    slope = op.RandomUniformLike(x, low=float(lower), high=float(upper))
    return op.Sub(op.Relu(x), op.Mul(op.Relu(op.Neg(x)), slope))


@exports("F.elu")
def elu(op: Builder, x: Value, alpha: float = 1.0) -> Value:
    return op.Elu(x, alpha=float(alpha))


@exports("F.selu", "torch.selu")
def selu(op: Builder, x: Value) -> Value:
    return op.Selu(x)


@exports("F.celu", "torch.celu")
def celu(op: Builder, x: Value, alpha: float = 1.0) -> Value:
    if op.has("Celu") and x.dtype == torch.float32 and alpha > 0:
        return op.Celu(x, alpha=float(alpha))
    return op.Add(op.Relu(x), op.Mul(op.Sub(op.Exp(op.Div(op.Clip(x, None, 0), alpha)), 1), alpha))


@exports("F.gelu")
def gelu(op: Builder, x: Value, approximate: str = "none") -> Value:
    if op.has("Gelu"):
        return op.Gelu(x, approximate=approximate)
    if approximate == "none":
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1)), 0.5)
    cubic = op.Add(x, op.Mul(op.Pow(x, op.constant(3, x.dtype)), 0.044715))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi))), 1))


@exports("F.silu")
def silu(op: Builder, x: Value) -> Value:
    # Not Swish, which onnxruntime cannot load at every opset that has it.
    return op.Mul(x, op.Sigmoid(x))


@exports("F.mish")
def mish(op: Builder, x: Value) -> Value:
    return op.Mish(x) if op.has("Mish") else op.Mul(x, op.Tanh(op.Softplus(x)))


@exports("F.hardsigmoid")
def hardsigmoid(op: Builder, x: Value) -> Value:
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@exports("F.hardswish")
def hardswish(op: Builder, x: Value) -> Value:
    return op.HardSwish(x) if op.has("HardSwish") else op.Mul(x, hardsigmoid(op, x))


@exports("F.softplus")
def softplus(op: Builder, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = x if beta == 1 else op.Mul(x, beta)
    smooth = op.Softplus(x) if beta == 1 else op.Div(op.Softplus(scaled), beta)
    # From 20 on, the curve is the straight line to within rounding.
    return smooth if threshold >= 20 else op.Where(op.Greater(scaled, threshold), x, smooth)


@exports("F.logsigmoid")
def logsigmoid(op: Builder, x: Value) -> Value:
    return op.Neg(op.Softplus(op.Neg(x)))


@exports("F.softsign")
def softsign(op: Builder, x: Value) -> Value:
    return op.Softsign(op.cast(x, op.result.dtype))


@exports("F.tanhshrink")
def tanhshrink(op: Builder, x: Value) -> Value:
    x = op.cast(x, op.result.dtype)
    return op.Sub(x, op.Tanh(x))


@exports("F.softshrink")
def softshrink(op: Builder, x: Value, lambd: float = 0.5) -> Value:
    return op.Sub(x, op.Clip(x, -lambd, lambd))


@exports("F.hardshrink", "torch.hardshrink")
def hardshrink(op: Builder, x: Value, lambd: float = 0.5) -> Value:
    return op.Mul(x, op.cast(op.Greater(op.Abs(x), lambd), x.dtype))


@exports("F.threshold", "torch.threshold")
def threshold(op: Builder, x: Value, threshold: float, value: float) -> Value:
    return op.Where(op.LessOrEqual(x, threshold), value, x)


@exports("F.glu")
def glu(op: Builder, x: Value, dim: int = -1) -> Value:
    half = op.size(x, dim) // 2
    return op.Mul(op.slice(x, dim, 0, half), op.Sigmoid(op.slice(x, dim, half)))


@exports("F.softmax", "torch.softmax", "torch.special.softmax")
def softmax(op: Builder, x: Value, dim: int | None = None, dtype: torch.dtype | None = None) -> Value:
    return _along(op, "Softmax", op.cast(x, dtype or x.dtype), dim)


@exports("F.log_softmax", "torch.log_softmax", "torch.special.log_softmax")
def log_softmax(op: Builder, x: Value, dim: int | None = None, dtype: torch.dtype | None = None) -> Value:
    return _along(op, "LogSoftmax", op.cast(x, dtype or x.dtype), dim)


@exports("F.softmin")
def softmin(op: Builder, x: Value, dim: int | None = None, dtype: torch.dtype | None = None) -> Value:
    return softmax(op, op.Neg(x), dim, dtype)


@exports("F.gumbel_softmax")
def gumbel_softmax(
    op: Builder, logits: Value, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Value:
    noise = op.Log(op.Neg(op.Log(op.RandomUniformLike(logits))))
    return _along(op, "Hardmax" if hard else "Softmax", op.Div(op.Sub(logits, noise), tau), dim)


def _along(op: Builder, operator: str, x: Value, dim: int | None) -> Value:
    if x.rank == 0:
        return op.Squeeze(_along(op, operator, op.unsqueeze(x, 0), 0), [0])
    if dim is None:
        dim = 0 if x.rank in (1, 3) else 1
    if op.opset >= 13:
        return op.node(operator, x, axis=dim)
    # Before opset 13, all axes from `axis` on are normalised together.
    return op.transpose(op.node(operator, op.transpose(x, dim, -1), axis=-1), dim, -1)


@exports("F.dropout")
def dropout(op: Builder, x: Value, p: float = 0.5, training: bool = True) -> Value:
    # Runtimes remove Dropout nodes, and a model that drops in eval mode means to.
    return op.Mul(x, _kept(op, x, p)) if training and p else x


@exports("torch.dropout")
def builtin_dropout(op: Builder, x: Value, p: float, train: bool) -> Value:
    return dropout(op, x, p, train)


@exports("F.dropout1d", "F.dropout2d", "F.dropout3d")
def channel_dropout(op: Builder, x: Value, p: float = 0.5, training: bool = True) -> Value:
    return alpha_dropout(op, x, p, training)


@exports("F.alpha_dropout", "F.feature_alpha_dropout")
def alpha_dropout(op: Builder, x: Value, p: float = 0.5, training: bool = False) -> Value:
    if training and p:
        raise NotImplementedError("this kind of dropout is written only for `training=False`")
    return x


@exports("torch.feature_dropout", "torch.alpha_dropout", "torch.feature_alpha_dropout")
def other_builtin_dropout(op: Builder, x: Value, p: float, train: bool) -> Value:
    return alpha_dropout(op, x, p, train)


def _kept(op: Builder, x: Value, p: float) -> Value:
    kept = op.cast(op.GreaterOrEqual(op.RandomUniformLike(x), p), x.dtype)
    return op.Mul(kept, 1 / (1 - p) if p < 1 else 0)
