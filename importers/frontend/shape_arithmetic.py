"""ONNX's operators on Python numbers and short lists of them, which is what shape arithmetic needs.

Shape inference and translation both use these. Each returns None where it cannot follow the operator,
which then runs on tensors.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from roundtrip.importers.frontend.number_proxy import NumberProxy, calculate, is_natural

# A scalar, or nested lists of them. A scalar is an int, a bool or a `NumberProxy`.
Numbers = Any

DTYPES = frozenset({TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL})
# Sizes are exact in these. Sums and products may not be, so those are left to tensors.
HOLD_SIZES = frozenset({TensorProto.FLOAT, TensorProto.DOUBLE})
# Longer vectors are data, not shapes.
LONGEST = 32


def evaluate(operator: str, inputs: list[Numbers | None], attributes: dict[str, Any]) -> Numbers | None:
    """The result of one of `OPERATORS`. The input of Shape and Size is the list of their tensor's sizes."""
    try:
        result = OPERATORS[operator](*inputs, **attributes)
    except (TypeError, IndexError, ValueError, ZeroDivisionError):
        return None
    return None if len(as_list(result)) > LONGEST else result


def dtype_of(operator: str, operands: int, attributes: dict[str, Any]) -> int:
    """The dtype of the result of one of `OPERATORS`, from that of its operands."""
    if operator in ("Shape", "Size"):
        return int(TensorProto.INT64)
    if operator.startswith(("Equal", "Less", "Greater")):
        return int(TensorProto.BOOL)
    return int(attributes.get("to", operands))


def is_literal(numbers: Numbers) -> bool:
    return all(type(item) is not NumberProxy for item in as_list(numbers))


def is_small(numbers: Numbers) -> bool:
    """Whether literals are the same in Python as in any of `DTYPES`, where they could overflow."""
    return all(-(2**31) <= item < 2**31 for item in as_list(numbers))


def as_list(numbers: Numbers) -> list[Any]:
    """All the scalars, in order."""
    if type(numbers) is not list:
        return [numbers]
    return [item for row in numbers for item in as_list(row)] if _is_nested(numbers) else numbers


def _is_nested(numbers: Numbers) -> bool:
    return type(numbers) is list and bool(numbers) and type(numbers[0]) is list


def shape_of(numbers: Numbers) -> list[int]:
    return [len(numbers), *shape_of(numbers[0] if numbers else 0)] if type(numbers) is list else []


def _elementwise(function: Callable[..., Any], *inputs: Numbers) -> Numbers:
    if any(map(_is_nested, inputs)):
        return None
    lengths = {len(item) for item in inputs if type(item) is list}
    if not lengths:
        return function(*inputs)
    (length,) = lengths - {1} or {1}
    columns = [items * length if len(items) == 1 else items for items in map(as_list, inputs)]
    return [function(*row) for row in zip(*columns)]


def _literal(numbers: Numbers) -> Any:
    if not is_literal(numbers):
        raise ValueError
    return numbers


def _shape(sizes: list[Any], start: int = 0, end: int | None = None) -> Numbers:
    return sizes[start:end]


def _array(numbers: Numbers) -> Any:
    return np.array(numbers, dtype=object)


def _listed(array: Any) -> Numbers:
    if not isinstance(array, np.ndarray):
        return array
    # Empty lists within lists would lose their shape.
    return array.tolist() if array.size or array.ndim == 1 else None


def _gather(items: Numbers, indices: Numbers, axis: int) -> Numbers:
    return _listed(_array(items).take(_literal(indices), axis))


def _slice(items: Numbers, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Numbers:
    array = _array(items)
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    index = [slice(None)] * array.ndim
    for axis, start, end, step in zip(*(_literal(list(part)) for part in (axes, starts, ends, steps))):
        index[axis] = slice(max(start, -array.shape[axis]), end, step)
    return _listed(array[tuple(index)])


def _unsqueeze(items: Numbers, axes: Any) -> Numbers:
    return _listed(np.expand_dims(_array(items), _axes(axes)))


def _squeeze(items: Numbers, axes: Any = None) -> Numbers:
    return _listed(_array(items).squeeze(_axes(axes) if axes else None))


def _axes(axes: Any) -> tuple[int, ...]:
    return axes if type(axes) is tuple else tuple(as_list(_literal(axes)))


def _reshape(items: Numbers, shape: list[Any], allowzero: int = 0) -> Numbers:
    return _listed(_array(items).reshape(_literal(shape)))


def _cast(items: Numbers, to: int, **rounding: Any) -> Numbers:
    def one(item: Any) -> Any:
        is_test = type(item) is NumberProxy and item.is_bool
        if to == TensorProto.BOOL:
            return item if is_test else item != 0
        if is_test or (type(item) is not NumberProxy and to == TensorProto.INT32 and not is_small(item)):
            raise ValueError
        return item if type(item) is NumberProxy else int(item)

    return _elementwise(one, items) if to in DTYPES | HOLD_SIZES else None


def _divide(a: Any, b: Any) -> Any:
    """ONNX rounds towards zero."""
    if is_natural(a) and is_natural(b):
        return a // b
    if NumberProxy in (type(a), type(b)):
        return calculate("int", a / b)
    return abs(a) // abs(b) * (-1) ** (a * b < 0)


def _mod(a: Numbers, b: Numbers, fmod: int = 0) -> Numbers:
    return _elementwise(lambda a, b: a - b * _divide(a, b) if fmod else a % b, a, b)


def _where(condition: Any, a: Any, b: Any) -> Any:
    known = condition.known if type(condition) is NumberProxy else condition
    if type(known) is not bool:
        raise ValueError
    return a if known else b


def _product(
    items: list[Any], axes: Any = None, *, keepdims: int = 0, noop_with_empty_axes: int = 0
) -> Numbers:
    product = reduce(partial(calculate, "operator.mul"), items) if items else 1
    return None if noop_with_empty_axes or len(shape_of(items)) != 1 else [product] if keepdims else product


_CALLS = {
    "Add": "operator.add",
    "Sub": "operator.sub",
    "Mul": "operator.mul",
    "Neg": "operator.neg",
    "Abs": "abs",
    "Min": "min",
    "Max": "max",
    "Equal": "operator.eq",
    "Less": "operator.lt",
    "LessOrEqual": "operator.le",
    "Greater": "operator.gt",
    "GreaterOrEqual": "operator.ge",
    "And": "operator.and_",
    "Or": "operator.or_",
    "Not": "operator.not_",
}

OPERATORS: dict[str, Callable[..., Numbers]] = {
    **{name: partial(_elementwise, partial(calculate, target)) for name, target in _CALLS.items()},
    "Div": partial(_elementwise, _divide),
    "Where": partial(_elementwise, _where),
    "Mod": _mod,
    "Shape": _shape,
    "Size": _product,
    "ReduceProd": _product,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": lambda *lists, axis: _listed(np.concatenate(list(map(_array, lists)), axis)),
    "Transpose": lambda items, perm=None: _listed(_array(items).transpose(perm)),
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Reshape": _reshape,
    "Cast": _cast,
}
