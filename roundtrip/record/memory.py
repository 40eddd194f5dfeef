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
    """Those of a layout such as channels-last. Kernels choose by them, and so round differently."""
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
        outer = names[0]
        for name in names[1:]:
            if spans[name][0] >= spans[outer][1]:
                outer = name
            elif (
                spans[name][1] <= spans[outer][1]
                and is_dense(tensors[outer])
                and tensors[name].dtype == tensors[outer].dtype
            ):
                inside[name] = outer
            elif is_dense(tensors[outer]) or is_dense(tensors[name]):
                raise ExportError(
                    f"cannot save `{name}`: it shares part of its memory with `{outer}`, and neither holds the "
                    "other. Make both views of one parameter in `forward`, or `clone` one."
                )
    return inside


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
