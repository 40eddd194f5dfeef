"""Normalisations, and Dropout."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.common import MICROSOFT, along, as_type, expect, widened
from roundtrip.importers.registry import imports

# The types that `stash_type` may name. Statistics are computed in float32 or wider whichever it is.
_STASH_TYPES = {1: torch.float32, 10: torch.float16, 11: torch.float64, 16: torch.bfloat16}


@imports("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    is_test: int = 1,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Tensor | tuple[Tensor, ...]:
    # `F.batch_norm` has no gradient for statistics that are computed. Stored ones become a layer earlier.
    real = widened(x)

    def normalised(mean: Tensor, variance: Tensor) -> Tensor:
        terms = [widened(mean), widened(scale) * torch.rsqrt(widened(variance) + epsilon), widened(bias)]
        shift, gain, offset = [along(term, 1, max(x.ndim, 2)) if term.ndim == 1 else term for term in terms]
        return as_type(torch.addcmul(offset, real - shift, gain), x.dtype)

    if is_test and not training_mode and outputs == 1:
        return normalised(mean, variance)
    axes = [0, *range(2, x.ndim)] if spatial else [0]
    batch_variance, batch_mean = torch.var_mean(real, axes, correction=0)
    running = [
        as_type(old * momentum + new * (1 - momentum), old.dtype)
        for old, new in [(mean, batch_mean), (variance, batch_variance)]
    ]
    # What is saved for the backward pass is not specified. This is what onnxruntime saves.
    saved = [as_type(item, x.dtype) for item in (batch_mean, torch.rsqrt(batch_variance + epsilon))]
    return normalised(batch_mean, batch_variance), *running, *saved


@imports("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    # The spellings in `F` refuse an image of one pixel.
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@imports("GroupNormalization", since=21)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int
) -> Tensor:
    expect("stash_type", stash_type, _STASH_TYPES)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@imports("GroupNormalization")
def group_norm_by_group(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int) -> Tensor:
    # Before opset 21, there is one scale and one bias for each group.
    scale, bias = [item.repeat_interleave(x.shape[1] // item.shape[0]) for item in (scale, bias)]
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@imports("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    expect("stash_type", stash_type, _STASH_TYPES)
    axes = _axes_from(x, axis)
    if _covers(scale, x, axes) and (bias is None or _covers(bias, x, axes)):
        y = F.layer_norm(x, scale.shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
        y = y if bias is None else y + bias
    if outputs == 1:
        return (y,)
    variance, mean = torch.var_mean(widened(x), axes, correction=0, keepdim=True)
    return y, *[as_type(item, _STASH_TYPES[stash_type]) for item in (mean, torch.rsqrt(variance + epsilon))]


@imports("RMSNormalization", "SimplifiedLayerNormalization")
@imports("SimplifiedLayerNormalization", domain=MICROSOFT)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int = 1
) -> tuple[Tensor, ...]:
    expect("stash_type", stash_type, _STASH_TYPES)
    axes = _axes_from(x, axis)
    if _covers(scale, x, axes):
        y = F.rms_norm(x, scale.shape, scale, epsilon)
    else:
        y = as_type(F.rms_norm(x, x.shape[axis:], eps=epsilon), scale.dtype) * scale
    if outputs == 1:
        return (y,)
    inverse = torch.rsqrt(widened(x).square().mean(axes, keepdim=True) + epsilon)
    return y, as_type(inverse, _STASH_TYPES[stash_type])


def _axes_from(x: Tensor, axis: int) -> list[int]:
    return list(range(axis if axis < 0 else axis - x.ndim, 0))


def _covers(weight: Tensor, x: Tensor, axes: list[int]) -> bool:
    """Whether a weight applies to the axes as it is, with no broadcast or cast."""
    return weight.ndim == len(axes) and weight.dtype == x.dtype and all(size != 1 for size in weight.shape)


@imports("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    expect("p", p, (1, 2))
    # Dividing by the largest element first keeps the powers in range, and changes nothing else.
    real = widened(x)
    largest = real.detach().abs().amax(axis, keepdim=True)
    scaled = real / largest.masked_fill(largest == 0, 1)
    return as_type(F.normalize(scaled, p, axis, eps=0.5), x.dtype)


@imports("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    deviation, mean = torch.std_mean(widened(x), axes or None, correction=0, keepdim=True)
    return as_type((x - mean) / (deviation + epsilon), x.dtype)


@imports("LRN")
def lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    if size % 2:
        return as_type(F.local_response_norm(widened(x), size, alpha, beta, bias), x.dtype)
    # An even window reaches further up in ONNX, and further down in torch.
    return as_type(F.local_response_norm(widened(x).flip(1), size, alpha, beta, bias).flip(1), x.dtype)


@imports("Dropout", since=10)
def dropout(
    x: Tensor, ratio: float | None = None, training: bool | None = None, *, seed: int | None, outputs: int
) -> Tensor | tuple[Tensor, Tensor]:
    ratio = 0.5 if ratio is None else ratio
    if not training or ratio == 0:
        return x if outputs == 1 else (x, torch.ones_like(x, dtype=torch.bool))
    if seed is None and outputs == 1:
        return F.dropout(x, ratio)
    if seed is None:
        kept = torch.rand_like(x, dtype=torch.float32) >= ratio
    else:
        # The specification names no generator. This is the one that ONNX's reference uses.
        draws = np.random.RandomState(seed % 2**32).uniform(size=[int(size) for size in x.shape])
        kept = torch.as_tensor(draws >= ratio, device=x.device)
    return x * kept / (1 - ratio), kept


@imports("Dropout")
def dropout_with_typed_mask(
    x: Tensor, *, is_test: int = 1, ratio: float, outputs: int
) -> Tensor | tuple[Tensor, Tensor]:
    # Before opset 10, the mask has the input's type.
    result = dropout(x, ratio, not is_test, seed=None, outputs=outputs)
    return (result[0], result[1].to(x.dtype)) if isinstance(result, tuple) else result
