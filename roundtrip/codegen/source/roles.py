"""What each value holds, as a word for its variable. A role follows a value into and out of submodules."""

import re
from dataclasses import replace

from roundtrip.codegen.classes import Recipe
from roundtrip.codegen.expressions import BINARY
from roundtrip.codegen.source.facts import VIEWS
from roundtrip.ir.graph import Attr, CallNode, ForwardGraph, Ref, Tree, leaves, reads, walk
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ClassSpec, ModuleSpec

Roles = dict[Ref, str]

_RESULTS = {"arange": "positions", "nonzero": "indices", "argmax": "indices", "softmax": "probs"}
_RESULTS |= {"randn_like": "noise", "rand_like": "noise", "full": "filled", "cumsum": "running_total"}
_RESULTS |= {"amax": "largest", "amin": "smallest", "sum": "total", "sigmoid": "gate", "stack": "stacked"}
_RESULTS |= {"gather": "picked", "index_put": "updated", "DequantizeLinear": "dequantized"}
_RESULTS |= {name: name for name in ("zeros", "ones", "mean", "dtype", "device", "shape")}
_RESULTS |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "isnan", "logical_not"), "mask")
_SEVERAL = {
    "DynamicQuantizeLinear": ("quantized", "scale", "zero_point"),
    "LSTMCell": ("hidden", "cell"),
    "LSTM": ("out", "hidden", "cell"),
    "GRU": ("out", "hidden"),
}
_SEVERAL |= dict.fromkeys(("topk", "TopK", "sort"), ("values", "indices"))
_ARGUMENTS = {"scaled_dot_product_attention": ("query", "key", "value"), "softmax": ("scores",)}
_ARGUMENTS |= {"cond": ("condition",)}
_ARGUMENTS |= dict.fromkeys(("MatMulInteger", "ConvInteger"), ("quantized",))
_KEEPING = VIEWS | {"Tensor.to", "operator.invert", "operator.and_", "operator.or_", "Tensor.__invert__"}
# The names that the importer makes up for a parameter.
_VAGUE = re.compile(r"(x|y|extra)\d*")
# Only these say more, in a submodule, than `x` does.
_PASSED_ON = {"mask", "positions", "indices", "noise", "hidden", "cell", "quantized", "scale", "zero_point"}
_PASSED_ON |= {"dtype", "device", "height", "width", "batch", "size"}


def _call_name(node: CallNode) -> str:
    if type(node.target) is not str:
        return ""
    if node.target == "onnx_op":
        return str(node.args[0])
    return BINARY.get(node.target, node.target.rpartition(".")[2])


class RoleFinder:
    """Analyses a class at its first call. With `renames`, vague parameters are named for their roles."""

    def __init__(self, recipes: dict[ModuleSpec, Recipe], renames: bool) -> None:
        self._recipes, self._renames = recipes, renames
        # By the id of a graph's tuple of nodes, which renaming keeps.
        self.roles: dict[int, Roles] = {}
        self._given: dict[int, list[list[str | None]]] = {}

    def analyse(self, spec: ModuleSpec, graph: ForwardGraph, given: list[str | None]) -> list[str | None]:
        """Returns the role of each output."""
        self._given.setdefault(id(graph.nodes), []).append(given)
        if id(graph.nodes) not in self.roles:
            roles = self.roles[id(graph.nodes)] = {}
            inputs = zip(graph.inputs.values(), given)
            roles |= {ref: role for ref, role in inputs if type(ref) is Ref and role}
            roles |= {
                ref: "mask" for name, ref in graph.inputs.items() if "mask" in name and type(ref) is Ref
            }
            nodes = list(walk(graph.nodes))
            roles |= _image_sizes(nodes) if any(item.layer == "Conv2d" for _, item in spec.walk()) else {}
            for node in nodes:
                found = self._results(spec, node, roles)
                outs = leaves(node.out, object)
                roles |= {
                    ref: r for ref, r in zip(outs, found) if r and type(ref) is Ref and ref not in roles
                }
            _name_arguments(nodes, roles, set(leaves(graph.inputs, Ref)))
        return _roles_in(leaves(graph.output, object), self.roles[id(graph.nodes)])

    def _results(self, spec: ModuleSpec, node: CallNode, roles: Roles) -> list[str | None]:
        name = _call_name(node)
        if type(node.target) is Attr:
            callee, code = spec.find(node.target.path), self._recipes[spec].class_spec
            given = [role if role in _PASSED_ON else None for role in _roles_in(node.args, roles)]
            if node.target.path in code.methods:
                method = code.methods[node.target.path].graphs[0]
                given = [role or _size_role(ref, code) for role, ref in zip(given, node.args)]
                return self.analyse(spec, method, given)
            if callee in self._recipes and len(graphs := self._recipes[callee].class_spec.graphs) == 1:
                return [r if r in _PASSED_ON else None for r in self.analyse(callee, graphs[0], given)]
            name = callee.layer if isinstance(callee, ModuleSpec) else ""
        if type(node.out) is not Ref:
            is_pair = name in ("split", "chunk") and len(node.out or ()) == 2
            return [*(("first", "second") if is_pair else _SEVERAL.get(name, ()))]
        first = _roles_in(node.args[:1], roles)
        if node.target in _KEEPING and first[0] not in (None, "shape", "first", "second", "updated"):
            return first
        # A shifted or scaled range or mask is still one.
        given = [*{*_roles_in(reads(node), roles)}]
        if name in ("+", "-", "*") and given in (["positions"], ["mask"]):
            return given
        if name == "stack" and given == ["positions"]:
            return ["grid"]
        return [_RESULTS.get(name)]

    def renamed(self, code: ClassSpec) -> ClassSpec:
        def named(graph: ForwardGraph) -> ForwardGraph:
            inputs: dict[str, Tree] = {}
            for at, (name, item) in enumerate(graph.inputs.items()):
                given = {
                    role for roles in self._given.get(id(graph.nodes), ()) for role in roles[at : at + 1]
                }
                if _VAGUE.fullmatch(name) and len(given) == 1 and (role := given.pop()):
                    name = identifier(role, {*graph.inputs, *inputs})
                inputs[name] = item
            return replace(graph, inputs=inputs)

        if not self._renames or len(code.graphs) != 1 or code.defaults:
            return code
        methods = {name: replace(m, graphs=tuple(map(named, m.graphs))) for name, m in code.methods.items()}
        return replace(code, graphs=(named(code.graphs[0]),), methods=methods)


def _roles_in(items: Tree, roles: Roles) -> list[str | None]:
    return [roles.get(item) if type(item) is Ref else None for item in items]


def _size_role(value: Tree, code: ClassSpec) -> str | None:
    is_size = any(node.out is value and node.target == "Tensor.size" for node in code.graphs[0].nodes)
    return "size" if is_size else None


def _image_sizes(nodes: list[CallNode]) -> Roles:
    sizes = {n.args: n.out for n in nodes if n.target == "Tensor.size" and {*map(type, n.args)} == {Ref, int}}
    roles: Roles = {}
    for (x, axis), out in sizes.items():
        if axis == 2 and (x, 3) in sizes:
            roles |= {out: "height", sizes[x, 3]: "width"}
    if roles:
        roles |= {out: "channels" for (_, axis), out in sizes.items() if axis == 1}
    return roles


def _name_arguments(nodes: list[CallNode], roles: Roles, inputs: set[Ref]) -> None:
    """Some calls say what their arguments are."""
    for node in nodes:
        for ref, role in zip(node.args[node.target == "onnx_op" :], _ARGUMENTS.get(_call_name(node), ())):
            if type(ref) is Ref and ref not in inputs:
                roles[ref] = role if role == "condition" else roles.get(ref, role)
