"""Making, moving and taking apart complex tensors, and their arithmetic."""

from functools import partial
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.complex_tensors import Complex, exports_complex, stacked
from roundtrip.exporters.lower.registry import find_rule
from roundtrip.exporters.rules.arithmetic import atan2
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import Var

# Linear calls with real coefficients, which do the same to each part.
_LINEAR = """
    torch.reshape torch.flatten torch.unflatten torch.squeeze torch.unsqueeze torch.permute torch.transpose
    torch.cat torch.stack torch.chunk torch.split torch.unbind torch.narrow torch.flip torch.roll torch.clone
    torch.detach torch.sum torch.mean torch.neg torch.fft.fftshift torch.fft.ifftshift
    torch.resolve_conj operator.getitem Tensor.view Tensor.expand Tensor.repeat Tensor.contiguous
"""


def as_complex(op: Builder, z: Any) -> Complex:
    """In the precision of the call's result."""
    dtype = leaves(op.result, Var)[0].dtype
    if isinstance(z, Value):
        z = Complex(z, op.full(op.sizes(z), 0, dtype))
    return Complex(op.cast(z.real, dtype), op.cast(z.imag, dtype))


def _by_parts(target: str, op: Builder, z: Tree, *args: Any, **kwargs: Any) -> Tree:
    if (rule := find_rule(target)) is None or leaves((args, kwargs), torch.dtype):
        raise NotImplementedError("it changes the dtype of a complex tensor")
    z = map_tree(partial(as_complex, op), z)
    real = rule(op, map_tree(lambda item: item.real, z), *args, **kwargs)
    imag = iter(leaves(rule(op, map_tree(lambda item: item.imag, z), *args, **kwargs), Value))
    return map_tree(lambda part: Complex(part, next(imag)), real)


for _target in _LINEAR.split():
    exports_complex(_target)(partial(_by_parts, _target))


@exports_complex("torch.view_as_complex")
def view_as_complex(op: Builder, x: Value) -> Value:
    return x


@exports_complex("torch.view_as_real")
def view_as_real(op: Builder, z: Complex) -> Value:
    return stacked(op, z)


@exports_complex("torch.complex")
def from_parts(op: Builder, real: Value, imag: Value) -> Complex:
    sizes = op.sizes(op.Add(real, imag))
    return Complex(real, imag).map(lambda part: op.expand(part, sizes))


@exports_complex("torch.polar")
def polar(op: Builder, abs: Value, angle: Value) -> Complex:
    return Complex(op.Mul(abs, op.Cos(angle)), op.Mul(abs, op.Sin(angle)))


@exports_complex("torch.real")
def real(op: Builder, z: Complex) -> Value:
    return z.real


@exports_complex("torch.imag")
def imag(op: Builder, z: Complex) -> Value:
    return z.imag


@exports_complex("torch.conj", "torch.conj_physical")
def conjugate(op: Builder, z: Complex) -> Complex:
    return Complex(z.real, op.Neg(z.imag))


@exports_complex("torch.abs", "operator.abs")
def magnitude(op: Builder, z: Complex) -> Value:
    return op.Sqrt(_power(op, z))


@exports_complex("torch.angle")
def angle(op: Builder, z: Complex) -> Value:
    return atan2(op, z.imag, z.real)


@exports_complex("torch.exp")
def exp(op: Builder, z: Complex) -> Complex:
    return polar(op, op.Exp(z.real), z.imag)


@exports_complex("torch.add", "operator.add")
def add(op: Builder, a: Any, other: Any) -> Complex:
    a, b = as_complex(op, a), as_complex(op, other)
    return Complex(op.Add(a.real, b.real), op.Add(a.imag, b.imag))


@exports_complex("torch.sub", "operator.sub")
def subtract(op: Builder, a: Any, other: Any) -> Complex:
    return add(op, a, as_complex(op, other).map(op.Neg))


@exports_complex("torch.mul", "operator.mul")
def multiply(op: Builder, a: Any, other: Any) -> Complex:
    a, other = (other, a) if _is_real(a) else (a, other)
    z, w = as_complex(op, a), as_complex(op, other)
    if _is_real(other):
        return z.map(lambda part: op.Mul(part, w.real))
    real = op.Sub(op.Mul(z.real, w.real), op.Mul(z.imag, w.imag))
    return Complex(real, op.Add(op.Mul(z.real, w.imag), op.Mul(z.imag, w.real)))


@exports_complex("torch.div", "operator.truediv")
def divide(op: Builder, a: Any, other: Any) -> Complex:
    b = as_complex(op, other)
    if _is_real(other):
        return as_complex(op, a).map(lambda part: op.Div(part, b.real))
    return multiply(op, a, conjugate(op, b)).map(lambda part: op.Div(part, _power(op, b)))


def _is_real(operand: Any) -> bool:
    return not isinstance(operand, Complex | complex)


def _power(op: Builder, z: Complex) -> Value:
    return op.Add(op.Mul(z.real, z.real), op.Mul(z.imag, z.imag))
