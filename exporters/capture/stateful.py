"""State that a model keeps between calls. Buffers go into the file, and plain attributes cannot."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch

from roundtrip.exporters.capture.inputs import Inputs
from roundtrip.exporters.capture.model_state import Change
from roundtrip.exporters.capture.outlines import first_difference, outline
from roundtrip.exporters.capture.randomness import may_vary
from roundtrip.exporters.capture.run import Preset, Run
from roundtrip.exporters.capture.sizes import Pin
from roundtrip.exporters.capture.standins import TracedTensor
from roundtrip.exporters.capture.tracer import Refusal, Tracer, module_name
from roundtrip.exporters.tape import Value, flat_steps, root_of
from roundtrip.program.functions import ASSIGN
from roundtrip.program.graph import LITERAL_TYPES, leaves

_ADVICE = "Keep that state in a buffer, or pass it in and return it."


def check_repeats(run: Run, inputs: Inputs) -> list[Change]:
    """If a call changed attributes, make a second one, and refuse unless they were only a cache or a log.

    Returns the numbers that change in each call.
    """
    run.final = between = run.changes()
    touched = _changed(run.initial, between)
    if not touched and not may_vary(run.subject.state):
        return []
    tracer = run.tracer
    first, first_inputs, state, guards = run.root, run.inputs, run.changed_weights, len(tracer.numbers.guards)
    # The second call has to start from what the first knew of the sizes.
    tracer.sizes.equal = {}
    run.restore_buffers()
    second = run.trace(inputs.stand_ins)
    moving = _changed(between, run.changes())
    run.root, run.inputs, run.changed_weights = first, first_inputs, state
    del tracer.numbers.guards[guards:]
    old = {*first_inputs, *leaves([step.result for step in flat_steps(first.steps)], Value)}
    # A count that is only added to goes from one call to the next, and is harmless.
    steps = [step for step in flat_steps(second.steps) if getattr(step.result, "shape", ()) is not None]
    used = [
        (step.line, leaves((step.args, step.kwargs), Value)) for step in steps if step.target != "require"
    ]
    used.append((second.line, leaves(second.result, Value)))
    if stale := [(line, value) for line, values in used for value in values if value in old]:
        kept = {getattr(item, "value", None): change for change in moving for item in change.old}
        for line, value in stale:
            if value in kept or tracer.history.varies(value):
                raise state_refusal(run, kept.get(value) or (moving or touched)[0], line)
    elif outline(first, tracer.sizes) != outline(second, tracer.sizes):
        line = first_difference(first, second, tracer.sizes)
        if touched:
            # A tensor that is replaced in each call and never read is not to blame.
            plain = (c for c in moving + touched if not any(isinstance(x, torch.Tensor) for x in c.new))
            raise state_refusal(run, next(plain, (moving or touched)[0]), line)
        obstacle = "it gets another number from outside torch in each call"
        raise Refusal(module_name("", run.subject.model), obstacle, line, "Draw it with `torch.rand`.", [""])
    return [change for change in moving if change.key is not None and type(change.value) in (int, float)]


def state_refusal(run: Run, change: Change, line: str) -> Refusal:
    origin = change.origin
    place = f"{'the global' if origin.is_global else 'its attribute'} `{origin.name}`"
    subject = f"`{origin.path or type(run.subject.model).__name__}`"
    obstacle = f"each call depends on what the last one left in {place}"
    return Refusal(subject, obstacle, line, _ADVICE, [origin.path])


def as_unknown(counter: Change) -> Preset:
    """Have a counter be any number, to find out whether anything depends on it."""

    def number(tracer: Tracer) -> Any:
        return tracer.numbers.unknown(type(counter.value))

    return counter, number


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


def carried_state(run: Run) -> dict[Value, Value]:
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
        given = leaves([(step.args[step.target == ASSIGN :], step.kwargs) for step in steps], Value)
        if old not in given and old not in leaves(run.root.result, Value):
            continue
        sizes = [tracer.sizes.hint(dim) for dim in new.shape or ()]
        line = next((step.line for step in steps if step.target == ASSIGN and step.args[0] is old), "")
        if (new.dtype, sizes) != (old.dtype, list(old.shape or ())):
            raise Refusal(
                module_name("", run.subject.model),
                f"each call reads the buffer `{old.name}`, and gives it another shape or dtype",
                line,
                "Register it with those that it will have, or pass it in and return it.",
            )
        for dim in new.shape or ():
            tracer.sizes.pin(dim, Pin(f"the code at {line} keeps it in the buffer `{old.name}`"))
    return found


def _changed(before: dict[Any, Change], after: dict[Any, Change]) -> list[Change]:
    """What differs between two sets of changes to the same state."""

    def alike(a: Any, b: Any) -> bool:
        return _unconverted(a) is _unconverted(b) or (
            type(a) is type(b) and type(a) in LITERAL_TYPES and a == b
        )

    found = []
    for key, change in after.items():
        old = before[key].new if key in before else change.old
        if len(old) != len(change.new) or not all(map(alike, old, change.new)):
            found.append(Change(change.origin, change.home, change.key, change.value, old, change.new))
    return found


def _unconverted(item: Any) -> Any:
    """`self.table = self.table.to(x)` changes nothing where the dtype is right already."""
    if type(item) is not TracedTensor:
        return item
    value = item.value
    while value.base is not None and value.step is not None and value.step.target == "Tensor.to":
        value = value.base
    return value if value.tensor is None else value.tensor
