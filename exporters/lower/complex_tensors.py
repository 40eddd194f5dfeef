"""Complex tensors. Their rules see a real and an imaginary part, and the graph holds the two stacked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.registry import ExportRule, Function, find_rule
from roundtrip.ir import tape
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import Var

_RULES: dict[str, ExportRule] = {}


@dataclass
class Complex:
    real: Value
    imag: Value

    def map(self, function: Callable[[Value], Value]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


def exports_complex(*targets: str) -> Callable[[Function], Function]:
    """Like `exports`, for the calls that take or return a complex tensor."""

    def register(function: Function) -> Function:
        _RULES.update(dict.fromkeys(targets, ExportRule(function)))
        return function

    return register


def stacked(op: Builder, z: Complex) -> Value:
    pair = op.Concat(op.unsqueeze(z.real, -1), op.unsqueeze(z.imag, -1), axis=-1)
    op.memo["parts", pair] = z
    return pair


def split(op: Builder, pair: Value) -> Complex:
    return op.memo.get(("parts", pair)) or Complex(op.Gather(pair, 0, axis=-1), op.Gather(pair, 1, axis=-1))


def complex_rule(step: tape.Step) -> Callable[..., Tree] | None:
    """The step's rule, taking and returning complex tensors as the graph holds them."""
    if (rule := find_rule(step.target, _RULES)) is None:
        return None

    def apply(op: Builder, /, *args: Any, **kwargs: Any) -> Tree:
        traced = iter(leaves((step.args, step.kwargs), object))

        def opened(leaf: Any) -> Any:
            return split(op, leaf) if type(x := next(traced)) is Var and x.dtype.is_complex else leaf

        args, kwargs = map_tree(opened, (args, kwargs))
        is_real = not any(x.dtype.is_complex for x in leaves(op.result, Var))
        # The rules that work on the parts expect real results.
        op.result = map_tree(lambda x: Var(x.dtype.to_real(), x.shape), op.result)

        def closed(z: Any) -> Any:
            # A cast to a real type drops the imaginary part.
            return z if type(z) is not Complex else z.real if is_real else stacked(op, z)

        return map_tree(closed, rule(op, *args, **kwargs))

    return apply


def stored_index(traced: Var, index: Any) -> Any:
    """An index into a tensor as the graph holds it. After `...` it must not reach the axis of the parts."""
    return (*(index if type(index) is tuple else [index]), slice(None)) if traced.dtype.is_complex else index
