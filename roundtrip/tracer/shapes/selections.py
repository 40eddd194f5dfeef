"""The result shapes of calls that pick elements, many of which depend on the data."""

from typing import Any

import torch

from roundtrip.tracer.shapes.registry import Meta, NamedResults, Shaper, both, dim_of, shapes


@shapes("torch.ops.torchvision.nms")
def nms(s: Shaper, boxes: Meta, scores: Meta, iou_threshold: float) -> Meta | None:
    return Meta(torch.int64, (s.unknown(),)) if s.match(boxes.shape[0], scores.shape[0]) else None


@shapes("torch.ops.torchvision.roi_align")
def roi_align(s: Shaper, x: Meta, boxes: Meta, scale: float, height: Any, width: Any, *_: Any) -> Meta:
    s.one_dtype(x, boxes)
    return Meta(x.dtype, (boxes.shape[0], x.shape[1], dim_of(height), dim_of(width)))


@shapes(*both("nonzero"))
def nonzero(s: Shaper, x: Meta, as_tuple: bool = False) -> Any:
    count = s.unknown()
    if as_tuple:
        return (Meta(torch.int64, (count,)),) * max(len(x.shape), 1)
    return Meta(torch.int64, (count, len(x.shape)))


@shapes(*both("unique unique_consecutive"))
def unique(s: Shaper, x: Meta, *, dim: int | None = None, **options: Any) -> Any:
    """The fake kernels mistake a negative `dim`."""
    if dim is None:
        return None
    axis, count = range(len(x.shape))[dim], s.unknown()
    values = x.resized(axis, count)
    lengths = {"return_inverse": x.shape[axis], "return_counts": count}
    others = [Meta(torch.int64, (length,)) for name, length in lengths.items() if options.get(name)]
    return (values, *others) if others else values


def masked(s: Shaper, x: Meta, mask: Meta) -> Meta | None:
    fits = 0 < len(mask.shape) <= len(x.shape) and all(map(s.match, x.shape, mask.shape))
    return Meta(x.dtype, (s.unknown(), *x.shape[len(mask.shape) :])) if fits else None


@shapes(*both("topk"))
def topk(s: Shaper, x: Meta, k: Any, dim: int = -1, *_: Any, **__: Any) -> NamedResults | None:
    axis, count = range(len(x.shape))[dim], dim_of(k)
    if type(count) is Meta or (s.hint(x.shape[axis] - count) or 0) < 0:
        return None
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return NamedResults(torch.return_types.topk, [Meta(x.dtype, shape), Meta(torch.int64, shape)])
