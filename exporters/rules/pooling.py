"""Pooling over sliding windows, and its inverse."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, TooOld, Value
from roundtrip.exporters.rules.reductions import reduced, with_nan
from roundtrip.exporters.rules.spatial import Sizes, batched, exports_1d_to_3d, per_axis
from roundtrip.onnx.integer_ranges import rounds_in_doubles


@dataclass
class PoolWindow:
    kernel: list[Any]
    stride: list[int]
    before: list[int]
    dilation: list[int]
    ceil_mode: bool

    @classmethod
    def of(
        cls,
        axes: int,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> "PoolWindow":
        """From the arguments of `max_pool`."""
        settings = (kernel_size, stride or kernel_size, padding, dilation)
        kernel, strides, before, dilations = (per_axis(setting, axes) for setting in settings)
        return cls(kernel, strides, before, dilations, ceil_mode)

    @property
    def after(self) -> list[int]:
        """The padding at the end that gives torch's windows at every size, without `ceil_mode`.

        Rounding up is worth `stride - 1` more, but no window may start beyond the input.
        """
        axes = zip(self.kernel, self.stride, self.before, self.dilation)
        return [min(p + s - 1, d * (k - 1)) for k, s, p, d in axes] if self.ceil_mode else self.before

    def covers(self, x: Value) -> bool:
        """Whether it is the whole input, as in `avg_pool2d(x, x.shape[2:])`, whose kernel may be symbolic."""
        kernel = tuple(size.expr if isinstance(size, Number) else size for size in self.kernel)
        return kernel == x.shape[-len(kernel) :] and not any(self.before) and max(self.dilation) == 1

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(size, Number) for size in self.kernel)

    def attributes(self) -> dict[str, Any]:
        return {"kernel_shape": self.kernel, "strides": self.stride, "pads": self.before + self.after}


@exports_1d_to_3d("F.max_pool{}d", "torch.max_pool{}d")
def max_pool(axes: int, op: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    return _largest(op, x, PoolWindow.of(axes, *args, **kwargs))[0]


@exports_1d_to_3d("F.max_pool{}d_with_indices", "torch.max_pool{}d_with_indices")
def max_pool_with_indices(axes: int, op: Builder, x: Value, *args: Any, **kwargs: Any) -> tuple[Value, ...]:
    return tuple(_largest(op, x, PoolWindow.of(axes, *args, **kwargs), 2))


def _largest(op: Builder, x: Value, window: PoolWindow, outputs: int = 1) -> list[Value]:
    if x.rank == len(window.kernel) + 1:
        return [op.Squeeze(y, [0]) for y in _largest(op, op.unsqueeze(x, 0), window, outputs)]
    if rounds_in_doubles(x):
        # MaxPool takes no int64, so pool each element's rank among the others.
        distinct, _, ranks = op.multi("Unique", 3, op.flat(x))
        best, *places = _largest(op, op.reshape(ranks, op.sizes(x)), window, outputs)
        return [op.Gather(distinct, best), *places]
    if outputs == 1 and window.covers(x) and x.dtype.is_floating_point:
        return [op.GlobalMaxPool(x)]
    if outputs == 1 and window.is_dynamic:
        tiles, axes = _tiles(op, x, window)
        return [with_nan(op, reduced("ReduceMax", op, tiles, axes), tiles, axes)]
    if outputs == 2 and op.opset < 8:
        raise TooOld("MaxPool gives no indices")
    attributes = window.attributes()
    attributes["dilations"] = window.dilation if max(window.dilation) > 1 else None
    # Before opset 22, `ceil_mode` keeps a window that starts in the padding.
    plain = window.after == [p + s - 1 for p, s in zip(window.before, window.stride)]
    if window.ceil_mode and op.opset >= (10 if plain else 22):
        attributes |= {"pads": window.before * 2, "ceil_mode": 1}
    elif any(size >= kernel for size, kernel in zip(window.after, window.kernel)):
        raise TooOld("MaxPool rounds up differently")
    values, *indices = op.multi("MaxPool", outputs, x, **attributes)
    # ONNX counts positions through the whole tensor, and torch within one channel.
    return [values, *[op.Mod(flat, op.product(op.sizes(x)[2:])) for flat in indices]]


def _tiles(op: Builder, x: Value, window: PoolWindow) -> tuple[Value, list[int]]:
    """Each spatial axis split into its windows, and the new axes that run within a window."""
    first = x.rank - len(window.kernel)
    sizes, lengths = op.sizes(x)[:first], op.sizes(x)[first:]
    for axis, (length, kernel, stride) in enumerate(zip(lengths, window.kernel, window.stride), first):
        n, k, step = (size.expr if isinstance(size, Number) else size for size in (length, kernel, stride))
        if k not in (n, step) or window.ceil_mode or any(window.before) or max(window.dilation) > 1:
            raise NotImplementedError("windows of a dynamic size have to tile the input")
        sizes += [1 if k == n else length // kernel, kernel]
        if k not in (n, 1):
            x = op.slice(x, axis, 0, sizes[-2] * kernel)
    return op.reshape(x, sizes), list(range(first + 1, len(sizes), 2))


@exports_1d_to_3d("F.avg_pool{}d")
def avg_pool(
    axes: int,
    op: Builder,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    window = PoolWindow.of(axes, kernel_size, stride, padding, 1, ceil_mode)
    if window.covers(x) and not divisor_override:
        return batched(op, x, axes, op.GlobalAveragePool)
    if window.is_dynamic:
        tiles, within = _tiles(op, x, window)
        mean = reduced("ReduceSum" if divisor_override else "ReduceMean", op, tiles, within)
        return op.Div(mean, divisor_override) if divisor_override else mean
    attributes = window.attributes()
    if divisor_override or (count_include_pad and window.after == window.before):
        attributes["count_include_pad"] = 1
    elif count_include_pad and any(window.before):
        # The padding counts, but what `ceil_mode` adds beyond it does not.
        x = op.Pad(x, ([0] * (x.rank - axes) + window.before) * 2)
        attributes["pads"] = [0] * axes + [end - p for end, p in zip(window.after, window.before)]
    mean = batched(op, x, axes, lambda x: op.AveragePool(x, **attributes))
    return op.Mul(mean, math.prod(window.kernel) / divisor_override) if divisor_override else mean


@exports_1d_to_3d("F.lp_pool{}d")
def lp_pool(
    axes: int,
    op: Builder,
    x: Value,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Value:
    window = PoolWindow.of(axes, kernel_size, stride, ceil_mode=ceil_mode)
    if norm_type == math.inf:
        return _largest(op, op.Abs(x), window)[0]
    if norm_type == -math.inf:
        return op.Neg(_largest(op, op.Neg(op.Abs(x)), window)[0])
    # Not LpPool: torch takes no absolute values, and scales a partial window up to a whole one.
    mean = avg_pool(axes, op, op.Pow(x, op.cast(norm_type, x.dtype)), kernel_size, stride, 0, ceil_mode)
    return op.Pow(op.Mul(mean, math.prod(window.kernel)), op.cast(1 / norm_type, x.dtype))


@exports_1d_to_3d("F.max_unpool{}d")
def max_unpool(
    axes: int,
    op: Builder,
    x: Value,
    indices: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: list[int] | None = None,
) -> Value:
    window = PoolWindow.of(axes, kernel_size, stride, padding)
    outer, inner = op.sizes(x)[:-axes], op.sizes(x)[-axes:]
    spans = zip(inner, window.kernel, window.stride, window.before)
    sizes = output_size[-axes:] if output_size else [(n - 1) * s + (k - 2 * p) for n, k, s, p in spans]
    indices, x = (op.reshape(item, [*outer, op.product(inner)]) for item in (indices, x))
    zeros = op.full([*outer, op.product(sizes)], 0, x.dtype)
    return op.reshape(op.ScatterElements(zeros, op.cast(indices, torch.int64), x, axis=-1), [*outer, *sizes])
