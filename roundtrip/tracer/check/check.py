"""The check at `save`. The model runs once in each case, and the loaded model and the tape have to follow it.

They first replay its calls, which takes no arithmetic. Only where the calls differ are the numbers compared.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import sympy
import torch
from torch import nn

from roundtrip.errors import RoundtripWarning
from roundtrip.ir.dataflow import calls_opaque_node, graphs_of
from roundtrip.tracer import Captured
from roundtrip.tracer.check.call_log import Endless, NeedsValues
from roundtrip.tracer.check.cases import CaseInputs, CheckCase
from roundtrip.tracer.check.differences import Difference, difference, in_results, makes_same_calls
from roundtrip.tracer.check.gradients import custom_backwards
from roundtrip.tracer.check.real_run import RealRun
from roundtrip.tracer.check.runner import Outcome, Runner, Side
from roundtrip.tracer.check.samples import VALUES, Values, other_sizes, sizes_of_one
from roundtrip.tracer.containers import with_tensors
from roundtrip.tracer.inputs import split_example
from roundtrip.tracer.introspection.frames import last_own_line
from roundtrip.tracer.introspection.unwrapping import originals_of, to_eval
from roundtrip.tracer.model_state import ModelState, is_library
from roundtrip.tracer.patches.gradients import altering_hook
from roundtrip.tracer.rng import draw_privately
from roundtrip.tracer.symbolic_sizes import Hints
from roundtrip.tracer.tracer import Refusal, module_name
from roundtrip.tracer.undo import undoes

# A model that changes its own attributes is called this many times in a row.
_REPEATS = 5


class CheckFailed(Refusal):
    """The model and what would be saved of it differ. `training` is the mode that they differ in."""

    training = False


def check(captured: Captured) -> None:
    if calls_opaque_node(captured.program):
        _warn_unchecked(captured.traced.model, "the model has an opaque node, and cannot run.")
    # Only other tools' files take sequences, and nothing says how long to make one.
    elif not any(spec.wrappers for spec in captured.inputs.specs):
        for call in (captured, *captured.further):
            _Check(call).run()


def fails_in_training(captured: Captured) -> bool:
    """Whether the model itself runs in eval mode, and in train mode fails at every size that is tried."""
    inputs = CaseInputs(captured)
    runner, example = Runner(captured, inputs), inputs.example
    others = filter(None, (inputs.in_step(example | change) for change in other_sizes(example)))

    def runs(sizes: Hints, training: bool) -> bool:
        cases = (CheckCase(sizes, training, grad=training, values=values) for values in VALUES)
        return any(runner.run("model", case).error is None for case in cases)

    return runs(example, False) and not any(runs(sizes, True) for sizes in (example, *others))


class _Check:
    def __init__(self, captured: Captured) -> None:
        self.captured, self.model = captured, captured.traced.model
        self.inputs = CaseInputs(captured)
        self.runner = Runner(captured, self.inputs)
        self.reads_addresses = self.needs_values = self.has_hooks = False
        # The sizes at which the calls have differed, so that numbers had to be computed.
        self.computed: list[Hints] = []
        # The modes in which repeated calls have been tried.
        self.repeated: set[bool] = set()

    def run(self) -> None:
        trains, example = self.captured.trains, self.inputs.example
        first = CheckCase(example, training=False, grad=False)
        if error := self._try(first, VALUES):
            return self._cannot_run(error)
        later = CheckCase(example, training=False, grad=True, after_training=trains)
        if not (others := self._cover(later, other_sizes(example), example)):
            self._try(later, VALUES)
        smallest = min([*others, example], key=self.inputs.elements)
        ones = self._cover(first, sizes_of_one(example), smallest)
        given = self.captured.inputs.tensors
        if self.reads_addresses or len(set(map(id, given))) < len(given):
            self._try(replace(first, sizes=smallest, shares_inputs=True), VALUES)
        if trains:
            working = sorted([*ones, *others, example], key=self._cost)
            self._train(working, (others or [example])[0])
        # What a call leaves may be a size, or a table of that size.
        for training, other in product(sorted(self.repeated), others):
            self._try(replace(first, training=training, calls=3, between=other), VALUES[:1])

    def _cost(self, sizes: Hints) -> tuple[bool, int]:
        return sizes in self.computed, self.inputs.elements(sizes)

    def _train(self, working: list[Hints], other: Hints) -> None:
        """At the cheapest sizes that it runs at, and at others too if train mode has code of its own."""
        for sizes in working:
            if not self._try(case := CheckCase(sizes, training=True, grad=True), VALUES[:2]):
                self._check_hooks(case)
                self._check_gradients(case)
                specs = (spec for _, spec in self.captured.program.root.walk())
                if any(
                    g.training
                    for s in specs
                    if s.class_spec
                    for g in (*graphs_of(s), *s.class_spec.method_graphs)
                ):
                    self._try(replace(case, sizes=other, grad=False), VALUES[:2])
                return

    def _cover(self, case: CheckCase, changes: Iterator[Hints], base: Hints) -> list[Hints]:
        """Try changes of size until each axis has had one. Returns the sizes that the model ran at."""
        covered: set[sympy.Symbol] = set()
        tried, working = [base], []
        for change in changes:
            sizes = self.inputs.in_step(base | change)
            if change.keys() <= covered or sizes is None or sizes in tried:
                continue
            tried.append(sizes)
            if not self._try(replace(case, sizes=sizes), ("fresh", "ones")):
                covered |= change.keys()
                working.append(sizes)
        return working

    def _try(self, case: CheckCase, choices: tuple[Values, ...]) -> BaseException | None:
        """Compare on the first of these values that the model runs on. If there are none, returns why."""
        errors = []
        # Whether a model runs at some size seldom depends on the values of float inputs.
        is_float = all(spec.dtype.is_floating_point for spec in self.inputs.specs)
        for values in choices[:1] if is_float and case.sizes != self.inputs.example else choices:
            case = replace(case, values=values)
            real = self.runner.run("model", case, short=not self.needs_values)
            self.needs_values |= isinstance(real.error, NeedsValues)
            needs_real_run = self.needs_values or case.sizes == self.inputs.example
            if real.error and real.log.has_skipped and needs_real_run:
                real = self.runner.run("model", case)
            if real.error is None:
                self._compare(case, real)
                if real.is_stateful and case.training not in self.repeated:
                    self.repeated.add(case.training)
                    self._try(replace(case, calls=_REPEATS), (values,))
                return None
            errors.append(real.error)
            if isinstance(real.error, Endless):
                break
        # The second is on the example's own values.
        return errors[:2][-1]

    def _compare(self, case: CheckCase, real: Outcome) -> None:
        self.reads_addresses |= real.log.reads_addresses
        self.has_hooks |= case.trains and any(e.name == "register_hook" for e in real.log.entries.values())
        has_tape = not case.training and case.calls == 1 and not (case.grad and self.captured.is_for_no_grad)
        sides: list[Side] = ["loaded", "tape"] if has_tape and self.captured.is_graph else ["loaded"]
        for side in sides:
            if makes_same_calls(real, self.runner.run(side, case, replaying=real)):
                continue
            self.computed.append(case.sizes)
            if real.log.has_skipped and (real := self.runner.run("model", case)).error:
                return
            if found := difference(self.runner, real, self.runner.run(side, case)):
                raise self._refusal(case, found)

    @undoes
    def _check_hooks(self, case: CheckCase) -> None:
        """Both sides have the same tensors, and so the same hooks on them."""
        RealRun(self.captured.traced.state)
        for name, weight in self.model.named_parameters():
            if altering_hook(weight):
                raise self._refusal(case, Difference(f"a hook changes the gradient of `{name}`"))

    def _check_gradients(self, case: CheckCase) -> None:
        """Equal calls give equal gradients, unless the model has a `backward` or a hook of its own."""
        if not (calls := custom_backwards(self.captured.program)) and not self.has_hooks:
            return
        # In eval mode, a `backward` that cannot be traced is no reason to refuse.
        for training in [True, False] if all(call.args[0] for call in calls) else [True]:
            for values in VALUES[:2]:
                case = replace(case, training=training, values=values, backward=True)
                if not (real := self.runner.run("model", case)).error:
                    if text := in_results(self.runner, real, self.runner.run("loaded", case)):
                        raise self._refusal(case, Difference(text))
                    break

    def _refusal(self, case: CheckCase, found: Difference) -> CheckFailed:
        advice = "Make that code depend only on its inputs, its weights and buffers, and `self.training`."
        if case.training or case.backward:
            advice += "\nOnly training is affected. With `training=False`, eval mode is saved alone."
        elif case.between or case.sizes != self.inputs.example:
            advice += "\nIf it is a matter of size, fix the axes at the example's with `shapes`."
        obstacle = f"the saved model would differ from it {self.inputs.described(case)}: {found.text}"
        refusal = CheckFailed(module_name("", self.model), obstacle, found.line, advice)
        refusal.training = case.training or case.backward
        return refusal

    def _cannot_run(self, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        examples = self.captured.inputs.tensors
        if examples and not any(x.is_meta for x in examples) and not isinstance(error, Warning | Endless):
            advice = "Pass an example that the model runs on, or `check=False` if it cannot run here."
            obstacle = f"it fails on the example. {reason}"
            raise Refusal(module_name("", self.model), obstacle, last_own_line(error), advice) from error
        _warn_unchecked(self.model, f"the model fails on made-up inputs ({reason}). Pass an example.")


def _warn_unchecked(model: nn.Module, reason: str) -> None:
    # Stock layers and generated classes do nothing that the tracer could miss.
    if not all(is_library(type(module).__module__) for module in model.modules()):
        warnings.warn(f"the file is unchecked: {reason}", RoundtripWarning, stacklevel=3)


@undoes
def runs_on(model: nn.Module, example: Any) -> bool:
    """Whether the model itself runs on an example, in eval mode."""
    draw_privately()
    with torch.inference_mode(False), torch.no_grad(), RealRun(ModelState(model, *originals_of(model))):
        try:
            to_eval(model)
            args, kwargs = split_example(with_tensors(example, torch.clone))
            model(*args, **kwargs)
        except (Exception, SystemExit):
            return False
    return True
