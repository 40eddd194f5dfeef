"""Finding the first module whose result is nowhere in a file's run. Other tools keep no layer names."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache

import torch

from roundtrip.api.observe import Observed, ObservedCall
from roundtrip.closeness import error_overall, is_inexact

_NEIGHBOURS = 6


def first_divergence(run: Observed, values: Iterable[torch.Tensor], tolerance: float, has_loops: bool) -> str:
    """The path of that module. The whole model goes by its class's name."""
    is_absent = cache(_Index(values, tolerance).is_absent)
    # A layer may have been folded into the next one, as a convolution is into its BatchNorm.
    folded: set[torch.Tensor] = set()
    culprit = run.ended[-1]
    counts = Counter(call.path for call in run.calls)
    for call in reversed(run.ended):
        # The values inside a loop cannot be seen, so the module around it is blamed for them.
        if has_loops and counts[call.path] > 1:
            continue
        verdicts = [x not in folded and is_absent(x) for x in call.outputs]
        if any(verdicts):
            culprit = call
        elif call.is_leaf and any(verdict is False for verdict in verdicts):
            folded.update(call.inputs)
    culprit = _source_of_input(culprit, is_absent)
    return culprit.path or type(culprit.module).__name__


def _source_of_input(call: ObservedCall, is_absent: Callable[[torch.Tensor], bool | None]) -> ObservedCall:
    """A module that is given wrong data is not to blame, but the one whose own code made that data."""
    while call.caller and any(is_absent(x) for x in call.inputs[:1]):
        call = call.caller
    return call


class _Index:
    """Values by size, in the order of a statistic, so that a search need not try them all."""

    def __init__(self, values: Iterable[torch.Tensor], tolerance: float) -> None:
        self.tolerance = tolerance
        self.groups: dict[torch.Size | int, list[tuple[float, torch.Tensor]]] = defaultdict(list)
        for value in filter(is_inexact, values):
            entry = _statistic(value), value
            self.groups[value.shape].append(entry)
            self.groups[value.numel()].append(entry)
        for group in self.groups.values():
            group.sort(key=lambda entry: entry[0])

    def is_absent(self, ours: torch.Tensor) -> bool | None:
        """None if the file has nothing of its shape to compare it with."""
        if not is_inexact(ours):
            return None
        if any(error_overall(ours, theirs) <= self.tolerance for theirs in self._near(ours, ours.shape)):
            return False
        # The file may have it in another layout, such as channels-last.
        others = [x for x in self._near(ours, ours.numel()) if x.shape != ours.shape]
        in_order = _sorted(ours) if others else ours
        if any(error_overall(in_order, _sorted(theirs)) <= self.tolerance for theirs in others):
            return False
        return True if ours.shape in self.groups else None

    def _near(self, ours: torch.Tensor, key: torch.Size | int) -> list[torch.Tensor]:
        group, statistic = self.groups.get(key, []), _statistic(ours)
        at = bisect(group, statistic, key=lambda entry: entry[0])
        near = group[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        return [value for _, value in sorted(near, key=lambda entry: abs(entry[0] - statistic))]


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.abs() if tensor.is_complex() else tensor).double()


def _sorted(tensor: torch.Tensor) -> torch.Tensor:
    return _real(tensor).flatten().sort().values


def _statistic(tensor: torch.Tensor) -> float:
    """It is the same in any layout, and tells a tensor from its negative."""
    values = _real(tensor).nan_to_num(0, 0, 0)
    return float((values + 2 * values.abs()).sum())
