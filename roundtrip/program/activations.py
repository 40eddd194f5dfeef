"""Which modules and calls are activations, and each one's other spelling."""

from roundtrip.program import signatures
from roundtrip.program.graph import LITERAL_TYPES, Attr, Node, Ref, Tree
from roundtrip.program.layers import parameters_of
from roundtrip.program.scope import Scope

_LAYERS = (
    "ReLU ReLU6 LeakyReLU ELU CELU SELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh Sigmoid LogSigmoid "
    "Tanh Softplus Softsign Softshrink Hardshrink Tanhshrink Threshold"
)
_FUNCTIONS = {name: name.lower() for name in _LAYERS.split()} | {"LeakyReLU": "leaky_relu"}
_BY_FUNCTION = {function: name for name, function in _FUNCTIONS.items()}
_BENDS = frozenset({*_BY_FUNCTION, "erf", "clamp", "where"})
_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "mul", "div", "truediv", "rtruediv", "neg", "pow", "square", "abs", "exp"}
    | {"gt", "ge", "lt", "le", "or", "sign"}
)


def _function(node: Node) -> str:
    """`relu` for `F.relu`, `torch.relu_` and `Tensor.relu`."""
    return node.target.rpartition(".")[2].strip("_") if isinstance(node.target, str) else ""


def as_layer(node: Node) -> Scope | None:
    """The stock activation that does what a function call does, if there is one."""
    layer, given = _BY_FUNCTION.get(_function(node)), [*node.args[1:], *node.kwargs.values()]
    if layer is None or not node.args or any(type(item) not in LITERAL_TYPES for item in given):
        return None
    known = parameters_of(layer)
    settings = dict(zip(known, node.args[1:])) | node.kwargs
    return Scope(layer, settings) if len(settings) == len(given) and settings.keys() <= known.keys() else None


def as_call(scope: Scope, x: Ref, out: Tree) -> Node | None:
    """The function call that does what a stock activation does, if there is one."""
    if scope.blueprint or scope.attributes or scope.layer not in _FUNCTIONS:
        return None
    target = f"{'torch' if scope.layer in ('Sigmoid', 'Tanh') else 'F'}.{_FUNCTIONS[scope.layer]}"
    usual = signatures.parameters(signatures.overloads(target)[0])
    settings = {
        name: item for name, item in scope.settings.items() if signatures.spelt(item) != usual.get(name)
    }
    return Node(out, target, (x,), settings)


def is_activation(scope: Scope) -> bool:
    """Whether a module is a stock activation, or a formula around one that works element by element."""
    if not scope.blueprint or not scope.blueprint.forms:
        return scope.layer in _FUNCTIONS or scope.layer == "PReLU"
    if scope.tensors() or not all(child and is_activation(child) for child in scope.children.values()):
        return False
    for form in scope.blueprint.forms:
        others = [node for node in form.nodes if _function(node) not in _ARITHMETIC]
        bends = all(type(node.target) is Attr or _function(node) in _BENDS for node in others)
        if not (others and bends and len(form.inputs) == 1 and type(form.output) is Ref):
            return False
    return True
