"""Where transformers has several ways to compute the same thing, take the one that suits any size."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from roundtrip import _torch
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import redirect


def _grouped_product(_: Any, input: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> Any:
    """Where the library would call an operator of its own, which a loaded model lacks."""
    return _torch.grouped_mm(input.to(weight.dtype), weight, offs=offs)


def _in_one_chunk(original: Callable[..., Any], rows: torch.Tensor, weights: torch.Tensor, *_: Any) -> Any:
    """The library sums many tokens in chunks, to save memory. Each token's sum is the same either way."""
    return (rows * weights[..., None]).sum(1).to(rows.dtype)


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_product,
    "_weighted_sum": _in_one_chunk,
}


def _with_one_kernel(tracer: Tracer) -> None:
    home = sys.modules.get("transformers.integrations.moe")
    for name, substitute in _SUBSTITUTES.items():
        if original := getattr(home, name, None):
            redirect(home, name, partial(substitute, original))


def _without_caches(tracer: Tracer) -> None:
    """Position tables are cached by their sizes, unless this one file believes that it is being compiled."""
    home = sys.modules.get("transformers.pytorch_utils")
    if hasattr(home, "is_torchdynamo_compiling"):
        redirect(home, "is_torchdynamo_compiling", lambda: True)


EXTRA_PATCHES.extend([_with_one_kernel, _without_caches])
