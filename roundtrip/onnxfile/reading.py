"""A model's skeleton, with its tensors read on request."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from roundtrip.errors import FileError, UnsupportedError
from roundtrip.onnxfile import wire
from roundtrip.onnxfile.blocks import Transfer, fill
from roundtrip.onnxfile.diagnosis import HEAD_BYTES, diagnose
from roundtrip.onnxfile.dtypes import HOLDING_DTYPES, PACKED_DTYPES, from_numpy
from roundtrip.onnxfile.sources import Opened, Source, check_location, describe, open_source
from roundtrip.onnxfile.storage import DataFile, Storage
from roundtrip.onnxfile.structure import TOO_DEEP, AnyTensor, check_structure
from roundtrip.onnxfile.tensors import byte_count, check_inline, check_size, check_sparse, densify

Device = str | torch.device


@contextmanager
def read(source: Source) -> Iterator["OnnxFile"]:
    """Open a model and check it, without reading its weights.

    >>> with read("m.onnx") as file:
    ...     weights = file.tensors(file.proto.graph.initializer)
    """
    name = describe(source)
    with ExitStack() as stack:
        with _blaming(name):
            file = OnnxFile(name, open_source(source, stack))
        yield file


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise FileError(f"cannot read {name}: {error}") from error.__cause__
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror or error}.") from error


class OnnxFile:
    """An open model. In `proto`, tensors of over 1 KiB are marked as external and hold no data."""

    def __init__(self, name: str, opened: Opened) -> None:
        self.name = name
        self.path = opened.path
        self._find_data = opened.find_data
        self._storages: dict[str, Storage] = {wire.SAME_FILE: opened.storage}
        self.proto = _parse(opened)
        check_structure(self.proto, self._check_tensor)

    def tensor(self, proto: AnyTensor, device: Device = "cpu") -> torch.Tensor:
        """A dense tensor that owns its memory. On the meta device, nothing is read."""
        return self.tensors([proto], device)[0]

    def tensors(
        self,
        protos: Sequence[AnyTensor],
        device: Device = "cpu",
        permutations: Mapping[int, Sequence[int]] | None = None,
    ) -> list[torch.Tensor]:
        """Many tensors at once, which is faster.

        Where `permutations` has an index, that result is `stored.permute(axes).contiguous()`.
        """
        results, transfers = [], []
        with _blaming(self.name):
            for index, proto in enumerate(protos):
                result, target = _allocate(proto, (permutations or {}).get(index), device)
                results.append(result)
                if result.is_meta or not result.numel():
                    continue
                if isinstance(proto, SparseTensorProto):
                    target.copy_(densify(proto, *self.tensors([proto.values, proto.indices])))
                elif _is_external(proto) and proto.data_type not in _NEED_DECODING:
                    transfers.append(Transfer(*self._locate(proto), target))
                else:
                    target.copy_(self._decode(proto))
            fill(transfers)
        return results

    def _decode(self, proto: TensorProto) -> torch.Tensor:
        if _is_external(proto):
            proto = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=self._bytes(proto))
        array = numpy_helper.to_array(proto)
        # Any byte but zero is true, and torch's kernels rely on its being one.
        return from_numpy(array.view("uint8") != 0 if proto.data_type == TensorProto.BOOL else array)

    def _bytes(self, proto: TensorProto) -> bytes:
        storage, offset = self._locate(proto)
        data = bytearray(byte_count(proto))
        storage.read_into(memoryview(data), offset)
        return bytes(data)

    def _locate(self, proto: TensorProto) -> tuple[Storage, int]:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, needed = entries.get("location", ""), byte_count(proto)
        if location not in self._storages:
            check_location(location)
            path = self._find_data(location)
            self._storages[location] = DataFile(path, path.stat().st_size)
        storage = self._storages[location]
        numbers = entries.get("offset") or "0", entries.get("length") or "0"
        if not all(number.isdecimal() and len(number) < 20 for number in numbers):
            raise FileError(f"the tensor {proto.name!r} has {numbers} as its data's offset and length.")
        offset, length = map(int, numbers)
        check_size(proto, length or needed, needed, "bytes")
        if offset + needed > storage.size:
            raise FileError(
                f"its external data {location!r} is too short: it has {storage.size:,} bytes, and the tensor "
                f"{proto.name!r} ends at {offset + needed:,}. Download or copy it again."
            )
        return storage, offset

    def _check_tensor(self, proto: AnyTensor) -> None:
        if isinstance(proto, SparseTensorProto):
            self._check_tensor(proto.values)
            self._check_tensor(proto.indices)
            check_sparse(proto)
        elif not _is_external(proto):
            check_inline(proto)
        elif proto.raw_data:  # onnx.load can leave a tensor marked after it has read the data in.
            _make_inline(proto, proto.raw_data)
            check_inline(proto)
        elif byte_count(proto) <= wire.INLINE_BYTES:
            _make_inline(proto, self._bytes(proto))
        else:
            self._locate(proto)


_NEED_DECODING = {*PACKED_DTYPES, TensorProto.BOOL}


def _parse(opened: Opened) -> ModelProto:
    if not opened.storage.size:
        raise FileError("it is empty.")
    with opened.storage.mapped() as data:
        try:
            proto = wire.skim(data)
        except RecursionError:
            raise FileError(TOO_DEEP) from None
        except DecodeError as error:
            raise FileError(diagnose(data[:HEAD_BYTES], error)) from None
        if not proto.HasField("graph"):
            raise FileError(diagnose(data[:HEAD_BYTES], None))
    return proto


def _is_external(proto: TensorProto) -> bool:
    return proto.data_location == TensorProto.EXTERNAL


def _make_inline(proto: TensorProto, data: bytes) -> None:
    proto.raw_data = data
    proto.ClearField("data_location")
    proto.ClearField("external_data")


def _allocate(
    proto: AnyTensor, axes: Sequence[int] | None, device: Device
) -> tuple[torch.Tensor, torch.Tensor]:
    """An empty result, and a view of it with the axes in their stored order."""
    values = proto.values if isinstance(proto, SparseTensorProto) else proto
    if values.data_type not in HOLDING_DTYPES:
        raise UnsupportedError(f"the tensor {values.name!r} holds strings, which torch has no dtype for.")
    dims, dtype = proto.dims[:], HOLDING_DTYPES[values.data_type]
    if axes is None:
        result = torch.empty(dims, dtype=dtype, device=device)
        return result, result
    if sorted(axes) != list(range(len(dims))):
        raise FileError(
            f"the tensor {values.name!r} has shape {dims}, so {list(axes)} cannot order its axes."
        )
    result = torch.empty([dims[axis] for axis in axes], dtype=dtype, device=device)
    return result, result.permute([list(axes).index(axis) for axis in range(len(dims))])
