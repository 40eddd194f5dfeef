"""The methods of a generated class."""

from collections import defaultdict
from typing import Any

from roundtrip.codegen.expressions import assignment, path_source, tree_source
from roundtrip.codegen.names import RESERVED, checked
from roundtrip.codegen.statements import body_lines, indent
from roundtrip.program.graph import Form, Ref, Struct, Tree, leaves, map_tree, reads
from roundtrip.program.scope import Blueprint


def method_lines(blueprint: Blueprint, layer: str, lists: dict[str, int], constants: list[str]) -> list[str]:
    """`forward`, and `train` and `_apply` where they are needed, with a blank line before each."""
    lines = []
    if blueprint.forms:
        lines += ["", *_forward(blueprint, lists)]
    elif layer == "Module":
        lines += ["", "def forward(self, *args, **kwargs):", '    raise unsaved_call(self, "no call of it")']
    if blueprint.keep_eval or blueprint.keep_train or blueprint.train_forms:
        lines += ["", "def train(self, mode=True):", *indent(_train(blueprint, lists))]
    if constants:
        moves = [assignment("self", name, f"fn({path_source('self', name)})") for name in constants]
        lines += [
            "",
            "def _apply(self, fn, recurse=True):",
            *indent([*moves, "return super()._apply(fn, recurse)"]),
        ]
    return lines


def _train(blueprint: Blueprint, lists: dict[str, int]) -> list[str]:
    lines = []
    for form in blueprint.train_forms:
        if list(form.inputs) != ["mode"] or type(form.inputs["mode"]) is not bool:
            raise ValueError(f"`train` of {blueprint.name!r} takes more than a mode")
        conditions = ["mode" if form.inputs["mode"] else "not mode", *_modes(form)]
        lines += [f"if {' and '.join(conditions)}:", *indent(body_lines(form, lists, ending=""))]
    lines.append("super().train(mode)")
    for path in dict.fromkeys((*blueprint.keep_eval, *blueprint.keep_train)):
        mode = (
            "False"
            if path not in blueprint.keep_train
            else "not mode"
            if path in blueprint.keep_eval
            else "True"
        )
        lines.append(f"{path_source('self', path, lists)}.training = {mode}")
    return [*lines, "return self"]


def _modes(form: Form) -> list[str]:
    tests = {"self.training": form.training, "torch.is_grad_enabled()": form.grad}
    return [test if wanted else f"not {test}" for test, wanted in tests.items() if wanted is not None]


def _forward(blueprint: Blueprint, lists: dict[str, int]) -> list[str]:
    parameters = ["self"]
    for name in blueprint.forms[0].inputs:
        if checked(name) in RESERVED:
            raise ValueError(f"{name!r} cannot be the name of a parameter")
        optional = name in blueprint.defaults or "=" in parameters[-1]
        parameters.append(f"{name}={tree_source(blueprint.defaults.get(name))}" if optional else name)
    # A `Ref` takes anything but None, so forms that spell more out get their turn first.
    forms = sorted(blueprint.forms, key=lambda form: sum(type(item) is Ref for item in form.inputs.values()))
    twins: dict[str, list[Form]] = defaultdict(list)
    for form in blueprint.forms:
        twins[repr(form.inputs)].append(form)
    lines = []
    for form in forms:
        if list(form.inputs) != list(forms[0].inputs):
            raise ValueError(f"the forms of {blueprint.name!r} have different parameters")
        conditions = _conditions(form, twins[repr(form.inputs)], blueprint.defaults)
        test, body = " and ".join(conditions), body_lines(form, lists)
        if not conditions:
            lines += body
            break
        if form is forms[-1]:
            refusal = f"raise unsaved_call(self, {tree_source(' or '.join(map(_describe, forms)))})"
            lines += [f"if {' or '.join(map(_negated, conditions))}:", f"    {refusal}", *body]
        else:
            lines += [f"if {test}:", *indent(body)]
    return [f"def forward({', '.join(parameters)}):", *indent(lines)]


def _conditions(form: Form, twins: list[Form], defaults: dict[str, Tree]) -> list[str]:
    """`twins` are the forms with the same inputs."""
    conditions = _modes(form)
    read = (
        {ref for node in form.nodes for ref in reads(node)} | {*leaves(form.output, Ref)} if defaults else ()
    )
    if form is twins[-1] and sum(0.5 ** len(_modes(other)) for other in twins) == 1:
        conditions = []  # Every other mode has had its turn.
    for name, pattern in form.inputs.items():
        if pattern is None or type(pattern) is bool:
            conditions.append(f"{name} is {pattern}")
        elif type(pattern) is not Ref:
            conditions.append(f"matches({name}, {tree_source(_outline(pattern))})")
        elif defaults.get(name, ...) is None and pattern in read:
            conditions.append(f"{name} is not None")
    return conditions


def _negated(condition: str) -> str:
    if condition.startswith("not "):
        return condition.removeprefix("not ")
    words = condition.split()
    if words[1:2] != ["is"]:
        return f"not {condition}"
    return f"{words[0]} is {'' if words[2] == 'not' else 'not '}{words[-1]}"


def _outline(pattern: Tree) -> Any:
    """A pattern as `matches` takes it."""
    if isinstance(pattern, Struct):
        pattern = tuple(pattern.fields.values()) if pattern.kind == "namedtuple" else pattern.fields
    if isinstance(pattern, dict):
        return {key: _outline(item) for key, item in pattern.items()}
    if isinstance(pattern, tuple | list):
        return tuple(map(_outline, pattern))
    return map_tree(lambda leaf: ... if type(leaf) is Ref else leaf, pattern)


def _describe(form: Form) -> str:
    parts = [
        n if type(item) is Ref else f"{n}={tree_source(_outline(item))}" for n, item in form.inputs.items()
    ]
    mode = {None: "", True: " in train mode", False: " in eval mode"}[form.training]
    grad = {None: "", True: " with gradients", False: " without gradients"}[form.grad]
    return f"forward({', '.join(parts)}){mode}{grad}"
