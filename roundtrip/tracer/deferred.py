"""A stand-in for a NumPy array or a list that may only be on its way back into torch."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


class Deferred:
    """torch takes its tensor. Any other use makes the real thing, which fixes sizes or is refused."""

    __slots__ = ("_kind", "_make", "_real", "_tensor")

    def __init__(self, tensor: torch.Tensor, make: Callable[[], Any], kind: type = np.ndarray) -> None:
        self._tensor, self._make, self._kind = tensor, make, kind
        self._real: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _made(self) -> Any:
        if self._real is None:
            self._real = self._make()
        return self._real

    def __getattr__(self, name: str) -> Any:
        if self._real is None and self._kind is np.ndarray:
            if name == "shape":
                return tuple(self._tensor.shape)
            if name == "astype":
                return self._astype
            if name == "tolist":
                return lambda: Deferred(self._tensor, lambda: self._made().tolist(), list)
        if not hasattr(self._kind, name):
            raise AttributeError(name)
        return getattr(self._made(), name)

    def _astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        def make() -> Any:
            return self._made().astype(dtype, *args, **kwargs)

        wanted = torch_dtype(dtype)
        return make() if args or kwargs or not wanted else Deferred(self._tensor.to(wanted, copy=True), make)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._made(), dtype) if copy else np.asarray(self._made(), dtype)

    def __repr__(self) -> str:
        return repr(self._tensor if self._real is None else self._real)


def _forwarded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Deferred, *others: Any) -> Any:
        return function(*others, self._made()) if reflected else function(self._made(), *others)

    return method


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(Deferred, f"__r{_name}__", _forwarded(getattr(operator, f"__{_name}__"), reflected=True))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(Deferred, _method, _forwarded(getattr(operator, _method)))
for _name in "eq ne lt le gt ge neg pos abs invert index contains getitem setitem".split():  # noqa: SIM905
    setattr(Deferred, f"__{_name}__", _forwarded(getattr(operator, f"__{_name}__")))
for _function in (len, iter, bool, int, float):
    setattr(Deferred, f"__{_function.__name__}__", _forwarded(_function))


def undeferred(item: Any) -> Any:
    """Its tensor, unless the real thing has been made and so may have been changed."""
    if type(item) is not Deferred:
        return item
    return item._tensor if item._real is None else item._real


def torch_dtype(dtype: Any) -> torch.dtype | None:
    found = getattr(torch, np.dtype(dtype).name, None)
    return found if isinstance(found, torch.dtype) else None
