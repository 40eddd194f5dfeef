"""Making, moving and taking apart complex tensors, and their arithmetic."""

from collections.abc import Iterator
from functools import partial
from itertools import product, repeat
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.complex_tensors import Complex, exports_complex, stacked
from roundtrip.exporters.lower.registry import ExportRule, find_rule
from roundtrip.exporters.rules.arithmetic import atan2
from roundtrip.exporters.rules.spatial import trailing
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import Var

# Linear calls with real coefficients, which do the same to each part.
_LINEAR = """
    torch.reshape torch.flatten torch.unflatten torch.squeeze torch.unsqueeze torch.permute torch.transpose
    torch.cat torch.stack torch.chunk torch.split torch.unbind torch.narrow torch.flip torch.roll torch.clone
    torch.detach torch.sum torch.mean torch.neg torch.fft.fftshift torch.fft.ifftshift
    torch.resolve_conj operator.getitem Tensor.view Tensor.expand Tensor.repeat Tensor.contiguous
    torch.t torch.movedim torch.swapaxes torch.select torch.index_select torch.gather torch.cumsum torch.tile
    torch.repeat_interleave torch.diagonal torch.tril torch.triu torch.broadcast_to Tensor.T
    Tensor.mT Tensor.data
"""
# Calls that are linear in each of their tensors.
_PRODUCTS = """
    torch.matmul torch.mm torch.bmm torch.mv torch.dot torch.outer torch.einsum
    torch.tensordot torch.kron
"""
# The same, with a bias as the third argument.
_LAYERS = "F.linear F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d F.conv_transpose3d"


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


def _real_rule(target: str) -> ExportRule:
    rule = find_rule(target)
    assert rule
    return rule


def _multiplied_out(target: str, op: Builder, *args: Any, **kwargs: Any) -> Complex:
    """The sum over each choice of the factors' parts, times i for each imaginary one."""
    sums: list[Any] = [None, None]
    for choice in product((0, 1), repeat=len(leaves((args, kwargs), Complex))):
        parts = map_tree(partial(_part, iter(choice)), (args, kwargs))
        term, (sign, place) = _real_rule(target)(op, *parts[0], **parts[1]), divmod(sum(choice) % 4, 2)
        if sums[place] is None:
            sums[place] = op.Neg(term) if sign else term
        else:
            sums[place] = op.node("Sub" if sign else "Add", sums[place], term)
    return Complex(*sums)


def _part(choices: Iterator[int], leaf: Any) -> Any:
    return leaf if type(leaf) is not Complex else leaf.imag if next(choices) else leaf.real


def _layer(
    target: str,
    op: Builder,
    x: Complex,
    weight: Complex,
    bias: Complex | None = None,
    *args: Any,
    **kwargs: Any,
) -> Complex:
    y = _multiplied_out(target, op, x, weight, None, *args, **kwargs)
    return add(op, y, bias.map(lambda part: trailing(op, part, weight.real.rank - 2))) if bias else y


def _moved_by_parts(target: str, places: tuple[int, ...], op: Builder, *args: Any) -> Complex:
    """A call that only picks or copies elements of the arguments in these places, which may be real."""
    given = [as_complex(op, item) if at in places else item for at, item in enumerate(args)]
    real, imag = (map_tree(partial(_part, repeat(part)), given) for part in (0, 1))
    return Complex(_real_rule(target)(op, *real), _real_rule(target)(op, *imag))


def _filled(target: str, op: Builder, *args: Any, **kwargs: Any) -> Any:
    args = tuple(item.real if type(item) is Complex else item for item in args)
    return as_complex(op, _real_rule(target)(op, *args, **kwargs))


def _converted(op: Builder, z: Any, *_: Any, **__: Any) -> Any:
    return as_complex(op, z)


for _target in _LINEAR.split():
    exports_complex(_target)(partial(_by_parts, _target))
for _target in _PRODUCTS.split():
    exports_complex(_target)(partial(_multiplied_out, _target))
for _target in _LAYERS.split():
    exports_complex(_target)(partial(_layer, _target))
for _target, _places in {
    "operator.setitem": (0, 2),
    "torch.where": (1, 2),
    "torch.masked_fill": (0, 2),
    "Tensor.copy": (0, 1),
}.items():
    exports_complex(_target)(partial(_moved_by_parts, _target, _places))
for _name in ("zeros", "ones", "empty"):
    for _target in (f"torch.{_name}", f"torch.{_name}_like", f"Tensor.new_{_name}"):
        exports_complex(_target)(partial(_filled, _target))
exports_complex(*(f"Tensor.{name}" for name in ("to", "type_as", "cfloat", "cdouble", "cpu", "cuda")))(
    _converted
)


@exports_complex("F.pad")
def pad(op: Builder, z: Complex, pad: Any, mode: str = "constant", value: float | None = None) -> Complex:
    rule = _real_rule("F.pad")
    return Complex(rule(op, z.real, pad, mode, value), rule(op, z.imag, pad, mode))


@exports_complex("torch.log")
def log(op: Builder, z: Complex) -> Complex:
    return Complex(op.Mul(op.Log(_power(op, z)), 0.5), angle(op, z))


@exports_complex("torch.reciprocal")
def reciprocal(op: Builder, z: Complex) -> Complex:
    return divide(op, 1, z)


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
