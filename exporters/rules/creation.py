"""Casts, copies and new tensors. The engine casts every result, so most of these need not."""

from functools import partial, reduce
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, Operand, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.shapes import listed
from roundtrip.ir.graph import leaves

_METHODS = "to type type_as float double half bfloat16 int long short char byte bool cpu cuda"
_METHODS += " contiguous data requires_grad pin_memory"
_FUNCTIONS = "clone detach conj real resolve_conj resolve_neg conj_physical"


@exports(*[f"Tensor.{name}" for name in _METHODS.split()], *[f"torch.{name}" for name in _FUNCTIONS.split()])
def same(op: Builder, x: Value, *_: Any, **__: Any) -> Value:
    return x


@exports("Tensor.item", "int", "float", "bool")
def item(op: Builder, x: Value) -> Value:
    return op.reshape(x, [1])


@exports("torch._shape_as_tensor")
def shape_as_tensor(op: Builder, x: Value) -> Value:
    return op.vector(op.sizes(x))


@exports("torch.tensor", "torch.as_tensor", "torch.asarray", "torch.scalar_tensor")
def tensor(op: Builder, data: Any, dtype: Any = None) -> Value:
    if isinstance(data, list | tuple) and leaves(data, Value):
        return op.reshape(op.vector(leaves(data, object), op.result.dtype), op.result.shape)
    return op.cast(data, op.result.dtype)


@exports("Tensor.new_tensor")
def new_tensor(op: Builder, x: Value, data: Any, dtype: Any = None) -> Value:
    return tensor(op, data)


@exports("torch.full")
def full(op: Builder, size: Any, fill_value: Operand, *, dtype: Any = None) -> Value:
    return op.full(listed([size]), fill_value, op.result.dtype)


@exports("Tensor.new_full")
def new_full(op: Builder, x: Value, size: Any, fill_value: Operand, *, dtype: Any = None) -> Value:
    return full(op, size, fill_value)


@exports("torch.full_like")
def full_like(op: Builder, x: Value, fill_value: Operand, *, dtype: Any = None) -> Value:
    return full(op, op.sizes(x), fill_value)


@exports("torch.fill")
def fill(op: Builder, x: Value, value: Operand) -> Value:
    return full_like(op, x, value)


@exports("Tensor.copy")
def copy(op: Builder, x: Value, other: Operand, non_blocking: bool = False) -> Value:
    return op.broadcast(op.cast(other, x.dtype), op.sizes(x))


def _filled(value: int, op: Builder, *sizes: Any, size: Any = None, dtype: Any = None) -> Value:
    return full(op, listed(sizes, size), value)


def _new_filled(value: int, op: Builder, x: Value, *sizes: Any, size: Any = None, dtype: Any = None) -> Value:
    return full(op, listed(sizes, size), value)


def _filled_like(value: int, op: Builder, x: Value, *, dtype: Any = None) -> Value:
    return full_like(op, x, value)


for _name, _value in (("zeros", 0), ("empty", 0), ("ones", 1)):
    exports(f"torch.{_name}")(partial(_filled, _value))
    exports(f"Tensor.new_{_name}")(partial(_new_filled, _value))
    exports(f"torch.{_name}_like")(partial(_filled_like, _value))
exports("torch.zero")(partial(_filled_like, 0))


@exports("torch.arange")
def arange(op: Builder, start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Value:
    if end is None:
        start, end = 0, start
    if not any(isinstance(x, Value) for x in (start, end, step)):
        positions = op.arange(op.result.shape[0])
    elif not op.result_type(start, end, step).is_floating_point:
        return op.Range(*[op.cast(_scalar(op, x), torch.int64) for x in (start, end, step)])
    else:
        # Range adds the step again and again, and in its own dtype finds another length.
        start, end, step = (op.cast(_scalar(op, x), torch.float64) for x in (start, end, step))
        positions = op.Range(0, op.cast(op.Ceil(op.Div(op.Sub(end, start), step)), torch.int64), 1)
    return _line(op, positions, start, step)


def _scalar(op: Builder, x: Any) -> Any:
    return op.reshape(x, []) if type(x) is Value else x


def _line(op: Builder, positions: Value, start: Any, step: Any) -> Value:
    dtype = op.result.dtype
    is_exact = isinstance(start, int) and isinstance(step, int)
    wide = torch.int64 if is_exact else torch.float64 if dtype != torch.float32 else dtype
    line = op.cast(positions, wide)
    line = line if step == 1 else op.Mul(line, op.cast(step, wide))
    return line if start == 0 else op.Add(line, op.cast(start, wide))


@exports("torch.linspace")
def linspace(op: Builder, start: Any, end: Any, steps: Size, *, dtype: Any = None) -> Value:
    if not op.result.dtype.is_floating_point:
        return _between_integers(op, start, end, steps)
    start, end = (Number(op, op.vector([x], torch.float64)) if type(x) is Value else x for x in (start, end))
    return _line(op, op.arange(steps), start, (end - start) / op.greatest(steps - 1, 1))


def _between_integers(op: Builder, start: Any, end: Any, steps: Size) -> Value:
    """Evenly spaced doubles, rounded as torch rounds them, which shows once they are cut to integers."""
    first = op.cast(start, torch.float64)
    start, end = (op.cast(op.cast(x, torch.int64), torch.float64) for x in (start, end))
    step, places = op.Div(op.Sub(end, start), op.greatest(steps - 1, 1)), op.arange(steps, torch.float64)
    rising, falling = (
        op.Add(start, op.Mul(step, places)),
        op.Sub(end, op.Mul(step, op.Sub(steps - 1, places))),
    )
    return op.Where(op.Less(places, steps // 2), rising, op.Where(op.Equal(steps, 1), first, falling))


@exports("torch.logspace")
def logspace(
    op: Builder, start: Any, end: Any, steps: Size, base: float = 10.0, *, dtype: Any = None
) -> Value:
    exponents = (linspace if op.result.dtype.is_floating_point else _between_integers)(op, start, end, steps)
    return op.Pow(op.cast(base, exponents.dtype), exponents)


@exports("torch.eye")
def eye(op: Builder, n: Size, m: Size | None = None, *, dtype: Any = None) -> Value:
    return op.Equal(op.unsqueeze(op.arange(n), 1), op.arange(n if m is None else m))


@exports("torch.fill_diagonal")
def fill_diagonal(op: Builder, x: Value, fill_value: Operand, wrap: bool = False) -> Value:
    if wrap:
        raise NotImplementedError("its rule does not wrap")
    first, *others = (op.unsqueeze(op.arange(n), *range(1, x.rank - at)) for at, n in enumerate(op.sizes(x)))
    return op.Where(reduce(op.And, [op.Equal(first, other) for other in others]), fill_value, x)
