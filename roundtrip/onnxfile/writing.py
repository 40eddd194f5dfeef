"""Streaming a skeleton and its weights into a file."""

import io
import mmap
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import torch
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from roundtrip.errors import FileError
from roundtrip.onnxfile import blocks, hub, wire
from roundtrip.onnxfile.dtypes import HOLDING_DTYPES, PACKED_DTYPES, from_numpy, to_numpy
from roundtrip.onnxfile.replacing import draft_beside
from roundtrip.onnxfile.sources import blaming, describe
from roundtrip.progress import progress

Destination = str | os.PathLike[str] | IO[bytes]
# A stretch of output: bytes, or a tensor that stands for its bytes.
Piece = bytes | torch.Tensor

# Protobuf's parsers stop a little short of 2 GiB.
MAX_PROTOBUF_BYTES = (1 << 31) - (1 << 20)
_ALIGNMENT = 4096
_UNREADABLE = OSError, ValueError, DecodeError, RecursionError


def assemble(proto: ModelProto, tensors: Mapping[str, torch.Tensor]) -> ModelProto:
    """What `write` would write, in memory. The skeleton is left as it is."""
    model = ModelProto()
    model.CopyFrom(proto)
    for index, tensor in _weights(proto, tensors).items():
        model.graph.initializer[index].raw_data = b"".join(blocks.stream(tensor))
    return model


def write(proto: ModelProto, tensors: Mapping[str, torch.Tensor], destination: Destination) -> None:
    """Write a skeleton, with `tensors` as the data of the main graph's initializers of those names.

    A path holds the old model or the new one at every moment. Past 2 GB, weights go to a second file.
    """
    weights = _weights(proto, tensors)
    with blaming(f"write {describe(destination)}"):
        if isinstance(destination, str | os.PathLike):
            _write_path(proto, weights, destination)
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
    return {index: [wire.header(wire.RAW_DATA, tensor.nbytes), tensor] for index, tensor in weights.items()}


def _encode(proto: ModelProto, additions: Mapping[int, list[Piece]]) -> list[Piece]:
    """The serialised model, with more fields in the initializers at some indices."""
    data = proto.SerializeToString()
    _, at, start, stop = next(field for field in wire.fields(data, 0, len(data)) if field[0] == wire.GRAPH)
    initializers = (field for field in wire.fields(data, start, stop) if field[0] == wire.INITIALIZER)
    graph: list[Piece] = []
    for index, (_, begin, value, end) in enumerate(initializers):
        if index in additions:
            # In the order of the field numbers, as protobuf itself would write it.
            cut = next((field[1] for field in wire.fields(data, value, end) if field[0] > wire.RAW_DATA), end)
            body = [data[value:cut], *additions[index], data[cut:end]]
            graph += [data[start:begin], wire.header(wire.INITIALIZER, _length(body)), *body]
            start = end
    graph.append(data[start:stop])
    return [data[:at], wire.header(wire.GRAPH, _length(graph)), *graph, data[stop:]]


def _chunks(pieces: list[Piece]) -> Iterator[memoryview]:
    with progress("Writing", _length(pieces)) as advance:
        for piece in pieces:
            for chunk in [memoryview(piece)] if isinstance(piece, bytes) else blocks.stream(piece):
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


def _write_path(
    proto: ModelProto, weights: dict[int, torch.Tensor], destination: str | os.PathLike[str]
) -> None:
    if os.fspath(destination).startswith(hub.SCHEME):
        raise FileError("the hub is only read from. Save to a path, and upload that.")
    if not os.path.basename(destination):
        raise FileError("it names a folder. Add the file's name.")
    pieces = _encode(proto, _as_raw_data(weights))
    if os.path.exists(destination) and not os.path.isfile(destination):
        with open(destination, "wb") as stream:  # A pipe or a device cannot be replaced.
            return _write_stream(pieces, stream)
    # Links are followed, except in the hub's cache, where other revisions share what they lead to.
    path = Path(destination) if hub.cache_stores(Path(destination)) else Path(os.path.realpath(destination))
    if path.exists() and not os.access(path, os.W_OK):
        raise FileError("it is read-only. Change its permissions, or save to another path.")
    data_files: set[str] = set()
    with suppress(*_UNREADABLE):
        data_files |= _own_data(path)
    try:
        if _length(pieces) > MAX_PROTOBUF_BYTES:
            name, additions = _write_data(weights, path)
            data_files.add(name)
            pieces = _encode(proto, additions)
        with draft_beside(path) as draft:
            _write_stream(pieces, draft.file)
            draft.publish(path)
    finally:
        with suppress(*_UNREADABLE):
            _remove_unused(data_files, path)


def _write_data(weights: dict[int, torch.Tensor], model: Path) -> tuple[str, dict[int, list[Piece]]]:
    """The file is named after its checksum, so it never takes the place of data that the old model needs."""
    large = {index: tensor for index, tensor in weights.items() if tensor.nbytes > wire.INLINE_BYTES}
    pieces: list[Piece] = []
    offsets, size, checksum = {}, 0, 0
    for index, tensor in large.items():
        padding = -size % _ALIGNMENT
        pieces += [bytes(padding), tensor]
        offsets[index] = size + padding
        size += padding + tensor.nbytes
    with draft_beside(model) as draft:
        for chunk in _chunks(pieces):
            draft.file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        name = f"{model.name}.{checksum:08x}.data"
        draft.publish(model.with_name(name))
    additions = _as_raw_data(weights)
    for index, tensor in large.items():
        additions[index] = [wire.pointer(name, offsets[index], tensor.nbytes)]
    return name, additions


def _own_data(model: Path) -> set[str]:
    """The data files that we wrote for the model that is at this path."""
    pattern = re.compile(re.escape(model.name) + r"\.[0-9a-f]{8}\.data")
    names = {name for name in os.listdir(model.parent) if pattern.fullmatch(name)}
    return names and names & _data_of(model)


def _remove_unused(names: set[str], model: Path) -> None:
    """Whichever model is at the path now keeps its data, and so does a copy of one beside it."""
    unused = names and names - _data_of(model)
    for other in model.parent.iterdir() if unused else ():
        if other.suffix not in (".data", ".partial"):
            with suppress(*_UNREADABLE):
                unused -= _data_of(other)
    for name in unused:
        model.with_name(name).unlink()


def _data_of(model: Path) -> set[str]:
    if not model.is_file():
        return set()
    with model.open("rb") as file:
        if file.read(1) != wire.FIRST_BYTE:
            return set()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            initializers = ModelProto.FromString(wire.skim(data)).graph.initializer
    return {entry.value for tensor in initializers for entry in tensor.external_data}
