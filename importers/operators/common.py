"""Helpers for rules: rejecting unsupported settings, casting only when needed, and opting out of tracing."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from roundtrip.errors import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
HALVES = (torch.float16, torch.bfloat16)


def whole(function: Function) -> Function:
    """Keep a function from being traced: a rule that uses it is one call, and saves as its own node."""
    return cast(Function, wrap_torch_function(lambda *inputs, **attributes: inputs)(function))


def expect(name: str, value: object, handled: Collection[object]) -> None:
    if value not in handled:
        raise UnsupportedError(f"{name} is {value!r}, and must be one of {', '.join(map(repr, handled))}.")


def absent(**inputs: object) -> None:
    """Refuse the inputs and attributes that are given, out of those that a rule does not handle."""
    if given := [name for name, value in inputs.items() if value is not None]:
        raise UnsupportedError(
            f"its rule does not handle {', '.join(given)}. Register one that does with `roundtrip.imports`."
        )


def as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def widened(x: Tensor) -> Tensor:
    """In float32 at least, for sums that overflow a narrower type and for kernels that lack it."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of that rank."""
    trailing = rank - 1 - axis % rank
    return values.reshape(-1, *[1] * trailing) if trailing else values
