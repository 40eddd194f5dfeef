"""Constant folding: nodes that read only constants are run once, at load."""

import math
from collections.abc import Sequence

import torch

from roundtrip import budget, limits
from roundtrip.importers.frontend import shape_arithmetic
from roundtrip.importers.frontend.constants import make_constant
from roundtrip.importers.frontend.shape_inference import known_values
from roundtrip.importers.frontend.stated_kinds import is_temperature
from roundtrip.onnx.dtypes import BITS, HOLDING_DTYPES
from roundtrip.onnx.graph import Operation, Value
from roundtrip.onnx.types import FLOATS, Type

NEVER_FOLDED = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
    | {"Dropout", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
)
# Only these are folded, since their cost is proportional to their tensors' sizes, unlike Einsum's or Pad's.
_FOLDED = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean"}
    | {"Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Floor", "Ceil", "Round", "Clip"}
    | {"Cast", "CastLike", "BitCast", "Identity"}
    | {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"}
    | {"Relu", "LeakyRelu", "Elu", "Gelu", "Sigmoid", "HardSigmoid", "Softplus", "Softmax", "LogSoftmax"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Where"}
    | {"And", "Or", "Xor", "Not", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift"}
    | {"Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Concat", "Split", "Slice", "Trilu", "DepthToSpace", "SpaceToDepth"}
    | {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
    | {"ConstantOfShape", "Range", "EyeLike", "OneHot", "HannWindow", "HammingWindow", "BlackmanWindow"}
    | {f"Reduce{kind}" for kind in ("Sum", "Mean", "Prod", "Min", "Max", "L1", "L2", "SumSquare")}
    | {"ArgMin", "ArgMax", "CumSum", "LpNormalization", "MatMul"}
)
# A layer stays a layer even if its input is constant, as an embedding of fixed positions is.
KEEP_WEIGHTS = frozenset(
    {"Gather", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN"}
    | {f"{kind}Normalization" for kind in ("Batch", "Layer", "Group", "Instance", "RMS")}
)
# What models do with a learnt number, as in `logit_scale.exp()`. Folded, it would no longer train.
_OF_TEMPERATURES = frozenset(
    {"Exp", "Sigmoid", "Softplus", "Tanh", "Abs", "Clip", "Reciprocal", "Sub", "Div"}
)
# A result may have this many elements even if its inputs have fewer. Larger ones are cheaper to compute
# than to store.
_SMALL_ELEMENTS = 1024


class ConstantFolder:
    def __init__(self) -> None:
        self._budget = limits.MAX_CONSTANT_BYTES

    def fold(
        self, operation: Operation, inputs: Sequence[Value | None], names: list[str], types: list[Type]
    ) -> list[Value] | None:
        """The node's outputs as constants, or None if it stays in the graph."""
        for value in inputs:
            if value and value.constant is None and (value.numbers is None or known_values(value) is None):
                return None
        if not (given := list(filter(None, inputs))):
            return None
        weights = [value for value in given if value.weight and value.is_float and _count(value.type) > 1]
        if not _allowed(operation, given, weights, types):
            return None
        owner = next(iter(weights), None)
        key = (
            operation,
            *[value and (str(value.numbers) if value.numbers is not None else id(value)) for value in inputs],
        )
        if owner is not None and owner.derived and key in owner.derived:
            return list(owner.derived[key])
        # The first tensor folded from a weight replaces it in memory, so only later ones use the budget.
        if owner is None or owner.derived is not None:
            self._budget -= sum(_count(kind) * BITS[kind.code] // 8 for kind in types)
        if self._budget < 0:
            return None
        _charge(operation, given, types)
        if (tensors := _run(operation, inputs)) is None:
            return None
        if owner is not None and len(names) == 1:
            names = [owner.name]
        weight = any(value.weight for value in given if value.numbers is None)
        results = [
            make_constant(*row, weight=weight) for row in zip(names, tensors, [kind.code for kind in types])
        ]
        if owner is not None:
            for result in results:
                result.fixed = all(value.fixed for value in weights)
            results[0].notes = owner.notes if len(names) == 1 else None
            owner.derived = owner.derived or {}
            if all(value is owner or value.numbers is not None for value in given):
                owner.derived[key] = results
        return results


def _allowed(operation: Operation, given: list[Value], weights: list[Value], types: list[Type]) -> bool:
    if not operation.standard or operation.name not in _FOLDED:
        return False
    # An empty tensor can have axes of any length, along which a rule may build indices or masks.
    if any(_span(kind) > max(_count(kind), _SMALL_ELEMENTS) for kind in (*types, *(x.type for x in given))):
        return False
    if not all(kind.is_static() and kind.code in BITS and not kind.wrappers for kind in types):
        return False
    if operation.name in _OF_TEMPERATURES and any(map(is_temperature, given)):
        return False
    # Folding one of a weight's readers would untie it from the others.
    if weights and (operation.name in KEEP_WEIGHTS or any(value.read_at_run_time for value in weights)):
        return False
    size, before = sum(map(_count, types)), sum(_count(value.type) for value in set(given))
    if weights:
        return size <= before
    dequantises = types[0].code in FLOATS and given[0].type.code not in FLOATS
    widens = BITS[types[0].code] > max(BITS.get(value.type.code, 0) for value in given)
    return size <= _SMALL_ELEMENTS or (size <= before and not dequantises and not widens)


def _count(kind: Type) -> int:
    return math.prod(size for size in kind.shape or () if type(size) is int)


def _span(kind: Type) -> int:
    """The number of elements, with empty axes counted as 1."""
    return math.prod(abs(size) or 1 for size in kind.shape or () if type(size) is int)


def _charge(operation: Operation, given: list[Value], types: list[Type]) -> None:
    if any(value.constant is not None and value.constant.is_meta for value in given):
        return
    made = sum(map(_count, types))
    # Each input may be broadcast to the result, and a product does that for each of its terms.
    passes = 1 if operation.name == "Concat" else len(given)
    passes *= int(given[0].known_shape[-1] or 1) if operation.name == "MatMul" and given[0].known_shape else 1
    elements = made * passes + sum(_count(value.type) for value in given)
    budget.spend(budget.CALL_STEPS + elements // budget.ELEMENTS_PER_STEP)
    budget.allocate(sum(_count(kind) * HOLDING_DTYPES[kind.code].itemsize for kind in types))


def _run(operation: Operation, inputs: Sequence[Value | None]) -> list[torch.Tensor] | None:
    tensors = [value and _tensor(value) for value in inputs]
    device = next((item.device for item in tensors if item is not None and not item.is_cpu), None)
    if device is not None:
        # Small constants are always read to the CPU. Those that a rule reads as numbers have to stay there.
        tensors = [
            item.to(device) if item is not None and item.is_floating_point() else item for item in tensors
        ]
    assert operation.rule is not None
    try:
        return list(operation.rule(*tensors))
    except (RuntimeError, ValueError, IndexError):
        # The node may be on a branch that is never taken. If it is not, `forward` fails in the same way.
        return None


def _tensor(value: Value) -> torch.Tensor:
    if value.constant is not None:
        return value.constant
    values = torch.tensor(known_values(value), dtype=HOLDING_DTYPES[value.type.code])
    return values.reshape(shape_arithmetic.shape_of(value.numbers))
