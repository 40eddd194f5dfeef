"""The source of the standalone `model.py` that `to_source` writes."""

import ast
import sys
from collections import defaultdict

import torch

from roundtrip.codegen.classes import RUNTIME
from roundtrip.codegen.expressions import assignment, tree_source
from roundtrip.codegen.source import helpers
from roundtrip.codegen.source.bundling import IMPORTS, Bundle
from roundtrip.codegen.source.constructors import OWN_NAMES, Constructors
from roundtrip.codegen.source.operators import with_direct_calls
from roundtrip.codegen.source.tensors import WEIGHTS, TensorSources, starts_as_float
from roundtrip.codegen.source.tidy import class_code
from roundtrip.codegen.source.wrapping import Make, lines_of, wrapped
from roundtrip.codegen.statements import indent
from roundtrip.ir.calls import hooked_forms, size_rules
from roundtrip.ir.functions import CHECKPOINT
from roundtrip.ir.graph import walk
from roundtrip.ir.memory_layout import overlaps, unusual_strides
from roundtrip.ir.program import Interface, ModuleSpec, Program, join
from roundtrip.nn.calls import hook_calls
from roundtrip.nn.checks import FixedSizes

_ISORT_WIDTH = 88
_HEADER = '"""A PyTorch model. `Model()` builds it, and `load()` adds its weights, in eval mode."""'
# Ours also saves memory in inference, which takes more code than most models have.
_FUSED = """class Fused(nn.Module):
    def __init__(self, layer, activation):
        super().__init__()
        self.layer = layer
        self.activation = activation

    def forward(self, input):
        return self.activation(self.layer(input))"""
_HELPERS = RUNTIME | {"FixedSizes": FixedSizes, "hook_calls": hook_calls}
_HELPERS |= {
    name: item for name, item in vars(helpers).items() if getattr(item, "__module__", "") == helpers.__name__
}


def model_source(program: Program, tensors: TensorSources) -> str:
    code, hooks = class_code(program), program.interface
    if hooks and (checks := _size_checks(hooks, program.root)):
        name, (blank, header, *body) = code[program.root]
        code[program.root], hooks = (name, [blank, header, *indent(checks), *body]), None
    constructors = Constructors(program.root, code, tensors)

    def finish(model: str) -> list[str]:
        ties = _tie_lines(model, program, constructors)
        settings = _tensor_lines(model, tensors, constructors.frozen)
        return [*ties, *settings, *(_hook_lines(model, hooks) if hooks else ())]

    # The file has each tensor once, where `state_dict()` has it under all of its names.
    is_whole = len(tensors.weights()) == len(tensors.state) and not _tie_lines("", program, constructors)
    load = [
        "model = Model()",
        f"weights = load_file(Path(__file__).with_name({tree_source(WEIGHTS)}))",
        *([] if is_whole else ["# Tied weights are stored once."]),
        f"model.load_state_dict(weights{'' if is_whole else ', strict=False'})",
        "return model.eval()",
    ]
    text = "\n\n\n".join(map("\n".join, [*constructors.sources(finish), ["def load():", *indent(load)]]))
    nodes_of_text = list(ast.walk(ast.parse(text)))
    used = {node.id for node in nodes_of_text if isinstance(node, ast.Name)}
    # A variable must not hide a rule that its function calls.
    bundle = Bundle(
        OWN_NAMES | used | {node.arg for node in nodes_of_text if isinstance(node, ast.arg)},
        constructors.names,
        _HELPERS,
    )
    bundle.imports |= {line for name, line in IMPORTS.items() if name in used}
    for name in sorted(used & _HELPERS.keys() - {"onnx_op"}):
        bundle.add(_HELPERS[name])
    text = with_direct_calls(text, bundle) if "onnx_op" in used else text
    graphs = [g for _, spec in program.root.walk() if spec.class_spec for g in spec.class_spec.all_graphs]
    nodes = [node for graph in graphs for node in walk(graph.nodes)]
    if foreign := {str(n.target) for n in nodes if str(n.target).startswith("torch.ops.torchvision")}:
        bundle.imports.add(f"import torchvision  # noqa: F401 - registers {min(foreign)}")
    if any(node.target == CHECKPOINT for node in nodes):
        bundle.imports.add("import torch.utils.checkpoint")
    if "Fused" in used:
        bundle.imports.add(IMPORTS["nn"])
    parts = [*[_FUSED] * ("Fused" in used), wrapped(text), *bundle.definitions]
    return "\n\n\n".join([f"{_HEADER}\n\n{import_block(bundle.imports)}", *parts]) + "\n"


def _tie_lines(model: str, program: Program, constructors: Constructors) -> list[str]:
    lines = []
    paths = {spec: path for path, spec in program.root.walk()}
    for spec, path in paths.items():
        for name, item in (spec.tensors() | spec.children).items():
            owner, first = constructors.owners.get(id(item), (spec, name))
            if (owner, first) != (spec, name):
                home = _at(model, join(paths[owner], first))
                lines.append(assignment(_at(model, path), name, home))
    return lines


def _tensor_lines(model: str, tensors: TensorSources, made_frozen: set[int]) -> list[str]:
    """What `load_state_dict` does not bring: which weights train, their dtypes and their strides."""
    lines = []

    def for_each(names: list[str], *body: str) -> None:
        table = Make("[", tuple((None, tree_source(name)) for name in names), "]")
        lines.extend([*lines_of(table, "for name in ", ":"), *indent(list(body))] if names else [])

    state = tensors.state
    frozen = [name for name, x in state.items() if isinstance(x, torch.nn.Parameter) and not x.requires_grad]
    frozen = [name for name in frozen if id(state[name]) not in made_frozen]
    for_each(frozen, f"member_at({model}, name).requires_grad = False")
    if tensors.precision != torch.float32:
        lines += [
            f"for tensor in {model}.state_dict(keep_vars=True).values():",
            "    if tensor.is_floating_point():",
            f"        tensor.data = tensor.data.to({tensors.precision})",
        ]
    others: dict[torch.dtype, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        if starts_as_float(tensor) and tensor.dtype != tensors.precision:
            others[tensor.dtype].append(name)
    for dtype, names in others.items():
        for_each(names, f"tensor = member_at({model}, name)", f"tensor.data = tensor.data.to({dtype})")
    for name, tensor in tensors.named.items():
        if strides := unusual_strides(tensor):
            laid_out = f"tensor.new_empty_strided(tensor.shape, {tuple(strides)}).copy_(tensor.data)"
            lines += [f"tensor = {_at(model, name)}", f"tensor.data = {laid_out}"]
    for name, outer in overlaps(tensors.named).items():
        tensor = tensors.named[name]
        offset = tensor.storage_offset() - tensors.named[outer].storage_offset()
        geometry = tuple(tensor.shape), tensor.stride(), offset
        lines.append(f"{_at(model, name)}.data = {_at(model, outer)}.data.as_strided{geometry}")
    return lines


def _size_checks(interface: Interface, root: ModuleSpec) -> list[str]:
    """First lines for `forward` that do all that hooks would, where it takes just the interface's tensors."""
    code, rules = root.class_spec, size_rules(interface.inputs)
    if not code or not code.graphs or code.defaults or hooked_forms(interface):
        return []
    if list(code.graphs[0].inputs) != list(interface.inputs) or any(keys for _, _, keys, _, _ in rules):
        return []
    lines, named = [], dict[str, str]()
    for _, name, _, axis, size in rules:
        own = f"{name}.size({axis})"
        if (wanted := named.setdefault(size, own) if type(size) is str else tree_source(size)) != own:
            lines.append(f"require_size({name}, {axis}, {wanted})")
    return [] if {"require_size"} & interface.inputs.keys() else lines


def _hook_lines(model: str, interface: Interface) -> list[str]:
    lines = []
    hooked = hooked_forms(interface)
    for method, forms in hooked.items():
        table = Make("[", tuple((None, tree_source(form)) for form in forms), "]")
        lines += lines_of(Make("hook_calls(", ((None, model), (None, tree_source(method)), (None, table))))
    if "forward" not in hooked and (rules := size_rules(interface.inputs)):
        table = Make("[", tuple((None, tree_source(rule)) for rule in rules), "]")
        lines += lines_of(table, "sizes = ")
        lines.append(f"{model}.register_forward_pre_hook(FixedSizes(sizes), with_kwargs=True)")
    return lines


def _at(model: str, path: str) -> str:
    return f"member_at({model}, {tree_source(path)})" if path else model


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
