"""Whether two results differ by more than rounding can explain.

No one tolerance suits every model: a norm over near-equal values magnifies rounding a hundredfold, and a
threshold turns it into a jump. So a result that misses the usual tolerance is measured against how far the
model's own result moves when each of its operations is rounded a little differently.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from roundtrip.exporters.lower.serialise import NEXT
from roundtrip.ir.graph import leaves
from roundtrip.testing.seeded_run import SeededRun, run

# Relative to a result's largest magnitude, or to 1 if that is smaller.
_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TOLERANCE = 2e-5
_TRIALS = 32
_MARGIN = 4


class Reference:
    """A model's result for one example, in eval mode."""

    def __init__(self, model: nn.Module, example: Any, file: onnx.ModelProto | None = None) -> None:
        """A `file` gives the buffers that a call changes after its results, and those are expected too."""
        self.model, self.example = model, example
        self.run = run(model, example)
        outputs = [output.name for output in file.graph.output] if file else []
        self._state = [name.removeprefix(NEXT) for name in outputs if name.startswith(NEXT)]
        self._state = [name for name in self._state if name in self.run.state]
        self._expected = self._results(self.run)

    def _results(self, made: SeededRun) -> list[Tensor]:
        return made.tensors + [made.state[name] for name in self._state]

    def differences(self, found: Sequence[Tensor]) -> list[str]:
        if len(found) != len(self._expected):
            return [f"there are {len(found)} results, not {len(self._expected)}"]
        differences = []
        for at, (ours, theirs) in enumerate(zip(self._expected, found)):
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                differences.append(f"result {at} is {_kind(theirs)}, not {_kind(ours)}")
            elif (excess := gap(ours, theirs) - _tolerance(ours)) > 0 and excess > _MARGIN * self._spreads[
                at
            ]:
                differences.append(
                    f"result {at} is off by {gap(ours, theirs):.3g}, and rounding by {self._spreads[at]:.3g}"
                )
        return differences

    @cached_property
    def _spreads(self) -> list[float]:
        spreads = [0.0] * len(self._expected)
        for seed in range(_TRIALS):
            results = self._results(run(self.model, self.example, seed=seed, within=_OtherRounding(seed)))
            for at, (ours, moved) in enumerate(zip(self._expected, results)):
                spreads[at] = max(spreads[at], gap(ours, moved) if ours.shape == moved.shape else 0)
        return spreads


class _OtherRounding(TorchFunctionMode):
    """Moves weights and results by a few units in their last place."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [x for x in leaves((args, kwargs), Tensor) if x.is_floating_point()]
        if not given:
            return func(*args, **kwargs)
        result = func(*(self._moved(x) if isinstance(x, nn.Parameter) else x for x in args), **kwargs)
        if func is F.tanhshrink:
            # It is a difference of near-equal numbers, each rounded by itself.
            return args[0] - self._moved(args[0].tanh())
        # Views have to stay what they are.
        for x in leaves(result, Tensor):
            if kwargs.get("inplace") or all(
                x.untyped_storage().data_ptr() != y.untyped_storage().data_ptr() for y in given
            ):
                x.copy_(self._moved(x))
        return result

    def _moved(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.element_size() < 2:
            return x
        # ONNX's attributes are float32, whatever the tensors are.
        unit = torch.finfo(x.dtype).eps if x.element_size() == 2 else 4 * torch.finfo(torch.float32).eps
        noise = torch.rand(x.shape, generator=self.generator, dtype=torch.float64).to(x.device) * 2 - 1
        return torch.where((moved := (x * (1 + unit * noise)).to(x.dtype)).isfinite(), moved, x)


def gap(a: Tensor, b: Tensor) -> float:
    """The largest difference. NaN equals itself, and is infinitely far from all else."""
    a, b = (x.cpu().to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
    distances = (a - b).abs().nan_to_num(torch.inf, torch.inf)
    return float(distances.where((a != b) & ~(a.isnan() & b.isnan()), 0).max()) if a.numel() else 0.0


def _tolerance(x: Tensor) -> float:
    if not (x.is_floating_point() or x.is_complex()) or not x.numel():
        return 0.0
    sizes = (x if x.is_complex() else x.double()).abs()
    # Masked scores stand near the type's limit, and say nothing of the others' scale.
    scale = float(sizes.where(sizes < torch.finfo(x.dtype).max / 2, 0).max().clamp(min=1))
    return scale * _TOLERANCES.get(x.dtype, _TOLERANCE)


def _kind(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)}"
