"""Sizes that went through a tensor, as in `x.view(torch.div(n, 4, rounding_mode="trunc"), 4)`."""

import operator
from functools import partial
from typing import Any

import sympy
import torch

from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.tape import ALIAS, Dim, Var
from roundtrip.tracer.proxy import TracedTensor
from roundtrip.tracer.shapes.registry import floor_div
from roundtrip.tracer.tracer import EXTENSIONS, Tracer

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_ARITHMETIC |= {"floordiv": floor_div, "floor_divide": floor_div}
_COPIES = (ALIAS, "torch.tensor", "torch.as_tensor", "Tensor.long")


def _expression(tracer: Tracer, item: Any) -> Dim | None:
    """The symbolic value of an integer, or of a scalar tensor that was computed from sizes alone."""
    if type(item) is not Var:
        return item if type(item) is int else None
    if item.dtype != torch.int64 or item.shape:
        return None
    if item.shape is None:
        return item.expr
    if (step := item.step) is None or tracer.history.writes(item):
        return None
    operands = [_expression(tracer, part) for part in step.args]
    name, rounding = step.target.rpartition(".")[2].strip("_"), step.kwargs.get("rounding_mode")
    if None in operands or not operands:
        return None
    if step.target in _COPIES:
        return operands[0]
    if name == "div" and len(operands) == 2:
        is_natural = all(x in tracer.sizes.naturals or sympy.sympify(x).is_nonnegative for x in operands)
        return floor_div(*operands) if rounding == "floor" or (rounding and is_natural) else None
    return _ARITHMETIC[name](*operands) if name in _ARITHMETIC and not step.kwargs else None


def as_numbers(tracer: Tracer, sizes: Any) -> Any:
    """With a number in place of each tensor whose value follows from the inputs' sizes."""

    def number(item: Any) -> Any:
        if type(item) is not TracedTensor or (size := _expression(tracer, tracer.value(item))) is None:
            return item
        return tracer.numbers.number(int, size, "Tensor.item", item.value)

    return map_tree(number, sizes) if leaves(sizes, TracedTensor) else sizes


def _with_sizes(function: Any, first: int, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return tracer.call(function, (*args[:first], *as_numbers(tracer, args[first:])), kwargs)


for _name in ("view", "reshape", "expand", "repeat", "new_zeros", "new_ones", "new_empty"):
    EXTENSIONS[getattr(torch.Tensor, _name)] = partial(_with_sizes, getattr(torch.Tensor, _name), 1)
EXTENSIONS[torch.reshape] = partial(_with_sizes, torch.reshape, 1)
EXTENSIONS.update({f: partial(_with_sizes, f, 0) for f in (torch.zeros, torch.ones, torch.empty)})
