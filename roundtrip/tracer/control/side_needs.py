"""Sizes that one path through a module fixes or needs equal, although another path takes any."""

from dataclasses import replace
from typing import Any

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Body, Dim, ModuleCall, Var, steps_in
from roundtrip.tracer.control.copying import Steps
from roundtrip.tracer.symbolic_sizes import Specialisation, SymbolicSizes


class SideNeeds:
    def __init__(self, sizes: SymbolicSizes) -> None:
        self._sizes = sizes
        self._before = dict(sizes.settled), dict(sizes.specialised)
        # The same two tables after the first path that has added to them.
        self.found: tuple[dict[Dim, Dim], dict[Dim, Specialisation]] | None = None
        # The axes that some path computes with, and leaves dynamic.
        self._used: set[Dim] = set()

    def set_aside(self, steps: Steps | None, conditions: list[Any]) -> None:
        """Undo what the last path has settled, so that the next one shows its own needs.

        `steps` are all of the path's, if it has returned.
        """
        sizes = self._sizes
        if steps is not None:
            calls = (step for step in steps_in(*steps) if getattr(step.result, "shape", ()) is not None)
            given = leaves([(step.args, step.kwargs) for step in calls], Var)
            used = {*conditions, *(x.expr for x in given if x.shape is None)}
            self._used.update(*map(sizes.axes_of, used))
        if len(sizes.settled) != len(self._before[0]):
            self.found = self.found or (sizes.settled, sizes.specialised)
            sizes.settled, sizes.specialised = dict(self._before[0]), dict(self._before[1])

    def settle(self) -> bool:
        """Apply the first needs that were found. Returns whether there were any."""
        if self.found is None:
            return False
        sizes = self._sizes
        sizes.settled, sizes.specialised = self.found
        for symbol, why in sizes.specialised.items():
            # No layer raises on such a path, so the loaded model has to check the size.
            if symbol in self._used:
                sizes.specialised[symbol] = replace(why, by_layer=False)
        return True


def loosen_merged_axes(root: ModuleCall, sizes: SymbolicSizes) -> None:
    """Axes that a side needs equal may differ where it is not taken, as those that are broadcast may."""
    conds = [step.args for step in steps_in(root) if step.target == "cond"] if sizes.merged else []
    lines = {f" at {step.line} " for body in leaves(conds, Body) for step in steps_in(*body.steps)}
    sizes.broadcast.update(pair for pair, why in sizes.merged.items() if any(x in why.reason for x in lines))
