"""Proxies for the Python ints and bools that `forward` computes from sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from roundtrip.importers.registry import Untraceable
from roundtrip.ir.functions import resolve
from roundtrip.ir.graph import Ref


class PureCalls(Protocol):
    """Records arithmetic on proxies."""

    def pure(self, target: str, *args: Any) -> Ref: ...


# These give a result of 0 or more when their arguments are.
_KEEP_SIGN = {"operator.add", "operator.mul", "operator.floordiv", "operator.mod", "min", "max", "int"}
_KEEP_SIGN |= {"operator.truediv", "math.ceil", "math.floor"}
# The second argument that leaves the first as it is.
_NEUTRAL = dict.fromkeys(["operator.add", "operator.sub"], 0)
_NEUTRAL |= dict.fromkeys(["operator.mul", "operator.floordiv", "operator.truediv"], 1)
_COMPARISONS = {f"operator.{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TRUTHS = _COMPARISONS | {"operator.and_", "operator.or_", "operator.not_"}


def calculate(target: str, *args: Any) -> Any:
    """Call a function from the table on literals and `NumberProxy`s."""
    function: Any = resolve(target)
    numbers = [arg for arg in args if type(arg) is NumberProxy]
    if not numbers:
        return function(*args)
    if target in ("operator.add", "operator.mul") and type(args[0]) is int and _NEUTRAL[target] == args[0]:
        return args[1]
    if len(args) == 2 and type(args[1]) in (int, float) and type(args[0]) is NumberProxy:
        if _NEUTRAL.get(target) == args[1]:
            return args[0]
        settled = args[1] < 0 or (args[1] == 0 and target in ("operator.lt", "operator.ge"))
        if settled and target in _COMPARISONS and args[0].natural:
            return function(0, args[1])
    values = [arg.known if type(arg) is NumberProxy else arg for arg in args]
    is_same_size = type(values[0]) is str and values[1:2] == values[:1]
    if is_same_size and (target in _COMPARISONS or target == "operator.mod"):
        return function(1, 1)
    static = not any(value is None or type(value) is str for value in values)
    natural = target in _KEEP_SIGN and all(map(is_natural, args))
    recorder = numbers[0].recorder
    ref = recorder.pure(target, *args) if recorder else None
    known = function(*values) if static else None
    # No size is past int64, and Python's integers would grow without end.
    if type(known) is int and known.bit_length() > 64:
        known = None
    return NumberProxy(known, natural, recorder, ref, target in _TRUTHS)


def is_natural(number: Any) -> bool:
    return number.natural if type(number) is NumberProxy else bool(number >= 0)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: NumberProxy, *other: Any) -> Any:
        if other and type(other[0]) not in (NumberProxy, int, float, bool):
            return NotImplemented
        return calculate(name, self, *other)

    return method


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: calculate(name, other, self)


class NumberProxy:
    """Arithmetic on it is recorded, if it has a recorder. A branch on it works only if its value is known.

    `known` is that value, or its symbolic size from shape inference, or None.
    """

    __slots__ = ("is_bool", "known", "natural", "recorder", "ref")

    def __init__(
        self,
        known: Any,
        natural: bool,
        recorder: PureCalls | None = None,
        ref: Ref | None = None,
        is_bool: bool = False,
    ) -> None:
        self.known, self.natural, self.recorder, self.ref = known, natural, recorder, ref
        self.is_bool = is_bool

    def value(self) -> Any:
        if self.known is None or type(self.known) is str:
            raise Untraceable
        return self.known

    def __bool__(self) -> bool:
        return bool(self.value())

    def __index__(self) -> int:
        return int(self.value())

    def __float__(self) -> float:
        return float(self.value())

    def __hash__(self) -> int:
        return hash(self.value())

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        # Having this method lets it past torch's argument parser, to the recorder.
        return NotImplemented

    __add__, __sub__, __mul__ = map(_forward, ["operator.add", "operator.sub", "operator.mul"])
    __floordiv__, __truediv__ = map(_forward, ["operator.floordiv", "operator.truediv"])
    __mod__, __pow__, __neg__ = map(_forward, ["operator.mod", "operator.pow", "operator.neg"])
    __and__, __or__, __abs__ = map(_forward, ["operator.and_", "operator.or_", "abs"])
    __floor__, __ceil__ = map(_forward, ["math.floor", "math.ceil"])
    __eq__, __ne__, __lt__ = map(_forward, ["operator.eq", "operator.ne", "operator.lt"])
    __le__, __gt__, __ge__ = map(_forward, ["operator.le", "operator.gt", "operator.ge"])
    __rsub__, __rmod__, __rpow__ = map(_reflected, ["operator.sub", "operator.mod", "operator.pow"])
    __rfloordiv__, __rtruediv__ = map(_reflected, ["operator.floordiv", "operator.truediv"])
    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__
