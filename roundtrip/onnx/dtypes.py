"""Element types in ONNX, torch and numpy."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

TORCH_DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT8E8M0: torch.float8_e8m0fnu,
}
ONNX_DTYPES: dict[torch.dtype, int] = {dtype: code for code, dtype in TORCH_DTYPES.items()}

# By number, since onnx 1.19 has no names for these.
UINT2, INT2, FLOAT6E2M3, FLOAT6E3M2 = 25, 26, 27, 28

# Types of under 8 bits: their width, and the smallest torch dtype that holds every value exactly.
PACKED_DTYPES: dict[int, tuple[int, torch.dtype]] = {
    INT2: (2, torch.int8),
    TensorProto.INT4: (4, torch.int8),
    UINT2: (2, torch.uint8),
    TensorProto.UINT4: (4, torch.uint8),
    TensorProto.FLOAT4E2M1: (4, torch.float8_e4m3fn),
    FLOAT6E2M3: (6, torch.float8_e4m3fn),
    FLOAT6E3M2: (6, torch.float8_e4m3fn),
}
# onnx does the unpacking, so only the types that the installed version knows can be read.
PACKED_DTYPES = {code: item for code, item in PACKED_DTYPES.items() if code in TensorProto.DataType.values()}
# The dtype that a tensor of each type is read as.
HOLDING_DTYPES = TORCH_DTYPES | {code: dtype for code, (_, dtype) in PACKED_DTYPES.items()}
BITS = {code: 8 * dtype.itemsize for code, dtype in TORCH_DTYPES.items()} | {
    code: bits for code, (bits, _) in PACKED_DTYPES.items()
}

_NUMPY_DTYPES = {dtype: helper.tensor_dtype_to_np_dtype(code) for dtype, code in ONNX_DTYPES.items()}
# Both libraries have these, so any dtype's bits can cross as the one of its size.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def code_of(dtype: torch.dtype) -> int:
    if dtype not in ONNX_DTYPES:
        raise NotImplementedError(f"ONNX has no {dtype}")
    return ONNX_DTYPES[dtype]


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """The same values as an array, which shares memory with a tensor on the CPU."""
    bits = tensor.detach().resolve_conj().resolve_neg().view(_CARRIERS[tensor.dtype.itemsize])
    # Through an alias, because `numpy()` forbids resizing a tensor's storage ever after.
    return from_dlpack(to_dlpack(bits.cpu())).numpy().view(_NUMPY_DTYPES[tensor.dtype])


def from_numpy(array: NDArray[Any] | np.generic) -> torch.Tensor:
    """The same values as a tensor, which shares memory with a contiguous, writable array."""
    dtype = HOLDING_DTYPES[helper.np_dtype_to_tensor_dtype(array.dtype)]
    values = np.require(array, _NUMPY_DTYPES[dtype], ["C", "W"])
    # numpy calls an axis of one element contiguous even with a negative stride, which torch refuses.
    bits = values.reshape(-1).view(_NUMPY_DTYPES[_CARRIERS[dtype.itemsize]])
    return torch.from_numpy(bits if bits.size > 1 else bits.copy()).view(dtype).reshape(array.shape)
