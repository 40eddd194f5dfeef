"""Scaled dot-product attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.patterns.formula import Shared, Term, close, op
from roundtrip.importers.patterns.table import Replacement, Seen, parts, recognises, require
from roundtrip.importers.patterns.values import Value, dims, same_dims, tidy

# Adding a score to this leaves it as it is, so filling with it and adding it are the same.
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
    rank, mask, dtype = len(dims(q)), bias or keep or hide, q.dtype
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
    settings: dict[str, Any] = {} if usual else {"scale": tidy(scale)}
    k, untranspose = _before_transpose(keys)

    def rule(q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
        if fill is not None and fill > -math.inf:
            choices = (0.0, fill) if keep else (fill, 0.0)
            masks = (torch.where(masks[0], *(q.new_full((), choice) for choice in choices)),)
        elif hide:
            masks = (~masks[0],)
        return F.scaled_dot_product_attention(q, untranspose(k), v, *masks, **settings)

    return Replacement(rule, [q, k, v, *filter(None, [mask])], [y])


def _before_transpose(keys: Value) -> tuple[Value, Callable[[Tensor], Tensor]]:
    """A value that the transposed keys were made from, and how to get the keys from it."""
    if found := parts(keys, lambda k, order: op.Transpose(k, perm=order)):
        order = found["order"] or range(len(dims(keys)))[::-1]
        order = [*order[:-2], order[-1], order[-2]]
        moved = [axis for axis, source in enumerate(order) if axis != source]
        if len(moved) > 2:
            return found["k"], lambda k: k.permute(*order)
        return found["k"], lambda k: k.transpose(*moved) if moved else k
    if found := parts(keys, _transpose_in_three_axes):
        k, sizes = found["k"], dims(keys)
        same_matrices = same_dims(dims(k)[-2:], dims(found["flat"])[1:])
        if same_matrices and same_dims(dims(k), (*sizes[:-2], sizes[-1], sizes[-2])):
            return k, lambda k: k
    return keys, lambda keys: keys.transpose(-2, -1)


def _transpose_in_three_axes(k: Term, flat: Any, there: Term, back: Term) -> Term:
    return op.Reshape(op.Transpose(op.Reshape(k, there).named(flat), perm=(0, 2, 1)), back)
