"""Solving conditions on sizes, by trying all sizes up to where the conditions repeat."""

from collections.abc import Sequence
from functools import cache, reduce
from math import ceil, lcm, prod
from typing import Any

import numpy as np
import sympy

from roundtrip.tracer.symbolic_sizes import Hints, SymbolicSizes

_MOST_POINTS = 2**18
_DIVISIONS = ("FloorDiv", "CleanDiv", "CeilDiv", "Mod", "PythonMod", "IntTrueDiv", "FloatTrueDiv")
# By the name of their class in sympy or torch. Those in the first table keep a condition periodic.
_LINEAR: dict[str, Any] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.divide),
    **{"CeilDiv": lambda a, b: -(-a // b), "Add": np.add, "Mul": np.multiply, "ToFloat": np.positive},
    **{"FloorToInt": np.floor, "CeilToInt": np.ceil, "TruncToInt": np.trunc, "RoundToInt": np.rint},
    **{"Max": np.maximum, "Min": np.minimum, "Abs": np.abs},
    **{"And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not},
    **{"Equality": np.equal, "Unequality": np.not_equal, "LessThan": np.less_equal},
    **{"StrictLessThan": np.less, "GreaterThan": np.greater_equal, "StrictGreaterThan": np.greater},
}
_FUNCTIONS = _LINEAR | dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.power)
_FUNCTIONS |= {"OpaqueUnaryFn_sqrt": np.sqrt, "OpaqueUnaryFn_log2": np.log2}


def solve(sizes: SymbolicSizes, conditions: Sequence[Any], start: Hints) -> list[Hints] | None:
    """A few sizes at which all the conditions hold, from small to large. None if that cannot be decided.

    All but the last hold at `start`.
    """
    key, known = ("solve", *conditions, *start.items(), *sizes.settled.items()), sizes.plan.sizes_for
    if key not in known:
        known[key], wanted = None, [spelt_out(sizes, condition) for condition in conditions]
        # What has no solution has none with further conditions either, and fewer are easier to decide.
        for group in dict.fromkeys(_groups(wanted)):
            if (found := _search(group, start)) == []:
                break
        if found is None and (pinned := _pinned(group, start)):
            # A product is linear once all its factors but one are known.
            rest = tuple(condition.xreplace(pinned) for condition in group)
            found = _search(rest, start | {axis: int(size) for axis, size in pinned.items()})
        known[key] = found
    return known[key]  # type: ignore[no-any-return]


def spelt_out(sizes: SymbolicSizes, condition: Any) -> Any:
    """In terms of the axes that are still dynamic."""
    for symbol, term in reversed(sizes.terms_in(condition).items()):
        condition = condition.xreplace({symbol: term})
    return sympy.sympify(condition.xreplace(sizes.settled))


def _groups(conditions: list[Any]) -> list[tuple[Any, ...]]:
    """The last condition, then with those on its own axes, then with all that it is connected with."""
    own = axes = conditions[-1].free_symbols
    for _ in conditions:
        axes = axes.union(*(c.free_symbols for c in conditions if c.free_symbols & axes))
    within = (tuple(c for c in conditions if c.free_symbols <= some) for some in (own, axes))
    return [(conditions[-1],), *within]


def _pinned(conditions: tuple[Any, ...], start: Hints) -> dict[sympy.Symbol, sympy.Integer]:
    """The axes for which the conditions on them alone leave one size."""
    pinned = {}
    for axis in sympy.Tuple(*conditions).free_symbols:
        own = tuple(condition for condition in conditions if condition.free_symbols == {axis})
        if own and 0 < (_reach(own, 1) or 0) <= _MOST_POINTS and len(found := _search(own, start) or []) == 1:
            pinned[axis] = sympy.Integer(found[0][axis])
    return pinned


def _search(conditions: tuple[Any, ...], start: Hints) -> list[Hints] | None:
    axes = sorted(sympy.Tuple(*conditions).free_symbols, key=str)
    if sympy.false in conditions:
        return []
    if not axes or not start.keys() >= {*axes}:
        return None
    edge, reach = int(_MOST_POINTS ** (1 / len(axes))), _reach(conditions, len(axes))
    is_complete = reach is not None and reach <= edge
    points = np.indices([min(edge, reach or edge)] * len(axes)).reshape(len(axes), -1) + 1.0
    if not is_complete:
        # A bound on a product may be met only where one axis is very long and the others are 1.
        far = np.random.default_rng(0).uniform(-4, 20, (len(axes), _MOST_POINTS // 4))
        points = np.hstack([points, np.rint(2 ** far.clip(0))])

    @cache
    def values(term: Any) -> Any:
        if term.is_Atom:
            return (
                points[axes.index(term)] if term.is_Symbol else float(term if term.is_number else bool(term))
            )
        if isinstance(term, sympy.Piecewise):
            choices = ((values(test) != 0, values(then)) for then, test in term.args)
            return np.select(*zip(*(np.broadcast_arrays(*pair, points[0])[:2] for pair in choices)))
        function, parts = _FUNCTIONS[type(term).__name__], [*map(values, term.args)]
        return reduce(function, parts) if parts[1:] else function(*parts)

    try:
        with np.errstate(all="ignore"):
            found = points[:, reduce(np.logical_and, map(values, conditions), points[0] > 0)]
    except (KeyError, TypeError):
        return None
    if not found.size:
        return [] if is_complete else None
    # Kernels and paddings fail on small sizes, so the first is one that shrinks the least.
    gaps = found - np.array([[start[axis]] for axis in axes])
    order = np.lexsort((gaps.sum(0), np.maximum(-gaps, 0).sum(0)))
    chosen = dict.fromkeys(order[int(share * (len(order) - 1))] for share in (0, 0.01, 0.1, 0.5, 1))
    return [start | dict(zip(axes, map(int, found[:, at]))) for at in chosen]


def _reach(conditions: tuple[Any, ...], axes: int) -> int | None:
    """A size past which they only repeat themselves. None unless they are linear apart from rounding."""
    offsets, factors = {0}, {1}

    @cache
    def period(term: Any) -> int:
        if term.is_Atom:
            offsets.add(ceil(abs(term)) if term.is_number else 0)
            return 1
        name, varying = type(term).__name__, [part for part in term.args if not part.is_number]
        if name in _DIVISIONS or name == "Mul":
            number = term.args[name != "Mul"]
            if len(varying) != 1 or not number.is_number:
                return 0
            ratio = sympy.nsimplify(abs(number), rational=True)
            factors.add(ratio.p if name == "Mul" else 1)
            return period(varying[0]) * int(ratio.q if name == "Mul" else ratio.p)
        return lcm(*map(period, term.args)) if name in (*_LINEAR, "Piecewise", "ExprCondPair") else 0

    length = lcm(*map(period, conditions))
    return (length * (sum(offsets) + 2) * (prod(factors) if axes > 1 else 1)) or None
