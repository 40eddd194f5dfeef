"""The source of the standalone `model.py` that `to_source` writes."""

import ast
import sys
from collections import defaultdict
from typing import Any

import torch

from roundtrip.codegen.bundling import IMPORTS, Bundle
from roundtrip.codegen.classes import RUNTIME
from roundtrip.codegen.constructors import OWN_NAMES, Constructors, Make, lines_of
from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.statements import indent
from roundtrip.ir.calls import hooked_forms, size_rules
from roundtrip.ir.functions import CHECKPOINT
from roundtrip.ir.graph import CallNode, walk
from roundtrip.ir.memory_layout import overlaps, unusual_strides
from roundtrip.ir.program import Program, join
from roundtrip.nn import Fused
from roundtrip.nn.calls import hook_calls
from roundtrip.nn.checks import FixedSizes
from roundtrip.nn.operators import rule_of

WEIGHTS = "weights.safetensors"

_ISORT_WIDTH = 88
_HEADER = '"""A PyTorch model. `load()` returns it with its weights, in eval mode."""'
_ONNX_OP = '''def onnx_op(operator, /, *inputs, opset, domain="", outputs=1, **attributes):
    """Run an ONNX operator that has no short spelling in torch."""
    rule = OPERATORS[domain, operator, opset, outputs, *sorted(attributes)]
    results = replace(rule, keywords=rule.keywords | attributes)(*inputs)
    return results[0] if outputs == 1 else results'''


def with_members(module: Any, members: dict[str, Any]) -> Any:
    for name, member in members.items():
        setattr(module, name, member)
    return module


def member_at(model: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        model = model._modules[name] if name in model._modules else getattr(model, name)
    return model


def model_source(program: Program, tensors: dict[str, torch.Tensor]) -> str:
    constructors = Constructors(program.root)
    parts = [
        "\n".join(lines) for lines in (*constructors.sources, _load_lines(program, constructors, tensors))
    ]
    used = {node.id for node in ast.walk(ast.parse("\n".join(parts))) if isinstance(node, ast.Name)}
    helpers = RUNTIME | {
        item.__name__: item for item in (Fused, FixedSizes, hook_calls, with_members, member_at)
    }
    bundle = Bundle(OWN_NAMES, constructors.names, helpers)
    bundle.imports |= {line for name, line in IMPORTS.items() if name in used}
    for name in sorted(used & helpers.keys() - {"onnx_op"}):
        bundle.add(helpers[name])
    graphs = [g for _, spec in program.root.walk() if spec.class_spec for g in spec.class_spec.all_graphs]
    nodes = [node for graph in graphs for node in walk(graph.nodes)]
    if foreign := {str(n.target) for n in nodes if str(n.target).startswith("torch.ops.torchvision")}:
        bundle.imports.add(f"import torchvision  # noqa: F401 - registers {min(foreign)}")
    if any(node.target == CHECKPOINT for node in nodes):
        bundle.imports.add("import torch.utils.checkpoint")
    if operators := [node for node in nodes if node.target == "onnx_op"]:
        bundle.definitions += [_operator_table(operators, bundle), _ONNX_OP]
    # A subclass of `Fused` needs it first. The rest is needed only when the model runs.
    early = [text for text in bundle.definitions if text.startswith("class Fused")]
    late = [text for text in bundle.definitions if text not in early]
    return "\n\n\n".join([f"{_HEADER}\n\n{import_block(bundle.imports)}", *early, *parts, *late]) + "\n"


def _load_lines(program: Program, constructors: Constructors, tensors: dict[str, torch.Tensor]) -> list[str]:
    lines = lines_of(constructors.root, "model = ")
    paths = {spec: path for path, spec in program.root.walk()}
    for spec, path in paths.items():
        for name, item in (spec.tensors() | spec.children).items():
            owner, first = constructors.owners.get(id(item), (spec, name))
            if (owner, first) != (spec, name):
                home = _at(join(paths[owner], first))
                lines.append(f"with_members({_at(path)}, {{{tree_source(name)}: {home}}})")
    frozen = [
        name for name, t in tensors.items() if isinstance(t, torch.nn.Parameter) and not t.requires_grad
    ]
    if frozen:
        lines += ["for name in [", *indent([f"{tree_source(name)}," for name in frozen]), "]:"]
        lines += ["    member_at(model, name).requires_grad = False"]
    lines += [
        f"for name, tensor in load_file(Path(__file__).with_name({tree_source(WEIGHTS)})).items():",
        "    member_at(model, name).data = tensor.clone()",
    ]
    for name, tensor in tensors.items():
        if strides := unusual_strides(tensor):
            laid_out = f"tensor.new_empty_strided(tensor.shape, {tuple(strides)}).copy_(tensor.data)"
            lines += [f"tensor = {_at(name)}", f"tensor.data = {laid_out}"]
    for name, outer in overlaps(tensors).items():
        tensor = tensors[name]
        offset = tensor.storage_offset() - tensors[outer].storage_offset()
        geometry = tuple(tensor.shape), tensor.stride(), offset
        lines.append(f"{_at(name)}.data = {_at(outer)}.data.as_strided{geometry}")
    hooked = hooked_forms(program.interface) if program.interface else {}
    for method, forms in hooked.items():
        table = Make("[", tuple((None, tree_source(form)) for form in forms), "]")
        lines += lines_of(Make("hook_calls(", ((None, "model"), (None, tree_source(method)), (None, table))))
    if program.interface and "forward" not in hooked and (rules := size_rules(program.interface.inputs)):
        table = Make("[", tuple((None, tree_source(rule)) for rule in rules), "]")
        lines += lines_of(table, "sizes = ")
        lines.append("model.register_forward_pre_hook(FixedSizes(sizes), with_kwargs=True)")
    return ["def load():", *indent([*lines, "return model.eval()"])]


def _at(path: str) -> str:
    return f"member_at(model, {tree_source(path)})" if path else "model"


def _operator_table(nodes: list[CallNode], bundle: Bundle) -> str:
    """Each operator's rule, bound now, so that the file does not need our table."""
    bundle.imports.add("from dataclasses import replace")
    rows = {}
    for node in nodes:
        attributes = dict(node.kwargs)
        domain, opset = attributes.pop("domain", ""), attributes.pop("opset")
        outputs = attributes.pop("outputs", 1)
        bound = rule_of(domain, node.args[0], opset, attributes, outputs)
        fixed = {name: item for name, item in bound.keywords.items() if name not in attributes}
        kinds = ", ".join(kind.__name__ if isinstance(kind, type) else str(kind) for kind in bound.numbers)
        rule = f"{bundle.add(bound.function)}, {tree_source(fixed)}, [{kinds}], {outputs}, {bound.required}"
        rows[tree_source((domain, node.args[0], opset, outputs, *sorted(attributes)))] = (
            f"{bundle.add(type(bound))}({rule})"
        )
    return "\n".join(["OPERATORS = {", *indent([f"{key}: {rule}," for key, rule in rows.items()]), "}"])


def import_block(imports: set[str]) -> str:
    """In the order that isort and ruff want."""
    members: dict[str, list[str]] = defaultdict(list)
    for line in imports:
        if line.startswith("from "):
            members[line.split()[1]].append(line.partition(" import ")[2])
    lines = sorted(line for line in imports if line.startswith("import "))
    for module, names in sorted(members.items()):
        names.sort(key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
        plain = [name for name in names if " as " not in name]
        # A renamed one has a line of its own.
        groups = [", ".join(plain) if name in plain else name for name in names if name not in plain[1:]]
        for group in groups:
            line = f"from {module} import {group}"
            wrapped = [f"from {module} import (", *indent([f"{name}," for name in group.split(", ")]), ")"]
            lines.append(line if len(line) <= _ISORT_WIDTH else "\n".join(wrapped))
    standard = [line for line in lines if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return "\n\n".join("\n".join(group) for group in (standard, [x for x in lines if x not in standard]))
