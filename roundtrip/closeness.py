"""How far apart two results are, and how far they may be."""

from collections.abc import Iterable

import torch

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4
_MASKED = 1e8
# onnxruntime's sigmoid, tanh and erf are right to this much of 1, however small their result is.
_SMALLEST_SCALE = 5e-3


def default_tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """That of the coarsest type."""
    return max((_TOLERANCES.get(dtype, _TOLERANCE) for dtype in dtypes), default=_TOLERANCE)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def largest_difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return _largest(_gaps(ours, theirs))


def error_by_value(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest difference, each relative to its own value, so that large values do not hide small ones.

    Values near zero are held to 1, or to the largest value if that is smaller.
    """
    sizes = _sizes(ours)
    return _largest(_gaps(ours, theirs) / sizes.clamp(min=min(max(_largest(sizes), _SMALLEST_SCALE), 1)))


def error_overall(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest difference, relative to the largest value, or to 1 if that is smaller."""
    return largest_difference(ours, theirs) / max(_largest(_sizes(ours)), 1)


def error_of_largest(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest difference, relative to the largest value, unless that stands for infinity in a mask."""
    sizes = _sizes(ours)
    return largest_difference(ours, theirs) / max(_largest(sizes[sizes < _MASKED]), _SMALLEST_SCALE)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _sizes(tensor: torch.Tensor) -> torch.Tensor:
    return _wide(tensor).abs().nan_to_num(0, 0)


def _gaps(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    a, b = _wide(ours), _wide(theirs)
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0
