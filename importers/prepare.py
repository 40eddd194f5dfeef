"""From a file to a graph that recognition and translation can rely on."""

import onnx
import torch

from roundtrip.errors import UnsupportedError
from roundtrip.importers import operations, valuetypes
from roundtrip.importers.constants import constant
from roundtrip.importers.dead_code import eliminate_dead_code
from roundtrip.importers.graph import Graph
from roundtrip.importers.reader import Frame, Reader
from roundtrip.importers.survey import Survey
from roundtrip.importers.valuetypes import Type
from roundtrip.onnxfile import OnnxFile
from roundtrip.onnxfile.dtypes import HOLDING_DTYPES


def prepare(file: OnnxFile, device: str | torch.device = "cpu") -> Graph:
    """A graph with no functions, dead nodes or foldable ones, and with all that is sure of its types.

    Large constants are on `device`. A size is an int only where it holds for every input that the model
    accepts, and sizes with the same name are equal.
    """
    eliminate_dead_code(file.proto)
    graph = file.proto.graph
    reader = Reader(file, torch.device(device))
    opsets = operations.opsets_of(file.proto.opset_import)
    stored = {item.name for item in graph.initializer} | {
        item.values.name for item in graph.sparse_initializer
    }
    inputs = {item.name: _declared(item) for item in graph.input if item.name not in stored}
    prepared, _ = reader.graph(graph, Frame({}, opsets, []), _loosened(inputs, reader.survey))
    if reader.unsupported:
        raise operations.unsupported(reader.unsupported.values())
    _fix_squeezed(prepared, inputs)
    for item in graph.output:
        _declared(item)
    return prepared


def _declared(item: onnx.ValueInfoProto) -> Type:
    kind = valuetypes.from_proto(item.type)
    odd = item.type.WhichOneof("value") in ("map_type", "opaque_type", "sparse_tensor_type")
    if odd or (kind.dtype and kind.dtype not in HOLDING_DTYPES):
        raise UnsupportedError(
            f"{item.name!r} holds strings, maps or something else that torch has no dtype for."
        )
    return kind


def _loosened(inputs: dict[str, Type], survey: Survey) -> dict[str, Type]:
    """The inputs, with only those of their declared sizes that the model will insist on.

    Many files declare a batch of 1 and one image size, though nothing in them depends on either, and people
    want to train them at other sizes. A constant target shape is the sign that a file does depend on them.
    """
    batches = {kind.shape[0] for kind in inputs.values() if kind.shape and len(kind.shape) > 1}
    free_batch = len(batches) == 1 and all(first in (0, -1) for first in survey.first_target_sizes)
    free_images = not survey.first_target_sizes and not survey.pads_by_size

    def kept(name: str, kind: Type) -> Type:
        sizes = [size if type(size) is int and not kind.wrappers else None for size in kind.shape or ()]
        if free_batch and len(sizes) > 1 and sizes[0] != 0:
            sizes[0] = None
        if free_images and name in survey.images:
            sizes[2:] = [None] * len(sizes[2:])
        return kind._replace(shape=kind.shape and tuple(sizes))

    return {name: kept(name, kind) for name, kind in inputs.items()}


def _fix_squeezed(graph: Graph, declared: dict[str, Type]) -> None:
    """An axis that is declared as 1 and then dropped is not one that the file leaves free after all."""
    ones = {
        size
        for value, kind in zip(graph.inputs, declared.values())
        for size, stated in zip(value.shape or (), kind.shape or ())
        if stated == 1 and type(size) is not int
    }
    dropped = set()
    for node in graph.nodes if ones else ():
        if node.op_type == "Squeeze" and node.inputs[0] and (shape := node.inputs[0].shape):
            listed = constant(node.inputs[1]) if node.inputs[1:] else None
            axes = node.attributes.get("axes", ()) if listed is None else listed.flatten().tolist()
            dropped |= ones & {shape[axis] for axis in axes or range(len(shape)) if abs(axis) < len(shape)}
    if dropped:
        for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
            value.type = value.type.map_sizes(lambda size: 1 if size in dropped else size)
