"""`cut` and `tap`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.names import identifier
from roundtrip.edit.account import Account
from roundtrip.edit.draft import CHAINS, Draft, as_list, editing
from roundtrip.edit.liveness import ENTRY, has_effect, remove_unused
from roundtrip.edit.refusals import Refused, listed
from roundtrip.edit.tapes import Place, Writes, derive, places, substitute, tensors_of
from roundtrip.exporters.tape import ALIAS, Call, Step, Value
from roundtrip.program.graph import Struct, Tree, leaves
from roundtrip.program.scope import TensorSpec


def cut(
    model: nn.Module,
    *,
    start: str | None = None,
    end: str | Sequence[str] | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Keep the part from one module to another, both included. Unused weights and inputs go.

    Args:
        start: The module whose input becomes the model's first.
        end: The module whose output becomes the model's. With a list, the model returns a tuple.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> account = roundtrip.edit.cut(model, end="1", example=torch.randn(3, 4))
    >>> model(torch.randn(3, 4)).shape
    torch.Size([3, 8])
    """
    ends = [] if end is None else as_list(end)
    sides = [*([f"from `{start}`"] if start else []), *([f"to {listed(ends)}"] if ends else [])]
    with editing(model, " ".join(["cut", *sides]), example, dry_run) as draft:
        if not sides:
            raise Refused("It needs a place to cut at", "Give `start=`, `end=` or both.")
        first = draft.inner(start) if start else model
        if ends:
            _cut_end(draft, ends, isinstance(end, str))
        if first not in model.modules():
            raise Refused(f"`{start}` comes after the end, or does not lead to it", "Start earlier.")
        if start:
            # A list may have closed up.
            start = next(path for path, module in model.named_modules() if module is first)
            _cut_start(draft, start)
    return draft.account


def _cut_end(draft: Draft, paths: list[str], alone: bool) -> None:
    opened: set[Call] = set()
    for root in draft.roots:
        tape = places(root)
        found = _places_of(draft, paths, tape, last=True)
        place = final = max(found, key=lambda place: place.position)
        while place.caller:
            del place.steps[place.steps.index(place.step) + 1 :]
            place = place.caller
        values = _results_at(found, tape[: final.position + 1])
        for caller in final.callers():
            caller.result = values[found.index(final)]
            caller.stock &= isinstance(draft.captured.modules[caller.path], CHAINS)
        root.result = values[0] if alone else tuple(values)
        _let_out([place for place in found if place is not final])
        opened.update(caller for place in found for caller in place.callers())
    draft.interface = replace(draft.interface, outputs=_named_outputs(draft, paths, ()))
    remove_unused(draft, opened)
    draft.finish("End at another module.")


def _cut_start(draft: Draft, path: str) -> None:
    opened: set[Call] = set()
    entries = []
    for root in draft.roots:
        tape = places(root)
        [place] = _places_of(draft, [path], tape, last=False)
        if not (given := tensors_of(place.step.arguments)[:1]):
            raise Refused(f"`{path}` takes no tensor", "Start at another module.")
        while (source := given[-1].step) and source.target == ALIAS:
            given.append(source.args[0])
        entries.append(new := Value(given[0].dtype, given[0].shape))
        opened.update(place.callers())
        before = tape[: place.position + 1 - len(places(place.step))]
        for earlier in before:
            if has_effect(earlier.step) and earlier.caller and earlier.caller.step in opened:
                earlier.steps.remove(earlier.step)
        stand_ins = dict.fromkeys(given, new) | _sizes_from(new, root, tape, before)
        outer = [p for p in before if isinstance(p.step, Step) and p.caller and p.caller.step in opened]
        arguments = root.arguments
        substitute(outer + tape[len(before) :], stand_ins)
        root.arguments = arguments
        for caller in place.callers():
            if caller is root or new not in tensors_of(caller.arguments):
                caller.arguments = {ENTRY: new} | caller.arguments
    spec = _spec_of(draft, entries[0])
    draft.interface = replace(draft.interface, inputs={ENTRY: spec} | draft.interface.inputs)
    remove_unused(draft, opened)
    draft.finish("Start at another module.")


def _sizes_from(new: Value, root: Call, tape: list[Place], before: list[Place]) -> dict[Value, Value]:
    """Read from the new input the sizes that it has too, so that they keep nothing before it alive."""
    shape, first = new.shape or (), Place(root.steps[0], root.steps, tape[-1])
    sizes = {
        dim: derive(first, "Tensor.size", new, axis, like=Value(torch.int64, None, dim), after=False)
        for axis, dim in enumerate(shape)
        if type(dim) is not int
    }
    early = {*tensors_of(root.arguments), *tensors_of([place.step.result for place in before])}
    return {
        step.result: sizes[step.result.expr]
        for step in (place.step for place in tape if isinstance(place.step, Step))
        if step.target == "Tensor.size" and step.args[0] in early and step.result.expr in sizes
    }


def tap(
    model: nn.Module, path: str | Sequence[str], *, example: Any = None, dry_run: bool = False
) -> Account:
    """Add the outputs of inner modules to the model's own.

    A tensor or a tuple becomes a longer tuple, and a dict gets more keys.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> account = roundtrip.edit.tap(model, "1", example=torch.randn(3, 4))
    >>> logits, hidden = model(torch.randn(3, 4))
    """
    paths = as_list(path)
    with editing(model, f"tap {listed(paths)}", example, dry_run) as draft:
        if not paths:
            raise Refused("The list names no module", "Give a path, or several.")
        outputs = _named_outputs(draft, paths, draft.interface.outputs)
        for root in draft.roots:
            tape = places(root)
            found = _places_of(draft, paths, tape, last=True)
            values = _results_at(found, tape)
            _let_out(found)
            names = [spec.name for spec in outputs[-len(paths) :]]
            root.result = _extended(root.result, dict(zip(names, values)))
        draft.interface = replace(draft.interface, outputs=outputs)
        draft.is_rewritten = True
        draft.finish("Tap another module.")
    return draft.account


def _extended(result: Tree, new: dict[str, Value]) -> Tree:
    if isinstance(result, Struct):
        return replace(result, fields=result.fields | new)
    if isinstance(result, dict):
        return result | new
    return (*(result if isinstance(result, tuple | list) else [result]), *new.values())


def _places_of(draft: Draft, paths: list[str], tape: list[Place], last: bool) -> list[Place]:
    """Each module's first or last call."""
    found = []
    for path, calls in zip(paths, draft.calls_of([draft.inner(path) for path in paths], tape, last)):
        if not calls:
            mode = "train" if tape[-1].step.training else "eval"
            raise Refused(f"`{path}` is not called in {mode} mode", "Name a module that runs in both modes.")
        found.append(place := calls[-1 if last else 0])
        while place.caller:
            if place.steps is not place.caller.step.steps:
                raise Refused(f"`{path}` runs only inside a branch or a loop", "Name a module outside it.")
            place = place.caller
    return found


def _results_at(found: list[Place], tape: list[Place]) -> list[Value]:
    """The first tensor that each call gives, as it is before anything overwrites it."""
    writes, values = Writes(tape), []
    for place in found:
        if not (results := tensors_of(place.step.result)):
            raise Refused(f"`{place.step.path}` gives no tensor", "Name another module.")
        if writes.first(value := results[0], place.position):
            value = derive(place, "Tensor.clone", value, like=value, after=True)
        values.append(value)
    return values


def _let_out(found: list[Place]) -> None:
    """Only a generated `forward` can return a value beside its result."""
    for place in found:
        for caller in place.callers():
            caller.stock = False


def _named_outputs(draft: Draft, paths: list[str], old: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    taken = {spec.name for spec in leaves((draft.interface.inputs, old), TensorSpec)}
    specs = list(old)
    for path in paths:
        taken.add(name := identifier(path, taken))
        # Tracing fills in the rest.
        specs.append(TensorSpec(name, torch.float32, None))
    return tuple(specs)


def _spec_of(draft: Draft, value: Value) -> TensorSpec:
    tape = draft.captured.tape
    known = zip(tape.inputs, leaves(draft.interface.inputs, TensorSpec))
    names = {dim: label for old, spec in known for dim, label in zip(old.shape or (), spec.shape or ())}
    shape = tuple(dim if type(dim) is int else names.get(dim) for dim in value.shape or ())
    sizes = draft.sizes.shape(value)
    fixed = tuple(axis for axis, dim in enumerate(shape) if type(dim) is int)
    baked = any(spec.enforced for spec in leaves(draft.interface.inputs, TensorSpec))
    name = identifier("features", [spec.name for spec in leaves(draft.interface.inputs, TensorSpec)])
    return TensorSpec(name, value.dtype, shape, sizes, fixed if baked else ())
