"""Drops what nothing reads, names the rest, and writes the protobuf messages."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import torch

from roundtrip import __version__
from roundtrip.errors import ExportError
from roundtrip.exporters import tape
from roundtrip.exporters.lower import schemas
from roundtrip.exporters.lower.builder import Builder
from roundtrip.exporters.lower.naming import Naming
from roundtrip.exporters.lower.opaque import OPAQUE, Original
from roundtrip.exporters.lower.protos import attribute_proto, tensor_proto, type_proto
from roundtrip.exporters.lower.values import Graph, Node, Value
from roundtrip.exporters.tape import Dim
from roundtrip.onnxfile.opaque import UNTYPED
from roundtrip.program.scope import TensorSpec

# In front of a buffer's name, it names the output that has the buffer's new value.
NEXT = "next."


@dataclass
class Lowered:
    # Its weights have a name, a shape and a type, but no data.
    proto: onnx.ModelProto
    tensors: dict[str, torch.Tensor]
    # The weights that are to be stored as `tensor.permute(order)`.
    permutations: dict[str, tuple[int, ...]]
    # The name of each value that it has.
    names: dict[Value, str] = field(default_factory=dict)
    # The tensor of the tape that each of those is, where there is one.
    traced: dict[Value, tape.Value] = field(default_factory=dict)


def serialise(
    op: Builder,
    weights: dict[str, tuple[Value, torch.Tensor]],
    inputs: list[TensorSpec],
    outputs: list[TensorSpec],
    state: list[TensorSpec],
    naming: Naming,
) -> Lowered:
    """`state` are the weights that a call changes. Each is a further output, and an input with a default."""
    readers, changing = op.graph.prune(), {spec.name for spec in state}
    outputs = outputs + [replace(spec, name=f"{NEXT}{naming.of(spec.name)}") for spec in state]
    unread = {name: (Value(x.dtype, tuple(x.shape)), x) for name, (x, _) in naming.defaults.items()}
    writer = _Writer(op, inputs, outputs)
    lowered = Lowered(onnx.ModelProto(), {}, {}, writer.names)
    with_defaults = {}
    for path, (value, tensor) in (unread | weights).items():
        is_input, name = path in changing or path in naming.defaults, naming.of(path)
        if value not in readers and path not in naming.defaults:
            continue
        if name in writer.taken:
            raise ExportError(f"`{name}` names a weight. Give the input or output another name.")
        transpose = _only_transpose(value, readers) if value in readers else None
        axes = naming.defaults[path][1] if path in naming.defaults else None
        if transpose and (not is_input or transpose.attributes["perm"] == axes):
            lowered.permutations[name] = transpose.attributes["perm"]
            writer.omitted.add(transpose)
            value = transpose.outputs[0]
        elif axes:
            lowered.permutations[name] = axes
            value = _permuted_source(op.graph, value, axes)
        lowered.tensors[name] = tensor
        writer.name(value, name)
        lowered.proto.graph.initializer.add(name=name, dims=value.shape, data_type=value.code)
        if is_input:
            with_defaults[name] = value
    writer.kept_apart = _residual_branches(op.graph, readers)
    writer.write_model(lowered.proto, inputs, outputs)
    for name, value in with_defaults.items():
        lowered.proto.graph.input.add(name=name, type=type_proto(value, str))
    return lowered


def _permuted_source(graph: Graph, weight: Value, axes: tuple[int, ...]) -> Value:
    """`weight.permute(axes)` as a new value, from which the graph now computes the weight."""
    source = replace(weight, known_shape=tuple(weight.shape[axis] for axis in axes))
    back = tuple(map(axes.index, range(len(axes))))
    graph.nodes.insert(0, Node("Transpose", "", [source], {"perm": back}, "", [weight]))
    return source


def _only_transpose(weight: Value, readers: dict[Value, list[Node]]) -> Node | None:
    """Quantisers skip a MatMul behind a Transpose, so such a weight is stored the way it is used."""
    first, *others = readers[weight]
    if others or first.operator != "Transpose":
        return None
    return first if all(node.operator == "MatMul" for node in readers[first.outputs[0]]) else None


def _residual_branches(graph: Graph, readers: dict[Value, list[Node]]) -> set[Value]:
    """Values whose free sizes are to have names of their own.

    Where the two sides of a sum name theirs alike, onnxruntime fuses it with the LayerNorm that follows.
    On the CPU that kernel is slower than the two apart, by 8% of BERT's whole run.
    """
    return {
        value
        for node in graph.nodes
        if node.operator == "Add" and node.outputs[0].dtype == torch.float32
        if {reader.operator for reader in readers[node.outputs[0]]}
        in ({"LayerNormalization"}, {"ReduceMean", "Sub"})
        for value in node.inputs
        if value and len(readers[value]) == 1
    }


class _Writer:
    def __init__(self, op: Builder, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> None:
        self.omitted: set[Node] = set()
        self.kept_apart: set[Value] = set()
        self.taken: set[str] = set()
        self._op = op
        self.names: dict[Value, str] = {}
        self._counts: Counter[str] = Counter()
        self._constants: list[onnx.TensorProto] = []
        self._domains = {""}
        self._sizes: dict[Dim, str | None] = {}
        # A model repeats a few types and attributes many times.
        self._types: dict[Any, onnx.TypeProto] = {}
        self._settings: dict[Any, list[onnx.AttributeProto]] = {}
        for value, spec in zip(op.graph.inputs + op.graph.outputs, inputs + outputs):
            self.name(value, spec.name)
            for dim, label in zip(value.known_shape or (), spec.shape or ()):
                if isinstance(label, str) and type(dim) is not int and label not in self._sizes.values():
                    self._sizes.setdefault(dim, label)
            self.taken.update(label for label in spec.shape or () if isinstance(label, str) and "/" in label)
        # Runtimes would report an output's unnamed size under the name that it has inside.
        for value in op.graph.outputs:
            for dim in value.known_shape or ():
                self._sizes.setdefault(dim, None)

    def name(self, value: Value, name: str) -> None:
        self.names[value] = name
        self.taken.add(name)

    def write_model(
        self, model: onnx.ModelProto, inputs: list[TensorSpec], outputs: list[TensorSpec]
    ) -> None:
        model.producer_name, model.producer_version = "roundtrip", __version__
        model.graph.name = "main"
        graph = self._op.graph
        for infos, specs, values in (
            (model.graph.input, inputs, graph.inputs),
            (model.graph.output, outputs, graph.outputs),
        ):
            for spec, value in zip(specs, values):
                declared = Value(spec.dtype, spec.shape, spec.wrappers, packed=value.packed)
                infos.add(name=spec.name, type=type_proto(declared, lambda label: label))
        self._write_nodes(model.graph, graph)
        model.graph.initializer.extend(self._constants)
        for domain in sorted(self._domains):
            model.opset_import.add(domain=domain, version=self._op.domains[domain])
        # Another domain's operators may take a type that came with a later IR version than the opset.
        codes = {value.packed for value in self.names if value.packed}
        opsets = [
            *model.opset_import,
            *(onnx.helper.make_opsetid("", schemas.first_opset_with(x)) for x in codes),
        ]
        # Before version 4, every initializer had to be an input too.
        model.ir_version = max(4, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))

    def _write_nodes(self, proto: onnx.GraphProto, graph: Graph) -> None:
        outputs = set(graph.outputs)
        for node in graph.nodes:
            if node in self.omitted:
                continue
            original: Original | None = node.attributes.get("original") if node.operator == OPAQUE else None
            name = self._fresh(original.proto.name if original else f"{node.path}/{node.operator}")
            inputs = [self._input_name(value) for value in node.inputs]
            for index, value in enumerate(node.outputs):
                if value not in self.names:
                    self.name(value, self._fresh(f"{name}:{index}"))
                    is_omitted = original and not original.proto.output[index]
                    if value not in outputs and UNTYPED not in value.wrappers and not is_omitted:
                        proto.value_info.add(name=self.names[value], type=self._type(value))
            if original:
                self._domains.update(original.domains)
                proto.node.append(
                    original.connected(inputs, [self.names[x] for x in node.outputs], self._claim)
                )
                proto.node[-1].name = name
                continue
            self._domains.add(node.domain)
            key = node.operator, node.domain, *[(k, type(v), v) for k, v in node.attributes.items()]
            if key not in self._settings:
                self._settings[key] = list(self._attributes(node, name))
            proto.node.add(
                name=name,
                op_type=node.operator,
                domain=node.domain or None,
                input=inputs,
                output=[self.names[value] for value in node.outputs],
                attribute=self._settings[key],
            )

    def _attributes(self, node: Node, name: str) -> Iterator[onnx.AttributeProto]:
        signature = schemas.signature(node.operator, self._op.domains[node.domain], node.domain)
        for key, item in sorted(node.attributes.items()):
            value: Any = self._subgraph(item, f"{name}/{key}") if type(item) is Graph else item
            yield attribute_proto(key, value, signature.attributes.get(key) if signature else None)

    def _subgraph(self, graph: Graph, name: str) -> onnx.GraphProto:
        proto = onnx.GraphProto(name=name)
        for index, value in enumerate(graph.inputs):
            self.name(value, self._fresh(f"{name}:{index}"))
            proto.input.add(name=self.names[value], type=self._type(value))
        self._write_nodes(proto, graph)
        for value in graph.outputs:
            proto.output.add(name=self.names[value], type=self._type(value))
        return proto

    def _input_name(self, value: Value | None) -> str:
        if value and value not in self.names:
            assert value.constant is not None
            self.name(value, self._fresh("/constant"))
            self._constants.append(tensor_proto(value.constant, self.names[value]))
        return self.names[value] if value else ""

    def _type(self, value: Value) -> onnx.TypeProto:
        if value in self.kept_apart and not value.loose:
            return type_proto(value, lambda _: self._fresh("/size"))
        shape = None if value.loose else value.known_shape
        if (key := (value.code, shape, value.wrappers)) not in self._types:
            self._types[key] = type_proto(replace(value, known_shape=shape), self._size_name)
        return self._types[key]

    def _size_name(self, dim: Dim) -> str | None:
        # Numbered, since the symbols in an expression differ from one trace to the next.
        if dim not in self._sizes:
            self._sizes[dim] = self._fresh("/size")
        return self._sizes[dim]

    def _claim(self, stem: str) -> str:
        self.taken.add(name := self._fresh(stem))
        return name

    def _fresh(self, stem: str) -> str:
        while True:
            count = self._counts[stem]
            self._counts[stem] += 1
            if (name := f"{stem}_{count}" if count else stem) not in self.taken:
                return name
