"""Resizing the layers around an inserted, replaced or dropped module, so that the shapes fit again."""

from dataclasses import dataclass

import torch

from roundtrip.edit.channels import Change
from roundtrip.edit.channels.axes import NEW, Axis, Obstacle, tie
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import StepPosition, reads_of
from roundtrip.ir.tape import Dim, ModuleCall, Step, Var


@dataclass
class Gap:
    """A call without steps. What follows it still expects the old shape of `result`."""

    call: ModuleCall
    result: Var
    # What will arrive instead.
    shape: tuple[Dim, ...]
    # For a dropped module, the value that will arrive. The layers that make it may be resized too.
    source: Var | None = None

    def mismatches(self) -> list[int]:
        old = self.result.shape or ()
        pairs = enumerate(zip(old, self.shape)) if len(old) == len(self.shape) else ()
        return [place for place, (a, b) in pairs if type(a) is int and type(b) is int and a != b]


def reconcile(draft: Draft, gaps: list[Gap]) -> None:
    """Prefer to resize the layers after a gap, which keeps what those before it have learnt."""
    if not any(gap.mismatches() for gap in gaps):
        return
    change = Change(draft)
    ties = change.ties
    for gap in gaps:
        if gap.source is None:
            ties.lock(reads_of(gap.call), Obstacle(None, "joins the new module's input and output"))
        elif len(gap.shape) == len(ties[gap.result]):
            for one, other in zip(ties[gap.source], ties[gap.result]):
                if one.size == other.size:
                    tie(one, other, Obstacle(None))
    windows = {step for step, _ in ties.windows}
    for gap, place in [(one, place) for one in gaps for place in one.mismatches()]:
        after = ties[gap.result][place]
        before = ties[gap.source][place] if gap.source else None
        size = before.new_size() if before else gap.shape[place]
        if change.reach(after, size) or (before and change.reach(before, after.new_size())):
            continue
        if (atom := after.find()).kind != "atom" or not atom.obstacle or atom.obstacle.step not in windows:
            refusal = change.refusal(after, size, None)
            sizes = f"{size} channels would arrive where {after.size} are expected"
            raise Refused(f"{sizes}. {refusal.obstacle}", f"Put in a module that gives {after.size}.")
        _stretch(atom, size)
    for step, count in ties.windows:
        _slide_again(change, step, count)
    change.make()


def needs_copy(draft: Draft, place: StepPosition, writer: StepPosition | None) -> bool:
    """Whether a place has to hand on a copy, since a later step overwrites what it gives.

    An in-place activation is switched off instead.
    """
    if writer is None:
        return False
    module = draft.captured.modules[writer.step.path]
    if writer.caller and writer.caller.step.stock and "inplace" in vars(module):
        vars(module)["inplace"] = False
        return False
    if place.caller:
        place.caller.step.stock, draft.is_rewritten = False, True
    return True


def _stretch(atom: Axis, size: int) -> None:
    """Spread the old positions evenly over the new."""
    nearest = torch.arange(size) * atom.size // size
    atom.wanted, atom.plan = size, nearest.where(nearest != nearest.roll(1), NEW)
    atom.plan[0] = 0


def _slide_again(change: Change, step: Step, count: int) -> None:
    """Carry a change of height or width through a convolution or a pool."""
    ties, x = change.ties, step.args[0]
    if not any(axis.is_changed for axis in ties[x][-count:]):
        return
    shape = (*(axis.size for axis in ties[x][:-count]), *(axis.new_size() for axis in ties[x][-count:]))
    result, new = next(iter(change.draft.sizes.rerun(step, {x: shape}).items()))
    for axis, size in zip(ties[result][-count:], new[-count:]):
        if axis.find().kind == "atom" and axis.new_size() != size:
            _stretch(axis.find(), size)
