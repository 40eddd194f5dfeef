"""Where numbers have to be compared, every side gives a costly layer the same input. It is computed once."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

_COSTLY = re.compile(r"linear|conv(_transpose)?[123]d")
# With fewer weights, a layer is about as quick to compute as to copy.
_FEWEST_WEIGHTS = 1 << 16
_MOST_BYTES = 1 << 28


class _Copied(torch.autograd.Function):
    """A copy that requires a gradient if the real result would."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *given: torch.Tensor) -> torch.Tensor:
        return result.clone()


def is_costly(name: str, tensors: list[torch.Tensor]) -> bool:
    return bool(_COSTLY.fullmatch(name)) and len(tensors) > 1 and tensors[1].numel() >= _FEWEST_WEIGHTS


class LayerResults:
    """For runs with no backward pass."""

    def __init__(self) -> None:
        self._known: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        self._bytes = 0

    def result(self, call: Any, tensors: list[torch.Tensor], compute: Callable[[], torch.Tensor]) -> Any:
        """`call` stands for all that decides the result, apart from the input: the first of the tensors."""
        x = tensors[0].detach()
        if x.is_meta or x.is_nested or x.layout != torch.strided:
            return compute()
        known = self._known[call, x.dtype, x.device, x.shape, x.stride()]
        for earlier, result in known:
            if torch.equal(earlier, x):
                return _Copied.apply(result, *tensors)
        result = compute()
        if self._bytes + (size := x.nbytes + result.nbytes) <= _MOST_BYTES:
            self._bytes += size
            known.append((x.clone(), result.detach().clone()))
        return result
