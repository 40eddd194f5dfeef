"""Which modules and calls are activations, and converting between a layer and its function."""

from roundtrip.ir import signatures
from roundtrip.ir.graph import LITERAL_TYPES, Attr, CallNode, Ref, Tree
from roundtrip.ir.layers import parameters_of
from roundtrip.ir.program import ModuleSpec

_LAYERS = (
    "ReLU ReLU6 LeakyReLU ELU CELU SELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh Sigmoid LogSigmoid "
    "Tanh Softplus Softsign Softshrink Hardshrink Tanhshrink Threshold"
)
_FUNCTIONS = {name: name.lower() for name in _LAYERS.split()} | {"LeakyReLU": "leaky_relu"}
_BY_FUNCTION = {function: name for name, function in _FUNCTIONS.items()}
_NONLINEAR = frozenset({*_BY_FUNCTION, "erf", "clamp", "where"})
_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "mul", "div", "truediv", "rtruediv", "neg", "pow", "square", "abs", "exp"}
    | {"gt", "ge", "lt", "le", "or", "sign"}
)


def _function(node: CallNode) -> str:
    """`relu` for `F.relu`, `torch.relu_` and `Tensor.relu`."""
    return node.target.rpartition(".")[2].strip("_") if isinstance(node.target, str) else ""


def as_layer(node: CallNode) -> ModuleSpec | None:
    """The stock activation that does what a function call does, if there is one."""
    layer, given = _BY_FUNCTION.get(_function(node)), [*node.args[1:], *node.kwargs.values()]
    if layer is None or not node.args or any(type(item) not in LITERAL_TYPES for item in given):
        return None
    known = parameters_of(layer)
    settings = dict(zip(known, node.args[1:])) | node.kwargs
    fits = len(settings) == len(given) and settings.keys() <= known.keys()
    return ModuleSpec(layer, settings) if fits else None


def as_call(spec: ModuleSpec, x: Ref, out: Tree) -> CallNode | None:
    """The function call that does what a stock activation does, if there is one."""
    if spec.class_spec or spec.attributes or spec.layer not in _FUNCTIONS:
        return None
    target = f"{'torch' if spec.layer in ('Sigmoid', 'Tanh') else 'F'}.{_FUNCTIONS[spec.layer]}"
    usual = signatures.parameters(signatures.overloads(target)[0])
    settings = {
        name: item for name, item in spec.settings.items() if signatures.spelt(item) != usual.get(name)
    }
    return CallNode(out, target, (x,), settings)


def is_activation(spec: ModuleSpec) -> bool:
    """Whether a module is a stock activation, or a formula around one that works element by element."""
    if not spec.class_spec or not spec.class_spec.graphs:
        return spec.layer in _FUNCTIONS or spec.layer == "PReLU"
    if spec.tensors() or not all(child and is_activation(child) for child in spec.children.values()):
        return False
    for graph in spec.class_spec.graphs:
        others = [node for node in graph.nodes if _function(node) not in _ARITHMETIC]
        nonlinear = all(type(node.target) is Attr or _function(node) in _NONLINEAR for node in others)
        if not (others and nonlinear and len(graph.inputs) == 1 and type(graph.output) is Ref):
            return False
    return True
