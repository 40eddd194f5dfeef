"""`insert` and `replace`."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from roundtrip.codegen.names import is_identifier
from roundtrip.edit import tree
from roundtrip.edit.account import Account
from roundtrip.edit.draft import Draft, editing
from roundtrip.edit.gaps import Gap, needs_copy, reconcile
from roundtrip.edit.newcomers import Newcomer
from roundtrip.edit.refusals import Refused
from roundtrip.edit.tapes import Place, Writes, derive, places, substitute, tensors_of
from roundtrip.exporters.tape import Call, Value
from roundtrip.program.graph import map_tree

_FIT = "Put in a module that keeps the shape."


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
            for place in draft.calls_of([neighbour], tape, last=after is not None)[0]:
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
    draft.leave_shortcuts(place)
    later = tape[place.position + 1 :] if after else places(neighbour)
    result = tensors_of(call.result)[0]
    writer = Writes(tape).first(old, place.position + 1 - (0 if after else len(later)))
    own = Place(call, place.steps, place.caller)
    newcomer.spare_input(own)
    _shield(draft, newcomer, own, writer)
    # A module that gets one tensor twice, as self-attention does, gets the new one twice.
    substitute(later, {old: result})
    return Gap(call, result, shape)


def _shield(draft: Draft, newcomer: Newcomer, place: Place, writer: Place | None) -> None:
    """Keep a later step from overwriting a result that a new module needs for its gradient."""
    if not newcomer.may_be_overwritten and needs_copy(draft, place, writer):
        old = tensors_of(place.step.result)[0]
        own = Value(old.dtype, old.shape)
        place.step.result = map_tree(lambda leaf: own if leaf is old else leaf, place.step.result)
        old.step, old.base = derive(place, "Tensor.clone", own, like=old, after=True).step, None
        assert old.step is not None
        old.step.result = old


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
        writes = Writes(tape)
        for place in tape:
            if isinstance(call := place.step, Call) and (newcomer := newcomers.get(modules[call.path])):
                writers = [writes.first(value, place.position) for value in tensors_of(call.result)]
                gaps += [Gap(call, *pair) for pair in newcomer.take_over(call, place)]
                _shield(draft, newcomer, place, next(iter(writers), None))
    reconcile(draft, gaps)
    slots = tree.slots_in(draft.model)
    for old, newcomer in newcomers.items():
        for holder, name in slots[old]:
            holder._modules[name] = newcomer.module
