"""Whether a tensor was a parameter, where the file says so. torch's dynamo exporter does for each."""

import re
from collections.abc import Mapping

import onnx
import torch

from roundtrip.importers.frontend.node_scopes import FOLDED
from roundtrip.onnx.graph import Value

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


def was_parameter(value: Value) -> bool:
    return (value.notes or {}).get(_KIND) == "PARAMETER"


def is_temperature(value: Value) -> bool:
    """Whether it is one number that was surely learnt, so that no formula may take it in as a literal."""
    if value.constant is None or value.constant.numel() != 1 or value.fixed or not value.weight:
        return False
    is_named = value.name.endswith(("logit_scale", "temperature"))
    return is_named or (was_parameter(value) and len(value.uses) < 2)


def mark_buffers(graph: onnx.GraphProto, values: Mapping[str, Value | None]) -> None:
    """Set `fixed` on each tensor that was a buffer, or was folded from buffers and numbers alone.

    One that was no member of its module may be a weight all the same, as each of Keras's is.
    """
    signature = next((item.value for item in graph.metadata_props if item.key == _SIGNATURE), "")
    kinds = {name: kind for kind, name in re.findall(r": (\w+) target='([^'\n]*)'", signature)}
    # A model with no parameter at all may keep its weights in buffers.
    for value in values.values() if "PARAMETER" in kinds.values() else ():
        if value and value.notes and value.is_float and value.constant is not None:
            sources = re.findall(r"'([^']+)'", value.notes.get(FOLDED, ""))
            # Of the names that are not listed, a plain one is a node's, and others are made from a weight's.
            found = {kinds.get(name, "BUFFER" if name.isidentifier() else "") for name in sources}
            if (found or {value.notes.get(_KIND)}) == {"BUFFER"}:
                # The exporter stores equal tensors once, so a fresh parameter may share a buffer of ones.
                value.fixed = not _is_filled(value.constant)


def _is_filled(tensor: torch.Tensor) -> bool:
    is_long = tensor.numel() > 1 and not tensor.is_meta
    return is_long and bool((tensor == tensor[(0,) * tensor.ndim]).all())
