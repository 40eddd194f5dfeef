"""`opaque_op`, which is saved as the node that it was loaded from."""

from collections.abc import Sequence
from typing import Any

import onnx

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.opaque import OPAQUE, Original
from roundtrip.exporters.lower.packed import packed_form
from roundtrip.exporters.lower.registry import exports
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Var
from roundtrip.onnx import schemas
from roundtrip.onnx.opaque_nodes import attribute_from, nodes_in
from roundtrip.onnx.protos import domain_of


@exports("opaque_op")
def opaque_op(
    op: Builder,
    operator: str,
    *inputs: Any,
    name: str,
    opsets: dict[str, int],
    takes: list[Any],
    gives: list[Any],
    domain: str = "",
    attributes: dict[str, Any] | None = None,
    captures: Sequence[str] = (),
) -> list[Value]:
    proto = onnx.NodeProto(
        name=name,
        op_type=operator,
        domain=domain or None,
        output=["y" if item else "" for item in gives],
        attribute=[attribute_from(*pair) for pair in (attributes or {}).items()],
    )
    for node in (proto, *nodes_in(proto.attribute)):
        own = domain_of(node)
        old, new = opsets[own], op.domains.setdefault(own, opsets[own])
        if old != new and (own or not schemas.is_unchanged(node.op_type, old, new)):
            advice = "Cut one of them off." if own else f"Save with `opset={old}`, or cut it off."
            raise ExportError(
                f"cannot save the opaque {operator} node {name!r}: {node.op_type} is from opset {old} of "
                f"{own or 'ai.onnx'!r}, and the other nodes are at {new}. {advice}"
            )
    given = [None if item is None else packed_form(op.tensor(item)) for item in inputs]
    outputs = [Value.of(x.dtype, x.shape, x.wrappers) for x in leaves(op.result, Var)]
    op.append(
        op.operation(OPAQUE, len(outputs), domain, original=Original(proto, captures, opsets)), given, outputs
    )
    return outputs
