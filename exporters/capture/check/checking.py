"""The check at `save`. The model runs once in each case, and the loaded model and the tape have to follow it.

They first replay its calls, which takes no arithmetic. Only where the calls differ are the numbers compared.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import nn

from roundtrip import closeness
from roundtrip.errors import RoundtripWarning
from roundtrip.exporters.capture import Captured, internals
from roundtrip.exporters.capture.check.call_log import STOP, CallLog, Endless, Entry, Replay, spelt
from roundtrip.exporters.capture.check.real_run import RealRun
from roundtrip.exporters.capture.check.samples import VALUES, Values, other_sizes, sample, sizes_of_one
from roundtrip.exporters.capture.frames import call_model, last_own_line
from roundtrip.exporters.capture.gradients import altering_hook
from roundtrip.exporters.capture.inputs import split_example
from roundtrip.exporters.capture.model_state import ModelState
from roundtrip.exporters.capture.objects import flattened, from_tree, with_tensors
from roundtrip.exporters.capture.parameters import as_call
from roundtrip.exporters.capture.sizes import evaluate
from roundtrip.exporters.capture.tracer import Refusal, module_name
from roundtrip.exporters.capture.undo import undoes
from roundtrip.exporters.capture.unwrapping import originals_of, set_mode, to_eval
from roundtrip.exporters.interpreter import Interpreter
from roundtrip.exporters.tape import Step, Value, flat_steps
from roundtrip.program.build import build
from roundtrip.program.classes import recipe_of
from roundtrip.program.graph import Tree, leaves, map_tree

Hints = dict[sympy.Symbol, int]

# A model that changes its own attributes is called this many times in a row.
_REPEATS = 5


class CheckFailed(Refusal):
    """The model and what would be saved of it differ. `training` is the mode that they differ in."""

    training = False


@dataclass(frozen=True)
class Case:
    sizes: Hints
    training: bool
    grad: bool
    # Whether the model goes to train mode and back first, which empties caches.
    after_training: bool = False
    values: Values = "fresh"
    calls: int = 1
    # Whether inputs that could be one tensor are.
    shares_inputs: bool = False


@dataclass
class Outcome:
    log: CallLog
    error: BaseException | None = None
    output: Tree = None
    # By name: the output's tensors, and the weights and inputs that have changed. Each has its term.
    tensors: dict[str, torch.Tensor] | None = None
    terms: dict[str, tuple[int, int]] | None = None
    is_stateful: bool = False


class _WrongShape(Exception):
    pass


def check(captured: Captured) -> None:
    if not any(spec.wrappers for spec in captured.inputs.specs):
        _Check(captured).run()


class _Check:
    def __init__(self, captured: Captured) -> None:
        self.captured, self.model = captured, captured.subject.model
        shapes = [x.shape or () for x in captured.tape.inputs]
        symbols = (
            s for shape in shapes for dim in shape for s in sorted(getattr(dim, "free_symbols", ()), key=str)
        )
        self.example = {symbol: captured.sizes.hints[symbol] for symbol in symbols}
        self.limit = 100_000 + 50 * sum(1 for _ in flat_steps(captured.tape.root.steps))
        self.loaded = build(captured.program)
        self.terms: dict[Any, int] = {}
        self.reads_addresses = False
        # Whether repeated calls have been tried, for each mode.
        self.repeated: set[bool] = set()

    @cached_property
    def loaded_state(self) -> ModelState:
        return ModelState(self.loaded)

    def run(self) -> None:
        assert self.captured.program.interface is not None
        trains = self.captured.program.interface.training
        first = Case(self.example, training=False, grad=False)
        if error := self._try(first, VALUES):
            return self._cannot_run(error)
        later = Case(self.example, training=False, grad=True, after_training=trains)
        others = self._cover(later, other_sizes(self.example), self.example)
        if not others:
            self._try(later, VALUES)
        base = min([*others, self.example], key=self._cost)
        ones = self._cover(first, sizes_of_one(self.example), base)
        examples = self.captured.inputs.tensors
        if self.reads_addresses or len(set(map(id, examples))) < len(examples):
            self._try(replace(first, sizes=base, shares_inputs=True), VALUES)
        if trains:
            self._train(sorted([*ones, *others, self.example], key=self._cost), others)

    def _train(self, working: list[Hints], others: list[Hints]) -> None:
        """At the smallest sizes that it runs at, and at others too if train mode has code of its own."""
        sizes = next(
            (s for s in working if not self._try(Case(s, training=True, grad=True), VALUES[:2])), None
        )
        if sizes is not None:
            scopes = (scope for _, scope in self.captured.program.root.walk() if scope.blueprint)
            if any(form.training for scope in scopes for form in scope.blueprint.forms):  # type: ignore[union-attr]
                for other in (other for other in others[:1] or [self.example] if other != sizes):
                    self._try(Case(other, training=True, grad=True), VALUES[:2])
            self._try(Case(sizes, training=True, grad=False), VALUES[:2])

    def _cover(self, case: Case, changes: Iterator[Hints], base: Hints) -> list[Hints]:
        """Try changes of size until each axis has had one. Returns the sizes that the model ran at."""
        covered: set[sympy.Symbol] = set()
        tried, working = [base], []
        for change in changes:
            sizes = self._in_step(base | change)
            if change.keys() <= covered or sizes is None or sizes in tried:
                continue
            tried.append(sizes)
            is_float = all(spec.dtype.is_floating_point for spec in self.captured.inputs.specs)
            if not self._try(replace(case, sizes=sizes), ("fresh",) if is_float else ("fresh", "ones")):
                covered |= change.keys()
                working.append(sizes)
        return working

    def _in_step(self, sizes: Hints) -> Hints | None:
        """With the relations that the example has, such as a mask as long as the cache and the tokens."""
        known = self.captured.sizes
        gaps = [c.lhs - c.rhs for c in known.assumed] + [a - b for a, b in known.equal.items()]
        for gap in (sympy.expand(sympy.sympify(gap).xreplace(known.settled)) for gap in gaps):
            symbols = sorted(gap.free_symbols, key=lambda symbol: -self.example.get(symbol, 0))
            is_linear = symbols and gap.free_symbols <= sizes.keys() and gap.is_polynomial()
            if is_linear and abs(slope := gap.coeff(symbols[0])) == 1:
                sizes = sizes | {symbols[0]: sizes[symbols[0]] - int(slope) * evaluate(gap, sizes)}
        holds = all(evaluate(c.xreplace(known.settled), sizes) is not False for c in known.assumed)
        return sizes if holds and all(size > 0 for size in sizes.values()) else None

    def _shapes(self, sizes: Hints) -> list[tuple[int, ...]]:
        shapes = (x.shape or () for x in self.captured.tape.inputs)
        return [tuple(dim if type(dim) is int else evaluate(dim, sizes) for dim in shape) for shape in shapes]

    def _cost(self, sizes: Hints) -> int:
        return sum(torch.Size(shape).numel() for shape in self._shapes(sizes))

    def _try(self, case: Case, choices: tuple[Values, ...]) -> BaseException | None:
        """Compare on the first of these values that the model runs on. If there are none, returns why."""
        errors = []
        for values in choices:
            case = replace(case, values=values)
            real = self._run_model(case, short=True)
            if real.error and real.log.has_skipped and case.sizes == self.example:
                real = self._run_model(case, short=False)
            if real.error is None:
                self._compare(case, real)
                if real.is_stateful and case.training not in self.repeated:
                    self.repeated.add(case.training)
                    self._try(replace(case, calls=_REPEATS), (values,))
                return None
            errors.append(real.error)
            if isinstance(real.error, Endless):
                break
        return errors[:2][-1]

    def _compare(self, case: Case, real: Outcome) -> None:
        self.reads_addresses |= real.log.reads_addresses
        has_tape = not case.training and case.calls == 1 and not (case.grad and self.captured.is_for_no_grad)
        if case.training and case.grad:
            self._check_hooks(case)
        for run in [self._run_loaded, self._run_tape][: 1 + has_tape]:
            replay = run(case, real.log)
            if _is_identical(real, replay, with_state=run == self._run_loaded):
                continue
            ours = run(case, real.log.has_skipped)
            # Rounding can grow in a short run, whose channels are all alike.
            if real.log.has_skipped and self._difference(case, real, ours, run):
                real, ours = self._run_model(case, short=False), run(case, False)
            if real.error is None and (difference := self._difference(case, real, ours, run)):
                raise self._refusal(case, *difference)

    def _difference(self, case: Case, real: Outcome, ours: Outcome, run: Any) -> tuple[str, str] | None:
        """What differs, and the line to blame."""
        if isinstance(ours.error, _WrongShape):
            return ours.error.args[0], ours.error.args[1]
        assert real.terms is not None and real.tensors is not None
        live = real.log.ancestors(term for pair in real.terms.values() for term in pair)
        entry = next(
            (e for term, e in real.log.entries.items() if term in live and term not in ours.log.entries), None
        )
        line, calls = (entry.line, _contrast(entry, real.log, ours.log)) if entry else ("", "")
        if ours.error or ours.terms is None or ours.tensors is None:
            reason = str(ours.error).partition("\n")[0].rstrip(".")
            return f"the saved model fails there ({reason}){calls}", line
        if real.log.was_seeded and not ours.log.was_seeded:
            draw = next(entry for entry in real.log.entries.values() if entry.draws)
            return "the model sets the seed of torch's generator", draw.line
        if repr(real.output) != repr(ours.output):
            return f"it returns {real.output!r:.120}, and the saved model {ours.output!r:.120}{calls}", line
        tolerance = closeness.default_tolerance(real.log.dtypes)
        is_loaded = run == self._run_loaded
        for name in real.tensors.keys() | ours.tensors.keys() if is_loaded else ours.tensors:
            a, b = (self._value(outcome, name, case) for outcome in (real, ours))
            if a is not None and b is not None and not _is_close(a, b, tolerance):
                return f"{name} has other values{calls}", line
        if not is_loaded:
            return None
        kept = ours.log.ancestors(term for pair in ours.terms.values() for term in pair)
        weights = {name for name, _ in self.model.named_parameters()} - self.captured.subject.settled.keys()
        for term, name in real.log.roots.items():
            if term in live and term not in kept and name in weights and not self.captured.switches_weights:
                return f"its result depends on `{name}`, and the saved model's does not", line
        if case.training and case.grad and (effects := _effects(real.log, live)) != _effects(ours.log, kept):
            theirs = _effects(ours.log, kept)
            effect = min((effects - theirs) or (theirs - effects))[0]
            line = next((e.line for e in real.log.entries.values() if effect in e.effects), line)
            return (
                f"only {'the model' if effects - theirs else 'the saved model'} has a call that {effect}",
                line,
            )
        return None

    def _value(self, outcome: Outcome, name: str, case: Case) -> torch.Tensor | None:
        """A weight that one side has left alone still has the model's values."""
        assert outcome.tensors is not None
        if name in outcome.tensors:
            return outcome.tensors[name]
        return self.captured.subject.settled.get(name.strip("`"), self._weights.get(name.strip("`")))

    @cached_property
    def _weights(self) -> dict[str, torch.Tensor]:
        return dict([*self.model.named_parameters(), *self.model.named_buffers()])

    @undoes
    def _check_hooks(self, case: Case) -> None:
        RealRun(self.captured.subject.state)
        for name, weight in self.model.named_parameters():
            if altering_hook(weight):
                raise self._refusal(case, f"a hook changes the gradient of `{name}`", "")

    def _refusal(self, case: Case, difference: str, line: str) -> CheckFailed:
        specs = self.captured.inputs.specs
        inputs = ", ".join(
            f"`{spec.name}` {shape}" for spec, shape in zip(specs[:4], self._shapes(case.sizes))
        )
        mode = f"{'train' if case.training else 'eval'} mode, with gradients {'on' if case.grad else 'off'}"
        again = f", within {case.calls} calls" if case.calls > 1 else ""
        advice = "Make that code depend only on its inputs, its weights and buffers, and `self.training`."
        if case.training:
            advice += "\nOnly training is affected. With `training=False`, eval mode is saved alone."
        elif case.sizes != self.example:
            advice += "\nIf it is a matter of size, fix the axes at the example's with `shapes`."
        obstacle = f"the saved model would differ from it in {mode}, on {inputs}{again}: {difference}"
        refusal = CheckFailed(module_name("", self.model), obstacle, line, advice)
        refusal.training = case.training
        return refusal

    def _cannot_run(self, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        examples = self.captured.inputs.tensors
        if examples and not any(x.is_meta for x in examples) and not isinstance(error, Warning | Endless):
            advice = "Pass an example that the model runs on, or `check=False` if it cannot run here."
            subject = module_name("", self.model)
            raise Refusal(
                subject, f"it fails on the example. {reason}", last_own_line(error), advice
            ) from error
        is_known = (type(m).__module__.startswith(("torch.", "roundtrip.")) for m in self.model.modules())
        if not recipe_of(type(self.model)) and not all(is_known):
            message = (
                f"the file is unchecked, since the model fails on made-up inputs ({reason}). Pass an example."
            )
            warnings.warn(message, RoundtripWarning, stacklevel=2)

    def _inputs(self, case: Case, call: int) -> list[torch.Tensor]:
        inputs, generator = self.captured.inputs, torch.Generator().manual_seed(call)
        examples: list[Any] = inputs.tensors or [None] * len(inputs.specs)
        made: dict[Any, torch.Tensor] = {}
        keys = []
        for position, (example, spec, shape) in enumerate(
            zip(examples, inputs.specs, self._shapes(case.sizes))
        ):
            keys.append((shape, spec.dtype) if case.shares_inputs else position)
            device = self.captured.device if example is None or example.is_meta else example.device
            x = sample(example, shape, spec.dtype, case.values, generator).to(device)
            trains = case.training and case.grad and x.is_floating_point()
            made.setdefault(keys[-1], x.requires_grad_().clone() if trains else x)
        return [made[key] for key in keys]

    def _run_model(self, case: Case, short: bool) -> Outcome:
        def call(inputs: list[torch.Tensor]) -> Any:
            args, kwargs = as_call(self.model, self.captured.inputs.filled(inputs))
            return self.model(*args, **kwargs)

        return self._run(self.model, self.captured.subject.state, call, case, short)

    def _run_loaded(self, case: Case, how: CallLog | bool) -> Outcome:
        def call(inputs: list[torch.Tensor]) -> Any:
            args, kwargs = as_call(self.loaded, replace(self.captured.inputs, objects=None).filled(inputs))
            return self.loaded(*args, **kwargs)

        return self._run(self.loaded, self.loaded_state, call, case, how)

    def _run_tape(self, case: Case, how: CallLog | bool) -> Outcome:
        def call(inputs: list[torch.Tensor]) -> Any:
            audit = _Audit(self.captured.sizes.hints_at(case.sizes))
            return from_tree(audit.run(self.captured.tape, inputs), lambda leaf: leaf)

        return self._run(None, self.loaded_state, call, replace(case, grad=False), how)

    @undoes
    def _run(
        self,
        model: nn.Module | None,
        state: ModelState,
        call: Callable[..., Any],
        case: Case,
        how: CallLog | bool,
    ) -> Outcome:
        """`how` is the log to replay, or else whether to make a short run."""
        shared = state, self.captured.subject.names, self.terms, self.limit * case.calls
        log = Replay(*shared, how) if isinstance(how, CallLog) else CallLog(*shared, how)
        outcome, outputs, named = Outcome(log), [], {}
        # Nothing runs backward, so nothing has to be kept for that.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(case.grad),
            forgetting,
            _no_autocast(self.captured.device),
        ):
            log.saved_tensor_hooks = internals.saved_tensor_hooks()
            calls = [self._inputs(case, index) for index in range(case.calls)]
            for index, inputs in enumerate(calls):
                for spec, x in zip(self.captured.inputs.specs, inputs):
                    log.add_input(x, f"{spec.name} {index}")
                    named[f"the input `{spec.name}`"] = x
            try:
                with log:
                    call_model(_enter_mode, model, case)
                    log.trains = case.training and case.grad
                    before = len(state.changes(("training",)))
                    outputs = [flattened(call_model(call, inputs), lambda x: x) for inputs in calls]
            except (Exception, SystemExit) as error:
                outcome.error = error
                return outcome
        outcome.is_stateful = len(state.changes(("training",))) > before or log.generators.may_have_drawn()
        outcome.output = map_tree(_described, outputs[0] if case.calls == 1 else outputs)
        results = {f"result {at}": x for at, x in enumerate(leaves(outputs, torch.Tensor))}
        if model is not None:
            now = dict([*model.named_parameters(), *model.named_buffers()])
            named |= {f"`{name}`": now[name] for name in self._weights if name in now}
            start = self.captured.subject.names
            results |= {
                name: x
                for name, x in named.items()
                if log.is_written(x) or (name[0] == "`" and id(x) not in start)
            }
        outcome.terms = {name: log.state_of(x) for name, x in results.items()}
        outcome.tensors = {name: log.current(x).detach() for name, x in results.items()}
        return outcome


class _Audit(Interpreter):
    """The graph relies on the shapes that the tracer has worked out, so hold those against the real ones."""

    def __init__(self, hints: Hints) -> None:
        super().__init__()
        self._hints, self._sizes = hints, dict[Any, Any]()

    def bind(self, step: Step, pattern: Tree, result: Any) -> None:
        super().bind(step, pattern, result)
        if (
            type(pattern) is Value
            and isinstance(result, torch.Tensor)
            and len(pattern.shape or ()) == result.ndim
        ):
            shape = tuple(map(self._size, pattern.shape or ()))
            if any(size not in (None, real) for size, real in zip(shape, result.shape)):
                expected = ", ".join("?" if size is None else str(size) for size in shape)
                message = f"`{step.target}` gives {tuple(result.shape)}, and the file expects ({expected})"
                raise _WrongShape(message, step.line)

    def _size(self, dim: Any) -> int | None:
        if type(dim) is not int and dim not in self._sizes:
            self._sizes[dim] = evaluate(dim, self._hints)
        return dim if type(dim) is int else self._sizes[dim]


def _enter_mode(model: nn.Module | None, case: Case) -> None:
    if model is not None:
        to_eval(model)
        for training in [True, False] * case.after_training + [True] * case.training:
            set_mode(model, training)


def _no_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type if internals.autocast_dtype(device.type) else "cpu", enabled=False)


def _described(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')} {tuple(leaf.shape)}"
    return float(f"{leaf:.4g}") if type(leaf) is float else leaf


def _is_identical(real: Outcome, replay: Outcome, with_state: bool) -> bool:
    if replay.terms is None or real.terms is None or real.log.was_seeded:
        return False
    terms = real.terms if with_state else {name: real.terms.get(name) for name in replay.terms}
    hooks = [sum("hook" in e.name for e in side.log.entries.values()) for side in (real, replay)]
    is_same = (terms, repr(real.output), real.log.draws.count) == (
        replay.terms,
        repr(replay.output),
        replay.log.draws.count,
    )
    return is_same and hooks[0] == hooks[1]


def _is_close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if torch.equal(a, b) or not closeness.is_inexact(a):
        return torch.equal(a, b)
    return closeness.error_by_value(a, b) <= tolerance or closeness.error_of_largest(a, b) <= tolerance / 10


def _effects(log: CallLog, live: set[int]) -> set[tuple[str, str]]:
    """What happens to gradients on the way to the results. A stop is given with each weight before it."""
    found = {
        (x, term) for term, e in log.entries.items() if term in live or "hook" in e.name for x in e.effects
    }
    stopped = log.ancestors(term for effect, term in found if effect == STOP) & log.roots.keys()
    return {(effect, "") for effect, _ in found} | {(STOP, log.roots[term]) for term in stopped}


def _contrast(entry: Entry, real: CallLog, ours: CallLog) -> str:
    other = next((e for term, e in ours.entries.items() if term not in real.entries), None)
    instead = (
        f"makes {spelt(other)}"
        if other and spelt(other) != spelt(entry)
        else "does not make it on the same tensors"
    )
    return f". The first call that differs is {spelt(entry)}, where the saved model {instead}"


@undoes
def runs_on(model: nn.Module, example: Any) -> bool:
    """Whether the model itself runs on an example, in eval mode."""
    with torch.inference_mode(False), torch.no_grad(), RealRun(ModelState(model, *originals_of(model))):
        try:
            to_eval(model)
            args, kwargs = split_example(with_tensors(example, torch.clone))
            model(*args, **kwargs)
        except (Exception, SystemExit):
            return False
    return True


@undoes
def settle_weights(captured: Captured) -> None:
    """Where the model's `eval()` changes weights, give the Program and the tape the values that it leaves."""
    if not captured.switches_weights:
        return
    subject, run = captured.subject, RealRun(captured.subject.state)
    trained = {id(weight) for weight in subject.model.parameters() if weight.requires_grad}
    with torch.inference_mode(False), run:
        set_mode(subject.model, False)
    new: dict[int, torch.Tensor] = {}
    for path, scope in subject.scopes.items():
        for tensors in (scope.parameters, scope.buffers):
            for name, old in tensors.items():
                now = run.current(getattr(subject.modules[path], name, None))
                if isinstance(old, nn.Parameter) and (
                    now is not old or now.requires_grad != (id(old) in trained)
                ):
                    now = nn.Parameter(now.detach(), now.requires_grad)
                if old is not None and now is not old:
                    tensors[name] = subject.settled[subject.names[id(old)]] = new.setdefault(id(old), now)
    for value in leaves([(s.args, s.kwargs) for s in flat_steps(captured.tape.root.steps)], Value):
        value.tensor = new.get(id(value.tensor), value.tensor)
