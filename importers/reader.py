"""One pass from a file's nodes to a graph: functions are inlined, types inferred and constants folded."""

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir
import torch

from roundtrip import limits
from roundtrip.errors import FileError
from roundtrip.importers import arithmetic, inference, operations, subgraphs
from roundtrip.importers.facts import Fact, Operation, constant_fact
from roundtrip.importers.folding import Folder
from roundtrip.importers.registry import find_rule
from roundtrip.importers.survey import Survey
from roundtrip.importers.valuetypes import FLOATS, Type
from roundtrip.onnxfile import OnnxFile
from roundtrip.onnxfile.dtypes import HOLDING_DTYPES

_MOST_INDICES = 4096

Stored = onnx.TensorProto | onnx.SparseTensorProto


@dataclass
class Frame:
    """Where nodes are being read: in a graph, or in one call of a function."""

    facts: MutableMapping[str, Fact | None]
    opsets: dict[str, int]
    nodes: list[ir.Node]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    # The node that called the function.
    caller: str = ""

    def inner(self, nodes: list[ir.Node]) -> "Frame":
        return replace(self, facts=ChainMap({}, self.facts), nodes=nodes)


class Reader:
    def __init__(self, file: OnnxFile, device: torch.device) -> None:
        self.file, self.device = file, device
        self.functions = {(item.domain, item.name, item.overload): item for item in file.proto.functions}
        self.survey = Survey(file.proto.graph, {name for _, name, _ in self.functions})
        self.inference = inference.Inference()
        self.operations = operations.Operations(file)
        # By caller and output, since a loop's body may be read more than once.
        self.unsupported: dict[tuple[str, ...], tuple[str, str, int]] = {}
        self._folder = Folder()
        self._budget = limits.MAX_EXPANDED_NODES
        self._described: dict[Type, tuple[Any, ir.Shape | None]] = {}
        self._small: dict[Any, Fact] = {}

    def graph(
        self, proto: onnx.GraphProto, frame: Frame, types: Mapping[str, Type]
    ) -> tuple[ir.Graph, list[Fact]]:
        """A graph whose inputs have these types, and what is known of its outputs."""
        inputs = [self.variable(name, self.inference.named(kind)) for name, kind in types.items()]
        frame.facts.update({fact.name: fact for fact in inputs})
        results = self.body(proto, frame)
        own = set(frame.nodes)
        outputs: list[ir.Value] = []
        for fact in results:
            value = fact.as_value()
            if value.producer() not in own:
                value = self.variable(fact.name, fact.type).as_value()
                frame.nodes.append(
                    ir.Node("", "Identity", [fact.as_value()], outputs=[value], name="", version=1)
                )
            outputs.append(value)
        nodes = without_dead(frame.nodes, outputs)
        values = [fact.as_value() for fact in inputs]
        return ir.Graph(values, outputs, nodes=nodes, opset_imports=frame.opsets, name=proto.name), results

    def body(self, proto: onnx.GraphProto, frame: Frame) -> list[Fact]:
        """Add a graph's nodes to the frame. Returns its outputs."""
        stored: dict[str, Stored] = {item.name: item for item in proto.initializer}
        stored |= {item.values.name: item for item in proto.sparse_initializer}
        wanted = {name: item for name, item in stored.items() if frame.caller or self.survey.reads[name]}
        frame.facts.update(self._constants(wanted, weight=True))
        for info in proto.value_info:
            if info.metadata_props and (fact := frame.facts.get(info.name)):
                fact.notes = {item.key: item.value for item in info.metadata_props}
        self._nodes(proto.node, frame, release=proto is self.file.proto.graph)
        results = [frame.facts[item.name] for item in proto.output]
        if None in results:
            raise FileError(f"an output of the graph {proto.name!r} is an omitted input of its function.")
        return [fact for fact in results if fact]

    def variable(self, name: str, kind: Type, numbers: arithmetic.Numbers | None = None) -> Fact:
        if (described := self._described.get(kind)) is None:
            holder: Any = ir.TensorType(ir.DataType(kind.dtype)) if kind.dtype or kind.wrappers else None
            for wrapper in reversed(kind.wrappers):
                holder = ir.SequenceType(holder) if wrapper == "sequence" else ir.OptionalType(holder)
            shape = None if kind.shape is None else ir.Shape(kind.shape, frozen=True)
            described = self._described[kind] = holder, shape
        return Fact(
            name, kind, numbers=numbers, value=ir.Value(name=name, type=described[0], shape=described[1])
        )

    def add(
        self,
        proto: onnx.NodeProto,
        frame: Frame,
        operation: Operation,
        inputs: inference.Inputs,
        outputs: list[Fact],
    ) -> list[Fact]:
        name = f"{frame.caller}/{proto.op_type}" if frame.caller else proto.name
        node = ir.Node(
            operation.domain,
            operation.name,
            [fact and fact.as_value() for fact in inputs],
            operation.attributes,
            outputs=[fact.as_value() for fact in outputs],
            version=operation.opset,
            name=name,
            metadata_props={item.key: item.value for item in proto.metadata_props[:]},
        )
        frame.nodes.append(node)
        return outputs

    def _nodes(self, protos: Sequence[onnx.NodeProto], frame: Frame, release: bool = False) -> None:
        self._budget -= len(protos)
        if self._budget < 0:
            raise FileError(
                f"its graphs expand to more than {limits.MAX_EXPANDED_NODES:,} nodes, which is the limit."
            )
        facts, unread = frame.facts, self.survey.reads.copy() if release else None
        for proto in protos:
            names, outputs = proto.input[:], proto.output[:]
            while outputs and not outputs[-1]:
                outputs.pop()
            inputs = [facts[name] if name else None for name in names]
            if unread is not None:
                # A weight that has been folded into another tensor goes at once, to keep the peak low.
                for name, fact in zip(names, inputs):
                    if fact and fact.weight:
                        unread[name] -= 1
                        if not unread[name]:
                            del facts[name]
            if outputs:
                for name, fact in zip(outputs, self._node(proto, frame, inputs, outputs)):
                    facts[name] = fact
                    if fact and fact.weight and name in self.survey.pinned:
                        fact.pinned = True

    def _node(
        self, proto: onnx.NodeProto, frame: Frame, inputs: list[Fact | None], names: list[str]
    ) -> Sequence[Fact | None]:
        domain, operator = "" if proto.domain == "ai.onnx" else proto.domain, proto.op_type
        attributes = proto.attribute[:]
        if frame.caller:
            attributes = operations.substituted(attributes, frame.attributes)
        if not domain and operator == "Constant":
            return [self._constant(names[0], operations.constant_proto(attributes))]
        if not domain and operator == "Identity" and len(inputs) == 1 and not attributes:
            return [self._alias(inputs[0], proto.input[0], names[0])]
        opset = frame.opsets.get(domain, 1)
        if not domain and operator in subgraphs.OPERATORS:
            return subgraphs.read(self, proto, frame, attributes, inputs, names)
        if operator in operations.SEE_PACKED_TYPES:
            attributes += operations.for_packed_types(operator, inputs)
        function = self.functions.get((proto.domain, operator, proto.overload)) if self.functions else None
        has_rule = find_rule(domain, operator, opset) is not None
        if function is None or (has_rule and not domain):
            plain = (
                attributes if has_rule else [item for item in attributes if item.type in operations.READERS]
            )
            operation = self.operations.of(domain, operator, opset, plain, len(names))
            if has_rule:
                return self._apply(proto, frame, operation, inputs, names)
            function = operations.schema_function(
                operation, attributes, [fact and fact.type for fact in inputs]
            )
        if function is None:
            self.unsupported[frame.caller, domain, operator, *names] = domain, operator, opset
            return [self.variable(name, Type()) for name in names]
        return self._inline(function, proto, frame, attributes, inputs, len(names))

    def _apply(
        self,
        proto: onnx.NodeProto,
        frame: Frame,
        operation: Operation,
        inputs: inference.Inputs,
        names: list[str],
    ) -> list[Fact]:
        types = self.inference.types(operation, inputs)
        numbers = inference.numbers(operation, inputs) if types[0].dtype in arithmetic.DTYPES else None
        if numbers is not None and arithmetic.is_literal(numbers) and arithmetic.is_small(numbers):
            tensor = torch.tensor(numbers, dtype=HOLDING_DTYPES[types[0].dtype])
            return [constant_fact(names[0], tensor, types[0].dtype)]
        if numbers is not None and not arithmetic.is_literal(numbers):
            kind = Type(types[0].dtype, tuple(arithmetic.shape_of(numbers)))
            return self.add(proto, frame, operation, inputs, [self.variable(names[0], kind, numbers)])
        folded = self._folder.fold(operation, inputs, names, types)
        return folded or self.add(proto, frame, operation, inputs, list(map(self.variable, names, types)))

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        frame: Frame,
        attributes: list[onnx.AttributeProto],
        inputs: inference.Inputs,
        outputs: int,
    ) -> list[Fact | None]:
        if len(inputs) > len(function.input) or outputs > len(function.output):
            raise FileError(
                f"the node {call.name!r} has more inputs or outputs than its function {function.name!r}."
            )
        facts: dict[str, Fact | None] = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        given = {item.name: item for item in (*function.attribute_proto, *attributes)}
        opsets = frame.opsets | operations.opsets_of(function.opset_import)
        caller = f"{frame.caller}/{call.name or call.op_type}" if frame.caller else call.name or call.op_type
        # A graph that is passed to the function may read the caller's values.
        scope = ChainMap(facts, frame.facts) if any(item.HasField("g") for item in attributes) else facts
        self._nodes(function.node, Frame(scope, opsets, frame.nodes, given, caller))
        return [facts.get(name) for name in function.output]

    def _alias(self, fact: Fact | None, source: str, name: str) -> Fact | None:
        """torch writes weights with equal values once, and reaches the others through Identity."""
        if fact is None or fact.tensor is None or not fact.weight or self.survey.reads[source] <= 1:
            return fact
        # It also does that for the second call of one module, and then has no name for the weight.
        tensor = fact.tensor if name.startswith("onnx::") else fact.tensor.clone()
        return constant_fact(name, tensor, fact.type.dtype, weight=True)

    def _constant(self, name: str, proto: Stored) -> Fact:
        weight = not self.survey.has_float_initializers
        if type(proto) is not onnx.TensorProto or len(proto.dims) > 1 or proto.data_location:
            return self._constants({name: proto}, weight)[name]
        if weight and proto.data_type != onnx.TensorProto.INT64:
            return self._constants({name: proto}, weight)[name]
        # Files repeat the same few axes and scalars thousands of times, under a new name each.
        key = proto.data_type, *proto.dims, proto.raw_data or proto.SerializeToString()
        if key not in self._small:
            self._small[key] = self._constants({name: proto}, weight=False)[name]
        return self._small[key]

    def _constants(self, stored: dict[str, Stored], weight: bool) -> dict[str, Fact]:
        dtypes = {name: _values(item).data_type for name, item in stored.items()}
        large = [name for name, item in stored.items() if _is_large(item)]
        turned = {
            index: (1, 0)
            for index, name in enumerate(large)
            if len(stored[name].dims) == 2 and dtypes[name] in FLOATS and self.survey.is_linear_weight(name)
        }
        loaded = self.file.tensors([stored[name] for name in large], self.device, turned) if large else []
        tensors = {
            name: item.T if index in turned else item for index, (name, item) in enumerate(zip(large, loaded))
        }
        small = [name for name in stored if name not in tensors]
        if small:
            tensors |= dict(zip(small, self.file.tensors([stored[name] for name in small])))
        facts = {name: constant_fact(name, tensor, dtypes[name], weight) for name, tensor in tensors.items()}
        for name in facts.keys() & self.survey.pinned:
            facts[name].pinned = True
        return facts


def _is_large(stored: Stored) -> bool:
    """Short tables of indices are read even for the meta device, since patterns look at their values."""
    if not isinstance(stored, onnx.TensorProto) or not stored.data_location:
        return False
    is_indices = stored.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    return not is_indices or math.prod(stored.dims) > _MOST_INDICES


def _values(stored: Stored) -> onnx.TensorProto:
    return stored if isinstance(stored, onnx.TensorProto) else stored.values


def without_dead(nodes: list[ir.Node], outputs: Sequence[ir.Value]) -> list[ir.Node]:
    """The nodes that the outputs need. The others no longer count as readers of anything."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if any(value in wanted or value.uses() for value in node.outputs):
            kept.append(node)
            continue
        inner = [
            item
            for attribute in node.attributes.values()
            if attribute.type == ir.AttributeType.GRAPH
            for item in attribute.value.all_nodes()
        ]
        for dead in (node, *inner):
            dead.resize_inputs(0)
    return kept[::-1]
