"""NumPy on the way to a tensor, as in `torch.from_numpy(np.triu(np.ones((n, n))))`, becomes torch's calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import is_fixed
from roundtrip.tracer.deferred import Deferred, is_pending_array, plain, torch_dtype, undeferred
from roundtrip.tracer.proxy import TracedInt, TracedTensor
from roundtrip.tracer.shadowed_modules import REPLACEMENTS


def _is_dynamic(sizes: Any) -> bool:
    """Whether all are integers, and some follow the inputs' sizes."""
    items = leaves(sizes, object)
    is_whole = all(type(item) in (int, TracedInt) for item in items)
    return is_whole and any(type(item) is TracedInt and not is_fixed(item.value) for item in items)


def _filled(make: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("shape", "dtype", "order"), args)) | kwargs
    shape, dtype = given.get("shape"), torch_dtype(given.get("dtype"))
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not (given.keys() <= {"shape", "dtype"} and dtype and _is_dynamic(sizes)):
        return real(*args, **kwargs)
    return Deferred(make(sizes, dtype=dtype), partial(real, *args, **kwargs))


def _counted(make: Any, usual: type, real: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = torch_dtype(kwargs.get("dtype") or usual)
    if not (kwargs.keys() <= {"dtype"} and dtype and _is_dynamic(args)):
        return real(*args, **kwargs)
    return Deferred(make(*args, dtype=dtype), lambda: real(*map(int, args), **kwargs))


def _linspace(real: Any, *args: Any, **kwargs: Any) -> Any:
    """With NumPy's own formula, since `torch.linspace` rounds otherwise."""
    given: Any = {"endpoint": True} | dict(zip(("start", "stop", "num", "endpoint"), args)) | kwargs
    start, stop, count = (given.get(name) for name in ("start", "stop", "num"))
    dtype = torch_dtype(given.pop("dtype", None))
    is_plain = len(args) < 5 and len(given) == 4 and {start.__class__, stop.__class__} <= {int, float}
    if not (is_plain and dtype and dtype.is_floating_point and _is_dynamic(count)):
        return real(*args, **kwargs)
    gaps = torch.sym_max(count - 1, 1) if given["endpoint"] else count
    index = torch.arange(count, dtype=torch.float64)
    points = (index * ((stop - start) / gaps) + start).masked_fill(index == gaps, stop)
    return Deferred(
        points.to(dtype),
        lambda: real(*map(plain, (start, stop, count)), given["endpoint"], dtype=kwargs.get("dtype")),
    )


def _meshgrid(real: Any, *lines: Any, **kwargs: Any) -> Any:
    if kwargs.keys() - {"indexing"} or not all(map(is_pending_array, lines)):
        return real(*lines, **kwargs)
    tensors = [undeferred(line).flatten() for line in lines]
    if len({x.dtype for x in tensors}) != 1:
        return real(*lines, **kwargs)
    grids = torch.meshgrid(*tensors, indexing=kwargs.get("indexing", "xy"))
    return tuple(
        Deferred(grid.contiguous(), partial(lambda at: real(*lines, **kwargs)[at], at))
        for at, grid in enumerate(grids)
    )


def _joined(make: Any, real: Any, arrays: Any, axis: Any = 0, *args: Any, **kwargs: Any) -> Any:
    is_pending = type(arrays) in (list, tuple) and all(map(is_pending_array, arrays))
    if (
        args
        or kwargs
        or type(axis) is not int
        or not is_pending
        or len({undeferred(x).dtype for x in arrays}) != 1
    ):
        return real(arrays, axis, *args, **kwargs)
    return Deferred(make([*map(undeferred, arrays)], axis), partial(real, tuple(arrays), axis))


def _triangle(make: Any, real: Any, m: Any, k: Any = 0) -> Any:
    if type(tensor := undeferred(m)) is not TracedTensor or tensor is m or tensor.ndim < 2:
        return real(m, k)
    return Deferred(make(tensor, k), partial(real, m, k))


def _converted(copies: bool, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or type(tensor := undeferred(args[0])) is not TracedTensor:
        return real(*args, **kwargs)
    return Deferred(tensor.detach().clone() if copies else tensor.detach(), partial(real, *args))


def _from_numpy(real: Any, array: Any) -> Any:
    item = undeferred(array)
    return item if type(array) is Deferred and isinstance(item, torch.Tensor) else real(item)


REPLACEMENTS["torch"]["from_numpy"] = _from_numpy
REPLACEMENTS["numpy"] |= {
    "zeros": partial(_filled, torch.zeros),
    "ones": partial(_filled, torch.ones),
    "arange": partial(_counted, torch.arange, np.int64),
    "linspace": _linspace,
    "meshgrid": _meshgrid,
    "stack": partial(_joined, torch.stack),
    "concatenate": partial(_joined, torch.cat),
    "identity": partial(_counted, torch.eye, np.float64),
    "triu": partial(_triangle, torch.triu),
    "tril": partial(_triangle, torch.tril),
    "array": partial(_converted, True),
    "asarray": partial(_converted, False),
}
