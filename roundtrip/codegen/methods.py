"""The methods of a generated class."""

from collections import defaultdict
from collections.abc import Callable

from roundtrip.codegen.expressions import assignment, path_source, tree_source
from roundtrip.codegen.statements import body_lines, indent
from roundtrip.ir.calls import as_pattern
from roundtrip.ir.graph import ForwardGraph, Ref, Tree, leaves, reads
from roundtrip.ir.members import is_method_name
from roundtrip.ir.names import RESERVED, checked
from roundtrip.ir.program import ClassSpec, MethodSpec

# `body_lines`, or a function that takes the same.
BodyWriter = Callable[..., list[str]]


def method_lines(
    class_spec: ClassSpec, layer: str, lists: dict[str, int], constants: list[str], write: BodyWriter
) -> list[str]:
    """`forward`, further methods, and `train` and `_apply` if needed, with a blank line before each."""
    lines = []
    if class_spec.graphs:
        lines += ["", *_method("forward", MethodSpec(class_spec.graphs, class_spec.defaults), lists, write)]
    elif layer == "Module":
        lines += ["", "def forward(self, *args, **kwargs):", '    raise unsaved_call(self, "no call of it")']
    for name, method in class_spec.methods.items():
        if not is_method_name(name) or not method.graphs:
            raise ValueError(f"{name!r:.60} cannot be the name of a method")
        lines += ["", *_method(name, method, lists, write)]
    if class_spec.keep_eval or class_spec.keep_train or class_spec.train_graphs:
        lines += ["", "def train(self, mode=True):", *indent(_train(class_spec, lists))]
    if constants:
        moves = [assignment("self", name, f"fn({path_source('self', name)})") for name in constants]
        lines += ["", "def _apply(self, fn, recurse=True):"]
        lines += indent([*moves, "return super()._apply(fn, recurse)"])
    return lines


def _train(class_spec: ClassSpec, lists: dict[str, int]) -> list[str]:
    lines = []
    for graph in class_spec.train_graphs:
        if list(graph.inputs) != ["mode"] or type(graph.inputs["mode"]) is not bool:
            raise ValueError(f"`train` of {class_spec.name!r} takes more than a mode")
        conditions = ["mode" if graph.inputs["mode"] else "not mode", *_modes(graph)]
        lines += [f"if {' and '.join(conditions)}:", *indent(body_lines(graph, lists, ending=""))]
    lines.append("super().train(mode)")
    for path in dict.fromkeys((*class_spec.keep_eval, *class_spec.keep_train)):
        mode = "not mode" if path in class_spec.keep_eval else "True"
        mode = mode if path in class_spec.keep_train else "False"
        lines.append(f"{path_source('self', path, lists)}.training = {mode}")
    return [*lines, "return self"]


def _modes(graph: ForwardGraph) -> list[str]:
    tests = {"self.training": graph.training, "torch.is_grad_enabled()": graph.grad}
    return [test if wanted else f"not {test}" for test, wanted in tests.items() if wanted is not None]


def _method(own_name: str, method: MethodSpec, lists: dict[str, int], write: BodyWriter) -> list[str]:
    parameters = ["self"]
    for name in method.graphs[0].inputs:
        if checked(name) in RESERVED:
            raise ValueError(f"{name!r} cannot be the name of a parameter")
        optional = name in method.defaults or "=" in parameters[-1]
        parameters.append(f"{name}={tree_source(method.defaults.get(name))}" if optional else name)
    # A `Ref` takes anything but None, so graphs that spell more out get their turn first.
    graphs = sorted(method.graphs, key=lambda graph: sum(type(item) is Ref for item in graph.inputs.values()))
    variants: dict[str, list[ForwardGraph]] = defaultdict(list)
    for graph in method.graphs:
        variants[graph.arguments].append(graph)
    lines = []
    for graph in graphs:
        if list(graph.inputs) != list(graphs[0].inputs):
            raise ValueError(f"the graphs of {own_name!r} have different parameters")
        conditions = _conditions(graph, variants[graph.arguments], method.defaults)
        test, body = " and ".join(conditions), write(graph, lists)
        if not conditions:
            lines += body
            break
        if graph is graphs[-1]:
            saved = " or ".join(_describe(own_name, other) for other in graphs)
            refusal = f"raise unsaved_call(self, {tree_source(saved)})"
            lines += [f"if {' or '.join(map(_negated, conditions))}:", f"    {refusal}", *body]
        else:
            lines += [f"if {test}:", *indent(body)]
    return [f"def {own_name}({', '.join(parameters)}):", *indent(lines)]


def _conditions(graph: ForwardGraph, variants: list[ForwardGraph], defaults: dict[str, Tree]) -> list[str]:
    """`variants` are the graphs with the same inputs."""
    conditions = _modes(graph)
    read = (
        {ref for node in graph.nodes for ref in reads(node)} | {*leaves(graph.output, Ref)}
        if defaults
        else ()
    )
    if graph is variants[-1] and sum(0.5 ** len(_modes(other)) for other in variants) == 1:
        conditions = []  # Every other mode has had its turn.
    for name, pattern in graph.inputs.items():
        if pattern is None or type(pattern) is bool:
            conditions.append(f"{name} is {pattern}")
        elif type(pattern) is not Ref:
            conditions.append(f"matches({name}, {tree_source(as_pattern(pattern))})")
        elif defaults.get(name, ...) is None and pattern in read:
            conditions.append(f"{name} is not None")
    return conditions + [f"has_kinds({name}, {tree_source(text)})" for name, text in graph.kinds.items()]


def _negated(condition: str) -> str:
    if condition.startswith("not "):
        return condition.removeprefix("not ")
    words = condition.split()
    if words[1:2] != ["is"]:
        return f"not {condition}"
    return f"{words[0]} is {'' if words[2] == 'not' else 'not '}{words[-1]}"


def _describe(name: str, graph: ForwardGraph) -> str:
    parts = [
        n if type(item) is Ref else f"{n}={tree_source(as_pattern(item))}" for n, item in graph.inputs.items()
    ]
    mode = {None: "", True: " in train mode", False: " in eval mode"}[graph.training]
    grad = {None: "", True: " with gradients", False: " without gradients"}[graph.grad]
    kinds = "".join(f", with {key} of {text}" for key, text in graph.kinds.items())
    return f"{name}({', '.join(parts)}){mode}{grad}{kinds}"
