"""What the paths through a module call leave behind: its result, and their changes to the Python state."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from roundtrip.ir.tape import Var
from roundtrip.tracer.control.joining import Stretch, Unjoinable
from roundtrip.tracer.control.python_state import StateWalker
from roundtrip.tracer.model_state import ModelState, StateChange
from roundtrip.tracer.proxy import TracedNumber, TracedTensor
from roundtrip.tracer.tracer import Tracer

# The objects that one path leaves, by where they are. The result is under None.
Ending = dict[Any, Any]


class Endings(dict[Stretch, Ending]):
    """By the last stretch of each path."""

    def __init__(self, tracer: Tracer, state: ModelState, walker: StateWalker) -> None:
        self._tracer, self._state, self._walker = tracer, state, walker
        self._changes: dict[Any, StateChange] = {}

    def present(self, result: Any) -> Ending:
        """That of the run which has just returned."""
        changes = self._state.changes()
        self._changes |= changes
        return {where: change.current() for where, change in changes.items()} | {None: result}

    def line_up(self) -> Ending:
        """Give each last stretch its values, in one order. Returns one path's objects, to be filled in.

        The Python state has to be as it was before the call.
        """
        untouched = {where: change.current() for where, change in self._changes.items()}
        structures: dict[Any, Any] = {}

        def leaf(values: list[Any], where: Any, item: Any) -> tuple[Any, Any]:
            if not _may_differ(item, where):
                return repr(item), item
            values.append(self._tracer.tree(item))
            return isinstance(item, torch.Tensor), item

        for stretch, ending in self.items():
            ending = {None: None} | untouched | ending
            for where, item in ending.items():
                structure, _ = self._walker.walk(item, partial(leaf, stretch.handed_on, where))
                if structures.setdefault(where, structure) == structure:
                    continue
                if where is None:
                    raise Unjoinable("they return different kinds of result")
                change = self._changes[where]
                failure = Unjoinable(
                    f"they leave different things in `{change.origin.name}`, which is no buffer"
                )
                failure.change = change
                raise failure
        return ending

    def put_back(self, ending: Ending, values: Iterator[Any]) -> Any:
        """Fill those objects with the joined values, and store them. Returns the result."""
        tracer, frame, proxies = self._tracer, self._tracer.frame, dict[Var, Any]()

        def leaf(where: Any, item: Any) -> tuple[None, Any]:
            if not _may_differ(item, where):
                return None, item
            if type(value := next(values)) is not Var:
                return None, value
            if value not in proxies:
                proxies[value] = tracer.proxy_for(value) if value.tensor is None else value.tensor
            return None, proxies[value]

        filled = {where: self._walker.walk(item, partial(leaf, where))[1] for where, item in ending.items()}
        assigned, steps = set(tracer.history.assigned.values()), frame.steps
        for where, change in self._changes.items():
            # A submodule that has replaced its own buffer has done so on the tape too.
            is_recorded = type(item := filled[where]) is TracedTensor and item.value in assigned
            frame.steps = [] if is_recorded else steps
            change.put(item)
        frame.steps = steps
        return filled[None]


def _may_differ(item: Any, where: Any) -> bool:
    """A plain number may differ in the result. In an attribute, a later call could depend on it."""
    return isinstance(item, torch.Tensor | TracedNumber) or (
        where is None and type(item) in (int, float, bool)
    )
