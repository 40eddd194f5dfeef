"""From a file to a graph that recognition and translation can rely on."""

import onnx
import torch

from roundtrip.errors import UnsupportedError
from roundtrip.importers.frontend import opaque, operations
from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.dead_code import eliminate_dead_code, eliminate_dead_outputs
from roundtrip.importers.frontend.declared_sizes import specialise_dependent
from roundtrip.importers.frontend.name_uses import NameUses
from roundtrip.importers.frontend.reader import NameScope, Reader
from roundtrip.onnx import types
from roundtrip.onnx.dtypes import HOLDING_DTYPES
from roundtrip.onnx.graph import Graph, Value
from roundtrip.onnx.io import OnnxFile
from roundtrip.onnx.types import Type


def prepare(file: OnnxFile, device: str | torch.device = "cpu", keep_unknown: bool = False) -> Graph:
    """A graph with no functions, dead nodes or foldable ones, and with inferred types.

    Large constants are on `device`. A size is an int only where it holds for every input that the model
    accepts, and sizes with the same name are equal.
    """
    eliminate_dead_code(file.proto)
    graph = file.proto.graph
    reader = Reader(file, torch.device(device), keep_unknown)
    opsets = operations.opsets_of(file.proto.opset_import)
    stored = {item.name for item in graph.initializer}
    stored |= {item.values.name for item in graph.sparse_initializer}
    inputs = {item.name: _declared(item, keep_unknown) for item in graph.input if item.name not in stored}
    relaxed = _with_dynamic_axes(inputs, reader.uses)
    prepared, _ = reader.graph(graph, NameScope({}, opsets, []), relaxed)
    if reader.after_opaque and (unknown := _live_opaque_nodes(prepared)):
        if not keep_unknown:
            raise operations.unsupported(unknown)
        # An opaque node may depend on any declared size, so keep them all.
        if (exact := _with_dynamic_axes(inputs, None)) != relaxed:
            prepared.break_cycles()
            reader = Reader(file, torch.device(device), True)
            prepared, _ = reader.graph(graph, NameScope({}, opsets, []), exact)
            eliminate_dead_outputs(prepared)
    _specialise_squeezed(prepared, inputs)
    specialise_dependent(prepared, list(inputs.values()))
    for item in graph.output:
        _declared(item, keep_unknown)
    return prepared


def _live_opaque_nodes(graph: Graph) -> list[tuple[str, str, int]]:
    eliminate_dead_outputs(graph)
    found = [node.operation for node in graph.all_nodes() if node.domain == opaque.OPAQUE]
    return [(item.settings["domain"], item.settings["operator"], item.opset) for item in found]


def _declared(item: onnx.ValueInfoProto, keep_unknown: bool) -> Type:
    kind = types.from_proto(item.type)
    odd = item.type.WhichOneof("value") in ("opaque_type", "sparse_tensor_type")
    if odd or kind.code not in (*HOLDING_DTYPES, onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise UnsupportedError(f"{item.name!r} is sparse, or of a type that torch has no dtype for.")
    if not keep_unknown and opaque.is_opaque(Value(item.name, kind)):
        raise UnsupportedError(
            f"{item.name!r} holds strings or maps, which torch has no dtype for.\n"
            f"Remove the nodes that read or make it.\n{operations.KEEP_ADVICE}"
        )
    return kind


def _with_dynamic_axes(inputs: dict[str, Type], uses: NameUses | None) -> dict[str, Type]:
    """The inputs, with only those of their declared sizes that the model will insist on.

    Many files declare a batch of 1 and one image size, though nothing in them depends on either, and people
    want to train them at other sizes. A constant target shape is one sign that a file does depend on them,
    and `specialise_dependent` looks for others once shapes are inferred.
    Without `uses`, all of them are kept.
    """
    batches = {kind.shape[0] for kind in inputs.values() if kind.shape and len(kind.shape) > 1}
    dynamic_batch = uses and len(batches) == 1 and uses.first_target_sizes <= {0, -1}
    images = uses.images if uses and not uses.first_target_sizes and not uses.pads_by_size else ()

    def kept(name: str, kind: Type) -> Type:
        sizes = [size if type(size) is int and not kind.wrappers else None for size in kind.shape or ()]
        if dynamic_batch and len(sizes) > 1 and sizes[0] != 0:
            sizes[0] = None
        if name in images:
            sizes[2:] = [None] * len(sizes[2:])
        return kind._replace(shape=kind.shape and tuple(sizes))

    return {name: kept(name, kind) for name, kind in inputs.items()}


def _specialise_squeezed(graph: Graph, declared: dict[str, Type]) -> None:
    """Specialise each dynamic axis that is declared as 1 and then squeezed, as it can have no other size."""
    ones = {
        size
        for value, kind in zip(graph.inputs, declared.values())
        for size, stated in zip(value.known_shape or (), kind.shape or ())
        if stated == 1 and type(size) is not int
    }
    dropped = set()
    for node in graph.nodes if ones else ():
        if node.op_type == "Squeeze" and node.inputs[0] and (shape := node.inputs[0].known_shape):
            listed = constant(node.inputs[1]) if node.inputs[1:] else None
            axes = node.attributes.get("axes", ()) if listed is None else listed.flatten().tolist()
            dropped |= ones & {shape[axis] for axis in axes or range(len(shape)) if abs(axis) < len(shape)}
    if dropped:
        for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
            value.type = value.type.map_sizes(lambda size: 1 if size in dropped else size)
