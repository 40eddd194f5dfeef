"""Finds attention over a cache: keys and values that are a past with the new ones appended."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from roundtrip.exporters.lower.broadcast_axes import as_traced
from roundtrip.exporters.lower.formulas import (
    before_repeated_heads,
    inputs_of,
    operands_of,
    scalar_of,
    setting_of,
)
from roundtrip.onnx.graph import Node, Value


class Cache(NamedTuple):
    """Keys or values, with the axes batch, head, position and feature."""

    past: Value
    new: Value
    present: Value
    # The start and the stop of each slice that narrows `present` to a sliding window, in order.
    slices: tuple[tuple[Value, Value], ...] = ()


class Mask(NamedTuple):
    """Booleans, or a bias that is added to the scores."""

    value: Value
    # Whether True hides a key.
    hides: bool = False


@dataclass(frozen=True)
class Scores:
    """`query @ keys.T * scale`, capped by `softcap * tanh(x / softcap)` unless that is 0, then masked."""

    query: Value
    keys: Cache
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[Mask, ...] = ()


class CachedAttention(NamedTuple):
    scores: Scores
    values: Cache
    result: Value


def hidden_below(dtype: torch.dtype) -> float:
    """A bias this low gives a key no weight, whatever its score."""
    return max(-1e9, torch.finfo(dtype).min)


def cached_attention_of(node: Node) -> CachedAttention | None:
    """The attention that ends in this node, if GroupQueryAttention takes its types and sizes."""
    result = node.outputs[0]
    if inputs := inputs_of(result, "MatMul"):
        softmax = inputs_of(weights := _uncast(inputs[0]), "Softmax")
        # Weights that something else reads have to be computed anyway.
        if not softmax or any(x.is_output or len(x.uses) > 1 for x in (weights, inputs[0])):
            return None
        scores = _scores(softmax[0]) if setting_of(weights, "axis") in (-1, 3) else None
        values = _cache(inputs[1])
    elif inputs := inputs_of(result, "Attention"):
        scores, values = _scores_in(node), _cache(inputs[2])
    else:
        return None
    found = CachedAttention(scores, values, result) if scores and values else None
    return found if found and _fits(found) else None


def _fits(found: CachedAttention) -> bool:
    """The operator does not broadcast, and checks that dynamic sizes are equal when it runs."""
    query, keys, values = found.scores.query, found.scores.keys, found.values
    if not all(map(_has_heads, (query, keys.new, values.new))):
        return False
    (batch, heads, count, width), groups = as_traced(query.shape), keys.new.shape[1]
    return (
        all(type(size) is int and size for size in (heads, groups, width))
        and heads % groups == width % 8 == 0
        and as_traced(keys.new.shape) == as_traced(values.new.shape) == (batch, groups, count, width)
        and _may_match(found.result, query)
        and keys.slices == values.slices
        and keys.present is not values.present
        and query.dtype in (torch.float32, torch.float16)
        and keys.new.dtype == values.new.dtype == found.result.dtype == query.dtype
        and 0 < found.scores.scale < math.inf
    )


def _may_match(x: Value, y: Value) -> bool:
    """Whether both have heads, and agree in the sizes that are fixed in both."""
    if not (_has_heads(x) and _has_heads(y)):
        return False
    return all(a == b for a, b in zip(x.shape, y.shape) if type(a) is type(b) is int)


def _has_heads(x: Value) -> bool:
    return not x.loose and len(x.known_shape or ()) == 4


def _uncast(x: Value) -> Value:
    """Half precision adds its mask and takes its softmax in float32."""
    inputs = inputs_of(x, "Cast")
    return (
        _uncast(inputs[0]) if inputs and {x.dtype, inputs[0].dtype} == {torch.float16, torch.float32} else x
    )


def _unscaled(x: Value) -> tuple[Value, float]:
    """A tensor and the constant factor that make `x`."""
    factors = [(source, scalar_of(factor)) for source, factor in operands_of(x, "Mul")]
    if (inputs := inputs_of(x, "Div")) and scalar_of(inputs[1]):
        factors.append((inputs[0], 1 / scalar_of(inputs[1])))
    for source, factor in factors:
        if factor is not None:
            source, inner = _unscaled(source)
            return source, factor * inner
    return x, 1.0


def _scores(x: Value) -> Scores | None:
    x, factor = _unscaled(_uncast(x))
    if not _has_heads(x):
        return None
    if inputs := inputs_of(x, "MatMul"):
        (query, first), (turned, second) = _unscaled(inputs[0]), _unscaled(inputs[1])
        if not (transposed := inputs_of(turned, "Transpose")) or setting_of(turned, "perm") != [0, 1, 3, 2]:
            return None
        source, third = _unscaled(transposed[0])
        keys = _cache(source)
        return Scores(query, keys, factor * first * second * third) if keys else None
    if inputs := inputs_of(x, "Tanh"):
        inner = _scores(inputs[0])
        is_plain = inner and not inner.masks and not inner.softcap and factor > 0
        return replace(inner, scale=inner.scale * factor, softcap=factor) if inner and is_plain else None
    for source, mask in _masked(x) if factor == 1 else ():
        if _may_match(source, x) and not mask.value.loose and (inner := _scores(source)):
            return replace(inner, masks=(*inner.masks, mask))
    return None


def _masked(x: Value) -> list[tuple[Value, Mask]]:
    """Each way to read `x` as scores under a mask."""
    found = [(source, Mask(bias)) for source, bias in operands_of(x, "Add")]
    if inputs := inputs_of(x, "Where"):
        for source, fill, hides in (inputs[1], inputs[2], False), (inputs[2], inputs[1], True):
            if (scalar_of(fill) or 0) <= hidden_below(x.dtype):
                found.append((source, Mask(inputs[0], hides)))
    return found


def _scores_in(attention: Node) -> Scores | None:
    inputs: list[Any] = attention.inputs
    (query, key, _, *masks), settings = inputs, attention.attributes
    if any(masks[1:]) or attention.outputs[1:] or not settings.keys() <= {"scale", "is_causal"}:
        return None
    # That causal mask starts at the first key, so it is not one for a cache.
    if settings.get("is_causal") or not (keys := _cache(key)) or type(width := key.shape[3]) is not int:
        return None
    given = tuple(Mask(mask) for mask in masks if mask)
    return Scores(query, keys, settings.get("scale", width**-0.5), masks=given)


def _cache(x: Value) -> Cache | None:
    if not _has_heads(x):
        return None
    if len(parts := inputs_of(x, "Concat")) == 2 and setting_of(x, "axis") in (2, -2):
        return Cache(parts[0], parts[1], x)
    if len(inputs := inputs_of(x, "Slice")) > 3:
        is_run = setting_of(x, "axes", 3) in ([2], [-2]) and setting_of(x, "steps", 4) in (None, [1])
        cache = _cache(inputs[0]) if is_run else None
        return cache and cache._replace(slices=(*cache.slices, (inputs[1], inputs[2])))
    # The operator repeats the heads itself. One head may also be broadcast to all.
    source = next(iter(inputs_of(x, "Expand")), x)
    if source is x or not _has_heads(source) or as_traced(source.shape[2:]) != as_traced(x.shape[2:]):
        source = before_repeated_heads(x)
    return None if source is x else _cache(source)
