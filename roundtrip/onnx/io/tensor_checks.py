"""What a stored tensor declares, and whether its data agrees."""

import math
from pathlib import PureWindowsPath
from typing import NamedTuple

import torch
from onnx import SparseTensorProto, TensorProto, helper

from roundtrip import limits
from roundtrip.errors import FileError
from roundtrip.onnx.dtypes import BITS, HOLDING_DTYPES
from roundtrip.onnx.io.wire_format import SAME_FILE

# How many entries of a typed field an element takes, where that is not one.
_ENTRIES = {TensorProto.COMPLEX64: 2.0, TensorProto.COMPLEX128: 2.0} | {
    code: bits / 8 for code, bits in BITS.items() if bits in (2, 4)
}
_RUNTIME_SMALL_BYTES = 127
_KNOWN = frozenset({*BITS, TensorProto.STRING})


class Extent(NamedTuple):
    """Where the data of the tensor called `name` lies."""

    name: str
    location: str
    offset: int
    length: int


def _element_count(name: str, dims: list[int]) -> int:
    if len(dims) > limits.MAX_RANK:
        raise FileError(f"the tensor {name!r} has {len(dims):,} axes. The limit is {limits.MAX_RANK}.")
    count = math.prod(dims)
    if dims and (min(dims) < 0 or (count or math.prod(filter(None, dims))) > limits.MAX_ELEMENTS):
        raise FileError(f"the tensor {name!r} has the impossible shape {dims}.")
    return count


def _byte_count(proto: TensorProto) -> int:
    """The length that the tensor's raw data must have."""
    if proto.data_type not in BITS:
        raise FileError(f"the tensor {proto.name!r} has data of an unknown element type, {proto.data_type}.")
    return (_element_count(proto.name, proto.dims[:]) * BITS[proto.data_type] + 7) // 8


def _check_size(proto: TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        kind = TensorProto.DataType.Name(proto.data_type).lower()
        raise FileError(
            f"the dimensions of the tensor {proto.name!r} disagree with its data: "
            f"{kind} {proto.dims[:]} needs {needed:,} {unit}, and it has {found:,}."
        )


def extent_of(proto: TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location, needed = entries.get("location", ""), _byte_count(proto)
    if location != SAME_FILE:
        _check_location(location)
    numbers = entries.get("offset") or "0", entries.get("length") or "0"
    if not all(number.isdecimal() and len(number) < 20 for number in numbers):
        raise FileError(f"the tensor {proto.name!r} has {numbers} as its data's offset and length.")
    offset, length = map(int, numbers)
    _check_size(proto, length or needed, needed, "bytes")
    return Extent(proto.name, location, offset, needed)


def _check_location(location: str) -> None:
    # Windows' rules cover both kinds of separator, and drives.
    path = PureWindowsPath(location)
    if not location or "\0" in location or path.anchor or ".." in path.parts:
        raise FileError(f"its external data {location!r} is outside the model's folder, so it is not read.")


def check_inline(proto: TensorProto) -> None:
    if proto.HasField("raw_data") or proto.data_type not in _KNOWN:
        _check_size(proto, len(proto.raw_data), _byte_count(proto), "bytes")
    else:
        needed = math.ceil(_element_count(proto.name, proto.dims[:]) * _ENTRIES.get(proto.data_type, 1))
        found = len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type)))
        _check_size(proto, found, needed, "values")


def check_sparse(proto: SparseTensorProto) -> int:
    """Returns the size of a dense copy, in bytes."""
    name, dims, stored = proto.values.name, proto.dims[:], proto.values.dims[:]
    integers = (TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
    fits = len(stored) == 1 and proto.indices.dims[:] in (stored, [*stored, len(dims)])
    if stored != [0] and not (fits and proto.indices.data_type in integers):
        raise FileError(f"the indices of the sparse tensor {name!r} disagree with its values.")
    return _element_count(name, dims) * HOLDING_DTYPES.get(proto.values.data_type, torch.uint8).itemsize


def yields_to_previous(proto: TensorProto | SparseTensorProto) -> bool:
    """Whether onnxruntime, finding this as the last initializer of a name, takes the one before it.

    It takes the last one only if that is small or in an external file.
    """
    values = proto.values if isinstance(proto, SparseTensorProto) else proto
    if any(entry.key == "location" and entry.value != SAME_FILE for entry in values.external_data):
        return False
    return (
        _element_count(values.name, proto.dims[:]) * BITS.get(values.data_type, 0) > 8 * _RUNTIME_SMALL_BYTES
    )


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
