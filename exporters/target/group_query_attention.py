"""Writes attention over a cache as GroupQueryAttention, which can append to the cache in place.

The model's own mask goes in whole, as the attention bias, and its own rotations stay outside. So padding,
holes and positions mean what they did. The operator adds one thing: it always hides later keys, and those
before a window. Each run tests that the mask hides them too. Where it does not, as for a prefix that is
seen both ways, an If takes the result from the model's own nodes.
"""

import math
from collections import ChainMap
from functools import reduce

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.formulas import inputs_of
from roundtrip.exporters.rules.masks import additive, hiding
from roundtrip.exporters.target.cache_length import CacheLength
from roundtrip.exporters.target.cached_attention import (
    Cache,
    CachedAttention,
    Scores,
    cached_attention_of,
    hidden_below,
)
from roundtrip.exporters.target.rotary import MICROSOFT, merged_and_rotated, merged_heads, split_heads
from roundtrip.onnx.graph import Node
from roundtrip.onnx.inference import unknown_size

# Under a bias that is lower throughout a row, the scores are lost in rounding.
_VISIBLE_ABOVE = -1e3


def fuse_attention(op: Builder) -> Value | None:
    """Returns the input that it has added for the length of the past, if there is one."""
    ends = {node: found for node in op.graph.nodes if (found := cached_attention_of(node))}
    if not ends:
        return None
    length = CacheLength(op)
    op.memo = ChainMap()
    length.separate([cache for found in ends.values() for cache in (found.scores.keys, found.values)])
    for node in ends:
        # Values have been replaced since it was found.
        if found := cached_attention_of(node):
            op.path = node.name
            _fuse(op, found, node, length.buffers)
    op.graph.mark_unsorted()
    op.graph.remove_dead_nodes()
    return length.input


def _fuse(op: Builder, found: CachedAttention, end: Node, buffers: dict[Value, Value]) -> None:
    scores, query, caches = found.scores, found.scores.query, (found.scores.keys, found.values)
    own_nodes = _readers_until(end, [cache.present for cache in caches])
    needed = [query, *(mask.value for mask in scores.masks), *sum(scores.keys.slices, ())]
    needed += [x for cache in caches for x in (cache.past, cache.new)]
    if any(x.producer in own_nodes for x in needed) or any(x.graph is not op.graph for x in own_nodes):
        return
    (batch, groups, count, width), past = op.sizes(found.values.new), op.size(scores.keys.past, 2)
    total, window = past + count, _window(scores.keys)
    bias = _bias(op, scores, count, total)
    # A present that is only passed on inside the graph is no buffer of the caller's.
    pasts = [cache.past for cache in caches]
    if all(cache.present.is_output and cache.past in buffers for cache in caches):
        pasts = [buffers[x] for x in pasts]
    lasts, counts = (op.expand(op.vector([size], torch.int32), [batch]) for size in (total - 1, count))
    # Read from the batch, so that an empty one is an error here. It would crash the operator's kernel.
    longest = op.Add(op.Gather(lasts, 0), 1)
    queries = merged_and_rotated(op, query)
    fused, *presents = op.multi(
        "GroupQueryAttention",
        3,
        *(queries, merged_and_rotated(op, scores.keys.new), merged_heads(op, found.values.new)),
        *(*pasts, lasts, longest, None, None, None, bias),
        # With the count of each sequence's queries, it takes a batch of several tokens after a past.
        *(None, None, None, None, None, counts),
        domain=MICROSOFT,
        num_heads=query.shape[1],
        kv_num_heads=groups,
        scale=scores.scale,
        softcap=scores.softcap or None,
        local_window_size=window,
    )
    fused.declare((query.shape[0], query.shape[2], query.shape[1] * query.shape[3]))
    for cache, present in zip(caches, presents):
        present.declare((*cache.present.shape[:2], unknown_size(), width))

    def filled(cache: Cache, present: Value) -> Value:
        return op.slice(present, 2, 0, total).declare(cache.present.shape)

    def spelt_out() -> Value:
        copies = {cache.present: filled(cache, present) for cache, present in zip(caches, presents)}
        copies[query] = split_heads(op, queries, query)
        scaling = {node for node in query.readers() if node.operation.standard in ("Mul", "Div")}
        return merged_heads(op, _copied(op, found.result, own_nodes | scaling, copies))

    chosen = op.If(
        _agrees(op, bias, past, count, window),
        then_branch=op.subgraph(lambda: fused),
        else_branch=op.subgraph(spelt_out),
    ).declare(fused.shape)
    found.result.replace_with(split_heads(op, chosen, query))
    for cache, present in zip(caches, presents):
        if cache.present.is_output:
            op.graph.set_outputs([present if x is cache.present else x for x in op.graph.outputs])
            cache.present.is_output = False
        cache.present.replace_with(filled(cache, present))


def _readers_until(end: Node, values: list[Value]) -> set[Node]:
    """The nodes that depend on these values, up to `end` in the graph's order, or in a graph of their own."""
    found: set[Node] = set()
    pending = [node for value in values for node in value.readers()]
    while pending:
        if (node := pending.pop()) not in found and (
            node.graph is not end.graph or node.position <= end.position
        ):
            found.add(node)
            pending += [reader for value in node.outputs for reader in value.readers()]
    return found


def _copied(op: Builder, x: Value, nodes: set[Node], copies: dict[Value, Value]) -> Value:
    """`x` from copies of those of its nodes that are among `nodes`."""
    if x not in copies and (node := x.producer) and node in nodes:
        inputs = [value and _copied(op, value, nodes, copies) for value in node.inputs]
        outputs = op.append(node.operation, inputs, [value.like() for value in node.outputs]).outputs
        copies.update(zip(node.outputs, outputs))
    return copies.get(x, x)


def _window(keys: Cache) -> int | None:
    """The width of a window that starts at `max(past - (width - 1), 0)`. `_agrees` tests it in each run."""
    start = inputs_of(keys.slices[0][0], "Max") if keys.slices else []
    difference = inputs_of(start[0], "Sub") if start else []
    reach = difference[1].constant if difference else None
    return int(reach) + 1 if reach is not None and 0 < int(reach) < 2**30 else None


def _bias(op: Builder, scores: Scores, count: Size, total: Size) -> Value:
    """The masks as one bias, with a row for each query and a column for each position of the cache."""
    dtype = scores.query.dtype
    bias = reduce(
        op.Add,
        [(hiding if x.hides else additive)(op, x.value, dtype) for x in scores.masks] or [op.cast(0, dtype)],
    )
    bias = op.unsqueeze(bias, *range(4 - bias.rank))
    shape = (*bias.shape[:2], scores.query.shape[2], scores.keys.present.shape[2])
    if not scores.keys.slices:
        return op.Expand(bias, op.vector([1, 1, count, total])).declare(shape)
    columns = op.arange(total)
    for start, stop in scores.keys.slices:
        columns = op.Slice(columns, start, stop, [0])
    first, kept = op.number(op.slice(columns, 0, 0, 1)), op.number(op.Shape(columns))
    pads = [0, 0, 0, first, 0, 0, 0, total - first - kept]
    return op.Pad(op.Expand(bias, op.vector([1, 1, count, kept])), pads, -math.inf).declare(shape)


def _agrees(op: Builder, bias: Value, past: Size, count: Size, window: int | None) -> Value:
    """Whether the bias hides all that the operator does, and shows each query one of the other keys."""
    queries, keys = op.unsqueeze(op.Add(op.arange(count), past), 1), op.arange(past + count)
    outside = op.Greater(keys, queries)
    if window:
        outside = op.Or(outside, op.LessOrEqual(keys, op.Sub(queries, window)))
    least_seen = op.ReduceMin(op.ReduceMax(op.Where(outside, -math.inf, bias), axes=[3]), keepdims=0)
    most_hidden = op.ReduceMax(op.Where(outside, bias, -math.inf), keepdims=0)
    return op.And(
        op.Greater(least_seen, _VISIBLE_ABOVE), op.LessOrEqual(most_hidden, hidden_below(bias.dtype))
    )
