"""Names the values and nodes of a graph, and writes the protobuf messages."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import onnx
import torch

from roundtrip import __version__
from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import Builder
from roundtrip.exporters.lower.opaque import OPAQUE, Original
from roundtrip.exporters.lower.weight_names import Naming
from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import Dim, Var
from roundtrip.onnx import schemas
from roundtrip.onnx.dtypes import code_of
from roundtrip.onnx.graph import Graph, Node, Value
from roundtrip.onnx.opaque_nodes import UNTYPED
from roundtrip.onnx.protos import attribute_proto, tensor_proto
from roundtrip.onnx.types import Type, to_proto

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
    traced: dict[Value, Var] = field(default_factory=dict)


def serialise(
    op: Builder,
    weights: dict[str, tuple[Value, torch.Tensor]],
    inputs: list[TensorSpec],
    outputs: list[TensorSpec],
    state: list[TensorSpec],
    naming: Naming,
) -> Lowered:
    """`state` are the weights that a call changes. Each is a further output, and an input with a default."""
    changing = {spec.name for spec in state}
    outputs = outputs + [replace(spec, name=f"{NEXT}{naming.of(spec.name)}") for spec in state]
    defaults = {name: (Value.of(x.dtype, tuple(x.shape)), x) for name, (x, _) in naming.defaults.items()}
    writer = _Writer(op, inputs, outputs)
    lowered = Lowered(onnx.ModelProto(), {}, {}, writer.names)
    with_defaults = {}
    for path, (value, tensor) in (defaults | weights).items():
        is_input, name = path in changing or path in naming.defaults, naming.of(path)
        if not value.is_read and path not in naming.defaults:
            continue
        if name in writer.taken:
            raise ExportError(f"`{name}` names a weight. Give the input or output another name.")
        transpose = _only_transpose(value)
        axes = naming.defaults[path][1] if path in naming.defaults else None
        if transpose and (not is_input or transpose.attributes["perm"] == axes):
            lowered.permutations[name] = transpose.attributes["perm"]
            writer.omitted.add(transpose)
            value = transpose.outputs[0]
        elif axes:
            lowered.permutations[name] = axes
            value = _permuted_source(op, value, axes)
        lowered.tensors[name] = tensor
        writer.name(value, name)
        lowered.proto.graph.initializer.add(name=name, dims=value.shape, data_type=value.code)
        if is_input:
            with_defaults[name] = value
    writer.kept_apart = _residual_branches(op.graph)
    writer.write_model(lowered.proto, inputs, outputs)
    for name, value in with_defaults.items():
        lowered.proto.graph.input.add(name=name, type=to_proto(value.type))
    return lowered


def _permuted_source(op: Builder, weight: Value, axes: tuple[int, ...]) -> Value:
    """`weight.permute(axes)` as a new value, from which the graph now computes the weight."""
    source = weight.like(shape=tuple(weight.shape[axis] for axis in axes))
    back = tuple(map(axes.index, range(len(axes))))
    op.append(op.operation("Transpose", perm=back), [source], [weight], first=True)
    return source


def _read_by(value: Value) -> list[str]:
    """The operator of each node that reads it, once for each time."""
    return [node.op_type for node, _ in value.uses] + ["output"] * value.is_output


def _only_transpose(weight: Value) -> Node | None:
    """Quantisers skip a MatMul behind a Transpose, so such a weight is stored the way it is used."""
    if _read_by(weight) != ["Transpose"]:
        return None
    (transpose,) = weight.readers()
    return transpose if set(_read_by(transpose.outputs[0])) == {"MatMul"} else None


def _residual_branches(graph: Graph) -> set[Value]:
    """Values whose symbolic sizes are to have names of their own.

    Where the two sides of a sum name theirs alike, onnxruntime fuses it with the LayerNorm that follows.
    On the CPU that kernel is slower than the two apart, by 8% of BERT's whole run.
    """
    return {
        value
        for node in graph.nodes
        if node.op_type == "Add" and node.outputs[0].dtype == torch.float32
        if set(_read_by(node.outputs[0])) in ({"LayerNormalization"}, {"ReduceMean", "Sub"})
        for value in node.inputs
        if value and len(_read_by(value)) == 1
    }


def _type_proto(kind: Type, name_size: Callable[[Dim], str | None]) -> onnx.TypeProto:
    return to_proto(kind.map_sizes(lambda size: size if type(size) is int else name_size(size)))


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
        for value, spec in zip(op.graph.outputs, outputs):
            for dim, label in zip_longest(value.known_shape or (), spec.shape or ()):
                if label is None:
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
                declared = Type(value.packed or code_of(spec.dtype), spec.shape, spec.wrappers)
                infos.add(name=spec.name, type=to_proto(value.type if spec.keys else declared))
        self._write_nodes(model.graph, graph)
        model.graph.initializer.extend(self._constants)
        for domain in sorted(self._domains):
            model.opset_import.add(domain=domain, version=self._op.domains[domain])
        # Another domain's operators may take a type that came with a later IR version than the opset.
        codes = {value.packed for value in self.names if value.packed}
        opsets = [*model.opset_import]
        opsets += [onnx.helper.make_opsetid("", schemas.first_opset_with(code)) for code in codes]
        # Before version 4, every initializer had to be an input too.
        model.ir_version = max(4, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))

    def _write_nodes(self, proto: onnx.GraphProto, graph: Graph) -> None:
        outputs = set(graph.outputs)
        for node in graph.nodes:
            if node in self.omitted:
                continue
            original: Original | None = node.attributes.get("original") if node.op_type == OPAQUE else None
            name = self._fresh(original.proto.name if original else f"{node.name}/{node.op_type}")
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
            key = node.op_type, node.domain, *[(k, type(v), v) for k, v in node.attributes.items()]
            if key not in self._settings:
                self._settings[key] = list(self._attributes(node, name))
            proto.node.add(
                name=name,
                op_type=node.op_type,
                domain=node.domain or None,
                input=inputs,
                output=[self.names[value] for value in node.outputs],
                attribute=self._settings[key],
            )

    def _attributes(self, node: Node, name: str) -> Iterator[onnx.AttributeProto]:
        signature = schemas.signature(node.op_type, self._op.domains[node.domain], node.domain)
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
            return _type_proto(value.type, lambda _: self._fresh("/size"))
        kind = value.type._replace(shape=None) if value.loose else value.type
        if kind not in self._types:
            self._types[kind] = _type_proto(kind, self._size_name)
        return self._types[kind]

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
