"""How far apart two results are, and whether rounding explains it.

No one tolerance suits every model: a norm over near-equal values magnifies rounding a hundredfold, and a
threshold turns it into a jump. So `verify` and the test harness hold a result that misses its tolerance
against how far the model's own result moves when the values inside it are nudged.
"""

from collections.abc import Iterable, Iterator

import torch

# By dtype: the tolerance for users' models, and the stricter one for the small models of the harness.
_TOLERANCES = {torch.float16: (1e-2, 4e-3), torch.bfloat16: (5e-2, 3e-2)}
_TOLERANCE = (1e-4, 2e-5)
_MASKED = 1e8
# onnxruntime's sigmoid, tanh and erf are right to this much of 1, however small their result is.
_SMALLEST_SCALE = 5e-3


def default_tolerance(dtypes: Iterable[torch.dtype], strict: bool = False) -> float:
    """That of the coarsest type."""
    return max(_TOLERANCES.get(dtype, _TOLERANCE) for dtype in (*dtypes, torch.float32))[strict]


def nudge(x: torch.Tensor, size: float, generator: torch.Generator, uniform: bool = False) -> torch.Tensor:
    """Move each value up or down by a relative `size`, or by its dtype's last place if that is coarser.

    With `uniform`, each moves by a random part of that, whole numbers included.
    """
    if not is_inexact(x) or x.itemsize == 1:
        return x
    if uniform:
        steps = torch.rand(x.shape, generator=generator, dtype=torch.float64).to(x.device) * 2 - 1
    else:
        steps = torch.randint(2, x.shape, generator=generator).to(x.device) * 2 - 1
        # A whole number was not rounded. It may be an id or a size, which a nudge would make another.
        steps *= x.is_complex() or x != x.round()
    return (x + x * steps * max(size, torch.finfo(x.dtype).eps)).to(x.dtype)


def beyond_rounding(errors: dict[int, float], noises: Iterator[list[float]], margin: int) -> dict[int, float]:
    """The outputs whose error passes `margin` times their noise in every nudged run, with the largest noise.

    `noises` gives how far each output moved in one run after another. Only the runs that are needed are made.
    """
    left = dict.fromkeys(errors, 0.0)
    while left and (noise := next(noises, None)):
        left = {at: max(most, noise[at]) if at < len(noise) else most for at, most in left.items()}
        left = {at: most for at, most in left.items() if errors[at] > margin * most}
    return left


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def largest_difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """NaN equals itself, and is infinitely far from all else."""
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


def scale_of(tensor: torch.Tensor) -> float:
    """The largest magnitude, or 1 if that is smaller. Masked scores, near the dtype's limit, do not count."""
    sizes = _sizes(tensor)
    return max(_largest(sizes[sizes < torch.finfo(tensor.dtype).max / 2]), 1)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _sizes(tensor: torch.Tensor) -> torch.Tensor:
    return _wide(tensor).abs().nan_to_num(0, 0)


def _gaps(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    a, b = _wide(ours), _wide(theirs)
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0
