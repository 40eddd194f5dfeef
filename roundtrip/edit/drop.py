"""`drop`: removing modules, and passing their inputs on in place of their results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from roundtrip.edit.channels.reconcile import Gap, needs_copy, reconcile
from roundtrip.edit.core import module_tree
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, as_list, editing
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.tapes import (
    StepPosition,
    Writes,
    derive,
    is_overwritable,
    places,
    reads_of,
    substitute,
    tensors_of,
)
from roundtrip.ir.graph import Struct, Tree, leaves
from roundtrip.ir.tape import ModuleCall, Var, steps_in


def drop(
    model: nn.Module, path: str | Sequence[str], *, example: Any = None, dry_run: bool = False
) -> Account:
    """Take out a layer or a block, or several. Its input goes straight to what read its output.

    If their sizes differ, the layers around the gap are resized. A list closes up, as it does with `del`.
    Outputs of the model that only that block gave, such as its cache, go too.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 6), nn.Linear(6, 2))
    >>> account = roundtrip.edit.drop(model, "1", example=torch.randn(3, 4))
    >>> model[1]
    Linear(in_features=8, out_features=2, bias=True)
    """
    with editing(model, f"drop {listed(as_list(path))}", example, dry_run) as draft:
        named = {draft.unshare(path) for path in as_list(path)}
        gone = set(model.modules()) - module_tree.modules_without(model, named)
        calls = [draft.calls_into(gone, places(root)) for root in draft.roots]
        gaps = [_empty_calls(draft, root, found) for root, found in zip(draft.roots, calls)]
        _check_unused(draft, gone)
        counts = Counter(place.step.path for place in calls[0])
        draft.account.notes += [f"all {n} calls of {path} are gone" for path, n in counts.items() if n > 1]
        reconcile(draft, [gap for found in gaps for gap in found])
        for root, found in zip(draft.roots, gaps):
            _bypass(draft, root, found, gone)
        _take_out(draft, named, [place for found in calls for place in found])
        draft.is_rewritten = True
        draft.finish("Drop a larger block, or `replace` this one.")
    return draft.account


def _empty_calls(draft: Draft, root: ModuleCall, dropped: list[StepPosition]) -> list[Gap]:
    """Empty the calls, and find the argument that can replace each result that is used."""
    made: dict[ModuleCall, set[Var]] = {}
    for call in (place.step for place in dropped):
        results = leaves([inner.step.result for inner in places(call)], Var)
        made[call], call.steps = set(results) - set(reads_of(call)), []
    steps = [place.step for place in places(root)]
    callers = [step for step in steps if isinstance(step, ModuleCall) and step not in made]
    read = {value for step in steps_in(root) for value in reads_of(step)}
    handed = set(leaves([(call.arguments, call.result) for call in callers], Var))
    used = read | handed | {value for call in made for value in reads_of(call)}
    gaps: list[Gap] = []
    sources: dict[Var, Var] = {}
    everything = set().union(*made.values())
    for call in made:
        given = tensors_of(call.arguments)
        shapes = {value.shape for value in given}
        results = [value for value in tensors_of(call.result) if value in used]
        # The main result comes first. Only that one may differ in shape from its replacement.
        results.sort(key=lambda value: (value.shape not in shapes, value not in read))
        for result in results:
            source, is_main = _replacement(result, given), result is results[0]
            if source is not None and (is_main or source.shape == result.shape):
                given.remove(source)
                if (source := sources.get(source, source)) not in everything:
                    sources[result] = source
                    if is_main or result in read:
                        gaps.append(Gap(call, result, source.shape or (), source))
        if any(value not in sources for value in [*(made[call] & read), *results[:1]]):
            obstacle = f"`{call.path}` gives a value that none of its inputs can replace"
            raise Refused(obstacle, "Use `replace` instead.")
    if lost := (everything & handed) - {gap.result for gap in gaps}:
        _remove_outputs(draft, root, callers, lost)
    return gaps


def _remove_outputs(draft: Draft, root: ModuleCall, callers: list[ModuleCall], lost: set[Var]) -> None:
    """Remove the outputs that only a dropped block gave, such as its cache."""
    if root is draft.roots[0]:
        pairs = zip(draft.interface.outputs, leaves(root.result, Var))
        outputs = tuple(spec for spec, value in pairs if value not in lost)
        draft.interface = replace(draft.interface, outputs=outputs)
    for call in callers:
        if lost.intersection(leaves((call.arguments, call.result), Var)):
            call.arguments = {name: _without(item, lost) for name, item in call.arguments.items()}
            call.result, call.stock = _without(call.result, lost), False


def _without(result: Tree, lost: set[Var]) -> Tree:
    def stays(part: Tree) -> bool:
        values = leaves(part, Var)
        return not values or not lost.issuperset(values)

    if isinstance(result, Struct):
        return replace(result, fields=_without(result.fields, lost))
    if isinstance(result, dict):
        return {key: _without(part, lost) for key, part in result.items() if stays(part)}
    if isinstance(result, tuple | list):
        return type(result)(_without(part, lost) for part in result if stays(part))
    return result if stays(result) else None


def _replacement(result: Var, given: list[Var]) -> Var | None:
    def distance(value: Var) -> tuple[bool, bool]:
        return value.shape != result.shape, len(value.shape or ()) != len(result.shape or ())

    return min((value for value in given if value.dtype == result.dtype), key=distance, default=None)


def _check_unused(draft: Draft, gone: set[nn.Module]) -> None:
    """Refuse if a dropped module's weight is still read, which needs no call of that module."""

    def weights(modules: set[nn.Module]) -> set[int]:
        return {id(t) for m in modules for t in (*m._parameters.values(), *m._buffers.values())}

    lost = weights(gone) - weights(set(draft.model.modules()) - gone) - {id(None)}
    for step in steps_in(*draft.roots):
        for value in reads_of(step):
            if id(value.tensor) in lost:
                user = f"`{step.path}`" if step.path else "The model"
                raise Refused(f"{user} uses `{value.name}` itself", "Drop a larger block, or use `replace`.")


def _bypass(draft: Draft, root: ModuleCall, gaps: list[Gap], gone: set[nn.Module]) -> None:
    tape = places(root)
    dropped = {place.step: place for place in draft.calls_into(gone, tape)}
    writes, new = Writes(tape), {}
    read = {*leaves(root.result, Var), *(value for step in steps_in(root) for value in reads_of(step))}
    uses = Counter(gap.source for gap in gaps if gap.result in read)
    for gap in gaps:
        assert gap.source is not None
        place, new[gap.result] = dropped[gap.call], gap.source
        is_unshared = is_overwritable(gap.source) and gap.source not in read and uses[gap.source] < 2
        if not is_unshared and needs_copy(draft, place, writes.first(gap.result, place.position)):
            new[gap.result] = derive(place, "Tensor.clone", gap.source, like=gap.result, after=True)
    substitute(tape, new)
    for calls in {id(place.steps): place.steps for place in dropped.values()}.values():
        calls[:] = [step for step in calls if step not in dropped]


def _take_out(draft: Draft, named: set[nn.Module], calls: list[StepPosition]) -> None:
    slots, needed = module_tree.slots_in(draft.model), set()
    emptied = {holder for holder in draft.model.modules() if named.issuperset(holder.children())}
    for place in calls:
        module = draft.captured.modules[place.step.path]
        holders = [holder for holder, _ in slots[module]]
        if module not in named or not all(map(module_tree.is_list, holders)) or emptied.intersection(holders):
            draft.disable_fast_paths(place)
        # A stock layer's `forward` still calls this child, so it needs an `Identity` there.
        if place.caller and place.caller.step.stock and not all(map(module_tree.is_list, holders)):
            needed.add(module)
    names: dict[nn.Module, set[str]] = defaultdict(set)
    for module in named:
        for holder, name in slots[module]:
            if module in needed:
                holder._modules[name] = nn.Identity().train(module.training)
            else:
                names[holder].add(name)
    for holder, own in names.items():
        module_tree.remove(holder, own)
