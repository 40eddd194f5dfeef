"""A stand-in for `torch.Size`, for code that calls its `numel`, which takes only plain numbers."""

import math
from typing import Any

import torch

from roundtrip.tracer.introspection.frames import own_frame
from roundtrip.tracer.proxy import TracedInt


class TracedSize(tuple[Any, ...]):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return TracedSize(found) if type(at) is slice else found

    def __add__(self, other: Any) -> Any:
        return TracedSize((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return TracedSize((*other, *self)) if isinstance(other, tuple) else NotImplemented


def size_tuple(sizes: Any) -> Any:
    """A real `torch.Size`, unless an earlier trace has seen the running code need a plain number of one."""
    sizes = tuple(sizes)
    traced = next((size for size in sizes if type(size) is TracedInt), None)
    if traced is not None and own_frame().f_code in traced.tracer.sizes.plan.counts_elements:
        return TracedSize(sizes)
    return torch.Size(sizes)
