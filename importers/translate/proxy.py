"""Tensor proxies, which a rule runs on so that its torch calls can be recorded into `forward`.

They hold no data and run no kernel. Reading anything that is not known at load raises `Untraceable`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from roundtrip.importers.frontend.number_proxy import NumberProxy
from roundtrip.importers.frontend.shape_arithmetic import Numbers
from roundtrip.importers.registry import Untraceable
from roundtrip.ir.graph import Attr, Ref
from roundtrip.onnx.types import Dim

if TYPE_CHECKING:
    from roundtrip.importers.translate.recorder import Recorder


@dataclass(eq=False, slots=True)
class Known:
    """What is known of a tensor at load."""

    recorder: Recorder
    # None for one that so far exists only as `numbers`.
    ref: Ref | Attr | None
    dtype: torch.dtype | None = None
    shape: tuple[Dim | None, ...] | None = None
    numbers: Numbers | None = None
    # Its value, if it is a constant that does not train.
    constant: torch.Tensor | None = None
    # The tensor whose sizes `numbers` come from. If they have to become a tensor, it goes on that device.
    source: Ref | Attr | None = None


def _refuse(*args: Any) -> NoReturn:
    raise Untraceable


def _recorded(target: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TensorProxy, *args: Any, **kwargs: Any) -> Any:
        return self.known.recorder.call(target, (*args, self) if reflected else (self, *args), kwargs)

    return method


class TensorProxy(torch.Tensor):
    """A proxy for a tensor. Methods that are not defined here reach the recorder as torch functions."""

    known: Known

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self.known.dtype or Opaque(self.known.recorder.read("Tensor.dtype", self))

    @property
    def device(self) -> Any:  # type: ignore[override]
        return Opaque(self.known.recorder.device_of(self.known))

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return UnknownShape(self) if self.known.shape is None else Shape(map(self.size, range(self.ndim)))

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return _refuse() if self.known.shape is None else len(self.known.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return self.shape
        size = None if self.known.shape is None else self.known.shape[dim]
        return size if type(size) is int else self.measured(dim)

    def measured(self, axis: int) -> NumberProxy:
        """A size that `forward` reads from the tensor, even if it is known."""
        known = self.known
        size, axis = (None, axis) if known.shape is None else (known.shape[axis], axis % len(known.shape))
        return NumberProxy(size, True, known.recorder, known.recorder.read("Tensor.size", self, axis))

    def numel(self) -> Any:
        shape, recorder = self.known.shape, self.known.recorder
        if shape is not None and all(type(size) is int for size in shape):
            return math.prod(self.shape)
        return NumberProxy(None, True, recorder, recorder.read("Tensor.numel", self))

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def is_complex(self) -> bool:
        return bool(self.dtype.is_complex)

    def tolist(self) -> Any:
        if self.known.numbers is not None:
            return list(self.known.numbers) if type(self.known.numbers) is list else self.known.numbers
        constant = self.known.constant
        return _refuse() if constant is None or constant.is_meta else constant.tolist()

    def item(self) -> Any:
        values = self.tolist()
        while type(values) is list:
            (values,) = values
        return values

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(len(self))])

    def __hash__(self) -> int:
        return id(self)

    __index__ = __int__
    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __iand__ = __ior__ = _refuse


_BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift"
for _name in f"{_BINARY} eq ne lt le gt ge neg invert getitem".split():
    setattr(TensorProxy, f"__{_name.rstrip('_')}__", _recorded(f"operator.{_name}"))
for _name in _BINARY.split():
    setattr(TensorProxy, f"__r{_name.rstrip('_')}__", _recorded(f"operator.{_name}", reflected=True))
# torch's parser does not let `NumberProxy`s through as these methods' separate arguments.
for _name in ("expand", "repeat", "tile", "new_zeros", "new_ones", "new_empty", "view", "reshape"):
    setattr(TensorProxy, _name, _recorded(f"Tensor.{_name}"))

_EMPTY = torch.empty(0)


def proxy_for(known: Known) -> TensorProxy:
    result = _EMPTY.as_subclass(TensorProxy)
    result.known = known
    return result


class Shape(tuple[Any, ...]):
    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found


class Opaque:
    """A device, dtype, sequence or optional that can only be passed on."""

    def __init__(self, ref: Ref) -> None:
        self.ref = ref

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented

    __bool__ = __eq__ = __hash__ = __iter__ = __len__ = _refuse


class UnknownShape(Opaque):
    """The shape of a tensor whose rank is not known."""

    def __init__(self, tensor: TensorProxy) -> None:
        super().__init__(tensor.known.recorder.read("Tensor.shape", tensor))
        self._tensor = tensor

    def __getitem__(self, axis: int) -> NumberProxy:
        return self._tensor.measured(axis) if type(axis) is int else _refuse()
