"""What torch's dynamo exporter notes about each tensor: whether it was a parameter."""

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


def mark_buffers(graph: onnx.GraphProto, values: Mapping[str, Value | None]) -> None:
    """Set `fixed` on each tensor that was a buffer or a plain attribute, or was folded from no parameter."""
    signature = next((item.value for item in graph.metadata_props if item.key == _SIGNATURE), "")
    kinds = {name: kind for kind, name in re.findall(r": (\w+) target='([^'\n]*)'", signature)}
    # With no parameter at all, the weights were reached in another way, such as through a closure.
    for value in values.values() if "PARAMETER" in kinds.values() else ():
        if value and value.notes and value.is_float and value.constant is not None:
            sources = re.findall(r"'([^', ]+)'", value.notes.get(FOLDED, ""))
            # A dotted name that is not listed is one that the exporter made from a weight's.
            found = {kinds.get(name, "PARAMETER" if "." in name else "") for name in sources}
            if (sources or _KIND in value.notes) and "PARAMETER" not in found and not was_parameter(value):
                # The exporter stores equal tensors once, so a fresh parameter may share a buffer of ones.
                value.fixed = not _is_filled(value.constant)


def _is_filled(tensor: torch.Tensor) -> bool:
    is_long = tensor.numel() > 1 and not tensor.is_meta
    return is_long and bool((tensor == tensor[(0,) * tensor.ndim]).all())
