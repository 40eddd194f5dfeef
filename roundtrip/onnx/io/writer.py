"""Streaming a skeleton and its weights into a file."""

import io
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from onnx import ModelProto, TensorProto, helper, numpy_helper

from roundtrip.errors import FileError
from roundtrip.onnx.dtypes import HOLDING_DTYPES, PACKED_DTYPES, from_numpy, to_numpy
from roundtrip.onnx.io import hub, streaming, wire_format
from roundtrip.onnx.io.atomic import locked, staged_beside
from roundtrip.onnx.io.external_data import SIGNATURE, check_name, checksum_name, remove_unused, used_by
from roundtrip.onnx.io.sources import blaming, describe
from roundtrip.progress import progress

Destination = str | os.PathLike[str] | IO[bytes]
# A stretch of output: bytes, or a tensor that stands for its bytes.
Piece = bytes | torch.Tensor

# Protobuf's parsers stop a little short of 2 GiB.
MAX_PROTOBUF_BYTES = (1 << 31) - (1 << 20)
_ALIGNMENT = 4096


def assemble(proto: ModelProto, tensors: Mapping[str, torch.Tensor]) -> ModelProto:
    """What `write` would write, in memory. The skeleton is left as it is."""
    model = ModelProto()
    model.CopyFrom(proto)
    for index, tensor in _weights(proto, tensors).items():
        model.graph.initializer[index].raw_data = b"".join(streaming.stream(tensor))
    return model


def write(
    proto: ModelProto,
    tensors: Mapping[str, torch.Tensor],
    destination: Destination,
    external_data: bool | str = False,
) -> None:
    """Write a skeleton, with `tensors` as the data of the main graph's initializers of those names.

    A path holds the old model or the new one at every moment. Weights go to a second file past 2 GB, or
    if `external_data` is True or a name for that file.
    """
    weights = _weights(proto, tensors)
    with blaming(f"write {describe(destination)}"):
        if not isinstance(external_data, bool | str):
            raise FileError("`external_data` has to be True, False or the name of a file, as a string.")
        if isinstance(destination, str | os.PathLike) and not _is_special(destination):
            _write_path(proto, weights, destination, external_data)
        elif external_data is not False:
            raise FileError("external data needs a folder to go in. Save it to a file's path.")
        elif isinstance(destination, str | os.PathLike):
            with open(destination, "wb") as stream:
                _write_stream(_encode(proto, _as_raw_data(weights)), stream)
        else:
            _write_stream(_encode(proto, _as_raw_data(weights)), destination)


def _weights(proto: ModelProto, tensors: Mapping[str, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The tensors whose bytes are to be stored, by their initializer's index."""
    weights = {}
    for index, initializer in enumerate(proto.graph.initializer):
        tensor, code = tensors.get(initializer.name), initializer.data_type
        if tensor is None:
            continue
        if tensor.is_meta:
            raise FileError(
                f"cannot save {initializer.name!r}: it is on the meta device, so it has no values."
            )
        if list(tensor.shape) != initializer.dims[:] or tensor.dtype != HOLDING_DTYPES[code]:
            raise ValueError(f"{initializer.name!r} is declared otherwise than {tensor.dtype} {tensor.shape}")
        weights[index] = _pack(initializer, tensor) if code in PACKED_DTYPES else tensor
    if len(weights) < len(tensors):
        raise ValueError("every tensor needs an initializer of its name")
    return weights


def _pack(initializer: TensorProto, tensor: torch.Tensor) -> torch.Tensor:
    values = to_numpy(tensor)
    narrow = values.astype(helper.tensor_dtype_to_np_dtype(initializer.data_type))
    if (narrow.astype(values.dtype) != values).any():
        kind = TensorProto.DataType.Name(initializer.data_type).lower()
        raise FileError(f"cannot save {initializer.name!r}: it has values that {kind} cannot hold.")
    return from_numpy(np.frombuffer(numpy_helper.from_array(narrow).raw_data, np.uint8))


def _length(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _as_raw_data(weights: Mapping[int, torch.Tensor]) -> dict[int, list[Piece]]:
    return {
        index: [wire_format.header(wire_format.RAW_DATA, tensor.nbytes), tensor]
        for index, tensor in weights.items()
    }


def _encode(proto: ModelProto, additions: Mapping[int, list[Piece]]) -> list[Piece]:
    """The serialised model, with more fields in the initializers at some indices."""
    data = proto.SerializeToString()
    _, at, start, stop = next(
        field for field in wire_format.fields(data, 0, len(data)) if field[0] == wire_format.GRAPH
    )
    initializers = (
        field for field in wire_format.fields(data, start, stop) if field[0] == wire_format.INITIALIZER
    )
    graph: list[Piece] = []
    for index, (_, begin, value, end) in enumerate(initializers):
        if index in additions:
            # In the order of the field numbers, as protobuf itself would write it.
            inner = wire_format.fields(data, value, end)
            cut = next((field[1] for field in inner if field[0] > wire_format.RAW_DATA), end)
            body = [data[value:cut], *additions[index], data[cut:end]]
            graph += [data[start:begin], wire_format.header(wire_format.INITIALIZER, _length(body)), *body]
            start = end
    graph.append(data[start:stop])
    return [data[:at], wire_format.header(wire_format.GRAPH, _length(graph)), *graph, data[stop:]]


def _chunks(pieces: list[Piece]) -> Iterator[memoryview]:
    with progress("Writing", _length(pieces)) as advance:
        for piece in pieces:
            for chunk in [memoryview(piece)] if isinstance(piece, bytes) else streaming.stream(piece):
                yield chunk
                advance(len(chunk))


def _write_stream(pieces: list[Piece], stream: IO[bytes]) -> None:
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, "write"):
        raise FileError(f'it is a {type(stream).__name__}. Pass a path, or a file opened with mode "wb".')
    if _length(pieces) > MAX_PROTOBUF_BYTES:
        raise FileError("past 2 GB, ONNX keeps the weights in a second file. Save it to a path.")
    for chunk in _chunks(pieces):
        while chunk:
            count = stream.write(chunk)
            # Only unbuffered files write less than they are given.
            chunk = chunk[count if isinstance(stream, io.RawIOBase) else len(chunk) :]


def _is_special(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe or a device, which cannot be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _write_path(
    proto: ModelProto,
    weights: dict[int, torch.Tensor],
    destination: str | os.PathLike[str],
    external_data: bool | str,
) -> None:
    if os.fspath(destination).startswith(hub.SCHEME):
        raise FileError("the hub is only read from. Save to a path, and upload that.")
    if not os.path.basename(destination):
        raise FileError("it names a folder. Add the file's name.")
    pieces = _encode(proto, _as_raw_data(weights))
    # Links are followed, except in the hub's cache, where other revisions share what they lead to.
    path = Path(destination) if hub.cache_stores(Path(destination)) else Path(os.path.realpath(destination))
    if path.exists() and not os.access(path, os.W_OK):
        raise FileError("it is read-only. Change its permissions, or save to another path.")
    if external_data is not False or _length(pieces) > MAX_PROTOBUF_BYTES:
        name = None if isinstance(external_data, bool) else external_data
        if name is not None:
            with locked(path.parent):
                check_name(name, path)
        if any(tensor.nbytes > wire_format.INLINE_BYTES for tensor in weights.values()):
            return _write_pair(proto, weights, path, name)
    with staged_beside(path) as staged:
        _write_stream(pieces, staged.file)
        staged.finish()
        with _replacing(path):
            staged.publish(path)


def _write_pair(proto: ModelProto, weights: dict[int, torch.Tensor], path: Path, name: str | None) -> None:
    def publish_model(location: str) -> None:
        additions = _as_raw_data(weights)
        for index, offset in offsets.items():
            additions[index] = [wire_format.pointer(location, offset, weights[index].nbytes)]
        with staged_beside(path) as staged:
            _write_stream(_encode(proto, additions), staged.file)
            staged.publish(path)

    with staged_beside(path) as data:
        offsets, checksum = _write_data(weights, data.file)
        data.finish()
        unique = checksum_name(path, checksum)
        with _replacing(path) as written:
            if name is not None:
                check_name(name, path)
            written.add(name or unique)
            if name in used_by(path):
                # Two files cannot be replaced at once, so the path first gets a model that needs neither.
                written.add(unique)
                data.publish_copy(path.with_name(unique))
                publish_model(unique)
            data.publish(path.with_name(name or unique))
            publish_model(name or unique)


def _write_data(weights: dict[int, torch.Tensor], file: IO[bytes]) -> tuple[dict[int, int], int]:
    """Returns the offset of each weight that is large enough to go there, and the file's checksum."""
    pieces: list[Piece] = [SIGNATURE]
    offsets, size, checksum = {}, _length(pieces), 0
    for index, tensor in weights.items():
        if tensor.nbytes > wire_format.INLINE_BYTES:
            padding = -size % _ALIGNMENT
            pieces += [bytes(padding), tensor]
            offsets[index] = size + padding
            size += padding + tensor.nbytes
    for chunk in _chunks(pieces):
        file.write(chunk)
        checksum = zlib.crc32(chunk, checksum)
    return offsets, checksum


@contextmanager
def _replacing(model: Path) -> Iterator[set[str]]:
    """Other saves wait. Afterwards the old model's data files, and those added to the set, go if unused."""
    with locked(model.parent):
        names = used_by(model)
        try:
            yield names
        finally:
            remove_unused(names, model)
