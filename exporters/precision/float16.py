"""Float16 weights and arithmetic, between float32 inputs and outputs.

Half precision starts at a product with a parameter, and spreads through the nodes that are safe in it.
Masks, positions, squares and sums stay float32. onnxruntime's converter rounds those too, and clips what
does not fit.
"""

from collections.abc import Iterable, Mapping
from itertools import chain

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from roundtrip.errors import ExportError
from roundtrip.exporters.precision.protos import (
    Feeds,
    attributes_of,
    set_nodes,
    set_values,
    with_inner,
)
from roundtrip.exporters.precision.ranges import ranges_of
from roundtrip.onnx.runtime import CannotRun

_HALF, _FULL = TensorProto.FLOAT16, TensorProto.FLOAT
_LIMITS = torch.finfo(torch.float16)
# One half input is enough for these, and the others are rounded.
_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN"}
# These run in half precision only if no computed input would have to be rounded for it.
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Where", "Softmax", "Shape"),
    *(
        "Relu",
        "LeakyRelu",
        "PRelu",
        "Elu",
        "Clip",
        "Gelu",
        "Erf",
        "Tanh",
        "Sigmoid",
        "HardSigmoid",
        "HardSwish",
    ),
    *("BatchNormalization", "LayerNormalization", "MaxPool", "AveragePool", "GlobalAveragePool"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Identity", "Pad"),
    *("Gather", "Slice", "Split", "Concat", "DepthToSpace", "SpaceToDepth"),
}


def to_float16(model: ModelProto, learnt: Mapping[str, torch.Tensor], examples: Iterable[Feeds]) -> bool:
    """In place. Returns whether it had anything to convert."""
    for name in sorted(learnt):
        if (largest := _largest(learnt[name])) > _LIMITS.max:
            raise ExportError(
                f"cannot save as float16: `{name}` reaches {largest:.3g}, and float16 ends at 65504. "
                'Use "int8", or leave `precision` out.'
            )
    converter = _Converter(model, {name for name, tensor in learnt.items() if _fits(tensor)})
    if not converter.half:
        return False
    chosen = [converter.choose(node) for node in model.graph.node]
    _check_range(model, [node for node, is_half in zip(model.graph.node, chosen) if is_half], examples)
    converter.rewrite(chosen)
    return True


def _largest(tensor: torch.Tensor) -> float:
    """Float16 has infinities too."""
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _fits(tensor: torch.Tensor) -> bool:
    """Neither a mask's -3e38 does, nor an epsilon."""
    largest = _largest(tensor)
    return not largest or _LIMITS.tiny <= largest <= _LIMITS.max


class _Converter:
    def __init__(self, model: ModelProto, weights: set[str]) -> None:
        self._graph = graph = model.graph
        self._declared = {value.name: value for value in (*graph.input, *graph.output, *graph.value_info)}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._codes = {name: value.type.tensor_type.elem_type for name, value in self._declared.items()}
        self._codes |= {name: tensor.data_type for name, tensor in self._stored.items()}
        self._outputs = {value.name for value in graph.output}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants = {
            name
            for name, tensor in self._stored.items()
            if tensor.data_type == _FULL and name not in weights and name not in self._declared
            if _fits(torch.tensor(numpy_helper.to_array(tensor)))
        }
        # The values that are stored or computed in float16.
        self.half = weights - self._outputs

    def _floats(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._codes.get(name) == _FULL]

    def choose(self, node: NodeProto) -> bool:
        """Whether a node is to run in half precision. Ask in the graph's order."""
        given = self._floats(node.input)
        if node.domain or self.half.isdisjoint(given):
            return False
        if node.op_type in _PRODUCTS:
            is_half = all(
                name in self.half or name not in self._stored or name in self._constants for name in given
            )
            is_half &= not self._crashes(node)
        else:
            is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
            is_half = node.op_type in _FOLLOWERS and not is_square
            is_half &= all(name in self.half or name in self._constants for name in given)
            # A norm's statistics are float32 whatever its input is.
            is_half &= not (node.op_type.endswith("Normalization") and node.output[1:])
        if is_half:
            self.half.update(self._floats(node.output))
        return is_half

    def _crashes(self, node: NodeProto) -> bool:
        """onnxruntime does, while it fuses a Transpose of the batch axes into a half-precision product."""
        makers = filter(None, map(self._makers.get, node.input)) if node.op_type == "MatMul" else ()
        orders = [attributes_of(maker).get("perm", []) for maker in makers if maker.op_type == "Transpose"]
        return any(order[2:] and order[0] == 1 for order in orders)

    def rewrite(self, chosen: list[bool]) -> None:
        nodes: list[NodeProto] = []
        # For each value, its name in the other type.
        copies: dict[str, str] = {}
        half_readers = {
            name for node, is_half in zip(self._graph.node, chosen) if is_half for name in node.input
        }
        full_readers = {
            name
            for node, is_half in zip(self._graph.node, chosen)
            for reader in (() if is_half else with_inner(node))
            for name in reader.input
        }
        self.half |= (self._constants & half_readers) - full_readers
        for node, is_half in zip(self._graph.node, chosen):
            for reader in with_inner(node):
                for index, name in enumerate(reader.input):
                    if self._codes.get(name) == _FULL and (name in self.half) != is_half:
                        if name not in copies:
                            copies[name] = f"{name}_{'float16' if is_half else 'float32'}"
                            nodes.append(
                                _cast(node, name, copies[name], _HALF if is_half else _FULL, len(nodes))
                            )
                        reader.input[index] = copies[name]
            nodes.append(node)
            for index, name in enumerate(node.output):
                if name in self.half and name in self._outputs:
                    self.half.remove(name)
                    node.output[index] = copies[name] = f"{name}_float16"
                    nodes.append(_cast(node, copies[name], name, _FULL, len(nodes)))
        set_nodes(self._graph, nodes)
        for name in self.half:
            if name in self._stored:
                set_values(self._stored[name], numpy_helper.to_array(self._stored[name]).astype(np.float16))
            else:
                self._declared[name].type.tensor_type.elem_type = _HALF


def _cast(beside: NodeProto, source: str, target: str, code: int, number: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], f"{beside.name}_cast_{number}", to=code)


def _check_range(model: ModelProto, nodes: list[NodeProto], examples: Iterable[Feeds]) -> None:
    """Run the float32 graph, and refuse if a value that is to be float16 is too large for that.

    Running the float16 graph would not show it: on a CPU, onnxruntime computes most of it in float32.
    """
    examples = iter(examples)
    if (first := next(examples, None)) is None:
        return
    watched: dict[str, NodeProto] = {}
    for node in nodes:
        watched |= {name: node for name in (*node.input, *node.output) if name not in watched}
    graph = model.graph
    floats = {
        x.name
        for x in (*graph.input, *graph.output, *graph.value_info)
        if x.type.tensor_type.elem_type == _FULL
    }
    names = [name for name in watched if name in floats]
    try:
        ranges = ranges_of(model, names, chain([first], examples))
    except CannotRun:
        # A graph may be meant for another runtime.
        return
    for name, found in ranges.items():
        if _LIMITS.max < (largest := max(map(abs, found))) < float("inf"):
            raise ExportError(
                f"cannot save as float16: on the example, a value at `{watched[name].name}` reaches "
                f'{largest:.3g}, and float16 ends at 65504. Use "int8", or leave `precision` out.'
            )
