"""`capture`: traces a model in each mode, and retraces it until no more axes are specialised."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import sympy
import torch
from torch import nn

from roundtrip.codegen.classes import recipe_of
from roundtrip.errors import ExportError
from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import Interface, Program, join
from roundtrip.ir.tape import ModuleCall, Step, Tape, Var, is_fixed
from roundtrip.tracer import branches
from roundtrip.tracer.attribute_state import AttributeState
from roundtrip.tracer.branches import TraceAt, confirm_guesses
from roundtrip.tracer.builtin_patches import shadow
from roundtrip.tracer.carried_state import (
    as_unknown,
    carried_state,
    check_repeats,
    emptied_caches,
    left_by,
    state_refusal,
)
from roundtrip.tracer.inputs import Dtypes, Inputs, Shapes, candidates
from roundtrip.tracer.introspection.frames import Place, raised_on_purpose
from roundtrip.tracer.mode_reads import watch_mode
from roundtrip.tracer.model_state import StateChange
from roundtrip.tracer.patches.gradients import refuse_gradient_hooks
from roundtrip.tracer.run import Mode, Preset, Run
from roundtrip.tracer.shapes import KernelError
from roundtrip.tracer.shapes.inference import ResultTypes
from roundtrip.tracer.symbolic_numbers import DTYPES
from roundtrip.tracer.symbolic_sizes import ControlPlan, Retrace, Specialisation, SymbolicSizes, position_of
from roundtrip.tracer.tape_comparison import fingerprint, first_difference
from roundtrip.tracer.to_program.class_specs import build_class_specs
from roundtrip.tracer.to_program.interface import NotDynamic, output_specs, settled_inputs
from roundtrip.tracer.to_program.wrapped_models import Wrapped, fixed_axes, named_inputs
from roundtrip.tracer.traced_model import TracedModel, as_module
from roundtrip.tracer.tracer import Refusal
from roundtrip.tracer.train_eval import Modes, trace_switches
from roundtrip.tracer.undo import LOCK, redirect, undoes

ONLY_TRAINING = (
    "Only training is affected. With `training=False`, eval mode is saved exactly, "
    "and this module raises in train mode."
)


@dataclass
class Captured:
    program: Program
    # The run that the graph is made from, and the others. The last is in train mode, if that is kept
    # and was not inferred.
    tape: Tape
    others: list[ModuleCall]
    # A sentence for each axis that the model's code has specialised.
    specialised: list[str]
    # Each module, by the path that the tape knows it under.
    modules: dict[str, nn.Module]
    # The other arguments of `build_class_specs`, which an edit calls again.
    dropped: set[Step]
    modes: Modes
    # Whether custom code asked for any tensor's size.
    reads_sizes: bool
    # What it takes to run the model for real.
    traced: TracedModel
    inputs: Inputs
    sizes: SymbolicSizes
    device: torch.device
    # Whether the model's `eval()` would change its weights, and whether the tape is only for `no_grad`.
    switches_weights: bool
    is_for_no_grad: bool
    # Whether this call's train mode is kept.
    trains: bool
    # The plain attributes that it assigns.
    left: dict[Any, StateChange]
    # The model's other calls. They share this Program, and no ONNX graph is made from their tapes.
    further: list["Captured"] = field(default_factory=list)
    is_graph: bool = True

    @property
    def has_folded_sizes(self) -> bool:
        """Whether the code may have read an input's fixed size, which is now a literal on the tapes."""
        is_enforced = any(
            type((s.shape or ())[axis]) is int for s in self.inputs.specs for axis in s.enforced
        )
        return self.reads_sizes and is_enforced and not self.sizes.keeps_fixed


def capture(
    model: nn.Module | Callable[..., Any],
    examples: Sequence[Any] = (),
    shapes: Shapes | None = None,
    dtypes: Dtypes | None = None,
    training: bool | None = None,
    interface: Interface | None = None,
    eval_only: bool = False,
    keep_sizes: bool = False,
    keep_control_flow: bool = True,
    method: str = "forward",
    carried: Sequence[AttributeState] = (),
    left_by_others: Mapping[Any, StateChange] = {},
    infer_training: bool = False,
) -> Captured:
    """With no examples or shapes, a loaded model is traced on its own signature, or on `interface`.

    The Program holds the model's own tensors. With `training=False`, a module whose train mode cannot
    be kept is saved for eval mode alone; the default is what the model was loaded with, or else True.
    With `eval_only`, train mode is not tried. With `keep_sizes`, arithmetic on fixed sizes stays on the tapes
    and in the Program, if the model's code takes proxies for them. Without `keep_control_flow`, an axis is
    specialised wherever the model's code branches on it or loops over it. `carried` is the state in plain
    attributes that is to become buffers, and `left_by_others` what the model's other calls assign.
    With `infer_training`, train mode gets no tape if it can differ from eval mode only inside stock layers.
    """
    failures: list[Refusal] = []
    tried = {}
    with LOCK:
        module = as_module(model)
        known = interface or (interface_of(module) if method == "forward" else None)
        wrapped = None if known or method != "forward" else Wrapped.inside(module)
        if wrapped and not examples and shapes is None:
            known = wrapped.as_taken_by(module)

        def attempt(inputs: Inputs, keeps_fixed: bool = False) -> Captured:
            kept = known or (wrapped.shared() if wrapped else Interface({}))
            kept = replace(kept, keeps_sizes=_has_no_folded_sizes(module, known))
            options = (
                kept.training if training is None else training,
                eval_only,
                keeps_fixed,
                keep_control_flow,
                left_by_others,
                infer_training,
            )
            traced = TracedModel(module, method, carried)
            return _Capture(traced, inputs, kept, *options).best().finish(wrapped)

        for inputs in candidates(module, known, examples, shapes, dtypes, failures, method):
            if keep_sizes and any(type(dim) is int for spec in inputs.specs for dim in spec.shape or ()):
                # Whatever goes wrong here is reported, if it is a fault, by the trace with plain numbers.
                with suppress(Exception):
                    found = attempt(inputs, keeps_fixed=True)
                    if not any(map(is_fixed, found.tape.outputs)):
                        return found
            try:
                return attempt(inputs)
            except NotDynamic:
                # It may stay dynamic where axes of one name are equal, which the loaded model then checks.
                if (equal := inputs.with_named_axes_tied()) is None:
                    raise
                return attempt(equal)
            except Refusal as refusal:
                # Shapes alone do not say which inputs are tokens.
                tokens = {inputs.specs[position].name: torch.int64 for position in refusal.indices}
                given = {} if dtypes is None else dtypes
                if not (examples or known) and isinstance(given, Mapping) and tokens.keys() - given.keys():
                    typed = tokens | dict(given)
                    return capture(
                        module,
                        examples,
                        shapes,
                        typed,
                        training,
                        None,
                        eval_only,
                        keep_sizes,
                        keep_control_flow,
                        method,
                        carried,
                        left_by_others,
                        infer_training,
                    )
                if not examples and not failures:
                    tried = {spec.name: spec.example for spec in inputs.specs}
                failures.append(refusal)
                if refusal.__cause__ is None:
                    break  # No other size would help.
    if tried and failures[0].input_error is not None:
        failures[0].advice = f"Pass an example: these sizes were only guessed, {tried}."
    raise failures[0]


def _has_no_folded_sizes(model: nn.Module, known: Interface | None) -> bool:
    """Whether no part of a model comes from a file in which sizes were folded into literals."""
    inner = [found for module in model.modules() if (found := interface_of(module))]
    if known is None and not inner:
        return not any(recipe_of(type(module)) for module in model.modules())
    return all(found.keeps_sizes for found in inner) if inner else bool(known and known.keeps_sizes)


@undoes
def capture_switches(traced: TracedModel) -> list[ModuleCall]:
    """What the model's overridden `train` methods do to weights."""
    if not traced.own_train:
        return []
    run = Run(traced, ResultTypes(SymbolicSizes({})), Mode(False), _device(traced.model, None))
    run.enter_mode(set())
    return trace_switches(run)


@dataclass(eq=False)
class _Capture:
    traced: TracedModel
    inputs: Inputs
    known: Interface
    must_train: bool
    skips_training: bool
    keeps_fixed: bool
    keeps_control_flow: bool
    left_by_others: Mapping[Any, StateChange]
    # It turns False once a run has used the mode.
    infers_training: bool

    def __post_init__(self) -> None:
        self.device = _device(self.traced.model, self.inputs)
        self.namespaces: dict[tuple[int, str], dict[str, Any]] = {}
        self.exporting = self.reads_is_exporting = self.branches_on_inputs_grad = False
        self.eval_only: set[str] = set()
        self.guessed_true: set[Place] = set()
        self.emptied: tuple[Preset, ...] = ()
        self.runs: list[Run] = []
        self.switches: list[ModuleCall] = []
        self.state: dict[Var, Var] = {}
        self.dropped: set[Step] = set()

    def best(self) -> "_Capture":
        """Trace the model's usual code, or its code for `is_exporting()` if that keeps more axes dynamic."""
        try:
            self._trace_until_settled()
            if not self.reads_is_exporting or not any(why.by_branch for why in self._specialisations()):
                return self
            failure = None
        except Refusal as refusal:
            if not self.reads_is_exporting:
                raise
            failure = refusal
        other = replace(self)
        other.exporting, other.namespaces = True, dict(self.namespaces)
        try:
            other._trace_until_settled()
        except Refusal:
            if failure:
                raise failure from failure.__cause__
            return self
        return other if failure or len(other._specialisations()) < len(self._specialisations()) else self

    def _specialisations(self) -> list[Specialisation]:
        return list(self.runs[0].tracer.sizes.specialised.values())

    def _afresh(self) -> ResultTypes:
        plan = ControlPlan(self.keeps_control_flow)
        return ResultTypes(SymbolicSizes(self.inputs.dims()[1], self.keeps_fixed, plan))

    def _trace_until_settled(self) -> None:
        result_types = self._afresh()
        while True:
            namespaces = len(self.namespaces)
            self.runs, self.dropped = [], set()
            result_types.sizes.assumed = {}
            try:
                is_done = self._trace_eval(result_types) and self._trace_training(result_types)
                # A guard from inside `min` or `max` is not needed once those are shadowed.
                if is_done and not (len(self.namespaces) > namespaces and self.runs[0].tracer.numbers.guards):
                    return
            except Retrace:
                pass
            except Refusal as refusal:
                if len(self.namespaces) == namespaces and not _specialise_after(refusal, result_types.sizes):
                    raise
            if len(self.namespaces) > namespaces:
                # A size that was forced to a number may stay dynamic, now that `len` and `int` are shadowed.
                result_types = self._afresh()

    def _trace_eval(self, result_types: ResultTypes) -> bool:
        """Like the methods below, it returns False if the model has to be traced again."""
        try:
            if not self._trace_mode(result_types, Mode(False, presets=self.emptied)):
                return False
        except Refusal as refusal:
            if self.emptied and refusal.input_error is not None:
                # Eval mode cannot do without what training replaces, so that is no cache.
                raise state_refusal(
                    self.traced, [change for change, _ in self.emptied], refusal.line
                ) from None
            raise
        before = len(result_types.sizes.settled)
        self.state = carried_state(self.runs[0])
        return len(result_types.sizes.settled) == before

    def _trace_training(self, result_types: ResultTypes) -> bool:
        count, before = len(self.runs), set(result_types.sizes.settled)
        while not self.skips_training:
            try:
                refuse_gradient_hooks(self.traced)
                if self._are_modes_alike():
                    break
                self.switches = capture_switches(self.traced)
                if not self._trace_mode(result_types, Mode(True)):
                    return False
                if not self.emptied and (emptied := emptied_caches(self.runs[0], self.runs[-1])):
                    self.emptied = tuple(emptied)
                    return False
                self._confirm_apart(result_types)
                return True
            except Refusal as refusal:
                del self.runs[count:]
                self.infers_training = False
                if self.must_train:
                    if refusal.paths:
                        # Eval mode has run on these inputs, so they are not to blame.
                        refusal.advice, refusal.input_error = f"{refusal.advice}\n{ONLY_TRAINING}", None
                    raise
                open_paths = [path for path in refusal.paths if path not in self.eval_only]
                self.eval_only.update(open_paths[-1:])
                if open_paths:
                    continue
                break
        self.switches = []
        self._confirm_apart(result_types)
        return set(result_types.sizes.settled) == before

    def _are_modes_alike(self) -> bool:
        """Whether the run in eval mode stands for train mode too."""
        run = self.runs[0]
        # Training changes weights, and finds attributes as another call has left them.
        has_state = run.final or run.changed_weights or run.tracer.numbers.switches or self.traced.own_train
        if has_state or run.tracer.numbers.guesses or run.tracer.sizes.plan.wanted or self.skips_training:
            self.infers_training = False
        return self.infers_training

    def _trace_mode(self, result_types: ResultTypes, mode: Mode) -> bool:
        """With gradients on, and off too if the code asks. A run without them goes before the other."""
        namespaces = len(self.namespaces)
        self.runs.append(run := self._run(result_types, mode))
        if self.keeps_fixed and len(self.namespaces) > namespaces:
            return False
        if not self._settle(result_types, run):
            return False
        if not run.tracer.reads_grad_mode:
            return True
        sizes = result_types.sizes
        if refusal := run.tracer.if_inputs_differ:
            probe = self._probe(result_types.at(sizes.fork()), replace(mode, inputs_require_grad=True))
            if fingerprint(probe.root, sizes) != fingerprint(run.root, sizes):
                if self.branches_on_inputs_grad:
                    raise refusal
                self.branches_on_inputs_grad = True
                raise Retrace
        other = self._run(result_types, replace(mode, grad=False))
        self.runs.insert(-1, other)
        if not self._settle(result_types, other):
            return False
        if fingerprint(other.root, sizes, grad=False) == fingerprint(run.root, sizes, grad=False):
            self.runs.remove(other)
            self.dropped.update(run.tracer.grad_checks)
        return True

    def _settle(self, result_types: ResultTypes, run: Run) -> bool:
        if any(each.is_outdated() for each in self.runs):
            return False
        before = set(result_types.sizes.settled)
        self.dropped |= branches.settle(run, self._prober(result_types, run.mode))
        return set(result_types.sizes.settled) == before

    def _run(self, result_types: ResultTypes, mode: Mode, repeat: bool = True) -> Run:
        run, counters, failure, has_drawn = self._attempt(result_types, mode, repeat)
        numbers = run.tracer.numbers
        self.namespaces |= numbers.forced_in
        if has_drawn:
            self._find_draws(result_types.at(result_types.sizes.fork()), mode)
        if failure is None:
            if not run.is_outdated():
                self.dropped |= confirm_guesses(run, self._prober(result_types, mode))
                self._confirm_unread(result_types, run, counters)
            return run
        untried = [place for place in numbers.guesses if place not in self.guessed_true]
        if not untried or not raised_on_purpose(failure.__cause__):
            # An unintended error may also be caused by a wrong guess.
            raise numbers.guesses[untried[-1]] if untried and failure.__cause__ else failure
        # The side that was guessed leads to a `raise`, as in an assertion.
        self.guessed_true.add(untried[-1])
        return self._run(result_types, mode, repeat)

    def _confirm_apart(self, result_types: ResultTypes) -> None:
        """No run may depend on an attribute that only another mode or another call assigns."""
        left = {**self.left_by_others, **left_by(self.runs)}
        for run in self.runs:
            self._confirm_unread(result_types, run, [c for key, c in left.items() if key not in run.final])

    def _confirm_unread(self, result_types: ResultTypes, run: Run, changes: list[StateChange]) -> None:
        """Two calls do not show that `if self.step < 3` matters, so trace with such attributes symbolic."""
        if not changes:
            return
        sizes, line = result_types.sizes, ""
        mode = replace(run.mode, presets=(*run.mode.presets, *map(as_unknown, changes)))
        try:
            probe = self._run(result_types.at(sizes.fork()), mode, repeat=False)
            if fingerprint(probe.root, sizes) == fingerprint(run.root, sizes):
                return
            line = first_difference(run.root, probe.root, sizes)
        except Refusal as refusal:
            line = refusal.line
        raise state_refusal(self.traced, changes, line)

    def _start(self, result_types: ResultTypes, mode: Mode) -> Run:
        run = Run(self.traced, result_types, mode, self.device)
        run.tracer.numbers.guessed_true = self.guessed_true
        run.tracer.branches_on_inputs_grad = self.branches_on_inputs_grad
        for (_, name), namespace in self.namespaces.items():
            shadow(namespace, {name})
        # Libraries keep paths for torch's own exporter, and ask whether to take them.
        redirect(torch.compiler, "is_exporting", self._is_exporting)
        redirect(torch.compiler, "is_compiling", self._is_exporting)
        run.enter_mode(self.eval_only)
        if self.infers_training:
            run.tracer.on_mode_use = partial(setattr, self, "infers_training", False)
            watch_mode(run)
        return run

    @undoes
    def _attempt(
        self, result_types: ResultTypes, mode: Mode, repeat: bool
    ) -> tuple[Run, list[StateChange], Refusal | None, bool]:
        """The run, the counters that it moves, why it failed, and whether it may have drawn outside torch."""
        run, counters, failure = self._start(result_types, mode), [], None
        try:
            run.initial = run.changes()
            run.trace(self.inputs.proxies)
            if repeat and not run.is_outdated():
                counters = check_repeats(run, self.inputs)
        except Refusal as refusal:
            failure = refusal
        return run, counters, failure, run.generators.may_have_drawn()

    @undoes
    def _probe(self, result_types: ResultTypes, mode: Mode) -> Run:
        run = self._start(result_types, mode)
        run.trace(self.inputs.proxies)
        return run

    @undoes
    def _find_draws(self, result_types: ResultTypes, mode: Mode) -> None:
        self._start(result_types, mode).find_draws(self.inputs.proxies)

    def _prober(self, result_types: ResultTypes, mode: Mode) -> TraceAt:
        return lambda sizes: self._probe(result_types.at(sizes), mode)

    def _is_exporting(self) -> bool:
        self.reads_is_exporting = True
        return self.exporting

    def finish(self, wrapped: Wrapped | None) -> Captured:
        first, last, program = self.runs[0], self.runs[-1], self.traced.program
        sizes = first.tracer.sizes
        reads_sizes = any(run.tracer.reads_sizes for run in self.runs)
        arrivals = wrapped.arrivals(first.root, first.inputs) if wrapped else {}
        specs, specialised = settled_inputs(self.inputs, sizes, reads_sizes, fixed_axes(arrivals))
        modes = Modes(
            last.kept if last.mode.training else [], first.kept, self.switches, self._are_modes_alike()
        )
        roots = [run.root for run in self.runs]
        build_class_specs(self.traced, roots, self.dropped, modes)
        sizes.equal = first.equal
        self._tidy(first)
        specs = named_inputs(arrivals, self.inputs.specs, specs)
        result = first.root.result
        outputs = output_specs(result, first.inputs, specs, self.known)
        outputs = wrapped.named_outputs(first.root, outputs) if wrapped else outputs
        if not outputs and not any(type(leaf) in DTYPES for leaf in leaves(result, object)):
            raise ExportError("cannot save a model that returns no tensor and no number.")
        trains = modes.are_alike or (last.mode.training and not self.eval_only)
        inputs = self.inputs.with_specs(specs)
        program.interface = replace(self.known, inputs=inputs.trees, outputs=tuple(outputs), training=trains)
        tape = Tape(first.root, first.inputs, leaves(result, Var), sizes.hints, self.state)
        tape.broadcast = sizes.broadcast_symbols()
        return Captured(
            *(program, tape, roots[1:], specialised, self.traced.modules, self.dropped, modes, reads_sizes),
            *(self.traced, inputs, sizes, self.device, first.has_switched_weights, not first.mode.grad),
            trains,
            left_by(self.runs),
        )

    def _tidy(self, run: Run) -> None:
        """Put the tape's sizes in their simplest terms, and name its constants as the Program does."""
        sizes, names = run.tracer.sizes, dict(self.traced.names)
        for path, spec in self.traced.specs.items():
            for name, tensor in spec.constants.items():
                names.setdefault(id(tensor), join(path, name))
        for value in run.tracer.real_values():
            value.name = names.get(id(value.tensor), "")
        for value in (*run.inputs, *run.tracer.history.values()) if sizes.equal or sizes.settled else ():
            if value.shape is None:
                value.expr = sizes.simplify(value.expr)
            else:
                value.shape = tuple(map(sizes.simplify, value.shape))


def _specialise_after(refusal: Refusal, sizes: SymbolicSizes) -> bool:
    """Code that fails by accident may only need plain sizes. Specialise more axes, if any are left."""
    cause = refusal.__cause__
    if sizes.plan.unroll_all():
        return True
    if cause is None or isinstance(cause, KernelError) or raised_on_purpose(cause):
        return False
    dynamic = sizes.axes_of(sympy.Tuple(*sizes.hints))
    # The batch goes last.
    chosen = {symbol for symbol in dynamic if position_of(symbol)[1] > 0} or dynamic
    sizes.specialise(
        sympy.Tuple(*chosen), Specialisation(f"the code at {refusal.line} fails on a symbolic size")
    )
    return bool(chosen)


def _device(model: nn.Module, inputs: Inputs | None) -> torch.device:
    """Where the weights are, or else the example."""
    tensors = chain(model.parameters(), model.buffers(), inputs.tensors if inputs else ())
    device = next((tensor.device for tensor in tensors), None)
    return torch.device("cpu") if device is None or device.type == "meta" else device
