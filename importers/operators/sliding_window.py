"""The geometry that convolutions and pools share: a window that slides over the spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.common import expect

Ints = list[int] | None


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, kernel: Sequence[int], pads: Ints, strides: Ints, dilations: Ints) -> "Window":
        rank = len(kernel)
        pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
        if not len(pads) == 2 * len(strides) == 2 * len(dilations) == 2 * rank:
            raise UnsupportedError(f"its pads, strides and dilations do not fit a kernel with {rank} axes.")
        return cls([int(size) for size in kernel], strides, dilations, pads[:rank], pads[rank:])

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations)]

    @property
    def is_even(self) -> bool:
        """Whether both sides are known to have the same padding, whatever the input's size."""
        return all(type(size) is int for size in self.before + self.after) and self.before == self.after

    def auto_padded(self, x: Tensor, auto_pad: str) -> "Window":
        if not is_same(auto_pad):
            return self if auto_pad == "NOTSET" else self.sharing([0] * self.rank, auto_pad)
        axes = enumerate(zip(self.spans, self.strides), 2)
        totals = [same_padding(1 if 1 in pair else x.shape[axis], *pair) for axis, pair in axes]
        return self.sharing(totals, auto_pad)

    def sharing(self, totals: list[int], auto_pad: str) -> "Window":
        """With each axis's total padding split between its sides."""
        before, after = split_padding(totals, extra_first=auto_pad != "SAME_UPPER")
        return replace(self, before=before, after=after)

    def rounded_up(self, x: Tensor) -> "Window":
        """With the end padded so that rounding down takes the places that `ceil_mode` takes."""
        sizes = x.shape[2:]
        counts = list(map(_ceil_count, sizes, self.spans, self.strides, self.before, self.after))
        axes = zip(counts, self.strides, self.spans, sizes, self.before)
        ends = [(count - 1) * stride + span - size - before for count, stride, span, size, before in axes]
        return replace(self, after=ends)

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        return pad_sides(x, self.before, self.after, value)

    def patches(self, padded: Tensor) -> Tensor:
        """A view of what the window sees at each place: (batch, channels, *places, *kernel)."""
        for axis, (span, stride, dilation) in enumerate(zip(self.spans, self.strides, self.dilations), 2):
            padded = padded.unfold(axis, span, stride)
            padded = padded[..., ::dilation] if dilation > 1 else padded
        return padded


def _ceil_count(size: int, span: int, stride: int, before: int, after: int) -> int:
    """The number of windows with `ceil_mode`, which never adds one that starts beyond the input."""
    last = (size + before + after - span + (stride - 1)) // stride
    return last + (last * stride < size + before)


def is_same(auto_pad: str) -> bool:
    expect("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    return auto_pad.startswith("SAME")


def expect_window(kernel: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> None:
    """For a rule that has other work to do before it comes to its window."""
    is_same(auto_pad)
    Window.of(kernel, pads, strides, dilations)


def same_padding(size: int, span: int, stride: int) -> Any:
    """What SAME adds to an axis, on both sides together."""
    total = span - 1 if 1 in (span, stride) else -size % stride + (span - stride)
    return total if span >= stride else torch.sym_max(total, 0)


def split_padding(totals: list[int], extra_first: bool) -> tuple[list[int], list[int]]:
    """What goes before each axis, and what after."""
    less, more = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    return (more, less) if extra_first else (less, more)


def pad_sides(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes. A negative size crops."""
    sizes = [size for pair in reversed(list(zip(before, after))) for size in pair]
    if all(type(size) is int and size == 0 for size in sizes):
        return x
    return F.pad(x, sizes, value=value) if value else F.pad(x, sizes)


def for_rank(name: str, rank: int) -> Any:
    """`F.conv2d` for "conv" and 2."""
    expect("the number of spatial axes", rank, (1, 2, 3))
    return getattr(F, f"{name}{rank}d")


def compact(values: Sequence[float]) -> float | tuple[float, ...]:
    """One number if all axes have the same."""
    return values[0] if len(set(values)) == 1 else tuple(values)


def unusual(**settings: Any) -> dict[str, Any]:
    """The keywords of a convolution or pool that differ from torch's defaults, as a person writes them."""
    defaults = {"stride": 1, "dilation": 1, "groups": 1, "count_include_pad": True}
    written = {name: compact(value) if type(value) is list else value for name, value in settings.items()}
    return {name: value for name, value in written.items() if value != defaults.get(name, 0)}


def channels_first(x: Tensor, channels_last: int) -> Tensor:
    return x.movedim(-1, 1) if channels_last else x


def channels_back(x: Tensor, channels_last: int) -> Tensor:
    return x.movedim(1, -1) if channels_last else x
