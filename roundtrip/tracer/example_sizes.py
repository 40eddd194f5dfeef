"""Sizes to trace at, for a model whose dynamic axes have no example."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy

from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import Dim
from roundtrip.tracer.symbolic_sizes import Hints, evaluate, position_of

# The dynamic axes after the first are tried at each of these sizes.
_GUESSES = (64, 224, 512, 16, 1024)
# How often one guess is repaired, and the largest size to try for an equation that cannot be solved.
_MOST_REPAIRS = 12
_LARGEST = 1024


def guesses(
    specs: list[TensorSpec],
    symbols: Callable[[list[TensorSpec]], tuple[list[tuple[Dim, ...]], Hints]],
    failures: Sequence[Exception],
) -> Iterator[list[TensorSpec]]:
    """The inputs at one size after another. The caller adds to `failures` why each failed.

    Many files name every axis, even the channels, or have a mask as long as two other inputs together.
    So where a call fails because two sizes differ, the next try makes them equal.
    """
    # A batch may be on a later axis too, and some files that declare a dynamic one run only with 1.
    for guess in [(batch or size, size) for batch in (2, None, 1) for size in _GUESSES]:
        sized = _with_sizes(specs, guess)
        shapes, hints = symbols(sized)
        given = {dim for spec, shape in zip(specs, shapes) if spec.example is not None for dim in shape}
        firsts = _first_of_each_name(specs, shapes, hints)
        changeable = hints.keys() - given - {firsts.get(dim) for dim in given}
        for _ in range(_MOST_REPAIRS):
            yield sized
            if not (changes := failures and _repair(failures[-1], hints, changeable, firsts)):
                break
            hints |= changes | {axis: changes[first] for axis, first in firsts.items() if first in changes}
            changeable -= changes.keys()
            sizes = [tuple(dim if type(dim) is int else hints[dim] for dim in shape) for shape in shapes]
            sized = [replace(spec, example=example) for spec, example in zip(sized, sizes)]
        if hints.keys() <= given:
            return


def _first_of_each_name(
    specs: list[TensorSpec], shapes: list[tuple[Dim, ...]], hints: Hints
) -> dict[Dim, Dim]:
    """For each named axis, the first of its name and size. Those are likely to change together."""
    firsts: dict[Any, Dim] = {}
    return {
        dim: firsts.setdefault((name, hints[dim]), dim)
        for spec, shape in zip(specs, shapes)
        for name, dim in zip(spec.shape or (), shape)
        if type(name) is str and dim in hints
    }


def _with_sizes(specs: list[TensorSpec], guess: tuple[int, int]) -> list[TensorSpec]:
    named = {d: n for spec in specs for d, n in zip(spec.shape or (), spec.example or ()) if type(d) is str}

    def size(axis: int, dim: Any) -> int:
        guessed = guess[axis > 0]
        return dim if type(dim) is int else named.setdefault(dim, guessed) if dim else guessed

    return [
        replace(spec, example=tuple(size(*pair) for pair in enumerate(spec.shape or ())))
        if spec.example is None
        else spec
        for spec in specs
    ]


def _repair(
    failure: BaseException, hints: Hints, changeable: set[sympy.Symbol], firsts: dict[Dim, Dim]
) -> Hints | None:
    """New sizes at which the last comparison before the failure would have held."""
    # Kernels ask whether a size is 0 or 1 only to choose a path.
    unmet = [pair for pair in getattr(failure.__cause__, "unmet", ()) if 0 not in pair and 1 not in pair]
    if not unmet:
        return None
    a, b = (sympy.sympify(size).xreplace(firsts) for size in unmet[-1])
    dynamic = (a - b).free_symbols & changeable
    # An axis that stands alone follows the other side. Of two such, the later does.
    for symbol in sorted(dynamic, key=lambda symbol: (symbol in (a, b), symbol.name), reverse=True):
        line = (a - b).xreplace({other: sympy.Integer(n) for other, n in hints.items() if other != symbol})
        rest, slope = line.subs(symbol, 0), line.coeff(symbol)
        alone = len(dynamic) == 1 or abs((a - b).coeff(symbol)) == 1
        is_linear = slope and line == slope * symbol + rest
        if alone and is_linear and (size := -rest / slope).is_Integer and size > 0:
            return {symbol: int(size)}
    # The rest are mostly square images cut into patches. A batch is never what makes the count.
    axes = [symbol for symbol in dynamic if position_of(symbol)[1]]
    tries = (dict.fromkeys(axes, size) for size in _likely_sizes()) if axes else ()
    return next((sizes for sizes in tries if evaluate(a - b, hints | sizes) == 0), None)


def _likely_sizes() -> list[int]:
    """Round sizes first, since a range of sizes gives the same number of patches."""
    return sorted(range(2, _LARGEST + 1), key=lambda size: -(size & -size))
