"""The result that the harness expects of a model, allowing for what nudging each of its operations does."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from roundtrip.closeness import (
    beyond_rounding,
    default_tolerance,
    is_inexact,
    largest_difference,
    nudge,
    scale_of,
)
from roundtrip.exporters.lower.serialise import NEXT
from roundtrip.ir.graph import leaves
from roundtrip.testing.seeded_run import SeededRun, run
from roundtrip.tracer.symbolic_numbers import DTYPES

# ONNX's attributes are float32, whatever the tensors are.
_NUDGE = 4 * torch.finfo(torch.float32).eps
_TRIALS, _MARGIN = 32, 4


class Reference:
    """A model's result for one example, in eval mode."""

    def __init__(self, model: nn.Module, example: Any, file: onnx.ModelProto | None = None) -> None:
        """A `file` also gives the numbers in the result, and then the buffers that a call changes."""
        self.model, self.example, self._has_numbers = model, example, file is not None
        self.run = run(model, example)
        outputs = [output.name for output in file.graph.output] if file else []
        state = {at: name.removeprefix(NEXT) for at, name in enumerate(outputs) if name.startswith(NEXT)}
        self._state = [name for name in state.values() if name in self.run.state]
        self._expected = self._results(self.run)
        returned = len(self._expected) - len(self._state)
        # The model has no buffer to compare with for what it carries in a plain attribute.
        self._ignored = {at for at in state if at >= returned and state[at] not in self._state}
        self._noise = cache(self._measure_noise)

    def _results(self, made: SeededRun) -> list[Tensor]:
        returned = [
            x if isinstance(x, Tensor) else torch.tensor(x, dtype=DTYPES[type(x)])
            for x in leaves(made.output, object)
            if isinstance(x, Tensor) or (self._has_numbers and type(x) in DTYPES)
        ]
        return returned + [made.state[name] for name in self._state]

    def differences(self, found: Sequence[Tensor]) -> list[str]:
        found = [tensor for at, tensor in enumerate(found) if at not in self._ignored]
        if len(found) != len(self._expected):
            return [f"there are {len(found)} results, not {len(self._expected)}"]
        differences, gaps, excess = [], {}, {}
        for at, (ours, theirs) in enumerate(zip(self._expected, found)):
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                differences.append(f"result {at} is {_kind(theirs)}, not {_kind(ours)}")
                continue
            allowed = scale_of(ours) * default_tolerance([ours.dtype], strict=True) if is_inexact(ours) else 0
            gaps[at] = largest_difference(ours, theirs)
            if gaps[at] > allowed:
                excess[at] = gaps[at] - allowed
        for at, noise in beyond_rounding(excess, map(self._noise, range(_TRIALS)), _MARGIN).items():
            differences.append(f"result {at} is off by {gaps[at]:.3g}, and rounding by {noise:.3g}")
        return differences

    def _measure_noise(self, seed: int) -> list[float]:
        moved = self._results(run(self.model, self.example, seed=seed, within=_Nudging(seed)))
        return [largest_difference(a, b) if a.shape == b.shape else 0 for a, b in zip(self._expected, moved)]


class _Nudging(TorchFunctionMode):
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
        # Writing to a view would change the tensor that it shares memory with.
        for x in leaves(result, Tensor):
            if kwargs.get("inplace") or all(
                x.untyped_storage().data_ptr() != y.untyped_storage().data_ptr() for y in given
            ):
                x.copy_(self._moved(x))
        return result

    def _moved(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.itemsize == 1:
            return x
        moved = nudge(x, _NUDGE, self.generator, uniform=True)
        return moved.where(moved.isfinite(), x)


def _kind(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)}"
