"""The result shapes of arithmetic, reductions, casts and factories. Dtypes come from a real, tiny call."""

from typing import Any

import sympy
import torch

from roundtrip.ir.graph import leaves, map_tree
from roundtrip.tracer.shapes.registry import Meta, Shaper, both, dim_of, dims_of, shapes
from roundtrip.tracer.shapes.selections import nonzero
from roundtrip.tracer.symbolic_sizes import plain

_ELEMENTWISE = (
    "add sub mul div pow remainder eq ne lt le gt ge where masked_fill clamp clamp_min clamp_max "
    "maximum minimum abs square reciprocal logical_and logical_or logical_not "
    "clone triu tril cumsum roll flip floor ceil log2"
)
_OPERATORS = "rsub rtruediv pow rpow floordiv and or xor invert eq"


def _sample(s: Shaper, *args: Any, **kwargs: Any) -> Any:
    """The call's result on tensors of one element."""

    def tiny(leaf: Any) -> Any:
        if type(leaf) is not Meta:
            return torch.device("cpu") if type(leaf) is torch.device else leaf
        ones = torch.ones([1] * len(leaf.shape or ()), dtype=leaf.dtype, device="cpu")
        return ones.item() if leaf.shape is None else ones

    args, kwargs = map_tree(tiny, (args, kwargs))
    result = s.function(*args, **kwargs)
    return (result, 0) if args and result is args[0] else (result, None)


@shapes(*both(_ELEMENTWISE), *(f"Tensor.__{name}__" for name in _OPERATORS.split()))
def elementwise(s: Shaper, *args: Any, **kwargs: Any) -> Any:
    if s.name == "torch.where" and len(args) == 1 and not kwargs:
        return nonzero(s, args[0], as_tuple=True)
    shape: Any = ()
    for x in leaves((args, kwargs), Meta):
        if (shape := s.broadcast(shape, x.shape or ())) is None:
            return None
    return Meta(_sample(s, *args, **kwargs)[0].dtype, shape)


@shapes(*(f"Tensor.{name}" for name in ("to", "type_as", "float", "double", "half", "long", "int", "bool")))
@shapes("torch.zeros_like", "torch.ones_like", "torch.full_like")
def cast(s: Shaper, x: Meta, *args: Any, **kwargs: Any) -> Meta | None:
    if "memory_format" in kwargs or leaves((args, kwargs), str):
        return None
    result, base = _sample(s, x, *args, **kwargs)
    return Meta(result.dtype, x.shape, base)


@shapes(*both("mean sum amax amin logsumexp nansum nanmean"))
def reduction(s: Shaper, x: Meta, dim: Any = (), keepdim: bool = False) -> Meta:
    axes = {range(len(x.shape))[axis] for axis in dims_of([dim]) or range(len(x.shape))}
    shape = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdim or at not in axes]
    return Meta(_sample(s, x, dim)[0].dtype, tuple(shape))


@shapes(*both("matmul bmm mm"))
def matmul(s: Shaper, a: Meta, b: Meta) -> Meta | None:
    batch = s.broadcast(a.shape[:-2], b.shape[:-2])
    fits = batch is not None and s.match(a.shape[-1], b.shape[-2])
    return Meta(_sample(s, a, b)[0].dtype, (*(batch or ()), a.shape[-2], b.shape[-1])) if fits else None


@shapes("torch.binomial")
def binomial(s: Shaper, count: Meta, prob: Meta) -> Meta | None:
    shape = s.broadcast(count.shape, prob.shape)
    return None if shape is None else Meta(count.dtype, shape)


@shapes("torch.addmm")
def addmm(s: Shaper, bias: Meta, a: Meta, b: Meta) -> Meta | None:
    fits = bias.dtype == a.dtype == b.dtype and bias.shape == b.shape[1:] and s.match(a.shape[1], b.shape[0])
    return Meta(a.dtype, (a.shape[0], b.shape[1])) if fits else None


@shapes("torch.zeros", "torch.ones", "torch.empty", "Tensor.new_zeros", "Tensor.new_ones")
def factory(s: Shaper, *args: Any, **options: Any) -> Meta | None:
    like = args[:1] if s.name.startswith("Tensor.") else ()
    shape = dims_of(args[len(like) :])
    if shape is None or "size" in options or any((s.hint(size) or 0) < 0 for size in shape):
        return None
    return Meta(_sample(s, *like, (), **options)[0].dtype, tuple(shape))


@shapes("torch.full", "Tensor.new_full")
def full(s: Shaper, *args: Any, **options: Any) -> Meta | None:
    if "fill_value" in options or (shape := dims_of([args[-2]])) is None:
        return None
    return Meta(_sample(s, *args[:-2], (), args[-1], **options)[0].dtype, tuple(shape))


@shapes("torch.arange")
def arange(s: Shaper, *bounds: Any, **options: Any) -> Meta | None:
    if any(type(b) is not int and (b.dtype, b.shape) != (torch.int64, None) for b in bounds) or bounds[2:]:
        return None
    length = dim_of(bounds[-1]) - (dim_of(bounds[0]) if bounds[1:] else 0)
    if (s.hint(length) or 0) <= 0:
        return None
    return Meta(options.get("dtype") or torch.int64, (plain(length),))


@shapes("torch.tensor", "torch.as_tensor")
def from_sizes(s: Shaper, data: Any, dtype: torch.dtype | None = None, **options: Any) -> Meta | None:
    items = data if isinstance(data, tuple | list) else [data]
    if not items or not all(isinstance(dim_of(item), int | float | sympy.Basic) for item in items):
        return None
    samples = [torch.ones((), dtype=item.dtype).item() if type(item) is Meta else item for item in items]
    return Meta(dtype or torch.tensor(samples).dtype, (len(items),) if items is data else ())
