"""A translated graph as a Program with one level: its calls, its tensors and its interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import torch

from roundtrip import budget
from roundtrip.importers.frontend import opaque, operations
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.translate.recorder import Recorder
from roundtrip.importers.translate.translator import Translator, main_dtype
from roundtrip.ir.graph import Attr, Block, CallNode, ForwardGraph, Ref, Tree, attrs_of, leaves, reads
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ClassSpec, Interface, ModuleSpec, Program, TensorSpec
from roundtrip.onnx import types
from roundtrip.onnx.dtypes import HOLDING_DTYPES
from roundtrip.onnx.graph import Graph, Value
from roundtrip.onnx.opaque_nodes import ML

# Older opsets lack some of the operators that those of `ai.onnx.ml` are spelt out in.
_OLDEST_FOR_ML = 13


@dataclass
class Flat:
    program: Program
    # By child name.
    layers: dict[str, RecognisedLayer]
    # The file's name for each of the root's own tensors.
    file_names: dict[str, str]
    # The sizes of each tensor whose rank is known. Those that are equal strings are equal.
    shapes: dict[Ref, tuple[int | str | None, ...]]
    # The file's names for the tensors that it computes.
    tensors: dict[str, Ref]


def flat_program(
    graph: Graph, proto: onnx.ModelProto, keys: Mapping[str, tuple[int | str, ...]] = {}
) -> Flat:
    """`keys` are those of the outputs that were maps."""
    recorder = Recorder(main_dtype(graph))
    translator = Translator(recorder)
    with torch.enable_grad():
        refs, results = translator.graph(graph)
        recorder.begin(None, results)
        output = recorder.lower(results[0] if len(results) == 1 else tuple(results))
    used = set(_names_in(output))
    nodes = _needed(recorder.nodes, used)
    interface = _interface(graph, proto)
    outputs = tuple(replace(spec, keys=keys.get(spec.name, ())) for spec in interface.outputs)
    interface = replace(interface, outputs=outputs)
    forward = ForwardGraph(dict(zip(interface.inputs, refs)), nodes, output)
    root = ModuleSpec(class_spec=ClassSpec("Model", (forward,)))
    layers = {name: layer for layer, name in recorder.layers.items() if Attr(name) in used}
    root.children = {name: layer.spec for name, layer in layers.items()}
    names = _add_tensors(root, translator, used)
    tensors = translator.named(graph)
    graph.break_cycles()
    recorder.begin(None, ())
    return Flat(Program(root, interface), layers, names, translator.shapes, tensors)


def _needed(nodes: Sequence[CallNode], used: set[Ref | Attr]) -> tuple[CallNode, ...]:
    """The nodes whose results are `used`, to which it adds what they read."""
    kept = []
    for node in reversed(nodes):
        if _is_used(node.out, used):
            if node.target in ("cond", "loop", "scan"):
                node = replace(node, args=tuple(_pruned(arg, used) for arg in node.args))
            used.update(reads(node), attrs_of(node))
            kept.append(node)
    return tuple(reversed(kept))


def _pruned(argument: Tree, used: set[Ref | Attr]) -> Tree:
    if type(argument) is not Block:
        return argument
    used.update(_names_in(argument.output))
    return replace(argument, nodes=_needed(argument.nodes, used))


def _is_used(out: Tree, used: set[Ref | Attr]) -> bool:
    return out in used if type(out) is Ref else any(_is_used(part, used) for part in out)


def _names_in(tree: Tree) -> list[Ref | Attr]:
    return [*leaves(tree, Ref), *leaves(tree, Attr)]


def _add_tensors(root: ModuleSpec, translator: Translator, used: set[Ref | Attr]) -> dict[str, str]:
    """Give the root the tensors that it reads. Returns the file's names for them."""
    names, seen = {}, set()
    for name, tensor in translator.recorder.tensors.items():
        if Attr(name) not in used:
            continue
        value = translator.constants.get(name)
        if name in translator.parameters:
            root.parameters[name] = _compact(tensor)
        else:
            root.buffers[name] = budget.copy(tensor) if id(tensor) in seen else _compact(tensor)
            seen.add(id(tensor))
        if value is not None and value.weight and (tensor.dtype != torch.int64 or tensor.ndim > 1):
            names[name] = value.name or name
        else:
            root.non_persistent.add(name)
    return names


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that has its memory to itself. Folding leaves views, and shares small results."""
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)


def _interface(graph: Graph, proto: onnx.ModelProto) -> Interface:
    declared = {item.name: item for item in proto.graph.input}
    inputs: dict[str, Any] = {}
    for value in graph.inputs:
        enforced = tuple(axis for axis, size in enumerate(value.known_shape or ()) if type(size) is int)
        enforced = () if opaque.is_opaque(value) else enforced
        spec = replace(_spec(declared[value.name], value), enforced=enforced)
        inputs[identifier(spec.name, inputs)] = spec
    outputs = tuple(map(_spec, proto.graph.output, graph.outputs))
    metadata = {item.key: item.value for item in proto.metadata_props}
    opset = operations.opsets_of(proto.opset_import).get("")
    # Runtimes load nothing older than opset 7, and nothing newer than onnx's own can be written.
    oldest = _OLDEST_FOR_ML if any(node.domain == ML for node in proto.graph.node) else 7
    opset = opset and min(max(opset, oldest), onnx.defs.onnx_opset_version())
    pads = any(str(node.attributes.get("auto_pad")).startswith("SAME") for node in graph.nodes)
    return Interface(inputs, outputs, opset, metadata, pads_by_size=pads)


def _spec(declared: onnx.ValueInfoProto, value: Value) -> TensorSpec:
    # "?" is how some tools write a size with no name. Two of them need not be equal.
    kind = types.from_proto(declared.type)
    kind = kind.map_sizes(
        lambda size: None if type(size) is str and not any(map(str.isalnum, size)) else size
    )
    if opaque.is_opaque(value):
        held, shape, marks = opaque.held_as(kind if kind.code else value.type.rank_only())
        return TensorSpec(declared.name, held, shape, wrappers=marks)
    dtype = HOLDING_DTYPES.get(kind.code or value.code, torch.float32)
    wrappers = kind.wrappers or (("sequence",) if value.is_sequence else ())
    return TensorSpec(declared.name, dtype, kind.shape, wrappers=wrappers)
