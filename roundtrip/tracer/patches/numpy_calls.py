"""NumPy on the way to a tensor, as in `torch.from_numpy(np.triu(np.ones((n, n))))`, becomes torch's calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import is_fixed
from roundtrip.tracer.deferred import Deferred, torch_dtype, undeferred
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
    "identity": partial(_counted, torch.eye, np.float64),
    "triu": partial(_triangle, torch.triu),
    "tril": partial(_triangle, torch.tril),
    "array": partial(_converted, True),
    "asarray": partial(_converted, False),
}
