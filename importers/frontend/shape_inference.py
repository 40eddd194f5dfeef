"""Shape inference: the types of a node's outputs, from ONNX's own rule for each operator.

It goes node by node, so that it sees folded constants, and never reads the file's `value_info`, which
is often stale. A transformer repeats the same few input types, so the results are cached.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, starmap, zip_longest
from typing import Any

from onnx import TensorProto, helper

from roundtrip.importers.frontend import shape_arithmetic
from roundtrip.importers.frontend.number_proxy import NumberProxy
from roundtrip.onnx.graph import Operation, Value
from roundtrip.onnx.inference import InvalidNode, infer_types
from roundtrip.onnx.types import Dim, Type

Inputs = Sequence[Value | None]

# The output sizes of these depend on the values of float inputs.
_READ_FLOATS = {"Resize", "Upsample", "Range", "OneHot"}
# ONNX's inference and its runtimes round the sizes of these differently.
_ROUNDED = {"Resize", "Upsample", "ConvTranspose", "MaxUnpool", "STFT", "DFT"}
# The input that has the rank of the first output, even if the first input's is not known.
_RANK_FROM = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}
# The ranks of the outputs, for operators that have the same ones whatever their inputs are.
_RANKS: dict[str, tuple[int, ...]] = {"LSTM": (4, 3, 3), "GRU": (4, 3), "RNN": (4, 3)}
_RANKS |= {"Gemm": (2,), "Flatten": (2,), "Shape": (1,), "Size": (0,)}
_KEEP_TYPE = {
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Softmax"),
    *("Sqrt", "Exp", "Neg", "BatchNormalization", "InstanceNormalization", "LayerNormalization"),
}
# ONNX has no schemas for these. Each one's first output has the dtype and rank of its first input.
_LIKE_INPUT = {
    *("Attention", "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "GroupQueryAttention", "MatMulNBits"),
    *("RotaryEmbedding", "SimplifiedLayerNormalization", "SkipLayerNormalization", "LayerNormalization"),
    *("SkipSimplifiedLayerNormalization", "DynamicQuantizeMatMul", "FusedConv", "BiasSoftmax"),
    *("MoE", "QMoE", "MatMulBnb4", "MatMulBlockQuantizedFp4Weight", "MatMulBlockQuantizedFp8Weight"),
    *("LinearAttention", "LinearAttentionGate", "CausalConvWithState", "VarlenCausalConvWithState"),
    *("GatedRMSNorm", "GatedAdd", "MRotaryEmbedding", "SparseAttention", "PagedAttention"),
}


class ShapeInference:
    def __init__(self) -> None:
        self._serial = count()
        self._cache: dict[Any, list[Type]] = {}

    def named(self, kind: Type) -> Type:
        """The type, with a new symbol for each unknown size."""
        if kind.wrappers or None not in (kind.shape or ()):  # The items of a sequence may differ in size.
            return kind
        return kind.map_sizes(lambda size: f"s{next(self._serial)}" if size is None else size)

    def types(self, operation: Operation, inputs: Inputs) -> list[Type]:
        if (plain := _fast_path(operation, inputs)) is not None:
            return [plain]
        reads_floats = operation.standard in _READ_FLOATS
        key = operation, *[value and _cache_key(value, reads_floats) for value in inputs]
        if (found := self._cache.get(key)) is None:
            found = self._cache[key] = self._infer_symbolic(operation, inputs, reads_floats)
        return list(map(self.named, found))

    def _infer_symbolic(self, operation: Operation, inputs: Inputs, reads_floats: bool) -> list[Type]:
        # Symbolic sizes are numbered by first appearance, so that more nodes hit the cache.
        names: dict[Any, str] = {}

        def number(size: Any) -> Any:
            return names.setdefault(size, str(len(names))) if type(size) is str else size

        key = tuple(
            [value and (value.type.map_sizes(number), _data(value, reads_floats)) for value in inputs]
        )
        if key not in operation.inferred:
            operation.inferred[key] = _infer(operation, key)
        back = {number: name for name, number in names.items()}

        def rename(size: Any) -> Dim | None:
            return size if type(size) is int else back.get(size)

        results = [kind.map_sizes(rename) for kind in operation.inferred[key]]
        shape_input = {"Reshape": 1, "ConstantOfShape": 0}.get(operation.standard)
        if shape_input is not None and len(inputs) > shape_input:
            results[0] = _with_sizes(results[0], inputs, operation)
        if operation.standard == "Expand" and len(inputs) == 2:
            results[0] = _expanded(results[0], *inputs)
        if operation.standard == "Range" and (length := _range_length(inputs)):
            results[0] = results[0]._replace(shape=(length,))
        return results


def _cache_key(value: Value, reads_floats: bool) -> Any:
    """Equal for two values that inference cannot tell apart."""
    if value.numbers is None:
        return value if reads_floats and value.constant is not None else value.type
    if value.constant is not None:
        return value
    return value.type, *_known_items(value)


def _known_items(value: Value) -> list[Any]:
    """For each of its `numbers`: its value, its symbolic size, or None."""
    return [
        item.known if type(item) is NumberProxy else item for item in shape_arithmetic.as_list(value.numbers)
    ]


def _fast_path(operation: Operation, inputs: Inputs) -> Type | None:
    """Half of a model's nodes give a result of their first input's type. Asking ONNX costs far more."""
    first = inputs[0].type if inputs and inputs[0] else Type()
    if operation.outputs != 1 or not first.code or first.shape is None or first.wrappers:
        return None
    if operation.standard in _KEEP_TYPE:
        return first
    if operation.standard in ("Add", "Sub", "Mul", "Div", "Pow") and len(inputs) == 2 and inputs[1]:
        other = inputs[1].type.shape
        fits = other is not None and len(other) <= len(first.shape)
        if fits and all(size in (1, own) for size, own in zip(reversed(other or ()), reversed(first.shape))):
            return first
    return None


def numbers(operation: Operation, inputs: Inputs) -> tuple[int, shape_arithmetic.Numbers] | None:
    """The dtype and the elements of the node's output, if it is shape arithmetic."""
    name, first = operation.name, inputs[0] if inputs else None
    if first is None:
        return None
    given: list[Any] = []
    if name not in ("Shape", "Size"):
        for value in inputs:
            if value is not None and value.numbers is None:
                return None
            given.append(value and value.numbers)
    elif first.numbers is not None:
        given = [shape_arithmetic.shape_of(first.numbers)]
    elif first.known_shape is None:
        return None
    else:
        # Any other size is read in `forward` even where it is known, so that it follows an edit.
        is_fixed = first.constant is not None and not (first.weight and first.is_float)
        given = [[size if is_fixed else NumberProxy(size, True) for size in first.known_shape]]
    operand = inputs[-1] or first if name == "Where" else first
    dtype = shape_arithmetic.dtype_of(name, operand.code, operation.attributes)
    if dtype not in shape_arithmetic.DTYPES:
        return None
    found = shape_arithmetic.evaluate(name, given, operation.attributes)
    return None if found is None else (dtype, found)


def known_values(value: Value) -> list[Any] | None:
    """The elements of a value that is the same for every input, be it a constant or made of fixed sizes."""
    if value.numbers is None:
        return None
    items = _known_items(value)
    return None if any(item is None or type(item) is str for item in items) else items


def _data(value: Value, reads_floats: bool) -> tuple[Any, ...] | None:
    if (values := known_values(value)) is not None:
        return tuple(values)
    if reads_floats and value.constant is not None and value.constant.numel() <= shape_arithmetic.LONGEST:
        return tuple(value.constant.flatten().tolist())
    return None


def _infer(operation: Operation, signature: tuple[Any, ...]) -> list[Type]:
    inputs: list[Type | None] = [item and item[0] for item in signature]
    results = [Type()] * operation.outputs
    if operation.schema is not None and all(kind is None or kind.code for kind in inputs):
        # A node that ONNX finds fault with may still be one that runtimes accept. If not, its rule fails.
        with suppress(InvalidNode, ValueError):
            results = infer_types(operation, inputs, [item and _tensor_proto(*item) for item in signature])
    first = next(iter(inputs), None) or Type()
    if not all(kind is None or kind.is_static() for kind in inputs):
        # Some of ONNX's rules calculate with a symbolic size as if it were 0.
        results = [kind.map_sizes(lambda size: size or None) for kind in results]
    if operation.standard in _ROUNDED or operation.attributes.get("ceil_mode"):
        results = [_only_unchanged(kind, first, operation) for kind in results]
    return [_completed(kind, index, operation, inputs) for index, kind in enumerate(results)]


def _tensor_proto(kind: Type, values: tuple[Any, ...] | None) -> TensorProto | None:
    if values is None or not kind.is_static():
        return None
    return helper.make_tensor("", kind.code, kind.shape or (), values)


def _only_unchanged(kind: Type, source: Type, operation: Operation) -> Type:
    if kind.shape is None or source.shape is None or len(kind.shape) != len(source.shape):
        return kind.rank_only()
    pairs = enumerate(zip(kind.shape, source.shape))
    exact = 2 if operation.name == "ConvTranspose" else 0
    return kind._replace(
        shape=tuple(new if axis < exact or new == old else None for axis, (new, old) in pairs)
    )


def _completed(kind: Type, index: int, operation: Operation, inputs: list[Type | None]) -> Type:
    """Add the dtype and rank that the operator has whatever its other inputs are."""
    name = operation.standard
    if operation.schema is None:
        like = index == 0 and operation.name in _LIKE_INPUT and operation.domain in ("", "com.microsoft")
        if operation.name == "DynamicQuantizeLSTM":
            return Type(TensorProto.FLOAT, (None,) * _RANKS["LSTM"][min(index, 2)])
        if operation.name in ("MatMulNBits", "GatherBlockQuantized") and (
            found := _of_blocks(operation, inputs)
        ):
            return found
        return inputs[0].rank_only() if like and inputs and inputs[0] else kind
    if not kind.code:
        kind = kind._replace(code=_constrained_dtype(operation, index, inputs))
    if kind.shape is None and index < len(_RANKS.get(name, ())):
        return kind._replace(shape=(None,) * _RANKS[name][index])
    if kind.shape is None and name in _RANK_FROM and _RANK_FROM[name] < len(inputs):
        return kind._replace(shape=(inputs[_RANK_FROM[name]] or Type()).rank_only().shape)
    return kind


def _of_blocks(operation: Operation, inputs: list[Type | None]) -> Type | None:
    """Patterns need the sizes behind a 4-bit layer, as they do behind a float one."""
    first, second, scales = (item or Type() for item in [*inputs, None, None, None][:3])
    given = operation.attributes
    if operation.domain != "com.microsoft" or not first.shape or second.shape is None:
        return None
    if operation.name == "MatMulNBits":
        return Type(first.code, (*first.shape[:-1], given["N"])) if type(given.get("N")) is int else None
    # A table of plain bytes may hold several values in each.
    row = first.shape[1:] if first.code != TensorProto.UINT8 else (None,) * len(first.shape[1:])
    return None if given.get("gather_axis") else Type(scales.code, (*second.shape, *row))


def _constrained_dtype(operation: Operation, index: int, inputs: list[Type | None]) -> int:
    assert operation.schema is not None
    if operation.standard in ("Cast", "Shape", "Size"):
        return shape_arithmetic.dtype_of(operation.name, TensorProto.INT64, operation.attributes)
    outputs = operation.schema.outputs
    variable = outputs[min(index, len(outputs) - 1)].type_str
    same = (kind for kind, formal in zip(inputs, operation.schema.inputs) if formal.type_str == variable)
    return next((kind.code for kind in same if kind and kind.code), 0)


def _with_sizes(kind: Type, inputs: Inputs, operation: Operation) -> Type:
    """Fill in the sizes of a target shape that is only partly known."""
    source, target = inputs[0], inputs[-1]
    if source is None or target is None or len(shape_arithmetic.shape_of(target.numbers)) != 1:
        return kind
    assert target.numbers is not None
    copies = operation.name == "Reshape" and not operation.attributes.get("allowzero")
    copied = dict(enumerate(source.type.shape or ())) if copies else {}
    sizes = list(kind.shape or [None] * len(target.numbers))
    for axis, item in enumerate(target.numbers[: len(sizes)]):
        size = item.known if type(item) is NumberProxy else item
        size = copied.get(axis) if size == 0 else size
        if type(sizes[axis]) is not int and (type(size) is str or (type(size) is int and size > 0)):
            sizes[axis] = size
    if operation.name == "Reshape" and sizes.count(None) == 1 and source.type.shape is not None:
        sizes[sizes.index(None)] = _quotient(source.type.shape, [size for size in sizes if size is not None])
    return kind._replace(shape=tuple(sizes))


def _expanded(kind: Type, source: Value | None, target: Value | None) -> Type:
    if not source or not target or source.type.shape is None or target.numbers is None:
        return kind
    wanted = _known_items(target)
    pairs = zip_longest(reversed(source.type.shape), reversed(wanted), fillvalue=1)
    return kind._replace(shape=tuple(starmap(_broadcast, pairs))[::-1])


def _range_length(inputs: Inputs) -> str | None:
    """The symbolic size that a Range counts up to, from 0 and by 1."""
    numbers = [value and value.numbers for value in inputs]
    known = [item.known if type(item) is NumberProxy else item for item in numbers]
    return known[1] if known[::2] == [0, 1] and type(known[1]) is str else None


def _broadcast(a: Any, b: Any) -> Any:
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    return a if type(a) is int else b if type(b) is int else None


def _quotient(whole: Sequence[Dim | None], part: Sequence[Dim]) -> Dim | None:
    """The product of some sizes over that of others, if it is a number or a single name."""
    names, others = (Counter(size for size in sizes if type(size) is not int) for sizes in (whole, part))
    total, divisor = (math.prod(size for size in sizes if type(size) is int) for sizes in (whole, part))
    left = list((names - others).elements())
    if others - names or not divisor or total % divisor:
        return None
    return total // divisor if not left else left[0] if len(left) == 1 and total == divisor else None
