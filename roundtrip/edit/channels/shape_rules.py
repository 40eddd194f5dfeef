"""How channels pass through calls that rearrange a tensor, and how the sizes in those calls follow."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from roundtrip.edit.channels.axes import Axis, Obstacle, joined, product
from roundtrip.edit.channels.ties import Axes, Ties, swapped, ties
from roundtrip.edit.core.tapes import function_of, sizes_in
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Dim, Step, Var


@ties("permute")
def permute(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes:
    return tuple(t[x][place] for place in sizes_in(args, kwargs))


@ties("transpose swapaxes swapdims mT")
def transpose(t: Ties, x: Var, dim0: int = -2, dim1: int = -1) -> Axes:
    axes = list(t[x])
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return tuple(axes)


@ties("t T")
def reverse(t: Ties, x: Var) -> Axes:
    return t[x][::-1]


@ties("movedim moveaxis")
def movedim(t: Ties, x: Var, source: Any, destination: Any) -> Axes:
    # The sizes of a blank tensor show where each axis goes.
    moved = torch.empty(tuple(range(len(t[x])))).movedim(source, destination)
    return tuple(t[x][place] for place in moved.shape)


@ties("unsqueeze")
def unsqueeze(t: Ties, x: Var, dim: int) -> Axes:
    return _inserted(t[x], dim, t.fixed(1))


@ties("squeeze")
def squeeze(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes:
    places = [place % len(t[x]) for place in sizes_in(args, kwargs) or range(len(t[x]))]
    gone = [place for place in places if (x.shape or ())[place] == 1]
    for place in places:
        if place in gone:
            t[x][place].lock(t.why)
        else:
            t.conditions.append((t[x][place], (1).__lt__, t.why))
    return tuple(axis for place, axis in enumerate(t[x]) if place not in gone)


@ties("flatten ravel")
def flatten(t: Ties, x: Var, start_dim: int = 0, end_dim: int = -1) -> Axes | None:
    if not (axes := t[x]):
        return None
    start, end = start_dim % len(axes), end_dim % len(axes) + 1
    return (*axes[:start], *_regrouped(t, axes[start:end], t.shape[start : start + 1]), *axes[end:])


@ties("view reshape")
def reshape(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes | None:
    sizes, target = sizes_in(args, kwargs), t.step.target
    if leaves(sizes, torch.dtype):
        return None
    axes = _regrouped(t, t[x], t.shape)
    _follow_sizes(t, sizes, axes, lambda new: (target, (x, new) if "torch." in target else (x, *new), {}))
    return axes


@ties("unflatten")
def unflatten(t: Ties, x: Var, dim: int, sizes: Any) -> Axes:
    place, target = dim % len(t[x]), t.step.target
    made = _regrouped(t, t[x][place : place + 1], t.shape[place : place + len(sizes)])
    _follow_sizes(t, sizes, made, lambda new: (target, (x, dim, new), {}))
    t.set(None, unflattened_size=lambda: _resized(sizes, made))
    return swapped(t[x], place, *made)


@ties("view_as reshape_as")
def reshape_as(t: Ties, x: Var, other: Var) -> Axes:
    return tuple(map(t.tie, t[other], _regrouped(t, t[x], t.shape)))


def _regrouped(t: Ties, axes: Axes, shape: tuple[Dim, ...]) -> Axes:
    """The axes after a reshape. Runs of old and new ones with equal products are tied."""
    sizes = [t.size(dim) for dim in shape]
    result = [t.axis(dim) for dim in shape]
    # Which axis of size 1 became which is a guess. Unlocked ones, which may grow, are placed first.
    ones = [axis for axis in axes if axis.size == 1]
    places = [place for place, size in enumerate(sizes) if size == 1]
    while len(ones) > len(places):
        ones.remove(spare := next((axis for axis in reversed(ones) if axis.is_locked), ones[-1]))
        spare.lock(t.why)
    for place in places:
        result[place] = ones.pop(0) if ones else t.fixed(1)
    old = [axis for axis in axes if axis.size != 1]
    new = [place for place, size in enumerate(sizes) if size != 1]
    while old and new:
        before, after = old.pop(0), [new.pop(0)]
        size = sizes[after[0]]
        while before.size != size and (old if before.size < size else new):
            if before.size < size:
                before = product(before, old.pop(0), t.why)
            else:
                after.append(new.pop(0))
                size *= sizes[after[-1]]
        t.tie(before, reduce(lambda a, b: product(a, b, t.why), (result[place] for place in after)))
        if len(after) == 1 and before.size == size:
            result[after[0]] = before
    for axis in (*old, *(result[place] for place in new)):
        axis.lock(t.why)
    return tuple(result)


def _follow_sizes(t: Ties, sizes: Any, axes: Axes, call: Any, inferred: bool = True) -> None:
    """Keep the sizes that a call spells out equal to those of its axes.

    A computed size cannot be rewritten, but one of them can be left as -1 for torch to infer.
    """
    computed = [axis for size, axis in zip(sizes, axes) if type(size) is Var and not axis.is_locked]
    for axis in computed[:-1] if inferred and -1 not in sizes else computed:
        axis.lock(Obstacle(t.step, "computes that size"))
    stated = [axis for size, axis in zip(sizes, axes) if size != -1]
    t.rewrite(stated, lambda: call(_resized(sizes, axes)))


def _resized(sizes: Any, axes: Axes) -> tuple[Any, ...]:
    return tuple(
        size if axis.new_size() == axis.size or size == -1 else -1 if type(size) is Var else axis.new_size()
        for size, axis in zip(sizes, axes)
    )


@ties("expand broadcast_to")
def expand(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes:
    sizes = sizes_in(args, kwargs)
    axes = t.broadcast(t[x], tuple(t.fixed(1) if s == -1 else t.axis(d) for s, d in zip(sizes, t.shape)))
    _follow_sizes(t, sizes, axes, lambda new: ("Tensor.expand", (x, *new), {}), inferred=False)
    return axes


@ties("zeros ones empty rand randn full new_zeros new_ones new_empty new_full")
def create(t: Ties, *args: Any, **kwargs: Any) -> Axes | None:
    target, name = t.step.target, function_of(t.step)
    start, end = int(name.startswith("new_")), None
    if name.endswith("full"):
        end = start + 1
    if "size" in kwargs:
        return None
    axes = tuple(map(t.axis, t.shape))
    rest = args[end:] if end else ()
    sizes = sizes_in(args[start:end])
    _follow_sizes(t, sizes, axes, lambda new: (target, (*args[:start], new, *rest), kwargs), inferred=False)
    return axes


@ties("repeat tile")
def repeat(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes:
    axes = (*(t.fixed(1) for _ in range(len(t.shape) - len(t[x]))), *t[x])
    counts = [t.size(dim) // max(axis.size, 1) for dim, axis in zip(t.shape, axes)]
    sizes, target = sizes_in(args, kwargs), t.step.target
    # Repeating a single entry is expanding it, so the count can follow the axis.
    spread = {
        at: Axis(size)
        for at, (size, axis) in enumerate(zip(sizes, axes) if len(sizes) == len(axes) else ())
        if type(size) is int and axis.size == 1 < size
    }
    for at in spread:
        axes[at].lock(t.why)

    def call() -> tuple[Any, ...]:
        new = tuple(spread[at].new_size() if at in spread else n for at, n in enumerate(sizes))
        return target, (x, new), {}

    t.rewrite(spread.values(), call)
    return tuple(
        spread.get(at) or product(t.fixed(count), axis, t.why)
        for at, (count, axis) in enumerate(zip(counts, axes))
    )


@ties("repeat_interleave")
def repeat_interleave(t: Ties, x: Var, repeats: Any, dim: int) -> Axes | None:
    if type(repeats) is not int or dim is None:
        return None
    return swapped(t[x], dim, product(t[x][dim], t.fixed(repeats), t.why))


@ties("cat concat concatenate")
def cat(t: Ties, tensors: Any, dim: int = 0) -> Axes:
    # torch passes over a tensor of shape (0,), which is how a cache starts.
    columns = list(zip(*(t[x] for x in tensors if len(t[x]) == len(t.shape))))
    return tuple(
        joined(column) if place == dim % len(columns) else t.tie(*column)
        for place, column in enumerate(columns)
    )


@ties("stack")
def stack(t: Ties, tensors: Any, dim: int = 0) -> Axes:
    axes = tuple(t.tie(*column) for column in zip(*(t[x] for x in tensors)))
    return _inserted(axes, dim, t.fixed(len(tensors)))


def _inserted(axes: Axes, dim: int, new: Axis) -> Axes:
    place = dim % (len(axes) + 1)
    return (*axes[:place], new, *axes[place:])


@ties("unbind select")
def unbind(t: Ties, x: Var, dim: int = 0, index: Any = None) -> list[Axes]:
    t[x][dim].lock(t.why)
    return [swapped(t[x], dim)] * len(leaves(t.step.result, Var))


@ties("split chunk split_with_sizes tensor_split")
def split(t: Ties, x: Var, sections: Any, dim: int = 0) -> list[Axes]:
    runs = _runs(t, x, dim, [(value.shape or ())[dim] for value in leaves(t.step.result, Var)])
    step = t.step

    def call() -> tuple[Any, ...]:
        sizes = [run.new_size() for run in runs]
        if function_of(step) == "chunk" and len(set(sizes)) == 1 and len(sizes) == sections:
            return step.target, step.args, step.kwargs
        return "Tensor.split", (x, sizes, dim), {}

    t.rewrite(runs, call)
    return [swapped(t[x], dim, run) for run in runs]


def _runs(t: Ties, x: Var, dim: int, sizes: list[Dim]) -> list[Axis]:
    axis = t[x][dim]
    if not axis.is_locked and all(type(size) is int for size in sizes) and sum(sizes) == axis.size:
        return t.cut(axis, sizes)
    axis.lock(t.why)
    return [t.fixed(size) for size in sizes]


@ties("narrow")
def narrow(t: Ties, x: Var, dim: int, start: Any, length: Any) -> Axes | None:
    size = (x.shape or ())[dim]
    if not all(type(item) is int for item in (size, start, length)):
        t[x][dim].lock(t.why)
        return swapped(t[x], dim, t.fixed(t.shape[dim]))
    before, run, _ = _runs(t, x, dim, [start % size, length, size - start % size - length])
    t.rewrite([before, run], lambda: ("Tensor.narrow", (x, dim, before.new_size(), run.new_size()), {}))
    return swapped(t[x], dim, run)


@ties("getitem")
def getitem(t: Ties, x: Var, index: Any) -> Axes | None:
    if type(index) is Var and index.dtype == torch.bool and index.shape:
        for axis in (*t[index], *t[x][: len(index.shape)]):
            axis.lock(t.why)
        return (t.fixed(t.shape[0]), *t[x][len(index.shape) :])
    if (found := _indexed(t, x, index)) is None:
        return None
    axes, runs, moved = found
    t.rewrite(runs, lambda: ("Tensor.__getitem__", (x, moved()), {}))
    return axes


def _indexed(t: Ties, x: Var, index: Any) -> tuple[Axes, list[Axis], Callable[[], Any]] | None:
    """The axes of `x[index]`, the runs that it cuts, and the index once those have changed."""
    items = list(index) if type(index) is tuple else [index]
    arrays = [item for item in items if type(item) is Var and item.shape is not None]
    if any(type(item) in (list, bool) for item in items) or any(a.dtype == torch.bool for a in arrays):
        return None
    if arrays[1:] or (arrays and any(type(item) is int for item in items)):
        return None
    skipped = len(t[x]) - sum(item is not None and item is not ... for item in items)
    result: list[Axis] = []
    # For each item that cuts into channels: those before it, in it and after it.
    cuts: dict[int, list[Axis]] = {}
    place = 0
    for at, item in enumerate(items):
        if item is None:
            result.append(t.fixed(1))
            continue
        count = skipped if item is ... else 1
        if item is ... or item == slice(None):
            result += t[x][place : place + count]
        elif runs := _cut(t, x, place, item):
            cuts[at] = runs
            result += [_strided(t, runs[1], item.step or 1)] if type(item) is slice else []
        else:
            t[x][place].lock(t.why)
            if type(item) is slice and not leaves(item, Var):
                result.append(t.fixed(len(range(t[x][place].size)[item])))
            elif type(item) is slice:
                result.append(t.fixed(t.shape[len(result)]))
            elif item in arrays:
                result += t[item]
        place += count

    def moved() -> Any:
        new = [_moved(item, *cuts[at]) if at in cuts else item for at, item in enumerate(items)]
        return tuple(new) if type(index) is tuple else new[0]

    return (*result, *t[x][place:]), [run for runs in cuts.values() for run in runs], moved


@ties("setitem")
def setitem(t: Ties, x: Var, index: Any, value: Any) -> Axes | None:
    items = index if type(index) is tuple else (index,)
    if leaves(index, Var) or not all(item is ... or type(item) is slice for item in items):
        return None
    if (found := _indexed(t, x, index)) is None:
        return None
    axes, runs, moved = found
    if type(value) is Var and value.shape is not None:
        t.broadcast(axes, t[value])
    t.rewrite(runs, lambda: ("Tensor.__setitem__", (x, moved(), value), {}))
    return t[x]


def _cut(t: Ties, x: Var, place: int, item: Any) -> list[Axis] | None:
    size = (x.shape or ())[place]
    if type(size) is not int or leaves(item, Var) or t[x][place].is_locked:
        return None
    start, stop, step = item.indices(size) if type(item) is slice else (item % size, item % size + 1, 1)
    if step > 1:
        # `x[1::2]` is one column of the whole axis in pairs.
        if size % step or start >= step or stop != size:
            return None
        start = 0
    runs = t.cut(t[x][place], [start, max(stop - start, 0), size - max(start, stop)])
    if type(item) is int:
        runs[1].lock(t.why)
    return runs


def _strided(t: Ties, axis: Axis, step: int) -> Axis:
    if step == 1:
        return axis
    rows = Axis(axis.size // step)
    t.tie(axis, product(rows, t.fixed(step), t.why))
    return rows


def _moved(item: Any, before: Axis, run: Axis, after: Axis) -> Any:
    start = before.new_size()
    if type(item) is int:
        return start
    if (item.step or 1) > 1:
        return slice(item.start, None, item.step)
    return slice(start or None, start + run.new_size() if after.size else None)


@ties("index_select")
def index_select(t: Ties, x: Var, dim: int, index: Var) -> Axes:
    t[x][dim].lock(t.why)
    return swapped(t[x], dim, *(t[index] or [t.fixed(1)]))


@ties("gather")
def gather(t: Ties, x: Var, dim: int, index: Var) -> Axes:
    source = _origin(index)
    # Indices from `argmax` or `topk` along this same axis stay valid at any size.
    if not any(step is source and axis.find() is t[x][dim].find() for step, axis in t.mixers):
        t[x][dim].lock(t.why)
    for own, other in zip(swapped(t[x], dim), swapped(t[index], dim)):
        t.tie(own, other)
    return t[index]


def _origin(index: Var) -> Step | None:
    """The step that found these indices. An imported gather wraps them: `where(i < 0, i + size, i)`."""
    step = index.step
    if step and function_of(step) in ("alias", "unsqueeze"):
        return _origin(step.args[0])
    test = step.args[0].step if step and function_of(step) == "where" and len(step.args) == 3 else None
    if step and test and function_of(test) == "lt" and test.args == (step.args[2], 0):
        return _origin(step.args[2])
    return step


@ties("pixel_shuffle")
def pixel_shuffle(t: Ties, x: Var, upscale_factor: int) -> Axes:
    channels = t.axis(t.shape[-3])
    t.tie(t[x][-3], product(channels, t.fixed(upscale_factor**2), t.why))
    return (*t[x][:-3], channels, *windowed(t, x, 2))


@ties("pixel_unshuffle")
def pixel_unshuffle(t: Ties, x: Var, downscale_factor: int) -> Axes:
    return (*t[x][:-3], product(t[x][-3], t.fixed(downscale_factor**2), t.why), *windowed(t, x, 2))


@ties("channel_shuffle")
def channel_shuffle(t: Ties, x: Var, groups: int) -> Axes:
    outer, inner = t.fixed(groups), Axis(t[x][1].size // groups)
    t.tie(t[x][1], product(outer, inner, t.why))
    return swapped(t[x], 1, product(inner, outer, t.why))


def windowed(t: Ties, x: Var, count: int) -> Axes:
    """The last axes of the result, where a window slides along those of `x`."""
    for axis in t[x][-count:]:
        axis.lock(t.why)
    t.windows.append((t.step, count))
    return tuple(map(t.fixed, t.shape[-count:]))
