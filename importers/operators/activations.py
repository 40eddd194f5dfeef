"""Activations, and the Softmax family."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.common import MICROSOFT, as_type, expect, widened
from roundtrip.importers.registry import imports
from roundtrip.nn.softmax import precise_log_softmax


@imports("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


# Those that recurrent and fused operators name, each with the defaults of the settings that it takes.
_NAMED: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "hardswish": (F.hardswish, ()),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "elu": (F.elu, (1.0,)),
    "clip": (torch.clamp, (-math.inf, math.inf)),
    "thresholdedrelu": (lambda x, alpha: F.threshold(x, alpha, 0.0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: torch.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
}


def named_activation(
    name: str, alphas: Iterator[float], betas: Iterator[float]
) -> Callable[[Tensor], Tensor]:
    """It takes the next alpha and the next beta only if it has them."""
    expect("an activation", name.lower(), _NAMED)
    function, defaults = _NAMED[name.lower()]
    settings = [next(stream, default) for stream, default in zip((alphas, betas), defaults)]
    return (lambda x: function(x, *settings)) if settings else function


@imports("Relu")
def relu(x: Tensor) -> Tensor:
    return F.relu(x)


@imports("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return F.leaky_relu(x, alpha)


@imports("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@imports("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    # Before opset 7, a vector has one slope for each channel.
    return F.prelu(x, slope) if slope.ndim == 1 else prelu(x, slope)


@imports("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@imports("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return F.elu(x, alpha)


@imports("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return F.celu(x, alpha)


@imports("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    if math.isclose(alpha, 1.67326324, rel_tol=1e-7) and math.isclose(gamma, 1.05070099, rel_tol=1e-7):
        return F.selu(x)
    return F.elu(x, alpha) * gamma


@imports("Gelu")
@imports("Gelu", domain=MICROSOFT)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    expect("approximate", approximate, ("none", "tanh"))
    return F.gelu(x, approximate="tanh") if approximate == "tanh" else F.gelu(x)


@imports("GeGLU")
def geglu(gate: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    # Both formulas avoid `1 + erf` and `1 + tanh`, which lose their digits for a negative gate.
    expect("approximate", approximate, ("none", "tanh"))
    real = widened(gate)
    if approximate == "tanh":
        share = torch.sigmoid((real + 0.044715 * real**3) * math.sqrt(8 / math.pi))
    else:
        share = torch.erfc(real * -math.sqrt(0.5)) / 2
    return as_type(real * share * x, x.dtype)


@imports("Tanh")
def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


@imports("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@imports("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@imports("SwiGLU")
def swiglu(gate: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return swish(gate, alpha=alpha) * x


@imports("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@imports("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@imports("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


@imports("Softsign")
def softsign(x: Tensor) -> Tensor:
    return F.softsign(x)


@imports("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    if bias == lambd >= 0 and x.dtype.is_floating_point:
        return F.softshrink(x, lambd)
    real = x if x.dtype.is_floating_point else x.double()
    shrunk = torch.where(real < -lambd, real + bias, torch.where(real > lambd, real - bias, 0.0))
    return as_type(shrunk, x.dtype)


@imports("Softmax", since=13)
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return torch.softmax(x, axis)


@imports("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    return precise_log_softmax(x, axis)


@imports("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


# Before opset 13, all axes from `axis` on are normalised together.


@imports("Softmax")
def softmax_over_tail(x: Tensor, *, axis: int) -> Tensor:
    return _shaped_like(softmax(_tail(x, axis), axis=-1), x)


@imports("LogSoftmax")
def log_softmax_over_tail(x: Tensor, *, axis: int) -> Tensor:
    return _shaped_like(log_softmax(_tail(x, axis), axis=-1), x)


@imports("Hardmax")
def hardmax_over_tail(x: Tensor, *, axis: int) -> Tensor:
    return _shaped_like(hardmax(_tail(x, axis), axis=-1), x)


def _tail(x: Tensor, axis: int) -> Tensor:
    return x if axis in (-1, x.ndim - 1) else x.flatten(axis)


def _shaped_like(y: Tensor, x: Tensor) -> Tensor:
    return y if y.ndim == x.ndim else y.reshape_as(x)
