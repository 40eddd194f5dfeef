"""The record as text: plain JSON, or for a long one, JSON that holds it compressed."""

import base64
import json
import zlib
from collections.abc import Callable

from roundtrip import limits
from roundtrip.errors import ExportError
from roundtrip.ir.encoding import Json, dumps
from roundtrip.onnx.record.cost import least_file_size
from roundtrip.onnx.record.digest import FORMAT

_LONGEST_PLAIN = 16 << 10
# Real records shrink about tenfold. The bound keeps a small file from asking for much memory.
_GREATEST_RATIO = 100


class UnusableRecord(Exception):
    """The record cannot be trusted. The message completes "the record ..."."""


def pack(record: Json, graph_size: Callable[[], int]) -> str:
    """`graph_size` gives the bytes of the rest of the file, without the large weights."""
    text = dumps(record)
    if len(text) > limits.MAX_RECORD_BYTES:
        raise ExportError(
            f"cannot save the model: its record passes the limit of {limits.MAX_RECORD_BYTES} bytes. "
            "Keep long lists of numbers in buffers, and loops of many steps in `torch.while_loop`."
        )
    least = least_file_size(record)
    shortest = least and least - graph_size()
    if len(text) > _LONGEST_PLAIN:
        packed = zlib.compress(text.encode())
        if len(text) <= _GREATEST_RATIO * len(packed) and len(packed) >= shortest:
            return dumps({"format": FORMAT, "zlib": base64.b64encode(packed).decode()})
    if len(text) < shortest:
        raise ExportError(
            "cannot save the model: its custom modules need far more code than a file of this size may hold. "
            "Remove the modules that `forward` does not use."
        )
    return text


def unpack(text: str) -> Json:
    record = _parsed(text)
    if record.keys() != {"format", "zlib"}:
        return record
    inflater = zlib.decompressobj()
    try:
        packed = base64.b64decode(record["zlib"], validate=True)
        most = min(_GREATEST_RATIO * len(packed), limits.MAX_RECORD_BYTES)
        inflated = inflater.decompress(packed, most + 1)
    except (TypeError, ValueError, zlib.error) as error:
        raise UnusableRecord("is damaged: it cannot be decompressed") from error
    if not inflater.eof:
        raise UnusableRecord("is damaged: it is cut short, or decompresses to more than the limit")
    return _parsed(inflated)


def _parsed(text: str | bytes) -> Json:
    if len(text) > limits.MAX_RECORD_BYTES:
        raise UnusableRecord(f"is larger than the limit of {limits.MAX_RECORD_BYTES} bytes")
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnusableRecord("is damaged: it is not JSON") from error
    version = record.get("format") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise UnusableRecord("is damaged: it does not say its format")
    if version > FORMAT:
        raise UnusableRecord(f"has format {version}, which needs a newer roundtrip")
    return record
