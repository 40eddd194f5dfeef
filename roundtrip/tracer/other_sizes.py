"""Sizes at which a branch goes the other way, and tracing at those for a while."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from math import prod
from typing import TYPE_CHECKING, Any

import sympy

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Var
from roundtrip.tracer.shapes.inference import ResultTypes
from roundtrip.tracer.size_search import solve, spelt_out
from roundtrip.tracer.symbolic_sizes import Hints, SymbolicSizes, evaluate, position_of

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer


def nearby_sizes(condition: Any, symbols: Sequence[sympy.Symbol], hints: Hints) -> Iterator[Hints]:
    """Sizes that may change a condition. Multiples come first: they suit models that need divisibility."""
    bounds = sorted({abs(int(number)) for number in condition.atoms(sympy.Number) if number.is_finite})
    periods = [*map(prod, combinations(filter(None, bounds), 2)), prod(filter(None, bounds))]
    for group in [*([symbol] for symbol in symbols), *([[*symbols]] if symbols[1:] else [])]:
        size = hints[group[0]]
        tries = [size * 2, size // 2, *((bound // size + 1) * size for bound in bounds), 1, 2]
        tries += [hints[other] for other in symbols]
        tries += [bound + step for bound in bounds for step in (0, 1, -1)]
        tries += [size + step for step in (*range(1, 33), 48, 64, 96, 128)]
        # `n // 32 % 7` is zero only at multiples of both.
        tries += [(size // period + 1) * period + step for period in periods for step in (0, 1, -1)]
        tries += [size << k for k in range(2, 20)] + [size >> k for k in range(2, 12)]
        # A mask or the labels have to be as long as the tokens, though no call may tie their axes.
        axes = {position_of(symbol)[1] for symbol in group if hints[symbol] == size}
        others = (s for s in hints if s.name[0] == "s" and s not in symbols)
        group += [s for s in others if hints[s] == size and position_of(s)[1] in axes]
        for attempt in dict.fromkeys(attempt for attempt in tries if attempt > 0):
            yield hints | dict.fromkeys(group, attempt)


def sizes_for_call(tracer: Tracer, conditions: Sequence[Any], start: Hints) -> Hints | None:
    """Sizes at which the conditions hold. If possible, they leave no argument of the running module empty."""
    sizes, given = tracer.sizes, leaves(tracer.frame.call.arguments, Var)
    dims = dict.fromkeys(sizes.simplify(dim) for value in given for dim in value.shape or ())
    filled = [dim >= 1 for dim in dims if type(dim) is not int and sizes.hint(dim)]
    return _sizes_where(sizes, [*filled, *conditions], start) or _sizes_where(sizes, conditions, start)


def _sizes_where(sizes: SymbolicSizes, conditions: Sequence[Any], start: Hints) -> Hints | None:
    """Sizes of the input axes at which all the conditions hold. All but the last hold at `start`."""
    symbols, terms = sorted(sizes.axes_of(conditions[-1]), key=str), [*map(sizes.terms_in, conditions)]

    def holds(axes: Hints) -> bool:
        tests = reversed([*zip(conditions, terms)])
        return all(evaluate(test, sizes.hints_at(axes, needed)) is True for test, needed in tests)

    key, known = (*conditions, *start.items(), *sizes.settled.items()), sizes.plan.sizes_for
    if key not in known:
        # Kernels and paddings fail on small sizes, so the sizes shrink only as far as they must.
        nearby = sorted(
            nearby_sizes(conditions[-1], symbols, start),
            key=lambda axes: sum(max(start[symbol] - axes[symbol], 0) for symbol in symbols),
        )
        tied = (axes | {a: axes[b] for a, b in sizes.settled.items() if b in axes} for axes in nearby)
        found = next(filter(holds, tied), None)
        if found is None:
            solved = solve(sizes, conditions, start) or ()
            tied = (axes | {a: axes[b] for a, b in sizes.settled.items() if b in axes} for axes in solved)
        known[key] = found or next(filter(holds, tied), None)
    return known[key]  # type: ignore[no-any-return]


def rule_out(sizes: SymbolicSizes, conditions: Sequence[Any], start: Hints, where: str) -> None:
    """No sizes were found at which all the conditions hold. Unless there are none, `save` has to warn."""
    if solve(sizes, conditions, start) != []:
        axes = sizes.axes_of(conditions[-1])
        related = [spelt_out(sizes, each) for each in conditions if sizes.axes_of(each) & axes]
        sizes.assumed.setdefault(sympy.Or(*map(sympy.Not, related)), where)


@contextmanager
def tracing_at(tracer: Tracer, axes: Hints) -> Iterator[set[sympy.Symbol]]:
    """Take these for the example's sizes. Gives a set, which ends up with the changed axes that got settled.

    Such an axis was specialised at a size that is not the example's, so that is undone.
    """
    sizes, result_types, misled = tracer.sizes, tracer.result_types, set[sympy.Symbol]()
    own, settled, specialised = sizes.axes(), dict(sizes.settled), dict(sizes.specialised)
    changed = {symbol for symbol, size in axes.items() if size != own[symbol]}
    try:
        if changed:
            sizes.resize(axes)
            tracer.result_types = ResultTypes(sizes)
        yield misled
    finally:
        if changed:
            sizes.resize(own)
            tracer.result_types = result_types
        for symbol in sizes.settled.keys() - settled.keys():
            misled |= changed & {symbol, sizes.settled[symbol]}
        if misled:
            sizes.settled, sizes.specialised = settled, specialised
