"""Restoring the axis that a model squeezes from a head with one output, so that it can have more."""

from roundtrip.edit.channels.axes import Axis
from roundtrip.edit.channels.tensor_rules import elementwise
from roundtrip.edit.channels.ties import RULES, Ties
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.tapes import function_of, reads_of, tensors_of
from roundtrip.ir.tape import ALIAS, Step, Var, steps_in

_SQUEEZES = ("squeeze", "view", "reshape", "flatten", "getitem", "select")


def keep_squeezed_axis(draft: Draft, ties: Ties, axis: Axis) -> bool:
    """Rewrite the steps that remove an axis of size 1, if nothing after them depends on the shape."""
    if axis.size != 1:
        return False
    squeezes: dict[Step, tuple[int, ...]] = {}
    squeezed: set[Var] = set()
    for step in steps_in(*draft.roots):
        if not (given := tensors_of(reads_of(step))):
            continue
        if not squeezed.intersection(given):
            if (others := _removed_with(axis, step, ties)) is None:
                continue
            squeezes[step] = others
        elif len(given) > 1 or RULES.get(function_of(step)) is not elementwise:
            return False
        squeezed.update(tensors_of(step.result))
    for step, others in squeezes.items():
        step.target, step.kwargs = "Tensor.squeeze" if others else ALIAS, {}
        step.args = (step.args[0], others) if others else step.args[:1]
        draft.is_rewritten = True
    return bool(squeezes)


def _removed_with(axis: Axis, step: Step, ties: Ties) -> tuple[int, ...] | None:
    """If all that a step does is to remove this axis and others of size 1: the places of those others."""
    if function_of(step) not in _SQUEEZES or not step.args:
        return None
    shape, own = step.args[0].shape, [other.find() is axis.find() for other in ties[step.args[0]]]
    if not any(own):
        return None
    for others in ((), tuple(at for at, dim in enumerate(shape) if dim == 1 and not own[at])):
        if step.result.shape == tuple(dim for at, dim in enumerate(shape) if not (own[at] or at in others)):
            return others
    return None
