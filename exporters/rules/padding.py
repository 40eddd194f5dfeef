"""Padding. A negative amount crops."""

from collections.abc import Sequence

import torch

from roundtrip.exporters.lower.builder import END, Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.onnx.numbers import is_natural


@exports("F.pad")
def pad(
    op: Builder, x: Value, pad: Sequence[Size], mode: str = "constant", value: float | None = None
) -> Value:
    # torch lists the last axis first.
    others = [0] * (x.rank - len(pad) // 2)
    before, after = [*others, *pad[::2][::-1]], [*others, *pad[1::2][::-1]]
    if all(size == 0 for size in pad):
        return x
    is_computed = not all(isinstance(size, int) for size in pad)
    if mode == "constant" and is_computed and op.opset < 11 and all(map(is_natural, pad)):
        return _joined(op, x, before, after, value or 0)
    if mode == "constant" and (op.opset >= 11 or x.dtype not in (torch.int32, torch.int64)):
        return op.Pad(x, before + after, value or None)
    grown = [size if is_natural(size) else op.greatest(size, 0) for size in before + after]
    if mode == "constant":
        return _joined(op, _cropped(op, x, before, after), grown[: x.rank], grown[x.rank :], value or 0)
    if mode == "circular":
        return _wrapped(op, _cropped(op, x, before, after), grown)
    return _cropped(op, op.Pad(x, grown, mode="edge" if mode == "replicate" else mode), before, after)


@exports("torch.constant_pad_nd")
def constant_pad_nd(op: Builder, x: Value, sizes: Sequence[Size], value: float = 0) -> Value:
    return pad(op, x, sizes, value=value)


def _joined(op: Builder, x: Value, before: list[Size], after: list[Size], value: float) -> Value:
    """Before opset 11, Pad takes only constant amounts, and only floats."""
    sizes = op.sizes(x)
    for axis, (first, last) in enumerate(zip(before, after)):
        if not (first == 0 and last == 0):
            head, tail = (
                [op.full([*sizes[:axis], n, *sizes[axis + 1 :]], value, x.dtype)] if n else []
                for n in (first, last)
            )
            x = op.Concat(*head, x, *tail, axis=axis)
            sizes[axis] = sizes[axis] + first + last
    return x


def _cropped(op: Builder, x: Value, before: list[Size], after: list[Size]) -> Value:
    for axis, (first, last) in enumerate(zip(before, after)):
        if not (is_natural(first) and is_natural(last)):
            stop = (min(last, 0) or END) if isinstance(last, int) else op.size(x, axis) + op.least(last, 0)
            x = op.slice(x, axis, op.greatest(-first, 0), stop)
    return x


def _wrapped(op: Builder, x: Value, pads: list[Size]) -> Value:
    if op.opset >= 19 and 0 not in x.shape:
        return op.Pad(x, pads, mode="wrap")
    for axis, (first, last) in enumerate(zip(pads, pads[x.rank :])):
        head = (
            [op.slice(x, axis, -first if isinstance(first, int) else op.size(x, axis) - first)]
            if first
            else []
        )
        tail = [op.slice(x, axis, 0, last)] if last else []
        x = op.Concat(*head, x, *tail, axis=axis) if head or tail else x
    return x
