"""Sizes that one path through a module fixes or needs equal, although another path takes any."""

from dataclasses import replace
from typing import Any

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Dim, Var, steps_in
from roundtrip.tracer.control.copying import Steps
from roundtrip.tracer.symbolic_sizes import Specialisation, SymbolicSizes


class SideNeeds:
    def __init__(self, sizes: SymbolicSizes) -> None:
        self._sizes = sizes
        self._before = dict(sizes.settled), dict(sizes.specialised)
        # The same two tables after the first path that has added to them.
        self.found: tuple[dict[Dim, Dim], dict[Dim, Specialisation]] | None = None
        # For each path that has returned: what it has settled, and the axes that it computes with.
        self._paths: list[tuple[dict[Dim, Dim], set[Dim]]] = []

    def set_aside(self, steps: Steps | None, conditions: list[Any]) -> None:
        """Undo what the last path has settled, so that the next one shows its own needs.

        `steps` are all of the path's, if it has returned.
        """
        sizes = self._sizes
        if steps is not None:
            calls = (step for step in steps_in(*steps) if getattr(step.result, "shape", ()) is not None)
            given = leaves([(step.args, step.kwargs) for step in calls], Var)
            used = {*conditions, *(x.expr for x in given if x.shape is None)}
            self._paths.append((dict(sizes.settled), set().union(*map(sizes.axes_of, used))))
        if len(sizes.settled) != len(self._before[0]):
            self.found = self.found or (sizes.settled, sizes.specialised)
            sizes.settled, sizes.specialised = dict(self._before[0]), dict(self._before[1])

    def settle(self) -> bool:
        """Apply the first needs that were found. Returns whether there were any."""
        if self.found is None:
            return False
        sizes = self._sizes
        sizes.settled, sizes.specialised = self.found
        for symbol, size in sizes.settled.items():
            # Nothing raises on these paths, so they must not get the wrong size.
            others = [used for own, used in self._paths if own.get(symbol, symbol) != own.get(size, size)]
            if others and size.is_Symbol:
                sizes.broadcast.add(frozenset((symbol, size)))
            elif symbol in sizes.specialised and any(symbol in used for used in others):
                sizes.specialised[symbol] = replace(sizes.specialised[symbol], by_layer=False)
        return True
