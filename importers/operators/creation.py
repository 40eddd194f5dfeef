"""Operators that make a tensor from sizes and numbers. With no tensor input, it is on the default device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundtrip.importers.operators.axes import is_literal
from roundtrip.importers.operators.casts import torch_dtype
from roundtrip.importers.operators.common import whole
from roundtrip.importers.registry import imports


@imports("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Tensor | None) -> Tensor:
    if value is None:
        return torch.zeros(shape, dtype=torch.float32)
    return torch.full(shape, value.item(), dtype=value.dtype)


@imports("Range")
def number_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    numbers: list[Any] = [start.item(), limit.item(), delta.item()]
    first, end, step = numbers
    if start.dtype.is_floating_point:
        dtype = torch_dtype(stash_type) if start.dtype.itemsize < 4 else start.dtype
        count = max(math.ceil((end - first) / step), 0)
        values: Tensor = first + torch.arange(count, dtype=dtype, device=start.device) * step
        return values.to(start.dtype)
    # torch refuses a limit on the wrong side of the start, where ONNX gives an empty result.
    if (end < first if step > 0 else end > first) is not False:
        end = torch.sym_max(end, first) if step > 0 else torch.sym_min(end, first)
    bounds: Any = (end,) if is_literal(first, 0) and is_literal(step, 1) else (first, end, step)
    return torch.arange(*bounds, dtype=start.dtype, device=start.device)


@imports("EyeLike")
@whole
def eye_like(x: Tensor, *, dtype: int | None, k: int) -> Tensor:
    return torch.ones_like(x, dtype=torch.bool).triu(k).tril(k).to(_dtype_or(dtype, x))


@imports("RandomNormal")
def normal(*, shape: list[int], dtype: int, mean: float, scale: float, seed: float | None) -> Tensor:
    return _stretched(torch.randn(shape, dtype=torch_dtype(dtype), **_seeded(seed)), mean, scale)


@imports("RandomNormalLike")
def normal_like(x: Tensor, *, dtype: int | None, mean: float, scale: float, seed: float | None) -> Tensor:
    return _stretched(_like(torch.randn_like, torch.randn, x, dtype, seed), mean, scale)


@imports("RandomUniform")
def uniform(*, shape: list[int], dtype: int, low: float, high: float, seed: float | None) -> Tensor:
    return _stretched(torch.rand(shape, dtype=torch_dtype(dtype), **_seeded(seed)), low, high - low)


@imports("RandomUniformLike")
def uniform_like(x: Tensor, *, dtype: int | None, low: float, high: float, seed: float | None) -> Tensor:
    return _stretched(_like(torch.rand_like, torch.rand, x, dtype, seed), low, high - low)


@imports("Bernoulli")
def bernoulli(probabilities: Tensor, *, dtype: int | None, seed: float | None) -> Tensor:
    wanted = _dtype_or(dtype, probabilities)
    return torch.bernoulli(probabilities, **_seeded(seed, probabilities)).to(wanted)


@imports("Multinomial")
def multinomial(logits: Tensor, *, dtype: int, sample_size: int, seed: float | None) -> Tensor:
    samples = torch.multinomial(logits.softmax(-1), sample_size, replacement=True, **_seeded(seed, logits))
    return samples.to(torch_dtype(dtype))


def _dtype_or(code: int | None, x: Tensor) -> torch.dtype:
    return x.dtype if code is None else torch_dtype(code)


def _stretched(noise: Tensor, offset: float, scale: float) -> Tensor:
    noise = noise if scale == 1 else noise * scale
    return noise + offset if offset else noise


def _like(
    like: Callable[..., Tensor],
    sized: Callable[..., Tensor],
    x: Tensor,
    dtype: int | None,
    seed: float | None,
) -> Tensor:
    """In torch 2.9 only the overload with sizes takes a generator."""
    if seed is None:
        return like(x, dtype=_dtype_or(dtype, x))
    return sized(x.shape, dtype=_dtype_or(dtype, x), device=x.device, **_seeded(seed, x))


def _seeded(seed: float | None, like: Tensor | None = None) -> dict[str, Any]:
    """As in onnx.reference, a node with a seed draws the same numbers on every call."""
    if seed is None:
        return {}
    device = torch.get_default_device() if like is None else like.device
    return {"generator": torch.Generator(device).manual_seed(hash(seed))}
