"""Which module each value belongs to, and how it reaches the others that read it."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from roundtrip.codegen.names import identifier
from roundtrip.errors import ExportError
from roundtrip.exporters.capture.subject import Subject
from roundtrip.exporters.tape import Body, Call, Step, Value, root_of
from roundtrip.program.graph import Attr, Tree, leaves
from roundtrip.program.scope import Scope


class _InStockLayer(Exception):
    """A tensor has to cross the boundary of a call of this scope, which is taken for a stock layer."""


@dataclass(eq=False)
class Visit:
    """One call of a module, and the values that cross its boundary other than as arguments and results."""

    call: Call
    scope: Scope
    caller: Visit | None
    stock: bool
    known: set[Value] = field(default_factory=set)
    extra_inputs: list[Value] = field(default_factory=list)
    extra_outputs: list[Value] = field(default_factory=list)
    # What its caller passes, by parameter, once its scope's blueprint is made.
    passed: dict[str, Tree] = field(default_factory=dict)


class Scoping:
    def __init__(self, subject: Subject, roots: list[Call], dropped: set[Step], switches: list[Call]) -> None:
        """`switches` are calls of `train`."""
        self.subject, self.dropped = subject, dropped
        self._custom = {
            subject.scopes[call.path] for root in roots for call in calls_in(root) if not call.stock
        }
        while True:
            try:
                return self._visit_all(roots, switches)
            except _InStockLayer as crossing:
                # A hook hands a tensor out of this layer, or into it, so it needs a `forward` that does too.
                self._custom.add(crossing.args[0])

    def _visit_all(self, roots: list[Call], switches: list[Call]) -> None:
        self.visits: dict[Call, Visit] = {}
        self._home: dict[Value, Visit] = {}
        # Steps that give numbers are kept only if something reads them.
        self.needed: set[Step] = set()
        self.attrs: dict[tuple[Scope, Value], Attr] = {}
        for scope in self.subject.scopes.values():
            scope.constants = {}
        for root in roots:
            self._visit(root, None)
        for call in switches:
            self._visit(call, None, is_forward=False)

    def _visit(self, call: Call, caller: Visit | None, is_forward: bool = True) -> None:
        scope = self.subject.scopes[call.path]
        visit = self.visits[call] = Visit(call, scope, caller, is_forward and scope not in self._custom)
        visit.known |= set(leaves(call.arguments, Value))
        self._steps(call.steps, visit)
        self._need_all(visit, call.result)

    def _steps(self, steps: list[Step | Call], visit: Visit) -> None:
        for step in steps:
            if isinstance(step, Call):
                self._need_all(visit, (step.arguments, step.borrowed))
                self._visit(step, visit)
            elif not is_number(step) and step not in self.dropped:
                self._need_all(visit, (step.args, step.kwargs, step.borrowed))
                self._check_write(step)
            for value in leaves(step.result, Value):
                visit.known.add(value)
                self._home.setdefault(value, visit)

    def _need_all(self, visit: Visit, tree: Tree) -> None:
        for leaf in () if visit.stock else leaves(tree, object):
            if type(leaf) is Body:
                visit.known |= set(leaf.inputs)
                self._steps(leaf.steps, visit)
                self._need_all(visit, leaf.output)
            elif type(leaf) is Value:
                self._need(visit, leaf)

    def _need(self, visit: Visit, value: Value) -> None:
        step = value.step
        if step is not None and is_number(step) and step not in self.needed and value in self._home:
            self.needed.add(step)
            self._need_all(self._home[value], step.args)
        if value in visit.known:
            return
        if value.tensor is not None and (attr := self._attr(visit, value)):
            self.attrs[visit.scope, value] = attr
            return
        visit.known.add(value)
        inner = self._home.get(value)
        while inner is not None and inner.caller is not visit:
            inner = inner.caller
        source = inner or visit.caller
        if source and source.stock and source.scope.layer == "Sequential":
            raise _InStockLayer(source.scope)
        if source is None or source.stock:
            stock = source or visit
            raise ExportError(
                f"cannot save `{stock.call.path or 'the model'}`: modules inside this {stock.scope.layer} "
                "share a tensor other than as an argument or a result.\n"
                f"  {step.line if step else visit.call.line}\n"
                "Pass it as an argument, or call those modules from a `forward` of your own."
            )
        (inner.extra_outputs if inner else visit.extra_inputs).append(value)
        self._need(source, value)

    def _attr(self, visit: Visit, value: Value) -> Attr | None:
        tensor, constants = value.tensor, visit.scope.constants
        assert tensor is not None
        if value.name and id(tensor) in self.subject.names:
            path = self.subject.below(visit.scope).get(id(tensor))
            return None if path is None else Attr(path)
        module = self.subject.modules[visit.call.path]
        name = next((name for name, item in vars(module).items() if item is tensor), None)
        # One that is made anew in each call, from numpy perhaps, is still one constant.
        name = name or next((name for name, item in constants.items() if _alike(item, tensor)), None)
        name = name or identifier("constant", {*dir(module), *constants})
        value.tensor = constants.setdefault(name, tensor)
        return Attr(name)

    def _check_write(self, step: Step) -> None:
        root = root_of(step.writes) if step.writes else None
        if root is None or root.tensor is None or root.name:
            return
        if not any(item is root.tensor for m in self.subject.modules.values() for item in vars(m).values()):
            raise ExportError(
                f"cannot save `{step.path or 'the model'}`: it writes into a tensor that comes from outside "
                f"torch's functions or outside the model.\n  {step.line}\n"
                "Make it with `torch.zeros` or `torch.tensor`, or `clone` it first."
            )


def is_number(step: Step) -> bool:
    return type(step.result) is Value and step.result.shape is None


def calls_in(call: Call) -> list[Call]:
    found, stack = [], list[Step | Call]([call])
    while stack:
        step = stack.pop()
        if isinstance(step, Call):
            found.append(step)
            stack += step.steps
        else:
            stack += [inner for body in leaves(step.args, Body) for inner in body.steps]
    return found


def _alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    comparable = (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device) and not a.is_meta
    return a is b or (comparable and not a.requires_grad and not b.requires_grad and torch.equal(a, b))
