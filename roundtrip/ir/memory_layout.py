"""How a model's tensors lie in memory: their strides, and which of them overlap."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from roundtrip.errors import ExportError


def memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(memory_order(tensor.stride())).is_contiguous()


def unusual_strides(tensor: torch.Tensor) -> list[int] | None:
    """The strides of a layout such as channels-last. They select the kernel, and so affect rounding."""
    usual, step = [], 1
    for size in reversed(tensor.shape):
        usual.append(step)
        step *= max(size, 1)
    strides = list(tensor.stride())
    return strides if strides != usual[::-1] and tensor.numel() and is_dense(tensor) else None


def overlaps(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """For each tensor that lies inside another's memory, that one's name."""
    groups: dict[tuple[torch.device, int], list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.is_meta:
            groups[tensor.device, tensor.untyped_storage().data_ptr()].append(name)
    inside = {}
    for names in groups.values():
        spans = {name: _span(tensors[name]) for name in names}
        names.sort(key=lambda name: (spans[name][0], -spans[name][1], not is_dense(tensors[name])))
        # Those that lie inside no other, and reach as far as the next one's start.
        outers: list[str] = []
        for name in names:
            outers = [outer for outer in outers if spans[outer][1] > spans[name][0]]
            if holders := [outer for outer in outers if _holds(tensors[outer], tensors[name])]:
                inside[name] = holders[0]
                continue
            for outer in (outer for outer in outers if _touch(tensors[outer], tensors[name])):
                raise ExportError(
                    f"cannot save `{name}`: it shares part of its memory with `{outer}`, and neither holds "
                    "the other. Make both views of one parameter in `forward`, or `clone` one."
                )
            outers.append(name)
    return inside


def _holds(outer: torch.Tensor, inner: torch.Tensor) -> bool:
    """Given that `outer` starts no later."""
    alike = (outer.dtype, outer.is_conj()) == (inner.dtype, inner.is_conj())
    return alike and is_dense(outer) and _span(inner)[1] <= _span(outer)[1]


def _touch(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they have a byte in common. A matrix's columns interleave, and have none."""
    start = first.data_ptr()
    marks = torch.zeros(max(_span(first)[1], _span(second)[1]) - start, dtype=torch.bool, device="cpu")

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided([*tensor.shape, size], [*strides, 1], tensor.data_ptr() - start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor with its parts on a last axis, as nodes read it. Any other is returned as it is."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor
