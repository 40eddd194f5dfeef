"""ONNX's own description of each operator. Each look at one copies it out of C++, so it is done once."""

from functools import cache

import onnx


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
