"""`cut` and `tap`: keeping part of a model, and returning inner tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from roundtrip.edit.core.account import Account
from roundtrip.edit.core.dead_code import ENTRY, has_effect, remove_unused
from roundtrip.edit.core.draft import Draft, as_list, editing
from roundtrip.edit.core.file_names import CHAINS, Spot
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.tapes import StepPosition, Writes, derive, places, substitute, tensors_of
from roundtrip.ir.graph import Struct, Tree, leaves
from roundtrip.ir.names import identifier
from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import ALIAS, ModuleCall, Step, Var
from roundtrip.onnx.opaque_nodes import UNRANKED, UNTYPED


def cut(
    model: nn.Module,
    *,
    start: str | None = None,
    end: str | Sequence[str] | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Keep the part from one module to another, both included. Unused weights and inputs go.

    A place is a module's path, or the name of a tensor or a node in the file that the model came from.

    Args:
        start: Where the model's new first input is: that tensor, or the input of that module or node.
        end: Where its output is. With a list, the model returns a tuple.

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
        _unshare(draft, [*ends, *([start] if start else [])])
        first = draft.inner(start) if start and draft.is_path(start) else model
        if ends:
            _cut_end(draft, ends, isinstance(end, str))
        if first not in model.modules():
            raise Refused(f"`{start}` comes after the end, or does not lead to it", "Start earlier.")
        if start and (first is not model or draft.spot(start, places(draft.roots[0]), is_input=True).place):
            # Cutting the end may have renumbered a list, so look the path up again.
            _cut_start(draft, next(path for path, m in model.named_modules() if m is first) or start)
    return draft.account


def _unshare(draft: Draft, names: list[str]) -> None:
    for name in filter(draft.is_path, names):
        draft.unshare(name)


def _cut_end(draft: Draft, paths: list[str], alone: bool) -> None:
    opened: set[ModuleCall] = set()
    outputs = _named_outputs(draft, paths, ())
    for root in draft.roots:
        tape = places(root)
        found, given = _results_of(draft, paths, tape)
        place = final = max(found, key=lambda place: place.position)
        while place.caller:
            del place.steps[place.steps.index(place.step) + 1 :]
            place = place.caller
        values = _before_writes(found, given, tape[: final.position + 1])
        for caller in final.callers():
            caller.result = values[found.index(final)]
            caller.stock &= isinstance(draft.captured.modules[caller.path], CHAINS)
        root.result = values[0] if alone else tuple(values)
        for place in found:
            opened.update(place.callers())
            if place is not final:
                place.regenerate_callers()
    before = draft.interface
    draft.interface = replace(before, outputs=outputs, cut_off=before.cut_off or before.outputs)
    remove_unused(draft, opened)
    draft.finish("End at another module.")


def _cut_start(draft: Draft, path: str) -> None:
    opened: set[ModuleCall] = set()
    entries = []
    for root in draft.roots:
        tape = places(root)
        if draft.is_path(path):
            [place] = _places_of(draft, [path], tape, last=False)
            given, start = tensors_of(place.step.arguments)[:1], place.position + 1 - len(places(place.step))
        else:
            place, value = _inner(draft.spot(path, tape, is_input=True), path)
            given, start = [value], place.position + 1
        if not given:
            raise Refused(f"`{path}` takes no tensor", "Start at another module.")
        _check_typed(given[0], path)
        while (source := given[-1].step) and source.target == ALIAS:
            given.append(source.args[0])
        entries.append(new := Var(given[0].dtype, given[0].shape, wrappers=given[0].wrappers))
        opened.update(place.callers())
        before = tape[:start]
        for earlier in before:
            if has_effect(earlier.step) and earlier.caller and earlier.caller.step in opened:
                earlier.steps.remove(earlier.step)
        replacements = dict.fromkeys(given, new) | _sizes_from(new, root, tape, before)
        outer = [p for p in before if isinstance(p.step, Step) and p.caller and p.caller.step in opened]
        arguments = root.arguments
        substitute(outer + tape[len(before) :], replacements)
        root.arguments = arguments
        for caller in place.callers():
            if caller is root or new not in tensors_of(caller.arguments):
                caller.arguments = {ENTRY: new} | caller.arguments
    spec = _spec_of(draft, entries[0])
    if not draft.is_path(path):
        spec = replace(spec, name=draft.locator.tensor_name(path, is_input=True))
    draft.interface = replace(draft.interface, inputs={ENTRY: spec} | draft.interface.inputs)
    remove_unused(draft, opened)
    draft.finish("Start at another module.")


def _check_typed(value: Var, name: str) -> None:
    if {UNRANKED, UNTYPED} & {*value.wrappers}:
        raise Refused(
            f"`{name}` comes from an opaque node, and the file does not say its dtype and rank",
            "Name another place, or declare it in the file's `value_info`.",
        )


def _sizes_from(
    new: Var, root: ModuleCall, tape: list[StepPosition], before: list[StepPosition]
) -> dict[Var, Var]:
    """Read sizes from the new input where it has them, so that they keep no earlier step alive."""
    shape, first = new.shape or (), StepPosition(root.steps[0], root.steps, tape[-1])
    sizes = {
        dim: derive(first, "Tensor.size", new, axis, like=Var(torch.int64, None, dim))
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
    """Add the outputs of inner modules, or tensors and nodes of the model's file, to the model's own.

    A tensor or a tuple becomes a longer tuple, and a dict gets more keys.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> account = roundtrip.edit.tap(model, "1", example=torch.randn(3, 4))
    >>> logits, hidden = model(torch.randn(3, 4))
    """
    paths = as_list(path)
    with editing(model, f"tap {listed(paths)}", example, dry_run) as draft:
        if not paths:
            raise Refused("The list names no module", "Give a path, or several.")
        _unshare(draft, paths)
        outputs = _named_outputs(draft, paths, draft.interface.outputs)
        for root in draft.roots:
            tape = places(root)
            found, given = _results_of(draft, paths, tape)
            values = _before_writes(found, given, tape)
            for place in found:
                place.regenerate_callers()
            names = [spec.name for spec in outputs[-len(paths) :]]
            root.result = _extended(root.result, dict(zip(names, values)))
        draft.interface = replace(draft.interface, outputs=outputs)
        draft.is_rewritten = True
        draft.finish("Tap another module.")
    return draft.account


def _extended(result: Tree, new: dict[str, Var]) -> Tree:
    if isinstance(result, Struct):
        return replace(result, fields=result.fields | new)
    if isinstance(result, dict):
        return result | new
    return (*(result if isinstance(result, tuple | list) else [result]), *new.values())


def _places_of(draft: Draft, paths: list[str], tape: list[StepPosition], last: bool) -> list[StepPosition]:
    """Each module's first or last call."""
    found = []
    for path, calls in zip(paths, draft.calls_of([draft.inner(path) for path in paths], tape, last)):
        if not calls:
            mode = "train" if tape[-1].step.training else "eval"
            raise Refused(f"`{path}` is not called in {mode} mode", "Name a module that runs in both modes.")
        found.append(place := calls[-1 if last else 0])
        while place.caller:
            if place.steps is not place.caller.step.steps:
                advice = "Name a module outside it. If sizes decide that, fix them first with `set_shapes`."
                raise Refused(f"`{path}` runs only inside a branch or a loop", advice)
            place = place.caller
    return found


def _inner(spot: Spot, name: str) -> tuple[StepPosition, Var]:
    if spot.place is None:
        raise Refused(f"`{name}` is at the model's input", "Name a later place.")
    return spot.place, spot.value


def _results_of(
    draft: Draft, names: list[str], tape: list[StepPosition]
) -> tuple[list[StepPosition], list[Var]]:
    """The place and the tensor for each name. A module stands for the first tensor of its last call."""
    paths = list(filter(draft.is_path, names))
    found = {name: _inner(draft.spot(name, tape), name) for name in names if name not in paths}
    for path, place in zip(paths, _places_of(draft, paths, tape, last=True)):
        if not (results := tensors_of(place.step.result)):
            raise Refused(f"`{path}` gives no tensor", "Name another module.")
        found[path] = place, results[0]
    for name in names:
        _check_typed(found[name][1], name)
    return [found[name][0] for name in names], [found[name][1] for name in names]


def _before_writes(found: list[StepPosition], given: list[Var], tape: list[StepPosition]) -> list[Var]:
    """The tensors at those places, before anything overwrites them."""
    writes = Writes(tape)
    return [
        derive(place, "Tensor.clone", x, like=x, after=True) if writes.first(x, place.position + 1) else x
        for place, x in zip(found, given)
    ]


def _named_outputs(draft: Draft, paths: list[str], old: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    """The old outputs and one for each path. A tensor of the file keeps its name."""
    taken = {spec.name for spec in leaves((draft.interface.inputs, old), TensorSpec)}
    specs = list(old)
    for path in paths:
        name = identifier(path, taken) if draft.is_path(path) else draft.locator.tensor_name(path)
        if name in taken:
            raise Refused(f"`{name}` is an input or an output already", "Leave it out.")
        taken.add(name)
        # Tracing fills in the rest.
        specs.append(TensorSpec(name, torch.float32, None))
    return tuple(specs)


def _spec_of(draft: Draft, value: Var) -> TensorSpec:
    tape = draft.captured.tape
    known = zip(tape.inputs, draft.input_specs)
    names = {dim: label for old, spec in known for dim, label in zip(old.shape or (), spec.shape or ())}
    shape = tuple(dim if type(dim) is int else names.get(dim) for dim in value.shape or ())
    # Where sizes depend on data, as after an opaque node, tracing finds some that the next layers take.
    is_known = all(draft.captured.sizes.hint(dim) is not None for dim in value.shape or ())
    sizes = draft.sizes.shape(value) if is_known else None
    fixed = tuple(axis for axis, dim in enumerate(shape) if type(dim) is int)
    baked = any(spec.enforced for spec in draft.input_specs)
    name = identifier("features", [spec.name for spec in draft.input_specs])
    return TensorSpec(name, value.dtype, shape, sizes, fixed if baked else (), value.wrappers)
