"""Scaled dot-product attention."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.frontend.queries import dims, same_dims, tidy
from roundtrip.importers.patterns.formula import Shared, Term, close, op
from roundtrip.importers.patterns.registry import Replacement, Seen, parts, recognises, require
from roundtrip.onnx.graph import Value

# A score added to this is lost in rounding, so masking by filling and by adding give the same result.
_SWAMPING = -1e30


def _attention(q: Term, keys: Term, v: Term, the: Any) -> Term:
    scaled_q = the.q_scale * q
    scores = (the.scale * op.MatMul(scaled_q + 0.0 | scaled_q, the.k_scale * keys)).named(the.scores)
    masked = (
        scores + Shared(op.Where(the.keep, 0.0, -math.inf))
        | scores + the.bias
        | op.Where(the.keep, scores, the.fill)
        | op.Where(the.hide, the.fill, scores)
        | scores
    )
    weights = op.Softmax(masked, axis=the.axis)
    return op.MatMul(op.Where(op.IsNaN(weights), 0.0, weights) | weights, v).named(the.y)


@recognises(_attention)
def attention(
    q: Value,
    keys: Value,
    v: Value,
    bias: Value | None,
    keep: Value | None,
    hide: Value | None,
    fill: float | None,
    q_scale: float,
    k_scale: float,
    scale: float,
    axis: int,
    scores: Seen,
    y: Seen,
) -> Replacement:
    rank, mask, dtype = len(dims(q)), bias or keep or hide, q.code
    require(rank > 2 and rank == len(dims(keys)) == len(dims(v)), "they are not batches of matrices")
    require(axis in (-1, rank - 1), "the softmax is not over the keys")
    require(fill is None or fill <= _SWAMPING, "masked scores still count")
    if mask:
        require(2 <= len(dims(mask)) <= rank, "torch takes no mask of this rank")
        pairs = zip(dims(scores)[::-1], dims(mask)[::-1])
        require(all(own != 1 or masks == 1 for own, masks in pairs), "the mask adds to the batch")
    scale *= q_scale * k_scale
    require(dtype and 0 < scale < math.inf, "the scale is not positive")
    width = dims(q)[-1]
    usual = isinstance(width, int) and close(scale * math.sqrt(width), 1, torch.float32)
    k, order = _before_transpose(keys)
    rule = Attention(order, None if usual else tidy(scale), hides=bool(hide), fill=fill, adds=bool(bias))
    return Replacement(rule, [q, k, v, *filter(None, [mask])], [y])


@dataclass
class Attention:
    """The rule, which takes the queries, the keys with their axes in another order, the values and a mask."""

    order: tuple[int, ...]
    scale: float | None
    # Whether the mask is added to the scores. If not, it is true where they are kept, or hidden.
    adds: bool
    hides: bool
    fill: float | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
        moved = [axis for axis, source in enumerate(self.order) if axis != source]
        if moved:
            k = k.permute(*self.order) if len(moved) > 2 else k.transpose(*moved)
        if self.fill not in (None, -math.inf):
            masks = (self.additive(masks[0], q),)
        elif self.hides:
            masks = (~masks[0],)
        settings: dict[str, Any] = {"scale": self.scale} if self.scale else {}
        return F.scaled_dot_product_attention(q, k, v, *masks, **settings)  # type: ignore[arg-type]

    def additive(self, mask: Tensor, like: Tensor) -> Tensor:
        if self.adds:
            return mask
        return like.new_zeros(()).masked_fill(mask if self.hides else ~mask, self.fill or -math.inf)


def _before_transpose(keys: Value) -> tuple[Value, tuple[int, ...]]:
    """A value that the transposed keys were made from, and the order of its axes that gives the keys."""
    k, order = keys, tuple(range(len(dims(keys))))
    if found := parts(keys, lambda k, order: op.Transpose(k, perm=order)):
        k, order = found["k"], found["order"] or order[::-1]
    elif found := parts(keys, _transpose_in_three_axes):
        sizes, before = dims(keys), dims(found["k"])
        same_matrices = same_dims(before[-2:], dims(found["flat"])[1:])
        if same_matrices and same_dims(before, (*sizes[:-2], sizes[-1], sizes[-2])):
            return found["k"], order
    return k, (*order[:-2], order[-1], order[-2])


def _transpose_in_three_axes(k: Term, flat: Any, there: Term, back: Term) -> Term:
    return op.Reshape(op.Transpose(op.Reshape(k, there).named(flat), perm=(0, 2, 1)), back)
