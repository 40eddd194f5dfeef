"""Cutting the gradient where a formula has a value but no slope, as a magnitude has at zero.

Otherwise one silent row in a batch turns every weight before it to NaN. No result changes.
"""

import torch
from torch import Tensor

from roundtrip.importers.frontend.queries import scalar
from roundtrip.importers.patterns.layer import RECOGNISED
from roundtrip.importers.patterns.registry import Rule
from roundtrip.onnx.graph import Graph, Node, Value

# These can turn an infinite input into a finite result. With Atan, a quotient spells `atan2`.
_RECOVERING = {"Where", "Atan", "Clip", "Max", "Min"}


def guard_gradients(graph: Graph, trained: set[Value | None] | None = None) -> None:
    """Rewrite the nodes in place. `trained` has the values that a gradient may flow through."""
    trained = set() if trained is None else trained
    for node in graph.nodes:
        for inner in node.graphs.values():
            trained.update(inner.inputs)
            guard_gradients(inner, trained)
        flows = not trained.isdisjoint(node.inputs)
        if flows and not node.domain and node.outputs[0].is_float and (rule := _guarded(node)):
            node.domain, node.rule = RECOGNISED, rule
        weighted = node.domain or node.graphs or any(x and x.weight and x.is_float for x in node.inputs)
        if (weighted or flows) and node.op_type not in ("Shape", "Size"):
            trained.update(node.outputs)


def _guarded(node: Node) -> Rule | None:
    match node.op_type, node.inputs:
        case "Sqrt", [x] if _may_be_zero(x):
            return lambda x: torch.sqrt(_held(x, x == 0))
        case "Pow", [Value() as x, Value() as power] if (
            0 < (scalar(power) or 0) < 1 and _may_be_zero(x) and x.code == power.code
        ):
            return lambda x, power: _held(x, x == 0) ** power
        case "Log", [x] if _recovers(node) and _may_be_zero(x):
            return lambda x: torch.log(_held(x, x == 0))
        case "Div", [_, x] if node.version >= 7 and _recovers(node) and _may_be_zero(x):
            return lambda a, b: _held(a, zero := b == 0) / _held(b, zero)
    return None


def _held(x: Tensor, where: Tensor) -> Tensor:
    return torch.where(where, x.detach(), x)


def _recovers(node: Node) -> bool:
    return any(reader.op_type in _RECOVERING for reader, _ in node.outputs[0].uses)


def _may_be_zero(value: Value | None) -> bool:
    """False for a constant, and where the author has added an epsilon or set a lower bound."""
    if value is None or value.constant is not None:
        return False
    if (node := value.producer) is None:
        return True
    bounds = {"Add": node.inputs, "Max": node.inputs, "Clip": node.inputs[1:2]}.get(node.op_type, ())
    return not any((scalar(bound) or 0) > 0 for bound in bounds)
