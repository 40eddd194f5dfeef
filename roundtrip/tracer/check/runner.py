"""Running one case under a log: on the user's model, on the loaded model or on the tape."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import sympy
import torch
from torch import nn

from roundtrip.codegen.build import build
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.interpreter import Interpreter
from roundtrip.ir.tape import Step, Var, flat_steps
from roundtrip.tracer import Captured
from roundtrip.tracer.check.call_log import CallLog, NeedsValues, Replay
from roundtrip.tracer.check.cases import CaseInputs, CheckCase
from roundtrip.tracer.check.gradients import gradients
from roundtrip.tracer.check.repeated_layers import LayerResults
from roundtrip.tracer.containers import flattened, from_tree
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.frames import call_model
from roundtrip.tracer.introspection.parameters import as_call
from roundtrip.tracer.introspection.unwrapping import set_mode, to_eval
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.rng import draw_privately
from roundtrip.tracer.symbolic_sizes import Hints, evaluate
from roundtrip.tracer.undo import undoes

Side = Literal["model", "loaded", "tape"]
_IGNORED = ("training", "_compiled_call_impl")


@dataclass
class Outcome:
    side: Side
    log: CallLog
    error: BaseException | None = None
    # What was returned, with a description for each tensor.
    structure: str = ""
    # By name: the results, and the weights and inputs that have changed.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    terms: dict[str, tuple[int, int]] = field(default_factory=dict)
    # Whether the next call might do something else.
    is_stateful: bool = False

    def live_terms(self) -> set[int]:
        return self.log.ancestors(term for pair in self.terms.values() for term in pair)


class WrongShape(Exception):
    """The tape has another shape for a result than torch gives. The arguments are a sentence and a line."""


class Runner:
    def __init__(self, captured: Captured, inputs: CaseInputs) -> None:
        self.captured, self.inputs = captured, inputs
        self.model, self.loaded = captured.traced.model, build(captured.program)
        self.weights = _weights_of(self.model)
        self._loaded_state = ModelState(self.loaded)
        self._limit = 100_000 + 50 * sum(1 for _ in flat_steps(captured.tape.root.steps))
        self._terms: dict[Any, int] = {}
        self._layer_results = LayerResults()

    @undoes
    def run(
        self, side: Side, case: CheckCase, *, short: bool = False, replaying: Outcome | None = None
    ) -> Outcome:
        state = self.captured.traced.state if side == "model" else self._loaded_state
        shared = state, self.captured.traced.names, self._terms, self._limit * case.calls
        log = Replay(*shared, replaying.log) if replaying else CallLog(*shared, short)
        draw_privately()
        if side == "model":
            self._layer_results = LayerResults()
        log.layer_results = None if case.backward or short else self._layer_results
        model = {"model": self.model, "loaded": self.loaded}.get(side)
        own = self.captured.device.type
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(case.grad and side != "tape"),
            torch.autocast(own if torch_state.autocast_dtype(own) else "cpu", enabled=False),
            # Where nothing runs backward, nothing has to be kept for that.
            nullcontext()
            if case.backward
            else torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing),
        ):
            log.saved_tensor_hooks = torch_state.saved_tensor_hooks()
            calls = self.inputs.tensors(case)
            for index, tensors in enumerate(calls):
                for spec, x in zip(self.inputs.specs, tensors):
                    log.add_input(x, f"{spec.name} {index}")
            try:
                with log:
                    call_model(_enter_mode, model, case)
                    log.trains, before = case.trains, side == "model" and _count_changes(state)
                    call = self._caller(model, case.sizes)
                    outputs = [flattened(call_model(call, tensors), lambda x: x) for tensors in calls]
                    given = {f"the input `{spec.name}`": x for spec, x in zip(self.inputs.specs, calls[-1])}
                    derived = (
                        gradients(leaves(outputs, torch.Tensor), self.weights | given)
                        if case.backward
                        else {}
                    )
            except (Exception, SystemExit, NeedsValues) as error:
                # torch 2.9's `checkpoint` leaves a generator suspended, which would later pop other hooks.
                traceback.clear_frames(error.__traceback__)
                return Outcome(side, log, error)
        results = {f"result {at}": x for at, x in enumerate(leaves(outputs, torch.Tensor))} | derived
        if model is not None:
            results |= {name: x for name, x in given.items() if log.is_written(x)}
            for name, x in _weights_of(model).items():
                if name in self.weights and (x is not self.weights[name] or log.is_written(x)):
                    results[name] = x
        return Outcome(
            side,
            log,
            structure=repr(map_tree(_described, outputs[0] if case.calls == 1 else outputs)),
            tensors={name: log.current(x).detach() for name, x in results.items()},
            terms={name: log.state_of(x) for name, x in results.items()},
            is_stateful=side == "model"
            and (_count_changes(state) > before or log.generators.may_have_drawn()),
        )

    def _caller(self, model: nn.Module | None, sizes: Hints) -> Callable[[list[torch.Tensor]], Any]:
        def call(tensors: list[torch.Tensor]) -> Any:
            if model is None:
                hints = self.captured.sizes.hints_at(sizes)
                # Sizes that a call needs to be equal can differ only where one is 1, and is broadcast.
                gaps = (evaluate(sympy.sympify(a - b), hints) for a, b in self.captured.sizes.required)
                audit = Interpreter() if any(gaps) else _ShapeChecker(hints)
                return from_tree(audit.run(self.captured.tape, tensors), lambda leaf: leaf)
            # A loaded model takes plain containers in place of the example's objects.
            inputs = (
                self.captured.inputs if model is self.model else replace(self.captured.inputs, objects=None)
            )
            args, kwargs = as_call(model, inputs.filled(tensors), method := self.captured.traced.method)
            return (model if method == "forward" else getattr(model, method))(*args, **kwargs)

        return call


class _ShapeChecker(Interpreter):
    """The graph relies on the shapes that the tracer has inferred, so compare those with the real ones."""

    def __init__(self, hints: Hints) -> None:
        super().__init__()
        self._hints, self._sizes = hints, dict[Any, Any]()

    def bind(self, step: Step, pattern: Tree, result: Any) -> None:
        super().bind(step, pattern, result)
        if type(pattern) is not Var or not isinstance(result, torch.Tensor):
            return
        # With no round, ONNX gives 0 for each size of a row that the file does not state.
        if step.target in ("loop", "scan") and result.shape[:1] == (0,):
            return
        shape = tuple(map(self._size, pattern.shape or ()))
        # After a bare `squeeze()` the rank may differ, which the graph allows for.
        if len(shape) == result.ndim and any(size not in (None, n) for size, n in zip(shape, result.shape)):
            expected = ", ".join("?" if size is None else str(size) for size in shape)
            message = f"`{step.target}` gives {tuple(result.shape)}, and the file expects ({expected})"
            raise WrongShape(message, step.line)

    def _size(self, dim: Any) -> int | None:
        if type(dim) is not int and dim not in self._sizes:
            self._sizes[dim] = evaluate(dim, self._hints)
        return dim if type(dim) is int else self._sizes[dim]


def _count_changes(state: ModelState) -> int:
    """A new list of the same tensors, as `[x.to(device) for x in self.tables]` gives, is no change."""
    changes = state.changes(_IGNORED).values()
    return sum(not x.new or [*map(id, x.old)] != [*map(id, x.new)] for x in changes)


def _weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {f"`{name}`": x for name, x in (*model.named_parameters(), *model.named_buffers())}


def _enter_mode(model: nn.Module | None, case: CheckCase) -> None:
    if model is not None:
        to_eval(model)
        for training in [True, False] * case.after_training + [True] * case.training:
            set_mode(model, training)


def _described(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')} {tuple(leaf.shape)}"
    return float(f"{leaf:.4g}") if type(leaf) is float else leaf
