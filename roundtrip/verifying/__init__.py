"""`verify`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from roundtrip import onnxfile
from roundtrip.errors import RoundtripError
from roundtrip.exporters.capture.subject import as_module
from roundtrip.observing import observe, tensors_in, with_tensors
from roundtrip.saving import Model
from roundtrip.verifying import closeness
from roundtrip.verifying.divergence import first_divergence
from roundtrip.verifying.pairing import Mismatch, Pair, feeds_for, output_pairs
from roundtrip.verifying.runtime import CannotRun, Runtime
from roundtrip.verifying.samples import made_up_run

__all__ = ["Report", "verify"]

# Rounding is imitated by changes of this part of the tolerance, which is small enough to act linearly.
_NUDGE, _NUDGED_RUNS = 1 / 8, 2


@dataclass
class Report:
    """How a model and a file agree. It is true if they do."""

    ok: bool
    # The largest absolute difference in each output.
    errors: dict[str, float] = field(default_factory=dict)
    # The path of the first module whose result is nowhere in the file's run.
    first_divergence: str | None = None
    # What is wrong, if it is more than numbers.
    problem: str | None = None

    def details(self) -> list[str]:
        lines = [f"{name}: largest difference {error:.3g}" for name, error in self.errors.items()]
        lines += self.problem.splitlines() if self.problem else []
        if self.first_divergence:
            lines.append(f"The first layer that diverges is `{self.first_divergence}`.")
        return lines

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agrees with" if self.ok else "differs from" if self.errors else "cannot be compared with"
        return "\n  ".join([f"The model {verdict} onnxruntime.", *self.details()])


def verify(
    model: Model, source: onnxfile.Source, example: Any = None, *, tolerance: float | None = None
) -> Report:
    """Run a model in eval mode and a file in onnxruntime, on the same inputs.

    Integers have to be equal. Each float may differ by `tolerance` of its own magnitude. For values near
    zero that is taken as 1, or as the output's largest if that is smaller. A value may be further off only
    if rounding moves the model's own results as much, and never by more than `tolerance` of the largest.

    Args:
        example: As for `save`. For a loaded model, inputs are made up if there is none.
        tolerance: By default 1e-4; 1e-2 if the model computes in float16, and 5e-2 in bfloat16.

    >>> model, x = nn.Linear(4, 2), torch.randn(3, 4)
    >>> roundtrip.verify(model, roundtrip.to_onnx(model, x), x).ok
    True
    """
    module, runtime = as_module(model), Runtime(source)
    if any(weight.is_meta for weight in module.parameters()):
        raise RoundtripError("the model is on the meta device, so it has no values to verify. Load them.")
    try:
        return _Verification(module, runtime, example, tolerance).report()
    except (CannotRun, Mismatch) as error:
        return Report(False, problem=str(error))


class _Verification:
    def __init__(self, module: nn.Module, runtime: Runtime, example: Any, tolerance: float | None) -> None:
        self.module, self.runtime, self.is_made_up = module, runtime, example is None
        self.example, run = made_up_run(module) if example is None else (example, observe(module, example))
        self.feeds = feeds_for(module, self.example, runtime.inputs)
        self.output, self.results = run.output, runtime.run(self.feeds)
        self.pairs = output_pairs(self.output, self.results)
        seen = [x for call in run.calls for x in tensors_in(call.arguments)] + tensors_in(self.output)
        self.tolerance = (
            closeness.default_tolerance(x.dtype for x in seen) if tolerance is None else tolerance
        )

    def report(self) -> Report:
        report = Report(self._agrees())
        for name, ours, theirs in self.pairs:
            if _kind(ours) != _kind(theirs):
                report.problem = f"`{name}` is {_kind(theirs)} in the file, and {_kind(ours)} in the model."
                continue
            report.errors[name] = max(report.errors.get(name, 0), closeness.largest_difference(ours, theirs))
            if report.ok and self.is_made_up and ours.numel() and ours.isnan().all():
                raise Mismatch(
                    f"made-up inputs make all of `{name}` NaN, which shows nothing. Pass an example."
                )
        if not report.ok:
            if self._is_random():
                raise Mismatch(
                    "the file draws random numbers. Pass inputs that turn them off, if it has any."
                )
            with suppress(CannotRun):
                report.first_divergence = self._first_divergence()
        return report

    def _agrees(self) -> bool:
        doubtful = {}
        for index, (_, ours, theirs) in enumerate(self.pairs):
            if _kind(ours) != _kind(theirs):
                return False
            if not closeness.is_inexact(ours):
                if not torch.equal(ours.cpu(), theirs):
                    return False
            elif (error := closeness.error_by_value(ours, theirs)) > self.tolerance:
                if closeness.error_overall(ours, theirs) > self.tolerance:
                    return False
                doubtful[index] = error
        noises = self._noises()
        while doubtful and (noise := next(noises, None)):
            doubtful = {index: error for index, error in doubtful.items() if error * _NUDGE > noise[index]}
        return not doubtful

    def _noises(self) -> Iterator[list[float]]:
        """For run after run, how far each output moves when the values on the way are off by a nudge."""
        generator = torch.Generator().manual_seed(0)

        def nudge(x: torch.Tensor) -> torch.Tensor:
            if not closeness.is_inexact(x) or x.itemsize == 1:
                return x
            signs = torch.randint(2, x.shape, generator=generator).to(x.device) * 2 - 1
            return (x * (1 + self.tolerance * _NUDGE * signs.double())).to(x.dtype)

        def moves(side: int, pairs: list[Pair]) -> list[float]:
            found = [(old[side], new[side]) for old, new in zip(self.pairs, pairs, strict=True)]
            return [
                closeness.error_by_value(*pair) if pair[0].shape == pair[1].shape else 0 for pair in found
            ]

        for _ in range(_NUDGED_RUNS):
            # A float that holds an index or a size does not bear a nudge, and the run then shows nothing.
            with suppress(RuntimeError, ValueError, IndexError, Mismatch):
                output = observe(self.module, self.example, disturb=nudge).output
                yield moves(1, output_pairs(output, self.results))
            with suppress(CannotRun, ValueError, Mismatch):
                yield moves(2, output_pairs(self.output, self.runtime.run(with_tensors(self.feeds, nudge))))

    def _is_random(self) -> bool:
        first, second = tensors_in(self.results), tensors_in(self.runtime.run(self.feeds))
        return any(a.shape != b.shape or closeness.largest_difference(a, b) for a, b in zip(first, second))

    def _first_divergence(self) -> str:
        run = observe(self.module, self.example, keep=True)
        sizes = {x.numel() for call in run.calls for x in (*call.inputs, *call.outputs)}
        values = tensors_in([self.runtime.every_value(self.feeds, sizes), self.feeds])
        return first_divergence(run, values, self.tolerance)


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
