"""Reading a file: its skeleton, which is the model without large tensors, and each tensor on request."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from onnx import SparseTensorProto, TensorProto, numpy_helper

from roundtrip import limits
from roundtrip.budget import Budget, charged_to
from roundtrip.errors import FileError, UnsupportedError
from roundtrip.onnx.dtypes import HOLDING_DTYPES, PACKED_DTYPES, from_numpy
from roundtrip.onnx.io import wire_format
from roundtrip.onnx.io.graph_checks import AnyTensor, check_structure
from roundtrip.onnx.io.skeleton import parse
from roundtrip.onnx.io.sources import Opened, Source, blaming, describe, open_source
from roundtrip.onnx.io.storage import DataFile, Storage
from roundtrip.onnx.io.streaming import Transfer, fill
from roundtrip.onnx.io.tensor_checks import Extent, check_inline, check_sparse, densify, extent_of

Device = str | torch.device

_PART_BYTES = 1 << 20
# Tied weights can share their bytes, but a small file must not ask for them without end.
_MOST_SHARERS = 4
# Types whose stored bytes are not those of the tensor.
_CODED = frozenset({*PACKED_DTYPES, TensorProto.BOOL})


@contextmanager
def read(source: "Source | OnnxFile") -> Iterator["OnnxFile"]:
    """Open a model and check it, without reading its weights.

    >>> roundtrip.save(nn.Linear(4, 2), "m.onnx", torch.randn(3, 4))
    >>> with read("m.onnx") as file:
    ...     weights = file.tensors(file.proto.graph.initializer)
    """
    if isinstance(source, OnnxFile):
        yield source
        return
    name = describe(source)
    with ExitStack() as stack:
        with blaming(f"read {name}"):
            file = OnnxFile(name, open_source(source, stack))
        with charged_to(file.budget):
            yield file


class OnnxFile:
    """An open model. In `proto`, tensors with over 1 KiB of raw data are marked as external and hold none."""

    def __init__(self, name: str, opened: Opened) -> None:
        self.name = name
        self.path = opened.path
        # Each meta tensor that was handed out, with what it stands for and the order of its axes.
        self.meta_tensors: list[tuple[torch.Tensor, AnyTensor, Sequence[int] | None]] = []
        self._find_data = opened.find_data
        self._storages: dict[str, Storage] = {wire_format.SAME_FILE: opened.storage}
        self._claimed_bytes: Counter[str] = Counter()
        self._extents: dict[bytes, Extent] = {}
        self._densified_bytes = 0
        self.budget = Budget(opened.storage.size, self._external_size)
        self.proto, self._escaped = parse(opened)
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
        transfers: list[Transfer] = []
        device, orders = torch.device(device), permutations or {}
        with blaming(f"read {self.name}"):
            results = [self._start(item, orders.get(at), device, transfers) for at, item in enumerate(protos)]
            if transfers:
                fill(transfers)
        return results

    def read_part(self, proto: AnyTensor, window: Sequence[slice], target: torch.Tensor) -> None:
        """`target.copy_(tensor(proto)[window])`, given a slice for each axis. Other rows are not read."""
        if not (isinstance(proto, TensorProto) and _is_plain(proto)):
            target.copy_(self.tensor(proto)[tuple(window)])
            return
        extent, dims = self._extent(proto), proto.dims[:]
        row_bytes = extent.length // dims[0]
        offset = extent.offset + (window[0].start or 0) * row_bytes
        buffer = torch.empty([max(_PART_BYTES // row_bytes, 1), *dims[1:]], dtype=_dtype(proto), device="cpu")
        with blaming(f"read {self.name}"):
            for block in target.split(len(buffer)) if target.numel() else ():
                rows = buffer[: len(block)]
                fill([Transfer(self._storage(extent), offset, rows)])
                block.copy_(rows[:, *window[1:]])
                offset += rows.nbytes

    def make_inline(self, proto: TensorProto) -> None:
        """Put a tensor's data into its message."""
        if _is_external(proto):
            with blaming(f"read {self.name}"):
                self.budget.allocate((extent := self._extent(proto)).length)
                _make_inline(proto, self._bytes(extent))

    def find_all_data(self) -> None:
        """Check that all external data is there, without reading it. That of a hub file is fetched."""
        with blaming(f"read {self.name}"):
            for extent in self._extents.values():
                self._storage(extent)

    def _external_size(self) -> int:
        self.find_all_data()
        # By identity, since one file has many spellings.
        found = [storage.status for storage in self._storages.values() if isinstance(storage, DataFile)]
        return sum({(item.st_dev, item.st_ino): item.st_size for item in found}.values())

    def _start(
        self, proto: AnyTensor, axes: Sequence[int] | None, device: torch.device, transfers: list[Transfer]
    ) -> torch.Tensor:
        """The result, which is either complete or left for `transfers` to fill."""
        if device.type == "meta":
            self.meta_tensors.append((_allocate(proto, axes, device)[0], proto, axes))
            return self.meta_tensors[-1][0]
        self.budget.allocate(math.prod(proto.dims[:]) * _dtype(proto).itemsize)
        if isinstance(proto, TensorProto) and _is_plain(proto):
            extent = self._extent(proto)
            storage = self._storage(extent)
            result, stored = _allocate(proto, axes, device)
            transfers.append(Transfer(storage, extent.offset, stored))
        else:
            values = self._decode(proto)
            if axes is None:
                return values.to(device, copy=True, memory_format=torch.contiguous_format)
            result, stored = _allocate(proto, axes, device)
            stored.copy_(values)
        return result

    def _decode(self, proto: AnyTensor) -> torch.Tensor:
        if isinstance(proto, SparseTensorProto):
            return densify(proto, self._decode(proto.values), self._decode(proto.indices))
        dtype = _dtype(proto)
        if (data := proto.raw_data) and proto.data_type not in _CODED:
            return torch.frombuffer(bytearray(data), dtype=dtype).view(proto.dims[:])
        if _is_external(proto):
            data = self._bytes(self._extent(proto))
            proto = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data)
        array = numpy_helper.to_array(proto)
        # Any byte but zero is true, and torch's kernels rely on its being one.
        return from_numpy(array.view("uint8") != 0 if proto.data_type == TensorProto.BOOL else array)

    def _extent(self, proto: TensorProto) -> Extent:
        if (key := proto.SerializeToString()) not in self._extents:
            self._extents[key] = extent_of(proto)
        return self._extents[key]

    def _bytes(self, extent: Extent) -> bytes:
        storage, data = self._storage(extent), bytearray(extent.length)
        storage.read_into(memoryview(data), extent.offset)
        return bytes(data)

    def _storage(self, extent: Extent) -> Storage:
        location, end = extent.location, extent.offset + extent.length
        if location not in self._storages:
            self._storages[location] = self._find_data(os.fsdecode(self._escaped.get(location, location)))
        storage = self._storages[location]
        if end > storage.size:
            raise FileError(
                f"its external data {location!r} is too short: it has {storage.size:,} bytes, and the tensor "
                f"{extent.name!r} ends at {end:,}. Download or copy it again."
            )
        if self._claimed_bytes[location] > _MOST_SHARERS * storage.size + limits.MAX_CONSTANT_BYTES:
            raise FileError(f"its tensors overlap in {location!r} so much that they are past the limit.")
        return storage

    def _check_tensor(self, proto: AnyTensor) -> None:
        if isinstance(proto, SparseTensorProto):
            self._check_tensor(proto.values)
            self._check_tensor(proto.indices)
            self._densified_bytes += check_sparse(proto)
            if self._densified_bytes > limits.MAX_CONSTANT_BYTES:
                limit = f"{limits.MAX_CONSTANT_BYTES:,}"
                raise FileError(f"its sparse tensors would take more than {limit} bytes, which is the limit.")
        elif proto.HasField("segment"):
            raise FileError(
                f"the tensor {proto.name!r} is stored in segments, which onnx itself cannot read."
            )
        elif not _is_external(proto):
            check_inline(proto)
        elif proto.raw_data:  # onnx marks a tensor as external before it moves the data out.
            _make_inline(proto, proto.raw_data)
            check_inline(proto)
        else:
            extent = self._extent(proto)
            self._claimed_bytes[extent.location] += extent.length
            if extent.length <= wire_format.INLINE_BYTES:
                _make_inline(proto, self._bytes(extent))


def _is_external(proto: TensorProto) -> bool:
    return proto.data_location == TensorProto.EXTERNAL


def _is_plain(proto: TensorProto) -> bool:
    """Whether it can be read straight into a tensor, with no decoding."""
    return _is_external(proto) and proto.data_type not in _CODED


def _make_inline(proto: TensorProto, data: bytes) -> None:
    proto.raw_data = data
    proto.ClearField("data_location")
    proto.ClearField("external_data")


def _dtype(proto: AnyTensor) -> torch.dtype:
    values = proto.values if isinstance(proto, SparseTensorProto) else proto
    if values.data_type not in HOLDING_DTYPES:
        raise UnsupportedError(
            f"the tensor {values.name!r} holds strings, which torch has no dtype for. "
            'With `unknown="keep"`, `load` keeps the nodes that read it as opaque steps.'
        )
    return HOLDING_DTYPES[values.data_type]


def _allocate(
    proto: AnyTensor, axes: Sequence[int] | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """An empty result, and a view of it with the axes in their stored order."""
    dims, dtype = proto.dims[:], _dtype(proto)
    if axes is None:
        result = torch.empty(dims, dtype=dtype, device=device)
        return result, result
    if sorted(axes) != list(range(len(dims))):
        raise FileError(f"{list(axes)} is not an order for the axes of a tensor of shape {dims}.")
    result = torch.empty([dims[axis] for axis in axes], dtype=dtype, device=device)
    return result, result.permute([list(axes).index(axis) for axis in range(len(dims))])
