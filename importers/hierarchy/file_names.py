"""Keeping a file's names for its tensors and nodes, by which edits find them in the loaded model."""

import re
from dataclasses import replace
from itertools import filterfalse
from typing import Any

import onnx

from roundtrip.importers.translate.flat import Flat
from roundtrip.ir.file_names import FileNames, Listed, function_label, layer_labels
from roundtrip.ir.graph import Attr, CallNode, ForwardGraph, Ref, attrs_of, leaves, map_node
from roundtrip.ir.program import Program

_GIVES_NO_TENSOR = re.compile(
    r"math\..*|int|float|bool|abs|min|max|round|len|list|tuple|sum"
    r"|Tensor\.(size|shape|dtype|device|numel|item|tolist|dim|ndim)"
)


def keep_file_names(program: Program, flat: Flat, graph: onnx.GraphProto) -> None:
    """`program` is the finished tree, which holds the layers of the flat one."""
    assert flat.program.root.class_spec is not None and program.interface is not None
    [forward], paths = flat.program.root.class_spec.graphs, layer_labels(program.root)
    inputs = tuple(forward.inputs[key] for key in program.interface.inputs)
    labels: dict[str | Attr, str] = {}
    formulas: dict[str | Attr, ForwardGraph] = {}
    for name, layer in flat.layers.items():
        if (spec := layer.spec).tensors():
            labels[Attr(name)] = paths.get(spec, "")
        elif spec.class_spec and spec.class_spec.graphs:
            formulas[Attr(name)] = spec.class_spec.graphs[0]
        else:
            labels[Attr(name)] = function_label(spec.layer)
    calls: list[Listed] = [("", (), inputs)]
    tensors = set(inputs)
    for node in (inner for outer in forward.nodes for inner in _inlined(outer, formulas.get(outer.target))):
        if (label := labels.get(node.target)) is None:
            is_listed = type(node.target) is str and not _GIVES_NO_TENSOR.fullmatch(node.target)
            label = labels[node.target] = function_label(str(node.target)) if is_listed else ""
        if not label:
            continue
        reads = leaves((node.args, node.kwargs) if node.kwargs else node.args, Ref)
        # Python's operators work on sizes too.
        if str(node.target).startswith("operator.") and tensors.isdisjoint(reads) and not attrs_of(node):
            continue
        calls.append((label, tuple(reads), made := tuple(leaves(node.out, Ref))))
        tensors.update(made)
    names = FileNames(calls, dict(flat.tensors), node_names(graph))
    program.interface = replace(program.interface, names=names)


def _inlined(call: CallNode, graph: ForwardGraph | None) -> list[CallNode]:
    """A tape shows the calls inside a generated module."""
    if graph is None or type(call.out) is not Ref:
        return [call]
    outer = dict(zip(graph.inputs.values(), call.args)) | {graph.output: call.out}

    def renamed(leaf: Any) -> Any:
        return outer.get(leaf) or Ref(f"{call.out.name} {leaf.name}") if type(leaf) is Ref else leaf

    return [map_node(renamed, node) for node in graph.nodes]


def node_names(graph: onnx.GraphProto) -> dict[str, tuple[str, str]]:
    constants, found = {"", *(tensor.name for tensor in graph.initializer)}, {}
    for node in graph.node:
        if constants.issuperset(inputs := node.input[:]):
            constants.update(node.output[:])
        elif name := node.name:
            found[name] = next(filterfalse(constants.__contains__, inputs)), node.output[0]
    return found
