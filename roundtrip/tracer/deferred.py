"""A stand-in for a NumPy array or a list that may only be on its way back into torch."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from roundtrip.tracer.introspection.frames import running_operator
from roundtrip.tracer.proxy import TracedNumber, TracedTensor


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
            if name == "reshape":
                return self._reshape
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

    def _reshape(self, *shape: Any, **kwargs: Any) -> Any:
        def make() -> Any:
            return self._made().reshape(*shape, **kwargs)

        return (
            make() if kwargs or not is_pending_array(self) else Deferred(self._tensor.reshape(*shape), make)
        )

    def __getitem__(self, index: Any) -> Any:
        items = index if type(index) is tuple else (index,)
        adds_axes = all(i is None or i is ... or (type(i) is slice and i == slice(None)) for i in items)
        if is_pending_array(self) and adds_axes:
            return Deferred(self._tensor[index], lambda: self._made()[index])
        return self._made()[index]

    def __len__(self) -> int:
        if self._real is None:
            hide_length_from_subscript()
        return len(self._made())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._made(), dtype) if copy else np.asarray(self._made(), dtype)

    def __repr__(self) -> str:
        return repr(self._tensor if self._real is None else self._real)


def hide_length_from_subscript() -> None:
    """For a `__len__`. torch searches an index for tensor subclasses, unless that index has no length."""
    if running_operator(sys._getframe(2)) == "[]":
        raise TypeError("the length of this index is dynamic")


def is_pending_array(item: Any) -> bool:
    """Whether it is an array that follows from sizes alone, and that nothing has needed for real."""
    if type(item) is not Deferred or item._real is not None or item._kind is not np.ndarray:
        return False
    tensor = item._tensor
    return type(tensor) is TracedTensor and not tensor.tracer.history.varies(tensor.value)


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """These operators round alike in both libraries, once the operands have NumPy's dtype for the result."""

    def method(self: Deferred, other: Any) -> Any:
        operands: Any = (other, self) if reflected else (self, other)

        def make() -> Any:
            return function(*(x._made() if type(x) is Deferred else plain(x) for x in operands))

        samples = [*map(_sample, operands)]
        if any(sample is None for sample in samples):
            return make()
        dtype = torch_dtype(function(*samples).dtype)
        if dtype not in (torch.float32, torch.float64, torch.int64):
            return make()
        tensors = (
            x._tensor.to(dtype) if type(x) is Deferred else torch.full((), x, dtype=dtype) for x in operands
        )
        return Deferred(function(*tensors), make)

    return method


def plain(item: Any) -> Any:
    return item.kind(item) if isinstance(item, TracedNumber) else item


def _sample(item: Any) -> Any:
    if is_pending_array(item):
        return np.ones(1, str(item._tensor.dtype).removeprefix("torch."))
    return item.__class__(1) if item.__class__ in (int, float) else None


def _forwarded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Deferred, *others: Any) -> Any:
        return function(*others, self._made()) if reflected else function(self._made(), *others)

    return method


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(Deferred, f"__r{_name}__", _forwarded(getattr(operator, f"__{_name}__"), reflected=True))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(Deferred, _method, _forwarded(getattr(operator, _method)))
for _name in "eq ne lt le gt ge neg pos abs invert index contains setitem delitem".split():  # noqa: SIM905
    setattr(Deferred, f"__{_name}__", _forwarded(getattr(operator, f"__{_name}__")))
for _name in ("add", "sub", "mul", "truediv"):
    setattr(Deferred, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Deferred, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _function in (iter, bool, int, float):
    setattr(Deferred, f"__{_function.__name__}__", _forwarded(_function))


def undeferred(item: Any) -> Any:
    """Its tensor, unless the real thing has been made and so may have been changed."""
    if type(item) is not range and isinstance(item, range):
        return torch.arange(item.start, item.stop, item.step)  # One whose length is dynamic.
    if type(item) is not Deferred:
        return item
    return item._tensor if item._real is None else item._real


def torch_dtype(dtype: Any) -> torch.dtype | None:
    found = getattr(torch, np.dtype(dtype).name, None)
    return found if isinstance(found, torch.dtype) else None
