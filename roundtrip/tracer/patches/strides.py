"""Code that computes with strides. Those of a tensor that fills its memory follow from its sizes."""

from functools import partial
from typing import Any

import torch

from roundtrip.ir.memory_layout import memory_order
from roundtrip.tracer.patches.sizes_in_tensors import as_numbers
from roundtrip.tracer.tensor_queries import handles, size
from roundtrip.tracer.tracer import EXTENSIONS, Tracer


def _dense_order(layout: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory, if the tensor is all of that memory."""
    order = [*range(layout.ndim)] if layout.is_contiguous() else memory_order(layout.stride())
    is_whole = layout.untyped_storage().nbytes() == layout.nbytes
    return order if is_whole and layout.permute(order).is_contiguous() else None


@handles("stride storage_offset")
def strides(tracer: Tracer, function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    layout, shape = tracer.history.layout(tracer.tree(x)), tracer.sized(x).shape or ()
    order = _dense_order(layout)
    if order is None:
        tracer.specialise(shape, "reads strides")
    if order is None or function.__name__ != "stride" or not any(map(tracer.sizes.axes_of, shape)):
        return function(layout, *args, **kwargs)
    steps: list[Any] = [1] * len(order)
    for inner, outer in zip(order[::-1], order[-2::-1]):
        steps[outer] = steps[inner] * size(tracer, function, x, inner)
    axis = args[0] if args else kwargs.get("dim")
    return tuple(steps) if axis is None else steps[axis]


def _as_strided(function: Any, tracer: Tracer, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if (order := _dense_order(tracer.history.layout(value := tracer.tree(x)))) is None:
        raise tracer.refusal(
            "it calls `as_strided` on a sliced or expanded tensor. ONNX cannot say how that lies in memory",
            "Use `unfold`, or give it a contiguous `clone` and that tensor's strides.",
        )
    # The call reads the memory, which this shows in order, however the tensor lies at other sizes.
    if order != sorted(order):
        x = tracer.call(torch.Tensor.permute, (x, tuple(order)), {})
    if not (value.step and value.step.target == "Tensor.contiguous" and order == sorted(order)):
        x = tracer.call(torch.Tensor.contiguous, (x,), {})
    return tracer.call(function, (x, *as_numbers(tracer, args)), as_numbers(tracer, kwargs))


EXTENSIONS.update({f: partial(_as_strided, f) for f in (torch.as_strided, torch.Tensor.as_strided)})
