"""Trees, graphs and class specs as JSON, and back. `docs/format.md` specifies the spelling.

Decoding trusts nothing: whatever is not in the closed tables raises `ValueError`.
"""

import json
import math
from typing import Any

import torch

from roundtrip.ir import functions
from roundtrip.ir.graph import (
    LITERAL_TYPES,
    NO_REGION,
    Attr,
    Block,
    CallNode,
    ForwardGraph,
    Ref,
    Region,
    Struct,
    Tree,
    leaves,
)
from roundtrip.ir.program import ClassSpec, MethodSpec, TensorSpec

Json = Any

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# The places among each function's arguments where a block stands. Anywhere else it would be a value.
_BLOCKS = {
    "cond": (1, 2),
    "loop": (0,),
    "for_range": (0,),
    "scan": (0,),
    "vmap": (0,),
    functions.CHECKPOINT: (0,),
}
_BLOCKS[functions.WITH_BACKWARD] = (0,)


def encode(tree: Tree) -> Json:
    """JSON's own scalars stand for themselves. All else is a list that starts with its kind."""
    if tree is None or type(tree) in (bool, int, str):
        return tree
    match tree:
        case Ref():
            return ["ref", tree.name]
        case tuple() | list():
            return ["tuple" if isinstance(tree, tuple) else "list", *map(encode, tree)]
        case float():
            return tree if math.isfinite(tree) else ["float", repr(tree)]
        case Attr():
            return ["attr", tree.path]
        case dict():
            return ["dict", *([encode(key), encode(item)] for key, item in tree.items())]
        case slice():
            return ["slice", *map(encode, (tree.start, tree.stop, tree.step))]
        case complex():
            return ["complex", encode(tree.real), encode(tree.imag)]
        case torch.device():
            return ["device", str(tree)]
        case Struct():
            return [tree.kind, tree.name, encode_fields(tree.fields)]
        case Block():
            return ["block", encode(tree.inputs), [_encode_node(n) for n in tree.nodes], encode(tree.output)]
        case TensorSpec():
            return ["tensor", encode_fields({k: v for k, v in vars(tree).items() if k != "keys" or v})]
    if isinstance(tree, _TORCH_CONSTANTS):
        return ["torch", str(tree).removeprefix("torch.")]
    if tree is ...:
        return ["..."]
    raise TypeError(f"a {type(tree).__name__} is not a literal")


def decode(data: Json) -> Tree:
    if data is None or type(data) in (bool, int, float, str):
        return data
    match data:
        case ["ref", str(name)]:
            return Ref(name)
        case ["tuple", *items]:
            return tuple(map(decode, items))
        case ["list", *items]:
            return list(map(decode, items))
        case ["attr", str(path)]:
            return Attr(path)
        case ["float", "nan" | "inf" | "-inf" as text]:
            return float(text)
        case ["dict", *pairs]:
            return {literal(decode(key)): decode(item) for key, item in pairs}
        case ["slice", start, stop, step]:
            return slice(decode(start), decode(stop), decode(step))
        case ["complex", real, imaginary]:
            return complex(decode(real), decode(imaginary))
        case ["device", str(name)]:
            return torch.device(name)
        case ["namedtuple" | "output" as kind, str(name), dict(fields)]:
            return Struct(kind, name, decode_fields(fields))
        case ["tensor", dict(fields)]:
            return TensorSpec(**decode_fields(fields))
        case ["torch", str(name)] if isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
            return vars(torch)[name]
        case ["..."]:
            return ...
    raise ValueError(f"{str(data)[:60]!r} is not a value that this version knows")


def literal(tree: Tree, *also: type) -> Tree:
    """The tree, if its leaves are literals or of the types in `also`."""
    if type(tree) not in LITERAL_TYPES:
        for leaf in leaves(tree, object):
            if type(leaf) not in LITERAL_TYPES and type(leaf) not in also:
                raise ValueError(f"{leaf!r:.60} stands where only a literal may")
    return tree


def encode_fields(fields: dict[str, Tree]) -> Json:
    return {name: encode(item) for name, item in fields.items()}


def decode_fields(data: Json) -> dict[str, Tree]:
    return {name: decode(item) for name, item in data.items()}


def encode_graph(graph: ForwardGraph) -> Json:
    return {
        "training": graph.training,
        "inputs": encode_fields(graph.inputs),
        "nodes": [_encode_node(node) for node in graph.nodes],
        "output": encode(graph.output),
        **({} if graph.grad is None else {"grad": graph.grad}),
        **({"kinds": graph.kinds} if graph.kinds else {}),
    }


def encode_class_spec(class_spec: ClassSpec) -> Json:
    # These are written only where they are needed, so that older readers take all other files.
    optional = {
        "keep_train": list(class_spec.keep_train),
        "methods": {
            name: {
                "forms": list(map(encode_graph, method.graphs)),
                "defaults": encode_fields(method.defaults),
            }
            for name, method in class_spec.methods.items()
        },
        "train_forms": [encode_graph(graph) for graph in class_spec.train_graphs],
    }
    return {
        "name": class_spec.name,
        "forms": [encode_graph(graph) for graph in class_spec.graphs],
        "defaults": encode_fields(class_spec.defaults),
        "keep_eval": list(class_spec.keep_eval),
        "inherits_forward": class_spec.inherits_forward,
    } | {key: item for key, item in optional.items() if item}


def decode_class_spec(data: Json) -> ClassSpec:
    return ClassSpec(
        data["name"],
        tuple(map(_decode_graph, data["forms"])),
        decode_fields(data["defaults"]),
        tuple(data["keep_eval"]),
        data["inherits_forward"],
        tuple(data.get("keep_train", ())),
        tuple(map(_decode_graph, data.get("train_forms", ()))),
        methods={
            name: MethodSpec(tuple(map(_decode_graph, method["forms"])), decode_fields(method["defaults"]))
            for name, method in data.get("methods", {}).items()
        },
    )


def _decode_graph(data: Json) -> ForwardGraph:
    nodes = tuple(map(_decode_node, data["nodes"]))
    inputs, kinds = decode_fields(data["inputs"]), data.get("kinds", {})
    if not all(name in inputs and type(text) is str for name, text in kinds.items()):
        raise ValueError("a graph has kinds for arguments that it does not take")
    return ForwardGraph(inputs, nodes, decode(data["output"]), data["training"], data.get("grad"), kinds)


def dumps(data: Json) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def same(a: Tree, b: Tree) -> bool:
    """Equality that tells 1 from 1.0 and True, and that takes NaN as itself."""
    return a is b or repr(a) == repr(b) or dumps(encode(a)) == dumps(encode(b))


def _encode_node(node: CallNode) -> Json:
    data = [encode(node.out), encode(node.target), [encode(arg) for arg in node.args]]
    if node.region != NO_REGION:
        region = [node.region.grad, encode(node.region.autocast), *map(encode, node.region.elsewhere)]
        return [*data, encode_fields(node.kwargs), region]
    return [*data, encode_fields(node.kwargs)] if node.kwargs else data


def _decode_node(data: Json) -> CallNode:
    out, target, args, *rest = data
    if rest[2:]:
        raise ValueError("a call has more parts than this version knows")
    target = decode(target)
    target = functions.RENAMED.get(target, target)
    is_function = not isinstance(target, Attr) and target not in (functions.ASSIGN, functions.CALL_MODULE)
    if is_function and functions.resolve(target) is None:
        raise ValueError(f"it calls {target!r}, which is not in this installation's table of functions")
    kwargs = decode_fields(rest[0]) if rest else {}
    if target == functions.CALL_MODULE and (not args or type(decode(args[0])) is not Ref):
        raise ValueError("a `call_module` does not say which parameter it calls")
    if target == "onnx_op":
        named = args[0], kwargs.get("domain", ""), kwargs.get("opset"), kwargs.get("outputs", 1)
        if tuple(map(type, named)) != (str, str, int, int):
            raise ValueError("a call of `onnx_op` does not say which operator it is")
    parts = [decode(part) for part in rest[1]] if rest[1:] else []
    region = Region(parts[0], parts[1], tuple(parts[2:])) if parts else NO_REGION
    places = () if target == functions.WITH_BACKWARD and args[0] is None else _BLOCKS.get(target, ())
    given = tuple([_decode_block(item) if at in places else decode(item) for at, item in enumerate(args)])
    return CallNode(decode(out), target, given, kwargs, region)


def _decode_block(data: Json) -> Block:
    match data:
        case ["block", inputs, list(nodes), output]:
            return Block(decode(inputs), tuple(map(_decode_node, nodes)), decode(output))
    raise ValueError(f"{str(data)[:60]!r} is not a block")
