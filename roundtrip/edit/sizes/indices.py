"""Positions along a changed axis: indices, slices, splits, shifts and padding."""

from itertools import accumulate, pairwise
from typing import Any

import torch

from roundtrip.edit.core.tapes import function_of, sizes_in, tensors_of
from roundtrip.edit.sizes.ambiguity import FOLLOW, KEEP, SCALE
from roundtrip.edit.sizes.expression import Size, computed, olds, total
from roundtrip.edit.sizes.propagation import Axes, Propagation, ShapeMismatch, rule
from roundtrip.edit.sizes.tables import evaluated
from roundtrip.ir.tape import Step, Var


def position(p: Propagation, at: Any, size: Size, subject: str = "index") -> Any:
    """What a position becomes. It may count from the start, from the end, or be a share of the length."""
    if type(at) is not int or not size.varies or at in (0, -1) or abs(at) > size.old:
        return at
    parts = size.parts if at > 0 else size.parts[::-1]
    for count in range(1, len(parts) + 1):
        edge = total(parts[:count])
        if abs(at) <= edge.old and not edge.varies:
            return at
        if abs(at) == edge.old:
            return edge if at > 0 else edge * -1
    steps, old = abs(at), size.old
    others = p.known(steps) if steps > 1 else []
    shares = {old // 2, (old + 1) // 2, old // 3, old // 4, old - 1}
    is_far = steps >= old // 4 if at > 0 else steps in shares
    if not (old <= 3 if steps == 1 else others or is_far or (steps > 2 and old % steps == 0)):
        return at
    found = [
        (FOLLOW if old - steps <= 2 else "end", size - (old - steps)),
        *((FOLLOW, other) for other in others),
        (SCALE, size * steps // old),
    ]
    readings = [(label, new if at > 0 else new * -1) for label, new in found]
    # A scaled position may fit the shapes and still be wrong, as in an unrolled loop.
    return p.choose(f"{subject} {at} of {old}", [(KEEP, at), *readings], unprovable=(SCALE,))


def _note_entry(p: Propagation, at: Any, size: Size) -> None:
    if type(at) is int and size.varies and not p.problem.trusts_numbers:
        p.entries[size].add(at % size.old)
        if len(p.entries[size]) == size.old > 2:
            raise ShapeMismatch(
                f"reads each of the {size.old} entries of that axis by number, as an unrolled loop does"
            )


def _entry(p: Propagation, at: Any, size: Size) -> Any:
    _note_entry(p, at, size)
    return position(p, at, size)


def _slice(p: Propagation, item: slice, size: Size) -> slice:
    if not size.varies:
        return item
    if type(item.stop) is int and type(first := item.start or 0) is int and item.stop == first + 1:
        _note_entry(p, first, size)
    is_phase = type(item.start) is type(item.step) is int and 0 <= item.start < item.step
    start = item.start if is_phase else position(p, item.start, size)
    if item.stop == size.old and (is_phase or not item.start) and not p.problem.trusts_numbers:
        return slice(start, None, item.step)
    return slice(start, position(p, item.stop, size), item.step)


def _parts_in(p: Propagation, item: Any, size: Size) -> Size | None:
    """The concatenated parts that a slice takes, if it takes them whole."""
    if type(item) is not slice or item.step not in (None, 1) or not size.parts:
        return None
    edges = [total(size.parts[:count]).at for count in range(len(size.parts) + 1)]
    ends = [(None,) * 3 if x is None else p.number(x).at for x in (item.start, item.stop)]
    bounds = [*zip(*(slice(start, stop).indices(n)[:2] for start, stop, n in zip(*ends, size.at)))]
    is_whole = all(bound in edges for bound in bounds)
    return total(size.parts[edges.index(bounds[0]) : edges.index(bounds[1])]) if is_whole else None


@rule("getitem setitem")
def subscript(p: Propagation, x: Var, index: Any, *update: Any) -> Axes | None:
    old = list(index if type(index) is tuple else (index,))
    items, axes = old.copy(), p.axes(x)
    spans = [
        0 if item is None or item is ... else len(item.shape or ()) if _is_mask(item) else 1 for item in items
    ]
    axis, taken = 0, []
    for at, (item, span) in enumerate(zip(items, spans)):
        if item is ...:
            axis += len(axes) - sum(spans)
        elif type(item) is slice:
            items[at] = _slice(p, item, axes[axis])
            taken.append(_parts_in(p, items[at], axes[axis]))
        elif type(item) is int:
            items[at] = _entry(p, item, axes[axis])
        elif span:
            _lookup(p, item, axes[axis])
        axis += span
    if items != old:
        p.rewrite(p.call.target, x, tuple(items), *update)
    if update or not (parts := {size.at: size for size in taken if size}):
        return None
    return tuple(parts.get(size.at, size) if size.varies else size for size in p.inferred()[0])


def _is_mask(item: Any) -> bool:
    return type(item) is Var and item.dtype == torch.bool and item.shape is not None


def _lookup(p: Propagation, indices: Any, size: Size) -> None:
    if size.varies and p.is_constant(indices) and getattr(indices, "shape", ()) is not None:
        found = evaluated(p, indices) if type(indices) is Var else torch.tensor(indices)
        if found is None or found.numel() != 1 or int(found) not in (0, -1):
            p.suspect(f"indices into {size.old}")


@rule("select")
def select(p: Propagation, x: Var, dim: int, index: Any) -> None:
    if type(new := _entry(p, index, p.axes(x)[dim])) is Size:
        p.rewrite(p.call.target, x, dim, new)


@rule("narrow")
def narrow(p: Propagation, x: Var, dim: int, start: Any, length: Any) -> None:
    size = p.axes(x)[dim]
    new = position(p, start, size), position(p, length, size, "length")
    if new != (start, length):
        p.rewrite(p.call.target, x, dim, *new)


@rule("index_select gather scatter scatter_add scatter_reduce index_add index_copy index_fill")
def along(p: Propagation, x: Var, dim: int, index: Var, *rest: Any, **kwargs: Any) -> None:
    axes, is_single = p.axes(x), olds(p.axes(index)) in ((), (1,))
    if function_of(p.place.step) == "index_select" and is_single and p.is_constant(index):
        found = evaluated(p, index)
        if found is not None and type(new := _entry(p, int(found), axes[dim])) is Size:
            p.rewrite("Tensor.narrow", x, dim, new, 1)
        return
    _lookup(p, index, axes[dim])
    if function_of(p.place.step).startswith(("gather", "scatter")):
        # These take an index that is too short without complaint.
        for axis, (own, other) in enumerate(zip(axes, p.axes(index))):
            if axis != dim % len(axes) and own.old == other.old and own.at != other.at:
                raise p.mismatch()


@rule("index_put take take_along_dim grid_sample")
def by_table(p: Propagation, x: Var, indices: Any, *rest: Any, **kwargs: Any) -> None:
    changed = [size for size in p.axes(x) if size.varies]
    is_fixed = any(map(p.is_constant, tensors_of([indices])))
    if is_fixed and any(size.varies for value in tensors_of(rest) for size in p.axes(value)):
        raise p.mismatch()
    if changed and is_fixed:
        p.suspect(f"indices into {changed[0].old}")


@rule("split split_with_sizes")
def split(p: Propagation, x: Var, sizes: Any, dim: int = 0) -> list[Axes] | None:
    axes = p.axes(x)
    size, dim = axes[dim], dim % len(axes)
    stated = sizes_in(sizes)
    if not size.varies or p.problem.trusts_numbers or any(type(item) is not int for item in stated):
        return None
    lengths = [p.axes(value)[dim].old for value in tensors_of(p.place.step.result)]
    edges, cuts = [0, *accumulate(olds(size.parts))], [0, *accumulate(lengths)]
    if set(cuts) <= set(edges):
        new = [total(size.parts[edges.index(a) : edges.index(b)]) for a, b in pairwise(cuts)]
    elif lengths == [1] * size.old:
        raise ShapeMismatch(f"takes the {size.old} entries of that axis apart, as an unrolled loop does")
    else:
        shares = [size * length // size.old for length in lengths[:-1]]
        readings = [
            ("last", [*lengths[:-1], size - cuts[-2]]),
            ("first", [size - (size.old - lengths[0]), *lengths[1:]]),
            (SCALE, [*shares, size - total(shares)]),
        ]
        new = p.choose(f"split {size.old} into {lengths}", readings, unprovable=(SCALE,))
    p.rewrite("Tensor.split", x, list(new), dim)
    return p.inferred()


@rule("roll")
def roll(p: Propagation, x: Var, shifts: Any, dims: Any = None) -> None:
    if dims is not None:
        stated, axes = sizes_in(shifts), sizes_in(dims)
        new = [position(p, shift, p.axes(x)[axis], "shift") for shift, axis in zip(stated, axes)]
        if new != stated:
            p.rewrite(p.call.target, x, new, axes)


@rule("tril triu")
def triangle(p: Propagation, x: Var, diagonal: Any = 0) -> None:
    if diagonal != 1 and type(new := position(p, diagonal, p.axes(x)[-1], "diagonal")) is Size:
        p.rewrite(p.call.target, x, new)


@rule("pad")
def pad(p: Propagation, x: Var, pad: Any, *rest: Any, **kwargs: Any) -> None:
    new = list(pad)
    for at, size in zip(range(0, len(pad), 2), p.axes(x)[::-1]):
        left, right = pad[at : at + 2]
        if not size.varies or type(left) is not int or type(right) is not int:
            continue
        stride = _stride(p.problem.readers[p.place.step.result], -1 - at // 2)
        subject, old = f"padding ({left}, {right}) of {size.old}", (left, right)
        if stride and right == left + 1:
            # TensorFlow's "same" padding depends on what the stride leaves over.
            both = (size * -1) % stride + (left + right - -size.old % stride)
            if both.formula or both.new != left + right:
                both = computed("max", both, 0)
                new[at : at + 2] = p.choose(subject, [(KEEP, old), (FOLLOW, (both // 2, both - both // 2))])
        elif not stride and (left != right or max(old) >= size.old // 2 > 1):
            # It may fill up to a length or to a multiple, or be a share of the size.
            more = size * -1 + size.old
            filled = (left, more + right) if right >= left else (more + left, right)
            if max(old) > 1 or right > left:
                new[at : at + 2] = p.choose(subject, [(KEEP, old), (FOLLOW, filled)], unprovable=(KEEP,))
    if new != list(pad):
        p.rewrite(p.call.target, x, tuple(new), *rest, **kwargs)


def _stride(readers: list[Step], axis: int) -> int:
    """The stride of the convolution or pooling that reads a padded tensor, or 0."""
    for step in readers:
        name = function_of(step)
        if name.startswith(("conv", "max_pool", "avg_pool")):
            at = 3 if name.startswith("conv") else 2
            stated = step.args[at] if step.args[at:] else step.kwargs.get("stride")
            strides = sizes_in(stated or (1 if at == 3 else step.args[1]))
            return int(strides[max(axis, -len(strides))])
    return 0
