"""Traces the other side of a model's branches, to see whether it computes the same, raises or differs.

Where it differs, the module's class is marked, and the next trace keeps both sides: see `control/paths.py`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import combinations, islice, takewhile
from operator import is_not
from typing import Any, Literal, NoReturn

import sympy

from roundtrip.ir.tape import Step
from roundtrip.tracer.carried_state import as_state_refusal
from roundtrip.tracer.control.side_needs import loosen_merged_axes
from roundtrip.tracer.introspection.frames import Place, raised_on_purpose
from roundtrip.tracer.model_state import is_installed
from roundtrip.tracer.other_sizes import nearby_sizes, rule_out
from roundtrip.tracer.run import Run
from roundtrip.tracer.shapes import KernelError
from roundtrip.tracer.size_search import solve
from roundtrip.tracer.symbolic_numbers import Guard, names_one_size
from roundtrip.tracer.symbolic_sizes import (
    Hints,
    Retrace,
    Specialisation,
    SymbolicSizes,
    evaluate,
    position_of,
)
from roundtrip.tracer.tape_comparison import fingerprint
from roundtrip.tracer.tracer import Refusal

# Each probe of a branch is a whole trace, so an axis with more branches than this is specialised.
PROBES = 12
# How many sizes are tried for one branch.
_WITNESSES = 3


TraceAt = Callable[[SymbolicSizes], Run]
Outcome = Literal["same", "raises", "unknown"]

# How many branches deep the other side is followed.
_DEPTH = 4
# Of this many branches in one function, each combination is tried.
_FLAGS = 4


class BranchForcer:
    def __init__(self, run: Run, trace_at: TraceAt) -> None:
        self.sizes, self.trace_at = run.tracer.sizes, trace_at
        self.expected = fingerprint(run.root, self.sizes)
        self.met = set(run.tracer.numbers.places())

    def outcome(self, places: set[Place], depth: int = _DEPTH, once: bool = False) -> Outcome:
        other = self.sizes.fork()
        other.flipped, other.flips_once = places, once
        try:
            probe = self.trace_at(other)
        except Refusal as refusal:
            # A later guard would be decided by the example's sizes, which do not lead here.
            at_once = other.guards_since_flip == 0 and not isinstance(refusal.__cause__, KernelError)
            if not at_once or not raised_on_purpose(refusal.__cause__):
                return "unknown"
            return "unknown" if self._matters(places, list(other.guesses_since_flip), depth) else "raises"
        if other.settled != self.sizes.settled or fingerprint(probe.root, self.sizes) != self.expected:
            return "unknown"
        new = [place for place in probe.tracer.numbers.places() if place not in self.met | places]
        return "unknown" if self._matters(places, new, depth) else "same"

    def matter_together(self, places: set[Place]) -> bool:
        """Whether all of them do, or some of a few that stand in one function."""
        groups = [places] if len(places) > 1 else []
        for code in {code for code, _ in places}:
            if len(own := [place for place in places if place[0] is code]) <= _FLAGS:
                groups += [{*some} for n in range(2, len(own) + 1) for some in combinations(own, n)]
        return any(self.outcome({*group}) == "unknown" for group in dict.fromkeys(map(frozenset, groups)))

    def _matters(self, flipped: set[Place], behind: list[Place], depth: int) -> bool:
        return len(behind) > depth or any(self.outcome(flipped | {p}, depth - 1) == "unknown" for p in behind)


def confirm_guesses(run: Run, trace_at: TraceAt) -> set[Step]:
    """Ask for both sides of the branches on values, unless all are assertions, messages or fixed switches.

    Returns the checks that a loaded model must not make.
    """
    history, numbers = run.tracer.history, run.tracer.numbers
    for buffer, refusal in numbers.switches.items():
        if history.writes(buffer) or buffer in history.assigned:
            if id(buffer.tensor) not in (buffers := run.tracer.sizes.plan.buffers):
                buffers.add(id(buffer.tensor))
                raise Retrace
            raise refusal
    if not (guesses := numbers.guesses):
        return set()
    forcer, irrelevant, dropped = BranchForcer(run, trace_at), set[Place](), set[Step]()
    for place, refusal in guesses.items():
        if (outcome := forcer.outcome({place})) == "unknown":
            _fork_on_values(run, place, refusal)
        irrelevant |= {place} if outcome == "same" else set()
        # In `assert a or b`, the second part need hold only if the first does not.
        if any(code is place[0] for code, _ in irrelevant):
            dropped.update(numbers.assertions.get(place, ()))
    # In `any(flags) and not all(flags)`, one test matters only where its answers differ.
    mixed = irrelevant & numbers.repeated_guesses
    if forcer.matter_together(irrelevant) or (mixed and forcer.outcome(mixed, once=True) == "unknown"):
        _fork_on_values(run, *next(pair for pair in guesses.items() if pair[0] in irrelevant))
    return dropped


def _fork_on_values(run: Run, place: Place, refusal: Refusal) -> NoReturn:
    """One such branch that matters marks all, which saves a trace for each of the others."""
    plan, guessers = run.tracer.sizes.plan, run.tracer.numbers.guessers
    if any((cls, "values") not in plan.wanted for cls in guessers[place]):
        plan.wanted |= {(cls, "values") for classes in guessers.values() for cls in classes}
        raise Retrace
    for (cls, kind, _), failure in plan.failed.items():
        if kind == "values" and cls in guessers[place]:
            if isinstance(failure, Refusal):
                raise failure
            refusal.obstacle += f", and the two sides cannot both be kept: {failure}".partition("\n")[0]
            if change := getattr(failure, "change", None):
                raise as_state_refusal(run.traced, refusal, change)
            break
    raise refusal


def settle(run: Run, trace_at: TraceAt) -> set[Step]:
    """Specialise the axes that the program depends on. Returns the checks that turn out not to be needed."""
    if _specialise_for_uses(run, trace_at):
        return set()
    _confirm_loops(run, trace_at)
    loosen_merged_axes(run.root, run.tracer.sizes)
    guards = [guard for guard in run.tracer.numbers.guards if run.tracer.sizes.axes_of(guard.condition)]
    if not guards:
        return set()
    prober = _GuardProber(run, trace_at)
    places = dict.fromkeys(guard.place for guard in guards)
    outcomes = {place: prober.outcome({place}) for place in islice(places, PROBES)}
    for guard in guards:
        if outcomes.get(guard.place) == "raises" and names_one_size(guard.condition):
            prober.specialise(guard, "tests for that very size")
            return set()
    irrelevant = [guard for guard in guards if outcomes.get(guard.place) == "same"]
    # In `tall or wide`, neither makes a difference alone.
    if prober.matter_together({guard.place for guard in irrelevant}):
        prober.fork(irrelevant)
        prober.specialise(irrelevant[-1], "takes another path at other sizes")
        return set()
    harmless = prober.by_resizing([g for g in guards if outcomes.get(g.place, "unknown") == "unknown"])
    return {guard.step for guard in irrelevant} | {
        guard.step for guard in guards if guard.condition in harmless
    }


def _confirm_loops(run: Run, trace_at: TraceAt) -> None:
    """Two rounds stand for all only if the code does the same after very many."""
    sizes, places = run.tracer.sizes, {loop.place for loop in run.tracer.numbers.finished_loops}

    def differs(long_loops: set[Place]) -> bool:
        other = sizes.fork()
        other.long_loops = long_loops
        with suppress(Refusal):
            root = trace_at(other).root
            return other.settled != sizes.settled or fingerprint(root, sizes) != fingerprint(run.root, sizes)
        return True

    if places and differs(places):
        sizes.plan.unrolled |= {place for place in places if len(places) > 1 and differs({place})} or places
        raise Retrace


def _specialise_for_uses(run: Run, trace_at: TraceAt) -> bool:
    """Specialise the axes that matter other than through a branch. Returns whether there were any."""
    tracer, sizes = run.tracer, run.tracer.sizes
    before = len(sizes.settled)
    for axis, step in tracer.history.unstable.items():
        write = f"{_where(step)} writes into a view at some sizes, and into a copy at others"
        sizes.specialise(axis, Specialisation(write))
    for dim, reason in tracer.squeezed.needed.items():
        ones = dict.fromkeys(sizes.axes_of(dim), 1)
        # A model that fails at size 1 can come to no harm there.
        with suppress(Refusal):
            if ones and evaluate(dim, sizes.hints_at(ones)) in (None, 0, 1):
                trace_at(sizes.fork(sizes.hints | ones))
                sizes.specialise(dim, reason)
    texts = {place: use for place, use in tracer.numbers.texts.items() if not use[0] <= sizes.settled.keys()}
    if texts and len(sizes.settled) == before:
        forcer = BranchForcer(run, trace_at)
        for place, (axes, reason) in texts.items() if forcer.outcome({*texts}) != "same" else ():
            if len(texts) == 1 or forcer.outcome({place}) != "same":
                sizes.specialise(sympy.Tuple(*axes), reason)
    return len(sizes.settled) > before


class _GuardProber(BranchForcer):
    def __init__(self, run: Run, trace_at: TraceAt) -> None:
        super().__init__(run, trace_at)
        self._modules, self._guards = run.traced.modules, run.tracer.numbers.guards

    def fork(self, guards: list[Guard]) -> None:
        """Ask for both sides in the modules of these branches, unless that has been tried."""
        wanted, classes = self.sizes.plan.wanted, {type(self._modules[guard.step.path]) for guard in guards}
        if self.sizes.plan.keeps_control_flow and any((cls, "sizes") not in wanted for cls in classes):
            wanted |= {(cls, "sizes") for cls in classes}
            raise Retrace

    def by_resizing(self, guards: list[Guard]) -> set[Any]:
        """Trace at sizes that take each branch the other way. Returns the conditions that do not matter."""
        sizes, budget = self.sizes, PROBES
        harmless: set[Any] = set()
        looked: set[Any] = set()
        # Each branch, with the sizes and the branches of its run: one may show only on another's other side.
        queue = [(guard, sizes.hints, self._guards) for guard in guards]
        # In `if a.shape != b.shape: pad` and then `cat`, it is only this side that needs the sizes equal.
        self.fork([guard for guard in guards if self._holds_by_later_calls(guard)])
        for guard, hints, met in queue:
            condition = sympy.sympify(sizes.simplify(guard.condition))
            if condition in looked or guard.condition in looked or not sizes.axes_of(condition):
                continue
            differs = bool(condition.free_symbols & sizes.derived.keys())
            # In `11 < n < 14`, the second test is reached only at sizes that pass the first.
            path = [
                sympy.sympify(sizes.simplify(g.condition)) for g in takewhile(partial(is_not, guard), met)
            ]
            path = [c for c in dict.fromkeys(path) if c != condition and evaluate(c, hints) is True]
            path = [c for c in path if c.free_symbols.isdisjoint(sizes.derived)]
            witnesses = [] if differs else _witnesses(sizes, condition, hints, path)
            if not (witnesses or differs):
                if guard.condition in harmless:
                    continue
                if not (witnesses := _witnesses(sizes, condition, hints, [])):
                    rule_out(sizes, [sympy.Not(condition)], hints, _where(guard.step))
            looked.add(condition)
            for count, witness in enumerate(witnesses):
                # A failure at a few sizes does not show that the other side fails at all of them.
                budget -= count < _WITNESSES
                if differs := budget < 0 or count == _WITNESSES:
                    break
                other = sizes.fork(witness)
                try:
                    probe = self.trace_at(other)
                except Refusal as refusal:
                    cause = refusal.__cause__
                    if differs := not (isinstance(cause, KernelError) or raised_on_purpose(cause)):
                        break
                    continue
                differs = fingerprint(probe.root, sizes, other) != self.expected
                if not differs:
                    harmless |= {g.condition for g in guards if evaluate(g.condition, witness) is False}
                    new = probe.tracer.numbers.guards
                    looked |= harmless & {sympy.Not(g.condition) for g in new}
                    queue += [(g, witness, new) for g in new if sympy.Not(g.condition) not in looked]
                break
            if differs and self._restrict(guard, condition, guards, budget < 0):
                return set()
        return harmless

    def _restrict(self, guard: Guard, condition: Any, guards: list[Guard], exhausted: bool) -> bool:
        """Keep both sides of a branch, or hold the inputs to this one. Returns whether to trace again."""
        sizes, where = self.sizes, _where(guard.step)
        axes = sorted(sizes.axes_of(condition), key=str)
        is_balance = _balances_inputs(condition, sizes)
        if self._is_worth_a_fork(guard):
            self.fork([guard, *(other for other in guards if other.condition == guard.condition)])
        for a, b in combinations(axes, 2):
            are_batches = position_of(a)[1] == position_of(b)[1] == 0
            if sizes.hints[a] == sizes.hints[b] and (are_batches or (is_balance and len(axes) == 2)):
                sizes.tied |= {a, b}
                sizes.equate(a, b, Specialisation(where))
                return True
        if is_balance:
            sizes.assumed.setdefault(condition, where)
            return False
        self.fork([guard, *(other for other in guards if exhausted or other.condition == guard.condition)])
        reason = (
            f"has more than {PROBES} branches on it" if exhausted else "takes another path at other sizes"
        )
        self.specialise(guard, reason)
        return True

    def _holds_by_later_calls(self, guard: Guard) -> bool:
        """Whether the calls after the branch have needed its condition to be true."""
        return self.sizes.simplify(guard.condition) is sympy.true and self._is_worth_a_fork(guard)

    def _is_worth_a_fork(self, guard: Guard) -> bool:
        """A library's `if mask.shape[1] < ids.shape[1]: pad` is for inputs that nobody ships.

        Its If would stop runtimes from fusing the attention, so there the axes only have to keep in step.
        """
        return (
            len({position_of(symbol)[0] for symbol in self.sizes.axes_of(guard.condition)}) == 1
            or isinstance(guard.condition, sympy.Eq | sympy.Ne)
            or not is_installed(type(self._modules[guard.step.path]))
        )

    def specialise(self, guard: Guard, reason: str) -> None:
        self.sizes.specialise(
            guard.condition, Specialisation(f"{_where(guard.step)} {reason}", by_branch=True)
        )


def _where(step: Step) -> str:
    return f"`{step.path}` at {step.line}" if step.path else f"the code at {step.line}"


def _balances_inputs(condition: Any, sizes: SymbolicSizes) -> bool:
    """Whether it compares sums of several inputs' sizes, and the example has them just equal."""
    inputs = {position_of(symbol)[0] for symbol in sizes.axes_of(condition)}
    if len(inputs) < 2 or not isinstance(condition, sympy.Rel):
        return False
    gap = sympy.expand(condition.lhs - condition.rhs)
    return sizes.hint(gap) == 0 and all(abs(gap.coeff(symbol)) == 1 for symbol in gap.free_symbols)


def _witnesses(sizes: SymbolicSizes, condition: Any, hints: Hints, path: list[Any]) -> list[Hints]:
    """Sizes at which the condition fails, and those on the path to it hold."""
    wanted = [*path, sympy.Not(condition)]

    def suit(axes: Hints) -> bool:
        return all(evaluate(each, axes) is True for each in reversed(wanted))

    nearby = nearby_sizes(condition, sorted(condition.free_symbols, key=str), hints)
    return [*islice(filter(suit, nearby), _WITNESSES + 1)] or [
        *filter(suit, solve(sizes, wanted, hints) or ())
    ]
