"""The result shapes of calls that rearrange, cut and join tensors."""

import math
from itertools import pairwise
from typing import Any

import sympy
import torch

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Dim
from roundtrip.tracer.shapes.indexing import basic_index
from roundtrip.tracer.shapes.registry import Meta, Shaper, both, dims_of, floor_div, shapes
from roundtrip.tracer.symbolic_sizes import plain


@shapes("Tensor.view", *both("reshape"))
def reshape(s: Shaper, x: Meta, *sizes: Any) -> Meta | None:
    if (shape := dims_of(sizes)) is None or shape.count(-1) > 1:
        return None
    total, given = math.prod(x.shape), math.prod(dim for dim in shape if dim != -1)
    if s.hint(total) is None or s.hint(given) is None:
        return Meta(x.dtype, tuple(_rest(s, total, given) if dim == -1 else dim for dim in shape), 0)
    if not s.hint(total) or not s.hint(given) or s.hint(given) < 0 or s.hint(total) % s.hint(given):
        return None
    above, below = map(plain, _quotient(total, given).as_numer_denom())
    if -1 in shape:
        shape[shape.index(-1)] = floor_div(above, below)
    elif not s.match(above, below):
        return None
    return Meta(x.dtype, tuple(shape), 0)


def _quotient(total: Dim, given: Dim) -> Any:
    """Sums that differ only by a factor cancel here. To find that out later would take sympy seconds."""
    (a, above), (b, below) = (sympy.sympify(size).as_content_primitive() for size in (total, given))
    return above / below * (a / b)


def _rest(s: Shaper, total: Dim, given: Dim) -> Dim:
    ratio = sympy.sympify(total) / given if given != 0 else sympy.nan
    return plain(ratio) if ratio.is_integer else s.unknown()


@shapes(*both("flatten"))
def flatten(s: Shaper, x: Meta, start_dim: int = 0, end_dim: int = -1) -> Meta | None:
    start, end = range(len(x.shape))[start_dim], range(len(x.shape))[end_dim] + 1
    return Meta(x.dtype, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]), 0)


@shapes(*both("permute"))
def permute(s: Shaper, x: Meta, *axes: Any) -> Meta | None:
    order = [range(len(x.shape))[axis] for axis in dims_of(axes) or ()]
    is_permutation = sorted(order) == [*range(len(x.shape))]
    return Meta(x.dtype, tuple(x.shape[i] for i in order), 0) if is_permutation else None


@shapes(*both("transpose"))
def transpose(s: Shaper, x: Meta, dim0: int, dim1: int) -> Meta:
    shape = list(x.shape)
    shape[dim0], shape[dim1] = shape[dim1], shape[dim0]
    return Meta(x.dtype, tuple(shape), 0)


@shapes(*both("unsqueeze"))
def unsqueeze(s: Shaper, x: Meta, dim: int) -> Meta:
    at = range(len(x.shape) + 1)[dim]
    return Meta(x.dtype, (*x.shape[:at], 1, *x.shape[at:]), 0)


@shapes("Tensor.expand")
def expand(s: Shaper, x: Meta, *sizes: Any) -> Meta | None:
    if (wanted := dims_of(sizes)) is None or (new := len(wanted) - len(x.shape)) < 0 or -1 in wanted[:new]:
        return None
    shape = [old if size == -1 else size for old, size in zip(x.shape, wanted[new:])]
    s.broadcasts = True
    fits = all(old == 1 or s.match(old, size) for old, size in zip(x.shape, shape))
    return Meta(x.dtype, (*wanted[:new], *shape), 0) if fits else None


@shapes(*both("split chunk unbind"))
def pieces(s: Shaper, x: Meta, *args: Any, **kwargs: Any) -> Any:
    axis = kwargs.get("dim", args[-1] if len(args) > (s.name[-6:] != "unbind") else 0)
    if s.name.endswith("split") and isinstance(args[0], tuple | list) and leaves(args[0], Meta):
        axis, lengths = range(len(x.shape))[axis], dims_of(args[:1])
        if lengths is None or not s.match(sum(lengths), x.shape[axis]):
            return None
        return tuple(x.resized(axis, n, 0) for n in lengths)
    length = s.hint(x.shape[axis])
    # The number of pieces would follow a dynamic axis, except with `chunk`.
    if leaves((args, kwargs), Meta) or length is None or ("chunk" in s.name and length is not x.shape[axis]):
        return None
    s.match(x.shape[axis], length)
    marks = [length if at == axis % len(x.shape) else 1 for at in range(len(x.shape))]
    parts = s.function(torch.empty(1).expand(marks), *args, **kwargs)
    before, after = x.shape[: axis % len(x.shape)], x.shape[axis % len(x.shape) + 1 :]
    cut = slice(len(before), len(before) + (parts[0].ndim == len(x.shape)))
    return tuple(Meta(x.dtype, (*before, *part.shape[cut], *after), 0) for part in parts)


@shapes(*both("hsplit vsplit dsplit"))
def split_along(s: Shaper, x: Meta, indices: Any) -> Any:
    axis = "vhd".index(s.name.rpartition(".")[2][0])
    # The kernel checks the rank, and that a number of sections divides the axis.
    is_plain = isinstance(indices, tuple | list) and len(x.shape) >= (2, 1, 3)[axis]
    return tensor_split(s, x, indices, min(axis, len(x.shape) - 1)) if is_plain else None


@shapes(*both("tensor_split"))
def tensor_split(s: Shaper, x: Meta, indices: Any, dim: int = 0) -> Any:
    if isinstance(indices, tuple | list):
        before = (slice(None),) * range(len(x.shape))[dim]
        parts = [basic_index(s, x, (*before, slice(*ends))) for ends in pairwise([None, *indices, None])]
        return None if None in parts else tuple(parts)
    if type(indices) is int and indices > 0:
        axis = range(len(x.shape))[dim]
        lengths = [floor_div(x.shape[axis] + indices - 1 - at, indices) for at in range(indices)]
        return tuple(x.resized(axis, n, 0) for n in lengths)
    if type(indices) is not Meta or not indices.shape or (count := s.hint(indices.shape[0])) is None:
        return None
    s.match(indices.shape[0], count)
    axis = range(len(x.shape))[dim]
    return tuple(x.resized(axis, s.unknown(), 0) for _ in range(count + 1))


@shapes("torch.cat", "torch.concat")
def cat(s: Shaper, tensors: Any, dim: int = 0) -> Meta | None:
    # torch passes over an empty vector, whatever the others' rank.
    first = next((x for x in tensors if x.shape != (0,)), tensors[0])
    tensors = [x for x in tensors if x.shape != (0,) or x.dtype != first.dtype]
    if any(x.dtype != first.dtype or len(x.shape) != len(first.shape) for x in tensors):
        return None
    shape, axis = list(first.shape), range(len(first.shape))[dim]
    shape[axis] = sum(x.shape[axis] for x in tensors)
    fits = all(s.match(shape[i], size) for x in tensors for i, size in enumerate(x.shape) if i != axis)
    return Meta(first.dtype, tuple(shape)) if fits else None


@shapes("torch.stack")
def stack(s: Shaper, tensors: Any, dim: int = 0) -> Meta | None:
    first = tensors[0]
    alike = all((x.dtype, len(x.shape)) == (first.dtype, len(first.shape)) for x in tensors)
    if not alike or not all(s.match(*pair) for x in tensors for pair in zip(first.shape, x.shape)):
        return None
    at = range(len(first.shape) + 1)[dim]
    return Meta(first.dtype, (*first.shape[:at], len(tensors), *first.shape[at:]))


@shapes("Tensor.repeat")
def repeat(s: Shaper, x: Meta, *counts: Any) -> Meta | None:
    if (times := dims_of(counts)) is None or (new := len(times) - len(x.shape)) < 0:
        return None
    return Meta(x.dtype, tuple(n * size for n, size in zip(times, (1,) * new + x.shape)))


@shapes("F.pad")
def pad(s: Shaper, x: Meta, pad: Any, mode: str = "constant", value: Any = None) -> Meta | None:
    if (widths := dims_of([pad])) is None or mode != "constant" or len(widths) % 2:
        return None
    shape = list(x.shape)
    for at in range(len(widths) // 2):
        shape[-1 - at] = plain(shape[-1 - at] + widths[2 * at] + widths[2 * at + 1])
    return Meta(x.dtype, tuple(shape)) if all((s.hint(size) or 0) >= 0 for size in shape) else None


@shapes("torch.meshgrid")
def meshgrid(s: Shaper, *vectors: Any, indexing: str | None = None) -> Any:
    found = leaves(vectors, Meta)
    if indexing != "ij" or any(len(x.shape) != 1 for x in found):
        return None
    s.one_dtype(*found)
    return tuple(Meta(x.dtype, tuple(other.shape[0] for other in found), at) for at, x in enumerate(found))
