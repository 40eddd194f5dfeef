"""Just enough of protobuf's wire format to take weights out of a model, and to put them in."""

from collections.abc import Iterator
from mmap import mmap

from google.protobuf.message import DecodeError

from roundtrip.onnx.messages import TensorProto

Buffer = bytes | mmap

# Smaller tensors stay in the skeleton, where shape inference can see their values.
INLINE_BYTES = 1024
# The "external" location of data that lies in the model's own file.
SAME_FILE = "#"
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
# Every producer writes the IR version first.
FIRST_BYTE = b"\x08"

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_DEPTH = 100  # protobuf's own
_DATA_TYPE = 2
# Packed float_data and double_data have the same bytes as raw_data, for these types.
_SAME_AS_RAW = {
    4: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    10: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}
# For each message, the fields that can lead to a tensor.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {GRAPH: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", INITIALIZER: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


class Truncated(DecodeError):  # type: ignore[misc]
    """A field is longer than what holds it."""


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise (Truncated if at + 10 > len(data) else DecodeError)(f"the number at byte {at:,} does not end")


def fields(data: Buffer, at: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field of a message: its number, where it starts, where its value starts, and where it ends."""
    while at < stop:
        tag, value = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        kind = tag & 7
        if kind == _DELIMITED:
            is_short = value < stop and data[value] < 0x80
            length, value = (data[value], value + 1) if is_short else _varint(data, value)
            end = value + length
        elif kind == _VARINT:
            end = _varint(data, value)[1]
        elif kind in _FIXED_SIZES:
            end = value + _FIXED_SIZES[kind]
        else:
            end = at
        if end == at or tag < 8:
            raise DecodeError(f"byte {at:,} does not start a field")
        if end > stop:
            error = Truncated if stop == len(data) else DecodeError
            raise error(f"the field at byte {at:,} lacks its last {end - stop:,} bytes")
        yield tag >> 3, at, value, end
        at = end


def header(number: int, length: int) -> bytes:
    """What comes before a field's value of `length` bytes."""
    encoded = bytearray()
    for value in (number << 3 | _DELIMITED, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def pointer(location: str, offset: int, length: int) -> bytes:
    """The fields that make a tensor external."""
    entries = {"location": location, "offset": str(offset), "length": str(length)}
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    return bytes(tensor.SerializeToString())


def skim(data: Buffer) -> bytes:
    """A serialised model in which each big tensor points at its bytes in `data`, instead of holding them."""
    return _skim_message(data, 0, len(data), "model", 0)


def _skim_message(data: Buffer, start: int, stop: int, kind: str, depth: int) -> bytes:
    if kind == "tensor":
        return _skim_tensor(data, start, stop)
    if depth > _MAX_DEPTH:
        raise RecursionError
    routes, parts = _ROUTES[kind], []
    for number, at, value, end in fields(data, start, stop):
        if end - value > INLINE_BYTES and number in routes:
            inner = _skim_message(data, value, end, routes[number], depth + 1)
            parts += [data[start:at], header(number, len(inner)), inner]
            start = end
    return b"".join([*parts, data[start:stop]])


def _skim_tensor(data: Buffer, start: int, stop: int) -> bytes:
    data_type, found = 0, []
    for number, at, value, end in fields(data, start, stop):
        if number == _DATA_TYPE:
            data_type = data[value] if end == value + 1 else 0
        elif number == RAW_DATA or number in _SAME_AS_RAW:
            found.append((number, at, value, end))
            if len(found) > 1:  # Data in several pieces is for protobuf to merge.
                break
    if len(found) == 1:
        number, at, value, end = found[0]
        if end - value > INLINE_BYTES and (number == RAW_DATA or data_type in _SAME_AS_RAW[number]):
            return data[start:at] + data[end:stop] + pointer(SAME_FILE, value, end - value)
    return data[start:stop]
