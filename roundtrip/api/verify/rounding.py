"""How far rounding alone moves a model's results. It is measured by nudging the values on their way."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from roundtrip.api.observe import observe
from roundtrip.api.verify.pairing import PairingError, output_pairs
from roundtrip.closeness import error_by_value, is_inexact
from roundtrip.onnx.runtime import CannotRun, Runtime
from roundtrip.tracer.containers import with_tensors

# About what a layer's sums lose in float32. A coarser type is nudged by its own last place.
_NUDGE = 2e-6
_ROUNDS = 2


def noises(
    model: nn.Module, example: Any, output: Any, runtime: Runtime, feeds: Any, results: dict[str, Any]
) -> Iterator[dict[int, float]]:
    """For one nudged run after another, on either side, the `error_by_value` of each output."""
    generator = torch.Generator().manual_seed(0)
    _, ours, theirs = zip(*output_pairs(output, results))

    def nudge(x: torch.Tensor) -> torch.Tensor:
        if not is_inexact(x) or x.itemsize == 1:
            return x
        signs = torch.randint(2, x.shape, generator=generator).to(x.device) * 2 - 1
        # A whole number was not rounded. It may be an id or a size, which a nudge would make another.
        signs *= x.is_complex() or x != x.round()
        return x + x * signs * max(_NUDGE, torch.finfo(x.dtype).eps)

    for _ in range(_ROUNDS):
        # A nudge can change a size that depends on data, and the run then shows nothing.
        with suppress(RuntimeError, ValueError, IndexError, PairingError):
            pairs = output_pairs(observe(model, example, disturb=nudge).output, results)
            yield dict(enumerate(_moved(old, new) for old, (_, new, _) in zip(ours, pairs, strict=True)))
        with suppress(CannotRun, ValueError, PairingError):
            pairs = output_pairs(output, runtime.run(with_tensors(feeds, nudge)))
            yield dict(enumerate(_moved(old, new) for old, (_, _, new) in zip(theirs, pairs, strict=True)))


def _moved(old: torch.Tensor, new: torch.Tensor) -> float:
    error = error_by_value(old, new) if old.shape == new.shape else 0
    # A new NaN comes from the edge of a function's domain, and measures nothing.
    return error if error < torch.inf else 0
