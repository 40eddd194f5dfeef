"""The dtypes and shapes of a node's outputs, by ONNX's own inference."""

from typing import Any

import onnx
import sympy
import torch

from roundtrip.exporters.lower import schemas
from roundtrip.exporters.lower.protos import attribute_proto, tensor_proto, type_proto
from roundtrip.exporters.lower.schemas import Signature
from roundtrip.exporters.lower.values import Node, Value
from roundtrip.exporters.tape import Dim
from roundtrip.onnxfile.dtypes import HOLDING_DTYPES, PACKED_DTYPES

# A dtype, a shape with None for each unknown size, wrappers, and the packed type or 0.
_Type = tuple[torch.dtype, tuple[Dim, ...] | None, tuple[str, ...], int]


# Versions for which ONNX infers no shape, or a wrong one: Slice keeps the name of a size that it cuts.
_INFERRED_AS = {
    ("LessOrEqual", 12): ("Less", 13),
    ("GreaterOrEqual", 12): ("Greater", 13),
    ("LessOrEqual", 16): ("Less", 13),
    ("GreaterOrEqual", 16): ("Greater", 13),
    ("Slice", 10): ("Slice", 11),
    ("NonMaxSuppression", 10): ("NonMaxSuppression", 11),
}


class InvalidNode(NotImplementedError, onnx.shape_inference.InferenceError):
    """ONNX rejects a node that a rule has asked for."""


def unknown_size() -> Dim:
    return sympy.Dummy()


class Inference:
    """Remembers its answers: a model repeats a few kinds of node many times."""

    def __init__(self, opset: int) -> None:
        self._opsets = [onnx.helper.make_opsetid("", opset)]
        self._known: dict[Any, list[_Type]] = {}

    def outputs(self, node: Node, signature: Signature | None, count: int) -> list[Value]:
        if graphs := node.graphs():
            results = graphs[0].outputs[-count:]
            return [Value(result.dtype, None, result.wrappers, node) for result in results]
        if signature is None:
            dtype = next((value.dtype for value in node.inputs if value), torch.float32)
            return [Value(dtype, None, (), node) for _ in range(count)]
        inputs = [x and (x if _is_small(x) else (x.code, x.known_shape, x.wrappers)) for x in node.inputs]
        key = (node.operator, count, *inputs, *node.attributes.items())
        if (types := self._known.get(key)) is None:
            types = self._known[key] = self._infer(node, signature, count)
        return [
            Value(dtype, shape and _with_unknowns(shape), wrappers, node, packed=packed)
            for dtype, shape, wrappers, packed in types
        ]

    def _infer(self, node: Node, signature: Signature, count: int) -> list[_Type]:
        names = [f"in{index}" if value else "" for index, value in enumerate(node.inputs)]
        inputs = {name: value for name, value in zip(names, node.inputs) if value}
        if twin := _INFERRED_AS.get((node.operator, signature.schema.since_version)):
            signature = schemas.signature(*twin) or signature
        proto = onnx.NodeProto(
            op_type=signature.schema.name,
            domain=node.domain,
            input=names,
            output=[f"out{index}" for index in range(count)],
            attribute=[
                attribute_proto(k, v, signature.attributes.get(k)) for k, v in node.attributes.items()
            ],
        )
        labels: dict[Dim, str] = {}
        types = {
            name: type_proto(value, lambda size: labels.setdefault(size, f"size{len(labels)}"))
            for name, value in inputs.items()
        }
        data = {name: tensor_proto(x.constant) for name, x in inputs.items() if _is_small(x)}  # type: ignore[arg-type]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                signature.schema, proto, types, data, None, self._opsets
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            reason = str(error).partition("\n")[0].rstrip(". ")
            raise InvalidNode(f"{node.operator} does not take its arguments ({reason})") from error
        sizes = {label: size for size, label in labels.items()}
        # Some old operators have no inference. Their outputs are of their first input's type.
        dtype = next((value.dtype for value in inputs.values()), torch.float32)
        return [_read(found.get(name, onnx.TypeProto()), sizes, dtype) for name in proto.output]


def _with_unknowns(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple([unknown_size() if size is None else size for size in shape])


def _is_small(value: Value) -> bool:
    return value.constant is not None and value.constant.numel() <= 64


def _read(proto: onnx.TypeProto, sizes: dict[str, Dim], dtype: torch.dtype) -> _Type:
    wrappers = []
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        wrappers.append(kind.removesuffix("_type"))
        proto = getattr(proto, kind).elem_type
    tensor = proto.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) for dim in tensor.shape.dim
    ]
    dtype = HOLDING_DTYPES[tensor.elem_type] if tensor.elem_type else dtype
    packed = tensor.elem_type if tensor.elem_type in PACKED_DTYPES else 0
    return dtype, tuple(shape) if tensor.HasField("shape") else None, tuple(wrappers), packed
