"""Values whose tensor is known at load. `recognised.constant` reads it back."""

import onnx_ir as ir
import torch

from roundtrip.onnxfile.dtypes import ONNX_DTYPES


def make_constant(name: str | None, tensor: torch.Tensor, *, weight: bool = True, dtype: int = 0) -> ir.Value:
    """A constant with no producer.

    A `weight` is stored the way that the file stores what it learnt, so it may become a parameter.
    `dtype` is its ONNX type, where the tensor's own is only a wider one that holds it.
    """
    kind = ir.TensorType(ir.DataType(dtype or ONNX_DTYPES[tensor.dtype]))
    value = ir.Value(name=name, type=kind, shape=ir.Shape(tensor.shape))
    value.meta.data.update(tensor=tensor, weight=weight)
    return value


def is_weight(value: ir.Value) -> bool:
    return bool(value.meta.get("weight"))
