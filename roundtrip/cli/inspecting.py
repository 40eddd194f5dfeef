"""`roundtrip inspect`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import roundtrip
from roundtrip.cli.options import Depth, File, Json
from roundtrip.cli.terminal import say, say_json, working
from roundtrip.tables import shape_text, table

if TYPE_CHECKING:
    import onnx

_LONGEST_METADATA = 80


def inspect(file: File, depth: Depth = None, as_json: Json = False) -> None:
    """Show a file's signature, opset, producer, layers, shapes and parameters, without reading its weights.

    Example: roundtrip inspect model.onnx --depth 2
    """
    from roundtrip import onnxfile
    from roundtrip.summarising import Summary

    rows, problem = [], None
    with working("Reading"):
        with onnxfile.read(file) as opened:
            facts = _facts(opened.proto)
        # A file whose layers cannot be rebuilt still has a signature and operators to show.
        try:
            rows = roundtrip.summary(roundtrip.load(file, device="meta")).rows
        except roundtrip.RoundtripError as error:
            problem = str(error)
    rows = [row for row in rows if depth is None or row.path.count(".") < depth]
    if as_json:
        say_json(facts | {"layers": [asdict(row) for row in rows], "problem": problem})
    else:
        say(_text(facts))
        say(f"\nThe layers cannot be shown: {problem}" if problem else f"\n{Summary(rows)}")


def _facts(model: "onnx.ModelProto") -> dict[str, Any]:
    from roundtrip import record

    stored = {tensor.name for tensor in model.graph.initializer}
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node)
    return {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        "inputs": [_value(value) for value in model.graph.input if value.name not in stored],
        "outputs": [_value(value) for value in model.graph.output],
        "operators": dict(operators.most_common()),
        "metadata": record.user_metadata(model),
    }


def _value(value: "onnx.ValueInfoProto") -> dict[str, Any]:
    from onnx import TensorProto

    kind, tensor = value.type.WhichOneof("value") or "unknown", value.type.tensor_type
    if kind == "tensor_type" and tensor.elem_type in TensorProto.DataType.values():
        kind = TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    kind = {"float": "float32", "double": "float64"}.get(kind, kind.removesuffix("_type"))
    return {"name": value.name, "type": kind, "shape": shape if tensor.HasField("shape") else None}


def _text(facts: dict[str, Any]) -> str:
    rows = [["Opset", ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())]]
    for side in ("input", "output"):
        for value in facts[f"{side}s"]:
            shape = "" if value["shape"] is None else shape_text(value["shape"])
            rows.append([side.title(), f"{value['name']}: {value['type']} {shape}"])
    counts = [f"{count} {name}" for name, count in facts["operators"].items()]
    rows += [["" if at else "Nodes", ", ".join(counts[at : at + 6])] for at in range(0, len(counts), 6)]
    for key, text in facts["metadata"].items():
        rows.append(
            ["Metadata", f"{key}: {text[:_LONGEST_METADATA]}{'...' * (len(text) > _LONGEST_METADATA)}"]
        )
    return table(["Producer", facts["producer"] or "unknown"], rows)
