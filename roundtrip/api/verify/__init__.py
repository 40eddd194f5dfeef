"""`verify`: whether a model and a file in onnxruntime compute the same."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from roundtrip import closeness
from roundtrip.api.observe import observe, opened
from roundtrip.api.save import Model
from roundtrip.api.verify.divergence import first_divergence
from roundtrip.api.verify.pairing import PairingError, feeds_for, output_pairs
from roundtrip.api.verify.samples import ADVICE, made_up_run, variations
from roundtrip.errors import RoundtripError
from roundtrip.onnx import io
from roundtrip.onnx.runtime import CannotRun, Runtime
from roundtrip.tracer.containers import tensors_in, with_tensors

__all__ = ["Report", "verify"]

# A difference is put down to rounding if it is within so many times what one sample of rounding does,
# and within this part of the output's largest value.
_MARGIN, _MOST_ROUNDING = 2, 0.05
# The nudge is about what a layer's sums lose in float32.
_NUDGE, _NUDGED_RUNS = 2e-6, 2
_RANDOM, _RERUNS = ("Random", "Bernoulli", "Multinomial"), 20


@dataclass
class Report:
    """How a model and a file agree. It is true if they do."""

    ok: bool
    # The largest absolute difference in each output.
    errors: dict[str, float] = field(default_factory=dict)
    # The path of the first module whose result is nowhere in the file's run.
    first_divergence: str | None = None
    # What is wrong, if it is not just a difference in values.
    problem: str | None = None
    # A caveat on a result that is ok.
    note: str | None = None

    def details(self) -> list[str]:
        lines = [f"{name}: largest difference {error:.3g}" for name, error in self.errors.items()]
        lines += (self.problem or self.note or "").splitlines()
        if self.first_divergence:
            lines.append(f"The first layer that diverges is `{self.first_divergence}`.")
        return lines

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agrees with" if self.ok else "differs from" if self.errors else "cannot be compared with"
        return "\n  ".join([f"The model {verdict} onnxruntime.", *self.details()])


def verify(
    model: Model | io.Source,
    source: io.Source,
    example: Any = None,
    *,
    tolerance: float | None = None,
) -> Report:
    """Run a model in eval mode and a file in onnxruntime, on the same inputs.

    Those are the example, fresh values of its sizes, and other sizes of the file's dynamic axes.

    Integers have to be equal. Each float may differ by `tolerance` of its own magnitude. For values near
    zero that is taken as 1, or as the output's largest if that is smaller. A value may be further off only
    if rounding alone moves the model's results as much, as in quantised models, and by at most 5% of the
    largest value. A `tolerance` that is given takes the place of those 5% too.

    Args:
        example: As for `save`. For a loaded model, inputs are made up if there is none.
        tolerance: By default 1e-4; 1e-2 if the model computes in float16, and 5e-2 in bfloat16.

    Raises:
        RoundtripError: The run would show nothing: the file is random, or made-up inputs do not suit it.

    >>> model, x = nn.Linear(4, 2), torch.randn(3, 4)
    >>> roundtrip.verify(model, roundtrip.to_onnx(model, x), x).ok
    True
    """
    runtime, module = Runtime.open(source), opened(model)
    if any(weight.is_meta for weight in module.parameters()):
        raise RoundtripError("the model is on the meta device, so it has no values to verify. Load them.")
    try:
        first = _Verification(module, runtime, example, tolerance)
    except (CannotRun, PairingError) as error:
        return Report(False, problem=str(error))
    report = first.report()
    for candidates in variations(first.example, first.feeds, runtime.inputs) if report else ():
        # Rounding may tip a threshold on one set of values. A fault shows on the next as well.
        reports = (_report_on(first, other, tolerance) for other in candidates)
        others = islice((report for report in reports if report is not None), 2)
        if (other := next(others, None)) is None or other or next(others, None):
            continue
        # Other tools declare axes to be dynamic that their files then refuse. That is no wrong result.
        if other.errors or runtime.is_ours:
            return other
        report.note = other.problem
    return report


def _report_on(first: "_Verification", example: Any, tolerance: float | None) -> Report | None:
    """None if this example shows nothing, since the model does not take it or the file is random there."""
    try:
        report = _Verification(first.module, first.runtime, example, tolerance).report()
    except (CannotRun, PairingError) as error:
        report = Report(False, problem=str(error))
    except Exception:
        return None
    shapes = ", ".join(str(tuple(x.shape)) for x in tensors_in(example)[:4])
    found = f"They agree on the example, but not on fresh values of shape {shapes}."
    return replace(report, problem="\n".join(filter(None, [found, report.problem])))


class _Verification:
    def __init__(self, module: nn.Module, runtime: Runtime, example: Any, tolerance: float | None) -> None:
        self.module, self.runtime, self.is_made_up = module, runtime, example is None
        self.example: Any
        self.example, run = made_up_run(module) if example is None else (example, observe(module, example))
        self.feeds = feeds_for(module, self.example, runtime.inputs)
        self.output, self.results = run.output, runtime.run(self.feeds)
        self.pairs = output_pairs(self.output, self.results, run.buffers)
        seen = [x for call in run.calls for x in tensors_in(call.arguments)] + tensors_in(self.output)
        default = closeness.default_tolerance(x.dtype for x in seen)
        self.tolerance, self.limit = (default, _MOST_ROUNDING) if tolerance is None else (tolerance,) * 2

    def report(self) -> Report:
        report = Report(self._agrees())
        for name, ours, theirs in self.pairs:
            if _kind(ours) != _kind(theirs):
                report.problem = f"`{name}` is {_kind(theirs)} in the file, and {_kind(ours)} in the model."
                continue
            report.errors[name] = max(
                report.errors.get(name, 0.0), closeness.largest_difference(ours, theirs)
            )
            if report.ok and closeness.error_overall(ours, theirs) > self.tolerance:
                report.note = (
                    "Rounding alone moves this model's results as much, so a smaller fault would not show."
                )
            if report.ok and self.is_made_up and ours.numel() and ours.isnan().all():
                raise RoundtripError(
                    f"made-up inputs make all of `{name}` NaN, which shows nothing. {ADVICE}"
                )
        if not report.ok:
            if self._is_random():
                raise RoundtripError(
                    "the file draws random numbers, so its results cannot be compared. "
                    "If it has an input that scales them, pass an example with 0 there."
                )
            with suppress(CannotRun):
                report.first_divergence = self._first_divergence()
        return report

    def _agrees(self) -> bool:
        errors = {}
        for index, (_, ours, theirs) in enumerate(self.pairs):
            if _kind(ours) != _kind(theirs):
                return False
            if not closeness.is_inexact(ours):
                if not torch.equal(ours.cpu(), theirs):
                    return False
            elif (error := closeness.error_by_value(ours, theirs)) > self.tolerance:
                if closeness.error_overall(ours, theirs) > self.limit:
                    return False
                errors[index] = error
        return not closeness.beyond_rounding(errors, self._noises(), _MARGIN)

    def _noises(self) -> Iterator[list[float]]:
        """How far each output moves in one nudged run after another, in torch and onnxruntime by turns."""
        nudge = partial(closeness.nudge, size=_NUDGE, generator=torch.Generator().manual_seed(0))
        _, ours, theirs = zip(*output_pairs(self.output, self.results))
        for _ in range(_NUDGED_RUNS):
            # A nudge can change a size that depends on data, and the run then shows nothing.
            with suppress(RuntimeError, ValueError, IndexError, PairingError):
                pairs = output_pairs(observe(self.module, self.example, nudge=nudge).output, self.results)
                yield [_noise(old, new) for old, (_, new, _) in zip(ours, pairs, strict=True)]
            with suppress(CannotRun, ValueError, PairingError):
                pairs = output_pairs(self.output, self.runtime.run(with_tensors(self.feeds, nudge)))
                yield [_noise(old, new) for old, (_, _, new) in zip(theirs, pairs, strict=True)]

    def _is_random(self) -> bool:
        # A random choice among few outcomes often repeats.
        draws = any(node.op_type.startswith(_RANDOM) for node in self.runtime.graph.node)
        return any(
            a.shape != b.shape or closeness.error_by_value(a, b) > self.tolerance
            for _ in range(_RERUNS if draws else 1)
            for a, b in zip(tensors_in(self.results), tensors_in(self.runtime.run(self.feeds)))
        )

    def _first_divergence(self) -> str:
        run = observe(self.module, self.example, keep=True)
        sizes = {x.numel() for call in run.calls for x in (*call.inputs, *call.outputs)}
        values = tensors_in([self.runtime.every_value(self.feeds, sizes), self.feeds])
        has_loops = any(node.op_type in ("Loop", "Scan") for node in self.runtime.graph.node)
        return first_divergence(run, values, self.tolerance, has_loops)


def _noise(old: torch.Tensor, new: torch.Tensor) -> float:
    error = closeness.error_by_value(old, new) if old.shape == new.shape else 0
    # A new NaN comes from the edge of a function's domain, and measures nothing.
    return error if error < torch.inf else 0


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
