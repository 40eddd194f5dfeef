"""Python's own functions, on numbers that are known only when the model runs."""

from functools import reduce
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder
from roundtrip.ir import functions
from roundtrip.ir.graph import leaves
from roundtrip.onnx.numbers import Number, is_float, is_natural

_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGIC = {"and_": "And", "or_": "Or", "xor": "Xor", "not_": "Not"}
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "round": "Round"}
_REAL = {name: name.title() for name in ("sqrt", "exp", "log", "pow", "sin", "cos", "tan", "tanh")}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "prod", "sum")


def compute(op: Builder, target: str, *args: Any) -> Any:
    """The result, which the caller casts to its type."""
    name = target.rpartition(".")[2].removeprefix("sym_")
    operands = leaves(args, object)
    number = leaves(args, Number)[0]
    apply = number.apply
    if name in _ARITHMETIC and (function := functions.resolve(target)):
        return function(*args)
    if name in ("int", "float", "bool", "trunc", "pos"):
        return number
    if name in ("min", "max"):
        return reduce(op.least if name == "min" else op.greatest, operands)
    if name in _COMPARISONS:
        return apply(_COMPARISONS[name], *args)
    if name == "ne":
        return apply("Not", apply("Equal", *args), dtype=torch.bool)
    if name in _LOGIC and (name == "not_" or number.dtype == torch.bool):
        return apply(_LOGIC[name], *args, dtype=torch.bool)
    if name in _ROUNDING and len(args) == 1:
        return apply(_ROUNDING[name], number) if is_float(number) else number
    if name in ("log2", "log10") or (name == "log" and len(args) == 2):
        base = int(name[3:]) if name[3:] else args[1]
        top, bottom = (apply("Log", item, dtype=torch.float64) for item in (args[0], base))
        return top / bottom
    if name == "pow" and not any(map(is_float, args)) and is_natural(args[1]):
        base, exponent = (op.vector([item]) if isinstance(item, Number) else item for item in args)
        return Number(op, op.Pow(base, exponent), natural=is_natural(args[0]))
    if name in _REAL:
        return apply(_REAL[name], *args, dtype=torch.float64)
    if name == "abs":
        return apply("Abs", number)
    if name in ("lshift", "rshift"):
        power = Number(op, op.vector([apply("Pow", 2, args[1], dtype=torch.float64)]), natural=True)
        return args[0] * power if name == "lshift" else args[0] // power
    raise NotImplementedError(f"`{target}` of a symbolic size has no ONNX form")
