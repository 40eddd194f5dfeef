"""Values whose tensor is known at load."""

import torch

from roundtrip.importers import arithmetic
from roundtrip.importers.graph import Value
from roundtrip.importers.valuetypes import Type
from roundtrip.onnxfile.dtypes import ONNX_DTYPES


def make_constant(name: str, tensor: torch.Tensor, dtype: int = 0, *, weight: bool) -> Value:
    """`dtype` is its ONNX type, where the tensor's own is only a wider one that holds it."""
    dtype, shape = dtype or ONNX_DTYPES[tensor.dtype], tuple(tensor.shape)
    small = dtype in arithmetic.DTYPES and len(shape) <= 1 and sum(shape) <= arithmetic.LONGEST
    numbers = tensor.tolist() if small and not tensor.is_meta else None
    return Value(name, Type(dtype, shape), numbers, tensor, weight)


def constant(value: Value | None) -> torch.Tensor | None:
    """The tensor in an initializer, a Constant node or something folded from those."""
    return None if value is None else value.tensor
