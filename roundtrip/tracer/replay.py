"""Running part of the tape again, to find what shapes alone do not say: constants' values, and strides."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch

from roundtrip.ir import functions
from roundtrip.ir.functions import RANDOM
from roundtrip.ir.graph import leaves
from roundtrip.ir.interpreter import Interpreter
from roundtrip.ir.tape import ALIAS, Body, Step, Var, root_of, written_by
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.symbolic_numbers import KINDS
from roundtrip.tracer.symbolic_sizes import SymbolicSizes, evaluate

# Whether these return a view or a copy depends on their input's strides.
_MAY_COPY = re.compile(r"\.(reshape|reshape_as|flatten|ravel|contiguous|to)$")
_NO_GRADIENT = re.compile(r"\.(detach|data|\w+_like|new_\w+|new|tensor)$")
_WITH_BODIES = ("cond", "loop", "for_range", "scan")
_FIRST_ONLY = re.compile(r"\.(to|\w+_as)$")


class History:
    def __init__(self, sizes: SymbolicSizes) -> None:
        self.sizes = sizes
        # The latest value of each buffer that has been replaced.
        self.assigned: dict[Var, Var] = {}
        # The sizes at which a write reaches another tensor than it does at the example's, and that write.
        self.unstable: dict[Any, Step] = {}
        # Values that would be other tensors after another path through the branches before them.
        self.unknown: set[Var] = set()
        # What has been asked about such values, beyond their types.
        self.asked: set[Literal["gradient", "layout"]] = set()
        self._order: dict[Step, int] = {}
        self._writes: dict[Var, list[Step]] = defaultdict(list)
        self._unsure: dict[Var, list[Var]] = defaultdict(list)
        self._layouts: dict[Var, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._order)

    def precedes(self, value: Var, length: int) -> bool:
        """Whether a value existed when the history was that long."""
        return value.step is None or self._order.get(value.step, length) < length

    def rewinder(self) -> Callable[[], None]:
        """A function that forgets the writes and assignments from now on."""
        writes = {value: list(steps) for value, steps in self._writes.items()}
        assigned, unknown = dict(self.assigned), set(self.unknown)

        def rewind() -> None:
            self._writes = defaultdict(list, {value: list(steps) for value, steps in writes.items()})
            self.assigned, self.unknown = dict(assigned), set(unknown)

        return rewind

    def note(self, step: Step) -> None:
        self._order[step] = len(self._order)
        for value in written_by([step]) if step.target in ("cond", "for_range") else ():
            self._writes[value].append(step)
        if step.target == functions.ASSIGN:
            self.assigned[step.args[0]] = step.args[1]
        if step.writes is not None:
            # Only now does it matter which of these are views.
            for value in self._unsure.pop(root_of(step.writes), []):
                self._settle_view(value, step)
            self._writes[root_of(step.writes)].append(step)
        elif type(step.result) is Var and step.result.base is not None and _MAY_COPY.search(step.target):
            self._unsure[root_of(step.result)].append(step.result)

    def _settle_view(self, value: Var, write: Step) -> None:
        base = value.base
        assert base is not None
        is_view = torch_state.share_memory(self.layout(value), self.layout(base))
        # A tensor that is scattered in memory may not be so once an axis has a size of 1, or the reverse.
        for axis in self._axes(base) if self._has_ones(base) or not self.layout(base).is_contiguous() else ():
            other_size = 2 if self.sizes.hints[axis] == 1 else 1
            if self._is_view_at(value, {axis: other_size}) not in (is_view, None):
                self.unstable.setdefault(axis, write)
        value.base = base if is_view else None

    def _is_view_at(self, value: Var, axes: dict[Any, int]) -> bool | None:
        """Whether it would share its base's memory at other sizes. None if it cannot be made there."""
        chain, hints = [value], self.sizes.hints_at(axes)
        while chain[0].base is not None:
            chain.insert(0, chain[0].base)
        # The tensor that owns the memory keeps the order of its axes.
        order = self.layout(chain[0]).dim_order()
        run = _AtSizes({}, partial(evaluate, hints=hints), torch.device("meta"))
        with suppress(Exception):
            shape = [dim if type(dim) is int else evaluate(dim, hints) for dim in chain[0].shape or ()]
            run.known[chain[0]] = torch.empty_permuted(shape, order, dtype=chain[0].dtype, device="meta")
            for step in filter(None, (link.step for link in chain[1:])):
                run.step(step)
            return torch_state.share_memory(run.known[value], run.known[chain[-2]])
        return None

    def _axes(self, value: Var) -> set[Any]:
        return {axis for dim in value.shape or () for axis in self.sizes.axes_of(dim)}

    def _has_ones(self, value: Var) -> bool:
        return any(self.sizes.hints[axis] == 1 for axis in self._axes(value))

    def forget_writes(self) -> None:
        self._writes.clear()
        self.assigned.clear()

    def changed_weights(self) -> dict[Var, Var]:
        """Each real tensor that has been written or replaced, and its value now."""
        return {value: value for value in self._writes if value.tensor is not None} | self.assigned

    def requires_grad(self, value: Var, inputs_do: bool) -> bool:
        """Whether a gradient would flow from a value to a weight, or to an input if those take one."""
        seen, stack = {value}, [value]
        while stack:
            value = stack.pop()
            if value.shape is None or not (value.dtype.is_floating_point or value.dtype.is_complex):
                continue
            if value in self.unknown:
                self.asked.add("gradient")
            if value.step is None and (inputs_do if value.tensor is None else value.tensor.requires_grad):
                return True
            for step in filter(None, (value.step, *self._writes.get(root_of(value), ()))):
                if step.kwargs.get("requires_grad") is True or step.target == "Tensor.requires_grad_":
                    if False not in step.args[1:]:
                        return True
                elif step.target == ALIAS or (step.state.grad and not _NO_GRADIENT.search(step.target)):
                    given = step.args[:1] if _FIRST_ONLY.search(step.target) else (step.args, step.kwargs)
                    outputs = [body.output for body in leaves(step.args, Body)]
                    stack += (new := set(leaves((given, outputs), Var)) - seen)
                    seen |= new
        return False

    def is_idempotent(self, weight: Var) -> bool:
        """Whether making the run's writes to a weight a second time changes nothing, as with a mask."""
        steps, starts = self.sources(weight, with_writes=True)
        if any(x.tensor is None or x.tensor.is_meta for x in starts) or any(map(_is_unpredictable, steps)):
            return False
        with torch_state.without_modes(), torch.no_grad():
            known: dict[Var, Any] = {x: x.tensor.cpu().clone() for x in starts if x.tensor is not None}
            results = []
            for _ in range(2):
                for step in steps:
                    self._run(step, known, "cpu")
                results.append(known[weight].clone())
            # Normalising a weight again moves it by rounding.
            slack = 1e-6 if isinstance(weight.tensor, torch.nn.Parameter) else 0
            return torch.allclose(results[0], results[1], rtol=slack, atol=0, equal_nan=True)

    def writes(self, value: Var) -> int:
        return len(self._writes.get(root_of(value), ()))

    def values(self) -> list[Var]:
        bodies = leaves([step.args for step in self._order if "." not in step.target], Body)
        return leaves([[step.result for step in self._order], [body.inputs for body in bodies]], Var)

    def sources(self, value: Var, with_writes: bool = False) -> tuple[list[Step], list[Var]]:
        """The steps behind a value, in order, and the inputs, weights and sizes that they start from.

        Writes into those inputs and weights count only if asked for.
        """
        found = list(self._behind(value, with_writes))
        steps = {step for step in found if isinstance(step, Step)}
        return sorted(steps, key=self._order.__getitem__), [x for x in found if isinstance(x, Var)]

    def _behind(self, value: Var, with_writes: bool = False) -> Iterator[Step | Var]:
        """What `sources` collects, lazily: a whole walk for each branch would take quadratic time."""
        seen, stack = {value}, [value]
        while stack:
            value = stack.pop()
            if value.step is None or (value.shape is None and self.sizes.hint(value.expr) is not None):
                yield value
                if value.shape is None or not with_writes:
                    continue
            for step in filter(None, (value.step, *self._writes.get(root_of(value), ()))):
                yield step
                stack += (new := set(leaves((step.args, step.kwargs), Var)) - seen)
                seen |= new

    def varies(self, value: Var) -> bool:
        """Whether it depends on the data in the inputs, or on random numbers."""
        return any(
            source.shape is not None and source.tensor is None
            if isinstance(source, Var)
            else self._follows_a_branch(source) or _is_unpredictable(source)
            for source in self._behind(value)
        )

    def _follows_a_branch(self, step: Step) -> bool:
        return bool(self.unknown) and not self.unknown.isdisjoint(leaves(step.result, Var))

    def constant(self, value: Var) -> tuple[torch.Tensor, set[Any]] | None:
        """The tensor and the symbols behind it, if it depends on no input, weight or random number."""
        if self.varies(value):
            return None
        starts = self.sources(value)[1]
        if any(start.name for start in starts):
            return None
        sizes = (start.expr for start in starts if start.shape is None)
        return self._computed(value), {symbol for size in sizes for symbol in size.free_symbols}

    def switch(self, value: Var) -> tuple[bool, list[Var]] | None:
        """The truth of a condition on buffers alone, such as `if self.enabled`, and those buffers."""
        if self.varies(value):
            return None
        starts = self.sources(value)[1]
        if any(x.tensor is None or x.tensor.requires_grad or x.tensor.is_meta for x in starts):
            return None
        with torch_state.without_modes():
            return bool(self._computed(value)), starts

    def _computed(self, value: Var) -> Any:
        steps, starts = self.sources(value)
        with torch_state.without_modes():
            known: dict[Var, Any] = {x: x.tensor.cpu().clone() for x in starts if x.tensor is not None}
            for step in steps:
                self._run(step, known, "cpu")
        return known[value]

    def layout(self, value: Var) -> torch.Tensor:
        """A tensor without data that has the value's strides at the example's sizes."""
        behind = (step for step in self._behind(value) if isinstance(step, Step))
        if self.unknown and "layout" not in self.asked and any(map(self._follows_a_branch, behind)):
            self.asked.add("layout")
        if value not in self._layouts:
            steps, starts = self.sources(value)
            for start in starts:
                if start.shape is not None:
                    self._layouts.setdefault(start, self._blank(start))
            for step in steps:
                results = [result for result in leaves(step.result, Var) if result not in self._layouts]
                if results:
                    # A call that needs data gives a fresh, contiguous tensor.
                    with suppress(Exception):
                        self._run(step, self._layouts, "meta")
                self._layouts |= {
                    r: self._blank(r) for r in results if r not in self._layouts and r.shape is not None
                }
        return self._layouts[value]

    def _blank(self, value: Var) -> torch.Tensor:
        if value.tensor is not None:
            return torch.empty_like(value.tensor, device="meta")
        shape = [2 if (size := self.sizes.hint(dim)) is None else size for dim in value.shape or ()]
        return torch.empty(shape, dtype=value.dtype, device="meta")

    def _run(self, step: Step, known: dict[Var, Any], device: str) -> None:
        with torch.device(device):
            _AtSizes(known, self.sizes.hint, torch.device(device)).step(step)


def _is_unpredictable(step: Step) -> bool:
    """Whether it draws random numbers, or has bodies, whose own operands `sources` does not follow."""
    return bool(RANDOM.search(step.target)) or step.target in _WITH_BODIES


class _AtSizes(Interpreter):
    """It runs steps on one device, with a function that gives each size."""

    def __init__(self, known: dict[Var, Any], size: Callable[[Any], Any], device: torch.device) -> None:
        super().__init__(known)
        self.size, self.device = size, device

    def read(self, leaf: Any) -> Any:
        if type(leaf) is not Var:
            return self.device if type(leaf) is torch.device else leaf
        return self.known[leaf] if leaf in self.known else KINDS[leaf.dtype](self.size(leaf.expr))
