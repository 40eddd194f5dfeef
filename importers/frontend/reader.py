"""One pass from a file's nodes to a graph: functions are inlined, types inferred and constants folded."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
import torch

from roundtrip import budget, limits
from roundtrip.errors import FileError, UnsupportedError
from roundtrip.importers.frontend import (
    classical_ml,
    control_flow,
    costs,
    opaque,
    operations,
    shape_arithmetic,
    shape_inference,
    unfuse,
)
from roundtrip.importers.frontend.constant_folding import ConstantFolder
from roundtrip.importers.frontend.constants import make_constant
from roundtrip.importers.frontend.fused_node import FusedNode
from roundtrip.importers.frontend.initializers import Initializers
from roundtrip.importers.frontend.name_uses import NameUses
from roundtrip.importers.frontend.opaque_types import OpaqueTypes
from roundtrip.importers.frontend.shape_inference import ShapeInference
from roundtrip.importers.frontend.stated_kinds import mark_buffers
from roundtrip.importers.registry import find_rule
from roundtrip.onnx.graph import Graph, Node, Operation, Value
from roundtrip.onnx.io import OnnxFile
from roundtrip.onnx.io.diagnosis import TOO_DEEP
from roundtrip.onnx.opaque_nodes import ML
from roundtrip.onnx.protos import domain_of
from roundtrip.onnx.types import Dim, Type, from_proto

# The only ones of a node's `metadata_props` that are read. Others hold whole stack traces.
_NOTES = frozenset({"namespace", "pkg.torch.onnx.fx_node"})
# A chain of Identity nodes gives one value many names.
_MOST_ALIASES = 64


@dataclass
class NameScope:
    """Where nodes are being read: in a graph, or in one call of a function."""

    values: MutableMapping[str, Value | None]
    opsets: dict[str, int]
    nodes: list[Node]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    # The node that called the function.
    caller: str = ""
    # How many graphs and calls are around it.
    depth: int = 0
    # The types that this graph or function declares or implies for its opaque nodes' outputs.
    opaque_types: OpaqueTypes = field(default_factory=lambda: OpaqueTypes((), (), {}, {}))

    def inner(self, nodes: list[Node]) -> "NameScope":
        return replace(self, values=ChainMap({}, self.values), nodes=nodes, depth=self.depth + 1)


class Reader:
    def __init__(self, file: OnnxFile, device: torch.device, keeps_unknown: bool = False) -> None:
        self.file, self.keeps_unknown = file, keeps_unknown
        self.functions = {(item.domain, item.name, item.overload): item for item in file.proto.functions}
        self.uses = NameUses(file.proto.graph, {name for _, name, _ in self.functions})
        self.inference = ShapeInference()
        self.operations = operations.Operations(file)
        # The values that opaque nodes make, and those that follow from them. They may be dead code.
        self.after_opaque: set[Value] = set()
        # Our symbol for each size that the file names in its inputs.
        self.size_labels: dict[Dim | None, Dim | None] = {}
        self._stored = Initializers(file, device, self.uses)
        self._folder = ConstantFolder()

    def graph(
        self, proto: onnx.GraphProto, frame: NameScope, types: Mapping[str, Type]
    ) -> tuple[Graph, list[Value]]:
        """A graph whose inputs have these types, and the values that its outputs stand for."""
        inputs = [Value(name, self.inference.named(kind)) for name, kind in types.items()]
        frame.values.update({value.name: value for value in inputs})
        budget.spend(costs.of_values(inputs))
        for info in proto.input if self.keeps_unknown and not frame.depth else ():
            if value := frame.values.get(info.name):
                self.size_labels |= zip(from_proto(info.type).shape or (), value.known_shape or ())
        results = self.body(proto, frame)
        budget.spend(costs.of_values(results))
        own = set(frame.nodes)
        outputs = [value if value.producer in own else Value(value.name, value.type) for value in results]
        for result, output in zip(results, outputs):
            if output is not result:
                frame.nodes.append(Node(operations.make("", "Identity", 1, {}, 1), [result], [output]))
        return Graph(inputs, frame.nodes, outputs), results

    def body(self, proto: onnx.GraphProto, frame: NameScope) -> list[Value]:
        """Add a graph's nodes to the frame. Returns its outputs."""
        budget.spend(costs.of_interface(proto))
        frame.values.update(self._stored.initializers(proto, all_of_them=bool(frame.caller)))
        for info in proto.value_info:
            if info.metadata_props and (value := frame.values.get(info.name)):
                value.notes = {item.key: item.value for item in info.metadata_props}
        mark_buffers(proto, frame.values)
        declared = [*proto.value_info, *proto.input, *proto.output] if self.keeps_unknown else []
        self._nodes(proto.node[:], frame, declared, release=proto is self.file.proto.graph)
        results = [frame.values[item.name] for item in proto.output]
        if None in results:
            raise FileError(f"an output of the graph {proto.name!r} is an omitted input of its function.")
        return [value for value in results if value]

    def add(
        self,
        proto: onnx.NodeProto,
        frame: NameScope,
        operation: Operation,
        inputs: shape_inference.Inputs,
        outputs: list[Value],
    ) -> list[Value]:
        budget.spend(costs.of_values(outputs))
        name = f"{frame.caller}/{operation.name}" if frame.caller else proto.name
        given = proto.metadata_props
        notes = {item.key: item.value for item in given[:] if item.key in _NOTES} if given else None
        frame.nodes.append(Node(operation, inputs, outputs, name, notes))
        if self.after_opaque and not self.after_opaque.isdisjoint(inputs):
            self.after_opaque.update(outputs)
        return outputs

    def _nodes(
        self,
        protos: Sequence[onnx.NodeProto],
        frame: NameScope,
        declared: Sequence[onnx.ValueInfoProto],
        release: bool = False,
    ) -> None:
        # The file has been checked for each kind of nesting, but not for the two within each other.
        if frame.depth > 2 * limits.MAX_NESTING:
            raise FileError(TOO_DEEP)
        frame.opaque_types = OpaqueTypes(protos, declared, frame.values, frame.opsets)
        values, read_at_run_time, reads_left = frame.values, self.uses.read_at_run_time, self.uses.reads
        reads_left = reads_left.copy() if release else reads_left
        for proto in protos:
            outputs = proto.output[:]
            while outputs and not outputs[-1]:
                outputs.pop()
            inputs = []
            for name in proto.input[:]:
                inputs.append(value := values[name] if name else None)
                if release and value and value.weight:
                    # Release a weight after its last reader, so that folding does not double its memory.
                    reads_left[name] -= 1
                    if not reads_left[name]:
                        del values[name]
            budget.spend(costs.of_reading(proto, frame.caller) + costs.of_values(inputs))
            if outputs:
                for name, value in zip(outputs, self._node(proto, frame, inputs, outputs)):
                    values[name] = value
                    if value and not frame.depth and len(value.names) < _MOST_ALIASES:
                        value.names += (name,)
                    if value and value.weight and name in read_at_run_time:
                        value.read_at_run_time = True
                    if self.keeps_unknown and value and name and opaque.is_opaque(value):
                        value.type = self.inference.named(opaque.completed(value.type, name, frame))

    def _node(
        self, proto: onnx.NodeProto, frame: NameScope, inputs: list[Value | None], names: list[str]
    ) -> Sequence[Value | None]:
        domain, operator, attributes = domain_of(proto), proto.op_type, proto.attribute[:]
        if frame.caller:
            attributes = operations.substituted(attributes, frame.attributes)
        node = self, proto, frame, attributes, inputs, names
        # After an opaque node, the others are opaque too until their inputs are tensors of known types.
        reads_opaque = self.keeps_unknown and any(map(opaque.is_opaque, inputs))
        if not domain:
            if self.keeps_unknown and opaque.makes_strings(operator, attributes):
                return opaque.read(*node)
            if operator == "Constant":
                return [self._stored.constant(names[0], attributes)]
            if operator == "Identity" and len(inputs) == 1 and not attributes:
                return [self._alias(inputs[0], proto.input[0], names[0])]
            if operator in control_flow.OPERATORS:
                return opaque.read(*node) if reads_opaque else opaque.read_control_flow(*node)
        opset = frame.opsets.get(domain, 1)
        if operator in operations.SEE_PACKED_TYPES:
            attributes = attributes + operations.for_packed_types(operator, inputs)
        function = self.functions.get((proto.domain, operator, proto.overload)) if self.functions else None
        if function is None or (not domain and find_rule(domain, operator, opset)):
            if reads_opaque:
                return opaque.read(*node)
            try:
                operation = self.operations.of(domain, operator, opset, attributes, len(names))
            except UnsupportedError:
                if self.keeps_unknown:
                    return opaque.read(*node)
                raise
            if self.keeps_unknown and opaque.loses_rank(self, operation, inputs):
                return opaque.read(*node)
            if operation.rule:
                parts = None if operation.schema else self._unfuse(proto, frame, operation, inputs, names)
                return parts or self._apply(proto, frame, operation, inputs, names)
            if domain == ML and (parts := self._unfuse(proto, frame, operation, inputs, names)):
                return parts
            types = [value and value.type for value in inputs]
            function = operations.schema_function(operation, attributes, types)
        if function is None:
            return opaque.read(*node)
        return self._inline(function, proto, frame, attributes, inputs, len(names))

    def _unfuse(
        self,
        proto: onnx.NodeProto,
        frame: NameScope,
        operation: Operation,
        inputs: shape_inference.Inputs,
        names: list[str],
    ) -> Sequence[Value | None] | None:
        def emit(part: Operation, given: shape_inference.Inputs, name: str) -> list[Value]:
            stub = onnx.NodeProto(
                name=name, metadata_props=proto.metadata_props if name == proto.name else ()
            )
            return self._apply(stub, frame, part, given, [""] * part.outputs)

        take_apart = classical_ml.spelt_out if operation.domain == ML else unfuse.parts
        return take_apart(FusedNode(operation, proto.name, names, emit), inputs)

    def _apply(
        self,
        proto: onnx.NodeProto,
        frame: NameScope,
        operation: Operation,
        inputs: shape_inference.Inputs,
        names: list[str],
    ) -> list[Value]:
        budget.spend(costs.of_arguments(operation, inputs))
        if operation.standard in shape_arithmetic.OPERATORS and (
            found := shape_inference.numbers(operation, inputs)
        ):
            dtype, numbers = found
            if not shape_arithmetic.is_literal(numbers):
                kind = Type(dtype, tuple(shape_arithmetic.shape_of(numbers)))
                return self.add(proto, frame, operation, inputs, [Value(names[0], kind, numbers)])
            if shape_arithmetic.is_small(numbers):
                return [self._stored.literal(names[0], dtype, numbers)]
        types = self.inference.types(operation, inputs)
        folded = self._folder.fold(operation, inputs, names, types)
        return folded or self.add(proto, frame, operation, inputs, list(map(Value, names, types)))

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        frame: NameScope,
        attributes: list[onnx.AttributeProto],
        inputs: shape_inference.Inputs,
        outputs: int,
    ) -> list[Value | None]:
        if len(inputs) > len(function.input) or outputs > len(function.output):
            raise FileError(
                f"the node {call.name!r} has more inputs or outputs than its function {function.name!r}."
            )
        budget.spend(costs.of_interface(function) + len(frame.opsets))
        values: dict[str, Value | None] = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        given = {item.name: item for item in (*function.attribute_proto, *attributes)}
        opsets = frame.opsets | operations.opsets_of(function.opset_import)
        caller = f"{frame.caller}/{call.name or call.op_type}" if frame.caller else call.name or call.op_type
        # A graph that is passed to the function may read the caller's values.
        scope = ChainMap(values, frame.values) if any(item.HasField("g") for item in attributes) else values
        inner = NameScope(scope, opsets, frame.nodes, given, caller, frame.depth + 1)
        self._nodes(function.node[:], inner, function.value_info)
        return [values.get(name) for name in function.output]

    def _alias(self, value: Value | None, source: str, name: str) -> Value | None:
        """torch writes weights with equal values once, and reaches the others through Identity."""
        if value is None or value.constant is None or not value.weight or self.uses.reads[source] <= 1:
            return value
        # It also does that for the second call of one module, and then has no name for the weight.
        tensor = value.constant if name.startswith("onnx::") else budget.copy(value.constant)
        return make_constant(name, tensor, value.code, weight=True)
