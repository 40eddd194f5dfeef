"""Values whose tensor is known at load."""

import torch

from roundtrip.importers.frontend import shape_arithmetic
from roundtrip.onnx.dtypes import ONNX_DTYPES
from roundtrip.onnx.graph import Value
from roundtrip.onnx.types import Type


def make_constant(name: str, tensor: torch.Tensor, dtype: int = 0, *, weight: bool) -> Value:
    """`dtype` is its ONNX type, where the tensor's own is only a wider one that holds it."""
    dtype, shape = dtype or ONNX_DTYPES[tensor.dtype], tuple(tensor.shape)
    small = dtype in shape_arithmetic.DTYPES and len(shape) <= 1 and sum(shape) <= shape_arithmetic.LONGEST
    numbers = tensor.tolist() if small and not tensor.is_meta else None
    return Value(name, Type(dtype, shape), numbers, tensor, weight)


def constant(value: Value | None) -> torch.Tensor | None:
    """The tensor in an initializer, a Constant node or something folded from those."""
    return None if value is None else value.constant
