"""The digest that ties a record to the graph that it was written with. It can never change in format 1."""

import struct
from collections.abc import Callable, Container, Iterator, Sequence
from hashlib import sha256
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, SparseTensorProto, TensorProto, TypeProto

from roundtrip.onnx.metadata import OWN_KEYS

FORMAT = 1
RECORD_KEY, DIGEST_KEY, PROVENANCE_KEY = OWN_KEYS

# Text, integers and bytes, and lists of those.
Item = Any
Data = Callable[[TensorProto], bytes]


def digest(model: onnx.ModelProto, record: str, weights: Container[str], data: Data) -> str:
    """It covers all that bears on what the graph computes, except the values of `weights`."""
    outline = _Canonical(data)
    functions = [
        [
            [function.domain, function.name, function.overload],
            _opsets(function.opset_import),
            [list(function.input), list(function.output), list(function.attribute)],
            outline.attributes(function.attribute_proto),
            outline.nodes(function.node),
        ]
        for function in model.functions
    ]
    types = [_type(value.type) for value in model.graph.input]
    whole = [record, _opsets(model.opset_import), types, outline.graph(model.graph, weights), functions]
    return sha256(b"".join(_bencoded(whole))).hexdigest()


def inline_data(tensor: TensorProto) -> bytes:
    return tensor.raw_data if tensor.HasField("raw_data") else _as_raw(tensor)


def _as_raw(tensor: TensorProto) -> bytes:
    if tensor.data_type == TensorProto.STRING:
        return b"".join(_bencoded(list(tensor.string_data)))
    return onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data


class _Canonical:
    """The parts of a graph as nested lists. Protobuf's own bytes would not do: they have no one spelling."""

    def __init__(self, data: Data) -> None:
        self._data = data

    def graph(self, graph: GraphProto, weights: Container[str] = ()) -> Item:
        tensors = sorted(graph.initializer, key=lambda tensor: tensor.name)
        return [
            [value.name for value in graph.input],
            [value.name for value in graph.output],
            [[tensor.name, self._tensor(tensor, tensor.name in weights)] for tensor in tensors],
            [[sparse.values.name, self._value(sparse)] for sparse in graph.sparse_initializer],
            self.nodes(graph.node),
        ]

    def nodes(self, nodes: Sequence[onnx.NodeProto]) -> Item:
        return [
            [n.domain, n.op_type, n.overload, list(n.input), list(n.output), self.attributes(n.attribute)]
            for n in nodes
        ]

    def attributes(self, attributes: Sequence[AttributeProto]) -> Item:
        return [
            [a.name, a.type, a.ref_attr_name or self._value(onnx.helper.get_attribute_value(a))]
            for a in sorted(attributes, key=lambda attribute: attribute.name)
        ]

    def _tensor(self, tensor: TensorProto, is_weight: bool = False) -> Item:
        return [tensor.data_type, list(tensor.dims), b"" if is_weight else self._data(tensor)]

    def _value(self, value: Any) -> Item:
        match value:
            case list():
                return [self._value(item) for item in value]
            case float():
                return struct.pack("<f", value)
            case TensorProto():
                return self._tensor(value)
            case SparseTensorProto():
                return [list(value.dims), self._tensor(value.values), self._tensor(value.indices)]
            case GraphProto():
                return self.graph(value)
            case TypeProto():
                return _type(value)
        return value


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> Item:
    return sorted([entry.domain, entry.version] for entry in imports)


def _type(proto: TypeProto) -> Item:
    kind = proto.WhichOneof("value") or ""
    if kind in ("sequence_type", "optional_type"):
        return [kind, _type(getattr(proto, kind).elem_type)]
    tensor = proto.tensor_type
    dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim]
    return [kind, tensor.elem_type, dims]


def _bencoded(item: Item) -> Iterator[bytes]:
    if isinstance(item, list):
        yield b"l"
        for part in item:
            yield from _bencoded(part)
        yield b"e"
    elif isinstance(item, int):
        yield b"i%de" % item
    else:
        raw = item.encode() if isinstance(item, str) else item
        yield b"%d:%b" % (len(raw), raw)
