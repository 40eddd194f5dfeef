"""Tracing a model in both modes, again and again until its free axes stand."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.exporters.capture import branches, patches
from roundtrip.exporters.capture.blueprints import draw_blueprints
from roundtrip.exporters.capture.frames import Place, raised_on_purpose
from roundtrip.exporters.capture.inputs import Dtypes, Inputs, Shapes, candidates
from roundtrip.exporters.capture.kernels import Kernels
from roundtrip.exporters.capture.run import CHECK_INPUTS, Run
from roundtrip.exporters.capture.shadows import keeping_sizes_free
from roundtrip.exporters.capture.shapes import KernelError
from roundtrip.exporters.capture.signature import output_specs, settled_inputs
from roundtrip.exporters.capture.sizes import Pin, Sizes, position_of
from roundtrip.exporters.capture.stateful import check_repeats
from roundtrip.exporters.capture.subject import Subject, as_module
from roundtrip.exporters.capture.tracer import Refusal
from roundtrip.exporters.capture.turning import TraceAt, confirm_guesses
from roundtrip.exporters.tape import Call, Step, Tape, Value
from roundtrip.program.graph import leaves
from roundtrip.program.interface import interface_of
from roundtrip.program.scope import Interface, Program, join


@dataclass
class Captured:
    program: Program
    # The run in eval mode, and the one in train mode if there is one.
    tape: Tape
    training: Call | None
    # A sentence for each axis that the model's code has pinned.
    pinned: list[str]
    # Each module, by the path that the tape knows it under.
    modules: dict[str, nn.Module]
    # What `draw_blueprints` was given beside the runs, for drawing them again after an edit.
    dropped: set[Step]
    kept_eval: list[str]
    # Whether custom code asked for any tensor's size.
    reads_sizes: bool


def capture(
    model: nn.Module | Callable[..., Any],
    examples: Sequence[Any] = (),
    shapes: Shapes | None = None,
    dtypes: Dtypes | None = None,
    training: bool | None = None,
    interface: Interface | None = None,
) -> Captured:
    """With no examples or shapes, a loaded model is traced on its own signature, or on `interface`.

    The Program holds the model's own tensors. With `training=False`, a module whose train mode cannot
    be kept is saved for eval mode alone; the default is what the model was loaded with, or else True.
    """
    module = as_module(model)
    known = interface or interface_of(module)
    failures: list[Refusal] = []
    tried = {}
    with patches.LOCK:
        for inputs in candidates(module, known, examples, shapes, dtypes, failures):
            try:
                return _Capture(Subject(module), inputs, known or Interface({}), training).best().finish()
            except Refusal as refusal:
                # Shapes alone do not say which inputs are tokens.
                tokens = {inputs.specs[position].name: torch.int64 for position in refusal.indices}
                given = {} if dtypes is None else dtypes
                if not (examples or known) and isinstance(given, Mapping) and tokens.keys() - given.keys():
                    return capture(module, examples, shapes, tokens | dict(given), training)
                if not examples and not failures:
                    tried = {spec.name: spec.example for spec in inputs.specs}
                failures.append(refusal)
                if refusal.__cause__ is None:
                    break  # No other size would help.
    if tried:
        advice = f"Pass an example: these sizes were only guessed, {tried}."
        failures[0].args = (str(failures[0]).replace(CHECK_INPUTS, advice),)
    raise failures[0]


class _Capture:
    def __init__(self, subject: Subject, inputs: Inputs, known: Interface, training: bool | None) -> None:
        self.subject, self.inputs = subject, inputs
        self.known = known
        self.must_train = self.known.training if training is None else training
        self.namespaces: dict[tuple[int, str], dict[str, Any]] = {}
        self.exporting = self.was_asked = False
        self.eval_only: set[str] = set()
        self.holding: set[Place] = set()
        self.runs: list[Run] = []
        self.dropped: set[Step] = set()

    def best(self) -> "_Capture":
        """The model's plain path if that keeps its axes free, and else its path for exporters."""
        try:
            self._trace_until_settled()
            if not self.was_asked or not any(pin.by_branch for pin in self._pins()):
                return self
            failure = None
        except Refusal as refusal:
            if not self.was_asked:
                raise
            failure = refusal
        other = _Capture(self.subject, self.inputs, self.known, self.must_train)
        other.exporting, other.namespaces = True, dict(self.namespaces)
        try:
            other._trace_until_settled()
        except Refusal:
            if failure:
                raise failure from failure.__cause__
            return self
        return other if failure or len(other._pins()) < len(self._pins()) else self

    def _pins(self) -> list[Pin]:
        return list(self.runs[0].tracer.sizes.pins.values())

    def _trace_until_settled(self) -> None:
        kernels = Kernels(Sizes(self.inputs.dims()[1]))
        while True:
            namespaces = len(self.namespaces)
            self.runs, self.dropped = [], set()
            kernels.sizes.assumed = {}
            try:
                if self._trace_mode(kernels, False) and self._trace_mode(kernels, True):
                    return
            except Refusal as refusal:
                if len(self.namespaces) == namespaces and not _pinned_for(refusal, kernels.sizes):
                    raise
            if len(self.namespaces) > namespaces:
                # A size that was forced to a number may stay free, now that `len` and `int` are shadowed.
                kernels = Kernels(Sizes(self.inputs.dims()[1]))

    def _trace_mode(self, kernels: Kernels, training: bool) -> bool:
        """Returns whether the runs so far stand."""
        sizes = kernels.sizes
        before = set(sizes.settled)
        run = self._run_training(kernels) if training else self._run(kernels, False)
        if run is None:
            return set(sizes.settled) == before
        self.runs.append(run)
        if any(each.is_outdated() for each in self.runs):
            return False
        before = set(sizes.settled)
        self.dropped |= branches.settle(run, self._prober(kernels, training))
        return set(sizes.settled) == before

    def _run_training(self, kernels: Kernels) -> Run | None:
        while True:
            try:
                return self._run(kernels, True)
            except Refusal as refusal:
                if self.must_train:
                    error = Refusal(
                        f"{refusal}\nOnly training is affected. With `training=False`, "
                        "eval mode is saved exactly, and this module raises in train mode."
                    )
                    error.paths, error.line = refusal.paths, refusal.line
                    raise error from refusal.__cause__
                if not (open_paths := [path for path in refusal.paths if path not in self.eval_only]):
                    return None
                self.eval_only.add(open_paths[-1])

    def _run(self, kernels: Kernels, training: bool, probing: bool = False) -> Run:
        run = Run(self.subject, kernels, training, self.eval_only if training else set())
        numbers = run.tracer.numbers
        numbers.holding = self.holding
        with ExitStack() as stack:
            stack.callback(run.twin.belongings.restore)
            for (_, name), namespace in self.namespaces.items():
                stack.enter_context(keeping_sizes_free(namespace, {name}))
            stack.enter_context(patches.telling_if_exporting(self._is_exporting))
            if probing:
                run.trace(self.inputs.stand_ins)
                return run
            try:
                before = run.twin.attributes()
                run.trace(self.inputs.stand_ins)
                if not run.is_outdated():
                    check_repeats(run, self.inputs, before)
                failure = None
            except Refusal as refusal:
                failure = refusal
            self.namespaces |= numbers.forced_in
        if failure is None:
            if not run.is_outdated():
                confirm_guesses(run, self._prober(kernels, training))
            return run
        untried = [place for place in numbers.guesses if place not in self.holding]
        if not untried or not raised_on_purpose(failure.__cause__):
            # An accident may come of a wrong guess too.
            raise numbers.guesses[untried[-1]] if untried and failure.__cause__ else failure
        # The side that was guessed leads to a `raise`, as in an assertion.
        self.holding.add(untried[-1])
        return self._run(kernels, training)

    def _prober(self, kernels: Kernels, training: bool) -> TraceAt:
        return lambda sizes: self._run(kernels.at(sizes), training, probing=True)

    def _is_exporting(self) -> bool:
        self.was_asked = True
        return self.exporting

    def finish(self) -> Captured:
        first, program = self.runs[0], self.subject.program
        sizes = first.tracer.sizes
        reads_sizes = any(run.tracer.reads_sizes for run in self.runs)
        specs, pinned = settled_inputs(self.inputs, sizes, reads_sizes)
        draw_blueprints(self.subject, [run.root for run in self.runs], self.dropped, self.runs[-1].kept_eval)
        sizes.equal = first.equal
        self._tidy(first)
        outputs = output_specs(first.root.result, first.inputs, specs, self.known)
        if not outputs:
            raise ExportError("cannot save a model that returns no tensor.")
        trains = len(self.runs) > 1 and not self.eval_only
        trees = self.inputs.with_specs(specs).trees
        program.interface = replace(self.known, inputs=trees, outputs=tuple(outputs), training=trains)
        tape = Tape(first.root, first.inputs, leaves(first.root.result, Value), sizes.hints)
        training = self.runs[1].root if self.runs[1:] else None
        kept_eval = self.runs[-1].kept_eval
        for run in self.runs:
            run.release()
        return Captured(
            program, tape, training, pinned, self.subject.modules, self.dropped, kept_eval, reads_sizes
        )

    def _tidy(self, run: Run) -> None:
        """Put the tape's sizes in their simplest terms, and name its constants as the Program does."""
        sizes, names = run.tracer.sizes, dict(self.subject.names)
        for path, scope in self.subject.scopes.items():
            for name, tensor in scope.constants.items():
                names.setdefault(id(tensor), join(path, name))
        for value in run.tracer.real_values():
            value.name = names.get(id(value.tensor), "")
        for value in (*run.inputs, *run.tracer.history.values()) if sizes.equal or sizes.settled else ():
            if value.shape is None:
                value.expr = sizes.simplify(value.expr)
            else:
                value.shape = tuple(map(sizes.simplify, value.shape))


def _pinned_for(refusal: Refusal, sizes: Sizes) -> bool:
    """Code that stumbles may only want plain numbers for sizes. Fix more axes, if any are left."""
    cause = refusal.__cause__
    if cause is None or isinstance(cause, KernelError) or raised_on_purpose(cause):
        return False
    free = sizes.axes_of(sympy.Tuple(*sizes.hints))
    # The batch goes last.
    chosen = {symbol for symbol in free if position_of(symbol)[1] > 0} or free
    sizes.pin(sympy.Tuple(*chosen), Pin(f"the code at {refusal.line} fails on a free size"))
    return bool(chosen)
