"""Results of the costly layers without their arithmetic. While only calls are compared, no value matters."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# A call on fewer elements than this is as quick to compute.
_LARGE = 1 << 12
_SAME_SHAPE = re.compile(
    r"(batch|layer|group|rms)_norm|(relu6?|gelu|silu|sigmoid|tanh|hardswish|hardsigmoid|hardtanh|leaky_relu)_?"
)
_BY_SAMPLE = re.compile(r"linear|conv(_transpose)?[123]d|(adaptive_)?(max|avg)_pool[123]d")


class _Uncomputed(torch.autograd.Function):
    """Memory that is never touched, and that requires a gradient if the real result would."""

    @staticmethod
    def forward(ctx: Any, shape: Any, dtype: torch.dtype, *given: torch.Tensor) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=given[0].device)


def skipped(func: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    """What the call would return, with no values in it. None if it has to be made."""
    if (rule := _rule_for(name)) is None or not args or not all(x.is_floating_point() for x in tensors[:1]):
        return None
    if not tensors or tensors[0] is not args[0] or max(x.numel() for x in tensors) < _LARGE:
        return None
    if (shape := rule(func, *args, **kwargs)) is None:
        return None
    if name.endswith("_") or kwargs.get("inplace"):
        return args[0]
    result = _Uncomputed.apply(shape, args[0].dtype, *tensors)
    return (result, None) if rule is _attention else result


@cache
def _rule_for(name: str) -> Callable[..., Any] | None:
    if _SAME_SHAPE.fullmatch(name):
        return _same
    if _BY_SAMPLE.fullmatch(name):
        return _by_sample
    if name in ("add", "add_", "mul", "mul_"):
        return _elementwise
    return _addmm if name == "addmm" else _attention if name == "multi_head_attention_forward" else None


def _same(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return x.shape if x.is_contiguous() else None


def _by_sample(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The real kernel on a batch of none, which takes the same sizes and fails on the same."""
    is_batched = x.ndim > 1 and (func.__name__ == "linear" or x.ndim == int(func.__name__[-2]) + 2)
    if not is_batched or not (x.is_contiguous() or func.__name__ == "linear"):
        return None
    none = func(x[:0], *args, **kwargs)
    return (x.shape[0], *none.shape[1:]) if isinstance(none, torch.Tensor) and none.dtype == x.dtype else None


def _addmm(func: Any, bias: torch.Tensor, a: Any = None, b: Any = None, **kwargs: Any) -> Any:
    return (a.shape[0], func(bias, a[:0], b).shape[1]) if b is not None and bias.ndim == 1 else None


def _elementwise(func: Any, x: torch.Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Any:
    fits = isinstance(other, torch.Tensor) and (other.dtype, other.ndim) == (x.dtype, x.ndim)
    is_plain = fits and x.is_contiguous() and other.is_contiguous() and "out" not in kwargs
    return x.shape if is_plain and all(n in (1, size) for n, size in zip(other.shape, x.shape)) else None


def _attention(func: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    drops = kwargs.get("training", True) and args[9]
    return None if drops or kwargs.get("need_weights", True) else query.shape
