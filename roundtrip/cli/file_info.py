"""A file's producer, opsets, signature, operators and metadata, as data for JSON and as text."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from roundtrip.text import shape_text

if TYPE_CHECKING:
    import onnx


def read_facts(file: str) -> dict[str, Any]:
    from roundtrip.onnx.io.skeleton import read_skeleton
    from roundtrip.onnx.metadata import user_metadata

    model = read_skeleton(file)
    stored = {tensor.name for tensor in model.graph.initializer}
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in _nodes(model.graph))
    return {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        "inputs": [_value(value) for value in model.graph.input if value.name not in stored],
        "outputs": [_value(value) for value in model.graph.output],
        "operators": dict(operators.most_common()),
        "metadata": user_metadata(model),
    }


def _value(value: "onnx.ValueInfoProto") -> dict[str, Any]:
    from roundtrip.onnx.messages import TensorProto

    kind, tensor = value.type.WhichOneof("value") or "unknown", value.type.tensor_type
    if kind == "tensor_type" and tensor.elem_type in TensorProto.DataType.values():
        kind = TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    kind = {"float": "float32", "double": "float64"}.get(kind, kind.removesuffix("_type"))
    return {"name": value.name, "type": kind, "shape": shape if tensor.HasField("shape") else None}


def _nodes(graph: "onnx.GraphProto") -> Iterator["onnx.NodeProto"]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def opsets_text(opsets: Any) -> str:
    return ", ".join(f"{domain} {version}" for domain, version in opsets.items())


def value_text(value: dict[str, Any]) -> str:
    shape = "" if value["shape"] is None else f" {shape_text(value['shape'])}"
    return f"{value['name']}: {value['type']}{shape}"
