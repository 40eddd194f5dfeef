"""Inputs with a default: initializers that the graph also lists as inputs, so that a caller may replace them.

Each has to become one whole tensor of the model, and nothing else may depend on its values. A layer's
weight usually does. Any other is hidden from constant folding and recognition: it is translated as a plain
input, and then made a tensor of the root.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import TensorProto

from roundtrip.importers.frontend.name_uses import NameUses
from roundtrip.importers.hierarchy.tree import Module, fresh_name
from roundtrip.importers.translate import parameters
from roundtrip.ir.graph import Attr, Ref, map_graph
from roundtrip.ir.interface import tensors_by_path
from roundtrip.ir.program import Default, Program
from roundtrip.onnx.graph import Graph
from roundtrip.onnx.io import OnnxFile
from roundtrip.onnx.types import FLOATS

# Before this version every initializer had to be an input, and runtimes treat them all as constants.
_FIRST_WITH_DEFAULTS = 4
_QUANTISED = ("uantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention", "QEmbed", "QMoE", "Bnb4")


class Defaults:
    def __init__(self, file: OnnxFile, device: torch.device, dequantize: bool) -> None:
        self._file, self._device = file, device
        self._protos = _listed(file.proto, dequantize)
        self._hidden = set(self._protos) - _plain_weights(file.proto, self._protos)
        self._has_retried = False
        self._tensors: dict[str, torch.Tensor] = {}
        self._trained: set[str] = set()

    def file(self) -> OnnxFile:
        """The file without the initializers of the hidden ones."""
        if not self._hidden:
            return self._file
        file = copy.copy(self._file)
        file.proto = copy.deepcopy(file.proto)
        graph = file.proto.graph
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in self._hidden:
                del graph.initializer[index]
        for item in graph.input:
            if item.name in self._hidden:
                proto = self._protos[item.name]
                item.type.CopyFrom(onnx.helper.make_tensor_type_proto(proto.data_type, proto.dims))
        return file

    def note(self, graph: Graph) -> None:
        """Find their tensors in the prepared graph, before recognition rewrites it."""
        read = (value for node in graph.all_nodes() for value in node.inputs) if self._protos else ()
        self._tensors = {
            value.name: value.constant
            for value in read
            if value and value.name in self._protos and value.constant is not None and len(value.uses) == 1
        }
        self._trained = set()
        for value in graph.inputs:
            if value.name in self._hidden:
                proto = self._protos[value.name]
                tensor = self._file.tensor(proto, self._device if proto.data_location else "cpu")
                self._tensors[value.name] = tensor
                if parameters.trains(replace(value, constant=tensor, weight=True)):
                    self._trained.add(value.name)

    def bind(self, program: Program) -> None:
        """Make the hidden ones tensors of the root, in place of arguments of its `forward`."""
        root, interface = program.root, program.interface
        if not self._hidden:
            return
        assert root.class_spec is not None and interface is not None
        [graph] = root.class_spec.graphs
        inputs = {key: spec for key, spec in interface.inputs.items() if spec.name not in self._hidden}
        attrs, taken = {}, Module(root).reserved()
        for key, spec in interface.inputs.items():
            if key not in inputs:
                taken.add(label := fresh_name(spec.name, taken))
                home = root.parameters if spec.name in self._trained else root.buffers
                home[label], attrs[graph.inputs[key]] = self._tensors[spec.name], Attr(label)
        graph = replace(graph, inputs={key: graph.inputs[key] for key in inputs})
        graph = map_graph(lambda leaf: attrs.get(leaf, leaf) if type(leaf) is Ref else leaf, graph)
        root.class_spec = replace(root.class_spec, graphs=(graph,))
        program.interface = replace(interface, inputs=inputs)

    def locate(self, program: Program) -> bool:
        """Put their paths in the interface. If a pattern has reshaped one, hide it and return False."""
        if not self._protos:
            return True
        held = {_memory(tensor): (path, tensor) for path, tensor in tensors_by_path(program.root).items()}
        found = {}
        for name in self._protos:
            original = self._tensors.get(name)
            if original is not None and _memory(original) in held:
                path, tensor = held[_memory(original)]
                found[name] = Default(path, _axes(tensor, original))
        if lost := self._protos.keys() - found.keys() - self._hidden:
            self._hidden |= self._protos.keys() if self._has_retried else lost
            self._has_retried = True
            return False
        assert program.interface is not None
        program.interface = replace(program.interface, defaults=found)
        return True


def _listed(model: onnx.ModelProto, dequantize: bool) -> dict[str, TensorProto]:
    graph = model.graph
    stored = (
        {item.name: item for item in graph.initializer} if model.ir_version >= _FIRST_WITH_DEFAULTS else {}
    )
    listed = {item.name: stored[item.name] for item in graph.input if item.name in stored}
    constants: set[str] = set()
    if len(listed) == len(stored) and any(x.data_type in FLOATS and x.dims[1:] for x in listed.values()):
        # Some exporters still list them all. Shape inference needs the shapes and axes among those.
        constants = {
            name for name, x in listed.items() if x.data_type == TensorProto.INT64 and not x.dims[1:]
        }
    if dequantize and listed:
        quantised = (node for node in graph.node if any(mark in node.op_type for mark in _QUANTISED))
        constants |= {name for node in quantised for name in node.input}
        constants |= {name for name in listed if name.endswith("_scale")}
    return {
        name: item
        for name, item in listed.items()
        if name not in constants and item.data_type != TensorProto.STRING
    }


def _plain_weights(model: onnx.ModelProto, protos: dict[str, TensorProto]) -> set[str]:
    """Those that one node reads, beside something that is not constant."""
    if not protos:
        return set()
    uses = NameUses(model.graph, {function.name for function in model.functions})
    return {
        name
        for name, item in protos.items()
        if item.data_type in FLOATS and math.prod(item.dims) > 1
        if uses.reads[name] == 1 and name in uses.read_at_run_time
    }


def _strides(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return [(size, stride if size > 1 else 0) for size, stride in zip(tensor.shape, tensor.stride())]


def _memory(tensor: torch.Tensor) -> Any:
    """Equal for two views that differ at most in the order of their axes."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.dtype, *sorted(_strides(tensor))


def _axes(tensor: torch.Tensor, original: torch.Tensor) -> tuple[int, ...] | None:
    """The permutation of `tensor` that gives `original`, if it needs one."""
    ours, theirs = (sorted(range(x.ndim), key=_strides(x).__getitem__) for x in (tensor, original))
    return None if ours == theirs else tuple(axis for _, axis in sorted(zip(theirs, ours)))
