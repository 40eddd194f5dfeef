"""Range analysis: how large an integer can be, from its dtype and the nodes that made it."""

import math
from functools import cache

import torch

from roundtrip.onnx.graph import Node, Value
from roundtrip.onnx.numbers import Number

# Doubles hold every integer below this.
EXACT_IN_DOUBLES = 2**53
# No tensor has more elements.
LARGEST_SIZE = 2**40
_DEEPEST = 40

# The outputs that are sizes or positions.
_SIZES = {"Shape": [0], "Size": [0], "NonZero": [0], "ArgMax": [0], "ArgMin": [0]}
_SIZES |= {"TopK": [1], "MaxPool": [1], "Unique": [1, 2, 3]}
# Operators whose results are no larger than the largest of these inputs.
_SOURCES = {"Where": slice(1, 3), "Range": slice(2), "Mod": slice(1, 2)}
_SOURCES |= dict.fromkeys(("Concat", "Min", "Max"), slice(None))
_SOURCES |= dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"), slice(1))
_SOURCES |= dict.fromkeys(("Gather", "GatherElements", "Slice", "Split", "Trilu", "TopK"), slice(1))
_SOURCES |= dict.fromkeys(("Cast", "Abs", "Neg", "Div", "ReduceMax", "ReduceMin"), slice(1))


def magnitude(x: Value) -> float:
    """An upper bound on the absolute values of an integer tensor."""

    @cache
    def bound(x: Value, depth: int) -> float:
        x = x.vector if isinstance(x, Number) else x
        if x.dtype.is_floating_point:
            return math.inf
        if x.constant is not None:
            return float(x.constant.double().abs().max()) if x.constant.numel() else 0
        widest = 1 if x.dtype == torch.bool else 2.0 ** (8 * x.dtype.itemsize)
        # Narrower types wrap around.
        if x.dtype != torch.int64 or not x.producer or x.producer.domain or depth == _DEEPEST:
            return widest
        return min(of_output(x.producer, x, depth + 1), widest)

    def of_output(node: Node, x: Value, depth: int) -> float:
        def inputs(part: slice = slice(None)) -> list[float]:
            return [bound(source, depth) for source in node.inputs[part] if source]

        if any(x in node.outputs[at : at + 1] for at in _SIZES.get(node.op_type, ())):
            return LARGEST_SIZE
        if node.op_type in _SOURCES:
            return max(inputs(_SOURCES[node.op_type]))
        if node.op_type in ("Add", "Sub", "Mul"):
            return math.prod(inputs()) if node.op_type == "Mul" else sum(inputs())
        if node.op_type in ("ReduceSum", "CumSum"):
            return inputs(slice(1))[0] * LARGEST_SIZE
        return math.inf

    return bound(x, 0)


def rounds_in_doubles(x: Value) -> bool:
    """Whether it may hold an integer that a double cannot."""
    return x.dtype == torch.int64 and magnitude(x) >= EXACT_IN_DOUBLES
