"""A pass over a file's nodes that finds how each name is used, before any weight is read."""

from collections import Counter
from collections.abc import Container

import onnx

from roundtrip.importers.frontend.constant_folding import KEEP_WEIGHTS, NEVER_FOLDED
from roundtrip.onnx.types import FLOATS

_WITH_GRAPHS = frozenset({"If", "Loop", "Scan", "SequenceMap", "FlexAttention"})
# The input that holds a target shape.
_TARGETS = {"Reshape": 1, "Resize": 3}
# These may be folded if their first input is constant, since the others may come from fixed sizes.
_CUT = frozenset({"Slice", "Split"})
_STAY = KEEP_WEIGHTS | NEVER_FOLDED | _WITH_GRAPHS


class NameUses:
    def __init__(self, graph: onnx.GraphProto, functions: Container[str]) -> None:
        self.reads: Counter[str] = Counter()
        # The names that a node reads which constant folding will not remove.
        self.read_at_run_time: set[str] = set()
        # How often each is read as the right-hand side of a product, which `nn.Linear` stores transposed.
        self._products: Counter[str] = Counter()
        self._constants = {""}
        self._functions = functions
        # torch keeps parameters in initializers and all else in Constant nodes. Others use only the nodes.
        self.has_float_initializers = False
        # The first size of each constant target shape, or None where it is not plain to see.
        self.first_target_sizes: set[int | None] = set()
        # What convolutions read, and whether any node's padding depends on its input's size.
        self.images: set[str] = set()
        self.pads_by_size = False
        self._stored: dict[str, onnx.TensorProto | onnx.NodeProto] = {}
        self._visit(graph)

    def is_linear_weight(self, name: str) -> bool:
        return 0 < self._products[name] == self.reads[name]

    def _visit(self, graph: onnx.GraphProto) -> None:
        constants, read = self._constants, [item.name for item in graph.output]
        self.read_at_run_time.update(read)
        for tensor in graph.initializer:
            constants.add(tensor.name)
            self._stored[tensor.name] = tensor
            self.has_float_initializers |= tensor.data_type in FLOATS and len(tensor.dims) > 1
        for node in graph.node:
            if (operator := node.op_type) == "Constant":
                for name in node.output[:1]:
                    constants.add(name)
                    self._stored[name] = node
                continue
            inputs = node.input[:]
            read += inputs
            if operator not in _STAY and constants.issuperset(inputs[:1] if operator in _CUT else inputs):
                constants.update(node.output[:])
            elif operator not in self._functions:
                self.read_at_run_time.update(inputs)
            if operator == "MatMul" or (operator == "Gemm" and not _is_set(node, "transB")):
                self._products.update(inputs[1:2])
            elif operator in _TARGETS and (target := "".join(inputs[_TARGETS[operator] :][:1])):
                if target in constants:
                    self.first_target_sizes.add(_first(self._stored.get(target)))
            elif operator in ("Conv", "MaxPool", "AveragePool"):
                self.images.update(inputs[:1])
                self.pads_by_size |= any(item.s.startswith(b"SAME") for item in node.attribute)
            if operator in _WITH_GRAPHS or node.domain or not onnx.defs.has(operator):
                for attribute in node.attribute:
                    for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                        self._visit(inner)
        self.reads.update(read)


def _first(stored: onnx.TensorProto | onnx.NodeProto | None) -> int | None:
    if isinstance(stored, onnx.NodeProto):
        stored = stored.attribute[0].t if stored.attribute else None
    if stored is None or stored.data_type != onnx.TensorProto.INT64 or stored.data_location:
        return None
    if data := stored.raw_data:
        return int.from_bytes(data[:8], "little", signed=True)
    return next(iter(stored.int64_data), None)


def _is_set(node: onnx.NodeProto, name: str) -> bool:
    return any(item.name == name and item.i for item in node.attribute)
