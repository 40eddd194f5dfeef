"""`insert` and `replace`: putting a new module beside another, or in its place."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import nn

from roundtrip.edit.channels.reconcile import Gap, needs_copy, reconcile
from roundtrip.edit.core import module_tree
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, editing
from roundtrip.edit.core.new_modules import NewModule, further_arguments
from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import (
    StepPosition,
    Writes,
    derive,
    places,
    reads_of,
    substitute,
    tensors_of,
    unaliased,
)
from roundtrip.ir.graph import map_tree
from roundtrip.ir.names import identifier, is_identifier
from roundtrip.ir.tape import ModuleCall, Step, Var

_FIT = "Put in a module that keeps the shape."


def insert(
    model: nn.Module,
    module: nn.Module,
    *,
    after: str | None = None,
    before: str | None = None,
    name: str | None = None,
    inputs: Sequence[str] | Literal["neighbour"] | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Pass another module's output, or its input, through a new module. It becomes that module's sibling.

    If it changes the number of channels, the layers after it are resized.

    Args:
        after: A module's path, or a tensor's or a node's name in the model's file. So is `before`.
        name: Its name, where its siblings are not numbered.
        inputs: What else it takes: inputs of the model or tensors of its file, or "neighbour" for the other
            arguments of the module beside it. By default a parameter gets the model's input of that name,
            unless the module is of its neighbour's class.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    >>> account = roundtrip.edit.insert(model, nn.Dropout(0.1), after="0", example=torch.randn(3, 4))
    >>> model[1]
    Dropout(p=0.1, inplace=False)
    """
    path, side = (before, "before") if after is None else (after, "after")
    with editing(model, f"insert {type(module).__name__} {side} `{path}`", example, dry_run) as draft:
        if path is None or None not in (after, before):
            raise Refused("It needs one place", "Give either `after=` or `before=`.")
        is_after = after is not None
        neighbour = draft.unshare(path) if draft.is_path(path) else None
        sites = [site for root in draft.roots for site in _sites(draft, path, neighbour, root, is_after)]
        if not sites:
            raise Refused(f"`{path}` is never called", "Name a module that runs, such as one of its parts.")
        first = sites[0][0]
        neighbour = neighbour if neighbour is not None else draft.module_of(first)
        owner = draft.module_of(first.caller) if neighbour is None else None
        slots = module_tree.slots_in(model)[neighbour] if neighbour is not None else []
        holders = [holder for holder, _ in slots] or [model if owner is None else owner]
        if name is not None and (not is_identifier(name) or any(hasattr(holder, name) for holder in holders)):
            raise Refused(f"The name {name!r} is taken or is no Python name", "Choose another.")
        added = NewModule(draft, module, model if neighbour is None else neighbour)
        reconcile(draft, [_splice(draft, added, *site, is_after, inputs) for site in sites])
        for slot in reversed(slots):
            module_tree.put_beside(slot, module, name, after=is_after)
        if owner is not None:
            module_tree.put_at_end(
                owner, module, name or identifier(type(module).__name__.lower(), dir(owner)), after=True
            )
        draft.is_rewritten = True
        draft.finish(_FIT)
    return draft.account


def _sites(
    draft: Draft, name: str, neighbour: nn.Module | None, root: ModuleCall, after: bool
) -> list[tuple[StepPosition, Var, list[StepPosition]]]:
    """On one tape: each place that the new module goes beside, and the tensor that it takes there."""
    tape = places(root)
    if neighbour is not None:
        calls = draft.calls_of([neighbour], tape, last=after)[0]
        sides = [tensors_of(place.step.result if after else place.step.arguments) for place in calls]
        if not all(sides):
            raise Refused(f"`{name}` has no tensor on that side", "Choose another place.")
        return [(place, side[0], tape) for place, side in zip(calls, sides)]
    spot = draft.spot(name, tape, is_input=not after)
    if after and spot.place:
        return [(spot.place, spot.value, tape)]
    if after:
        raise Refused(f"`{name}` is an input of the model", "Use `prepend`.")
    readers = draft.locator.readers(spot.value, tape)
    if readers[1:] and (made := draft.locator.spot(draft.locator.tensor_name(name), tape)):
        inside = {place.step for place in places(made.place.step)} if made.place else set()
        readers = [place for place in readers if place.step in inside]
    if len(readers) != 1:
        tensor = draft.locator.tensor_name(name, is_input=True)
        raise Refused(f"{len(readers)} steps read `{tensor}`", "Give it as `after=`, or name one of those.")
    given = next(x for x in reads_of(readers[0].step) if unaliased(x) is unaliased(spot.value))
    return [(readers[0], given, tape)]


def _splice(
    draft: Draft,
    added: NewModule,
    place: StepPosition,
    old: Var,
    tape: list[StepPosition],
    after: bool,
    inputs: Any,
) -> Gap:
    assert place.caller is not None
    args, kwargs = further_arguments(draft, added.module, place, tape, inputs)
    training = (place.caller.step if isinstance(place.step, Step) else place.step).training
    call, shape = added.call(old, args, kwargs, training, place.step.state)
    place.add(call, after=after)
    is_module = isinstance(place.step, ModuleCall)
    place.caller.step.stock &= is_module and isinstance(draft.module_of(place.caller), nn.Sequential)
    if tensors_of((args, kwargs)):
        place.regenerate_callers()
    draft.disable_fast_paths(place)
    later = tape[place.position + 1 :] if after else places(place.step)
    result = tensors_of(call.result)[0]
    writer = Writes(tape).first(old, place.position + 1 - (0 if after else len(later)))
    own = StepPosition(call, place.steps, place.caller)
    added.protect_input(own)
    _protect_result(draft, added, own, writer)
    # A module that gets one tensor twice, as self-attention does, gets the new one twice.
    substitute(later, {old: result})
    return Gap(call, result, shape)


def _protect_result(draft: Draft, added: NewModule, place: StepPosition, writer: StepPosition | None) -> None:
    """Keep a later step from overwriting a result that a new module needs for its gradient."""
    if not added.may_be_overwritten and needs_copy(draft, place, writer):
        old = tensors_of(place.step.result)[0]
        own = Var(old.dtype, old.shape)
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
        olds = _outermost(model, target) if isinstance(target, type) else [draft.unshare(target)]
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
    additions = {old: NewModule(draft, module, old) for old, module in new.items() if module is not old}
    modules, gaps = draft.captured.modules, []
    for root in draft.roots:
        tape = places(root)
        writes = Writes(tape)
        for place in tape:
            if isinstance(call := place.step, ModuleCall) and (added := additions.get(modules[call.path])):
                writers = [writes.first(value, place.position) for value in tensors_of(call.result)]
                gaps += [Gap(call, *pair) for pair in added.take_over(call, place)]
                _protect_result(draft, added, place, next(iter(writers), None))
    reconcile(draft, gaps)
    slots = module_tree.slots_in(draft.model)
    for old, added in additions.items():
        for holder, name in slots[old]:
            holder._modules[name] = added.module
