"""`[x] * size` on its way to `torch.cat` or `torch.stack`, which then become a `repeat`."""

from collections.abc import Callable
from typing import Any

import torch

from roundtrip.tracer.introspection.frames import own_frame
from roundtrip.tracer.proxy import TracedInt

JOINS = ("cat", "concat", "concatenate", "stack")


class Repeated(list[torch.Tensor]):
    """It is as long as in the example, so any other use of it fixes that length."""

    def __init__(self, tensor: torch.Tensor, times: Any) -> None:
        super().__init__([tensor] * times.node.hint)
        self.tensor, self.times, self.is_fixed = tensor, times, False

    def joined(self, is_stack: bool, dim: int = 0, axis: int | None = None) -> torch.Tensor:
        at = dim if axis is None else axis
        x = self.tensor.unsqueeze(at) if is_stack else self.tensor
        counts: list[Any] = [1] * x.ndim
        counts[at] = self.times
        return x.repeat(counts)


def repeated(a: Any, b: Any) -> Any:
    """The product of a size and something that is no number."""
    items, times = (b, a) if type(a) is TracedInt else (a, b)
    is_single = type(items) is list and len(items) == 1 and isinstance(items[0], torch.Tensor)
    if not is_single or type(times) is not TracedInt or set(own_frame().f_code.co_names).isdisjoint(JOINS):
        return NotImplemented
    return (
        Repeated(items[0], times) if (times.tracer.sizes.hint(times.value.expr) or 0) > 0 else NotImplemented
    )


def _fixing(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Repeated, *args: Any, **kwargs: Any) -> Any:
        self.is_fixed = True
        self.times.tracer.numbers.force(self.times)
        return method(self, *args, **kwargs)

    return call


for _name, _method in vars(list).items():
    if callable(_method) and _name not in ("__new__", "__init__", "__getattribute__", "__class_getitem__"):
        setattr(Repeated, _name, _fixing(_method))
Repeated.__radd__ = _fixing(lambda self, other: other + [*self])  # type: ignore[attr-defined]
