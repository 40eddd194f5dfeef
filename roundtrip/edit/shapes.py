"""`set_shapes`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from torch import nn

from roundtrip.edit.account import Account
from roundtrip.edit.draft import Draft, editing
from roundtrip.edit.loosening import Loosening
from roundtrip.edit.refusals import Refused, cause_of
from roundtrip.edit.rows import RowCheck
from roundtrip.edit.snapshot import Snapshot
from roundtrip.edit.tapes import tensors_of
from roundtrip.errors import ExportError
from roundtrip.exporters.capture.inputs import Inputs, Shapes, candidates
from roundtrip.program.graph import leaves
from roundtrip.program.scope import Interface, TensorSpec

# By the position of an input and an axis of it.
Axes = dict[tuple[int, int], Any]
# Names that say that the first axis is no batch.
_SEQUENCE = re.compile("len|time|seq|step|frame", re.IGNORECASE)


def set_shapes(model: nn.Module, shapes: Shapes, *, example: Any = None, dry_run: bool = False) -> Account:
    """Pin free axes of the inputs, or free fixed ones and rewrite the constants that baked them in.

    The first axis is freed only if the model then gives each row the result that it gave before, unless
    its name says that it is no batch: "length", "time", "sequence", "steps" or "frames".

    Args:
        shapes: For each input, in order or by name: an int for a fixed axis, a name or None for a free one.

    >>> model = roundtrip.load(roundtrip.to_onnx(nn.Linear(4, 2), shapes=[(1, 4)]))
    >>> roundtrip.edit.set_shapes(model, [("batch", 4)])
    set the shapes:
      inputs: input ('batch', 4)
      outputs: output ('batch', 2)
    """
    with editing(model, "set the shapes", example, dry_run) as draft:
        if not isinstance(shapes, Mapping | list | tuple):
            raise Refused(f"{shapes!r:.60} is no list or dict of shapes", "Give a shape for each input.")
        old = draft.interface
        new = _declared(model, old, shapes)
        opened = {
            (position, axis): now
            for position, specs in enumerate(zip(_specs(old), _specs(new)))
            for axis, (was, now) in enumerate(zip(*(spec.shape or () for spec in specs)))
            if type(was) is int and now != was
        }
        if opened:
            _open(draft, old, new, opened)
        else:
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
    # What is said of a named axis holds in the inputs that were left out too.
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
        # Saving bakes in whatever is fixed.
        fixed = [
            a for a, dim in enumerate(shape) if type(dim) is int and (a in was.enforced or dim != before[a])
        ]
        specs[position] = replace(spec, shape=shape, example=tuple(sizes), enforced=tuple(fixed))
    return replace(old, inputs=inputs.with_specs(specs).trees)


def _adopt(draft: Draft, new: Interface) -> None:
    draft.interface = new
    draft.finish("Leave that size as it is.")
    for asked, got in zip(_specs(new), _specs(draft.interface)):
        for axis, (wish, dim) in enumerate(zip(asked.shape or (), got.shape or ())):
            if type(dim) is int and type(wish) is not int:
                raise Refused(f"The model needs axis {axis} of `{got.name}` to be {dim}", "Leave it fixed.")


def _open(draft: Draft, old: Interface, new: Interface, opened: Axes) -> None:
    """Leave the code as it is if that works, since it may have been written for any size."""
    is_batch = (0, 0) in opened and not _SEQUENCE.search(str(opened[0, 0]))
    batch = [key for key, now in opened.items() if is_batch and now == opened[0, 0]]
    batch = [key for key in batch if _size(old, key) == _size(old, (0, 0))]
    rows = RowCheck(draft.model, old, dict(reversed(batch)))
    before, state = Snapshot(draft.model), dict(vars(draft))

    def keeps_rows() -> bool:
        return not batch or (_leads_outputs(old, draft.interface) and rows.agree())

    with suppress(Refused):
        _adopt(draft, new)
        if _keeps_free_outputs(old, draft.interface) and keeps_rows():
            return
    before.restore()
    vars(draft).pop("sizes", None)
    vars(draft).update(state)
    primes = dict(
        zip(dict.fromkeys(now or key[1] for key, now in opened.items()), sympy.primerange(100, 1000))
    )
    for root in draft.roots:
        shapes = {
            value: tuple(
                size * primes[opened[position, axis] or axis] if (position, axis) in opened else size
                for axis, size in enumerate(draft.sizes.shape(value))
            )
            for position, value in enumerate(tensors_of(root.arguments))
        }
        changed = {value: shape for value, shape in shapes.items() if shape != draft.sizes.shape(value)}
        draft.is_rewritten |= Loosening(root, draft.sizes, changed, is_batch).has_rewritten
    _adopt(draft, new)
    if not keeps_rows():
        advice = 'Leave the batch size as it is. If that axis is no batch, name it "length" or "time".'
        raise Refused("The rows of a larger batch would affect each other", advice)


def _size(interface: Interface, key: tuple[int, int]) -> Any:
    return (_specs(interface)[key[0]].shape or ())[key[1]]


def _leads_outputs(old: Interface, new: Interface) -> bool:
    """Whether the batch has not slipped to a later axis of an output, as it does in `view(1, -1)`."""
    for was, now in ((a.shape or (), b.shape or ()) for a, b in zip(old.outputs, new.outputs)):
        freed = [a for a, b in zip(was, now) if type(a) is int and type(b) is not int]
        if was[:1] == now[:1] == (_size(old, (0, 0)),) and freed and was[0] not in freed:
            return False
    return True


def _keeps_free_outputs(old: Interface, new: Interface) -> bool:
    """A -1 in a reshape takes up a new size without complaint, but in the wrong axis."""
    names = {dim for spec in _specs(old) for dim in spec.shape or () if type(dim) is str}
    pairs = [pair for a, b in zip(old.outputs, new.outputs) for pair in zip(a.shape or (), b.shape or ())]
    return all(now is not None for was, now in pairs if was in names)
