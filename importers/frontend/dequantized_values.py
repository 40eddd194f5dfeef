"""Finding or building the float value behind each quantised value of a prepared graph."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from onnx import TensorProto

from roundtrip.importers.binding import bind
from roundtrip.importers.frontend import operations
from roundtrip.importers.frontend.constants import constant, make_constant
from roundtrip.importers.frontend.queries import scalar
from roundtrip.importers.operators.quantisation import check_block_size
from roundtrip.onnx.dtypes import BITS
from roundtrip.onnx.graph import Node, Value
from roundtrip.onnx.types import Type

Input = Value | None

# The opset of new nodes, which has every attribute that the quantised operators have.
_OPSET = 23
_MARKS = re.compile(
    r"(_quantized|_quant|_Transposed|_DQ|_Q[248](G\d+)?|_Bnb4|_(De)?[qQ]uantizeLinear(_Output)?)+$"
    r"|(?<=\.)q(?=weight$)"
)
# These give the same whether they run before or after dequantising with one scale.
_RESHAPES = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
_MOVES = _RESHAPES | {"Gather", "Slice", "Split", "Expand", "Tile", "Pad", "Resize", "MaxPool", "Concat"}
_MOVES |= {"DepthToSpace", "SpaceToDepth"}
_KEEP_RANGE = _MOVES - {"Concat", "Pad"} | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_ACTIVATIONS = {"Relu", "Clip", "Sigmoid", "HardSigmoid", "Softmax"}
# A Clip that a quantiser removed shows only in its output's name, or in a range whose width is an integer.
_CLIPS = re.compile(r"(clip|clamp|hardtanh|relu6)[^/.]*$", re.I)


@dataclass(frozen=True)
class Scaling:
    scale: Input
    zero: Input = None
    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0


def float_name(name: str) -> str:
    """What a weight or a node was called before it was quantised."""
    return _MARKS.sub("", name)


def weight(name: str, tensor: torch.Tensor) -> Value:
    return make_constant(float_name(name), tensor, weight=True)


def tensors(values: Sequence[Input]) -> list[Any] | None:
    """The constants on one device, or None if any is computed."""
    found = [constant(value) for value in values]
    if any(value is not None and tensor is None for value, tensor in zip(values, found)):
        return None
    device = next((item.device for item in found if item is not None and not item.is_cpu), "cpu")
    return [None if item is None else item.to(device) for item in found]


def add(
    old: Node,
    operator: str,
    inputs: Sequence[Input],
    like: Sequence[Value] = (),
    opset: int = 0,
    **attributes: Any,
) -> Sequence[Value]:
    """The outputs of a new node before the old one. They are shaped `like` these, or like the old one's.

    `opset` is the attribute by which QLinearSoftmax says which Softmax it stands for.
    """
    domain, _, operator = operator.rpartition(".")
    same = (domain, operator) == (old.domain, old.op_type)
    dtype = next((value.code for value in inputs if value and value.is_float), 0)
    outputs = [Value(value.name, Type(dtype, value.known_shape)) for value in like or old.outputs]
    version = old.version if same else 1 if domain else opset or _OPSET
    operation = operations.make(domain, operator, version, attributes, len(outputs))
    assert old.graph is not None
    old.graph.add(Node(operation, inputs, outputs, float_name(old.name), old.notes), old)
    return outputs


def reshaped(old: Node, operator: str, inputs: Sequence[Input], **attributes: Any) -> Value:
    """The first input with its axes rearranged: at once, if it is a weight."""
    if inputs[0] is None or (known := tensors(inputs)) is None:
        return add(old, operator, inputs, [Value("", Type())], **attributes)[0]
    opset = old.version if operator == old.op_type else _OPSET
    return weight(inputs[0].name, bind("", operator, opset, attributes, 1)(*known)[0])


def fold_reshapes(value: Value) -> None:
    """Apply to a new weight the reshapes that read it, as they would have been in a float file."""
    for node in value.readers():
        if node.op_type in _RESHAPES and tensors(node.inputs) and not node.outputs[0].is_output:
            folded = reshaped(node, node.op_type, node.inputs, **node.operation.settings)
            node.outputs[0].replace_with(folded)
            fold_reshapes(folded)


class DequantizedValues:
    def __init__(self) -> None:
        self._known: dict[Any, Value] = {}

    def of(self, reader: Node, stored: Input, scaling: Scaling) -> Value:
        assert stored is not None
        # A node that is added for a reader in one branch cannot be seen from another.
        key = stored, scaling, None if constant(stored) is not None else reader.graph
        if key not in self._known:
            self._known[key] = self._make(reader, stored, scaling)
        return self._known[key]

    def _make(self, reader: Node, stored: Value, scaling: Scaling) -> Value:
        check_block_size(scaling.block_size)
        inputs = [stored, scaling.scale, scaling.zero]
        attrs = {
            "axis": scaling.axis,
            "block_size": scaling.block_size,
            "output_dtype": scaling.output_dtype,
        }
        dequantize = bind("", "DequantizeLinear", _OPSET, attrs, 1)
        if known := tensors(inputs):
            return weight(stored.name, dequantize(*known)[0])
        node = stored.producer
        if node and node.op_type == "QuantizeLinear" and node.inputs[0]:
            if (known := tensors(node.inputs)) and (own := tensors(inputs[1:])):
                # A weight from quantisation-aware training is only ever used rounded.
                (rounded,) = bind(node.domain, node.op_type, node.version, node.operation.settings, 1)(*known)
                return weight(node.inputs[0].name, dequantize(rounded, *own)[0])
            if _undoes(node, scaling):
                return self._source(node)
        elif node and node.op_type == "DynamicQuantizeLinear" and node.inputs[0]:
            if inputs == list(node.outputs):
                return node.inputs[0]
        elif node and node.op_type in _MOVES and not node.domain and scalar(scaling.scale) is not None:
            return self._moved(node, stored, scaling)
        return add(reader, "DequantizeLinear", inputs, [stored], **attrs)[0]

    def _moved(self, node: Node, stored: Value, scaling: Scaling) -> Value:
        """The same node on floats."""
        inputs = list(node.inputs)
        for index in {"Concat": range(len(inputs)), "Pad": (0, 2)}.get(node.op_type, (0,)):
            if index < len(inputs) and inputs[index] is not None:
                inputs[index] = self.of(node, inputs[index], scaling)
        if node.op_type in _RESHAPES and tensors(inputs):
            return reshaped(node, node.op_type, inputs, **node.operation.settings)
        outputs = add(node, node.op_type, inputs, **node.operation.settings)
        self._known |= {(old, scaling, node.graph): new for old, new in zip(node.outputs, outputs)}
        return outputs[stored.index]

    def _source(self, node: Node) -> Value:
        """The input of a QuantizeLinear, with the activation that a quantiser may have folded into it."""
        if node not in self._known:
            self._known[node] = _activated(node)
        return self._known[node]


def _undoes(node: Node, scaling: Scaling) -> bool:
    """Whether dequantising in this way gives back the node's input, apart from rounding."""
    source = node.inputs[0]
    wanted = scaling.output_dtype or (scaling.scale and scaling.scale.code)
    if source is None or (source.code and wanted and source.code != wanted):
        return False
    return same_scaling(node.inputs[1:], [scaling.scale, scaling.zero])


def same_scaling(one: Sequence[Input], other: Sequence[Input]) -> bool:
    """Each is a scale and perhaps a zero point."""
    for ours, theirs in zip_longest(one, other):
        if ours is not theirs:
            known = tensors([ours, theirs])
            if known is None:
                return False
            a, b = (torch.zeros(()) if item is None else item.float().squeeze() for item in known)
            if a.is_meta or not torch.equal(a, b):
                return False
    return True


def _activated(node: Node) -> Value:
    """Quantisers drop a Relu or Clip where the stored range does its work. Other ranges are only observed."""
    source, scale, zero = [*node.inputs, None][:3]
    assert source is not None
    step, middle = scalar(scale), scalar(zero) if zero else 0.0
    dtype = node.attributes.get("output_dtype") or (zero and zero.code) or TensorProto.UINT8
    kind = TensorProto.DataType.Name(dtype)
    if step is None or middle is None or "INT" not in kind or source.producer is None:
        return source
    first = 0 if kind.startswith("U") else -(2 ** (BITS[dtype] - 1))
    low, high = ((limit - middle) * step for limit in (first, first + 2 ** BITS[dtype] - 1))
    if _is_bounded(source):
        return source
    if math.isclose(high - low, round(high - low), rel_tol=1e-6) or _CLIPS.search(source.name):
        like = constant(scale)
        assert like is not None
        bounds = [make_constant("", like.new_tensor(limit), weight=False) for limit in (low, high)]
        return add(node, "Clip", [source, *bounds], [source])[0]
    return add(node, "Relu", [source], [source])[0] if low == 0 else source


def _is_bounded(value: Value) -> bool:
    """Whether it has been through an activation already."""
    node = value.producer
    while node and node.op_type in _KEEP_RANGE and node.inputs[0]:
        node = node.inputs[0].producer
    return node is not None and node.op_type in _ACTIVATIONS
