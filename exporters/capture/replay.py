"""Running part of the tape again, to answer what shapes alone cannot: values of constants, and strides."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch

from roundtrip.exporters.capture import internals
from roundtrip.exporters.capture.numbers import KINDS
from roundtrip.exporters.capture.sizes import Sizes
from roundtrip.exporters.tape import ALIAS, Body, Step, Value
from roundtrip.program import functions
from roundtrip.program.graph import leaves, map_tree

_RANDOM = re.compile(r"rand|normal|bernoulli|multinomial|uniform|poisson|exponential|dropout|rrelu|gumbel")
# Whether these return a view or a copy depends on their input's strides.
_MAY_COPY = re.compile(r"\.(reshape|reshape_as|flatten|ravel|contiguous|to)$")


def root_of(value: Value) -> Value:
    while value.base is not None:
        value = value.base
    return value


class History:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.assigned: set[Value] = set()
        self._order: dict[Step, int] = {}
        self._writes: dict[Value, list[Step]] = defaultdict(list)
        self._unsure: dict[Value, list[Value]] = defaultdict(list)
        self._layouts: dict[Value, torch.Tensor] = {}

    def note(self, step: Step) -> None:
        self._order[step] = len(self._order)
        if step.target == functions.ASSIGN:
            self.assigned.add(step.args[0])
        if step.writes is not None:
            # Only now does it matter which of these are views.
            for value in self._unsure.pop(root_of(step.writes), []):
                if value.base is not None and not internals.share_memory(
                    self.layout(value), self.layout(value.base)
                ):
                    value.base = None
            self._writes[root_of(step.writes)].append(step)
        elif type(step.result) is Value and step.result.base is not None and _MAY_COPY.search(step.target):
            self._unsure[root_of(step.result)].append(step.result)

    def writes(self, value: Value) -> int:
        return len(self._writes.get(root_of(value), ()))

    def values(self) -> list[Value]:
        bodies = leaves([step.args for step in self._order if "." not in step.target], Body)
        return leaves([[step.result for step in self._order], [body.inputs for body in bodies]], Value)

    def sources(self, value: Value) -> tuple[list[Step], list[Value]]:
        """The steps behind a value, in order, and the inputs, weights and sizes that they start from."""
        steps: set[Step] = set()
        starts, seen, stack = [], {value}, [value]
        while stack:
            value = stack.pop()
            if value.step is None or (value.shape is None and self.sizes.hint(value.expr) is not None):
                starts.append(value)
                continue
            for step in (value.step, *self._writes.get(root_of(value), ())):
                steps.add(step)
                stack += (new := set(leaves((step.args, step.kwargs), Value)) - seen)
                seen |= new
        return sorted(steps, key=self._order.__getitem__), starts

    def varies(self, value: Value) -> bool:
        """Whether it depends on the data in the inputs, or on chance."""
        steps, starts = self.sources(value)
        from_inputs = any(start.shape is not None and start.tensor is None for start in starts)
        return from_inputs or any(_RANDOM.search(step.target) for step in steps)

    def constant(self, value: Value) -> tuple[torch.Tensor, set[Any]] | None:
        """A tensor that no input, weight or chance bears on, and the symbols that it depends on."""
        starts = self.sources(value)[1]
        if self.varies(value) or any(start.name for start in starts):
            return None
        sizes = (start.expr for start in starts if start.shape is None)
        return self._computed(value), {symbol for size in sizes for symbol in size.free_symbols}

    def switch(self, value: Value) -> tuple[bool, list[Value]] | None:
        """The truth of a condition on buffers alone, such as `if self.enabled`, and those buffers."""
        starts = self.sources(value)[1]
        if self.varies(value) or any(
            x.tensor is None or x.tensor.requires_grad or x.tensor.is_meta for x in starts
        ):
            return None
        with internals.without_modes():
            return bool(self._computed(value)), starts

    def _computed(self, value: Value) -> Any:
        steps, starts = self.sources(value)
        with internals.without_modes():
            known: dict[Value, Any] = {x: x.tensor.cpu().clone() for x in starts if x.tensor is not None}
            for step in steps:
                self._run(step, known, "cpu")
        return known[value]

    def layout(self, value: Value) -> torch.Tensor:
        """A tensor without data that has the value's strides at the example's sizes."""
        if value not in self._layouts:
            steps, starts = self.sources(value)
            for start in starts:
                if start.shape is not None:
                    self._layouts.setdefault(start, self._blank(start))
            for step in steps:
                results = [result for result in leaves(step.result, Value) if result not in self._layouts]
                if results:
                    # A call that needs data gives a fresh, contiguous tensor.
                    with suppress(Exception):
                        self._run(step, self._layouts, "meta")
                self._layouts |= {
                    r: self._blank(r) for r in results if r not in self._layouts and r.shape is not None
                }
        return self._layouts[value]

    def _blank(self, value: Value) -> torch.Tensor:
        if value.tensor is not None:
            return torch.empty_like(value.tensor, device="meta")
        shape = [2 if (size := self.sizes.hint(dim)) is None else size for dim in value.shape or ()]
        return torch.empty(shape, dtype=value.dtype, device="meta")

    def _run(self, step: Step, known: dict[Value, Any], device: str) -> None:
        def real(leaf: Any) -> Any:
            if type(leaf) is not Value:
                return torch.device(device) if type(leaf) is torch.device else leaf
            return known[leaf] if leaf in known else KINDS[leaf.dtype](self.sizes.hint(leaf.expr))

        args, kwargs = map_tree(real, (step.args, step.kwargs))
        function: Any = functions.resolve(step.target)
        with torch.device(device):
            result = args[0] if step.target == ALIAS else function(*args, **kwargs)
        flat = leaves(tuple(result) if isinstance(result, tuple) else result, object)
        known |= {
            value: item for value, item in zip(leaves(step.result, object), flat) if type(value) is Value
        }
