"""The attributes and types of opaque nodes as literals, and back. `docs/format.md` specifies the spelling."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

ML = "ai.onnx.ml"
# Wrappers for values that are not torch tensors. These three come after any sequence, optional or map.
STRING, UNRANKED, UNTYPED = "string", "unranked", "untyped"
MAPS = {f"map({name.lower()})": code for name, code in TensorProto.DataType.items()}
# A longer list is cheaper to parse as bytes.
_LONGEST_LIST = 64


def is_opaque(wrappers: Sequence[str]) -> bool:
    """Whether only an opaque node can read a value with these wrappers."""
    return any(wrapper not in ("sequence", "optional") for wrapper in wrappers)


def wrapped_type(code: int, shape: Sequence[Any] | None, wrappers: Sequence[str]) -> onnx.TypeProto:
    if UNTYPED in wrappers:
        return onnx.TypeProto()
    proto = helper.make_tensor_type_proto(
        TensorProto.STRING if STRING in wrappers else code, None if UNRANKED in wrappers else shape
    )
    for wrapper in reversed(wrappers):
        if wrapper in MAPS:
            proto = helper.make_map_type_proto(MAPS[wrapper], proto)
        elif wrapper not in (STRING, UNRANKED):
            proto = getattr(helper, f"make_{wrapper}_type_proto")(proto)
    return proto


def zip_map_keys(node: NodeProto) -> tuple[int | str, ...]:
    """The key for each column, if the node is a ZipMap."""
    if (node.domain, node.op_type) == (ML, "ZipMap"):
        with suppress(UnicodeDecodeError):
            return tuple(
                key for item in node.attribute for key in (*item.ints, *map(bytes.decode, item.strings))
            )
    return ()


def attribute_literal(attribute: AttributeProto) -> Any:
    """A number, a string or a list of those if that loses nothing, and else the serialised attribute."""
    with suppress(UnicodeDecodeError, ValueError):
        value = helper.get_attribute_value(attribute)
        items = value if isinstance(value, list) else [value]
        if 0 < len(items) <= _LONGEST_LIST and all(type(item) in (int, float, bytes) for item in items):
            items = [item.decode() if type(item) is bytes else item for item in items]
            literal = items if isinstance(value, list) else items[0]
            if attribute_from(attribute.name, literal).SerializeToString() == attribute.SerializeToString():
                return literal
    return {"proto": b64encode(attribute.SerializeToString()).decode()}


def attribute_from(name: str, literal: Any) -> AttributeProto:
    if not isinstance(literal, dict):
        return helper.make_attribute(name, literal)
    attribute: AttributeProto = AttributeProto.FromString(b64decode(literal["proto"]))
    if any(tensor.data_location for tensor in tensors_in([attribute])):
        raise ValueError(f"the attribute {name!r} refers to another file")
    return attribute


def _own_graphs(attributes: Iterable[AttributeProto]) -> list[GraphProto]:
    return [graph for item in attributes for graph in ([item.g] if item.HasField("g") else item.graphs)]


def graphs_in(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    """The graphs in these attributes, at any depth."""
    for graph in _own_graphs(attributes):
        yield graph
        yield from graphs_in(item for node in graph.node for item in node.attribute)


def nodes_in(attributes: Iterable[AttributeProto]) -> list[NodeProto]:
    return [node for graph in graphs_in(attributes) for node in graph.node]


def tensors_in(attributes: Sequence[AttributeProto]) -> list[TensorProto]:
    graphs = list(graphs_in(attributes))
    dense = [tensor for graph in graphs for tensor in graph.initializer]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for item in [*attributes, *(item for graph in graphs for node in graph.node for item in node.attribute)]:
        dense += [item.t] if item.HasField("t") else item.tensors
        sparse += [item.sparse_tensor] if item.HasField("sparse_tensor") else item.sparse_tensors
    return dense + [part for tensor in sparse for part in (tensor.values, tensor.indices)]


def defined_in(graph: GraphProto) -> list[str]:
    """The values that a graph itself defines."""
    names = [item.name for item in graph.input] + [item.name for item in graph.initializer]
    names += [item.values.name for item in graph.sparse_initializer]
    return list(dict.fromkeys(names + [name for node in graph.node for name in node.output if name]))


def captured_by(attributes: Iterable[AttributeProto]) -> list[str]:
    """The values that a node's graphs read from outside."""
    found: dict[str, None] = {}
    for graph in _own_graphs(attributes):
        read = [name for node in graph.node for name in (*node.input, *captured_by(node.attribute))]
        own = {"", *defined_in(graph)}
        found |= {name: None for name in (*read, *(x.name for x in graph.output)) if name not in own}
    return list(found)
