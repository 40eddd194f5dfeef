"""What a stored tensor declares, and whether its data agrees."""

import math

import torch
from onnx import SparseTensorProto, TensorProto, helper

from roundtrip import limits
from roundtrip.errors import FileError
from roundtrip.onnxfile.dtypes import BITS, HOLDING_DTYPES

# How many entries of a typed field an element takes, where that is not one.
_ENTRIES = {TensorProto.COMPLEX64: 2.0, TensorProto.COMPLEX128: 2.0} | {
    code: bits / 8 for code, bits in BITS.items() if bits in (2, 4)
}


def element_count(name: str, dims: list[int]) -> int:
    if len(dims) > limits.MAX_RANK:
        raise FileError(f"the tensor {name!r} has {len(dims):,} axes. The limit is {limits.MAX_RANK}.")
    if min(dims, default=0) < 0 or math.prod(filter(None, dims)) > limits.MAX_ELEMENTS:
        raise FileError(f"the tensor {name!r} has the impossible shape {dims}.")
    return math.prod(dims)


def byte_count(proto: TensorProto) -> int:
    """The length that the tensor's raw data must have."""
    if proto.data_type not in BITS:
        raise FileError(f"the tensor {proto.name!r} has data of an unknown element type, {proto.data_type}.")
    return (element_count(proto.name, proto.dims[:]) * BITS[proto.data_type] + 7) // 8


def check_size(proto: TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        kind = TensorProto.DataType.Name(proto.data_type).lower()
        raise FileError(
            f"the dimensions of the tensor {proto.name!r} disagree with its data: "
            f"{kind} {proto.dims[:]} needs {needed:,} {unit}, and it has {found:,}."
        )


def check_inline(proto: TensorProto) -> None:
    if proto.HasField("segment"):
        raise FileError(f"the tensor {proto.name!r} is stored in segments, which no runtime reads.")
    if proto.HasField("raw_data") or proto.data_type not in (*BITS, TensorProto.STRING):
        check_size(proto, len(proto.raw_data), byte_count(proto), "bytes")
    else:
        needed = math.ceil(element_count(proto.name, proto.dims[:]) * _ENTRIES.get(proto.data_type, 1))
        found = len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type)))
        check_size(proto, found, needed, "values")


def check_sparse(proto: SparseTensorProto) -> None:
    name, dims, stored = proto.values.name, proto.dims[:], proto.values.dims[:]
    size = element_count(name, dims) * HOLDING_DTYPES.get(proto.values.data_type, torch.uint8).itemsize
    if size > limits.MAX_CONSTANT_BYTES:
        raise FileError(
            f"the sparse tensor {name!r} would take {size:,} bytes. The limit is {limits.MAX_CONSTANT_BYTES:,}."
        )
    integers = (TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
    fits = len(stored) == 1 and proto.indices.dims[:] in (stored, [*stored, len(dims)])
    if stored != [0] and not (fits and proto.indices.data_type in integers):
        raise FileError(f"the indices of the sparse tensor {name!r} disagree with its values.")


def densify(proto: SparseTensorProto, values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Indices are either positions in row-major order, or rows of coordinates."""
    dense = torch.zeros(proto.dims[:], dtype=values.dtype, device="cpu")
    if not len(values):
        return dense
    target, indices = (dense.view(-1), indices[:, None]) if indices.ndim == 1 else (dense, indices)
    if ((indices < 0) | (indices >= torch.tensor(target.shape, device="cpu"))).any():
        raise FileError(f"the sparse tensor {proto.values.name!r} has an index outside its shape.")
    # As bytes, because torch cannot index into some dtypes.
    target[..., None].view(torch.uint8)[indices.long().unbind(1)] = values[:, None].view(torch.uint8)
    return dense
