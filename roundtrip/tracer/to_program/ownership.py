"""Which module each value belongs to, and how it reaches the others that read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.ir.graph import Attr, Tree, leaves
from roundtrip.ir.layers import MODULE_STATE
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ModuleSpec
from roundtrip.ir.tape import Body, ModuleCall, Step, Var, root_of
from roundtrip.tracer.traced_model import TracedModel


class _InStockLayer(Exception):
    """A tensor has to cross the boundary of a call of this module, so it cannot be a stock layer."""


@dataclass(eq=False)
class Visit:
    """One call of a module, and the values that cross its boundary other than as arguments and results."""

    call: ModuleCall
    spec: ModuleSpec
    caller: Visit | None
    stock: bool
    known: set[Var] = field(default_factory=set)
    extra_inputs: list[Var] = field(default_factory=list)
    extra_outputs: list[Var] = field(default_factory=list)
    # The modules that it calls or passes on, and does not hold.
    extra_modules: list[ModuleSpec] = field(default_factory=list)
    # What its caller passes, by parameter, once its module's class spec is built.
    passed: dict[str, Tree] = field(default_factory=dict)


class Ownership:
    def __init__(
        self, traced: TracedModel, roots: list[ModuleCall], dropped: set[Step], switches: list[ModuleCall]
    ) -> None:
        """`switches` are calls of `train`."""
        self.traced, self.dropped = traced, dropped
        self._custom = {
            traced.specs[call.path]
            for root in roots
            for call in calls_in(root)
            if not call.stock and call.method == "forward"
        }
        while True:
            try:
                return self._visit_all(roots, switches)
            except _InStockLayer as crossing:
                # A hook hands a tensor out of this layer, or into it, so it needs a `forward` that does too.
                self._custom.add(crossing.args[0])

    def _visit_all(self, roots: list[ModuleCall], switches: list[ModuleCall]) -> None:
        self.visits: dict[ModuleCall, Visit] = {}
        self._home: dict[Var, Visit] = {}
        # Steps that give numbers are kept only if something reads them.
        self.needed: set[Step] = set()
        self.attrs: dict[tuple[ModuleSpec, Var], Attr] = {}
        for spec in self.traced.specs.values():
            spec.constants = {}
        for root in roots:
            self._visit(root, None, root.method == "forward")
        for call in switches:
            self._visit(call, None, is_forward=False)

    def _visit(self, call: ModuleCall, caller: Visit | None, is_forward: bool = True) -> None:
        spec = self.traced.specs[call.path]
        visit = self.visits[call] = Visit(call, spec, caller, is_forward and spec not in self._custom)
        visit.known |= set(leaves(call.arguments, Var))
        self._steps(call.steps, visit)
        self._need_all(visit, call.result)

    def _steps(self, steps: list[Step | ModuleCall], visit: Visit) -> None:
        for step in steps:
            if isinstance(step, ModuleCall):
                self._need_all(visit, (step.arguments, step.borrowed))
                self._need_module(visit, self.traced.specs[step.path])
                self._visit(step, visit)
            elif not is_number(step) and step not in self.dropped:
                self._need_all(visit, (step.args, step.kwargs, step.borrowed))
                self._check_write(step)
            for value in leaves(step.result, Var):
                visit.known.add(value)
                self._home.setdefault(value, visit)

    def _need_all(self, visit: Visit, tree: Tree) -> None:
        for leaf in () if visit.stock else leaves(tree, object):
            if type(leaf) is Body:
                visit.known |= set(leaf.inputs)
                self._steps(leaf.steps, visit)
                self._need_all(visit, leaf.output)
            elif type(leaf) is Var:
                self._need(visit, leaf)

    def _need_module(self, visit: Visit, spec: ModuleSpec) -> None:
        if visit.caller and id(spec) not in self.traced.below(visit.spec) and spec not in visit.extra_modules:
            visit.extra_modules.append(spec)
            self._need_module(visit.caller, spec)

    def _need(self, visit: Visit, value: Var) -> None:
        step = value.step
        if step is not None and is_number(step) and step not in self.needed and value in self._home:
            self.needed.add(step)
            self._need_all(self._home[value], step.args)
        if value in visit.known:
            return
        if value.tensor is not None and (attr := self._attr(visit, value)):
            self.attrs[visit.spec, value] = attr
            return
        visit.known.add(value)
        inner = self._home.get(value)
        while inner is not None and inner.caller is not visit:
            inner = inner.caller
        source = inner or visit.caller
        if source and source.stock and source.spec.layer == "Sequential":
            raise _InStockLayer(source.spec)
        if source is None or source.stock:
            stock = source or visit
            raise ExportError(
                f"cannot save `{stock.call.path or 'the model'}`: modules inside this {stock.spec.layer} "
                "share a tensor other than as an argument or a result.\n"
                f"  {step.line if step else visit.call.line}\n"
                "Pass it as an argument, or call those modules from a `forward` of your own."
            )
        (inner.extra_outputs if inner else visit.extra_inputs).append(value)
        self._need(source, value)

    def _attr(self, visit: Visit, value: Var) -> Attr | None:
        tensor, constants = value.tensor, visit.spec.constants
        assert tensor is not None
        if value.name and id(tensor) in self.traced.names:
            path = self.traced.below(visit.spec).get(id(tensor))
            return None if path is None else Attr(path)
        module = self.traced.modules[visit.call.path]
        name = next((name for name, item in vars(module).items() if item is tensor), None)
        # One that is made anew in each call, from numpy perhaps, is still one constant.
        name = name or next((name for name, item in constants.items() if self._alike(item, tensor)), None)
        name = name or identifier("constant", {*dir(module), *constants})
        value.tensor = constants.setdefault(name, tensor)
        return Attr(name)

    @cached_property
    def tensor_parameters(self) -> set[tuple[ModuleSpec, str]]:
        """The parameters that get a tensor or a size in some call, each after its module."""
        return {
            (visit.spec, name)
            for visit in self.visits.values()
            for name, tree in visit.call.arguments.items()
            if leaves(tree, Var)
        }

    @cached_property
    def _held(self) -> set[int]:
        """The tensors in attributes, and the buffers of the layers that a plain list or dict holds."""
        attributes = [
            item
            for m in self.traced.modules.values()
            for name, item in vars(m).items()
            if name not in MODULE_STATE
        ]
        tensors = [item for item in attributes if isinstance(item, torch.Tensor)]
        return set(map(id, [*tensors, *(x for m in leaves(attributes, nn.Module) for x in m.buffers())]))

    def _alike(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        return a is b or (_has_same_values(a, b) and self._held.isdisjoint((id(a), id(b))))

    def _check_write(self, step: Step) -> None:
        root = root_of(step.writes) if step.writes else None
        if root is None or root.tensor is None or root.name:
            return
        if id(root.tensor) not in self._held:
            raise ExportError(
                f"cannot save `{step.path or 'the model'}`: it writes into a tensor that comes from outside "
                f"torch's functions or outside the model.\n  {step.line}\n"
                "Make it with `torch.zeros` or `torch.tensor`, or `clone` it first."
            )


def is_number(step: Step) -> bool:
    return type(step.result) is Var and step.result.shape is None


def calls_in(call: ModuleCall) -> list[ModuleCall]:
    found, stack = [], list[Step | ModuleCall]([call])
    while stack:
        step = stack.pop()
        if isinstance(step, ModuleCall):
            found.append(step)
            stack += step.steps
        else:
            stack += [inner for body in leaves(step.args, Body) for inner in body.steps]
    return found


def _has_same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    comparable = (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device) and not a.is_meta
    return comparable and not a.requires_grad and not b.requires_grad and torch.equal(a, b)
