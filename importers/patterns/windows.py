"""The window attributes of a Conv or pool node, checked against what torch's layers can express."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.frontend.queries import Dim
from roundtrip.importers.operators.sliding_window import same_padding, split_padding
from roundtrip.importers.patterns.registry import Rule, require

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class WindowAttributes:
    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    # All starts, then all ends. None where they follow from the input's size.
    pads: Sizes | None
    extra_first: bool = False

    @classmethod
    def of(cls, given: dict[str, Any], kernel: Sizes, sizes: tuple[Dim, ...]) -> "WindowAttributes":
        """`sizes` are those of the input's spatial axes, as far as they are known."""
        count, mode = len(kernel), given.get("auto_pad", "NOTSET")
        stride, dilation = (given.get(name) or (1,) * count for name in ("strides", "dilations"))
        pads = given.get("pads") or (0,) * 2 * count
        require(1 <= count <= 3 and given.get("kernel_shape", kernel) == kernel, "torch has no such kernel")
        require(len(stride) == len(dilation) == count == len(pads) / 2, "the attributes disagree")
        require(min(*kernel, *stride, *dilation) > 0 and min(pads) >= 0, "an attribute is out of range")
        require(mode == "NOTSET" or not any(pads), "it is padded in two ways")
        if mode in ("NOTSET", "VALID"):
            return cls(kernel, stride, dilation, pads)
        require(mode in ("SAME_UPPER", "SAME_LOWER"), "the padding is of no known kind")
        window = cls(kernel, stride, dilation, None, mode == "SAME_LOWER")
        require(all(span >= step or span == 1 for span, step in zip(window.spans, stride)), "it skips inputs")
        known = [
            1 if 1 in (span, step) else size
            for size, span, step in zip(sizes or [None] * count, window.spans, stride)
        ]
        fixed = all(isinstance(size, int) for size in known)
        return cls(kernel, stride, dilation, window.pads_for(known)) if fixed else window

    @property
    def spans(self) -> Sizes:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation))

    @property
    def padding(self) -> Sizes | None:
        """The padding as a torch layer takes it, if it is the same at both ends."""
        count = len(self.kernel)
        return self.pads[:count] if self.pads and self.pads[:count] == self.pads[count:] else None

    def pads_for(self, sizes: Any) -> Sizes:
        totals = list(map(same_padding, sizes, self.spans, self.stride))
        before, after = split_padding(totals, self.extra_first)
        return (*before, *after)

    def padded(self, layer: Callable[[Tensor], Any], fill: float | None = None) -> Rule:
        """A rule that pads the input, and then calls a layer that does not."""

        def rule(x: Tensor) -> Any:
            count = len(self.kernel)
            pads = self.pads or self.pads_for([x.size(2 + axis) for axis in range(count)])
            last_first = [pads[axis + end] for axis in reversed(range(count)) for end in (0, count)]
            return layer(F.pad(x, last_first) if fill is None else F.pad(x, last_first, value=fill))

        return rule
