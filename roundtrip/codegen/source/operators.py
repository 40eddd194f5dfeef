"""Each `onnx_op` in a standalone file becomes a direct call of the operator's rule."""

import ast
import inspect
from typing import Any, get_args, get_origin

import torch

from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.source.bundling import Bundle
from roundtrip.codegen.source.excerpts import Edit, ModuleSource
from roundtrip.ir.encoding import same
from roundtrip.nn.operators import rule_of


def with_direct_calls(text: str, bundle: Bundle) -> str:
    source, edits = ModuleSource(text), list[Edit]()
    calls = [
        node
        for node in ast.walk(source.tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "onnx_op"
    ]
    # A call ends after those that are nested in it, and its edit covers theirs.
    for call in sorted(calls, key=lambda call: source.span(call)[1]):
        edits.append((*source.span(call), _direct_call(call, source, edits, bundle)))
    return source.edited(edits)


def _direct_call(call: ast.Call, source: ModuleSource, edits: list[Edit], bundle: Bundle) -> str:
    nodes: dict[str, ast.expr] = {}
    for item in call.keywords:
        if item.arg:
            nodes[item.arg] = item.value
        elif isinstance(item.value, ast.Dict):  # One of the names is a Python keyword.
            nodes |= {ast.literal_eval(k): v for k, v in zip(item.value.keys, item.value.values) if k}
    own = {
        name: ast.literal_eval(nodes.pop(name)) for name in ("domain", "opset", "outputs") if name in nodes
    }
    outputs = own.get("outputs", 1)
    bound = rule_of(own.get("domain", ""), ast.literal_eval(call.args[0]), own["opset"], nodes, outputs)
    signature = inspect.signature(bound.function, eval_str=True)
    inputs = call.args[1:]
    arguments = [source.text(node, edits) for node in inputs]
    for at, (node, kind) in enumerate(zip(inputs, bound.numbers)):
        if kind is not None and not _is_already(node, kind):
            wanted = kind.__name__ if isinstance(kind, type) else kind
            arguments[at] = f"{bundle.named(type(bound).__module__, 'as_numbers')}({arguments[at]}, {wanted})"
    if not any(isinstance(node, ast.Starred) for node in inputs):
        arguments += ["None"] * (bound.required - len(inputs))
    for name, value in bound.keywords.items():
        default = signature.parameters[name].default
        if name in nodes:
            arguments.append(f"{name}={source.text(value, edits)}")
        elif default is inspect.Parameter.empty or not same(value, default):
            arguments.append(f"{name}={tree_source(value)}")
    text = f"{bundle.add(bound.function)}({', '.join(arguments)})"
    returns = signature.return_annotation
    if returns is torch.Tensor and outputs == 1:
        return text
    if get_origin(returns) is not tuple:
        text = f"{bundle.add(as_tuple)}({text})"
    elif outputs > 1 and len(get_args(returns)) == outputs and ... not in get_args(returns):
        return text
    return f"{text}[0]" if outputs == 1 else f"{text}[:{outputs}]"


def _is_already(node: ast.expr, kind: Any) -> bool:
    """Whether an argument is for certain what `as_numbers` would make of it."""
    if isinstance(node, ast.Constant) and node.value is None:
        return True
    return isinstance(node, ast.List if get_origin(kind) is list else ast.Constant)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
