"""Looking things up on a tape, and changing it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import ALIAS, Body, ModuleCall, Step, Var, root_of

_OVERWRITABLE = re.compile(r"F\.(linear|conv.*|.*_norm)|.*\.(add|mul)")


@dataclass(eq=False)
class StepPosition:
    """A step or a module call, the list that it is in, and the place of the call around it."""

    step: Any
    steps: list[Step | ModuleCall]
    caller: StepPosition | None
    # Its index in the list that `places` gave.
    position: int = 0

    def callers(self) -> Iterator[ModuleCall]:
        """From the innermost to the root."""
        place = self.caller
        while place:
            yield place.step
            place = place.caller

    def regenerate_callers(self) -> None:
        """Give each module around this place a generated `forward`, which can pass on extra values."""
        for caller in self.callers():
            caller.stock = False

    def add(self, step: Step | ModuleCall, *, after: bool) -> None:
        self.steps.insert(self.steps.index(self.step) + after, step)


def places(root: Step | ModuleCall) -> list[StepPosition]:
    """Everything on a tape in the order in which it ends, so a call comes after its own steps."""
    found: list[StepPosition] = []

    def visit(steps: list[Step | ModuleCall], caller: StepPosition | None) -> None:
        for step in steps:
            place = StepPosition(step, steps, caller)
            if isinstance(step, ModuleCall):
                visit(step.steps, place)
            else:
                for body in bodies_of(step):
                    visit(body.steps, caller)
            place.position = len(found)
            found.append(place)

    visit([root], None)
    return found


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def bodies_of(step: Step) -> list[Body]:
    return [item for item in step.args if type(item) is Body]


def tensors_of(tree: Tree) -> list[Var]:
    return [value for value in leaves(tree, Var) if value.shape is not None]


def operands_of(step: Step) -> list[Var]:
    return tensors_of((step.args, step.kwargs))


def reads_of(step: Step | ModuleCall) -> list[Var]:
    """What a step takes. For a call: what it is given, not what its steps take."""
    given = step.arguments if isinstance(step, ModuleCall) else (step.args, step.kwargs)
    outputs = [] if isinstance(step, ModuleCall) else [body.output for body in bodies_of(step)]
    return leaves((given, step.borrowed, outputs), Var)


def function_of(step: Step) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__add__`."""
    return step.target.rpartition(".")[2].strip("_")


def sizes_in(*arguments: Any) -> list[Any]:
    """The entries of `(2, 3)`, `((2, 3),)` or `{"size": (2, 3)}`."""
    return leaves(arguments, object)


def substitute(later: list[StepPosition], new: Mapping[Var, Var]) -> None:
    """Replace values in the arguments of these steps and calls, and in the calls' results."""

    def swap(tree: Tree) -> Tree:
        return map_tree(lambda leaf: new.get(leaf, leaf) if type(leaf) is Var else leaf, tree)

    for place in later:
        step = place.step
        step.args, step.kwargs, step.borrowed = swap((step.args, step.kwargs, step.borrowed))
        if isinstance(step, ModuleCall):
            step.arguments, step.result = swap((step.arguments, step.result))
        else:
            step.writes = swap(step.writes)
            for value in leaves(step.result, Var):
                value.base = swap(value.base)
            for body in bodies_of(step):
                body.output = swap(body.output)


class Writes:
    """The steps on a tape that change a value in place."""

    def __init__(self, tape: list[StepPosition]) -> None:
        self._writers: dict[Var, list[StepPosition]] = defaultdict(list)
        for place in tape:
            if isinstance(place.step, Step) and place.step.writes:
                self._writers[root_of(place.step.writes)].append(place)

    def first(self, value: Var, start: int) -> StepPosition | None:
        """The first that changes this value, from a position on."""
        writers = self._writers.get(root_of(value), [])
        at = bisect_left(writers, start, key=lambda place: place.position)
        return writers[at] if at < len(writers) else None


def is_overwritable(value: Var) -> bool:
    """Whether the step that made a tensor gave it memory of its own, and does not need it for a gradient."""
    step = unaliased(value).step
    return step is not None and _OVERWRITABLE.fullmatch(step.target) is not None


def derive(place: StepPosition, target: str, *args: Any, like: Var, after: bool = False) -> Var:
    """Put a new step beside a place. Its result has the type and shape of another value."""
    result = Var(like.dtype, like.shape, like.expr)
    path = place.caller.step.path if place.caller else ""
    result.step = Step(target, args, {}, result, state=place.step.state, path=path)
    place.add(result.step, after=after)
    return result


def unaliased(value: Any) -> Any:
    while type(value) is Var and value.step is not None and value.step.target == ALIAS:
        value = value.step.args[0]
    return value
