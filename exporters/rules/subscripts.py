"""Parsing the index of `x[...]`, for both reading and writing.

torch first applies the slices, integers and Nones, which gives a view. Then the tensors pick from that view.
"""

from typing import Any

import torch

from roundtrip.exporters.lower.builder import END, Builder, Number, Size, Value
from roundtrip.exporters.lower.formulas import inputs_of, is_range
from roundtrip.exporters.rules.shapes import movedim
from roundtrip.ir.graph import leaves
from roundtrip.onnx.numbers import is_natural

_MASKS = (torch.bool, torch.uint8)


class Subscript:
    def __init__(self, op: Builder, x: Value, index: Any) -> None:
        self.op = op
        # By axis of `x`.
        self.slices: dict[int, slice] = {}
        self.integers: dict[int, Any] = {}
        # By axis of the view.
        self.new_axes: list[int] = []
        self.tensors: dict[int, Value] = {}

        items = [self._item(item) for item in (index if _is_several(index) else [index])]
        skipped = x.rank - sum(map(_width, items))
        axis = 0
        for item in items:
            place = axis - len(self.integers) + len(self.new_axes)
            if item is None or (_is_mask(item) and item.rank == 0):
                self.new_axes.append(place)
            if isinstance(item, slice):
                if item.start not in (None, 0) or item.stop not in (None, END) or item.step not in (None, 1):
                    self.slices[axis] = item
            elif _is_mask(item) or (isinstance(item, Value) and item.rank):
                self.tensors[place] = item if item.rank else op.unsqueeze(item, 0)
            elif item is not None and item is not ...:
                self.integers[axis] = item
            axis += skipped if item is ... else _width(item)

    def _item(self, item: Any) -> Any:
        op = self.op
        if isinstance(item, list | tuple) and leaves(item, Value):
            return op.vector(item)
        if isinstance(item, list | tuple | bool):
            item = op.constant(item, None if leaves(item, bool) else torch.int64)
        if type(item) is Value:
            return op.cast(item, torch.bool if item.dtype in _MASKS else torch.int64)
        return item

    def view(self, x: Value) -> Value:
        x = sliced(self.op, x, self.slices)
        for axis in reversed(self.integers):
            x = take(self.op, x, axis, self.integers[axis])
        return self.op.unsqueeze(x, *self.new_axes)

    def pick(self, view: Value) -> Value:
        if not self.tensors:
            return view
        if grid := self._on_grid(view):
            return grid
        merged, axis, places = self.merged(view)
        return take(self.op, merged, axis, places)

    def _on_grid(self, view: Value) -> Value | None:
        """Indices like `x[rows[:, None], columns[None, :]]` pick along each axis apart."""
        op, indices = self.op, list(self.tensors.values())
        if len(indices) < 2 or self.axes != self.moved_to or view.loose:
            return None
        if any(_is_mask(x) or x.loose or x.rank != indices[0].rank for x in indices):
            return None
        spans = [[axis for axis, size in enumerate(x.shape) if size != 1] for x in indices]
        spanned = [axis for span in spans for axis in span]
        if any(len(span) > 1 for span in spans) or spanned != sorted(set(spanned)):
            return None
        grid: list[Size] = [1] * indices[0].rank
        for (axis, index), span in zip(self.tensors.items(), spans):
            while (inputs := inputs_of(index, "Unsqueeze")) and inputs[0].rank:
                index = inputs[0]
            index = op.flat(index)
            if span:
                grid[span[0]] = op.size(index, 0)
            if not is_range(index) or index.shape[0] != view.shape[axis] or op.is_ambiguous(index.shape[0]):
                shape = (*view.shape[:axis], index.shape[0], *view.shape[axis + 1 :])
                view = take(op, view, axis, index).declare(shape)
        sizes = op.sizes(view)
        return op.reshape(view, [*sizes[: self.axes[0]], *grid, *sizes[self.axes[-1] + 1 :]])

    @property
    def axes(self) -> list[int]:
        """The axes of the view that tensors index."""
        return [start + n for start, index in self.tensors.items() for n in range(_width(index))]

    @property
    def moved_to(self) -> list[int]:
        """Where those go: they stay if they are neighbours, and come first if not."""
        axes = self.axes
        return axes if axes[-1] - axes[0] < len(axes) else list(range(len(axes)))

    def merged(self, view: Value) -> tuple[Value, int, Value]:
        """The view with the indexed axes made into one, that axis, and the places on it."""
        op, sizes = self.op, self.op.sizes(view)
        places = None
        for start, index in self.tensors.items():
            size = op.product(sizes[start : start + _width(index)])
            if _is_mask(index):
                index = op.Squeeze(op.NonZero(op.reshape(index, [size])), [0])
            elif len(self.tensors) > 1:
                index = from_start(op, index, size)
            places = index if places is None else op.Add(op.Mul(places, size), index)
        assert places
        moved, first = movedim(op, view, self.axes, self.moved_to), self.moved_to[0]
        sizes, stop = op.sizes(moved), first + len(self.axes)
        merged = op.reshape(moved, [*sizes[:first], op.product(sizes[first:stop]), *sizes[stop:]])
        return merged, first, places


def take(op: Builder, x: Value, axis: int, index: Any) -> Value:
    """Gather, with negative indices at every opset."""
    return op.Gather(x, index if op.opset >= 11 else from_start(op, index, op.size(x, axis)), axis=axis)


def from_start(op: Builder, index: Any, size: Size) -> Any:
    """An index, with those that count from the end turned round."""
    if is_natural(index):
        return index
    if isinstance(index, int):
        return size + index
    if index.constant is not None and not (index.constant < 0).any():
        return index
    return op.Add(index, op.Mul(op.cast(op.Less(index, 0), torch.int64), size))


def sliced(op: Builder, x: Value, slices: dict[int, slice]) -> Value:
    if op.opset < 10:
        for axis, part in slices.items():
            size = x.shape[axis]
            if part.step not in (None, 1) and isinstance(size, int) and not leaves(part, Value):
                rest = {other: item for other, item in slices.items() if other != axis}
                places = op.constant(list(range(size)[part]), torch.int64)
                return op.Gather(sliced(op, x, rest), places, axis=axis)
    if not slices:
        return x
    starts = [part.start or 0 for part in slices.values()]
    stops = [END if part.stop is None else part.stop for part in slices.values()]
    steps = [part.step or 1 for part in slices.values()]
    return op.Slice(x, starts, stops, list(slices), None if all(step == 1 for step in steps) else steps)


def _is_several(index: Any) -> bool:
    """A short list that holds more than numbers counts as a tuple."""
    if isinstance(index, list) and len(index) < 32:
        return not all(isinstance(item, int | Number) for item in index)
    return isinstance(index, tuple)


def _is_mask(item: Any) -> bool:
    return type(item) is Value and item.dtype == torch.bool


def _width(item: Any) -> int:
    """How many axes an item stands for."""
    return item.rank if _is_mask(item) else int(item is not None and item is not ...)
