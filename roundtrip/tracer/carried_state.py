"""State that a model keeps between calls. Buffers go into the file, and plain attributes cannot."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import torch

from roundtrip.ir.functions import ASSIGN
from roundtrip.ir.graph import LITERAL_TYPES, leaves
from roundtrip.ir.tape import Var, flat_steps, root_of
from roundtrip.tracer.inputs import Inputs
from roundtrip.tracer.model_state import StateChange
from roundtrip.tracer.proxy import TracedTensor
from roundtrip.tracer.rng import may_vary
from roundtrip.tracer.run import Preset, Run
from roundtrip.tracer.symbolic_sizes import Specialisation
from roundtrip.tracer.tape_comparison import fingerprint, first_difference
from roundtrip.tracer.tracer import Refusal, Tracer, module_name

_NO_GRADIENT = ("Tensor.data", "Tensor.detach", "Tensor.size", "Tensor.__eq__")
_ADVICE = "Keep that state in a buffer, or pass it in and return it."


def check_repeats(run: Run, inputs: Inputs) -> list[StateChange]:
    """If a call changed attributes, make a second one, and refuse unless they were only a cache or a log.

    Returns the numbers that change in each call.
    """
    run.final = between = run.changes()
    run.traced.assigned.update((change.origin.path, change.origin.name) for change in between.values())
    _check_fixed_weights(run)
    touched = _changed(run.initial, between)
    if not touched and not may_vary(run.traced.state):
        return []
    tracer = run.tracer
    first, first_inputs, state, guards = run.root, run.inputs, run.changed_weights, len(tracer.numbers.guards)
    # The second call has to start from what the first knew of the sizes.
    tracer.sizes.equal = {}
    run.restore_buffers()
    second = run.trace(inputs.proxies)
    moving = _changed(between, run.changes())
    run.root, run.inputs, run.changed_weights = first, first_inputs, state
    del tracer.numbers.guards[guards:]
    old = {*first_inputs, *leaves([step.result for step in flat_steps(first.steps)], Var)}
    # A count that is only added to goes from one call to the next, and is harmless.
    steps = [step for step in flat_steps(second.steps) if getattr(step.result, "shape", ()) is not None]
    used = [(step.line, leaves((step.args, step.kwargs), Var)) for step in steps if step.target != "require"]
    used.append((second.line, leaves(second.result, Var)))
    if stale := [(line, value) for line, values in used for value in values if value in old]:
        kept = {getattr(item, "value", None): change for change in moving for item in change.old}
        for line, value in stale:
            if value in kept or tracer.history.varies(value):
                raise state_refusal(run, kept.get(value) or (moving or touched)[0], line)
    elif fingerprint(first, tracer.sizes) != fingerprint(second, tracer.sizes):
        line = first_difference(first, second, tracer.sizes)
        if touched:
            # A tensor that is replaced in each call and never read is not to blame.
            plain = (c for c in moving + touched if not any(isinstance(x, torch.Tensor) for x in c.new))
            raise state_refusal(run, next(plain, (moving or touched)[0]), line)
        obstacle = "it gets another number from outside torch in each call"
        raise Refusal(module_name("", run.traced.model), obstacle, line, "Draw it with `torch.rand`.", [""])
    return [change for change in moving if change.key is not None and type(change.value) in (int, float)]


def _check_fixed_weights(run: Run) -> None:
    """A loaded model relies on the present values of these, so training must not change them."""
    for weight, refusal in run.tracer.numbers.switches.items():
        steps = (step for step in flat_steps(run.root.steps) if step.target not in _NO_GRADIENT)
        is_trained = getattr(weight.tensor, "requires_grad", False) and any(
            weight in leaves((step.args, step.kwargs), Var) for step in steps
        )
        if is_trained:
            raise refusal


def state_refusal(run: Run, change: StateChange, line: str) -> Refusal:
    origin = change.origin
    place = f"{'the global' if origin.is_global else 'its attribute'} `{origin.name}`"
    module = f"`{origin.path or type(run.traced.model).__name__}`"
    obstacle = f"each call depends on what the last one left in {place}"
    return Refusal(module, obstacle, line, _ADVICE, [origin.path])


def as_unknown(counter: StateChange) -> Preset:
    """Replace a counter with a symbolic number, to find out whether anything depends on it."""

    return counter, lambda tracer: tracer.numbers.unknown(type(counter.value))


def emptied_caches(inference: Run, training: Run) -> list[Preset]:
    """The tensors that eval mode finds in attributes, and that training drops because they go stale."""
    constants = {id(value.tensor) for value in inference.tracer.real_values() if not value.name}
    found: list[Preset] = []
    for change in training.final.values():
        is_dropped = constants.intersection(map(id, change.old)) - {id(_unconverted(x)) for x in change.new}
        if is_dropped and change.key is not None:
            is_refilled = any(isinstance(item, torch.Tensor) for item in change.new)
            found.append((change, _copies_of(None if is_refilled else change.value)))
    return found


def _copies_of(item: Any) -> Callable[[Tracer], Any]:
    return lambda tracer: copy(item) if isinstance(item, dict | list | set) else item


def carried_state(run: Run) -> dict[Var, Var]:
    """The weights and buffers that one call leaves changed for the next, each with its new value."""
    tracer, found = run.tracer, {}
    steps = list(flat_steps(run.root.steps))
    for old, new in run.changed_weights.items():
        is_converted = new.step is not None and new.step.target == "Tensor.to" and new.step.args[0] is old
        if is_converted or (
            root_of(new) is old and new.shape == old.shape and not tracer.history.writes(old)
        ):
            continue
        # A mask or a bound that is applied in each call needs no state.
        if new is old and tracer.history.is_idempotent(old):
            continue
        found[old] = new
        given = leaves([(step.args[step.target == ASSIGN :], step.kwargs) for step in steps], Var)
        if old not in given and old not in leaves(run.root.result, Var):
            continue
        sizes = [tracer.sizes.hint(dim) for dim in new.shape or ()]
        line = next((step.line for step in steps if step.target == ASSIGN and step.args[0] is old), "")
        if (new.dtype, sizes) != (old.dtype, list(old.shape or ())):
            raise Refusal(
                module_name("", run.traced.model),
                f"each call reads the buffer `{old.name}`, and gives it another shape or dtype",
                line,
                "Register it with those that it will have, or pass it in and return it.",
            )
        for dim in new.shape or ():
            tracer.sizes.specialise(
                dim, Specialisation(f"the code at {line} keeps it in the buffer `{old.name}`")
            )
    return found


def _changed(before: dict[Any, StateChange], after: dict[Any, StateChange]) -> list[StateChange]:
    """What differs between two sets of changes to the same state."""

    def alike(a: Any, b: Any) -> bool:
        return _unconverted(a) is _unconverted(b) or (
            type(a) is type(b) and type(a) in LITERAL_TYPES and a == b
        )

    found = []
    for key, change in after.items():
        old = before[key].new if key in before else change.old
        if len(old) != len(change.new) or not all(map(alike, old, change.new)):
            found.append(replace(change, old=old))
    return found


def _unconverted(item: Any) -> Any:
    """`self.table = self.table.to(x)` changes nothing where the dtype is right already."""
    if type(item) is not TracedTensor:
        return item
    value = item.value
    while value.base is not None and value.step is not None and value.step.target == "Tensor.to":
        value = value.base
    return value if value.tensor is None else value.tensor
