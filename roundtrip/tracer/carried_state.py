"""State that a model keeps between calls. It goes into the file as buffers."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from roundtrip.ir.functions import ASSIGN
from roundtrip.ir.graph import LITERAL_TYPES, leaves, map_tree
from roundtrip.ir.layers import LAYERS, MODULE_STATE
from roundtrip.ir.names import is_identifier
from roundtrip.ir.tape import Var, flat_steps, root_of
from roundtrip.tracer.attribute_state import AttributeState, MoreState, NotCarried
from roundtrip.tracer.control.long_loops import COPIES
from roundtrip.tracer.inputs import Inputs
from roundtrip.tracer.model_state import Origin, StateChange
from roundtrip.tracer.proxy import TracedNumber, TracedTensor
from roundtrip.tracer.rng import may_vary
from roundtrip.tracer.run import Preset, Run
from roundtrip.tracer.symbolic_sizes import Specialisation
from roundtrip.tracer.tape_comparison import fingerprint, first_difference
from roundtrip.tracer.traced_model import TracedModel
from roundtrip.tracer.tracer import Refusal, Tracer, module_name

Traced = TypeVar("Traced")

_NO_GRADIENT = ("Tensor.data", "Tensor.detach", "Tensor.size", "Tensor.__eq__")
_ADVICE = "Keep that state in a buffer, or pass it in and return it."


def check_repeats(run: Run, inputs: Inputs) -> list[StateChange]:
    """If a call changed attributes, make a second one, and refuse unless they were only a cache or a log.

    Returns the numbers that change in each call, and the lists that grow, as they are after many.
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
                blamed = [kept[value]] if value in kept else []
                raise state_refusal(run.traced, blamed + moving + touched, line)
    elif fingerprint(first, tracer.sizes) != fingerprint(second, tracer.sizes):
        line = first_difference(first, second, tracer.sizes)
        if touched:
            # A tensor that is replaced in each call and never read is not to blame.
            plain = [c for c in moving + touched if not any(isinstance(x, torch.Tensor) for x in c.new)]
            raise state_refusal(run.traced, plain + moving + touched, line)
        obstacle = "it gets another number from outside torch in each call"
        raise Refusal(module_name("", run.traced.model), obstacle, line, "Draw it with `torch.rand`.", [""])
    grown = [c for c in moving if type(c.value) is list and len(c.new) > len(c.old)]
    counters = [change for change in moving if change.key is not None and type(change.value) in (int, float)]
    return counters + [replace(change, value=change.value + change.value[-1:] * COPIES) for change in grown]


def _check_fixed_weights(run: Run) -> None:
    """A loaded model relies on the present values of these, so training must not change them."""
    for weight, refusal in run.tracer.numbers.switches.items():
        steps = (step for step in flat_steps(run.root.steps) if step.target not in _NO_GRADIENT)
        is_trained = getattr(weight.tensor, "requires_grad", False) and any(
            weight in leaves((step.args, step.kwargs), Var) for step in steps
        )
        if is_trained:
            raise refusal


class StateRefusal(Refusal):
    """`origin` is what the calls depend on, and `assigned` are the attributes that they assign."""

    origin: Origin
    assigned: list[Origin]


def with_attribute_state(model: nn.Module, trace: Callable[..., Traced]) -> Traced:
    """Trace a model, with buffers for the attributes that carry state. `trace` takes `carried`."""
    states: dict[str, AttributeState] = {}
    last: StateRefusal | None = None
    while True:
        try:
            try:
                return trace(carried=list(states.values()))
            except (MoreState, NotCarried, Refusal) as error:
                # Whatever has gone wrong, it may have been for want of these.
                if behind := [state for state in states.values() if state.update]:
                    for state in behind:
                        state.catch_up()
                elif not isinstance(error, StateRefusal) or not _widen(model, states, last := error):
                    raise
        except NotCarried as reason:
            assert last is not None
            last.obstacle += f", and {reason}".partition("\n")[0].rstrip(".: ")
            raise last from None


def _widen(model: nn.Module, states: dict[str, AttributeState], refusal: StateRefusal) -> bool:
    """Watch the attributes that calls assign, or else carry the one that is blamed. False if not new."""

    def state_of(origin: Origin) -> AttributeState:
        return states.setdefault(origin.path, AttributeState(model.get_submodule(origin.path)))

    own = [origin for origin in refusal.assigned if _is_own_attribute(model, origin)]
    if unwatched := [origin for origin in own if origin.name not in state_of(origin).watched]:
        for origin in unwatched:
            state_of(origin).watched.add(origin.name)
        return True
    if not _is_own_attribute(model, blamed := refusal.origin) or blamed.name in state_of(blamed).initial:
        return False
    state_of(blamed).add(blamed.name)
    return True


def _is_own_attribute(model: nn.Module, origin: Origin) -> bool:
    module = model.get_submodule(origin.path)
    is_stock = LAYERS.get(type(module).__name__) is type(module)
    is_member = origin.name in (*module._buffers, *module._parameters, *module._modules, *MODULE_STATE)
    is_computed = hasattr(type(getattr(type(module), origin.name, None)), "__get__")
    return is_identifier(origin.name) and not (origin.is_global or is_stock or is_member or is_computed)


def state_refusal(traced: TracedModel, suspects: list[StateChange], line: str) -> Refusal:
    """It blames the first of the changes."""
    origin = suspects[0].origin
    place = f"{'the global' if origin.is_global else 'its attribute'} `{origin.name}`"
    module = f"`{origin.path or type(traced.model).__name__}`"
    obstacle = f"each call depends on what the last one left in {place}"
    refusal = StateRefusal(module, obstacle, line, _ADVICE, [origin.path])
    refusal.origin, refusal.assigned = origin, [c.origin for c in _assignments(traced, suspects)]
    return refusal


def as_state_refusal(traced: TracedModel, refusal: Refusal, change: StateChange) -> Refusal:
    """The sides of a branch may leave different things in an attribute once that is a buffer."""
    homes = {id(vars(module)): path for path, module in traced.modules.items()}
    if id(change.home) not in homes or len(change.old) != 1 or type(change.old[0]) not in (bool, int, float):
        return refusal
    found = StateRefusal(refusal.subject, refusal.obstacle, refusal.line, refusal.advice, refusal.paths)
    found.origin = Origin(homes[id(change.home)], change.key)
    found.assigned = [found.origin]
    return found


def as_unknown(change: StateChange) -> Preset:
    """Replace what a call has left with other values, to find out whether anything depends on them."""

    def other(tracer: Tracer, item: Any) -> Any:
        if type(item) is TracedTensor:
            return torch.zeros(item.shape, dtype=item.dtype, device=tracer.device)
        is_number = isinstance(item, TracedNumber) or type(item) in (int, float)
        return tracer.numbers.unknown(item.__class__) if is_number else item

    return change, lambda tracer: map_tree(partial(other, tracer), change.value)


def left_by(runs: Sequence[Run]) -> dict[Any, StateChange]:
    """The attributes that these runs have assigned. Another mode or method may read them."""
    changes = (c for run in runs for c in _assignments(run.traced, _changed(run.initial, run.final)))
    return {(id(change.home), change.key): change for change in changes}


def _assignments(traced: TracedModel, changes: list[StateChange]) -> list[StateChange]:
    """Those that replace a module's attribute, and do not just change the object in it."""
    homes = {id(vars(module)) for module in traced.modules.values()}
    return [change for change in changes if id(change.home) in homes]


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
                "If only the first call does, make one before saving. Or else pass it in and return it.",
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
