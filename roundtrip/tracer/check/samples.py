"""Inputs other than the example: fresh values, and other sizes of the dynamic axes."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, TypeVar

import torch

Axis = TypeVar("Axis", bound=Hashable)
# What to try, in order. Each is likelier than the one before to suit a model that is choosy about its inputs.
Values = Literal["fresh", "example", "ones", "zeros"]
VALUES: tuple[Values, ...] = ("fresh", "example", "ones", "zeros")

# From this size on, smaller sizes are tried first, since they are quicker.
_LARGE = 8
_MOST_SINGLE_AXES = 4


def sample(
    example: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    values: Values,
    generator: torch.Generator,
) -> torch.Tensor:
    """A tensor on the CPU. Fresh integers and masks have the example's values, in another order."""
    is_float = dtype.is_floating_point or dtype.is_complex
    if example is None or example.is_meta or not example.numel() or example.ndim != len(shape):
        example = None
    if values in ("ones", "zeros") or (example is None and not is_float):
        filler = torch.zeros if values == "zeros" else torch.ones
        return torch.rand(shape, generator=generator).to(dtype) if is_float else filler(shape, dtype=dtype)
    if example is None:
        draw = torch.randn if values == "fresh" else torch.rand
        return draw(shape, generator=generator).to(dtype)
    example = example.detach().cpu()
    if values == "fresh" and is_float and not _is_mask(example):
        return _drawn_like(example.real.float(), shape, generator).to(dtype)
    for axis, size in enumerate(shape):
        # Stretching keeps what order there is, as in a padding mask.
        places = torch.arange(size) * example.shape[axis] // max(size, 1)
        example = torch.stack([example.select(axis, at) for at in places.tolist()], axis) if size else example
    if values == "fresh" and example.ndim:
        is_ids = not is_float and example.ndim > 1 and bool(example.long().max() > 1)
        rows = example.unbind()[::-1]
        example = torch.stack([row.long().roll(1, -1).to(row.dtype) if is_ids else row for row in rows])
    return example.to(dtype, copy=True)


def _is_mask(example: torch.Tensor) -> bool:
    """Whether the exact values matter, as in a mask or in labels."""
    values = example.real.float()
    return not bool(values.isfinite().all()) or bool(
        (values == values.round()).all() and values.min() < values.max()
    )


def _drawn_like(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    lowest, highest = float(example.min()), float(example.max())
    lowest, highest = (lowest, highest) if lowest < highest else sorted((lowest / 2, lowest or 1))
    return torch.rand(shape, generator=generator) * (highest - lowest) + lowest


def other_sizes(sizes: dict[Axis, int]) -> Iterator[dict[Axis, int]]:
    """Changes to try: of all axes at once, and then of single ones. Multiples suit models that need those."""
    first = next(iter(sizes), None)
    # Odd for even and even for odd, and apart from each other.
    steps = {axis: 1 + 2 * (at % 2) for at, axis in enumerate(sizes)}
    yield {axis: (n // 8 * 2 + n % 2 if n >= _LARGE else n) + steps[axis] for axis, n in sizes.items()}
    yield {
        axis: _multiple(n) if n >= _LARGE else n + 1 if axis == first else 2 * n for axis, n in sizes.items()
    }
    for axis, n in list(sizes.items())[:_MOST_SINGLE_AXES]:
        yield {axis: _multiple(n) if n >= _LARGE else n + 1}


def _multiple(size: int) -> int:
    """A smaller size that the same powers of two divide, up to 32, or else twice the size."""
    step = min(size & -size, 32)
    return size // 2 // step * step or 2 * size


def sizes_of_one(sizes: dict[Axis, int]) -> Iterator[dict[Axis, int]]:
    axes = [axis for axis, n in sizes.items() if n != 1]
    yield dict.fromkeys(axes, 1)
    yield from ({axis: 1} for axis in axes[:_MOST_SINGLE_AXES])
