"""Normalisation layers. Their weights stay as they are: runtimes fold them into a convolution."""

from collections.abc import Sequence
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.spatial import per_axis, trailing

Weight = Value | None


@exports("F.batch_norm")
def batch_norm(
    op: Builder,
    x: Value,
    running_mean: Weight,
    running_var: Weight,
    weight: Weight = None,
    bias: Weight = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if training or not running_mean:
        return _per_channel(op, _standardised(op, x, [0, *range(2, x.rank)], eps), weight, bias)
    x = op.cast(x, running_mean.dtype)
    scale, shift = _filled(op, x, [op.size(x, 1)], weight, bias)
    return op.BatchNormalization(x, scale, shift, running_mean, running_var, epsilon=float(eps))


@exports("F.instance_norm")
def instance_norm(
    op: Builder,
    x: Value,
    running_mean: Weight = None,
    running_var: Weight = None,
    weight: Weight = None,
    bias: Weight = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return batch_norm(op, x, running_mean, running_var, weight, bias, eps=eps)
    return op.InstanceNormalization(x, *_filled(op, x, [op.size(x, 1)], weight, bias), epsilon=float(eps))


@exports("torch.batch_norm")
def builtin_batch_norm(
    op: Builder,
    x: Value,
    weight: Weight,
    bias: Weight,
    running_mean: Weight,
    running_var: Weight,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    return batch_norm(op, x, running_mean, running_var, weight, bias, training, momentum, eps)


@exports("torch.native_batch_norm")
def native_batch_norm(op: Builder, x: Value, *args: Any) -> list[Value]:
    weight, bias, running_mean, running_var, training, momentum, eps = args
    y = batch_norm(op, x, running_mean, running_var, weight, bias, training, momentum, eps)
    if not training:
        return [y, *[op.constant([], x.dtype)] * 2]
    return [y, *map(op.flat, _saved_statistics(op, x, [0, *range(2, x.rank)], eps))]


@exports("torch.native_layer_norm")
def native_layer_norm(
    op: Builder, x: Value, normalized_shape: Sequence[Size], weight: Weight, bias: Weight, eps: float
) -> list[Value]:
    statistics = _saved_statistics(op, x, list(range(x.rank - len(normalized_shape), x.rank)), eps)
    return [layer_norm(op, x, normalized_shape, weight, bias, eps), *statistics]


@exports("torch.native_group_norm")
def native_group_norm(op: Builder, x: Value, weight: Weight, bias: Weight, *args: Any) -> list[Value]:
    batch, channels, area, groups, eps = args
    statistics = _saved_statistics(op, op.reshape(x, [batch, groups, channels // groups * area]), [2], eps)
    return [group_norm(op, x, groups, weight, bias, eps), *[op.Squeeze(y, [2]) for y in statistics]]


def _saved_statistics(op: Builder, x: Value, axes: list[int], eps: float) -> list[Value]:
    """The mean and the reciprocal of the standard deviation, which torch keeps for the backward pass."""
    mean = op.ReduceMean(x, axes=axes)
    variance = op.ReduceMean(op.Pow(op.Sub(x, mean), op.cast(2, x.dtype)), axes=axes)
    return [mean, op.Reciprocal(op.Sqrt(op.Add(variance, eps)))]


@exports("F.group_norm", "torch.group_norm")
def group_norm(
    op: Builder,
    x: Value,
    num_groups: int,
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    # onnxruntime has no kernel for GroupNormalization, and the formula that it runs instead loses digits.
    sizes = op.sizes(x)
    if x.rank == 3 and x.shape[1] == num_groups:
        # With no Reshape it would read as an InstanceNorm, which torch refuses to run on a length of 1.
        normed = instance_norm(op, op.Reshape(x, [0, 0, -1]), eps=eps)
        return _per_channel(op, op.Reshape(normed, [0, 0, -1]), weight, bias)
    groups = op.reshape(x, [sizes[0], num_groups, op.product([sizes[1] // num_groups, *sizes[2:]])])
    return _per_channel(op, op.reshape(instance_norm(op, groups, eps=eps), sizes, x.shape), weight, bias)


@exports("F.layer_norm", "torch.layer_norm")
def layer_norm(
    op: Builder,
    x: Value,
    normalized_shape: Sequence[Size],
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    count = len(per_axis(normalized_shape, 1))
    if not op.has("LayerNormalization"):
        return _scaled(op, _standardised(op, x, list(range(-count, 0)), eps), weight, bias)
    x = op.cast(x, (weight or bias or x).dtype)
    scale, shift = _filled(op, x, op.sizes(x)[-count:], weight, bias)
    return op.LayerNormalization(x, scale, bias and shift, axis=-count, epsilon=float(eps))


@exports("F.rms_norm", "torch.rms_norm")
def rms_norm(
    op: Builder, x: Value, normalized_shape: Sequence[Size], weight: Weight = None, eps: float | None = None
) -> Value:
    count = len(per_axis(normalized_shape, 1))
    eps = torch.finfo(_precise(x)).eps if eps is None else eps
    if op.has("RMSNormalization") and (weight or x).dtype == x.dtype:
        scale, _ = _filled(op, x, op.sizes(x)[-count:], weight, None)
        return op.RMSNormalization(x, scale, axis=-count, epsilon=float(eps))
    return _scaled(op, _over_rms(op, op.cast(x, _precise(x)), list(range(-count, 0)), eps), weight, None)


@exports("F.local_response_norm")
def local_response_norm(
    op: Builder, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Value:
    # These are onnxruntime's limits, and ONNX centres an even window differently.
    if x.rank == 4 and size % 2 and min(alpha, beta) > 0:
        return op.LRN(x, size=size, alpha=float(alpha), beta=float(beta), bias=float(k))
    sizes = op.sizes(x)
    squares = op.reshape(op.Mul(x, x), [sizes[0], 1, sizes[1], op.product(sizes[2:])])
    pads = [size // 2, 0, (size - 1) // 2, 0]
    mean = op.AveragePool(squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    return op.Div(x, op.Pow(op.Add(op.Mul(op.reshape(mean, sizes), alpha), k), op.cast(beta, x.dtype)))


@exports("torch._weight_norm")
def weight_norm(op: Builder, v: Value, g: Value, dim: int = 0) -> Value:
    axes = [axis for axis in range(v.rank) if dim == -1 or axis != dim % v.rank]
    return op.Mul(v, op.Div(g, op.ReduceL2(v, axes=axes) if axes else op.Abs(v)))


def _precise(x: Value) -> torch.dtype:
    """Squares overflow in half precision."""
    return torch.promote_types(x.dtype, torch.float32)


def _standardised(op: Builder, x: Value, axes: list[int], eps: float) -> Value:
    x = op.cast(x, _precise(x))
    return _over_rms(op, op.Sub(x, op.ReduceMean(x, axes=axes)), axes, eps)


def _over_rms(op: Builder, x: Value, axes: list[int], eps: float) -> Value:
    # onnxruntime fuses the Pow with the next product, and fails if that widens an axis of 1.
    squares = op.Mul(x, x) if x.shape[-1:] == (1,) else op.Pow(x, op.constant(2, x.dtype))
    mean_square = op.ReduceMean(squares, axes=axes)
    return op.Div(x, op.Sqrt(op.Add(mean_square, eps)))


def _scaled(op: Builder, x: Value, weight: Weight, bias: Weight) -> Value:
    x = op.Mul(x, op.cast(weight, x.dtype)) if weight else x
    return op.Add(x, op.cast(bias, x.dtype)) if bias else x


def _per_channel(op: Builder, x: Value, weight: Weight, bias: Weight) -> Value:
    return _scaled(op, x, *[item and trailing(op, item, x.rank - 2) for item in (weight, bias)])


def _filled(op: Builder, x: Value, sizes: Sequence[Size], weight: Weight, bias: Weight) -> list[Value]:
    """The weight and bias, with ones and zeros in place of those left out."""
    return [
        op.cast(item or op.full(sizes, fill, x.dtype), x.dtype) for item, fill in [(weight, 1), (bias, 0)]
    ]
