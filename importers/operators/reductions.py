"""Operators that combine the elements along some axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundtrip.importers.operators.axes import at, is_literal, of_one_sign
from roundtrip.importers.operators.unsigned import ordered, selecting, wrapping
from roundtrip.importers.registry import Function, imports


def reduces(operator: str) -> Callable[[Function], Function]:
    """Register `function(x, dims, keepdim)`, which always gets at least one axis, as a Reduce operator."""

    def register(function: Function) -> Function:
        @imports(operator)
        def reduce(x: Tensor, axes: list[int] | None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Any:
            if axes:
                return function(x, axes, bool(keepdims))
            if noop_with_empty_axes or x.ndim == 0:
                # Each element is a set of its own, so it still gets its square or logarithm.
                return function(x.unsqueeze(0), [0], False)
            return function(x, list(range(x.ndim)), bool(keepdims))

        return function

    return register


def _over(function: Callable[..., Tensor], x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Call a torch reduction without spelling out defaults."""
    return function(x, dim=dims if len(dims) > 1 else dims[0], **({"keepdim": True} if keepdim else {}))


def _typed_like(result: Tensor, x: Tensor) -> Tensor:
    """torch adds and multiplies narrow integers in int64, and leaves the result there."""
    return result if x.dtype.is_floating_point or x.dtype == torch.int64 else result.to(x.dtype)


@reduces("ReduceSum")
@wrapping
def total(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _typed_like(_over(torch.sum, x, dims, keepdim), x)


@reduces("ReduceMean")
def mean(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    if x.dtype.is_floating_point:
        return _over(torch.mean, x, dims, keepdim)
    count = total(torch.ones_like(x, dtype=torch.int64), dims, keepdim).clamp(min=1)
    return torch.div(total(x.long(), dims, keepdim), count, rounding_mode="trunc").to(x.dtype)


@reduces("ReduceProd")
@wrapping
def product(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    result = x
    for dim in sorted(of_one_sign(dims, x), key=abs, reverse=True):
        result = _over(torch.prod, result, [dim], keepdim)
    return _typed_like(result, x)


@reduces("ReduceMax")
def maximum(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _extreme(torch.amax, x, dims, keepdim, of_nothing=_limits(x.dtype)[0])


@reduces("ReduceMin")
def minimum(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _extreme(torch.amin, x, dims, keepdim, of_nothing=_limits(x.dtype)[1])


def _extreme(
    function: Callable[..., Tensor], x: Tensor, dims: list[int], keepdim: bool, of_nothing: float
) -> Tensor:
    if any(is_literal(x.shape[dim], 0) for dim in dims):
        return torch.full_like(total(x, dims, keepdim), of_nothing)
    return selecting(lambda x: _over(function, x, dims, keepdim))(x)


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@reduces("ReduceL1")
def l1_norm(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return total(x.abs() if x.dtype.is_signed else x, dims, keepdim)


@reduces("ReduceSumSquare")
@wrapping
def sum_of_squares(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _typed_like(_over(torch.sum, x * x, dims, keepdim), x)


@reduces("ReduceL2")
def l2_norm(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _in_floats(lambda x: _over(torch.linalg.vector_norm, x, dims, keepdim), x)


@reduces("ReduceLogSum")
def log_sum(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _in_floats(lambda x: _over(torch.sum, x, dims, keepdim).log(), x)


@reduces("ReduceLogSumExp")
def log_sum_exp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _in_floats(lambda x: _over(torch.logsumexp, x, dims, keepdim), x)


def _in_floats(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Integers need floats, and a sum of halves can overflow where its root or logarithm does not."""
    if x.dtype in (torch.float32, torch.float64):
        return function(x)
    return function(x.float() if x.dtype.is_floating_point else x.double()).to(x.dtype)


@imports("ArgMax")
def arg_max(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return _index_of(torch.argmax, ordered(x), axis, bool(keepdims), select_last_index)


@imports("ArgMin")
def arg_min(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return _index_of(torch.argmin, ordered(x), axis, bool(keepdims), select_last_index)


def _index_of(function: Callable[..., Tensor], x: Tensor, axis: int, keepdim: bool, last: int) -> Tensor:
    if last:
        return x.shape[axis] - 1 - _over(function, x.flip(axis), [axis], keepdim)
    return _over(function, x, [axis], keepdim)


@imports("CumSum")
@wrapping
def running_sum(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
    return _running(torch.cumsum, 0, x, axis, exclusive, reverse)


@imports("CumProd")
@wrapping
def running_product(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
    return _running(torch.cumprod, 1, x, axis, exclusive, reverse)


def _running(
    function: Callable[..., Tensor], neutral: int, x: Tensor, axis: int, exclusive: int, reverse: int
) -> Tensor:
    if reverse:
        return _running(function, neutral, x.flip(axis), axis, exclusive, 0).flip(axis)
    terms = x
    if exclusive:
        terms = torch.cat([torch.full_like(at(x, {axis: slice(1)}), neutral), at(x, {axis: slice(-1)})], axis)
    return _typed_like(function(terms, axis), x)


@imports("LogCumSumExp")
def running_log_sum_exp(x: Tensor, *, axis: int) -> Tensor:
    return torch.logcumsumexp(x, axis)
