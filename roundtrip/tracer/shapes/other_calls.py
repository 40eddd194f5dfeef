"""The result shapes of rarer calls whose fake kernels specialise a size, need data, or take seconds."""

from functools import partial
from typing import Any

import torch

from roundtrip.tracer.shapes.common_layers import avg_pool
from roundtrip.tracer.shapes.other_layers import interpolate
from roundtrip.tracer.shapes.registry import Meta, Shaper, both, dim_of, per_axis, shapes


@shapes("torch.linspace", "torch.logspace")
def evenly_spaced(s: Shaper, start: Any, end: Any, steps: Any, *base: Any, **options: Any) -> Meta | None:
    is_real = not any(isinstance(item, complex) for item in (start, end))
    return Meta(options.get("dtype") or torch.get_default_dtype(), (dim_of(steps),)) if is_real else None


@shapes("Tensor.new_tensor")
def new_tensor(
    s: Shaper, x: Meta, data: Any, dtype: torch.dtype | None = None, **options: Any
) -> Meta | None:
    shape = []
    while isinstance(data, list | tuple):
        shape.append(len(data))
        data = data[0]
    return Meta(dtype or x.dtype, tuple(shape)) if dim_of(data) is not data else None


@shapes(*both("take_along_dim"))
def take_along_dim(s: Shaper, x: Meta, indices: Meta, dim: int) -> Meta | None:
    axis = range(len(x.shape))[dim]
    shape = s.broadcast((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    return Meta(x.dtype, shape) if shape and len(x.shape) == len(indices.shape) else None


@shapes(*both("scatter scatter_add scatter_reduce"))
def scatter(s: Shaper, x: Meta, dim: int, index: Meta, src: Any = None, *_: Any, **settings: Any) -> Any:
    """The source may be larger than the index, which the fake kernels do not all allow."""
    fits = type(src) is Meta and src.dtype == x.dtype and not index.dtype.is_floating_point
    fits = fits and src.shape is not None and len(x.shape) == len(index.shape) == len(src.shape)
    if not fits or any((s.hint(a - b) or 0) < 0 for a, b in zip(src.shape, index.shape)):
        return None
    others = (axis for axis in range(len(x.shape)) if axis != range(len(x.shape))[dim])
    is_inside = all((s.hint(x.shape[axis] - index.shape[axis]) or 0) >= 0 for axis in others)
    return Meta(x.dtype, x.shape) if is_inside else None


@shapes(*both("histc"))
def histc(s: Shaper, x: Meta, bins: Any = 100, min: Any = 0, max: Any = 0) -> Meta:
    return Meta(x.dtype, (dim_of(bins),))


@shapes("torch._grouped_mm")
def grouped_mm(s: Shaper, a: Meta, b: Meta, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The fake kernel takes only bfloat16, and asks about strides."""
    s.one_dtype(a, b)
    counts = [x.shape[0] for x in (a, b) if len(x.shape) == 3] + ([offs.shape[0]] if offs else [])
    if not s.match(a.shape[-1], b.shape[-2]) or not all(s.match(counts[0], n) for n in counts):
        return None
    # The number of groups is fixed, since each has a node.
    if offs and not s.match(counts[0], s.hint(counts[0])):
        return None
    groups = counts[:1] if len(a.shape) == len(b.shape) else []
    return Meta(out_dtype or a.dtype, (*groups, a.shape[-2], b.shape[-1]))


@shapes(*both("kron"))
def kron(s: Shaper, a: Meta, b: Meta) -> Meta | None:
    rank = max(len(a.shape), len(b.shape))
    first, second = ((1,) * (rank - len(x.shape)) + x.shape for x in (a, b))
    return Meta(a.dtype, tuple(m * n for m, n in zip(first, second))) if a.dtype == b.dtype else None


@shapes(*both("inverse"), "torch.linalg.inv")
def inverse(s: Shaper, x: Meta) -> Meta | None:
    """Elimination is spelt out for each column, so this specialises the size of the matrices."""
    if (size := s.hint(x.shape[-1])) is None or not x.dtype.is_floating_point:
        return None
    fits = s.match(x.shape[-2], size) and s.match(x.shape[-1], size)
    return Meta(x.dtype, (*x.shape[:-2], size, size)) if fits else None


@shapes("torch.linalg.solve")
def solve(s: Shaper, a: Meta, b: Meta) -> Meta | None:
    if (square := inverse(s, a)) is None or a.dtype != b.dtype:
        return None
    is_vectors = len(b.shape) == 1 or [*map(s.hint, b.shape)] == [*map(s.hint, a.shape[:-1])]
    rows = len(b.shape) - (1 if is_vectors else 2)
    batch = s.broadcast(a.shape[:-2], b.shape[:rows])
    fits = batch is not None and s.match(b.shape[rows], square.shape[-1])
    return Meta(a.dtype, (*(batch or ()), square.shape[-1], *b.shape[rows + 1 :])) if fits else None


@shapes("F.channel_shuffle", "torch.channel_shuffle")
def channel_shuffle(s: Shaper, x: Meta, groups: int) -> Meta | None:
    return Meta(x.dtype, x.shape) if len(x.shape) > 2 and (s.hint(x.shape[1]) or 0) % groups == 0 else None


@shapes("F.grid_sample")
def grid_sample(s: Shaper, x: Meta, grid: Meta, **settings: Any) -> Meta | None:
    fits = len(x.shape) == len(grid.shape) and x.dtype == grid.dtype and s.match(x.shape[0], grid.shape[0])
    fits = fits and s.match(grid.shape[-1], len(x.shape) - 2)
    return Meta(x.dtype, (*x.shape[:2], *grid.shape[1:-1])) if fits else None


@shapes("F.ctc_loss")
def ctc_loss(s: Shaper, log_probs: Meta, *args: Any, reduction: str = "mean", **settings: Any) -> Meta:
    return Meta(log_probs.dtype, log_probs.shape[1:-1] if reduction == "none" else ())


@shapes("F.multilabel_margin_loss")
def multilabel_margin_loss(
    s: Shaper, x: Meta, target: Meta, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
) -> Meta | None:
    """The fake kernel gives a single sample's loss an axis, and the real one does not."""
    if size_average is not None or reduce is not None:
        reduction = "mean" if reduce is None or reduce else "none"
    fits = len(x.shape) == len(target.shape) <= 2 and all(map(s.match, x.shape, target.shape))
    return Meta(x.dtype, x.shape[:-1] if reduction == "none" else ()) if fits else None


def fractional_pool(
    axes: int,
    s: Shaper,
    x: Meta,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Any = None,
) -> Any:
    sizes = per_axis(output_size, axes)
    if output_size is None:
        scaled = interpolate(s, Meta(x.dtype, (1, 1, *x.shape[-axes:])), scale_factor=output_ratio)
        sizes = scaled.shape[2:]
    values = Meta(x.dtype, (*x.shape[:-axes], *sizes))
    return (values, Meta(torch.int64, values.shape)) if return_indices else values


def lp_pool(
    axes: int,
    s: Shaper,
    x: Meta,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Any:
    return avg_pool(axes, s, x, kernel_size, stride, 0, ceil_mode)


for _axes in (1, 2, 3):
    shapes(f"F.lp_pool{_axes}d")(partial(lp_pool, _axes))
for _axes in (2, 3):
    shapes(f"F.fractional_max_pool{_axes}d")(partial(fractional_pool, _axes))
    shapes(f"F.fractional_max_pool{_axes}d_with_indices")(
        partial(fractional_pool, _axes, return_indices=True)
    )
