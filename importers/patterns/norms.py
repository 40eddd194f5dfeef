"""Batch, layer, RMS, group and instance norms."""

import math
import re
from typing import Any

import torch
from onnx import TensorProto

from roundtrip.importers.frontend.node_scopes import same_module
from roundtrip.importers.frontend.queries import Weight, dims, same_dims, tidy
from roundtrip.importers.patterns.formula import Term, close, op
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.patterns.reductions import mean, require_restored, restored
from roundtrip.importers.patterns.registry import Rule, Seen, layer, recognises, require
from roundtrip.onnx.graph import Value


def _is_all(weight: Weight, number: float) -> bool:
    return not weight.tensor.is_meta and bool((weight.tensor == number).all())


def _learnt(w: Weight, b: Weight | None) -> tuple[Weight | None, Weight | None]:
    """The weights, less the ones and zeros that torch's exporters make up for a layer that has none."""

    def made_up(weight: Weight, number: float) -> bool:
        name = weight.name
        return bool(re.fullmatch(r"val_\d+|.*/Constant(_\d+)?_output_0", name)) and _is_all(weight, number)

    return (None, None) if made_up(w, 1) and (not b or made_up(b, 0)) else (w, b)


def _spatial_axes(x: Value, *weights: Weight) -> int:
    require(2 <= len(dims(x)) <= 5, "torch has no norm of this rank")
    require(len({weight.shape for weight in weights}) == 1 == len(weights[0].shape), "it is not by channel")
    require(all(weight.value.code == x.code for weight in weights), "the precisions differ")
    return max(len(dims(x)) - 2, 1)


@recognises(
    lambda x, w, b, average, variance, given: op.BatchNormalization(x, w, b, average, variance, others=given)
)
def batch_norm(x: Value, w: Weight, b: Weight, average: Weight, variance: Weight, given: Any) -> Rule:
    require(not given.get("training_mode") and given.get("is_test", 1), "it uses the batch's statistics")
    require(given.get("spatial", 1), "it is not by channel")
    scale, shift = _learnt(w, b)
    made = layer(
        f"BatchNorm{_spatial_axes(x, w, b, average, variance)}d",
        {"weight": scale, "bias": shift},
        num_features=w.shape[0],
        eps=_eps(given["epsilon"]),
        momentum=round(1 - tidy(given["momentum"]), 7),
        affine=scale is not None,
    )
    return with_statistics(made, average, variance)


def _eps(number: float) -> float:
    require(0 < number < math.inf, "torch needs a positive epsilon")
    return tidy(number)


def _is_one_point(x: Value) -> bool:
    """torch refuses to normalise a channel that has one element."""
    return all(size == 1 for size in dims(x)[2:])


def _may_be_one_point(x: Value) -> bool:
    return all(size == 1 or not isinstance(size, int) for size in dims(x)[2:])


def _instance_norm(
    axes: int, channels: int, w: Weight | None, b: Weight | None, eps: float
) -> RecognisedLayer:
    settings: Any = {"num_features": channels, "eps": _eps(eps), "affine": w is not None}
    return with_statistics(layer(f"InstanceNorm{axes}d", {"weight": w, "bias": b}, **settings), None, None)


def with_statistics(
    made: RecognisedLayer, average: Weight | None, variance: Weight | None
) -> RecognisedLayer:
    for role, statistic in (("running_mean", average), ("running_var", variance)):
        made.spec.buffers[role] = statistic.tensor if statistic else None
        made.file_names[role] = statistic.name if statistic else ""
    made.spec.buffers["num_batches_tracked"] = torch.tensor(0) if average else None
    return made


def group_norm_layer(
    x: Value, groups: int, channels: int, w: Weight | None, b: Weight | None, eps: float
) -> RecognisedLayer:
    require(groups > 0 and channels % groups == 0, "the groups do not divide the channels")
    require(groups < channels or not _is_one_point(x), "there is nothing to average over")
    weights = {"weight": w and w.reshape(channels), "bias": b and b.reshape(channels)}
    settings = {"num_groups": groups, "num_channels": channels, "eps": _eps(eps), "affine": w is not None}
    return layer("GroupNorm", weights, **settings)


def _grouped_instance_norm(x: Term, w: Term, b: Term, the: Any) -> Term:
    grouped = op.Reshape(x, the.grouping, allowzero=...).named(the.groups)
    normed = op.Reshape(
        op.InstanceNormalization(grouped, the.ones, the.zeros, epsilon=the.eps), the.back, allowzero=...
    )
    return (normed.named(the.y) * w + b).named(the.total) | normed.named(the.y)


@recognises(_grouped_instance_norm)
def grouped_instance_norm(
    x: Value,
    w: Weight | None,
    b: Weight | None,
    ones: Weight,
    zeros: Weight,
    eps: float,
    grouping: Seen,
    back: Seen,
    groups: Seen,
    y: Seen,
    total: Seen | None,
) -> Rule:
    """How torch's exporters write GroupNorm."""
    require(len(dims(x)) >= 2 and same_dims(dims(x), dims(y)), "the shape does not come back")
    require(len(dims(groups)) == 3 and same_dims(dims(x)[:1], dims(groups)[:1]), "the batch is regrouped")
    require(_is_all(ones, 1) and _is_all(zeros, 0), "the groups are scaled")
    require(total is None or same_module(y, total), "another module scales it")
    w, b = _learnt(w, b) if w else (w, b)
    channels = dims(x)[1] if w is None else w.tensor.numel()
    require(isinstance(channels, int) and (channels > 1 or dims(x)[1] == 1), "the channels are not known")
    assert isinstance(channels, int)
    require(all(p.lies_along(1, channels, len(dims(x))) for p in (w, b) if p), "it is not scaled by channel")
    return group_norm_layer(x, ones.tensor.numel(), channels, w, b, eps)


@recognises(
    lambda x, w, b, ones, zeros, eps, y, total: (
        op.InstanceNormalization(x, ones, zeros, epsilon=eps).named(y) * w + b
    ).named(total)
)
def group_norm_by_channel(
    x: Value, w: Weight, b: Weight, ones: Weight, zeros: Weight, eps: float, y: Seen, total: Seen
) -> Rule:
    """The same with a group for each channel, where an optimiser has dropped the reshapes."""
    channels = ones.tensor.numel()
    require(_learnt(ones, zeros) == (None, None) and same_module(y, total), "it is scaled twice")
    require(
        all(p.lies_along(1, channels, max(len(dims(x)), 2)) for p in (w, b)) and dims(x),
        "it is not scaled by channel",
    )
    return group_norm_layer(x, channels, channels, w, b, eps)


@recognises(lambda x, w, b, eps: op.InstanceNormalization(x, w, b, epsilon=eps))
def instance_norm(x: Value, w: Weight, b: Weight, eps: float) -> Rule:
    require(not _is_one_point(x), "there is nothing to average over")
    is_grouped = (node := x.producer) is not None and node.op_type == "Reshape" and len(dims(x)) == 3
    require(not (is_grouped and _may_be_one_point(x)), "it may be a GroupNorm, which takes one element too")
    return _instance_norm(_spatial_axes(x, w, b), w.shape[0], *_learnt(w, b), eps)


@recognises(
    lambda x, w, b, groups, eps, y: op.GroupNormalization(x, w, b, num_groups=groups, epsilon=eps).named(y)
)
def group_norm(x: Value, w: Weight, b: Weight, groups: int, eps: float, y: Seen) -> Rule:
    node = y.producer
    require((node and node.version >= 21) or dims(x)[1:2] == (groups,), "it is scaled by group")
    _spatial_axes(x, w, b)
    return group_norm_layer(x, groups, w.shape[0], w, b, eps)


def _over_axes(kind: str, x: Value, axes: Any, w: Weight | None, b: Weight | None, eps: float) -> Rule:
    """A LayerNorm or RMSNorm over these axes, or the InstanceNorm that it amounts to."""
    require(type(axes) is tuple and axes and x.is_float, "it has no axes")
    require(all(p.value.code == x.code for p in (w, b) if p), "the precisions differ")
    require(dims(x) or max(axes) < 0, "the rank is not known")
    rank = len(dims(x)) or -min(axes)
    axes = sorted({axis % rank for axis in axes})
    given = [(1,) * (rank - len(p.shape)) + p.shape for p in (w, b) if p]
    require(len(set(given)) <= 1 and all(len(shape) == rank for shape in given), "the weights add axes")
    if kind == "LayerNorm" and w and b and 2 < rank < 6 and axes == list(range(2, rank)):
        channels = w.tensor.numel()
        if w.lies_along(1, channels, rank) and dims(x)[1] == channels and not _may_be_one_point(x):
            return _instance_norm(rank - 2, channels, w.reshape(channels), b.reshape(channels), eps)
    known = [dims(x)[axis] if dims(x) else None for axis in axes]
    sizes: Any = tuple(given[0][axis] for axis in axes) if given else tuple(known)
    require(all(isinstance(size, int) for size in sizes), "the size is not known")
    require(not w or math.prod(sizes) == w.tensor.numel(), "it is scaled along another axis")
    fits = [size == dim if isinstance(dim, int) else size > 1 for size, dim in zip(sizes, known)]
    require(all(fits), "the weight is broadcast")
    weights = {"weight": w and w.reshape(*sizes)}
    settings = {"normalized_shape": sizes, "eps": _eps(eps), "elementwise_affine": w is not None}
    if kind == "LayerNorm":
        weights["bias"], settings["bias"] = b and b.reshape(*sizes), b is not None or w is None
    made = layer(kind, weights, **settings)
    if axes == list(range(rank - len(axes), rank)):
        return made
    require(len(axes) == 1 and dims(x), "the axes are not the last ones")
    return lambda x: made(x.movedim(axes[0], -1)).movedim(-1, axes[0])


def _from_axis(x: Value, axis: int) -> tuple[int, ...]:
    return tuple(range(axis, 0 if axis < 0 else len(dims(x))))


@recognises(lambda x, w, b, axis, eps: op.LayerNormalization(x, w, b, axis=axis, epsilon=eps, stash_type=...))
def layer_norm(x: Value, w: Weight, b: Weight | None, axis: int, eps: float) -> Rule:
    return _over_axes("LayerNorm", x, _from_axis(x, axis), *_learnt(w, b), eps)


@recognises(lambda x, w, axis, eps: op.RMSNormalization(x, w, axis=axis, epsilon=eps, stash_type=...))
def rms_norm(x: Value, w: Weight, axis: int, eps: float) -> Rule:
    return _over_axes("RMSNorm", x, _from_axis(x, axis), *_learnt(w, None), eps)


def _scaled(numerator: Term, square: Term) -> Term:
    return numerator / op.Sqrt(square) | numerator * op.Pow(square, -0.5)


def layer_norm_formula(x: Term, w: Term, b: Term, eps: Term, the: Any) -> Term:
    average = mean(x, the)
    middle = restored(average).named(the.centre)
    centred = x - middle
    by_squares = mean(x * x, the) - average * average
    # Keras corrects for the rounding of the mean.
    squares, rest = mean(centred * centred, the), mean(centred, the)
    variance = squares | by_squares | op.Max(by_squares | squares - rest * rest, 0.0)
    square = restored(variance).named(the.spread) + eps
    weighted = _scaled(centred * w, square)
    # Keras scales first, and moves the mean into the bias.
    folded = _scaled(x * w, square) + (b - _scaled(middle * w, square))
    # In half precision, torch's older exporter widens the middle part.
    wide = op.Cast(centred, to=TensorProto.FLOAT) | op.Cast(centred, to=TensorProto.DOUBLE)
    narrowed = op.Cast(_scaled(wide, mean(wide * wide, the).named(the.spread) + eps), to=...)
    weighted |= narrowed * w
    return (weighted + b | folded | weighted | _scaled(centred, square) | narrowed).named(the.total)


def _require_mean(x: Value, axes: Any, share: float | None) -> None:
    if share is not None:
        sizes: Any = [dims(x)[axis] for axis in axes or () if -len(dims(x)) <= axis < len(dims(x))]
        require(sizes and all(isinstance(size, int) and size for size in sizes), "the size is not known")
        require(close(share, 1 / math.prod(sizes), torch.float32), "the sum is not divided by its length")


@recognises(layer_norm_formula)
def spelt_layer_norm(
    x: Value,
    w: Weight | None,
    b: Weight | None,
    eps: float,
    axes: Any,
    share: float | None,
    kept: int,
    centre: Seen,
    spread: Seen,
    total: Seen,
) -> Rule:
    _require_mean(x, axes, share)
    require_restored(x, axes, kept, centre, spread)
    require(total.code == x.code, "the precisions differ")
    require(not w or same_module(spread, total), "another module scales it")
    return _over_axes("LayerNorm", x, axes, w, b, eps)


def _spelt_rms_norm(x: Term, w: Term, eps: Term, the: Any) -> Term:
    def square(of: Term) -> Term:
        return restored(mean(of * of, the)).named(the.spread) + eps

    # Like torch's own layer, models in half precision do the sums in single.
    single = op.Cast(x, to=TensorProto.FLOAT)
    widened = op.Cast(_scaled(single, square(single)) | _scaled(x, square(single) | square(x)), to=...)
    return (widened * w | _scaled(x * w, square(x)) | _scaled(x, square(x))).named(the.total)


@recognises(_spelt_rms_norm)
def spelt_rms_norm(
    x: Value,
    w: Weight | None,
    eps: float,
    axes: Any,
    share: float | None,
    kept: int,
    spread: Seen,
    total: Seen,
) -> Rule:
    _require_mean(x, axes, share)
    require_restored(x, axes, kept, spread)
    require(total.code == x.code, "the precisions differ")
    require(not w or same_module(spread, total), "another module scales it")
    return _over_axes("RMSNorm", x, axes, w, None, eps)
