"""An imported operator that the target opset lacks, as the torch calls of its import rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import Builder, Number, Value
from roundtrip.ir import tape
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.ir.tape import ModuleCall, Var
from roundtrip.tracer import capture

# What a size that depends on data is traced at.
_GUESS = 7


class Inexpressible(NotImplementedError):
    """The rule cannot be traced for inputs of every size and value."""


@dataclass(frozen=True)
class _Slot:
    """The place of a traced tensor among a rule's arguments."""

    index: int
    is_number: bool

    def of(self, tensors: list[torch.Tensor]) -> Any:
        x = tensors[self.index]
        return x if not self.is_number else x.size(0) if x.ndim else x.item()


class _Unwrapping(TorchFunctionMode):
    """Steps into the functions that rules mark as `whole`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch") or not hasattr(func, "__wrapped__"):
            return func(*args, **kwargs or {})
        with self:
            return func.__wrapped__(*args, **kwargs or {})


def expanded(op: Builder, rule: Any, inputs: Sequence[Tree]) -> list[Value]:
    """`rule` is the import rule, bound to the node's attributes."""
    sources: list[Value] = []

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if leaf.wrappers or leaf.packed or leaf.loose or leaf.known_shape is None:
            raise Inexpressible("its inputs are no plain tensors")
        sources.append(_source(op, leaf))
        return _Slot(len(sources) - 1, isinstance(leaf, Number))

    def argument(item: Any, wants_numbers: Any) -> Any:
        if wants_numbers and type(item) is Value and item.constant is not None:
            return item.constant.tolist()
        return map_tree(slot, item)

    template = list(starmap(argument, zip_longest(inputs, rule.numbers[: len(inputs)])))
    run = _traced(op, _call_of(rule, template), sources)
    _adopt(op, run, sources)
    constants = {x: op.constant(x.tensor) for x in _values_of(run.root) if x.tensor is not None}
    body = tape.Body((*run.inputs, *constants), run.root.steps, run.outputs)
    shapes = [x.shape for x in sources]
    try:
        return leaves(op.inline(body, *sources, *constants.values()), Value)
    finally:
        # What the rule needs of its inputs' sizes does not hold outside the branch that it may be in.
        for source, shape in zip(sources, shapes):
            source.declare(shape)


def _call_of(rule: Callable[..., Any], template: Tree) -> Callable[..., Any]:
    def call(tensors: list[torch.Tensor]) -> Any:
        arguments = map_tree(lambda leaf: leaf.of(tensors) if type(leaf) is _Slot else leaf, template)
        with _Unwrapping():
            return rule(*arguments)

    return call


def _source(op: Builder, x: Value) -> Value:
    """A trace takes only tensors. A size goes in as the length of one, whose elements are never read."""
    if not isinstance(x, Number):
        return x
    if x.expr is None or x.dtype != torch.int64 or not x.natural or not op.example(x.expr):
        return op.tensor(x)
    op.memo.setdefault(("number", x.expr), x)
    return op.Expand(0, x.vector).declare((x.expr,))


def _traced(op: Builder, call: Callable[..., Any], sources: list[Value]) -> tape.Tape:
    def spec(index: int, x: Value) -> TensorSpec:
        shape = tuple(dim if type(dim) is int else str(dim) for dim in x.shape)
        example = tuple(dim if type(dim) is int else op.example(dim) or _GUESS for dim in x.shape)
        return TensorSpec(f"x{index}", x.dtype, shape, example, enforced=tuple(range(x.rank)))

    interface = Interface({"tensors": list(starmap(spec, enumerate(sources)))})
    try:
        captured = capture(call, training=False, interface=interface, eval_only=True)
    except ExportError as error:
        raise Inexpressible(getattr(error, "obstacle", "it cannot be traced").rstrip(".")) from error
    sizes = captured.sizes
    # An axis that has to equal a fixed one is no loss: the node would fail at any other size too.
    required = {dim for fixed, dim in sizes.required if type(fixed) is int}
    if sizes.specialised.keys() - required or sizes.tied or sizes.assumed:
        raise Inexpressible("it needs a dynamic size as a plain number")
    return captured.tape


def _adopt(op: Builder, run: tape.Tape, sources: list[Value]) -> None:
    """Put a tape in the model's terms. Every trace has the same names for its own symbols."""
    symbols: dict[Any, Any] = {}
    for traced, source in zip(run.inputs, sources):
        for own, outer in zip(traced.shape or (), source.shape):
            symbols.setdefault(own, outer)

    def adopted(dim: Any) -> Any:
        if not isinstance(dim, sympy.Basic):
            return dim
        for symbol in dim.free_symbols - symbols.keys():
            symbols[symbol] = sympy.Dummy(**symbol.assumptions0)
        return dim.xreplace({symbol: symbols[symbol] for symbol in dim.free_symbols})

    for value in {*run.inputs, *_values_of(run.root)}:
        value.shape, value.expr = value.shape and tuple(map(adopted, value.shape)), adopted(value.expr)
    for step in tape.flat_steps(run.root.steps):
        step.path, step.line = op.path, ""


def _values_of(root: ModuleCall) -> list[Var]:
    trees = [(step.args, step.kwargs, step.result) for step in tape.flat_steps(root.steps)]
    if leaves(trees, tape.Body):
        raise Inexpressible("it has control flow")
    return leaves((trees, root.result), Var)
