"""Tells the length of a cache from the size of the buffer that holds it.

A model reads that length from the shape of its past. A buffer that past and present share has room to
spare, so a further input says how much of it is filled. By default all of it is.
"""

from collections import ChainMap
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, Value
from roundtrip.exporters.lower.formulas import inputs_of
from roundtrip.exporters.target.cached_attention import Cache
from roundtrip.onnx.inference import unknown_size


class CacheLength:
    def __init__(self, op: Builder) -> None:
        self._op = op
        # The further input, once a cache needs it.
        self.input: Value | None = None
        # The input that each past is the filled part of.
        self.buffers: dict[Value, Value] = {}
        self._lengths: dict[Any, Number] = {}

    def separate(self, caches: list[Cache]) -> None:
        """Have the graph read only the filled part of each past, and take no size from a cache's tensors."""
        op = self._op
        for cache in caches:
            if cache.past in op.graph.inputs and getattr(cache.past.shape[2], "is_Symbol", False):
                self._cut_inputs(cache.past)
        # What lowering remembers includes dead nodes, and sizes that it read from the caches.
        op.memo = ChainMap(dict(self._lengths))
        for value in op.graph.inputs:
            op.declare(value, value.shape)
        for cache in caches:
            past, new = inputs_of(cache.present, "Concat")
            batch, _, total, _ = cache.present.shape
            op.memo.setdefault(("size", batch), (new, 0))
            op.memo.setdefault(("number", total), op.size(past, 2) + op.size(new, 2))
        for value in [*self.buffers, *(cache.present for cache in caches)]:
            self._replace_shapes(value)

    def _cut_inputs(self, past: Value) -> None:
        """Cut each input that has the length of this one."""
        op, dim = self._op, past.shape[2]
        if self.input is None:
            self.input = Value.of(torch.int64, ())
            op.graph.inputs.append(self.input)
        capacity, pasts = unknown_size(), {}
        for index, old in enumerate(op.graph.inputs):
            if dim in old.shape and not old.wrappers:
                shape = tuple(capacity if size == dim else size for size in old.shape)
                pasts[old] = op.graph.inputs[index] = old.like(shape=shape)
        length = op.least(op.size(pasts[past], 2), op.number(self.input))
        self._lengths["number", dim] = Number(op, length.vector, dim, natural=True)
        for old, buffer in pasts.items():
            filled = buffer
            for axis in (axis for axis, size in enumerate(old.shape) if size == dim):
                filled = op.slice(filled, axis, 0, length)
            old.replace_with(filled.declare(old.shape))
            self.buffers[filled] = buffer

    def _replace_shapes(self, x: Value) -> None:
        for node in x.readers():
            if node.operation.standard == "Shape" and not node.outputs[0].is_output:
                axes = range(x.rank)[node.attributes.get("start") : node.attributes.get("end")]
                if node.graph is self._op.graph:
                    node.outputs[0].replace_with(self._op.vector([self._op.size(x, axis) for axis in axes]))
                    if not node.is_read():
                        node.remove()
