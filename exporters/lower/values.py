"""The ONNX graph while it is built. Nothing in it has a name until it is written."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from roundtrip.exporters import tape
from roundtrip.exporters.tape import Dim
from roundtrip.onnxfile.dtypes import ONNX_DTYPES


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. A size in `shape` is an int, or a symbolic expression that is equal only to the same size."""

    dtype: torch.dtype
    # None if even the rank is unknown.
    known_shape: tuple[Dim, ...] | None
    # What holds the tensor, outermost first: "sequence" or "optional".
    wrappers: tuple[str, ...] = ()
    node: Node | None = field(default=None, repr=False)
    # Its contents, if they are fixed. A weight's never are.
    constant: torch.Tensor | None = field(default=None, repr=False)
    # Whether it comes after a `squeeze()`, and so has fewer axes than `shape` says when a free size is 1.
    loose: bool = False
    # Its ONNX type if that has under 8 bits. `dtype` is then the one that holds it.
    packed: int = 0

    @property
    def code(self) -> int:
        return self.packed or ONNX_DTYPES[self.dtype]

    @property
    def shape(self) -> tuple[Dim, ...]:
        if self.known_shape is None:
            raise NotImplementedError("the rank of a tensor is unknown")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def declare(self, shape: tuple[Dim, ...] | None, dtype: torch.dtype | None = None) -> Value:
        """State what ONNX's inference cannot work out."""
        self.known_shape, self.dtype = shape, dtype or self.dtype
        return self


@dataclass(eq=False, slots=True)
class Node:
    operator: str
    domain: str
    inputs: list[Value | None]
    attributes: dict[str, Any]
    # The dotted path of the layer that it belongs to.
    path: str
    outputs: list[Value] = field(default_factory=list)

    def graphs(self) -> list[Graph]:
        return [item for item in self.attributes.values() if type(item) is Graph]


@dataclass(eq=False)
class Graph:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def prune(self, readers: defaultdict[Value, list[Node]] | None = None) -> dict[Value, list[Node]]:
        """Drop the nodes that no output depends on. Returns the readers of each value that is left."""
        readers = defaultdict(list) if readers is None else readers
        for value in self.outputs:
            readers[value].append(Node("output", "", [value], {}, ""))
        live = []
        for node in reversed(self.nodes):
            if any(value in readers for value in node.outputs):
                live.append(node)
                for value in filter(None, node.inputs):
                    readers[value].append(node)
                for inner in node.graphs():
                    inner.prune(readers)
        self.nodes = live[::-1]
        return readers


class TooOld(Exception):
    """The target opset cannot say this. The engine finds one that can, and tells the user."""


class NoAxes(NotImplementedError):
    """A rule is given an axis of a tensor that has none. It is called again with vectors of one element."""


def stored_type(traced: tape.Value) -> tuple[torch.dtype, tuple[Dim, ...] | None]:
    """A complex tensor is held as a real one with a last axis of 2."""
    if traced.dtype.is_complex and traced.shape is not None:
        return traced.dtype.to_real(), (*traced.shape, 2)
    return traced.dtype, traced.shape
