"""The norms that only Keras spells in its own way."""

from typing import Any

import torch

from roundtrip.importers.frontend.queries import Weight, dims
from roundtrip.importers.patterns.formula import Term, op
from roundtrip.importers.patterns.layouts import channels_at
from roundtrip.importers.patterns.norms import group_norm_layer, layer_norm_formula, with_statistics
from roundtrip.importers.patterns.reductions import require_restored
from roundtrip.importers.patterns.registry import Rule, Seen, layer, recognises, require
from roundtrip.onnx.graph import Value

_EPS = 1e-3


def _scale_and_shift(x: Term, w: Term, b: Term, the: Any) -> Term:
    total: Term = (op.Mul(x - the.average, w) | op.Mul(x, w)) + b
    return total.named(the.total)


@recognises(_scale_and_shift)
def batch_norm(x: Value, w: Weight, b: Weight, average: Weight | None, total: Seen) -> Rule:
    """The variance is folded into the scale, so a batch's own cannot stand in for it.

    A momentum of 0 says so: the layer stays in eval mode until `restore_norms` measures its statistics.
    """
    node, rank, channels = total.producer, len(dims(x)), w.tensor.numel()
    assert node is not None
    from_torch = average and "keras." in (node.notes or {}).get("namespace", "")
    require(from_torch or "/batchnorm/" in node.name, "nothing says that it was a BatchNorm")
    require(2 <= rank <= 5 and channels > 1, "torch has no norm of this rank")
    weights = [weight for weight in (w, b, average) if weight]
    fitting = [axis for axis in range(1, rank) if all(p.lies_along(axis, channels, rank) for p in weights)]
    require(fitting and dims(x)[fitting[0]] != 1, "it is not by channel")
    require(all(p.value.code == x.code for p in weights), "the precisions differ")
    parameters: Any = {"weight": w.reshape(channels), "bias": b.reshape(channels)}
    made = layer(f"BatchNorm{max(rank - 2, 1)}d", parameters, num_features=channels, eps=_EPS, momentum=0.0)
    zeros = torch.zeros_like(w.tensor).reshape(channels)
    with_statistics(
        made, average.reshape(channels) if average else Weight(total, zeros), Weight(total, zeros + 1 - _EPS)
    )
    return channels_at(fitting[0], made)


@recognises(layer_norm_formula)
def group_norm(
    x: Value,
    w: Weight,
    b: Weight,
    eps: float,
    axes: Any,
    share: float | None,
    kept: int,
    centre: Seen,
    spread: Seen,
    total: Seen,
) -> Rule:
    """The last two axes are the groups and the channels of each."""
    rank = len(dims(x))
    require(
        rank > 2 and axes == (*range(1, rank - 2), rank - 1) and share is None, "it is not over each group"
    )
    require_restored(x, axes, kept, centre, spread)
    require(w and b and w.shape == b.shape and w.shape[-2:] == dims(x)[-2:], "it is not scaled by channel")
    count, size = w.shape[-2:]
    require(w.tensor.numel() == count * size and len(w.shape) <= rank, "it is not scaled by channel")
    require(w.value.code == x.code == total.code and size > 1, "the precisions differ, or nothing is grouped")
    made = channels_at(rank - 2, group_norm_layer(x, count, count * size, w, b, eps))
    return lambda x: made(x.flatten(-2)).unflatten(-1, (count, size))
