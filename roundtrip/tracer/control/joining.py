"""From the paths through one module call to nested `cond`s, each of which ends where its two sides meet."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from roundtrip.ir.functions import ASSIGN
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Body, Dim, ModuleCall, Step, Var, root_of, steps_in, written_by
from roundtrip.limits import MAX_NESTING
from roundtrip.tracer.control.copying import Copier, StepPattern, Steps, Unavailable, results_of
from roundtrip.tracer.model_state import StateChange
from roundtrip.tracer.symbolic_numbers import opposite_call
from roundtrip.tracer.symbolic_sizes import Hints
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.unknown_sizes import either


class Unjoinable(BaseException):
    """Why the two sides of a branch cannot both be kept. No `except` in the model may catch this."""

    # The attribute that the sides leave different, if that is why.
    change: StateChange | None = None


@dataclass(eq=False)
class Branch:
    """A test, and one state of the Python code in which it is reached. Several paths may reach that."""

    line: str = ""
    # The sides that the first run to get here took, its sizes, and the conditions on sizes that led here.
    route: tuple[bool, ...] = ()
    axes: Hints = field(default_factory=dict)
    conditions: tuple[Any, ...] = ()
    # What is tested, if that is a condition on sizes.
    condition: Any = None
    is_shared: bool = False
    # None for a side that raises, or that no size was found for.
    sides: dict[bool, Stretch | None] = field(default_factory=dict)


@dataclass(eq=False)
class Stretch:
    """The steps from one branch to the next, and the values that the code holds at each, its test first."""

    given: list[Var]
    steps: Steps
    end: Branch
    handed_on: list[Any]


Arm = tuple[Steps, list[Any]]


class Joiner:
    def __init__(self, tracer: Tracer, end: Branch, inner: set[Var], first_made: dict[Var, Var]) -> None:
        """`inner` has what the runs made. One that repeated a stretch has the stretch's in `first_made`."""
        self.tracer, self.end, self.inner, self.first_made = tracer, end, inner, first_made
        self.originals: dict[Step, Step] = {}
        self._defined: ChainMap[Var, Var] = ChainMap()
        # Each run has its own symbols for the sizes that depend on data.
        self._sizes: dict[Dim, Dim] = {}
        self._onward: dict[Branch, list[Branch] | None] = {end: [end]}
        for new, old in first_made.items():
            self._rename_sizes(new, old)

    def join(self, start: Stretch) -> Arm:
        """The steps of the whole call, and its values at the end."""
        try:
            return self._follow(start, [], self.end)
        except Unavailable:
            raise Unjoinable(
                "a tensor from one side is read later, through an iterator or a closure"
            ) from None

    def _passes(self, branch: Branch) -> list[Branch] | None:
        """The branches that every path from this one goes through, in order. None if all paths raise."""
        if branch not in self._onward:
            ways = [self._passes(stretch.end) or [] for stretch in self._open_sides(branch).values()]
            self._onward[branch] = [branch, *(b for b in ways[0] if b in ways[-1])] if ways else None
        return self._onward[branch]

    def _open_sides(self, branch: Branch) -> dict[bool, Stretch]:
        return {side: way for side, way in branch.sides.items() if way and self._passes(way.end)}

    def _follow(self, stretch: Stretch, values: list[Any], until: Branch) -> Arm:
        steps: Steps = []
        values, branch = self._copy(stretch, values, steps), stretch.end
        while branch is not until:
            sides = self._open_sides(branch)
            if len(sides) == 1:
                [(side, stretch)] = sides.items()
                self._require(branch, values[0], side, steps)
                values, branch = self._copy(stretch, values, steps), stretch.end
                continue
            if len(self._defined.maps) >= MAX_NESTING:
                raise Unjoinable(f"{MAX_NESTING} branches lie inside each other")
            meeting, arms = (self._passes(branch) or [])[1], []
            for side in (True, False):
                self._defined = self._defined.new_child()
                arms.append(self._follow(sides[side], values, meeting))
                self._defined = self._defined.parents
            values, branch = self._merge(branch, values[0], arms[0], arms[1], steps), meeting
        return steps, values

    def _copy(self, stretch: Stretch, values: list[Any], steps: Steps) -> list[Any]:
        given = dict(zip(stretch.given, values, strict=True))
        for old, new in given.items():
            self._rename_sizes(old, new)

        def outside(value: Var) -> Var:
            if value in given or value not in self.inner:
                return given.get(value, value)  # type: ignore[no-any-return]
            if (found := self._defined.get(self.first_made.get(value, value))) is None:
                raise Unavailable
            return found

        copier = Copier(outside, self.originals, self._sizes)
        # The module's own buffers are assigned once, after the sides have met.
        steps += copier.steps([step for step in stretch.steps if getattr(step, "target", "") != ASSIGN])
        self._defined.update(copier.made)
        return copier.read(stretch.handed_on)  # type: ignore[no-any-return]

    def _rename_sizes(self, old: Var, new: Var) -> None:
        for a, b in zip(old.shape or (old.expr,), new.shape or (new.expr,)):
            if isinstance(a, sympy.Symbol) and self.tracer.sizes.hint(a) is None:
                self._sizes[a] = b

    def _step(self, branch: Branch, target: str, args: tuple[Any, ...], result: Any) -> Step:
        call = self.tracer.frame.call
        step = Step(target, args, {}, result, None, call.state, call.path, branch.line)
        for value in leaves(result, Var):
            value.step = step
        return step

    def _require(self, branch: Branch, test: Var, side: bool, steps: Steps) -> None:
        if not side:
            numbers = self.tracer.numbers
            is_size = branch.condition is not None
            expression = sympy.Not(test.expr) if is_size else numbers.unknown_symbol(bool)
            opposite = Var(torch.bool, None, expression)
            target, args = opposite_call(test) if is_size else ("operator.not_", (test,))
            steps.append(self._step(branch, target, args, opposite))
            test = opposite
        steps.append(self._step(branch, "require", (test,), None))

    def _merge(self, branch: Branch, test: Var, then: Arm, otherwise: Arm, steps: Steps) -> list[Any]:
        """Add a `cond` of what differs, between the steps that both sides begin and end with."""
        (first, ours), (second, theirs) = map(_without_unread_numbers, (then, otherwise))
        second, theirs = self._hoist_start(first, second, theirs, test, steps)
        wanted = list(zip(ours, theirs, strict=True))
        pairs, tail = _common_end(first, second, wanted, self.tracer.sizes.simplify)
        differing = [(a, b) for a, b in pairs if a is not b and (type(a) is Var or repr(a) != repr(b))]
        values: dict[Any, Any] = {pair: pair[0] for pair in pairs}
        for a, b in differing:
            values[a, b] = either(self.tracer, a, b, test)
            if values[a, b] is None or _rank(a) != _rank(b):
                raise Unjoinable("they give results of different dtypes or ranks")
        if any(step.target == ASSIGN for step in steps_in(*first, *second)):
            raise Unjoinable("one of them calls a module that replaces a buffer")
        if differing or not all(map(_is_number, first + second)):
            bodies = (
                Body((), arm, tuple(pair[at] for pair in differing)) for at, arm in enumerate((first, second))
            )
            steps.append(self._step(branch, "cond", (test, *bodies), tuple(values[p] for p in differing)))
        for step, operands, results in reversed(tail):
            given = {a: values[a, b] for a, b in operands}
            copier = Copier(lambda value, given=given: given.get(value, value), self.originals)  # type: ignore[misc]
            steps += copier.steps([step])
            values |= {pair: copier.read(pair[0]) for pair in results}
        return [values[pair] for pair in wanted]

    def _hoist_start(self, first: Steps, second: Steps, values: list[Any], test: Var, steps: Steps) -> Arm:
        """Move the steps that both sides begin with. Returns the rest of the second side, and its values."""
        same: dict[Var, Var] = {}
        count = 0
        for one, other in zip(first, second):
            a, b = (StepPattern([step], self.tracer.sizes.simplify) for step in (one, other))
            changes_test = any(
                step.writes and root_of(step.writes) is root_of(test) for step in steps_in(one)
            )
            if a.text != b.text or a.operands != [same.get(x, x) for x in b.operands] or changes_test:
                break
            same.update(zip(b.results, a.results))
            count += 1
        steps += first[:count]
        del first[:count]
        if not count:
            return second, values
        copier = Copier(lambda value: same.get(value, value), self.originals)
        return copier.steps(second[count:]), copier.read(values)


def _without_unread_numbers(arm: Arm) -> Arm:
    """A loaded model does not compute them, so they must have no say in what the sides have in common."""
    steps, values = arm
    read, kept = set(leaves(values, Var)), Steps()
    for step in reversed(steps):
        if not _is_number(step) or step.result in read:
            kept.append(step)
            read.update(StepPattern([step], lambda dim: dim).operands)
    return kept[::-1], values


Pairs = list[tuple[Any, Any]]


def _common_end(
    first: Steps, second: Steps, wanted: Pairs, simplify: Callable[[Dim], Dim]
) -> tuple[Pairs, list[tuple[Any, Pairs, Pairs]]]:
    """Take the steps that both sides end with off them, although their operands may differ.

    Returns the pairs of values that the rest has to give. Then, from the last, each of those steps with the
    pairs that it reads and gives.
    """
    pairs, tail = dict.fromkeys(wanted), []
    while first and second:
        a, b = StepPattern(first[-1:], simplify), StepPattern(second[-1:], simplify)
        partners, theirs = dict(zip(a.results, b.results)), set(b.results)
        given = [(x, y) for x, y in pairs if x in partners or y in theirs]
        if a.text != b.text or any(partners.get(x) is not y for x, y in given):
            break
        operands = list(zip(a.operands, b.operands))
        # After the branch, it would not be known which tensor from outside is written.
        written = [written_by(steps[-1:]) for steps in (first, second)]
        if written[0] != written[1] and not {*written[0], *written[1]} <= {*results_of(first + second)}:
            break
        tail.append((first.pop(), operands, given))
        second.pop()
        pairs = dict.fromkeys([*(pair for pair in pairs if pair not in given), *operands])
    return list(pairs), tail


def _rank(item: Any) -> int | None:
    return len(item.shape) if type(item) is Var and item.shape is not None else None


def _is_number(step: Step | ModuleCall) -> bool:
    return isinstance(step, Step) and type(step.result) is Var and step.result.shape is None
