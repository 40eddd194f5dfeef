"""Rewriting the constants that bake a batch size into a tape.

The tape is run again on shapes alone, with the axes in question at other sizes. Each axis that then
changes is known as a list of factors, so that a reshape can say where they go.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from roundtrip.edit.channels.tensor_rules import elementwise, where
from roundtrip.edit.channels.ties import RULES
from roundtrip.edit.core.concrete_shapes import ConcreteShapes, Shape
from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import (
    StepPosition,
    derive,
    function_of,
    operands_of,
    places,
    sizes_in,
    substitute,
    tensors_of,
)
from roundtrip.ir.tape import ModuleCall, Step, Var, is_fixed, steps_in


@dataclass(frozen=True)
class Factor:
    old: int
    new: int
    # If it is not a constant: a tensor and an axis whose size it is a fixed share of.
    source: tuple[Var, int] | None = None


class DynamicBatch:
    def __init__(self, root: ModuleCall, sizes: ConcreteShapes, shapes: dict[Var, Shape]) -> None:
        """`shapes` has the inputs' other sizes."""
        self.sizes, self.shapes = sizes, dict(shapes)
        self.factors: dict[tuple[Var, int], list[Factor]] = {}
        for place in places(root):
            if isinstance(place.step, Step) and any(v in self.shapes for v in operands_of(place.step)):
                self._follow(place)
        # The checks of the old batch size. Running the model will show whether they were needed.
        guards = (step for step in steps_in(root) if step.target == "require")
        self.guards = [step for step in guards if self._reads_batch(step.args[0])]

    def _reads_batch(self, number: Any) -> bool:
        if not is_fixed(number) or (step := number.step) is None:
            return False
        if step.target in ("Tensor.size", "Tensor.numel"):
            return any(step.args[1:] in ((), (axis,)) for axis in self._changed(step.args[0]))
        return any(map(self._reads_batch, step.args))

    def _follow(self, place: StepPosition) -> None:
        step, self.place = place.step, place
        name, x = function_of(step), operands_of(step)[0]
        if not tensors_of(step.result):
            return
        if indices := self._indices(step, x):
            self._index_each_row(step, x, indices)
        elif name in ("view", "reshape", "unflatten") or self._moves_a_one(step, x):
            self._reshape(step, x)
        else:
            self._adapt(step, name, x)
            for value, shape in self.sizes.rerun(step, self.shapes).items():
                self._note(value, shape, operands_of(step))

    def _note(self, value: Var, shape: Shape, given: list[Var]) -> None:
        old = self.sizes.shape(value)
        if shape != old:
            self.shapes[value] = shape
            known = {
                (self.sizes.shape(v)[axis], self.shapes[v][axis]): self.factors[v, axis]
                for v in given
                for axis in self._changed(v)
                if (v, axis) in self.factors
            }
            self.factors |= {
                (value, axis): known[pair] for axis, pair in enumerate(zip(old, shape)) if pair in known
            }

    def _changed(self, value: Var) -> list[int]:
        pairs = zip(self.sizes.shape(value), self.shapes.get(value, ()))
        return [axis for axis, (old, new) in enumerate(pairs) if old != new]

    def _moves_a_one(self, step: Step, x: Var) -> bool:
        """Whether a step removes an axis that used to be 1, merges it, or gives it back."""
        name, old = function_of(step), self.sizes.shape(x)
        if name == "unsqueeze" or (name == "getitem" and step.args[1] is None):
            ones = [f for axis in self._changed(x) for f in self.factors.get((x, axis), [])[:1] if f.old == 1]
            axis = (sizes_in(step.args[1:], step.kwargs)[0] or 0) % (len(old) + 1)
            return bool(ones) and axis in self._changed(x) and old[axis] > 1
        if name == "flatten":
            return True
        if name == "getitem":
            return step.args[1] == 0 and type(step.args[1]) is int and old[0] == 1 and 0 in self._changed(x)
        if name != "squeeze":
            return False
        gone = [axis % len(old) for axis in sizes_in(step.args[1:], step.kwargs)] or range(len(old))
        return any(old[axis] == 1 and axis in gone for axis in self._changed(x))

    def _indices(self, step: Step, x: Var) -> list[Any]:
        """If a step looks entries up by number in what used to be the only row: an index for each axis."""
        name, args = function_of(step), step.args
        if 0 not in self._changed(x) or self._factors_of(x)[0][0].old != 1:
            return []
        if name == "onnx_op" and args[0] == "GatherND" and not step.kwargs.get("batch_dims"):
            *shape, count = args[2].shape
            return [self._tensor("Tensor.select", args[2], -1, at, shape=shape) for at in range(count)]
        if name == "index_select" and len(args) == 3 and args[1] == 0:
            return [args[2]]
        items = list(args[1] if type(args[1]) is tuple else args[1:]) if name == "getitem" else []
        arrays = tensors_of(items)
        return items if arrays and arrays == items[: len(arrays)] and arrays[0].dtype != torch.bool else []

    def _index_each_row(self, step: Step, x: Var, indices: list[Any]) -> None:
        """Each row looks in its own stretch of the first axis, and the results follow one another."""
        result, length = step.result, self.sizes.shape(x)[0]
        batch, rank = self._factors_of(x)[0][0], max(len(index.shape or ()) for index in tensors_of(indices))
        count = self.sizes.shape(result)[0] if rank else 1
        is_apart = count > 1 and not any(self._changed(index) for index in tensors_of(indices))
        starts = self._tensor("torch.arange", 0, self._number("Tensor.size", x, 0), length, shape=[1])
        assert starts.step is not None
        cpu = torch.device("cpu")
        starts.step.kwargs, starts.step.borrowed = {"device": cpu}, {cpu: x}
        starts = self._tensor("Tensor.view", starts, -1, *[1] * (max(rank, 1) - 1 + is_apart), shape=[1])
        first = self._tensor("Tensor.remainder", indices[0], length, shape=[1])
        first = self._tensor("Tensor.add", first, starts, shape=[1])
        step.target, step.args, step.kwargs = "Tensor.__getitem__", (x, (first, *indices[1:])), {}
        if is_apart:
            rows = derive(self.place, step.target, *step.args, like=result)
            step.target, step.args = "Tensor.flatten", (rows, 0, 1)
        self.shapes[result] = (batch.new * count, *self.sizes.shape(result)[1:])
        share = Factor(1, batch.new, (result, 0))
        self.factors[result, 0] = [share, Factor(count, count)] if count > 1 else [share]

    def _tensor(self, target: str, *args: Any, shape: Any) -> Var:
        return derive(self.place, target, *args, like=Var(torch.int64, tuple(shape)))

    def _factors_of(self, x: Var) -> list[list[Factor]]:
        old = self.sizes.shape(x)
        found = []
        for axis, (dim, was, now) in enumerate(zip(x.shape or (), old, self.shapes.get(x, old))):
            own = Factor(was, now, (x, axis) if was != now or type(dim) is not int else None)
            known = self.factors.get((x, axis), [])
            found.append(known if known[1:] else [own])
        return found

    def _reshape(self, step: Step, x: Var) -> None:
        result, given = step.result, self._factors_of(x)
        if function_of(step) == "flatten":
            start = [*step.args[1:], step.kwargs.get("start_dim", 0)][0] % len(given)
            end = start + len(given) - len(result.shape) + 1
            axes = [*given[:start], [f for factors in given[start:end] for f in factors], *given[end:]]
        elif axes := _shared_out([f for factors in given for f in factors], self.sizes.shape(result)):
            self._rewrite_sizes(step, x, given, axes)
        else:
            obstacle = (
                f"`{step.path or 'forward'}` loses that axis when it reshapes {x.shape} to {result.shape}"
            )
            raise Refused(obstacle, "Leave that size as it is.")
        self.shapes[result] = tuple(prod(f.new for f in factors) for factors in axes)
        self.factors |= {(result, axis): factors for axis, factors in enumerate(axes)}

    def _rewrite_sizes(self, step: Step, x: Var, given: list[list[Factor]], axes: list[list[Factor]]) -> None:
        varying = [axis for axis, factors in enumerate(axes) if any(f.source for f in factors)]
        foreign = [axis for axis in varying if axes[axis] not in given]
        inferred = (foreign or varying)[-1 if foreign else 0]
        sizes: list[Any] = []
        for axis, factors in enumerate(axes):
            old = prod(f.old for f in factors)
            if axis == inferred or axis not in varying:
                sizes.append(-1 if axis == inferred else old)
            elif axis not in foreign:
                sizes.append(self._number("Tensor.size", x, given.index(factors)))
            else:
                sizes.append(self._computed([f.source for f in factors if f.source], old))
        if function_of(step) not in ("view", "reshape") or sizes != sizes_in(step.args[1:], step.kwargs):
            step.target, step.args, step.kwargs = "Tensor.reshape", (x, *sizes), {}

    def _computed(self, sources: list[tuple[Var, int]], old: int) -> Any:
        size: Any = old
        for source in sources:
            size = self._number("operator.mul", self._number("Tensor.size", *source), size)
        return self._number("operator.floordiv", size, prod(self.sizes.shape(v)[axis] for v, axis in sources))

    def _number(self, target: str, *args: Any) -> Var:
        return derive(self.place, target, *args, like=Var(torch.int64, None))

    def _adapt(self, step: Step, name: str, x: Var) -> None:
        old, changed = self.sizes.shape(x), self._changed(x)
        if name in ("expand", "broadcast_to"):
            sizes = sizes_in(step.args[1:], step.kwargs)
            kept = [
                -1 if axis + len(old) - len(sizes) in changed else size for axis, size in enumerate(sizes)
            ]
            if kept != sizes:
                step.target, step.args, step.kwargs = "Tensor.expand", (x, *kept), {}
        elif name == "getitem" and x in self.shapes:
            items = step.args[1] if type(step.args[1]) is tuple else (step.args[1],)
            if all(type(item) in (slice, int) for item in items):
                whole = [a for a in changed if items[a:] and items[a] in (slice(old[a]), slice(0, old[a]))]
                if whole:
                    step.args = x, tuple(slice(None) if at in whole else i for at, i in enumerate(items))
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and (batch := int(not step.args[-1])) in changed:
            self._widen(step, tensors_of(step.args[1]), {1: (x, batch)})
        elif name in ("cat", "concat", "stack"):
            parts, joint = step.args[0], [*step.args[1:], step.kwargs.get("dim", 0)][0] % len(old)
            sources = {axis: (part, axis) for part in parts for axis in self._changed(part)}
            self._widen(step, parts, {a: s for a, s in sources.items() if name == "stack" or a != joint})
        elif RULES.get(name) in (elementwise, where):
            sources = {a - len(v.shape or ()): (v, a) for v in operands_of(step) for a in self._changed(v)}
            self._widen(step, operands_of(step), sources, broadcasts=True)

    def _widen(
        self, step: Step, parts: Any, sources: dict[int, tuple[Var, int]], broadcasts: bool = False
    ) -> None:
        """Repeat constants, such as a class token or a first state, along the axes that now vary."""
        for part in dict.fromkeys(parts):
            value, shape = part, list(self.shapes.get(part) or self.sizes.shape(part))
            for axis, (source, along) in sources.items():
                size = self.shapes[source][along]
                if axis < -len(shape) or shape[axis] == size:
                    continue
                if shape[axis] > 1:
                    value = derive(self.place, "Tensor.narrow", value, axis, 0, 1, like=part)
                shape[axis] = 1 if broadcasts else size
                if not broadcasts:
                    sizes: list[Any] = [-1] * len(shape)
                    sizes[axis] = self._number("Tensor.size", source, along)
                    value = derive(self.place, "Tensor.expand", value, *sizes, like=part)
            if value is not part:
                self.shapes[value] = tuple(shape)
                substitute([self.place], {part: value})


def _shared_out(factors: list[Factor], shape: Shape) -> list[list[Factor]]:
    """The factors of each axis after a reshape, or none if they do not line up with its old sizes."""
    queue: list[Factor] = []
    for factor in factors:
        if queue and not factor.source and not queue[-1].source:
            queue[-1] = Factor(queue[-1].old * factor.old, queue[-1].old * factor.old)
        elif factor.source or factor.old != 1:
            queue.append(factor)
    axes: list[list[Factor]] = []
    for at, size in enumerate(shape):
        # What used to be 1 joins the axis after it, unless that is the last: layers work along that.
        if queue and queue[0].old == 1 and size > 1 and at == len(shape) - 1 and axes:
            axes[-1].append(queue.pop(0))
        axes.append([queue.pop(0)] if size == 1 and queue and queue[0].old == 1 else [])
        while size > 1:
            factor = queue.pop(0)
            if factor.old > size and factor.old % size == 0:
                rest = factor.old // size
                queue.insert(0, Factor(rest, rest))
                factor = Factor(size, factor.new // rest, factor.source)
            if size % factor.old:
                return []
            axes[-1].append(factor)
            size //= factor.old
    return [*axes[:-1], axes[-1] + queue] if axes else []
