"""`onnx_op`, `as_packed` and `precise_log_softmax`, which are saved as what they stand for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from onnx import TensorProto

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.packed import packed_form
from roundtrip.exporters.lower.registry import RULES, ExportRule, exports
from roundtrip.exporters.rules.activations import log_softmax
from roundtrip.exporters.rules.onnx_op_expansion import expanded
from roundtrip.exporters.rules.onnx_op_revisions import revised
from roundtrip.exporters.rules.sorting import topk
from roundtrip.ir.graph import Tree, leaves
from roundtrip.nn.operators import OWN_DOMAIN, rule_of
from roundtrip.onnx.dtypes import PACKED_DTYPES
from roundtrip.onnx.schemas import is_unchanged, type_name


def onnx_op(
    op: Builder,
    operator: str,
    /,
    *inputs: Any,
    opset: int,
    domain: str = "",
    outputs: int = 1,
    **attributes: Any,
) -> list[Value]:
    settings = {name: _contents(name, item) for name, item in attributes.items()}
    if domain == OWN_DOMAIN:
        return _STANDARD_NODES[operator](partial(onnx_op, op, opset=opset), op, *inputs, **settings)
    if domain and op.domains.get(domain, opset) != opset:
        raise NotImplementedError(f"it is from version {opset} of {domain}, and other nodes from another")
    if domain or opset == op.opset or is_unchanged(operator, opset, op.opset):
        return _node(op, operator, inputs, opset, domain, outputs, settings)
    try:
        if operator == "TopK":
            return _top_k(op, *inputs, **settings)[:outputs]
        name, given, respelt = revised(op, operator, inputs, opset, settings)
        return _node(op, name, given, opset, domain, outputs, respelt)
    except (TooOld, NotImplementedError) as error:
        reason = str(error)
    try:
        return expanded(op, rule_of("", operator, opset, settings, outputs), inputs)
    except (TooOld, NotImplementedError) as error:
        # The node's own opset works, so the lowest that does can be found.
        refusal = TooOld if op.opset < opset or isinstance(error, TooOld) else NotImplementedError
        raise refusal(f"{reason}, and its import rule is no way round that ({error})") from error


def _node(
    op: Builder, operator: str, inputs: Tree, opset: int, domain: str, outputs: int, settings: dict[str, Any]
) -> list[Value]:
    inputs = tuple(packed_form(x) if type(x) is Value else x for x in inputs)
    if domain == "com.microsoft" and operator in _WITH_PACKED_SETTINGS:
        return [op.packing.unpack(_WITH_PACKED_SETTINGS[operator](op, *inputs, **settings))]
    if operator == "STFT":
        # The shape inference of older onnx releases assumes another default than the operator's.
        settings = {**settings, "onesided": settings.get("onesided", 1)}
    results = op.multi(operator, outputs, *inputs, domain=domain, version=opset, **settings)
    if any(value.wrappers for value in leaves(inputs, Value) + results):
        # The items of a sequence have no one shape to declare.
        for value in results:
            value.loose = bool(value.wrappers)
    return list(map(op.packing.unpack, results))


def _top_k(op: Builder, x: Value, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """Its import rule branches on ties, which the nodes for `torch.topk` settle in the same way."""
    if isinstance(k, Value) and k.constant is not None:
        k = k.constant.item()
    return topk(op, x, op.number(k[0] if isinstance(k, list) else k), axis, bool(largest))


def _quantize(op: Builder, *inputs: Any, output_dtype: int = 0, **settings: Any) -> Value:
    y = op.node("QuantizeLinear", *inputs, domain="com.microsoft", **settings)
    if output_dtype in PACKED_DTYPES:
        y.type = y.type._replace(code=output_dtype, shape=inputs[0].shape)
    return y


def _gather_blocks(op: Builder, table: Value, *others: Any, **settings: Any) -> Value:
    if table.dtype == torch.int8 and not table.packed:
        # The operator has no int8 form. Files from release 0.1 hold an int4 table so, with no mark.
        narrow = partial(op.packing.pack, code=TensorProto.INT4)
        table, others = narrow(table), (*others[:2], *map(narrow, others[2:]))
    if table.packed:
        bits = PACKED_DTYPES[table.packed][0]
        settings |= {"bits": None if bits == 4 else bits, "default_zero": None}
    return op.node("GatherBlockQuantized", table, *others, domain="com.microsoft", **settings)


# Their import rules learn of a packed type from attributes, which the nodes themselves must not have.
_WITH_PACKED_SETTINGS: dict[str, Callable[..., Value]] = {
    "QuantizeLinear": _quantize,
    "GatherBlockQuantized": _gather_blocks,
}


Emit = Callable[..., list[Value]]


def _rounded(emit: Emit, op: Builder, x: Value, *scaling: Value) -> list[Value]:
    return emit("DequantizeLinear", *emit("QuantizeLinear", x, *scaling), *scaling)


def _dynamic(
    operator: str,
    emit: Emit,
    op: Builder,
    x: Value,
    weight: Value,
    scale: Value,
    *zero: Value,
    **settings: Any,
) -> list[Value]:
    stored, x_scale, x_zero = emit("DynamicQuantizeLinear", x, outputs=3)
    (sums,) = emit(operator, stored, weight, x_zero, *zero, **settings)
    return [op.Mul(op.cast(sums, scale.dtype), op.Mul(x_scale, scale))]


# For the operators of our own domain. These are the nodes that they were recognised in.
_STANDARD_NODES: dict[str, Emit] = {
    "QuantizeDequantize": _rounded,
    "DynamicMatMul": partial(_dynamic, "MatMulInteger"),
    "DynamicConv": partial(_dynamic, "ConvInteger"),
}


class _Verbatim(ExportRule):
    """Its keywords are ONNX's attributes, so none is respelt or dropped as torch's are."""

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(op, *args, **kwargs)


RULES["onnx_op"] = _Verbatim(onnx_op)


@exports("as_packed")
def as_packed(op: Builder, x: Value, dtype: str) -> Value:
    codes = {type_name(code): code for code, (_, holder) in PACKED_DTYPES.items() if holder == x.dtype}
    if dtype not in codes:
        raise ExportError(
            f"`as_packed` cannot save a {x.dtype} tensor as {dtype!r}. "
            "Types of under 8 bits are held in int8, in uint8 if unsigned, and floats in float8_e4m3fn."
        )
    return op.packing.unpack(op.packing.pack(x, codes[dtype]))


@exports("precise_log_softmax")
def precise_log_softmax(op: Builder, x: Value, dim: int) -> Value:
    return log_softmax(op, x, dim)


def _contents(name: str, attribute: Any) -> Any:
    if not isinstance(attribute, Value):
        return attribute
    if attribute.constant is None:
        raise NotImplementedError(f"its attribute `{name}` is not a small constant")
    return attribute.constant
