"""Tracing both sides of the branches in one module call, by running that call again and again.

Two paths meet at a later branch if the Python code holds the same there, apart from its tensors' values.
So a row of branches takes two runs, however long it is. All paths meet at the end of the call.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import takewhile
from traceback import walk_tb
from typing import Any

import sympy
import torch

from roundtrip.ir.tape import Var, steps_in, written_by
from roundtrip.tracer.control.aliases import Sharing, general_cases, require_known_identities
from roundtrip.tracer.control.copying import Steps, results_of
from roundtrip.tracer.control.endings import Endings
from roundtrip.tracer.control.joining import Branch, Joiner, Stretch, Unjoinable
from roundtrip.tracer.control.loops import unroll_open_loops
from roundtrip.tracer.control.python_state import StateWalker
from roundtrip.tracer.control.side_needs import SideNeeds
from roundtrip.tracer.introspection.bytecode import identity_operands, is_caught, is_in_while_loop
from roundtrip.tracer.introspection.frames import is_own, line_of, model_frames, own_frame, raised_on_purpose
from roundtrip.tracer.introspection.liveness import has_pending_operands, live_locals
from roundtrip.tracer.introspection.torch_state import without_modes
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.other_sizes import rule_out, sizes_for_call, tracing_at
from roundtrip.tracer.proxy import TracedNumber, TracedTensor
from roundtrip.tracer.shapes import KernelError
from roundtrip.tracer.symbolic_numbers import MOST_ROUNDS
from roundtrip.tracer.symbolic_sizes import UNKNOWN, Hints, Kind
from roundtrip.tracer.tracer import Refusal, Tracer

_MOST_RUNS = 40
_MOST_BRANCHES = 1000
_FEW = 8
_UNSTEADY = "the code does not do the same each time"


class _NothingNew(BaseException):
    """Ends a run at a branch whose two sides are known."""


class _Outdated(BaseException):
    """A run has settled a size, or has shown that paths which met differ in something that matters."""


def call_on_every_path(tracer: Tracer, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make the running module's call, with both sides of its branches if its class is known to need that."""
    plan, frame = tracer.sizes.plan, tracer.frame
    while plan.wanted and (kinds := plan.kinds_of(type(frame.module), frame.call.training)):
        try:
            return explore(tracer, kinds, function, args, kwargs)
        except Unjoinable as failure:
            # A size can be specialised instead. For values, this becomes the refusal if the branch matters.
            plan.failed[type(frame.module), min(kinds), frame.call.training] = failure.__cause__ or failure
    result = function(*args, **kwargs)
    unroll_open_loops(tracer)
    return result


def explore(tracer: Tracer, kinds: set[Kind], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function with both sides of such branches, or raise `Unjoinable` with nothing added."""
    while True:
        explorer, settled = Explorer(tracer, kinds, function, args, kwargs), len(tracer.sizes.settled)
        try:
            return explorer.explore()
        except _Outdated:
            explorer.rewind()
        except Unjoinable:
            explorer.rewind()
            if len(tracer.sizes.settled) == settled:
                raise


class Explorer:
    def __init__(
        self, tracer: Tracer, kinds: set[Kind], function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.tracer, self.frame, self.kinds = tracer, tracer.frame, kinds
        self._function, self._arguments = function, (args, kwargs)
        with without_modes():
            self._state = ModelState(self.frame.module, objects=[args, kwargs])
        self._walker = StateWalker(self._state)
        self._rewind_history, self._guard_count = tracer.history.rewinder(), len(tracer.numbers.guards)
        self._outer = self.frame.steps, dict(self.frame.lenders), set(tracer.precomputed), tracer.refused
        self._equal, self._assumptions = dict(tracer.sizes.equal), list(tracer.sizes.assumptions)
        self._asked = set(tracer.history.asked)
        self._start, self._end = Branch(axes=tracer.sizes.axes()), Branch()
        self._branches: dict[Any, Branch] = {}
        self._endings = Endings(tracer, self._state, self._walker)
        self._inner: set[Var] = set()
        self._first_made: dict[Var, Var] = {}
        # Whether the code can tell two names for one tensor from two tensors, by `is` or by a write.
        self._sees_aliases = any(identity_operands(function.__code__) for function in self._state.functions)

    def explore(self) -> Any:
        """Put the joined paths on the tape, and return the call's result."""
        tracer, runs, errors = self.tracer, list[dict[Any, Any]](), list[Exception]()
        needs = SideNeeds(tracer.sizes)
        tracer.numbers.explorers.append(self)
        try:
            for route, axes in self._routes():
                if len(runs) + len(errors) == _MOST_RUNS:
                    raise Unjoinable(f"there are more than {_MOST_RUNS} paths through the module")
                with tracing_at(tracer, axes) as misled:
                    errors += (raised := self._run(route))
                if misled:
                    raise Unjoinable("one of them works at only one size")
                needs.set_aside(self._path if self._has_returned else None, self._conditions)
                # Paths with other sizes no longer meet, so in a row of branches the first two have to do.
                if needs.found and (not self._taken or (runs and len(self._branches) > _FEW)):
                    break
                runs += [] if raised else [tracer.sizes.equal]
                self._restore()
        finally:
            tracer.numbers.explorers.pop()
            has_settled = needs.settle()
        if has_settled or tracer.history.asked != self._asked:
            raise _Outdated
        if not self._endings:
            raise errors[0]
        # Later calls may rely on the equalities that every path needs.
        tracer.sizes.equal = {a: b for a, b in runs[0].items() if all(run.get(a) == b for run in runs)}
        return self._joined()

    def rewind(self) -> None:
        """Forget all the runs."""
        self._restore()
        del self.tracer.numbers.guards[self._guard_count :]
        self.tracer.refused = self._outer[3]

    def _restore(self) -> None:
        # Putting a buffer back is recorded as an assignment.
        self.frame.steps = []
        with without_modes():
            self._state.restore()
        self._rewind_history()
        self.tracer.sizes.assumptions[:] = self._assumptions
        self.frame.steps, self.frame.lenders = self._outer[0], dict(self._outer[1])
        self.tracer.precomputed, self.tracer.sizes.equal = set(self._outer[2]), dict(self._equal)

    def _routes(self) -> Iterator[tuple[tuple[bool, ...], Hints]]:
        """The sides to take and the sizes to trace at, for as long as some side has not been seen."""
        yield (), self._start.axes
        while branch := self._unexplored():
            side = False in branch.sides
            axes: Hints | None = branch.axes
            if branch.condition is not None:
                wanted = branch.condition if side else sympy.Not(branch.condition)
                axes = sizes_for_call(self.tracer, [*branch.conditions, wanted], branch.axes)
            if axes is None:
                where = f"the code at {branch.line}"
                rule_out(self.tracer.sizes, [*branch.conditions, wanted], branch.axes, where)
                branch.sides[side] = None
            else:
                yield (*branch.route, side), axes

    def _general_cases(self) -> dict[Branch, tuple[Branch, Sharing]]:
        shared = (pair for pair in self._branches.items() if pair[1].is_shared and not self._sees_aliases)
        return general_cases(shared)

    def _unexplored(self) -> Branch | None:
        """The first branch that lacks a side, of those that the joined paths will go through."""
        general, reached, pending = self._general_cases(), set[Branch](), [self._start]
        for branch in pending:
            ends = (stretch.end for stretch in branch.sides.values() if stretch)
            pending += (new := {general.get(end, (end,))[0] for end in ends} - reached)
            reached |= new
        return next((b for b in self._branches.values() if b in reached and len(b.sides) < 2), None)

    def _run(self, route: tuple[bool, ...]) -> list[Exception]:
        """Returns the error, if the model's code raises one on this path."""
        self._route, self._taken, self._has_returned = route, list[bool](), False
        self._at, self._side, self._held = self._start, True, list[Var]()
        self._conditions: list[Any] = []
        self._path: Steps = []
        self._answers: dict[Any, bool] = {}
        self._visited: set[Any] = set()
        self._counts: Counter[Any] = Counter()
        self._rounds: Counter[str] = Counter()
        self._start_stretch()
        try:
            args, kwargs = self._own_arguments()
            result = self._function(*args, **kwargs)
        except _NothingNew:
            return []
        except Exception as error:
            is_refusal = isinstance(error, Refusal | KernelError) or isinstance(error.__cause__, KernelError)
            is_meant = not (is_refusal or self.tracer.refused) and raised_on_purpose(error)
            if is_meant and not self._was_flipped and self.tracer.sizes.guards_since_flip == 0:
                raise  # This trace is to find out whether the branch that it has just flipped raises.
            if not is_meant or is_caught(type(error).__name__) or self._objects_to_sizes(error):
                raise Unjoinable(
                    f"one of them fails ({type(error).__name__}: {error})"
                ) from self.tracer.refused
            unroll_open_loops(self.tracer)
            self._at.sides[self._side] = None
            return [error]
        if self.tracer.refused:
            raise Unjoinable from self.tracer.refused
        if self._side in self._at.sides:
            raise Unjoinable(_UNSTEADY)
        unroll_open_loops(self.tracer)
        ending = self._endings.present(result)
        with without_modes():
            self._end_loops(ending)
        self._close_stretch()
        stretch = self._at.sides[self._side] = Stretch(self._held, self._steps, self._end, [])
        self._endings[stretch], self._has_returned = ending, True
        return []

    def _objects_to_sizes(self, error: Exception) -> bool:
        """Whether a test of sizes on this side has raised it, so that the side may work at others."""
        *_, (frame, _) = walk_tb(error.__traceback__)
        guards = self.tracer.numbers.guards[self._earlier_guards :]
        return bool(self._taken and guards) and guards[-1].place[0] is frame.f_code

    def _end_loops(self, held: Any) -> None:
        """Have the loops of this stretch give the values that the code still holds."""

        def leaf(item: Any) -> tuple[Any, Any]:
            if type(item) is TracedTensor and item.value in self.tracer.looped:
                item.value = self.tracer.value(item)
            return None, item

        if self.tracer.looped:
            self._walker.walk(held, leaf)

    def _own_arguments(self) -> Any:
        """With proxies of their own, so that the caller's never stand for what a branch has chosen."""
        aliases: dict[int, Any] = {}

        def own(item: Any) -> Any:
            if type(item) is tuple:
                return tuple(map(own, item))
            if type(item) is not TracedTensor and not isinstance(item, TracedNumber):
                return item
            if id(item) not in aliases:
                aliases[id(item)] = self.tracer.alias(item)
            return aliases[id(item)]

        with without_modes():
            return own(tuple(self._arguments[0])), {name: own(x) for name, x in self._arguments[1].items()}

    def decide(self, test: Var, condition: Any = None) -> bool:
        """The side to take. `condition` is the test's expression, if it depends only on sizes."""
        about = (test, self.tracer.history.writes(test)) if condition is None else condition
        if about in self._answers:
            return self._answers[about]
        unroll_open_loops(self.tracer)
        if self.frame.steps is not self._steps:
            raise Unjoinable("it stands in a function that is itself traced for torch")
        with without_modes():
            branch = self._arrive(test, condition)
        planned = self._route[len(self._taken) :]
        if not planned and len(branch.sides) == 2:
            raise _NothingNew
        if condition is None:
            side = planned[0] if planned else False in branch.sides
        else:
            side = bool(self.tracer.sizes.hint(condition))
            self._conditions.append(condition if side else sympy.Not(condition))
            self.tracer.sizes.assumptions.append(self._conditions[-1])
            self._rounds[branch.line] += is_in_while_loop()
            if self._rounds[branch.line] > MOST_ROUNDS:
                raise Unjoinable("it loops on a size")
            self._answers[sympy.Not(condition)] = not side
        if planned and planned[0] != side:
            raise Unjoinable(_UNSTEADY)
        self._at, self._side, self._answers[about] = branch, side, side
        self._taken.append(side)
        self._start_stretch()
        return side

    def _start_stretch(self) -> None:
        self._steps = self.frame.steps = list[Any]()
        self._earlier_guards = len(self.tracer.numbers.guards)
        self._was_flipped = self.tracer.sizes.guards_since_flip is not None

    def _close_stretch(self) -> None:
        self._inner.update(results_of(self._steps))
        self._path += self._steps
        self._sees_aliases |= any(value.tensor is None for value in written_by(self._steps))

    def _arrive(self, test: Var, condition: Any) -> Branch:
        """End the running stretch."""
        self._close_stretch()
        known, line = self._at.sides.get(self._side), line_of(own_frame())
        key, held = self._python_state(test) if condition is None else (None, [])
        if known:
            branch = known.end
            if branch.line != line or (branch.is_shared and len(held) != len(known.handed_on)):
                raise Unjoinable(_UNSTEADY)
            self._note_repeat(self._steps, known.steps)
        elif (branch := self._branches.get(key)) is None:  # type: ignore[assignment]
            if len(self._branches) == _MOST_BRANCHES:
                raise Unjoinable(f"the module branches more than {_MOST_BRANCHES} times")
            path = tuple(self._taken), self.tracer.sizes.axes(), tuple(self._conditions)
            branch = self._branches[key or object()] = Branch(line, *path, condition, key is not None)
        if branch.is_shared:
            # Another path may come here with other values, and with other answers to what no variable holds.
            self.tracer.history.unknown.update(held)
            self._answers = {
                a: side for a, side in self._answers.items() if type(a) is not tuple or a[0] in held
            }
        else:
            held = [test, *self._held]
        if not known:
            self._at.sides[self._side] = Stretch(self._held, self._steps, branch, held)
        self._held = held
        return branch

    def _note_repeat(self, steps: Steps, first: Steps) -> None:
        """Pair the values of a stretch that has run again with those of its first run."""
        tensors = [[value for value in results_of(run) if value.shape is not None] for run in (steps, first)]
        if len(tensors[0]) != len(tensors[1]):
            raise Unjoinable("the code before it does something else at the other side's sizes")
        self._first_made.update(zip(*tensors))
        numbers: list[dict[Any, list[Var]]] = [{}, {}]
        for found, run in zip(numbers, (steps, first)):
            for value in results_of(run):
                if value.shape is None:
                    found.setdefault(UNKNOWN.sub("?", str(value.expr)), []).append(value)
        for text, values in numbers[0].items():
            self._first_made.update(zip(values, numbers[1].get(text, ())))

    def _python_state(self, test: Var) -> tuple[Any, list[Var]]:
        """What the code holds, apart from the tensors' values, and those. None where not all of it shows."""
        running = takewhile(lambda frame: frame.f_code is not Explorer._run.__code__, model_frames())
        frames = [frame for frame in running if is_own(frame)]
        held, sharing = {test: 0}, list[int | Var]()
        symbols, history = dict[Any, int](), self.tracer.history
        answers = {about[0]: side for about, side in self._answers.items() if type(about) is tuple}
        is_hidden = bool(self.frame.module._forward_hooks) or any(map(has_pending_operands, frames))

        def size(dim: Any) -> Any:
            nonlocal is_hidden
            if self.tracer.sizes.hint(dim) is not None:
                return self.tracer.sizes.simplify(dim)
            is_hidden |= not dim.is_Symbol
            return "unknown", symbols.setdefault(dim, len(symbols))

        def describe(value: Var) -> Any:
            is_inner = value in self._inner
            if not is_inner and (value.shape is None or value.tensor is not None or value is test):
                return value
            if not is_inner and None in map(self.tracer.sizes.hint, value.shape or ()):
                return value
            sharing.append(held.setdefault(value, len(held)) if is_inner else value)
            dims = (
                ()
                if value is test or (value.dtype == torch.bool and value.shape is None)
                else value.shape or (value.expr,)
            )
            return (
                value is test,
                "gradient" in self._asked and history.requires_grad(value, self.tracer.inputs_require_grad),
                "layout" in self._asked and value.shape and history.layout(value).is_contiguous(),
                value.dtype,
                answers.get(value),
                tuple(size(d) for d in dims if d is not None),
            )

        def leaf(item: Any) -> tuple[Any, Any]:
            if getattr(item, "tracer", None) is self.tracer:
                return describe(item.value), item
            return self.tracer.value(item) if isinstance(item, torch.Tensor) else repr(item), item

        places = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        changes = {where: change.current() for where, change in self._state.changes().items()}
        self._end_loops(objects := [changes, *map(live_locals, frames)])
        self._inner.update(results_of(self._steps))
        structure, _ = self._walker.walk(objects, leaf)
        key: Any = places, describe(test), structure, self.tracer.state(), tuple(self._conditions)
        if (key, *sharing) in self._visited and is_in_while_loop():
            advice = "Save one round of the loop, or write it with `torch.while_loop`."
            raise Unjoinable from self.tracer.make_refusal("it loops on a tensor's values", advice)
        self._visited.add((key, *sharing))
        # A loop's variable may repeat, so its rounds are also told apart by how often the code has branched.
        self._counts[places] += 1
        key = (key, self._counts[places], max(self._counts.values())), (0, *sharing)
        return (None, []) if is_hidden else (key, list(held))

    def _joined(self) -> Any:
        tracer, start = self.tracer, self._start.sides[True]
        assert start
        general = self._general_cases()
        for branch in (self._start, *self._branches.values()):
            for stretch in filter(None, branch.sides.values()):
                if stretch.end in general:
                    stretch.end, given = general[stretch.end]
                    stretch.handed_on = [x if isinstance(x, Var) else stretch.handed_on[x] for x in given]
        with without_modes():
            ending = self._endings.line_up()
            joiner = Joiner(tracer, self._end, self._inner, self._first_made)
            steps, values = joiner.join(start)
            require_known_identities(steps, values)
            self.frame.steps += steps
            copies = steps_in(*steps)
            for step in copies:
                tracer.history.note(step)
                tracer.squeezed.note(step)
            checks = {step: joiner.originals.get(step) for step in copies if step.target == "require"}
            tracer.numbers.follow_copies(checks, self._guard_count)
            return self._endings.put_back(ending, iter(values))
