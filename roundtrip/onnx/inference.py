"""The types of a node's outputs, by ONNX's own inference for its operator."""

from collections.abc import Sequence
from typing import Any

import onnx

from roundtrip.onnx.graph import Operation
from roundtrip.onnx.schemas import schema_of
from roundtrip.onnx.types import Type, from_proto, to_proto

# ONNX's inference for these revisions is missing or wrong, and is right for one that means the same here.
# Slice keeps the name of a size that it cuts.
_INFERRED_AS = {
    ("LessOrEqual", 12): ("Less", 13),
    ("GreaterOrEqual", 12): ("Less", 13),
    ("LessOrEqual", 16): ("Less", 13),
    ("GreaterOrEqual", 16): ("Less", 13),
    ("NonMaxSuppression", 10): ("NonMaxSuppression", 11),
    ("Slice", 10): ("Slice", 11),
    ("Squeeze", 1): ("Squeeze", 11),
}


class InvalidNode(NotImplementedError):
    """ONNX rejects a node."""


def unknown_size() -> Any:
    import sympy  # It takes longer to import than most files take to load, and only saving needs it.

    return sympy.Dummy()


def infer_types(
    operation: Operation, types: Sequence[Type | None], data: Sequence[onnx.TensorProto | None]
) -> list[Type]:
    """`data` has the contents of the inputs that are known. A size that no input has is None."""
    schema: Any = operation.schema
    if other := _INFERRED_AS.get((operation.standard, schema.since_version)):
        schema = schema_of("", *other)
    labels: dict[Any, str] = {}

    def label(size: Any) -> Any:
        return size if size is None or type(size) is int else labels.setdefault(size, str(len(labels)))

    node = onnx.NodeProto(
        op_type=schema.name,
        domain=operation.domain,
        input=[f"x{index}" if kind else "" for index, kind in enumerate(types)],
        output=[f"y{index}" for index in range(operation.outputs)],
        attribute=operation.protos,
    )
    given = {name: to_proto(kind.map_sizes(label)) for name, kind in zip(node.input, types) if kind}
    known = {name: tensor for name, tensor in zip(node.input, data) if tensor is not None}
    opsets = [onnx.helper.make_opsetid(operation.domain, operation.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, given, known, None, opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise InvalidNode(f"{operation.name} does not take its arguments ({reason})") from error
    sizes = {name: size for size, name in labels.items()}
    results = [from_proto(found[name]) if name in found else Type() for name in node.output]
    return [kind.map_sizes(lambda size: size if type(size) is int else sizes.get(size)) for kind in results]
