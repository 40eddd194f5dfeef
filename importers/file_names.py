"""Keeping a file's names for its tensors and nodes, by which edits find them in the loaded model."""

import re
from dataclasses import replace
from typing import Any

import onnx

from roundtrip.importers.recognised import Flat
from roundtrip.program.file_names import FileNames, Listed, function_label, layer_labels
from roundtrip.program.graph import Attr, Form, Node, Ref, attrs_of, leaves, map_node
from roundtrip.program.scope import Program

_GIVES_NO_TENSOR = re.compile(
    r"math\..*|int|float|bool|abs|min|max|round|len|list|tuple|sum"
    r"|Tensor\.(size|shape|dtype|device|numel|item|tolist|dim|ndim)"
)


def keep_file_names(program: Program, flat: Flat, graph: onnx.GraphProto) -> None:
    """`program` is the finished tree, which holds the layers of the flat one."""
    assert flat.program.root.blueprint is not None and program.interface is not None
    [form], paths = flat.program.root.blueprint.forms, layer_labels(program.root)
    inputs = tuple(form.inputs[key] for key in program.interface.inputs)
    labels: dict[str | Attr, str] = {}
    formulas: dict[str | Attr, Form] = {}
    for name, layer in flat.layers.items():
        if (scope := layer.scope).tensors():
            labels[Attr(name)] = paths.get(scope, "")
        elif scope.blueprint and scope.blueprint.forms:
            formulas[Attr(name)] = scope.blueprint.forms[0]
        else:
            labels[Attr(name)] = function_label(scope.layer)
    calls: list[Listed] = [("", (), inputs)]
    tensors = set(inputs)
    for node in (inner for outer in form.nodes for inner in _inlined(outer, formulas.get(outer.target))):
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


def _inlined(call: Node, form: Form | None) -> list[Node]:
    """A tape shows the calls inside a generated module."""
    if form is None or type(call.out) is not Ref:
        return [call]
    outer = dict(zip(form.inputs.values(), call.args)) | {form.output: call.out}

    def renamed(leaf: Any) -> Any:
        return outer.get(leaf) or Ref(f"{call.out.name} {leaf.name}") if type(leaf) is Ref else leaf

    return [map_node(renamed, node) for node in form.nodes]


def node_names(graph: onnx.GraphProto) -> dict[str, tuple[str, str]]:
    constants, found = {"", *(tensor.name for tensor in graph.initializer)}, {}
    for node in graph.node:
        if constants.issuperset(inputs := node.input[:]):
            constants.update(node.output[:])
        elif node.name:
            found[node.name] = next(name for name in inputs if name not in constants), node.output[0]
    return found
