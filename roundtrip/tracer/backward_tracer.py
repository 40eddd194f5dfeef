"""Traces a function that runs in the backward pass, as a `Body` that reads nothing but its inputs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from roundtrip.ir.functions import WITH_BACKWARD
from roundtrip.ir.graph import Tree, leaves
from roundtrip.ir.tape import Body, ModuleCall, Step, Var, flat_steps
from roundtrip.tracer.control.joining import Unjoinable
from roundtrip.tracer.control.paths import explore
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.proxy import TracedNumber, TracedTensor
from roundtrip.tracer.tape_comparison import fingerprint
from roundtrip.tracer.tracer import CallFrame, Tracer
from roundtrip.tracer.undo import on_exit, override, undoes


class BackwardTracer(Tracer):
    """It has a history of its own, since the forward pass never sees what the backward pass does."""

    def __init__(self, outer: Tracer) -> None:
        equal, decide = outer.sizes.equal, outer.sizes.decide
        super().__init__(outer.result_types, outer.names, outer.device)
        self.sizes.equal, self.sizes.decide = equal, decide
        self.outer, self.autocasts, self.is_in_function = outer, outer.autocasts, True
        self.call_record = replace(outer.frame.call, arguments={}, steps=[], result=None)
        # The inputs of the body. Each but the gradients stands for a value of the forward pass.
        self.gradients: list[Var] = []
        self.saved: dict[Var, Var] = {}
        self.kept: dict[Var, Var] = {}
        self._captured: dict[Var, Var] = {}

    def gradient(self, output: Var) -> Any:
        self.gradients.append(Var(output.dtype, output.shape))
        return self.proxy_for(self.gradients[-1])

    def receive(self, item: Any, is_saved: bool = False) -> Any:
        """With a new input in place of each tensor and symbolic size."""
        if isinstance(item, torch.Tensor | TracedNumber):
            return self.proxy_for(self._input(self.outer.value(item), self.saved if is_saved else self.kept))
        if type(item) not in (tuple, list, dict, torch.Size):
            return item
        old = list(item.values() if type(item) is dict else item)
        new = [self.receive(part, is_saved) for part in old]
        if all(a is b for a, b in zip(old, new)):
            return item
        return dict(zip(item, new)) if type(item) is dict else type(item)(new)

    def value(self, item: Any) -> Var:
        return item.value if getattr(item, "tracer", None) is self else self._capture(self.outer.value(item))

    def borrowed(self, tree: Tree, source: FrameType) -> dict[Any, Var | None]:
        found, lenders = super().borrowed(tree, source), self.outer.frame.lenders
        return {
            key: x or (self._capture(lenders[key]) if key in lenders else None) for key, x in found.items()
        }

    def escaped(self, tensor: TracedTensor) -> torch.Tensor:
        if self.frames:
            raise self.refusal("it calls a module, or code that cannot be traced", "")
        return super().escaped(tensor)

    def _capture(self, value: Var) -> Var:
        if value not in self._captured:
            self._captured[value] = self._input(value, self.kept)
        return self._captured[value]

    def _input(self, value: Var, table: dict[Var, Var]) -> Var:
        table[inner := Var(value.dtype, value.shape, value.expr)] = value
        return inner

    @undoes
    def run(self, function: Callable[[], Any], keeps_both_sides: bool = False) -> None:
        """Call it in an extension, where tracing is off. Whatever goes wrong is raised."""
        outer, call = self.outer, self.call_record
        self.frames = [CallFrame(call, outer.frame.module, call.steps, torch_state.autocast_depth())]
        on_exit(self.frames.clear)
        override(self.sizes, "decide", self.numbers.decide)
        override(outer, "refused", None)
        override(outer, "reads_grad_mode", False)
        # The backward pass runs after the model's `autocast` regions have closed.
        for device in {"cpu", self.device.type}:
            if torch_state.autocast_dtype(device):
                on_exit(partial(torch.set_autocast_enabled, device, True))
                torch.set_autocast_enabled(device, False)
        try:
            # A graph holds only the changes of grad mode from the one that its module was entered in.
            with torch.set_grad_enabled(bool(call.state.grad)), self:
                if keeps_both_sides:
                    function = partial(explore, self, {"sizes", "values"}, function, (), {})
                call.result = self.tree(function())
            if outer.reads_grad_mode:
                raise self.refusal("it asks whether gradients are on", "")
        finally:
            outer.numbers.forced_in |= self.numbers.forced_in
            outer.numbers.mentioned |= self.numbers.mentioned
            outer.reads_sizes |= self.reads_sizes
            if refusal := self.refused or outer.refused:
                raise refusal

    def drop_unread(self) -> None:
        """A loaded model should not hold on to a tensor that its backward pass has no use for."""
        read = set(leaves(self.call_record.result, Var))
        _gather_reads(self.call_record.steps, read)
        self.saved = {inner: value for inner, value in self.saved.items() if inner in read}
        self.kept = {inner: value for inner, value in self.kept.items() if inner in read}

    def as_body(self) -> Body:
        inputs = (*self.gradients, *self.saved, *self.kept)
        return Body(inputs, self.call_record.steps, self.call_record.result)


# It gives a tracer its inputs, and returns the function to trace.
Prepare = Callable[[BackwardTracer], Callable[[], Any]]


def trace_backward(tracer: Tracer, prepare: Prepare, reachable: list[Any]) -> BackwardTracer:
    """What it does to the `reachable` objects is undone, and must not affect its next call."""
    state = ModelState(nn.Module(), objects=reachable)
    try:
        first = _with_branches(tracer, prepare, state.restore)
        if state.changes():
            both = first, _with_branches(tracer, prepare, lambda: None)
            ours, theirs = (fingerprint(each.call_record, tracer.sizes) for each in both)
            if ours != theirs:
                raise tracer.make_refusal("each call depends on what the last one left in Python", "")
    finally:
        state.restore()
    first.drop_unread()
    return first


def _with_branches(tracer: Tracer, prepare: Prepare, rewind: Callable[[], None]) -> BackwardTracer:
    first, second = BackwardTracer(tracer), BackwardTracer(tracer)
    try:
        first.run(prepare(first))
    except Exception:
        # The side that was guessed may lead to a `raise`, as in an assertion.
        if not first.numbers.guesses:
            raise
    if not first.numbers.places():
        return first
    rewind()
    with suppress(Unjoinable):
        second.run(prepare(second), keeps_both_sides=True)
        first = second
    for refusal in first.numbers.guesses.values():
        raise refusal
    for guard in first.numbers.guards:
        tracer.specialise([guard.condition], "has a `backward` that branches on it")
    return first


def record_backward(
    tracer: Tracer, inner: BackwardTracer | None, inputs: Any, outputs: Any, marks: dict[str, Any]
) -> tuple[Any, ...]:
    """Add the call of `with_backward`, and return proxies for its results."""
    given, made = tracer.tree((list(inputs), list(outputs)))
    keywords = ({"saved": [*inner.saved.values()], "kept": [*inner.kept.values()]} if inner else {}) | marks
    keywords = {name: item for name, item in keywords.items() if item}
    results = tuple(Var(x.dtype, x.shape, base=x) for x in made)
    step = tracer.add(WITH_BACKWARD, (inner and inner.as_body(), given, made), keywords, results)
    for value in results:
        value.step = step
    return tuple(map(tracer.proxy_for, results))


def _gather_reads(steps: list[Step | ModuleCall], read: set[Var]) -> None:
    """It also removes the steps that compute numbers which nothing reads."""
    kept: list[Step | ModuleCall] = []
    for step in reversed(list(flat_steps(steps))):
        if type(step.result) is not Var or step.result.shape is not None or step.result in read:
            kept.append(step)
            read.update(leaves((step.args, step.kwargs, step.borrowed), Var))
            for body in leaves(step.args, Body):
                read.update(leaves(body.output, Var))
                _gather_reads(body.steps, read)
    steps[:] = reversed(kept)
