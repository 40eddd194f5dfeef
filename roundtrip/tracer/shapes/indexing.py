"""The result shapes of slices and integer indices."""

from dataclasses import replace
from typing import Any

import sympy
import torch

from roundtrip._torch import Max, Min
from roundtrip.ir.tape import Dim
from roundtrip.tracer.shapes.registry import Meta, Shaper, both, dim_of, floor_div, shapes
from roundtrip.tracer.shapes.selections import masked
from roundtrip.tracer.symbolic_sizes import plain


@shapes("Tensor.__getitem__")
def basic_index(s: Shaper, x: Meta, index: Any) -> Meta | None:
    items = list(index) if type(index) is tuple else [index]
    # A tensor with no axes selects, as an integer does.
    items = [0 if type(i) is Meta and (i.dtype, i.shape) == (torch.int64, ()) else i for i in items]
    if len(items) == 1 and type(items[0]) is Meta and items[0].shape and items[0].dtype == torch.bool:
        return masked(s, x, items[0])
    if len(items) <= len(x.shape) and all(
        type(i) is Meta and i.shape and i.dtype == torch.int64 for i in items
    ):
        picked: Any = ()
        for item in items:
            picked = s.broadcast(picked, item.shape)
        return Meta(x.dtype, (*picked, *x.shape[len(items) :]))
    if not all(i is None or i is ... or type(i) in (int, slice) or dim_of(i) is not i for i in items):
        return None
    x, items = sliced_first(s, x, tuple(items))
    rest, shape = list(x.shape), list[Dim]()
    for item in items:
        if item is ...:
            skipped = len(x.shape) - sum(i is not None and i is not ... for i in items)
            shape, rest = shape + rest[:skipped], rest[skipped:]
        elif item is None or item == slice(None):
            shape.append(1 if item is None else rest.pop(0))
        else:
            at, size = s.hint(dim_of(item)), s.hint(rest.pop(0))
            if type(item) is slice or (at is not None and size is not None and not -size <= at < size):
                return None
    return Meta(x.dtype, (*shape, *rest), 0)


@shapes(*both("select"))
def select(s: Shaper, x: Meta, dim: int, index: Any) -> Meta | None:
    found: Meta | None = basic_index(s, x, (*[slice(None)] * range(len(x.shape))[dim], index))
    return found


@shapes(*both("narrow"))
def narrow(s: Shaper, x: Meta, dim: int, start: Any, length: Any) -> Meta | None:
    first, count, size = (s.hint(dim_of(number)) for number in (start, length, x.shape[dim]))
    fits = all(type(n) is int for n in (first, count, size)) and 0 <= first <= first + count <= size
    return x.resized(range(len(x.shape))[dim], dim_of(length), 0) if fits else None


def sliced_first(s: Shaper, x: Meta, index: Any) -> tuple[Meta, Any]:
    """Apply an index's slices to the shape. A kernel would clamp them by the example's sizes alone."""
    if type(index) is not tuple:
        return (x, index) if type(index) is not slice else sliced_first(s, x, (index,))
    widths = [_axes_taken(item) for item in index]
    shape, items, axis = list(x.shape), list(index), 0
    for at, item in enumerate(index):
        if (
            type(item) is slice
            and axis < len(shape)
            and (length := _slice_length(s, shape[axis], item)) is not None
        ):
            shape[axis], items[at] = length, slice(None)
        axis += len(shape) - sum(widths) if item is ... else widths[at]
    return replace(x, shape=tuple(shape)), tuple(items)


def _axes_taken(item: Any) -> int:
    if type(item) is Meta and item.shape is not None and item.dtype in (torch.bool, torch.uint8):
        return len(item.shape)
    return 0 if item is None or item is ... or type(item) is bool else 1


def _slice_length(s: Shaper, size: Dim, part: slice) -> Dim:
    start, stop, step = dim_of(part.start) or 0, dim_of(part.stop), dim_of(part.step) or 1
    bounds = [bound for bound in (start, stop, step) if bound is not None]
    if any(type(bound) is Meta and set(bound.shape or ()) - {1} for bound in bounds):
        return None
    if any(type(bound) is Meta or s.hint(bound) is None for bound in bounds):
        return s.unknown()
    if all(type(number) is int for number in (size, start, step)) and (stop is None or type(stop) is int):
        return len(range(size)[start:stop:step]) if step > 0 else None

    def clamp(bound: Dim) -> Dim:
        if bound == 0 or (type(bound) is int and bound >= 2**31 - 1):
            return size if bound else 0
        from_start, from_end = _extreme(Min, bound, size), _extreme(Max, size + bound, 0)
        if (sign := sympy.sympify(bound)).is_negative or _is_natural(s, sign):
            return from_end if sign.is_negative else from_start
        # `n - 5` counts from the start at some sizes, and from the end at others.
        is_negative = Min(Max(-bound, sympy.S.Zero), sympy.S.One)
        return Max(sympy.S(from_start), sympy.S(-size)) + size * is_negative

    length = _extreme(Max, (size if stop is None else clamp(stop)) - clamp(start), 0)
    return plain(length if step == 1 else floor_div(length + step - 1, step))


def _is_natural(s: Shaper, bound: Any) -> bool:
    """sympy does not know that a floor division or a remainder of natural numbers is one."""
    if bound.is_nonnegative or bound in s.naturals:
        return True
    is_closed = type(bound).__name__ in ("FloorDiv", "CleanDiv", "PythonMod", "Mod", "Add", "Mul", "Min")
    return is_closed and all(_is_natural(s, part) for part in bound.args)


def _extreme(choose: Any, a: Dim, b: Dim) -> Dim:
    """`Min` or `Max`, resolved where the order is the same at every size."""
    gap = sympy.sympify(a - b)
    if gap.is_nonnegative or gap.is_nonpositive:
        return a if bool(gap.is_nonnegative) == (choose is Max) else b
    # torch 2.9 takes no plain integers.
    return choose(sympy.S(a), sympy.S(b))
