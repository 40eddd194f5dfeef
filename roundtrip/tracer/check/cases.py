"""One case of the check: a mode, the sizes of the dynamic axes, and inputs of those sizes."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch

from roundtrip.tracer import Captured
from roundtrip.tracer.check.samples import Values, sample
from roundtrip.tracer.symbolic_sizes import Hints, evaluate


@dataclass(frozen=True)
class CheckCase:
    sizes: Hints
    training: bool
    grad: bool
    # Whether the model goes to train mode and back first, which empties caches.
    after_training: bool = False
    values: Values = "fresh"
    calls: int = 1
    # The sizes of every second call, if they are others.
    between: Hints | None = None
    # Whether inputs that could be one tensor are.
    shares_inputs: bool = False
    # Whether the gradients of the inputs and weights count among the results.
    backward: bool = False

    @property
    def trains(self) -> bool:
        return self.backward or (self.training and self.grad)


class CaseInputs:
    def __init__(self, captured: Captured) -> None:
        self.captured, self.specs = captured, captured.inputs.specs
        self._dims = [x.shape or () for x in captured.tape.inputs]
        symbols = (dim for shape in self._dims for dim in shape if type(dim) is not int)
        self.example: Hints = {
            symbol: captured.sizes.hints[symbol]
            for dim in symbols
            for symbol in sorted(dim.free_symbols, key=str)
        }
        self._drawn: tuple[CheckCase | None, list[list[torch.Tensor]]] = None, []

    def shapes(self, sizes: Hints) -> list[tuple[int, ...]]:
        return [
            tuple(dim if type(dim) is int else evaluate(dim, sizes) for dim in shape) for shape in self._dims
        ]

    def elements(self, sizes: Hints) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes(sizes))

    def in_step(self, sizes: Hints) -> Hints | None:
        """With the relations that the example has, such as a mask as long as the cache and the tokens."""
        known = self.captured.sizes
        gaps = [c.lhs - c.rhs for c in known.assumed if c.is_Relational and known.hint(c.lhs - c.rhs) == 0]
        gaps += [a - b for a, b in known.equal.items()]
        for gap in (sympy.expand(sympy.sympify(gap).xreplace(known.settled)) for gap in gaps):
            if gap.free_symbols and gap.free_symbols <= sizes.keys() and gap.is_polynomial():
                longest = max(sorted(gap.free_symbols, key=str), key=self.example.__getitem__)
                if abs(slope := gap.coeff(longest)) == 1:
                    sizes = sizes | {longest: sizes[longest] - int(slope) * evaluate(gap, sizes)}
        holds = all(evaluate(c.xreplace(known.settled), sizes) is not False for c in known.assumed)
        return sizes if holds and all(size > 0 for size in sizes.values()) else None

    def tensors(self, case: CheckCase) -> list[list[torch.Tensor]]:
        """The inputs of each call. They are new, since the model may write into them."""
        if case is not self._drawn[0]:
            self._drawn = case, [self._draw(case, seed) for seed in range(case.calls)]
        copies = {
            id(x): x.detach().requires_grad_(case.trains and x.is_floating_point()).clone()
            for tensors in self._drawn[1]
            for x in tensors
        }
        return [[copies[id(x)] for x in tensors] for tensors in self._drawn[1]]

    def _draw(self, case: CheckCase, seed: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        examples: list[Any] = self.captured.inputs.tensors or [None] * len(self.specs)
        made: dict[Any, torch.Tensor] = {}
        found = []
        shapes = self.shapes(case.between if case.between and seed % 2 else case.sizes)
        for at, (example, spec, shape) in enumerate(zip(examples, self.specs, shapes)):
            device = self.captured.device if example is None or example.is_meta else example.device
            x = sample(example, shape, spec.dtype, case.values, generator).to(device)
            found.append(made.setdefault((shape, spec.dtype) if case.shares_inputs else at, x))
        return found

    def described(self, case: CheckCase) -> str:
        inputs = ", ".join(
            f"`{spec.name}` {shape}" for spec, shape in zip(self.specs[:4], self.shapes(case.sizes))
        )
        mode = f"{'train' if case.training else 'eval'} mode, with gradients {'on' if case.grad else 'off'}"
        method = "" if self.captured.traced.method == "forward" else f"in `{self.captured.traced.method}`, "
        calls = f", within {case.calls} calls{' of changing sizes' if case.between else ''}"
        return f"{method}in {mode}, on {inputs}{calls if case.calls > 1 else ''}"
