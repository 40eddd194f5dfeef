"""Where the changed axes go in a reshape, an expansion or a new tensor."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from itertools import product as combinations
from typing import Any

from roundtrip.edit.core.tapes import sizes_in
from roundtrip.edit.sizes.ambiguity import FOLLOW, KEEP
from roundtrip.edit.sizes.expression import Size, constant, factors_of, olds, product, shown
from roundtrip.edit.sizes.propagation import Axes, Propagation, ShapeMismatch, rule
from roundtrip.ir.tape import Var

_MOST_READINGS = 9


@rule("flatten")
def flatten(p: Propagation, x: Var, start_dim: int = 0, end_dim: int = -1) -> Axes | None:
    if not (axes := p.axes(x)):
        return None
    if any(size.varies and size.old == 1 for size in axes) and not p.problem.trusts_numbers:
        # A reshape is imported as a flattening, which may have put an axis of 1 on either side.
        return _reshape(p, x, [])
    start, end = start_dim % len(axes), end_dim % len(axes) + 1
    return (*axes[:start], product(axes[start:end]), *axes[end:])


@rule("unflatten")
def unflatten(p: Propagation, x: Var, dim: int, sizes: Any) -> Axes | None:
    axes, dim = p.axes(x), dim % len(p.axes(x))
    return _reshape(p, x, [*axes[:dim], *sizes, *axes[dim + 1 :]])


@rule("view reshape")
def reshape(p: Propagation, x: Var, *args: Any, **kwargs: Any) -> Axes | None:
    stated = sizes_in(args, kwargs)
    return _reshape(p, x, stated) if all(type(item) in (int, Var) for item in stated) else None


def _reshape(p: Propagation, x: Var, stated: list[Any]) -> Axes | None:
    given, shape = p.axes(x), olds(p.axes(p.place.step.result))
    if not any(size.varies for size in given) or 0 in shape:
        return None
    written = None
    with suppress(ShapeMismatch):
        written = p.inferred()[0]
    inferred = next((axis for axis, item in enumerate(stated) if type(item) is int and item == -1), None)
    is_computed = any(p.number(item).varies for item in stated if type(item) is Var)
    # A -1 in front takes up a new size without complaint, and merges or splits the rows of a batch.
    keeps_rows = written is not None and (given[0].old != shape[0] or given[0].at == written[0].at)
    if written and (is_computed or (p.problem.trusts_numbers and keeps_rows)):
        return _laid_out(given, written)
    axes, made = _shared_out(p, given, shape, inferred), shown(p.axes(p.place.step.result))
    if permuted := _permuted(given, shape, axes, inferred):
        readings = [(FOLLOW, found) for found in (axes, permuted) if found]
        axes = p.choose(f"reshape {shown(given)} to {made}", readings)
    if not axes:
        raise ShapeMismatch(f"loses that axis when it reshapes {shown(given)} to {made}")
    if written is None or [size.at for size in written] != [size.at for size in axes]:
        dynamic = [axis for axis, size in enumerate(axes) if size.formula]
        sizes = [-1 if [axis] == dynamic[-1:] else size for axis, size in enumerate(axes)]
        p.rewrite("Tensor.reshape", x, *sizes)
    return axes


def _laid_out(given: Axes, made: Axes) -> Axes:
    """Axes whose sizes are known, each with the factors that it is made of where those line up."""
    queue, found = _merged(factors_of(given)), []
    for size in made:
        taken: list[Size] = []
        while queue and (so_far := product(taken)).at != size.at:
            if 0 in so_far.at:
                return made
            need, factor = size // so_far, queue.pop(0)
            if factor.at[1] > need.at[1] > 0:
                queue.insert(0, _quotient(factor, need))
                factor = constant(need.old) if not need.varies else replace(need, whole=factor)
            taken.append(factor)
        if product(taken).at != size.at:
            return made
        found.append(product(taken) if size.varies else size)
    return tuple(found)


def _quotient(whole: Size, piece: Size) -> Size:
    rest = whole // piece if all(piece.at) else constant(0)
    return replace(rest, whole=whole) if rest.varies else rest


def _merged(factors: list[Size]) -> list[Size]:
    """Merge each run of constant factors into one, which a reshape may cut anywhere."""
    found: list[Size] = []
    for factor in factors:
        if found and factor.is_constant and found[-1].is_constant and 1 not in (factor.old, found[-1].old):
            found[-1] = found[-1] * factor
        else:
            found.append(factor)
    return found


def _shared_out(p: Propagation, given: Axes, shape: tuple[int, ...], inferred: int | None) -> Axes | None:
    """Assign the factors to the new axes in memory order. None if they do not line up with the old sizes."""
    factors = factors_of(given)
    # A leading 1 holds the batch's place. Other constant ones would only keep runs apart.
    queue = _merged([f for at, f in enumerate(factors) if not (at and f.is_constant and f.old == 1)])
    axes: list[list[Size]] = []
    for axis, size in enumerate(shape):
        # What used to be 1 joins the axis after it, unless that has the channels and comes last.
        has_channels = axis == len(shape) - 1 != inferred and not any(f.varies and f.old > 1 for f in queue)
        while queue and queue[0].old == 1 and size > 1 and has_channels and axes[1:]:
            axes[-1].append(queue.pop(0))
        axes.append([queue.pop(0)] if size == 1 and queue and queue[0].old == 1 else [])
        while size > 1:
            factor = queue.pop(0)
            if factor.old > size and factor.old % size == 0:
                factor, rest = _split(p, factor, size)
                queue.insert(0, rest)
            if size % factor.old:
                return None
            axes[-1].append(factor)
            size //= factor.old
    return (*map(product, axes[:-1]), product(axes[-1] + queue)) if axes else None


def _split(p: Propagation, whole: Size, outer: int) -> tuple[Size, Size]:
    """Either there are more pieces at a larger size, or each is longer."""
    inner = whole.old // outer
    if whole.is_constant:
        return constant(outer), constant(inner)
    more = _quotient(whole, constant(inner)), constant(inner)
    longer = constant(outer), _quotient(whole, constant(outer))
    subject = f"reshape {whole.old} to {outer}x{inner}"
    pieces: tuple[Size, Size] = more
    if whole.varies:
        pieces = p.choose(subject, [("outer", more), ("inner", longer)])
    if (pieces[0] * pieces[1]).at != whole.at:
        unit = inner if pieces is more else outer
        raise ShapeMismatch(
            f"cuts an axis of {whole.old} into {outer}x{inner}, so it has to be a multiple of {unit}"
        )
    return pieces


def _permuted(given: Axes, shape: tuple[int, ...], dealt: Axes | None, inferred: int | None) -> Axes | None:
    """`view(batch, channels, length)` of a tensor that has them the other way round follows no order."""
    if dealt is not None:
        fixed = [
            Counter(f.old for f in factors_of(axes) if f.is_constant and f.old > 1) for axes in (given, dealt)
        ]
        whole = {size.at for size in dealt}
        is_explained = inferred is not None and dealt[inferred].varies
        if is_explained or fixed[1] <= fixed[0] or all(size.at in whole for size in given if size.varies):
            return None
    if sorted(olds(given)) != sorted(shape):
        return None
    left = list(given)
    return tuple(left.pop(olds(left).index(size)) for size in shape)


def followed(p: Propagation, subject: str, stated: list[Any], open_axes: list[int]) -> list[Any]:
    """Update the literal sizes at these positions, which may have been read from a changed axis."""
    options = {
        axis: found
        for axis in open_axes
        if type(stated[axis]) is int and stated[axis] > 1 and (found := p.known(stated[axis]))
    }
    if not options:
        return stated
    ways = combinations(*([*found, stated[axis]] for axis, found in options.items()))
    # Prefer distinct axes: a height and a width that were equal may now differ.
    ways_apart = sorted(islice(ways, 200), key=lambda way: -len({x.at for x in way if type(x) is Size}))
    readings = [(FOLLOW, way) for way in ways_apart[:-1][:_MOST_READINGS]]
    old = tuple(stated[axis] for axis in options)
    chosen = p.choose(f"{subject} {'x'.join(map(str, old))}", [*readings, (KEEP, old)])
    return [dict(zip(options, chosen)).get(axis, item) for axis, item in enumerate(stated)]


def _has_changed(stated: list[Any], sizes: list[Any]) -> bool:
    return any(a is not b and (type(b) is Size or a != b) for a, b in zip(stated, sizes))


@rule("expand broadcast_to")
def expand(p: Propagation, x: Var, *args: Any, **kwargs: Any) -> None:
    stated = sizes_in(args, kwargs)
    given = [*[constant(1)] * (len(stated) - len(p.axes(x))), *p.axes(x)]
    sizes = [-1 if size.varies and item == size.old else item for item, size in zip(stated, given)]
    sizes = followed(p, "expand to", sizes, [axis for axis, size in enumerate(given) if size.old == 1])
    if _has_changed(stated, sizes):
        p.rewrite("Tensor.expand", x, *sizes)


@rule("repeat tile")
def repeat(p: Propagation, x: Var, *args: Any, **kwargs: Any) -> None:
    stated = sizes_in(args, kwargs)
    if _has_changed(stated, sizes := followed(p, "repeat", stated, list(range(len(stated))))):
        p.rewrite(p.call.target, x, tuple(sizes))


@rule("zeros ones full empty rand randn new_zeros new_ones new_full new_empty arange topk repeat_interleave")
def sized(p: Propagation, *args: Any, **kwargs: Any) -> None:
    """The first numbers among the arguments are sizes."""
    start = int(type(args[0]) is Var and args[0].shape is not None) if args else 0
    is_packed = bool(args[start:]) and type(args[start]) in (tuple, list)
    end = start + 1 if is_packed or p.call.target.endswith(("topk", "interleave")) else len(args)
    stated = sizes_in(args[start:end])
    name = p.call.target.rpartition(".")[2]
    if _has_changed(stated, sizes := followed(p, name, stated, list(range(len(stated))))):
        p.rewrite(
            p.call.target, *args[:start], *([tuple(sizes)] if is_packed else sizes), *args[end:], **kwargs
        )
