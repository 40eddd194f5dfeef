"""Constants and attributes as ONNX's protobuf messages."""

from typing import Any

import onnx
import torch

from roundtrip.onnx.dtypes import ONNX_DTYPES, to_numpy


def contents(tensor: torch.Tensor) -> bytes:
    return to_numpy(tensor).tobytes()


def tensor_proto(tensor: torch.Tensor, name: str | None = None) -> onnx.TensorProto:
    code: Any = ONNX_DTYPES[tensor.dtype]
    return onnx.TensorProto(name=name, dims=tensor.shape, data_type=code, raw_data=contents(tensor))


def attribute_proto(name: str, value: Any, kind: Any = None) -> onnx.AttributeProto:
    if isinstance(value, onnx.AttributeProto):
        return value
    kind = None if kind is None else int(kind)
    if isinstance(value, torch.Tensor):
        value = tensor_proto(value)
    elif kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    elif isinstance(value, tuple) and kind == onnx.AttributeProto.FLOATS:
        value = [float(item) for item in value]
    return onnx.helper.make_attribute(name, value, attr_type=kind)


def domain_of(item: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    """The standard domain has two spellings. This gives "" for both."""
    return "" if item.domain == "ai.onnx" else item.domain
