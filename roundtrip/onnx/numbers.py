"""Python numbers that are known only when the model runs: dynamic sizes, and what is computed from them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from roundtrip.ir.tape import Dim
from roundtrip.onnx.graph import Value
from roundtrip.onnx.types import Type

if TYPE_CHECKING:
    from roundtrip.onnx.builder import NodeBuilder


class Number(Value):
    """Takes part in Python's arithmetic, so a rule is written once for fixed and dynamic sizes.

    It is computed as a vector of one element, which is what shapes are joined from. An operator that is
    given the number itself gets a scalar.
    """

    __slots__ = ("expr", "natural", "op", "vector")

    def __init__(self, op: NodeBuilder, vector: Value, expr: Dim = None, natural: bool = False) -> None:
        super().__init__("", Type(vector.code, ()))
        self.op, self.vector, self.expr = op, vector, expr
        # Whether it is known not to be negative.
        self.natural = natural

    def __add__(self, other: Any) -> Number:
        return self if other == 0 and type(other) is int else self.apply("Add", self, other)

    def __mul__(self, other: Any) -> Number:
        return self if other == 1 and type(other) is int else self.apply("Mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Number:
        return self if other == 0 and type(other) is int else self.apply("Sub", self, other)

    def __rsub__(self, other: Any) -> Number:
        return self.apply("Sub", other, self)

    def __neg__(self) -> Number:
        return self.apply("Neg", self)

    def __truediv__(self, other: Any) -> Number:
        return self.apply("Div", self, other, dtype=torch.float64)

    def __rtruediv__(self, other: Any) -> Number:
        return self.apply("Div", other, self, dtype=torch.float64)

    def __floordiv__(self, other: Any) -> Number:
        return self._floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Number:
        return self._floor_divide(other, self)

    def __mod__(self, other: Any) -> Number:
        return self._remainder(self, other)

    def __rmod__(self, other: Any) -> Number:
        return self._remainder(other, self)

    def apply(self, operator: str, *operands: Any, dtype: torch.dtype | None = None) -> Number:
        """An elementwise operator on numbers."""
        dtype = dtype or (torch.float64 if any(map(is_float, operands)) else torch.int64)
        vector = self.op.node(operator, *[self.op.vector([item], dtype) for item in operands])
        natural = operator in ("Add", "Mul", "Div", "Min") and all(map(is_natural, operands))
        natural |= operator == "Max" and any(map(is_natural, operands))
        return Number(self.op, vector, natural=natural)

    def _floor_divide(self, a: Any, b: Any) -> Number:
        if is_float(a) or is_float(b):
            return self.apply("Floor", (a - a % b) / b + 0.5)
        if b == 1:
            return self
        return self.apply("Div", a if is_natural(a) and is_natural(b) else a - a % b, b)

    def _remainder(self, a: Any, b: Any) -> Number:
        if is_float(a) or is_float(b):
            return self.apply("Sub", a, self.apply("Floor", a / b) * b)
        result = self.apply("Mod", a, b)
        result.natural = is_natural(b)
        return result


# A fixed or dynamic size, index or count.
Size = int | Number


def is_natural(number: Any) -> bool:
    return number.natural if isinstance(number, Number) else not isinstance(number, Value) and number >= 0


def is_float(number: Any) -> bool:
    return number.dtype.is_floating_point if isinstance(number, Value) else isinstance(number, float)
