"""Support for uint16, uint32 and uint64, which torch stores but has few kernels for, by way of int64."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from roundtrip.importers.operators.common import whole
from roundtrip.importers.registry import Function

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(2**63)


@whole
def _as_int64(x: Tensor) -> Tensor:
    # Traced, the detour would end up in saved files.
    return x.long()


def signed(x: Tensor) -> Tensor:
    """The same numbers, modulo 2**64, in a type that torch computes with."""
    return _as_int64(x) if x.dtype in WIDE_UNSIGNED else x


def ordered(x: Tensor) -> Tensor:
    """Numbers in the same order, in a type that torch compares."""
    return _as_int64(x) ^ _SIGN_BIT if x.dtype == torch.uint64 else signed(x)


def wrapping(rule: Function) -> Function:
    """Extend to these types a rule that only moves values, or that is right modulo 2**64."""
    return _extended(rule, signed, lambda x, dtype: x.to(dtype))


def selecting(rule: Function) -> Function:
    """Extend to these types a rule whose first result is picked from its inputs by their order."""
    return _extended(
        rule, ordered, lambda x, dtype: (x ^ _SIGN_BIT if dtype == torch.uint64 else x).to(dtype)
    )


def _extended(
    rule: Function, enter: Callable[[Tensor], Tensor], leave: Callable[[Tensor, torch.dtype], Tensor]
) -> Function:
    @wraps(rule)
    def extended(*inputs: Any, **attributes: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype not in WIDE_UNSIGNED:
            return rule(*inputs, **attributes)
        result = rule(*[enter(x) if getattr(x, "dtype", None) == dtype else x for x in inputs], **attributes)
        return (leave(result[0], dtype), *result[1:]) if type(result) is tuple else leave(result, dtype)

    return cast(Function, extended)


def shift_right_64(x: Tensor, by: Tensor) -> Tensor:
    """For uint64 held in int64, whose own shift would copy the top bit."""
    return torch.where(by == 0, x, _halved(x) >> (by - 1))


def divide_64(a: Tensor, b: Tensor) -> Tensor:
    """For uint64 held in int64. Dividing half of `a` avoids the top bit, and is at most one short."""
    estimate = torch.where(b < 0, 0, _halved(a) // b * 2)
    return estimate + ((a - estimate * b) ^ _SIGN_BIT >= b ^ _SIGN_BIT)


def _halved(x: Tensor) -> Tensor:
    return (x >> 1) & ~_SIGN_BIT
