"""What each operator takes at each opset, and which of its types onnxruntime has kernels for.

Each look at a schema copies it out of C++, so it is done once.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import torch

from roundtrip.onnx.dtypes import code_of

OLDEST_OPSET = 7
NEWEST_OPSET = onnx.defs.onnx_opset_version()

# Types that hold every value of the key, best first. Doubles hold integers up to 2**53.
_WIDER = {
    torch.bool: (torch.uint8, torch.int32, torch.float32),
    torch.uint8: (torch.int32, torch.int64, torch.float32),
    torch.int8: (torch.int32, torch.int64, torch.float32),
    torch.int16: (torch.int32, torch.int64, torch.float32),
    torch.uint16: (torch.int32, torch.int64, torch.float32),
    torch.int32: (torch.int64, torch.float64, torch.float32),
    torch.uint32: (torch.int64, torch.float64),
    torch.int64: (torch.float64,),
    torch.float16: (torch.float32,),
    torch.bfloat16: (torch.float32,),
}
# Types that ONNX allows and onnxruntime has no kernel for, where a wider one will do.
_NO_KERNEL = {
    torch.bool: "Where Resize Upsample DepthToSpace SpaceToDepth Unique",
    torch.uint8: "Einsum Trilu OneHot Unique Pow",
    torch.int8: "Einsum Trilu OneHot NonZero Pow",
    torch.int16: "Einsum Trilu OneHot NonZero ArgMax ArgMin Clip Max Min Pad Relu Where Resize Unique Pow",
    torch.int32: "Unique",
    torch.int64: "Relu",
}


class TooOld(Exception):
    """The target opset cannot say this. The exporter finds one that can, and tells the user."""


@cache
def schema_of(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    version = min(max(opset, 0), 2**31 - 1)
    return onnx.defs.get_schema(name, version, domain) if onnx.defs.has(name, version, domain) else None


@cache
def defaults_of(domain: str, name: str, opset: int) -> list[onnx.AttributeProto]:
    schema = schema_of(domain, name, opset)
    values = [item.default_value for item in schema.attributes.values()] if schema else []
    return [item for item in values if item.type]


@cache
def inputs_of(domain: str, name: str, opset: int) -> list[onnx.defs.OpSchema.FormalParameter]:
    schema = schema_of(domain, name, opset)
    return list(schema.inputs) if schema else []


@dataclass(frozen=True)
class Signature:
    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    # For each input and output: its type variable, such as "T", or its one type.
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    allowed: dict[str, frozenset[str]]
    attributes: dict[str, Any]
    # Whether the last input may be repeated, and if so whether all the repeats have one type.
    variadic: bool
    homogeneous: bool

    def variable(self, position: int) -> str | None:
        """The type variable of an input, or None if it may have any type."""
        last = len(self.inputs) - 1
        return self.input_types[min(position, last)] if self.homogeneous or position < last else None

    def only_dtype(self, variable: str | None) -> torch.dtype | None:
        """The dtype of an input that has just one, or else int64 for indices."""
        allowed = self.allowed.get(variable or "", {variable})
        if allowed <= {"tensor(int32)", "tensor(int64)"}:
            return torch.int64 if "tensor(int64)" in allowed else torch.int32
        return next((dtype for dtype in (torch.bool, torch.float32) if allowed == {_name(dtype)}), None)


@cache
def signature(operator: str, opset: int, domain: str = "") -> Signature | None:
    schema = schema_of(domain, operator, opset)
    if schema is None or schema.deprecated:
        return None
    inputs = schema.inputs
    variadic = bool(inputs) and inputs[-1].option == schema.FormalParameterOption.Variadic
    return Signature(
        schema,
        tuple(item.name for item in inputs),
        tuple(item.type_str for item in inputs),
        tuple(item.type_str for item in schema.outputs),
        {item.type_param_str: frozenset(item.allowed_type_strs) for item in schema.type_constraints},
        {name: item.type for name, item in schema.attributes.items()},
        variadic,
        not variadic or inputs[-1].is_homogeneous,
    )


@cache
def default(operator: str, attribute: str) -> Any:
    """What the newest version of an operator does when the attribute is left out."""
    found = onnx.defs.get_schema(operator).attributes.get(attribute)
    value = onnx.helper.get_attribute_value(found.default_value) if found else None
    return value.decode() if isinstance(value, bytes) else value


@cache
def working_dtype(operator: str, opset: int, variable: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in: the one given if the operator takes it, or else a wider one."""
    found = signature(operator, opset)
    assert found
    allowed = found.allowed.get(variable, {variable})
    candidates = [item for item in (dtype, *wider(dtype)) if _name(item) in allowed]
    if not candidates and (only := found.only_dtype(variable)) and not dtype.is_floating_point:
        return only
    if not candidates:
        raise TooOld(f"{operator} does not take {dtype}")
    return next(
        (item for item in candidates if operator not in _NO_KERNEL.get(item, "").split()), candidates[0]
    )


def can_cast(dtype: torch.dtype, opset: int) -> bool:
    return can_cast_code(code_of(dtype), opset)


@cache
def can_cast_code(code: int, opset: int) -> bool:
    found = signature("Cast", opset)
    return found is not None and f"tensor({type_name(code)})" in found.allowed["T1"]


@cache
def first_opset_with(code: int) -> int:
    return next(
        (opset for opset in range(OLDEST_OPSET, NEWEST_OPSET) if can_cast_code(code, opset)), NEWEST_OPSET
    )


def type_name(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()


def wider(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return _WIDER.get(dtype, ())


@cache
def _name(dtype: torch.dtype) -> str:
    return f"tensor({type_name(code_of(dtype))})"


def is_unchanged(operator: str, opset: int, other: int) -> bool:
    """Whether both opsets have the same revision of a standard operator."""
    first, second = signature(operator, opset), signature(operator, other)
    return bool(first and second and first.schema.since_version == second.schema.since_version)
