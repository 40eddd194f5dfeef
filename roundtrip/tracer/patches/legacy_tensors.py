"""Older ways to make a tensor: `torch.FloatTensor(n, m)`, `x.new().resize_(n, m)` and `nn.init`."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from roundtrip.ir.graph import leaves
from roundtrip.tracer.deferred import undeferred
from roundtrip.tracer.introspection.torch_state import redispatch
from roundtrip.tracer.proxy import TracedNumber, TracedTensor
from roundtrip.tracer.shadowed_modules import REPLACEMENTS
from roundtrip.tracer.size_tuples import size_tuple
from roundtrip.tracer.tracer import EXTENSIONS, Tracer

_TYPES = ("", "Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def _construct(real: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_default_dtype() if real is torch.Tensor else real.dtype
    if kwargs:
        return real(*args, **kwargs)
    if all(isinstance(size, int) and not isinstance(size, bool) for size in args):
        return torch.empty(args or (0,), dtype=dtype)
    data = undeferred(args[0]) if len(args) == 1 else None
    if isinstance(data, torch.Size):
        return torch.empty(data, dtype=dtype)
    if type(data) is TracedTensor and data is not args[0]:
        return data.to(dtype)
    if type(data) is TracedTensor and (real is torch.Tensor or data.dtype == dtype):
        return data.view_as(data)
    if type(data) in (tuple, list) and any(
        isinstance(x, TracedTensor | TracedNumber) for x in leaves(data, object)
    ):
        return torch.tensor(data, dtype=dtype)
    made = real(*map(undeferred, args))
    # It is new in each call, so the code may write into it.
    return made.clone() if type(data) in (tuple, list) else made


def _resize(tracer: Tracer, x: torch.Tensor, *sizes: Any, **options: Any) -> Any:
    """Only the proxy changes, so this is for a tensor that the call has made itself."""
    shape = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    value = tracer.value(x)
    if not options and value.step is not None and value.base is None:
        wanted = math.prod(getattr(getattr(size, "value", None), "expr", size) for size in shape)
        if 0 in (value.shape or ()):
            x.value = tracer.call(torch.Tensor.new_empty, (x, shape), {}).value  # type: ignore[attr-defined]
            return x
        is_whole = tracer.sizes.simplify(wanted - math.prod(value.shape or ())) == 0
        if is_whole and tracer.history.layout(value).is_contiguous():
            x.value = tracer.call(torch.Tensor.view, (x, shape), {}).value  # type: ignore[attr-defined]
            return x
    return tracer.call(torch.Tensor.resize_, (x, *sizes), options)


def _resize_as(tracer: Tracer, x: torch.Tensor, template: torch.Tensor, **options: Any) -> Any:
    with tracer:
        shape = template.shape
    return _resize(tracer, x, shape, **options)


def _initialise(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    with tracer:
        return redispatch(function, args, kwargs)


REPLACEMENTS["torch"] |= {f"{name}Tensor": _construct for name in _TYPES}
REPLACEMENTS["torch"]["Size"] = lambda real, *args: size_tuple(*args) if args else real()
EXTENSIONS.update({torch.Tensor.resize_: _resize, torch.Tensor.resize_as_: _resize_as})
for _function in (nn.init.uniform_, nn.init.normal_, nn.init.constant_, nn.init.kaiming_uniform_):
    EXTENSIONS[_function] = partial(_initialise, _function)
