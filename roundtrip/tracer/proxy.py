"""The proxies that the model's code gets in place of tensors and symbolic sizes while it is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from roundtrip import _torch
from roundtrip._torch import tree_map_only
from roundtrip.ir.tape import Var
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.bytecode import caught_in
from roundtrip.tracer.introspection.frames import own_frame
from roundtrip.tracer.symbolic_sizes import Specialisation

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer

# These have no symbolic form. They are recorded only for numbers whose values are unknown anyway.
OPAQUE_MATH = ("exp", "log10", "sin", "cos", "tan", "tanh")


class TracedTensor(torch.Tensor):
    """A proxy for a tensor. It has no data, and the tracer handles every call on it."""

    value: Var
    tracer: Tracer
    __torch_function__ = _torch.disabled_torch_function_impl

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # Libraries look for fake tensors, and then take the path that suits any data.
        return _torch.FakeTensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and args[0].tracer.frames:
            # `torch.autograd.Variable(x)` comes this way.
            with torch_state.without_modes():
                return args[0].tracer.call(torch.Tensor.detach, args, {})
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.tracer.escaped(tensor), (args, kwargs or {}))
        return func(*args, **kwargs)


class TracedNumber:
    """A symbolic size, or a number computed from one. Its arithmetic goes on the tape."""

    kind: type

    def __init__(self, tracer: Tracer, value: Var, node: _torch.SymNode) -> None:
        self.tracer, self.value, self.node = tracer, value, node
        # torch's own helpers go round the methods below, straight to the node.
        node.traced = self  # type: ignore[attr-defined]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance(size, int)` has to take the same branch as in a real run.
        return self.kind

    @property
    def has_expired(self) -> bool:
        """A proxy that outlives its trace, in a cache, behaves from then on as the example's number."""
        return not self.tracer.frames and self.node.hint is not None

    def __bool__(self) -> bool:
        if self.has_expired:
            return bool(self.node.hint)
        return self.tracer.numbers.branch(self if self.kind is bool else operator.ne(self, 0))

    def __index__(self) -> int:
        return operator.index(self.tracer.numbers.force(self))

    def __int__(self) -> int:
        return int(self.tracer.numbers.force(self))

    def __float__(self) -> float:
        return float(self.tracer.numbers.force(self))

    def __hash__(self) -> int:
        # Libraries such as einops expect this of a symbolic size, and then bypass their caches.
        if not self.has_expired and "TypeError" in caught_in(own_frame()):
            raise TypeError("unhashable type: a symbolic size")
        if self.tracer.frames and self.node.hint is not None:
            # A library may have a path without that cache, for when it is exported.
            why = Specialisation(f"{self.tracer.where()} needs it as a plain number", by_branch=True)
            self.tracer.sizes.specialise(self.value.expr, why)
        return hash(self.tracer.numbers.force(self))

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __round__(self, digits: int | None = None) -> Any:
        return self.tracer.numbers.apply("round", *((self,) if digits is None else (self, digits)))

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, style: str) -> str:
        return self.tracer.numbers.text(self, style)

    def __deepcopy__(self, memo: Any) -> TracedNumber:
        return self


def _for_numpy(self: TracedNumber, name: str) -> Any:
    numbers = self.tracer.numbers
    return (
        numbers.apply(f"math.{name}", self)
        if self.node.hint is None
        else getattr(np, name)(numbers.force(self))
    )


def _method(target: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        return self.tracer.numbers.apply(target, *((*others, self) if reflected else (self, *others)))

    return method


for _name in "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split():  # noqa: SIM905
    setattr(TracedNumber, f"__{_name.rstrip('_')}__", _method(f"operator.{_name}"))
    setattr(TracedNumber, f"__r{_name.rstrip('_')}__", _method(f"operator.{_name}", reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos"):
    setattr(TracedNumber, f"__{_name}__", _method(f"operator.{_name}"))
for _name in ("floor", "ceil", "trunc"):
    setattr(TracedNumber, f"__{_name}__", _method(f"math.{_name}"))
# numpy looks for these on an object that it does not know.
for _name in ("sqrt", "log", "log2"):
    setattr(TracedNumber, _name, _method(f"math.{_name}"))
for _name in OPAQUE_MATH:
    setattr(TracedNumber, _name, partialmethod(_for_numpy, _name))
for _name, _target in {"abs": "abs", "sym_max": "max", "sym_min": "min", "sym_float": "float"}.items():
    setattr(TracedNumber, f"__{_name}__", _method(_target))


# torch's argument parser lets its own symbolic types through to the tracer.
class TracedInt(TracedNumber, torch.SymInt):
    kind = int


class TracedFloat(TracedNumber, torch.SymFloat):  # type: ignore[misc]
    kind = float


class TracedBool(TracedNumber, torch.SymBool):
    kind = bool
