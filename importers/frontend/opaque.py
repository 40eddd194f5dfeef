"""Reading opaque nodes: those with no rule, and those with an input that is not a tensor of a known type."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnx import AttributeProto, NodeProto, TensorProto

from roundtrip import budget
from roundtrip.errors import UnsupportedError
from roundtrip.importers.frontend import control_flow, operations, shape_inference
from roundtrip.onnx import opaque_nodes
from roundtrip.onnx.dtypes import HOLDING_DTYPES, PACKED_DTYPES
from roundtrip.onnx.graph import Graph, Operation, Value
from roundtrip.onnx.protos import domain_of
from roundtrip.onnx.types import Dim, Type

if TYPE_CHECKING:
    from roundtrip.importers.frontend.reader import NameScope, Reader


# The domain of such a node in our graph, so that no pattern takes it for its operator.
OPAQUE = "roundtrip.opaque"
_BYTES_ENCODED_PER_STEP = 20
_TAKE_AXES = ("Reshape", "Expand", "ConstantOfShape", "Squeeze", "Unsqueeze")
# The attributes that inference looks at beside ONNX's.
_PLAIN = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)


def is_opaque(value: Value | None) -> bool:
    """Whether torch calls cannot read it."""
    if value is None:
        return False
    if value.producer and value.producer.domain == OPAQUE:
        return opaque_nodes.is_opaque(held_as(value.type)[2])
    return value.code == TensorProto.STRING or opaque_nodes.is_opaque(value.type.wrappers)


def held_as(kind: Type) -> tuple[torch.dtype, tuple[Dim | None, ...], tuple[str, ...]]:
    """The dtype, shape and wrappers of a value in a Program, which has only tensors."""
    is_text = kind.code == TensorProto.STRING
    if not is_text and (kind.code in PACKED_DTYPES or kind.code not in HOLDING_DTYPES):
        return torch.uint8, (), (opaque_nodes.UNTYPED,)
    marks = (opaque_nodes.STRING,) * is_text + (opaque_nodes.UNRANKED,) * (kind.shape is None)
    return HOLDING_DTYPES.get(kind.code, torch.uint8), kind.shape or (), kind.wrappers + marks


def makes_strings(operator: str, attributes: Sequence[AttributeProto]) -> bool:
    if operator == "Cast":
        return any(item.name == "to" and item.i == TensorProto.STRING for item in attributes)
    return operator == "Constant" and any(
        item.name.startswith("value_string") or item.t.data_type == TensorProto.STRING for item in attributes
    )


def strings_to_nodes(graph: onnx.GraphProto) -> None:
    """In place. An initializer of strings cannot be a buffer, so it becomes a Constant node."""
    inner = list(opaque_nodes.graphs_in(item for node in graph.node for item in node.attribute))
    # Inner graphs go first, since their nodes are copied along with those around them.
    for each in (*reversed(inner), graph):
        if not (texts := {x.name: x for x in each.initializer if x.data_type == TensorProto.STRING}):
            continue
        constants = [onnx.helper.make_node("Constant", [], [name], value=x) for name, x in texts.items()]
        parts = onnx.GraphProto(
            node=[*constants, *each.node],
            initializer=[x for x in each.initializer if x.name not in texts],
            input=[x for x in each.input if each is not graph or x.name not in texts],
        )
        del each.node[:], each.initializer[:], each.input[:]
        each.MergeFrom(parts)


def read(
    reader: Reader,
    proto: NodeProto,
    frame: NameScope,
    attributes: list[AttributeProto],
    inputs: shape_inference.Inputs,
    names: list[str],
) -> list[Value]:
    domain = domain_of(proto)
    operation = operations.make(OPAQUE, "Opaque", frame.opsets.get(domain, 1), {}, len(names))
    operation.settings = {"operator": proto.op_type, "domain": domain}
    captures = opaque_nodes.captured_by(attributes)
    given = [*inputs, *(frame.values[name] for name in captures)]
    types = [Type()] * len(names)
    if reader.keeps_unknown:
        operation.settings |= _literals(reader, proto, frame, attributes) | {"captures": captures}
        operation.settings["name"] = proto.name or max(names)
        inferred = _inferred(reader, proto, frame, attributes, inputs, len(names))
        labels = ChainMap(_size_labels(frame, proto, inputs), reader.size_labels)
        types = [_declared(frame, name, kind, labels) for name, kind in zip(names, inferred)]
    outputs = [Value(name, reader.inference.named(kind)) for name, kind in zip(names, types)]
    reader.after_opaque.update(outputs)
    return reader.add(proto, frame, operation, given, outputs)


def read_control_flow(
    reader: Reader,
    proto: NodeProto,
    frame: NameScope,
    attributes: list[AttributeProto],
    inputs: shape_inference.Inputs,
    names: list[str],
) -> list[Value]:
    """If, Loop or Scan. It is opaque as a whole if what its graphs return is."""
    count = len(frame.nodes)
    results = control_flow.read(reader, proto, frame, attributes, inputs, names)
    added = frame.nodes[count:] if reader.keeps_unknown else []
    if not any(
        is_opaque(x) for node in added[-1:] for graph in node.graphs.values() for x in _results(graph)
    ):
        return results
    for node in added:
        node.remove()
    del frame.nodes[count:]
    return read(reader, proto, frame, attributes, inputs, names)


def _results(graph: Graph) -> list[Value | None]:
    """A value from outside is returned through an Identity node."""
    makers = [value.producer for value in graph.outputs]
    return [*graph.outputs, *(node.inputs[0] for node in makers if node and node.op_type == "Identity")]


def loses_rank(reader: Reader, operation: Operation, inputs: shape_inference.Inputs) -> bool:
    """Whether it takes a shape whose length only an opaque node knows. A trace needs every rank."""
    if operation.standard not in _TAKE_AXES or reader.after_opaque.isdisjoint(inputs):
        return False
    return reader.inference.types(operation, inputs)[0].shape is None


def completed(kind: Type, name: str, frame: NameScope) -> Type:
    """A function's result may be declared only by its caller."""
    if kind.shape is None:
        kind = _declared(frame, name, kind, {})
    return frame.opaque_types.completed(name, kind)


def _literals(
    reader: Reader, proto: NodeProto, frame: NameScope, attributes: list[AttributeProto]
) -> dict[str, Any]:
    inner, copies = opaque_nodes.nodes_in(attributes), list(NodeProto(attribute=attributes).attribute)
    for node in inner:
        if (node.domain, node.op_type, node.overload) in reader.functions:
            raise UnsupportedError(
                f"cannot keep the {proto.op_type} node {proto.name!r}: its graph calls the local function "
                f"{node.op_type!r}. Inline it first, with `onnx.inliner.inline_local_functions`."
            )
    for tensor in opaque_nodes.tensors_in(copies):
        reader.file.make_inline(tensor)
    budget.spend(sum(item.ByteSize() for item in copies) // _BYTES_ENCODED_PER_STEP)
    domains = sorted({domain_of(node) for node in (proto, *inner)})
    return {
        "opsets": {domain: frame.opsets.get(domain, 1) for domain in domains},
        "attributes": {item.name: opaque_nodes.attribute_literal(item) for item in copies},
    }


def _inferred(
    reader: Reader,
    proto: NodeProto,
    frame: NameScope,
    attributes: list[AttributeProto],
    inputs: shape_inference.Inputs,
    count: int,
) -> list[Type]:
    """ONNX has schemas for some operators that have no rule."""
    domain = domain_of(proto)
    values = {item.name: operations.READERS[item.type](item) for item in attributes if item.type in _PLAIN}
    operation = operations.make(domain, proto.op_type, frame.opsets.get(domain, 1), values, count)
    operation.protos = attributes
    if operation.schema and not any(opaque_nodes.graphs_in(attributes)):
        # Our fast paths in shape inference assume that a node fits its rule, and this one may not.
        with suppress(LookupError, TypeError, AttributeError, ValueError):
            return reader.inference.types(operation, inputs)
    return [Type()] * count


def _size_labels(frame: NameScope, proto: NodeProto, inputs: shape_inference.Inputs) -> dict[Any, Dim | None]:
    """Our symbol for each size that the file names in the node's inputs."""
    labels: dict[Any, Dim | None] = {}
    for name, value in zip(proto.input, inputs):
        declared = frame.opaque_types.declared.get(name, Type()).shape
        if value and value.known_shape and declared and len(declared) == len(value.known_shape):
            labels |= dict(zip(declared, value.known_shape))
    return labels


def _declared(frame: NameScope, name: str, inferred: Type, labels: Mapping[Any, Dim | None]) -> Type:
    """What is inferred comes first, since `value_info` is often stale."""

    def own(size: Dim | None) -> Dim | None:
        if type(size) is not str:
            return size
        # "?" is how some tools write a size with no name.
        return labels.get(size) if any(map(str.isalnum, size)) else None

    declared = frame.opaque_types.declared.get(name, Type()).map_sizes(own)
    if declared.wrappers:
        return declared
    if not inferred.code:
        inferred = declared._replace(shape=inferred.shape)
    if inferred.shape is None:
        return inferred._replace(shape=declared.shape)
    if declared.shape is None or len(declared.shape) != len(inferred.shape):
        return inferred
    pairs = zip(inferred.shape, declared.shape)
    return inferred._replace(shape=tuple(b if type(a) is not int and type(b) is int else a for a, b in pairs))
