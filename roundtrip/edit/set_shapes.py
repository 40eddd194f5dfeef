"""`set_shapes`: changing the declared shapes of a model's inputs."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import cycle
from typing import Any

from torch import nn

from roundtrip.codegen.classes import recipe_of
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, editing
from roundtrip.edit.core.refusals import Refused, cause_of
from roundtrip.edit.core.snapshot import Snapshot
from roundtrip.edit.core.tapes import tensors_of
from roundtrip.edit.sizes.batch_check import RowCheck
from roundtrip.edit.sizes.dynamic_batch import DynamicBatch
from roundtrip.edit.sizes.propagation import Problem, Propagation
from roundtrip.edit.sizes.rewrite import apply
from roundtrip.edit.sizes.scalars import check_scalars
from roundtrip.edit.sizes.search import Decisions, settle
from roundtrip.errors import ExportError
from roundtrip.ir.graph import leaves
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.tracer.inputs import Inputs, Shapes, candidates

# By the position of an input and an axis of it.
Axes = dict[tuple[int, int], Any]
# Names that say that the first axis is no batch.
_SEQUENCE = re.compile("len|time|seq|step|frame", re.IGNORECASE)
# Sizes are probed at these multiples. Each is 1 modulo 32, so that strides leave the same remainders.
_PRIMES = (97, 193, 449, 769, 1153, 1601)


def set_shapes(
    model: nn.Module,
    shapes: Shapes,
    *,
    decide: str | Mapping[str, str] | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Specialise dynamic axes of the inputs, make fixed ones dynamic, or give them other sizes.

    Reshapes, grids, masks and position tables that had the old sizes in them are rebuilt. A number that may
    or may not have come from a changed size is never guessed: the refusal names it, with its choices.

    The first axis becomes dynamic only if the model then gives each row the same result as before, unless
    its name says that it is no batch: "length", "time", "sequence", "steps" or "frames".

    Args:
        shapes: For each input, in order or by name: an int for a fixed axis, a name or None if dynamic.
        decide: A choice for each number that a refusal has named, or one for all, such as "follow" or "keep".

    >>> model = roundtrip.load(roundtrip.to_onnx(nn.Linear(4, 2), shapes=[(1, 4)]))
    >>> roundtrip.edit.set_shapes(model, [("batch", 4)])
    set the shapes:
      inputs: input ('batch', 4)
      outputs: output ('batch', 2)
    """
    with editing(model, "set the shapes", example, dry_run) as draft:
        if not isinstance(shapes, Mapping | list | tuple):
            raise Refused(f"{shapes!r:.60} is no list or dict of shapes", "Give a shape for each input.")
        if not isinstance(decide, str | Mapping | None):
            raise Refused(f"`decide` is {decide!r:.60}", "Give a choice, or a dict of choices by name.")
        draft.keeps_sizes = draft.needs_train_tape = True
        old = draft.interface
        new = _declared(model, old, shapes)
        opened = {
            (position, axis): now
            for position, specs in enumerate(zip(_specs(old), _specs(new)))
            for axis, (was, now) in enumerate(zip(*(spec.shape or () for spec in specs)))
            if type(was) is int and now != was
        }
        is_batch = (0, 0) in opened and not _SEQUENCE.search(str(opened[0, 0]))
        first = is_batch and (opened[0, 0], _size(old, (0, 0)))
        batch = {key: now for key, now in opened.items() if (now, _size(old, key)) == first}
        others = {key: now for key, now in opened.items() if key not in batch}
        if batch and others and all(type(now) is int for now in others.values()):
            # Rebuild constants first, before they are expanded over a batch.
            _change_sizes(draft, _with_axes(old, new, others), others, decide)
            others = {}
        if batch:
            _change_batch(draft, _with_axes(old, new, batch) if others else new, batch)
        if others:
            _change_sizes(draft, new, others, decide)
        if not opened:
            _adopt(draft, new)
    return draft.account


def _specs(interface: Interface) -> list[TensorSpec]:
    return leaves(interface.inputs, TensorSpec)


def _declared(model: nn.Module, old: Interface, shapes: Shapes) -> Interface:
    loose = Inputs(old.inputs).with_specs([replace(spec, enforced=()) for spec in _specs(old)])
    try:
        inputs = next(candidates(model, replace(old, inputs=loose.trees), (), shapes, None))
    except ExportError as error:
        raise Refused(cause_of(error), "") from error
    specs, named = inputs.specs, dict[str, int]()
    # A change to a named axis also applies to the inputs that `shapes` leaves out.
    pairs = [pair for was, now in zip(_specs(old), specs) for pair in zip(was.shape or (), now.shape or ())]
    renamed = {was: now for was, now in pairs if type(was) is str and now != was}
    for position, (was, spec) in enumerate(zip(_specs(old), specs)):
        before, shape = was.shape or (), spec.shape or ()
        if (shapes.get(spec.name) if isinstance(shapes, Mapping) else shapes[position]) is None:
            shape = tuple(renamed.get(dim, dim) if type(dim) is str else dim for dim in shape)
        if len(before) != len(shape):
            raise Refused(f"`{spec.name}` has {len(before)} axes", f"Give that many: now it is {before}.")
        sizes = [dim if type(dim) is int else max(size, 2) for dim, size in zip(shape, spec.example or ())]
        sizes = [named.setdefault(dim, size) if type(dim) is str else size for dim, size in zip(shape, sizes)]
        # Saving specialises the graph to fixed sizes, so they are enforced.
        fixed = [
            a for a, dim in enumerate(shape) if type(dim) is int and (a in was.enforced or dim != before[a])
        ]
        specs[position] = replace(spec, shape=shape, example=tuple(sizes), enforced=tuple(fixed))
    return replace(old, inputs=inputs.with_specs(specs).trees)


def _adopt(draft: Draft, new: Interface) -> None:
    draft.interface = replace(draft.interface, inputs=new.inputs)
    draft.finish("Leave that size as it is.")
    for asked, got in zip(_specs(new), _specs(draft.interface)):
        for axis, (wish, dim) in enumerate(zip(asked.shape or (), got.shape or ())):
            if type(dim) is int and type(wish) is not int:
                raise Refused(f"The model needs axis {axis} of `{got.name}` to be {dim}", "Leave it fixed.")


def _with_axes(old: Interface, new: Interface, axes: Axes) -> Interface:
    """The old inputs, with only these axes as the new ones have them."""
    specs = _specs(old)
    for position, axis in axes:
        was, now = specs[position], _specs(new)[position]
        shape, example = list(was.shape or ()), list(was.example or ())
        shape[axis], example[axis] = (now.shape or ())[axis], (now.example or ())[axis]
        enforced = sorted({*was.enforced} - {axis} | {*now.enforced} & {axis})
        specs[position] = replace(was, shape=tuple(shape), example=tuple(example), enforced=tuple(enforced))
    return replace(old, inputs=Inputs(old.inputs).with_specs(specs).trees)


def _works_as_it_is(draft: Draft, new: Interface, is_right: Callable[[], bool]) -> bool:
    """Try the new shapes on the unchanged code, which may suit any size. On failure, restore the draft."""
    old, before, state = draft.interface, Snapshot(draft.model), dict(vars(draft))
    with suppress(Refused):
        _adopt(draft, new)
        if _keeps_dynamic_outputs(old, draft.interface) and is_right():
            return True
    before.restore()
    vars(draft).pop("sizes", None)
    vars(draft).update(state)
    draft.interface = old
    return False


def _change_batch(draft: Draft, new: Interface, batch: Axes) -> None:
    """This guesses where the batch size was baked in, and checks the guess by running the model."""
    old = draft.interface
    rows = RowCheck(draft.model, old, dict(reversed(batch)))

    def keeps_rows() -> bool:
        return _leads_outputs(old, draft.interface) and rows.agree()

    if _works_as_it_is(draft, new, keeps_rows):
        return
    for root in draft.roots:
        shapes = {
            value: tuple(
                size * _PRIMES[0] if (position, axis) in batch else size
                for axis, size in enumerate(draft.sizes.shape(value))
            )
            for position, value in enumerate(tensors_of(root.arguments))
        }
        changed = {value: shape for value, shape in shapes.items() if shape != draft.sizes.shape(value)}
        draft.captured.dropped.update(DynamicBatch(root, draft.sizes, changed).guards)
    draft.interface, draft.is_rewritten = replace(draft.interface, keeps_sizes=False), True
    _adopt(draft, new)
    if not keeps_rows():
        advice = 'Leave the batch size as it is. If that axis is no batch, name it "length" or "time".'
        raise Refused("The rows of a larger batch would affect each other", advice)


def _change_sizes(draft: Draft, new: Interface, axes: Axes, decide: Decisions) -> None:
    old, probes = draft.interface, list(_probes(draft.interface, axes))
    if old.keeps_sizes:
        written = Propagation(Problem(draft, probes[0], trusts_numbers=True), {})
        check_scalars(written)
        # Code that has a size in a reshape or a constant may have it in its other numbers too.
        is_general = not (written.tables or written.rewrites or written.stores_sizes)
        # The user's own code takes its branches anew. A generated class has only the side that was traced.
        modules = [draft.captured.modules[guard.path] for guard in written.failed_guards]
        is_general &= not any(recipe_of(type(module)) for module in modules)
        if is_general and _works_as_it_is(draft, new, lambda: True):
            return
    problems = [Problem(draft, changes, trusts_numbers=False) for changes in probes]
    apply(settle(problems, decide))
    _adopt(draft, new)
    if not _keeps_dynamic_outputs(old, draft.interface):
        raise Refused("A reshape would move part of that axis into another", "Leave that size as it is.")


def _probes(old: Interface, axes: Axes) -> Iterator[dict[tuple[int, int], tuple[int, int | None]]]:
    """Sizes to probe the axes at: first independently, and then together where they change alike."""
    ratios = {
        key: Fraction(now, _size(old, key) or 1) if type(now) is int else now for key, now in axes.items()
    }
    apart: dict[tuple[int, int], Any] = {}
    for (position, axis), ratio in ratios.items():
        earlier = sum(key[0] == position and ratios[key] == ratio for key in apart)
        apart[position, axis] = ratio, 0 if type(ratio) is str else earlier
    for groups in [apart, ratios] if len({*apart.values()}) > len({*ratios.values()}) else [apart]:
        primes = dict(zip(dict.fromkeys(groups.values()), cycle(_PRIMES)))
        yield {
            key: (_size(old, key) * primes[groups[key]], now if type(now) is int else None)
            for key, now in axes.items()
        }
    # Sizes may be related by a sum, as a cache's and a mask's are. If all move one way, none hides another.
    if all(type(now) is int for now in axes.values()) and len({ratio > 1 for ratio in ratios.values()}) == 1:
        yield {key: (now, now) for key, now in axes.items()}


def _size(interface: Interface, key: tuple[int, int]) -> Any:
    return (_specs(interface)[key[0]].shape or ())[key[1]]


def _leads_outputs(old: Interface, new: Interface) -> bool:
    """Whether the batch has not slipped to a later axis of an output, as it does in `view(1, -1)`."""
    for was, now in ((a.shape or (), b.shape or ()) for a, b in zip(old.outputs, new.outputs)):
        dynamic = [a for a, b in zip(was, now) if type(a) is int and type(b) is not int]
        if was[:1] == now[:1] == (_size(old, (0, 0)),) and dynamic and was[0] not in dynamic:
            return False
    return True


def _keeps_dynamic_outputs(old: Interface, new: Interface) -> bool:
    """A -1 in a reshape takes up a new size without complaint, but in the wrong axis."""
    names = {dim for spec in _specs(old) for dim in spec.shape or () if type(dim) is str}
    pairs = [pair for a, b in zip(old.outputs, new.outputs) for pair in zip(a.shape or (), b.shape or ())]
    return all(now is not None for was, now in pairs if was in names)
