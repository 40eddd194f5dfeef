"""Loss functions, for models that return their loss."""

import math
from collections.abc import Callable
from typing import Any

import torch

from roundtrip._torch import legacy_get_string
from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.activations import log_softmax, logsigmoid
from roundtrip.exporters.rules.distances import pairwise_distance
from roundtrip.exporters.rules.embedding import one_hot
from roundtrip.exporters.rules.reductions import mean
from roundtrip.exporters.rules.shapes import with_rank
from roundtrip.exporters.rules.spatial import trailing

# The loss of each element, alone or with the weights whose sum a mean divides by.
Losses = Value | tuple[Value, Value]
Formula = Callable[..., Losses]
Weight = Value | None


def loss(target: str) -> Callable[[Formula], Formula]:
    """Register a formula for the loss of each element, and reduce what it gives as the call asks."""

    def register(formula: Formula) -> Formula:
        @exports(target)
        def rule(
            op: Builder,
            *args: Any,
            size_average: bool | None = None,
            reduce: bool | None = None,
            reduction: str = "mean",
            **kwargs: Any,
        ) -> Value:
            if size_average is not None or reduce is not None:
                reduction = legacy_get_string(size_average, reduce, emit_warning=False)
            if args and not args[0].dtype.is_floating_point:
                args = tuple(op.cast(x, op.result.dtype) if type(x) is Value else x for x in args)
            return _reduced(op, formula(op, *args, **kwargs), reduction)

        return formula

    return register


def _reduced(op: Builder, result: Losses, reduction: str) -> Value:
    losses, weights = result if isinstance(result, tuple) else (result, None)
    if reduction == "none" or (losses.rank == 0 and not weights):
        return losses
    if reduction == "mean" and not weights:
        return mean(op, losses)
    total = op.ReduceSum(losses, keepdims=0)
    if reduction == "sum":
        return total
    return op.Div(total, op.ReduceSum(weights, keepdims=0) if weights else op.size(losses, 0))


def _weighted(op: Builder, losses: Value, weight: Weight) -> Value:
    return op.Mul(losses, op.cast(weight, losses.dtype)) if weight else losses


def _error(op: Builder, x: Value, target: Value) -> Value:
    return op.Abs(op.Sub(*op.promote(x, target)))


def _xlogx(op: Builder, x: Value) -> Value:
    return op.Mul(x, op.Log(op.Add(x, op.cast(op.Not(op.cast(x, torch.bool)), x.dtype))))


@loss("F.l1_loss")
def l1(op: Builder, x: Value, target: Value, weight: Weight = None) -> Losses:
    losses = _weighted(op, _error(op, x, target), weight)
    return (losses, op.cast(weight, losses.dtype)) if weight else losses


@loss("F.mse_loss")
def mse(op: Builder, x: Value, target: Value, weight: Weight = None) -> Losses:
    error = op.Sub(*op.promote(x, target))
    losses = _weighted(op, op.Mul(error, error), weight)
    return (losses, op.cast(weight, losses.dtype)) if weight else losses


@loss("F.huber_loss")
def huber(op: Builder, x: Value, target: Value, delta: float = 1.0, weight: Weight = None) -> Value:
    error = _error(op, x, target)
    near = op.Clip(error, None, delta)
    return _weighted(op, op.Mul(near, op.Sub(error, op.Mul(near, 0.5))), weight)


@loss("F.smooth_l1_loss")
def smooth_l1(op: Builder, x: Value, target: Value, beta: float = 1.0) -> Value:
    return op.Div(huber(op, x, target, beta), beta) if beta else _error(op, x, target)


@loss("F.nll_loss")
def nll(op: Builder, x: Value, target: Value, weight: Weight = None, ignore_index: int = -100) -> Losses:
    axis = min(x.rank - 1, 1)
    target = op.cast(op.reshape(target, []) if x.rank == 1 else target, torch.int64)
    counted = op.Not(op.Equal(target, ignore_index))
    classes = op.Mul(target, op.cast(counted, torch.int64))
    picked = op.Squeeze(op.GatherElements(x, op.unsqueeze(classes, axis), axis=axis), [axis])
    weights = _weighted(op, op.cast(counted, x.dtype), weight and op.Gather(weight, classes))
    return op.Where(counted, op.Mul(op.Neg(picked), weights), 0), weights


@loss("F.cross_entropy")
def cross_entropy(
    op: Builder,
    x: Value,
    target: Value,
    weight: Weight = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Losses:
    axis = min(x.rank - 1, 1)
    log_p = log_softmax(op, x, axis)
    surprise = op.Neg(_weighted(op, log_p, weight and trailing(op, weight, x.rank - axis - 1)))
    spread = op.Mul(op.ReduceMean(surprise, axes=[axis], keepdims=0), label_smoothing)
    if target.dtype.is_floating_point:
        losses = op.ReduceSum(_weighted(op, surprise, target), axes=[axis], keepdims=0)
        return op.Add(op.Mul(losses, 1 - label_smoothing), spread) if label_smoothing else losses
    result = nll(op, log_p, target, weight, ignore_index)
    assert isinstance(result, tuple)
    if not label_smoothing:
        return result
    spread = op.Where(op.Equal(op.reshape(target, op.sizes(spread)), ignore_index), 0, spread)
    return op.Add(op.Mul(result[0], 1 - label_smoothing), spread), result[1]


@loss("F.binary_cross_entropy")
def binary_cross_entropy(op: Builder, x: Value, target: Value, weight: Weight = None) -> Value:
    yes, no = (op.Clip(op.Log(p), -100) for p in (x, op.Sub(1, x)))
    return _weighted(op, op.Sub(op.Mul(op.Sub(target, 1), no), op.Mul(target, yes)), weight)


@loss("F.binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    op: Builder, x: Value, target: Value, weight: Weight = None, pos_weight: Weight = None
) -> Value:
    x, target = op.promote(x, target)
    yes = _weighted(op, op.Mul(target, logsigmoid(op, x)), pos_weight)
    return _weighted(op, op.Sub(op.Mul(op.Sub(1, target), op.Softplus(x)), yes), weight)


@loss("F.multilabel_soft_margin_loss")
def multilabel_soft_margin(op: Builder, x: Value, target: Value, weight: Weight = None) -> Value:
    losses = binary_cross_entropy_with_logits(op, x, target, weight)
    return op.Div(op.ReduceSum(losses, axes=[x.rank - 1], keepdims=0), op.size(x, -1))


@loss("F.kl_div")
def kl_div(op: Builder, x: Value, target: Value, log_target: bool = False) -> Value:
    x, target = op.promote(x, target)
    if log_target:
        return op.Mul(op.Exp(target), op.Sub(target, x))
    return op.Sub(_xlogx(op, target), op.Mul(target, x))


@loss("F.poisson_nll_loss")
def poisson_nll(
    op: Builder, x: Value, target: Value, log_input: bool = True, full: bool = False, eps: float = 1e-8
) -> Value:
    x, target = op.promote(x, target)
    rate, log_rate = (op.Exp(x), x) if log_input else (x, op.Log(op.Add(x, eps)))
    losses = op.Sub(rate, op.Mul(target, log_rate))
    if not full:
        return losses
    stirling = op.Add(op.Sub(_xlogx(op, target), target), op.Mul(op.Log(op.Mul(target, 2 * math.pi)), 0.5))
    return op.Add(losses, op.Where(op.Greater(target, 1), stirling, 0))


@loss("F.gaussian_nll_loss")
def gaussian_nll(
    op: Builder, x: Value, target: Value, var: Value | float, full: bool = False, eps: float = 1e-6
) -> Value:
    var = op.Clip(op.cast(var, x.dtype), eps)
    error = _error(op, x, target)
    var = trailing(op, var, x.rank - var.rank)
    doubled = op.Add(op.Log(var), op.Div(op.Mul(error, error), var))
    return op.Mul(op.Add(doubled, math.log(2 * math.pi)) if full else doubled, 0.5)


@loss("F.soft_margin_loss")
def soft_margin(op: Builder, x: Value, target: Value) -> Value:
    return op.Softplus(op.Neg(_weighted(op, x, target)))


@loss("F.margin_ranking_loss")
def margin_ranking(op: Builder, input1: Value, input2: Value, target: Value, margin: float = 0) -> Value:
    return op.Relu(op.Add(_weighted(op, op.Sub(input2, input1), target), margin))


@loss("F.hinge_embedding_loss")
def hinge_embedding(op: Builder, x: Value, target: Value, margin: float = 1.0) -> Value:
    apart = op.Where(op.Equal(target, 1), 0, op.Relu(op.Sub(margin, x)))
    return op.Add(apart, op.Where(op.Equal(target, -1), 0, x))


@loss("F.cosine_embedding_loss")
def cosine_embedding(op: Builder, input1: Value, input2: Value, target: Value, margin: float = 0) -> Value:
    def dot(a: Value, b: Value) -> Value:
        return op.ReduceSum(op.Mul(a, b), axes=[-1], keepdims=0)

    squares = [op.Add(dot(x, x), 1e-12) for x in (input1, input2)]
    cosine = op.Div(dot(input1, input2), op.Sqrt(op.Mul(*squares)))
    apart = op.Where(op.Equal(target, -1), op.Relu(op.Sub(cosine, margin)), 0)
    return op.Where(op.Equal(target, 1), op.Sub(1, cosine), apart)


@loss("F.triplet_margin_loss")
@loss("F.triplet_margin_with_distance_loss")
def triplet_margin(
    op: Builder,
    anchor: Value,
    positive: Value,
    negative: Value,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
) -> Value:
    near, far = (pairwise_distance(op, anchor, other, p, eps) for other in (positive, negative))
    far = op.extreme("Min", far, pairwise_distance(op, positive, negative, p, eps)) if swap else far
    return op.Relu(op.Sub(op.Add(near, margin), far))


@loss("F.multi_margin_loss")
def multi_margin(
    op: Builder, x: Value, target: Value, p: int = 1, margin: float = 1.0, weight: Weight = None
) -> Value:
    x = op.unsqueeze(x, 0) if x.rank == 0 else x
    target = op.reshape(target, op.sizes(x)[:-1])
    chosen = op.cast(one_hot(op, target, op.size(x, -1)), x.dtype)
    excess = op.Relu(op.Add(op.Sub(margin, op.ReduceSum(op.Mul(x, chosen), axes=[-1])), x))
    others = op.Mul(excess if p == 1 else op.Mul(excess, excess), op.Sub(1, chosen))
    losses = _weighted(op, op.ReduceMean(others, axes=[-1], keepdims=0), weight and op.Gather(weight, target))
    return op.reshape(losses, [1]) if op.result.shape == (1,) else losses


@loss("F.multilabel_margin_loss")
def multilabel_margin(op: Builder, x: Value, target: Value) -> Value:
    x, target = with_rank(op, x, 1), with_rank(op, target, 1)
    # A row of labels ends at its first negative one. A label that is listed twice counts twice.
    ended = op.cast(op.CumSum(op.cast(op.Less(target, 0), torch.int32), -1), torch.bool)
    labels = op.cast(one_hot(op, op.Where(ended, -1, target), op.size(x, -1)), x.dtype)
    counts = op.ReduceSum(labels, axes=[x.rank - 1], keepdims=0)
    excess = op.Relu(op.Add(op.Sub(1, op.unsqueeze(x, -1)), op.unsqueeze(x, -2)))
    is_label = op.cast(counts, torch.bool)
    pairs = op.And(op.unsqueeze(is_label, -1), op.unsqueeze(op.Not(is_label), -2))
    terms = op.Where(pairs, op.Mul(excess, op.unsqueeze(counts, -1)), 0)
    return op.Div(op.ReduceSum(terms, axes=[x.rank - 1, x.rank], keepdims=0), op.size(x, -1))
