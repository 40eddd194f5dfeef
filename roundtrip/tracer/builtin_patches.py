"""Replacements for `len`, `int`, `math.sqrt` and the like, which would specialise a symbolic size."""

import builtins
import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from numbers import Number
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from roundtrip.tracer.control import sequences
from roundtrip.tracer.control.sequences import Items
from roundtrip.tracer.deferred import Deferred, undeferred
from roundtrip.tracer.introspection.frames import called_names
from roundtrip.tracer.model_state import codes_in, names_in
from roundtrip.tracer.proxy import OPAQUE_MATH, TracedNumber, TracedTensor
from roundtrip.tracer.undo import override


def forcing_names(namespace: dict[str, Any]) -> set[str]:
    return set(_shadows_for(namespace))


def _shadows_for(namespace: dict[str, Any]) -> dict[str, Any]:
    shadows = {name: shadow for name, shadow in _BUILTINS.items() if name not in namespace}
    return shadows | {name: _LIBRARY[id(x)] for name, x in list(namespace.items()) if id(x) in _LIBRARY}


def shadow(namespace: dict[str, Any], names: set[str] | None = None) -> None:
    """Shadow some built-ins, or all, in one Python module. They behave differently only on proxies."""
    shadows = _shadows_for(namespace)
    shadows = {name: item for name, item in shadows.items() if names is None or name in names}
    if (shadows.keys() & {"int", "float", "list"} or "type" in (names or ())) and "type" not in namespace:
        shadows["type"] = _shadow_type(type, partial(_type_in, namespace))
    for name, item in shadows.items():
        override(namespace, name, item)


def tests_types(code: CodeType) -> bool:
    """Whether a function may compare `type(x)` with a class that a proxy stands for."""
    names = names_in(code)
    return "type" in names and not names.isdisjoint(("Tensor", "int", "float")) and _calls_type(code)


@lru_cache(maxsize=1024)
def _calls_type(code: CodeType) -> bool:
    return any("type" in called_names(inner) for inner in codes_in(code))


def _recorded(target: str, function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.Tensor) and target in ("int", "float"):
            args = (args[0].item(),)
        if (
            len(args) == 1
            and target in ("min", "max")
            and not kwargs
            and not isinstance(args[0], torch.Tensor)
        ):
            return reduce(call, items) if (items := list(args[0])) else function(items)
        traced = next((arg for arg in args if isinstance(arg, TracedNumber)), None)
        is_numeric = all(isinstance(arg, Number) for arg in args)
        if traced is None or not is_numeric or kwargs or (target == "math.log" and args[1:]):
            return function(*args, **kwargs)
        if target in ("min", "max") and args[2:]:
            return reduce(call, args)
        return traced if target == traced.kind.__name__ else traced.tracer.numbers.apply(target, *args)

    return call


def _type_in(namespace: dict[str, Any], *args: Any) -> Any:
    """`type(x) is torch.Tensor` has to hold, and so has `type(n) is int` while `int` is shadowed."""
    if type(args[0]) is TracedTensor:
        return torch.Tensor
    found = args[0].kind if isinstance(args[0], TracedNumber) else type(*args)
    return (
        namespace.get(found.__name__, found) if any(found is kind for kind in (int, float, list)) else found
    )


def _shadow_type(kind: type, convert: Callable[..., Any]) -> type:
    """It calls `convert`, and is as good as the type in `isinstance`, `issubclass` and `==`."""

    class Shadow(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return convert(*args, **kwargs)

        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, kind)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, kind)

        def __eq__(cls, other: Any) -> bool:
            return other is kind or other is cls

        def __hash__(cls) -> int:
            return hash(kind)

    return Shadow(kind.__name__, () if kind is range else (kind,), {})


def _listed(*args: Any) -> Any:
    """`list(range(n))` may only be on its way to becoming an index."""
    if len(args) == 1 and type(args[0]) is Items and args[0].kind is range:
        return Deferred(undeferred(args[0]), lambda: [*args[0]], list)
    return list(*args)


_BUILTINS = {
    "list": _shadow_type(list, _listed),
    "len": sequences.length,
    "range": _shadow_type(range, sequences.symbolic_range),
    "enumerate": _shadow_type(enumerate, sequences.symbolic_enumerate),
    "reversed": _shadow_type(reversed, sequences.symbolic_reversed),
    "zip": _shadow_type(zip, sequences.symbolic_zip),
    "int": _shadow_type(int, _recorded("int", int)),
    "float": _shadow_type(float, _recorded("float", float)),
    **{name: _recorded(name, getattr(builtins, name)) for name in ("min", "max")},
}
_MATH = {
    name: _recorded(f"math.{name}", getattr(math, name))
    for name in ("sqrt", "log", "log2", "pow", *OPAQUE_MATH)
}
_LIBRARY: dict[int, Any] = {id(getattr(math, name)): shadow for name, shadow in _MATH.items()}
_LIBRARY[id(math)] = SimpleNamespace(**vars(math) | _MATH)
