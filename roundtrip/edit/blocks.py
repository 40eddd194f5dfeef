"""`drop`, `insert` and `replace`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from roundtrip.codegen.names import is_identifier
from roundtrip.edit import tree
from roundtrip.edit.account import Account
from roundtrip.edit.draft import Draft, as_list, editing
from roundtrip.edit.gaps import Gap, reconcile
from roundtrip.edit.newcomers import Newcomer
from roundtrip.edit.refusals import Refused, listed
from roundtrip.edit.tapes import Place, derive, places, reads_of, substitute, tensors_of, writers_of
from roundtrip.exporters.capture.replay import root_of
from roundtrip.exporters.tape import Call, Step, Value
from roundtrip.program.graph import leaves

_FIT = "Put in a module that keeps the shape."


def drop(
    model: nn.Module, path: str | Sequence[str], *, example: Any = None, dry_run: bool = False
) -> Account:
    """Take out a layer or a block, or several. Its input goes straight to what read its output.

    If their sizes differ, the layers around the gap are resized. A list closes up, as it does with `del`.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 6), nn.Linear(6, 2))
    >>> account = roundtrip.edit.drop(model, "1", example=torch.randn(3, 4))
    >>> model[1]
    Linear(in_features=8, out_features=2, bias=True)
    """
    with editing(model, f"drop {listed(as_list(path))}", example, dry_run) as draft:
        for module in [draft.inner(path) for path in as_list(path)]:
            if slots := tree.slots_in(model).get(module):
                _drop(draft, module, slots)
                draft.finish("Drop a larger block, or `replace` this one.")
    return draft.account


def _drop(draft: Draft, module: nn.Module, slots: list[tree.Slot]) -> None:
    tapes = [places(root) for root in draft.roots]
    calls = [draft.calls_of(module, tape) for tape in tapes]
    gaps = [gap for tape, found in zip(tapes, calls) for place in found for gap in _open(place, tape)]
    reconcile(draft, gaps)
    sources = {gap.result: gap.source for gap in gaps if gap.source}
    # A stock layer calls its parts whatever they are.
    is_needed = any(
        place.caller and place.caller.step.stock and not all(tree.is_list(holder) for holder, _ in slots)
        for found in calls
        for place in found
    )
    for tape, found in zip(tapes, calls):
        for place in found:
            later = tape[tape.index(place) + 1 :]
            new = {value: sources[value] for value in tensors_of(place.step.result) if value in sources}
            new = {old: _shield(draft, place, later, old, new[old]) for old in new}
            sources |= {result: new[source] for result, source in sources.items() if source in new}
            substitute(later, new)
            place.steps.remove(place.step)
    for holder, name in slots:
        if is_needed:
            holder._modules[name] = nn.Identity().train(module.training)
        else:
            tree.remove(holder, {name for name, child in holder._modules.items() if child is module})
    inside = set(module.modules()) - set(draft.model.modules())
    for place in (place for root in draft.roots for place in places(root)):
        if isinstance(place.step, Call) and draft.captured.modules[place.step.path] in inside:
            raise Refused(
                f"`{place.step.path}` is called from outside that module", "Drop its parts instead."
            )
    draft.is_rewritten = True


def _open(place: Place, tape: list[Place]) -> list[Gap]:
    """Empty a call, and find the argument that can stand in for each result that is read."""
    call = place.step
    later = [other.step for other in tape[tape.index(place) + 1 :]]
    read = {value for step in later for value in reads_of(step)}
    read |= {value for step in later if isinstance(step, Call) for value in leaves(step.result, Value)}
    made = {value for inner in places(call) for value in leaves(inner.step.result, Value)} - set(
        reads_of(call)
    )
    given = tensors_of(call.arguments)
    gaps = []
    for result in (value for value in tensors_of(call.result) if value in read):
        alike = [value for value in given if value.dtype == result.dtype]
        ranked = sorted(
            alike, key=lambda v: (v.shape != result.shape, len(v.shape or ()) != len(result.shape or ()))
        )
        if ranked and (not gaps or ranked[0].shape == result.shape):
            given.remove(ranked[0])
            gaps.append(Gap(call, result, ranked[0].shape or (), ranked[0]))
    if (made & read) - {gap.result for gap in gaps}:
        raise Refused(
            f"`{call.path}` gives a value that none of its inputs can stand in for", "Use `replace` instead."
        )
    call.steps = []
    return gaps


def _shield(draft: Draft, place: Place, later: list[Place], old: Value, new: Value) -> Value:
    """What to hand on in place of `old`. Steps that overwrote that must not overwrite `new`."""
    for writer in writers_of(old, later)[:1]:
        module = draft.captured.modules[writer.step.path]
        if not (writer.caller and writer.caller.step.stock and vars(module).get("inplace")):
            for caller in list(place.callers())[:1]:
                caller.stock = False
            return derive(place, "Tensor.clone", new, like=old, after=True)
        module.inplace = False  # type: ignore[assignment]
    return new


def insert(
    model: nn.Module,
    module: nn.Module,
    *,
    after: str | None = None,
    before: str | None = None,
    name: str | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Pass another module's output, or its input, through a new module. It becomes that module's sibling.

    If it changes the number of channels, the layers after it are resized.

    Args:
        name: Its name, where its siblings are not numbered.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    >>> account = roundtrip.edit.insert(model, nn.Dropout(0.1), after="0", example=torch.randn(3, 4))
    >>> model[1]
    Dropout(p=0.1, inplace=False)
    """
    path, side = (before, "before") if after is None else (after, "after")
    with editing(model, f"insert {type(module).__name__} {side} `{path}`", example, dry_run) as draft:
        if path is None or None not in (after, before):
            raise Refused("It needs one place", "Give either `after=` or `before=`.")
        neighbour = draft.inner(path)
        slots = tree.slots_in(model)[neighbour]
        if name is not None and (
            not is_identifier(name) or any(hasattr(holder, name) for holder, _ in slots)
        ):
            raise Refused(f"The name {name!r} is taken or is no Python name", "Choose another.")
        newcomer = Newcomer(draft, module, neighbour)
        gaps = []
        for root in draft.roots:
            tape = places(root)
            for place in draft.calls_of(neighbour, tape):
                gaps.append(_splice(draft, newcomer, place, tape, after is not None))
        if not gaps:
            raise Refused(f"`{path}` is never called", "Name a module that runs, such as one of its parts.")
        reconcile(draft, gaps)
        for slot in reversed(slots):
            tree.put_beside(slot, module, name, after=after is not None)
        draft.is_rewritten = True
        draft.finish(_FIT)
    return draft.account


def _splice(draft: Draft, newcomer: Newcomer, place: Place, tape: list[Place], after: bool) -> Gap:
    neighbour = place.step
    if not (found := tensors_of(neighbour.result if after else neighbour.arguments)):
        raise Refused(f"`{neighbour.path}` has no tensor on that side", "Choose another place.")
    old = found[0]
    call, shape = newcomer.call(old, neighbour)
    place.add(call, after=after)
    if place.caller and not isinstance(draft.captured.modules[place.caller.step.path], nn.Sequential):
        place.caller.step.stock = False
    later = tape[tape.index(place) + 1 :] if after else places(neighbour)
    result = new = tensors_of(call.result)[0]
    if not newcomer.may_be_overwritten:
        new = _shield(draft, Place(call, place.steps, place.caller), later, old, result)
    # A module that gets one tensor twice, as self-attention does, gets the new one twice.
    substitute(later, {old: new})
    return Gap(call, result, shape)


def replace(
    model: nn.Module,
    target: str | type[nn.Module],
    new: nn.Module | Callable[[Any], nn.Module],
    *,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Put a module in another's place. If it gives another number of channels, later layers are resized.

    Args:
        target: A path, or a type for all the modules of that type.
        new: A module, of which each of a type's places gets a copy, or a function from old module to new.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> account = roundtrip.edit.replace(model, nn.ReLU, nn.GELU(), example=torch.randn(3, 4))
    >>> model[1]
    GELU(approximate='none')
    """
    label = f"every {target.__name__}" if isinstance(target, type) else f"`{target}`"
    with editing(model, f"replace {label}", example, dry_run) as draft:
        olds = _outermost(model, target) if isinstance(target, type) else [draft.inner(target)]
        if not olds:
            raise Refused("The model has none", "Print the model to see its modules.")
        if not callable(new) or isinstance(new, type):
            raise Refused(f"{new!r:.60} is no module", "Give an instance, or a function that makes one.")
        if isinstance(new, nn.Module):
            swap(draft, {old: copy.deepcopy(new) if isinstance(target, type) else new for old in olds})
        else:
            swap(draft, {old: new(old) for old in olds})
        draft.finish(_FIT)
    return draft.account


def _outermost(holder: nn.Module, cls: type) -> list[nn.Module]:
    found = ([child] if isinstance(child, cls) else _outermost(child, cls) for child in holder.children())
    return list(dict.fromkeys(module for modules in found for module in modules))


def swap(draft: Draft, new: dict[nn.Module, nn.Module]) -> None:
    newcomers = {old: Newcomer(draft, module, old) for old, module in new.items() if module is not old}
    modules, gaps = draft.captured.modules, []
    for root in draft.roots:
        tape = places(root)
        written = {root_of(p.step.writes) for p in tape if isinstance(p.step, Step) and p.step.writes}
        for place in tape:
            if isinstance(call := place.step, Call) and (newcomer := newcomers.get(modules[call.path])):
                gaps += [Gap(call, *pair) for pair in newcomer.take_over(call, place)]
                for old in tensors_of(call.result)[:1] if not newcomer.may_be_overwritten else ():
                    if root_of(old) in written:
                        later = tape[tape.index(place) + 1 :]
                        if (shielded := _shield(draft, place, later, old, old)) is not old:
                            substitute(later, {old: shielded})
                            draft.is_rewritten = True
    reconcile(draft, gaps)
    slots = tree.slots_in(draft.model)
    for old, newcomer in newcomers.items():
        for holder, name in slots[old]:
            holder._modules[name] = newcomer.module
