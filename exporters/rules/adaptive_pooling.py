"""Pooling to a given size. Windows of uneven lengths are gathered, one axis at a time."""

from functools import partial
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.spatial import Sizes, batched, exports_1d_to_3d, per_axis, trailing, whole


@exports_1d_to_3d("F.adaptive_avg_pool{}d")
def adaptive_avg_pool(axes: int, op: Builder, x: Value, output_size: Any) -> Value:
    targets = _targets(op, x, axes, output_size)
    if even := _even(op, "Average", x, targets):
        return even
    for axis, target in _changed(op, x, targets):
        if target == 1:
            x = op.ReduceMean(x, axes=[axis])
            continue
        positions, inside = _windows(op, op.size(x, axis), target)
        inside = op.cast(inside, x.dtype)
        shares = trailing(op, op.Div(inside, op.ReduceSum(inside, axes=[1])), x.rank - axis - 1)
        x = op.ReduceSum(op.Mul(op.Gather(x, positions, axis=axis), shares), axes=[axis + 1], keepdims=0)
    return x


@exports_1d_to_3d("F.adaptive_max_pool{}d")
def adaptive_max_pool(
    axes: int, op: Builder, x: Value, output_size: Any, return_indices: bool = False
) -> Value:
    targets = _targets(op, x, axes, output_size)
    if even := _even(op, "Max", x, targets):
        return even
    for axis, target in _changed(op, x, targets):
        positions, _ = _windows(op, op.size(x, axis), target)
        x = op.ReduceMax(op.Gather(x, positions, axis=axis), axes=[axis + 1], keepdims=0)
    return x


@exports_1d_to_3d("F.adaptive_max_pool{}d_with_indices", "torch.adaptive_max_pool{}d")
def adaptive_max_pool_with_indices(
    axes: int, op: Builder, x: Value, output_size: Any, return_indices: bool = True
) -> tuple[Value, Value]:
    indices = _positions(op, x, axes)
    # The last axis goes first, so that ties fall as they do in torch.
    for axis, target in reversed(_changed(op, x, _targets(op, x, axes, output_size))):
        positions, _ = _windows(op, op.size(x, axis), target)
        x, indices = _best(op, axis + 1, *[op.Gather(item, positions, axis=axis) for item in (x, indices)])
    return x, indices


def fractional_max_pool(
    axes: int,
    op: Builder,
    x: Value,
    kernel_size: Sizes,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Value | None = None,
) -> Value | tuple[Value, Value]:
    """Each channel's windows start at multiples of a fractional step from a random offset."""
    outer, indices = op.sizes(x)[:-axes], _positions(op, x, axes)
    offsets = _random_samples or op.RandomUniformLike(op.full([*outer, axes], 0, x.dtype))
    offsets = op.reshape(offsets, [*outer, *[1] * axes, axes])
    counts = per_axis(output_size, axes)
    if output_size is None:
        counts = [
            whole(op, size * ratio) for size, ratio in zip(op.sizes(x)[-axes:], per_axis(output_ratio, axes))
        ]
    for at, kernel in reversed(list(enumerate(per_axis(kernel_size, axes)))):
        axis, count = len(outer) + at, counts[at]
        # With two axes, torch lists the width's offset first.
        offset = op.Gather(offsets, at if axes == 3 else 1 - at, axis=-1)
        last = op.size(x, axis) - kernel
        step = op.Div(op.cast(last, x.dtype), op.greatest(count - 1, 1))
        places = trailing(op, op.arange(count, x.dtype), axes - at - 1)
        starts = op.Sub(op.Floor(op.Mul(op.Add(places, offset), step)), op.Floor(op.Mul(offset, step)))
        starts = op.Where(op.Less(places, count - 1), op.cast(starts, torch.int64), last)
        pixels = op.Add(op.unsqueeze(starts, axis + 1), trailing(op, op.arange(kernel), axes - at - 1))
        before, after = op.sizes(x)[:axis], op.sizes(x)[axis + 1 :]
        sizes = [*before, count, kernel, *after]
        pixels = op.reshape(op.expand(pixels, sizes), [*before, count * kernel, *after])
        windows = [op.reshape(op.GatherElements(item, pixels, axis=axis), sizes) for item in (x, indices)]
        x, indices = _best(op, axis + 1, *windows)
    return (x, indices) if isinstance(op.result, tuple) else x


for _axes in (2, 3):
    _name = f"F.fractional_max_pool{_axes}d"
    exports(_name, f"{_name}_with_indices")(partial(fractional_max_pool, _axes))


def _positions(op: Builder, x: Value, axes: int) -> Value:
    """Where each element is within its channel."""
    sizes = op.sizes(x)
    return op.expand(op.reshape(op.arange(op.product(sizes[-axes:])), sizes[-axes:]), sizes)


def _best(op: Builder, axis: int, values: Value, indices: Value) -> list[Value]:
    best = op.ArgMax(values, axis=axis)
    return [op.Squeeze(op.GatherElements(item, best, axis=axis), [axis]) for item in (values, indices)]


def _targets(op: Builder, x: Value, axes: int, output_size: Any) -> list[Size]:
    wanted = per_axis(output_size, axes)
    return [op.size(x, axis) if wanted[axis] is None else wanted[axis] for axis in range(-axes, 0)]


def _changed(op: Builder, x: Value, targets: list[Size]) -> list[tuple[int, Size]]:
    axes = enumerate(targets, x.rank - len(targets))
    return [(axis, size) for axis, size in axes if getattr(size, "expr", size) != x.shape[axis]]


def _even(op: Builder, kind: str, x: Value, targets: list[Size]) -> Value | None:
    """Plain pooling, if all windows are alike."""
    if x.rank - len(targets) not in (1, 2):
        return None
    if all(target == 1 for target in targets):
        return batched(op, x, len(targets), lambda x: op.node(f"Global{kind}Pool", x))
    pairs = list(zip(x.shape[-len(targets) :], targets))
    if not all(type(size) is type(target) is int and target and size % target == 0 for size, target in pairs):
        return None
    kernel = [size // target for size, target in pairs]
    if max(kernel) == 1:
        return x
    return batched(
        op, x, len(targets), lambda x: op.node(f"{kind}Pool", x, kernel_shape=kernel, strides=kernel)
    )


def _windows(op: Builder, size: Size, count: Size) -> tuple[Value, Value]:
    """A row of positions for each window, filled up with its first one, and which of them are its own."""
    steps = op.Mul(op.unsqueeze(op.arange(count), 1), size)
    starts = op.Div(steps, count)
    lengths = op.Sub(op.Div(op.Add(steps, size + count - 1), count), starts)
    offsets = op.arange(size // count + 2)
    inside = op.cast(op.Less(offsets, lengths), torch.int64)
    return op.Add(starts, op.Mul(offsets, inside)), inside
