"""The digest that ties a record to the graph that it was written with."""

import struct
from collections.abc import Callable, Container
from hashlib import sha256
from typing import Any

import onnx
from onnx import AttributeProto

FORMAT = 1
RECORD_KEY = "roundtrip.record"
DIGEST_KEY = "roundtrip.digest"


def digest(
    model: onnx.ModelProto, record: str, weights: Container[str], data: Callable[[onnx.TensorProto], bytes]
) -> str:
    """It covers all that bears on what the graph computes, except the values of `weights`."""
    parts: list[bytes] = []

    def add(*items: Any) -> None:
        for item in items:
            raw = item if isinstance(item, bytes) else str(item).encode()
            parts.append(b"%d:%b" % (len(raw), raw))

    def add_list(items: Any) -> None:
        add(len(items), *items)

    def add_tensor(tensor: onnx.TensorProto, with_data: bool = True) -> None:
        add(tensor.data_type)
        add_list(tensor.dims)
        add(data(tensor) if with_data else b"")

    def add_attribute(attribute: AttributeProto) -> None:
        add(attribute.name, attribute.type)
        value = onnx.helper.get_attribute_value(attribute)
        items = value if isinstance(value, list) else [value]
        add(len(items))
        for item in items:
            if isinstance(item, onnx.TensorProto):
                add_tensor(item)
            elif isinstance(item, onnx.GraphProto):
                add_graph(item)
            elif isinstance(item, int | bytes):
                add(item)
            else:
                add(struct.pack("<f", item) if isinstance(item, float) else item.SerializeToString())

    def add_graph(graph: onnx.GraphProto) -> None:
        add_list([value.name for value in graph.input])
        add_list([value.name for value in graph.output])
        add(len(graph.initializer))
        for tensor in sorted(graph.initializer, key=lambda tensor: tensor.name):
            add(tensor.name)
            add_tensor(tensor, tensor.name not in weights)
        add(len(graph.node))
        for node in graph.node:
            add(node.domain, node.op_type, len(node.input), *node.input, len(node.output), *node.output)
            add(len(node.attribute))
            for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
                add_attribute(attribute)

    add(record, len(model.functions))
    add_list(sorted(f"{opset.domain} {opset.version}" for opset in model.opset_import))
    for value in model.graph.input:
        add(value.type.tensor_type.elem_type)
        add_list([dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim])
    add_graph(model.graph)
    return sha256(b"".join(parts)).hexdigest()


def inline_data(tensor: onnx.TensorProto) -> bytes:
    return tensor.raw_data if tensor.HasField("raw_data") else onnx.numpy_helper.to_array(tensor).tobytes()
