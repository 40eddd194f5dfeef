"""The table of patterns, and what their functions are written with.

A pattern is a formula and a function with the same parameters. The function checks what the formula cannot
say, and returns the rule that replaces the matched nodes. A parameter's annotation says what it matches:

- `Value`: anything. These are the rule's inputs, in order, less those that were not matched.
- `Seen`: anything, given by `term.named(...)`, for the function to inspect.
- `Weight`: a floating-point constant. `float`: a constant number.
- Others are attributes. With `| None`, a parameter may be absent from the match.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar, get_args

import torch

from roundtrip import budget
from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.fixed_tensors import is_zero
from roundtrip.importers.frontend.queries import Weight, dims
from roundtrip.importers.patterns.formula import Found, Term, Variable, op
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.ir.program import ModuleSpec
from roundtrip.onnx.graph import Node, Value

Rule = Callable[..., Any]
Seen = Annotated[Value, "seen"]
_MOST_SIZE_READERS = 300
_NOTHING = Found({})


class NoMatch(Exception):
    """The nodes look like the pattern, but are another function. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoMatch(reason)


@dataclass
class Replacement:
    """`outputs = rule(*inputs)`, in place of `nodes`."""

    rule: Rule
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    nodes: Sequence[Node] = ()
    # The node whose module the layer is in, if not all of them are in it.
    home: Node | None = None

    def with_size_readers(self) -> "Replacement":
        """Add the nodes that compute something from the sizes of the values on the way."""
        inside = dict.fromkeys(self.nodes)
        values = [value for node in inside for value in node.outputs if value not in self.outputs]
        pending = [node for value in values for node in value.readers() if node.op_type == "Shape"]
        while pending and len(inside) < len(self.nodes) + _MOST_SIZE_READERS:
            if (node := pending.pop()) not in inside:
                inside[node] = None
                pending += [reader for value in node.outputs for reader in value.readers()]
        self.nodes = list(inside)
        return self

    def is_closed(self) -> bool:
        """Whether nothing else reads what the nodes compute on the way."""
        inside = set(self.nodes)
        return inside.isdisjoint(value.producer for value in self.inputs) and not any(
            value.is_output or any(reader not in inside for reader, _ in value.uses)
            for node in inside
            for value in node.outputs
            if value not in self.outputs
        )


@dataclass
class Pattern:
    formula: Term
    function: Callable[..., Rule | Replacement]
    variables: list[Variable]

    def replacement(self, node: Node) -> Replacement | None:
        """The first way in which the node ends this pattern, within its graph."""
        for found in self.formula.match(node.outputs[0], _NOTHING):
            try:
                made = self._apply(found, node)
            except NoMatch:
                continue
            if made.is_closed() and all(inner.graph is node.graph for inner in made.nodes):
                return made
        return None

    def _apply(self, found: Found, node: Node) -> Replacement:
        inputs = [found.bound[v.name] for v in self.variables if v.kind is Value and v.name in found.bound]
        require(len(dims(inputs[0])) >= found.rank, "a constant of one element adds axes")
        made = self.function(*(_argument(item, found.bound.get(item.name)) for item in self.variables))
        if not isinstance(made, Replacement):
            made = Replacement(made, inputs, node.outputs[:1])
        made.nodes = [*found.nodes, *made.nodes]
        return made


def _argument(variable: Variable, item: Any) -> Any:
    tensor = constant(item) if variable.kind is Weight else None
    return item if tensor is None else Weight(item, tensor)


# Where two patterns end at the same node, the earlier one wins.
PATTERNS: list[Pattern] = []
Function = TypeVar("Function", bound=Callable[..., Rule | Replacement])


def recognises(formula: Callable[..., Term]) -> Callable[[Function], Function]:
    """Register a function for a formula.

    The formula takes those of the function's parameters that it names, or all as the attributes of `the`.
    """

    def register(function: Function) -> Function:
        variables = {}
        for name, parameter in inspect.signature(function).parameters.items():
            optional = type(None) in get_args(parameter.annotation)
            kind = get_args(parameter.annotation)[0] if optional else parameter.annotation
            variables[name] = Variable(name, kind, optional)
        offered = {**variables, "the": SimpleNamespace(**variables)}
        made = formula(*(offered[name] for name in inspect.signature(formula).parameters))
        PATTERNS.append(Pattern(made, function, list(variables.values())))
        return function

    return register


def parts(value: Value | None, formula: Callable[..., Term]) -> dict[str, Any]:
    """What a formula's parameters stand for if the value matches it, and otherwise nothing."""
    names = formula.__code__.co_varnames[: formula.__code__.co_argcount]
    term = formula(*(Variable(name, Value, optional=False) for name in names))
    return next((found.bound for found in term.match(value, _NOTHING)), {})


def swapped(x: Term) -> Term:
    """Between batch first and time first."""
    return op.Transpose(x, perm=(1, 0, 2))


def layer(name: str, weights: dict[str, Weight | None] | None = None, **settings: Any) -> RecognisedLayer:
    """A stock layer with these weights and settings. A fixed weight is a buffer, and so is its zero bias."""
    spec, names = ModuleSpec(name, settings), {}
    main = next(iter((weights or {}).values()), None)
    require(not main or main.value.weight, "it was a constant, and not learnt")
    for role, weight in (weights or {}).items():
        fixed = main and main.value.fixed and weight and (weight.value.fixed or is_zero(weight.tensor))
        (spec.buffers if fixed else spec.parameters)[role] = _own(weight) if weight else None
        if weight:
            names[role] = weight.name
    return RecognisedLayer(spec, names)


def _own(weight: Weight) -> torch.Tensor:
    """The weight as a layer holds it. Layers that share it get the same tensor."""
    held = weight.value.remembered("held", dict)
    if weight.tensor.is_contiguous():
        held[None] = None
        return weight.tensor
    budget.spend(len(weight.value.uses) // 16)
    order, readers = weight.tensor.stride(), {(node.op_type, index) for node, index in weight.value.uses}
    require(len(readers) == 1 and held.keys() <= {order}, "a rearranged copy would not be the same weight")
    if order not in held:
        held[order] = weight.tensor.contiguous()
    return held[order]  # type: ignore[no-any-return]
