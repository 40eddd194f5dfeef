"""Ranges and tuples of slices whose length is dynamic, and the built-ins and torch calls that take them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import sympy
import torch

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Var
from roundtrip.tracer.control.long_loops import COPIES, tensors_in
from roundtrip.tracer.control.loops import TracedLoop
from roundtrip.tracer.deferred import hide_length_from_subscript
from roundtrip.tracer.introspection.bytecode import is_iterated, is_unpacked
from roundtrip.tracer.introspection.frames import Place, asking_frame, own_frame
from roundtrip.tracer.proxy import TracedInt, TracedTensor
from roundtrip.tracer.tensor_queries import handles

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer


@dataclass(frozen=True, eq=False)
class Items:
    """`[item(index) for index in range(start, stop, step)]`. Only a `for` leaves its length dynamic."""

    tracer: Tracer
    place: Place
    kind: type
    item: Callable[[Any], Any]
    stop: Any
    start: Any = 0
    step: int = 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __iter__(self) -> Iterator[Any]:
        if self.tracer.frames and is_iterated(frame := own_frame()):
            return map(
                self.item, TracedLoop(self.tracer, self.place, self.start, self.stop, self.step).indices()
            )
        if self.tracer.frames:
            # It may be `enumerate` or `zip` that asks, which the next trace replaces.
            self.tracer.numbers.note_forcing(frame)
        return iter(self._listed())

    def __len__(self) -> int:
        if self.kind is range:
            hide_length_from_subscript()
        return len(range(self.start, self.stop, self.step))

    def __getitem__(self, at: Any) -> Any:
        is_direct = self.kind is tuple and isinstance(at, int)
        return self.item(at) if is_direct else self._listed()[at]

    def changed(self, **fields: Any) -> Items:
        return Items(**vars(self) | fields)

    def length(self) -> Any:
        return self.stop if self.kind is tuple else len(self)

    def _listed(self) -> tuple[Any, ...]:
        return tuple(map(self.item, range(self.start, self.stop, self.step)))


def _place_of_loop(tracer: Tracer, *bounds: Any) -> Place | None:
    """Where the model's code asks for a sequence with these bounds, if a loop over it may be kept."""
    frame, sizes = own_frame(), tracer.sizes
    place, dims = (frame.f_code, frame.f_lasti), [getattr(getattr(x, "value", x), "expr", x) for x in bounds]
    # `Tensor.__iter__` and `split` are written in Python.
    is_asked = (asker := asking_frame()) is frame or asker.f_code.co_name in ("__iter__", "split")
    if not (tracer.frames and sizes.plan.keeps_control_flow and is_asked) or tracer.frame.call.stock:
        return None
    if place in sizes.plan.unrolled or is_unpacked(frame):
        return None
    hints = [sizes.hint(dim) for dim in dims]
    if (
        None in hints
        or not (range(*hints) or place in sizes.plan.peeled)
        or not any(map(sizes.axes_of, dims))
    ):
        return None
    sizes.plan.looped.add(place)
    return place


def slices(tracer: Tracer, x: torch.Tensor, axis: Any, item: Callable[[Any], Any]) -> Items | None:
    """`item` of each index along an axis, if that is dynamic and a loop over it may be kept."""
    shape = tracer.value(x).shape or ()
    if type(axis) is not int or not -len(shape) <= axis < len(shape):
        return None
    if not (place := _place_of_loop(tracer, shape[axis])):
        return None
    with tracer:
        return Items(tracer, place, tuple, item, x.size(axis))


@handles("split")
def split(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    given: dict[str, Any] = {"dim": 0} | dict(zip(("input", "length", "dim"), args)) | kwargs
    if type(given.get("length")) is not int or given["length"] != 1:
        return tracer.call(function, args, kwargs)
    x, axis = given["input"], given["dim"]
    found = slices(tracer, x, axis, lambda index: x.narrow(axis, index, 1))
    return tracer.call(function, args, kwargs) if found is None else found


@handles("chunk unsafe_chunk")
def chunk(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    given: dict[str, Any] = {"dim": 0} | dict(zip(("input", "chunks", "dim"), args)) | kwargs
    x, count, axis = given["input"], given["chunks"], given.get("axis", given["dim"])
    shape = tracer.value(x).shape or (1,)
    # An axis that is out of range is left for torch to report.
    length = shape[axis % len(shape)]
    if type(count) is TracedInt and count.value.expr == length:
        return split(tracer, torch.Tensor.split, x, 1, axis)
    # torch gives fewer pieces at some sizes. Code that unpacks them fails there, and other code adapts.
    pieces, length = tracer.call(function, args, kwargs), tracer.sizes.simplify(length)
    is_even = type(count) is int and sympy.sympify(length / count).is_integer
    if not (is_even or is_unpacked(asking_frame()) or tracer.frame.call.stock):
        counts = [value.expr for value in leaves(tracer.tree(count), Var)]
        tracer.specialise([length, *counts], "gets another number of chunks at other sizes")
    return pieces


@handles("stack cat concat concatenate")
def join(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Two neighbours from a loop's two rounds stand for all of its rounds."""
    given = args[0] if args and tracer.looped and type(args[0]) in (list, tuple) else ()
    values: list[Any] = [getattr(x, "value", None) for x in given]
    for at, (a, b) in enumerate(pairwise(values)):
        if (loop := tracer.looped.get(a)) and (loop.later.get(a) is b or loop.later.get(b) is a):
            backwards = loop.later.get(b) is a
            start, stop = (at, at + 2 + loop.copies) if backwards else (at - loop.copies, at + 2)
            earlier = [value for value in values[max(start, 0) : stop] if value in loop.repeated]
            if len(earlier) != loop.copies or kwargs.get("out") is not None:
                loop.fail()
            axis = args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis", 0))
            is_stack = function.__name__ == "stack"
            before, after = given[:start], given[stop:]
            rest = zip((*before, *after), values[:start] + values[stop:])
            others = [tracer.value(x) for x, value in rest if value not in tracer.looped]
            with tracer:
                rows = loop.joined(a if backwards else b, others, axis, is_stack, backwards)
                if not before and not after:
                    return rows
                if not is_stack:
                    return torch.cat([*before, rows, *after], axis)
                ends = [[torch.stack(list(part), axis)] if part else [] for part in (before, after)]
                return torch.cat([*ends[0], rows, *ends[1]], axis)
    return tracer.call(function, args, kwargs)


def length(item: Any) -> Any:
    """`len`."""
    if type(item) is list and len(item) >= COPIES:
        for x in tensors_in(item[len(item) // 2]):
            if loop := x.tracer.numbers.lengthened.get(x.value):
                loop.fail()
    return item.size(0) if type(item) is TracedTensor else item.length() if type(item) is Items else len(item)


def _as_items(item: Any) -> Any:
    return item.unbind() if type(item) is TracedTensor and item.ndim else item


def symbolic_range(*args: Any) -> Any:
    traced = next((arg for arg in args if type(arg) is TracedInt), None)
    if traced is not None and len(args) < 4 and all(isinstance(x, int) for x in args[:2]):
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        if type(step) is int and (place := _place_of_loop(traced.tracer, start, stop, step)):
            return Items(traced.tracer, place, range, lambda index: index, stop, start, step)
    return range(*args)


def symbolic_enumerate(iterable: Any, start: Any = 0) -> Any:
    if type(items := _as_items(iterable)) is not Items:
        return enumerate(items, start)
    if items.step != 1:
        return items.changed(
            kind=list, item=lambda at: ((at - items.start) // items.step + start, items.item(at))
        )
    offset = start - items.start
    is_none = type(offset) is int and not offset
    return items.changed(kind=list, item=lambda at: (at if is_none else at + offset, items.item(at)))


def symbolic_reversed(sequence: Any) -> Any:
    if type(sequence) is not Items or sequence.step != 1:
        return reversed(sequence)
    return sequence.changed(kind=list, start=sequence.stop - 1, stop=sequence.start - 1, step=-1)


def symbolic_zip(*iterables: Any, **options: Any) -> Any:
    parts = [*map(_as_items, iterables)]
    if not parts or not all(type(part) is Items and part.kind is tuple for part in parts):
        return zip(*parts, **options)
    stop, numbers = parts[0].stop, parts[0].tracer.numbers
    for other in (part.stop for part in parts if part.stop.value.expr != stop.value.expr):
        if options.get("strict") and stop != other:
            raise ValueError("zip() has arguments of different lengths")
        stop = numbers.apply("min", stop, other)
    return parts[0].changed(stop=stop, item=lambda at: tuple(part.item(at) for part in parts))
