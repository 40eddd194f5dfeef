"""Sums, extremes, norms and statistics along axes."""

import math
from functools import partial
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.arithmetic import log_of_sum, maximum, minimum
from roundtrip.exporters.rules.old_opsets import equal, running
from roundtrip.exporters.rules.shapes import Axes, axis_of, diagonal, listed

Dims = Axes | None


def reduced(operator: str, op: Builder, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """No axes means all of them."""
    if x.rank == 0:
        return op.node(operator, op.unsqueeze(x, 0), keepdims=0)
    axes = None if dim is None else listed([dim]) or None
    if axes and any(map(op.may_be_empty, x.shape)):
        # onnxruntime passes over negative axes of an empty tensor.
        axes = [axis % x.rank for axis in axes]
    return op.node(operator, x, axes=axes, keepdims=int(keepdim))


def with_nan(op: Builder, picked: Value, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """`picked`, which is an element of `x` along those axes, or NaN where one of the others is."""
    if not x.dtype.is_floating_point:
        return picked
    # The sum is NaN only if an element is, and is otherwise no less than any. It is faster than ReduceL1.
    is_unsigned = x.producer and x.producer.op_type in ("Abs", "Relu")
    mass = reduced("ReduceSum", op, x if is_unsigned else op.Abs(x), dim, keepdim)
    # At opset 7 Min does not broadcast, and onnxruntime's takes no doubles.
    return op.Min(picked, mass) if op.opset >= 8 else op.Add(picked, op.Div(0, op.Add(mass, 1)))


def _bound(operator: str, op: Builder, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """ReduceMax and ReduceMin may skip NaN."""
    return with_nan(op, reduced(operator, op, x, dim, keepdim), x, dim, keepdim)


def count(op: Builder, x: Value, dim: Dims) -> Size:
    axes = [] if dim is None or x.rank == 0 else listed([dim])
    if x.loose and not axes:
        return op.number(op.Size(x))
    return op.product([op.size(x, axis) for axis in axes or range(x.rank)])


def _accumulated(op: Builder, x: Value) -> Value:
    """In the dtype that torch adds in."""
    x = op.cast(x, op.result.dtype)
    return op.cast(
        x, torch.promote_types(x.dtype, torch.float32 if x.dtype.is_floating_point else torch.int64)
    )


def _total(
    operator: str, op: Builder, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    return reduced(operator, op, _accumulated(op, x), dim, keepdim)


total = exports("torch.sum")(partial(_total, "ReduceSum"))
exports("torch.prod")(partial(_total, "ReduceProd"))
exports("torch.amax")(partial(_bound, "ReduceMax"))
exports("torch.amin")(partial(_bound, "ReduceMin"))


@exports("torch.mean")
def mean(op: Builder, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if any(map(op.may_be_empty, x.shape)):
        # The mean of nothing is NaN.
        return op.Div(total(op, x, dim, keepdim), count(op, x, dim))
    return _total("ReduceMean", op, x, dim, keepdim)


@exports("torch.nansum")
def nansum(op: Builder, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return total(op, op.Where(op.IsNaN(x), 0, x) if x.dtype.is_floating_point else x, dim, keepdim)


@exports("torch.nanmean")
def nanmean(op: Builder, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return op.Div(nansum(op, x, dim, keepdim), total(op, op.Not(op.IsNaN(x)), dim, keepdim))


@exports("Tensor.sum_to_size")
def sum_to_size(op: Builder, x: Value, *sizes: Any, size: Any = None) -> Value:
    target = listed(sizes, size)
    padded = [1] * (x.rank - len(target)) + target
    axes = [axis for axis in range(x.rank) if padded[axis] == 1]
    return op.reshape(total(op, x, axes, True) if axes else x, target)


@exports("torch.trace")
def trace(op: Builder, x: Value) -> Value:
    return total(op, diagonal(op, x))


@exports("torch.count_nonzero")
def count_nonzero(op: Builder, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return reduced("ReduceSum", op, op.cast(op.cast(x, torch.bool), torch.int64), dim, keepdim)


@exports("torch.any")
def any_(op: Builder, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return op.cast(x if dim in ((), []) else count_nonzero(op, x, dim, keepdim), torch.bool)


@exports("torch.all")
def all_(op: Builder, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return op.Not(any_(op, op.Not(op.cast(x, torch.bool)), dim, keepdim))


def position(operator: str, op: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or x.rank == 0:
        found = position(operator, op, op.flat(x), 0)
        return op.unsqueeze(found, *range(x.rank)) if keepdim else found
    axis = axis_of(x, dim)
    if not x.dtype.is_floating_point:
        return op.node(operator, x, axis=axis, keepdims=int(keepdim))
    # torch gives the first NaN. ArgMax and ArgMin skip it, and onnxruntime's TopK ranks it highest.
    _, found = op.multi("TopK", 2, x if operator == "ArgMax" else op.Neg(x), [1], axis=axis)
    return found if keepdim else op.Squeeze(found, [axis])


def _extreme(
    kind: str, op: Builder, x: Value, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    if other or isinstance(dim, Value):
        return (maximum if kind == "Max" else minimum)(op, x, other or dim)
    values = _bound(f"Reduce{kind}", op, x, dim, keepdim)
    return values if dim is None else (values, position(f"Arg{kind}", op, x, dim, keepdim))


for _kind in ("Max", "Min"):
    exports(f"torch.arg{_kind.lower()}")(partial(position, f"Arg{_kind}"))
    exports(f"torch.{_kind.lower()}")(partial(_extreme, _kind))


@exports("torch.aminmax")
def aminmax(op: Builder, x: Value, *, dim: Dims = None, keepdim: bool = False) -> list[Value]:
    return [_bound(operator, op, x, dim, keepdim) for operator in ("ReduceMin", "ReduceMax")]


@exports("torch.logsumexp", "torch.special.logsumexp")
def logsumexp(op: Builder, x: Value, dim: Axes, keepdim: bool = False) -> Value:
    x = _accumulated(op, x)
    if 0 in x.shape:
        return op.Log(reduced("ReduceSum", op, x, dim, keepdim))
    return reduced("ReduceLogSumExp", op, x, dim, keepdim)


def _statistics(
    root: bool,
    with_mean: bool,
    op: Builder,
    x: Value,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = int(unbiased is None or unbiased)
    x = op.cast(x, torch.promote_types(x.dtype, torch.float32))
    centred = op.Sub(x, reduced("ReduceMean", op, x, dim, True))
    squares = reduced("ReduceSum", op, op.Mul(centred, centred), dim, keepdim)
    variance = op.Div(squares, op.greatest(count(op, x, dim) - correction, 0))
    spread = op.Sqrt(variance) if root else variance
    if with_mean:
        return spread, op.Div(reduced("ReduceSum", op, x, dim, keepdim), count(op, x, dim))
    return spread


for _name, _root in (("var", False), ("std", True)):
    exports(f"torch.{_name}")(partial(_statistics, _root, False))
    exports(f"torch.{_name}_mean")(partial(_statistics, _root, True))


@exports("torch.linalg.vector_norm")
def vector_norm(
    op: Builder, x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    return length(op, _accumulated(op, x), ord, dim, keepdim)


def length(op: Builder, x: Value, p: float, dim: Dims, keepdim: bool = True) -> Value:
    x = op.cast(x, torch.promote_types(x.dtype, torch.float32))
    if p in (1, 2):
        return reduced(f"ReduceL{int(p)}", op, x, dim, keepdim)
    if p in (math.inf, -math.inf):
        return _bound("ReduceMax" if p > 0 else "ReduceMin", op, op.Abs(x), dim, keepdim)
    if p == 0:
        return op.cast(count_nonzero(op, x, dim, keepdim), x.dtype)
    powers = op.Pow(op.Abs(x), op.cast(p, x.dtype))
    return op.Pow(reduced("ReduceSum", op, powers, dim, keepdim), op.cast(1 / p, x.dtype))


@exports("torch.norm")
def norm(
    op: Builder, x: Value, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if p == "nuc":
        raise NotImplementedError("ONNX has no singular values")
    return vector_norm(op, x, 2 if p in ("fro", None) else p, dim, keepdim)


@exports("torch.linalg.matrix_norm")
def matrix_norm(
    op: Builder, x: Value, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Value:
    if ord in ("nuc", 2, -2):
        raise NotImplementedError("ONNX has no singular values")
    if ord == "fro" or 0 in x.shape:
        return vector_norm(op, x, 2, dim, keepdim)
    sums = vector_norm(op, x, 1, dim[abs(ord) != 1], True)
    return _bound("ReduceMax" if ord > 0 else "ReduceMin", op, sums, dim, keepdim)


@exports("torch.linalg.norm")
def linalg_norm(
    op: Builder, x: Value, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    axes = list(range(x.rank)) if dim is None else listed([dim])
    if ord is not None and len(axes) == 2:
        return matrix_norm(op, x, ord, axes, keepdim)
    return norm(op, x, ord, dim, keepdim)


@exports("torch.renorm")
def renorm(op: Builder, x: Value, p: float, dim: int, maxnorm: float) -> Value:
    norms = op.cast(length(op, x, p, [axis for axis in range(x.rank) if axis != dim % x.rank]), x.dtype)
    return op.Mul(x, op.Where(op.Greater(norms, maxnorm), op.Div(maxnorm, op.Add(norms, 1e-7)), 1))


@exports("torch.dist")
def dist(op: Builder, x: Value, other: Value, p: float = 2) -> Value:
    return vector_norm(op, op.Sub(*op.promote(x, other)), p)


@exports("torch.cdist")
def cdist(op: Builder, x1: Value, x2: Value, p: float = 2.0, compute_mode: str = "") -> Value:
    rows = [op.example(x.shape[-2]) for x in (x1, x2)]
    is_large = compute_mode == "use_mm_for_euclid_dist" or any(n is None or n > 25 for n in rows)
    if p == 2 and is_large and not compute_mode.startswith("donot"):
        # As torch does at these sizes: all the differences at once would not fit in memory.
        a, b = _accumulated(op, x1), op.transpose(_accumulated(op, x2), -2, -1)
        squares = op.Add(op.ReduceSumSquare(a, axes=[-1]), op.ReduceSumSquare(b, axes=[-2]))
        return op.Sqrt(op.Relu(op.Sub(squares, op.MatMul(op.Mul(a, 2), b))))
    return vector_norm(op, op.Sub(op.unsqueeze(x1, -2), op.unsqueeze(x2, -3)), p, -1)


@exports("torch.cumsum")
def cumsum(op: Builder, x: Value, dim: int, *, dtype: Any = None) -> Value:
    return op.CumSum(_accumulated(op, x), dim) if x.rank else x


def _trapezoid(
    is_running: bool, op: Builder, y: Value, x: Value | None = None, *, dx: Operand = 1, dim: int = -1
) -> Value:
    axis = axis_of(y, dim) - y.rank
    y = op.cast(y, op.result_type(y, x or dx))
    if x:
        x = op.cast(op.unsqueeze(x, *range(1, -axis)) if x.rank == 1 else x, y.dtype)
        dx = op.Sub(op.slice(x, x.rank + axis, 1), op.slice(x, x.rank + axis, 0, -1))
    sides = op.Add(op.slice(y, y.rank + axis, 1), op.slice(y, y.rank + axis, 0, -1))
    areas = op.Mul(op.cast(op.Mul(sides, op.cast(dx, y.dtype)), op.result.dtype), 0.5)
    return (cumsum if is_running else total)(op, areas, areas.rank + axis)


exports("torch.trapezoid", "torch.trapz")(partial(_trapezoid, False))
exports("torch.cumulative_trapezoid")(partial(_trapezoid, True))


@exports("torch.cumprod")
def cumprod(op: Builder, x: Value, dim: int, *, dtype: Any = None) -> Value:
    return op.CumProd(_accumulated(op, x), dim) if x.rank else x


@exports("torch.logcumsumexp")
def logcumsumexp(op: Builder, x: Value, dim: int) -> Value:
    return running(op, partial(log_of_sum, op), x, dim, -math.inf) if x.rank else x


def _running_extreme(kind: str, op: Builder, x: Value, dim: int) -> tuple[Value, Value]:
    axis = axis_of(x, dim)
    values = running(op, partial(op.extreme, kind), x, axis)
    places = op.unsqueeze(op.arange(op.size(x, axis)), *range(1, x.rank - axis))
    leads = equal(op, x, values)
    leads = op.Or(leads, op.IsNaN(x)) if x.dtype.is_floating_point else leads
    return values, running(op, partial(op.extreme, "Max"), op.Where(leads, places, 0), axis)


exports("torch.cummax")(partial(_running_extreme, "Max"))
exports("torch.cummin")(partial(_running_extreme, "Min"))
