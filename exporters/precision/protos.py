"""Looking things up in a whole ModelProto, and tidying it after a rewrite."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, numpy_helper

from roundtrip.onnx import io
from roundtrip.onnx.dtypes import HOLDING_DTYPES, ONNX_DTYPES, TORCH_DTYPES, from_numpy
from roundtrip.onnx.io.wire_format import INLINE_BYTES

# The tensors for one run, by the names of the graph's inputs.
Feeds = dict[str, Any]
Readers = defaultdict[str, list[tuple[NodeProto, int]]]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [item.g for item in node.attribute if item.HasField("g")]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> list[NodeProto]:
    return [node for inner in all_graphs(graph) for node in inner.node]


def with_inner(node: NodeProto) -> list[NodeProto]:
    """A node, and those in its branches or body."""
    return [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]


def readers_in(graph: GraphProto) -> Readers:
    """The nodes that read each name, with the input's position."""
    found: Readers = defaultdict(list)
    for node in all_nodes(graph):
        for index, name in enumerate(node.input):
            found[name].append((node, index))
    return found


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    kept = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(kept.node)


def set_values(tensor: onnx.TensorProto, values: NDArray[Any]) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def tidy(model: ModelProto, original: ModelProto) -> None:
    """Drop what nothing reads, and put back the order, header and interface, which quantising alters."""
    graph = model.graph
    _sort(graph, [name for node in original.graph.node for name in node.output])
    remove_unread(graph)
    for inner in all_graphs(graph):
        made = {name for node in inner.node for name in node.output}
        for index in reversed(range(len(inner.value_info))):
            if inner.value_info[index].name not in made:
                del inner.value_info[index]
    for ours, theirs in zip((*graph.input, *graph.output), (*original.graph.input, *original.graph.output)):
        ours.CopyFrom(theirs)
    model.producer_name, model.producer_version = original.producer_name, original.producer_version
    versions = {item.domain: item.version for item in (*model.opset_import, *original.opset_import)}
    del model.opset_import[:], model.metadata_props[:]
    model.metadata_props.extend(original.metadata_props)
    for domain in sorted({""} | {node.domain for node in all_nodes(graph)}):
        model.opset_import.add(domain=domain, version=versions.get(domain, 1))


def remove_unread(graph: GraphProto) -> None:
    """Dead-code elimination in the main graph. onnxruntime would warn of each unused initializer."""
    wanted, kept = {value.name for value in (*graph.input, *graph.output)}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(name for reader in with_inner(node) for name in reader.input if name)
    set_nodes(graph, reversed(kept))
    for index in reversed(range(len(graph.initializer))):
        if (name := graph.initializer[index].name) not in wanted:
            del graph.initializer[index]
        # The 4-bit quantiser stores a weight again for each of its readers.
        wanted.discard(name)


def _sort(graph: GraphProto, order: list[str]) -> None:
    """Make these values in this order, and each of the others just before it is needed."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    placed: dict[int, NodeProto] = {}

    def place(name: str) -> None:
        if (index := makers.pop(name, None)) is not None and index not in placed:
            for reader in with_inner(graph.node[index]):
                for source in reader.input:
                    place(source)
            placed[index] = graph.node[index]

    for name in order:
        place(name)
    set_nodes(graph, placed.values())


def separated(model: ModelProto) -> tuple[ModelProto, dict[str, torch.Tensor]]:
    """Take the large initializers' data out, so that it can go to a second file."""
    tensors = {}
    for item in model.graph.initializer:
        if item.ByteSize() > INLINE_BYTES and (dtype := HOLDING_DTYPES.get(item.data_type)):
            values = numpy_helper.to_array(item)
            if item.data_type not in TORCH_DTYPES:
                values = values.astype(onnx.helper.tensor_dtype_to_np_dtype(ONNX_DTYPES[dtype]))
            tensors[item.name] = from_numpy(np.array(values))
            item.CopyFrom(onnx.TensorProto(name=item.name, dims=item.dims, data_type=item.data_type))
    return model, tensors


@contextmanager
def written(model: ModelProto) -> Iterator[Path]:
    """A file in a temporary folder, which is how a model past 2 GB gets to onnxruntime. It takes the data."""
    with tempfile.TemporaryDirectory(prefix="roundtrip-") as folder:
        io.write(*separated(model), path := Path(folder, "model.onnx"), external_data=True)
        yield path
