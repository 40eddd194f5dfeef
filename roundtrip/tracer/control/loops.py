"""A `for` over a dynamic axis as one `for_range`.

Python goes round twice, with a symbolic index. If both rounds make the same calls, the second is the body,
and what it reads of the first is the state. Otherwise one round is peeled off, and failing that the axis is
specialised. A further trace makes the loop seem long, and has to come to the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import sympy
import torch

from roundtrip._torch import Max, Min
from roundtrip.ir.functions import ASSIGN
from roundtrip.ir.graph import LITERAL_TYPES, leaves
from roundtrip.ir.tape import ALIAS, Body, Dim, Step, Var, root_of, steps_in, written_by
from roundtrip.tracer.control.copying import StepPattern, Steps, results_of
from roundtrip.tracer.control.long_loops import COPIES, frames_in_loop, lengthen_lists, may_count_unseen
from roundtrip.tracer.introspection.frames import Place, own_frame
from roundtrip.tracer.introspection.liveness import live_locals
from roundtrip.tracer.introspection.torch_state import without_modes
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.proxy import TracedTensor
from roundtrip.tracer.shapes.registry import floor_div
from roundtrip.tracer.symbolic_sizes import Retrace, plain

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer


def _expressions(tracer: Tracer, *bounds: Any) -> list[Any]:
    return [sympy.sympify(tracer.sizes.simplify(getattr(bound, "expr", bound))) for bound in bounds]


def _span(tracer: Tracer, start: Any, stop: Any, step: int) -> Any:
    first, last = _expressions(tracer, start, stop)
    return last - first if step > 0 else first - last


def round_count(tracer: Tracer, start: Any, stop: Any, step: int) -> Dim:
    """The length of a range. Its bounds are integers or `Var`s."""
    span = _span(tracer, start, stop, step)
    span = span if span.is_nonnegative or span in tracer.sizes.naturals else Max(span, sympy.S.Zero)
    return plain(span if abs(step) == 1 else floor_div(span + abs(step) - 1, abs(step)))


def with_index(tracer: Tracer, start: Any, stop: Any, step: int) -> Iterator[sympy.Symbol]:
    """Gives, once, a symbol for the index of a range. Meanwhile shape inference knows its bounds."""
    sizes = tracer.sizes
    first, last = _expressions(tracer, start, stop)
    lowest, above = (first, last) if step > 0 else (last + 1, first + 1)
    sign = "positive" if lowest.is_positive else "nonnegative" if lowest.is_nonnegative else "real"
    symbol = sympy.Symbol(f"d9{len(sizes.indices)}0{len(sign)}", integer=True, **{sign: True})
    hint = min(sizes.hint(first), sizes.hint(above) - 1)
    sizes.add_index(symbol, hint if step > 0 else max(hint, sizes.hint(lowest)), first, last)
    equal = dict(sizes.equal)
    sizes.equal |= {Min(symbol + offset, above): symbol + offset for offset in (0, 1)}
    try:
        yield symbol
    finally:
        # What the body needs of the sizes need not hold where there is no round.
        sizes.equal = equal
        sizes.indices.remove(symbol)


def unroll_open_loops(tracer: Tracer) -> None:
    """The running module has left its loop early, branches inside it, or has written into its results."""
    for loop in tracer.numbers.loops:
        if loop.frame is tracer.frame:
            loop.fail()
    for loop in tracer.numbers.finished_loops:
        if loop.frame is tracer.frame:
            loop.check_copies()


@dataclass
class _Round:
    index: Var
    steps: Steps
    # The plain values that the code holds afterwards. A count of its own would differ in each round.
    literals: Any
    # The tensors in each variable.
    tensors: dict[str, list[Var]]
    # The variables that hold a plain value.
    numbers: dict[str, str]


class TracedLoop:
    def __init__(self, tracer: Tracer, place: Place, start: Any, stop: Any, step: int) -> None:
        """`place` is where the range, or the tuple of slices, is made."""
        self.tracer, self.place, self.frame = tracer, place, tracer.frame
        self._bounds = start, stop, step
        self._rows: dict[Var, Var] = {}
        self._lasts: dict[Var, Var] = {}
        # In a trace that makes it seem long: the Python state, and the values that lists have many times.
        self._state: ModelState | None = None
        self.repeated: set[Var] = set()
        self._joins: Counter[Var] = Counter()

    def indices(self) -> Iterator[Any]:
        """What the `for` gets."""
        tracer, (start, stop, step), rounds = self.tracer, self._bounds, list[_Round]()
        is_peeled = self.place in tracer.sizes.plan.peeled
        # With the first round apart, it is a branch whether there is one.
        if is_peeled and not (stop > start if step > 0 else stop < start):
            return
        self._outer = self.frame.steps
        tracer.numbers.loops.append(self)
        if is_peeled:
            yield start
            start = start + step
        self._bounds = tracer.tree((start, stop, step))
        self._start, lenders = len(tracer.history), self.frame.lenders
        before = _Round(Var(torch.int64, None), [], *self._end_round(own_frame()))
        if self.place in tracer.sizes.long_loops:
            self._watch(frames_in_loop(own_frame()))
        for symbol in with_index(tracer, *self._bounds):
            for count in range(3 if self._state else 2):
                if count == 2:
                    self._lengthen(*rounds)
                index, first, self.frame.lenders = (
                    Var(torch.int64, None, symbol),
                    len(self._outer),
                    dict(lenders),
                )
                yield tracer.proxy_for(index)
                if tracer.frame is not self.frame or self.frame.steps is not self._outer:
                    self.fail()
                held = self._end_round(own_frame())
                rounds.append(_Round(index, self._outer[first:], *held))
                del self._outer[first:]
                # The next round must not take them for constants.
                tracer.history.unknown.update(results_of(rounds[-1].steps))
            is_specialised = not tracer.sizes.axes_of(symbol)
        self.frame.lenders = lenders
        tracer.numbers.loops.remove(self)
        if is_specialised:
            raise Retrace
        self._record(rounds[0], *rounds[-2:])
        if not _span(tracer, *self._bounds).is_positive:
            self._check_without_rounds(before, rounds[-1])
        tracer.numbers.finished_loops.append(self)

    @property
    def copies(self) -> int:
        """How many items a list has from before the last two rounds."""
        return COPIES if self._state else 0

    def _watch(self, frames: list[FrameType]) -> None:
        if may_count_unseen(frames):
            self.fail()
        with without_modes():
            self._state = ModelState(self.frame.module, objects=[*map(live_locals, frames)])

    def _lengthen(self, first: _Round, second: _Round) -> None:
        assert self._state
        self.repeated = set(results_of(first.steps))
        self.tracer.numbers.lengthened |= dict.fromkeys(self.repeated, self)
        older = [item for change in self._state.changes().values() for item in (change.home, change.value)]
        lengthen_lists(self.repeated, set(results_of(second.steps)), older)

    def fail(self, peel: bool = False) -> NoReturn:
        """Trace again, with this loop's first round apart or else with its axis specialised."""
        plan = self.tracer.sizes.plan
        (plan.peeled if peel and self.place not in plan.peeled else plan.unrolled).add(self.place)
        raise Retrace

    def _end_round(self, frame: FrameType) -> tuple[Any, dict[str, list[Var]], dict[str, str]]:
        """Returns the round's `literals`, `tensors` and `numbers`."""
        held, looped = live_locals(frame), self.tracer.looped
        for x in leaves(held, TracedTensor):
            # An inner loop gives no further results once it is part of this one's body.
            if (inner := looped.get(x.value)) and inner.ends_in(self._outer, x.value, self._start):
                x.value = self.tracer.value(x)
        seen: list[Any] = [held]
        if self._state:
            seen += [*map(live_locals, frames_in_loop(frame)[1:])]
            seen += [change.new for change in self._state.changes().values()]
        found = [repr(x) for x in leaves(seen, object) if type(x) in LITERAL_TYPES and x is not None]
        tensors = {name: [x.value for x in leaves(item, TracedTensor)] for name, item in held.items()}
        return found, tensors, {name: repr(x) for name, x in held.items() if type(x) in LITERAL_TYPES}

    def _record(self, opening: _Round, first: _Round, second: _Round) -> None:
        """`first` and `second` are the last two rounds."""
        tracer, rounds = self.tracer, (opening, first, second)
        begun, a, b = (StepPattern(each.steps, tracer.sizes.with_numbered_unknowns()) for each in rounds)
        if any(step.target == ASSIGN for step in steps_in(*second.steps)):
            self.fail()
        if a.text != b.text or first.literals != second.literals:
            self.fail(peel=True)
        self.later = dict(zip(a.results, b.results))
        self._inner = {*begun.results, *a.results, *b.results, *(each.index for each in rounds)}
        for name, before in first.tensors.items():
            # In a queue, a value would reach the body only some rounds later.
            after = second.tensors.get(name, [])
            if len(after) == len(before) and any(
                y in self.later and y is not x for x, y in zip(before, after)
            ):
                self.fail()
        carried: dict[Var, Var] = {}
        aliases: Steps = []
        for start, value in zip(begun.operands, b.operands):
            if start is value or (start, value) == (opening.index, second.index):
                continue
            if value not in self.later or start in self._inner or not _has_known_shape(tracer, value):
                self.fail(peel=True)
            if (written := _before_writes(value)) is _before_writes(start):
                aliases.append(Step(ALIAS, (written,), {}, value, path=self.frame.call.path))
            else:
                carried[value] = start
        for step in aliases:
            step.result.step, step.result.base = step, step.args[0]
        for value in carried:
            value.step = value.base = None
        self._written = written_by(aliases + second.steps)
        if not carried.keys().isdisjoint(self._written):
            self.fail()
        outputs = [self.later[value] for value in carried]
        self._lasts = {x: Var(x.dtype, x.shape) for x in outputs}
        self._body = Body((second.index, *carried), aliases + second.steps, tuple(outputs))
        args = (self._body, *self._bounds, *carried.values())
        self._step = tracer.add("for_range", args, {}, tuple(self._lasts.values()))
        for value in self._lasts.values():
            value.step = self._step
        self._writes = {value: tracer.history.writes(value) for value in b.results}
        tracer.looped = dict.fromkeys(self._inner, self) | tracer.looped

    def _check_without_rounds(self, before: _Round, last: _Round) -> None:
        """A variable then stays as it was, so the loop has to carry each one that it assigns."""
        starts = dict(zip(self._body.output, self._step.args[4:]))
        for name, olds in before.tensors.items():
            news = last.tensors.get(name, olds)
            pairs = zip(olds, news) if len(olds) == len(news) else ()
            if any(_before_writes(starts.get(new, new)) is not _before_writes(old) for old, new in pairs):
                self.fail(peel=True)
        if any(last.numbers.get(name, ()) != held for name, held in before.numbers.items()):
            self.fail(peel=True)

    def check_copies(self) -> None:
        """The stacked rows are copies of the rounds' tensors, so a write to one would miss the others."""
        writes = self.tracer.history.writes
        for value, rows in self._rows.items():
            last = self._lasts.get(value)
            is_shared = self._joins[value] > 1 or (last and last.base is rows)
            if (is_shared and writes(rows)) or (last and writes(last)) or writes(value) > self._writes[value]:
                self.fail()

    def ends_in(self, steps: Steps, value: Var, since: int) -> bool:
        """Whether this is a value of its last round, and the loop stands in these steps, after that point."""
        return self._outer is steps and self._start >= since and value in self.later.values()

    def last(self, value: Var) -> Var:
        """What a value from the body is after the loop."""
        if value not in self._lasts:
            if (outer := _before_writes(value)) not in self._inner:
                return outer
            result = self._lasts[value] = Var(value.dtype, value.shape, base=self.rows(value))
            like = self._step
            result.step = Step(
                "Tensor.__getitem__", (result.base, -1), {}, result, None, like.state, like.path, like.line
            )
            self._outer.insert(self._outer.index(like) + 1, result.step)
            self.tracer.history.note(result.step)
        return self._lasts[value]

    def rows(self, value: Var, like: Var | None = None) -> Var:
        """Its values in all the rounds, stacked. `like` has its shape, for when there is no round."""
        tracer, step = self.tracer, self._step
        if value not in self.later.values() or root_of(value) in self._written:
            self.fail()
        if not _has_known_shape(tracer, value) or any(
            _has_index(tracer, n, self._body) for n in value.shape or ()
        ):
            self.fail()
        if value not in self._rows:
            if not self._can_grow():
                self.fail()
            shape = (round_count(tracer, *self._bounds), *(value.shape or ()))
            self._rows[value] = Var(value.dtype, shape, step=step)
            self._body.output += (value,)
            step.result += (self._rows[value],)
        if like is not None:
            likes = step.kwargs.get("like", [])
            likes = dict.fromkeys(self._rows) | dict(zip(self._rows, likes)) | {value: like}
            step.kwargs["like"] = list(likes.values())
        return self._rows[value]

    def _can_grow(self) -> bool:
        """Whether it can give further results. Not once it is in another's body, or a branch follows."""
        is_explored = self.tracer.sizes.plan.kinds_of(type(self.frame.module), self.frame.call.training)
        return self._step in self._outer and (not is_explored or self.frame.steps is self._outer)

    def joined(self, value: Var, others: list[Var], axis: int, is_stack: bool, backwards: bool) -> Any:
        """Its values in all the rounds, joined along an axis. `others` are joined beside them."""
        tracer, like = self.tracer, None
        if others and not _span(tracer, *self._bounds).is_positive:
            alike = (x for x in others if _type(tracer, x) == _type(tracer, value))
            like = next((x for x in alike if tracer.history.precedes(x, self._start)), None) or self.fail()
        rows = tracer.proxy_for(self.rows(value, like))
        self._joins[value] += 1
        axis %= len(value.shape or ()) + is_stack
        rows = rows.flip(0) if backwards else rows
        rows = rows.movedim(0, axis).contiguous() if axis else rows
        return rows if is_stack else rows.flatten(axis, axis + 1)


def _has_known_shape(tracer: Tracer, value: Var) -> bool:
    """Whether it is a tensor whose sizes do not depend on data."""
    return value.shape is not None and None not in map(tracer.sizes.hint, value.shape)


def _type(tracer: Tracer, value: Var) -> Any:
    return value.dtype, [*map(tracer.sizes.simplify, value.shape or ())]


def _has_index(tracer: Tracer, dim: Dim, body: Body) -> bool:
    symbols = getattr(dim, "free_symbols", ())
    return any(
        s == body.inputs[0].expr or _has_index(tracer, tracer.sizes.terms.get(s), body) for s in symbols
    )


def _before_writes(value: Var) -> Var:
    """An in-place call returns the tensor that it is given."""
    while value.step is not None and value.base is not None:
        if value.step.writes is not value.base and value.step.target != ALIAS:
            break
        value = value.base
    return value
