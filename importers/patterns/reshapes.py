"""Replacing a Reshape by `flatten` or `unsqueeze`, since constant sizes would stop channels being pruned."""

from functools import reduce
from math import prod
from typing import Any

from roundtrip.importers.frontend.queries import Dim, dims
from roundtrip.importers.patterns.registry import Replacement, Rule
from roundtrip.onnx.graph import Node

Dims = tuple[Dim, ...]


def sizeless_reshape(node: Node) -> Replacement | None:
    """A `flatten`, some `unsqueeze`s or nothing at all, if that is what a Reshape of floats amounts to."""
    if node.op_type != "Reshape" or node.domain:
        return None
    x, y = node.inputs[0], node.outputs[0]
    if not (x and x.is_float):
        return None
    before, after = dims(x), dims(y)
    if not before or not after or 0 in before + after:
        return None
    rule = _flattening(before, after) if len(after) < len(before) else _unsqueezing(before, after)
    return Replacement(rule, [x], [y], [node]) if rule else None


def _mismatches(one: Dims, other: Dims) -> int:
    """How many sizes may differ. The number of elements stays, so a single one cannot."""
    return sum(a is None or a != b for a, b in zip(one, other, strict=True))


def _flattening(before: Dims, after: Dims) -> Rule | None:
    def mismatches(start: int) -> int:
        merged: Any = before[start : start + extra + 1]
        size = prod(merged) if all(isinstance(item, int) for item in merged) else None
        others = before[:start] + before[start + extra + 1 :], after[:start] + after[start + 1 :]
        return _mismatches(*others) + _mismatches((size,), after[start : start + 1])

    extra = len(before) - len(after)
    start = min(reversed(range(len(after))), key=mismatches)
    if mismatches(start) > 1:
        return None
    axes = (start,) if start == len(after) - 1 else (start, start + extra)
    return lambda x: x.flatten(*axes)


def _unsqueezing(before: Dims, after: Dims) -> Rule | None:
    added = after[len(before) :]
    if set(added) - {1} or _mismatches(before, after[: len(before)]) > 1:
        return None
    return lambda x: reduce(lambda x, _: x.unsqueeze(-1), added, x)
