"""A number that depends on the inputs' sizes, and how to compute it."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from roundtrip.ir import functions

# The settings at which each size is known. The probe is chosen so that no sizes agree by accident.
OLD, PROBE, NEW = range(3)


class Op:
    """A call that is not yet made. Its arguments may be other `Op`s, `Size`s, `Var`s and tensors."""

    def __init__(self, target: str, *args: Any, **kwargs: Any) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs


@dataclass(frozen=True, eq=False)
class Size:
    at: tuple[Any, ...]
    # How to compute it in each call, if it is still dynamic after the edit.
    formula: Op | None = None
    # The axes that were flattened into this one, outermost first, or else those that were concatenated.
    factors: tuple[Size, ...] = ()
    parts: tuple[Size, ...] = ()
    # The axis that a reshape has split this one from.
    whole: Size | None = None

    @property
    def old(self) -> Any:
        return self.at[OLD]

    @property
    def new(self) -> Any:
        return self.at[NEW]

    @property
    def varies(self) -> bool:
        return bool(self.at[OLD] != self.at[PROBE] or self.at[OLD] != self.at[NEW])

    @property
    def is_constant(self) -> bool:
        return not self.varies and self.formula is None

    def __add__(self, other: Any) -> Size:
        return computed("operator.add", self, other)

    def __sub__(self, other: Any) -> Size:
        return computed("operator.sub", self, other)

    def __mul__(self, other: Any) -> Size:
        return computed("operator.mul", self, other)

    def __floordiv__(self, other: Any) -> Size:
        return computed("operator.floordiv", self, other)

    def __mod__(self, other: Any) -> Size:
        return computed("operator.mod", self, other)

    def __truediv__(self, other: Any) -> Size:
        return computed("operator.truediv", self, other)

    def __rtruediv__(self, other: Any) -> Size:
        return computed("operator.truediv", other, self)


def constant(number: Any) -> Size:
    return number if type(number) is Size else Size((number,) * 3)


def computed(target: str, *operands: Any) -> Size:
    sizes = list(map(constant, operands))
    function: Any = functions.resolve(target)
    at = tuple(map(function, *(size.at for size in sizes)))
    return Size(at, Op(target, *sizes) if any(size.formula for size in sizes) else None)


def factors_of(sizes: Iterable[Size]) -> list[Size]:
    return [factor for size in sizes for factor in size.factors or (size,)]


def product(sizes: Iterable[Size]) -> Size:
    """The axis that flattening these gives."""
    factors = [factor for factor in factors_of(sizes) if not factor.is_constant or factor.old != 1]
    if len(factors) < 2:
        return factors[0] if factors else constant(1)
    size = reduce(operator.mul, factors)
    return size if size.is_constant else replace(size, factors=tuple(factors))


def rejoined(size: Size) -> Size:
    """Merge neighbouring factors that were split from one axis, as into windows, back into that axis."""
    factors: list[Size] = []
    for factor in size.factors:
        whole = factors and (factors[-1].whole or factor.whole)
        if whole and (factors[-1] * factor).at == whole.at:
            factors[-1] = whole
        else:
            factors.append(factor)
    return product(factors) if len(factors) < len(size.factors) else size


def total(sizes: Iterable[Size]) -> Size:
    """The axis that concatenating these gives."""
    parts = [part for size in sizes for part in size.parts or (size,)]
    if len(parts) < 2:
        return parts[0] if parts else constant(0)
    size = reduce(operator.add, parts)
    return replace(size, parts=tuple(parts)) if size.varies else size


def olds(sizes: Iterable[Size]) -> tuple[Any, ...]:
    return tuple(size.old for size in sizes)


def shown(sizes: Iterable[Size], setting: int = OLD) -> str:
    """A shape for a message. A dynamic axis is only known at a made-up size, which would mislead."""
    entries = [
        "?" if size.formula and (setting != OLD or not size.varies) else str(size.at[setting])
        for size in sizes
    ]
    return f"({', '.join(entries)})"
