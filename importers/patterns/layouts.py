"""Following elements through nodes that only rearrange them."""

from math import prod
from typing import Any

import numpy as np

from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.queries import Dim, dims
from roundtrip.importers.patterns.registry import NoMatch, Rule, require
from roundtrip.onnx.graph import Value

Shape = tuple[int, ...]
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def channels_at(axis: int, made: Rule) -> Rule:
    """A layer that takes its channels on axis 1, for a tensor that has them on another."""
    return made if axis == 1 else lambda x: made(x.movedim(axis, 1)).movedim(1, axis)


def chain_to(value: Value) -> tuple[Value, list[Value]]:
    """What a value was rearranged from, and each value on the way, ending in itself."""
    chain: list[Value] = []
    while (node := value.producer) and not node.domain and node.inputs and (source := node.inputs[0]):
        if node.op_type not in (*_RESHAPES, "Transpose", "Gather", "Slice", "Split"):
            break
        chain.insert(0, value)
        value = source
    return value, chain


def shapes_along(start: Shape, chain: list[Value], sizes: dict[Dim, int]) -> list[Shape]:
    """The shape before the chain and after each of its nodes, with `sizes` for the dynamic axes."""
    shapes = [start]
    for value in chain:
        node, before = value.producer, shapes[-1]
        assert node is not None
        known: Any = [dim if isinstance(dim, int) else sizes.get(dim) for dim in dims(value)]
        if node.op_type == "Transpose":
            known = [before[axis] for axis in node.attributes.get("perm") or range(len(before))[::-1]]
        elif node.op_type in _RESHAPES:
            rest = prod(before) // max(prod(filter(None, known)), 1)
            require(known.count(None) <= 1, "the new shape is not known")
            known = [rest if size is None else size for size in known]
            require(prod(known) == prod(before), "the axes are not dynamic")
        else:
            axis, _ = _cut(value, before)
            known = [*before[:axis], *known[axis : axis + (node.op_type != "Gather")], *before[axis + 1 :]]
            require(None not in known, "the cut is not known")
        shapes.append(tuple(known))
    return shapes


def _cut(value: Value, shape: Shape) -> tuple[int, int]:
    """The axis that a Gather, Slice or Split takes a part of, and where the part starts."""
    node = value.producer
    assert node is not None
    if node.op_type == "Split":
        axis = node.attributes["axis"] % len(shape)
        earlier: Any = [dims(part)[axis] if dims(part) else None for part in node.outputs[: value.index]]
        require(all(isinstance(size, int) for size in earlier), "the parts are not known")
        return axis, sum(earlier)
    given = [constant(item) for item in node.inputs[1:]]
    require(all(item is not None and item.numel() == 1 for item in given), "the cut is computed")
    match node.op_type, [item.tolist() for item in given if item is not None]:
        case "Gather", [int(start)]:
            axis = node.attributes["axis"]
        case "Slice", [[start], _, [axis]] | [[start], _, [axis], [1]] if start >= 0:
            pass
        case _:
            raise NoMatch("it is not one stretch of one axis")
    return axis % len(shape), start % shape[axis]


def traced_back(index: Any, chain: list[Value], shapes: list[Shape]) -> Any:
    """Where the elements at some indices, one array for each axis, were before the chain."""
    for value, before, after in reversed(list(zip(chain, shapes, shapes[1:]))):
        node = value.producer
        assert node is not None
        if node.op_type == "Transpose":
            index = [index[at] for at in np.argsort(node.attributes.get("perm") or range(len(before))[::-1])]
        elif node.op_type in _RESHAPES:
            index = np.unravel_index(np.ravel_multi_index(index, after), before)
        elif node.op_type == "Gather":
            axis, start = _cut(value, before)
            index = [*index[:axis], np.full_like(index[0], start), *index[axis:]]
        else:
            axis, start = _cut(value, before)
            index = [*index[:axis], index[axis] + start, *index[axis + 1 :]]
    return list(index)
