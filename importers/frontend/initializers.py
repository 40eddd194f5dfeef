"""The values of a file's initializers and Constant nodes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from onnx import AttributeProto, GraphProto, TensorProto, helper

from roundtrip.errors import FileError
from roundtrip.importers.frontend.constants import make_constant
from roundtrip.importers.frontend.name_uses import NameUses
from roundtrip.importers.frontend.shape_arithmetic import Numbers
from roundtrip.onnx.dtypes import HOLDING_DTYPES
from roundtrip.onnx.graph import Value
from roundtrip.onnx.io import OnnxFile
from roundtrip.onnx.io.graph_checks import AnyTensor
from roundtrip.onnx.types import FLOATS

_MOST_INDICES = 4096
_INDICES = (TensorProto.INT32, TensorProto.INT64)
_LISTED = {"int": TensorProto.INT64, "float": TensorProto.FLOAT, "string": TensorProto.STRING}


class Initializers:
    """Large tensors are read to `device`, and the others to the CPU."""

    def __init__(self, file: OnnxFile, device: torch.device, uses: NameUses) -> None:
        self._file, self._device, self._uses = file, device, uses
        # Files repeat the same few axes and scalars thousands of times, under a new name each.
        self._repeated: dict[Any, Value] = {}

    def initializers(self, graph: GraphProto, all_of_them: bool) -> dict[str, Value]:
        """Unless all are asked for, those that nothing reads are left out."""
        protos: dict[str, AnyTensor] = {item.name: item for item in graph.initializer[:]}
        protos |= {item.values.name: item for item in graph.sparse_initializer}
        reads = self._uses.reads
        return self._read({name: item for name, item in protos.items() if all_of_them or name in reads}, True)

    def constant(self, name: str, attributes: Sequence[AttributeProto]) -> Value:
        """The value of a Constant node."""
        proto, weight = _tensor_in(attributes), not self._uses.has_float_initializers
        if type(proto) is not TensorProto or len(dims := proto.dims[:]) > 1 or proto.data_location:
            return self._read({name: proto}, weight)[name]
        dtype = proto.data_type
        if weight and dtype != TensorProto.INT64:
            return self._read({name: proto}, weight)[name]
        key = dtype, *dims, proto.raw_data or proto.SerializeToString()
        if key not in self._repeated:
            self._repeated[key] = self._read({name: proto}, weight=False)[name]
        return self._repeated[key]

    def literal(self, name: str, dtype: int, numbers: Numbers) -> Value:
        """The result of shape arithmetic on constants."""
        key = dtype, repr(numbers)
        if key not in self._repeated:
            tensor = torch.tensor(numbers, dtype=HOLDING_DTYPES[dtype], device="cpu")
            self._repeated[key] = make_constant(name, tensor, dtype, weight=False)
        return self._repeated[key]

    def _read(self, protos: dict[str, AnyTensor], weight: bool) -> dict[str, Value]:
        large = {name: item for name, item in protos.items() if _is_large(item)}
        transposed = {index: (1, 0) for index, pair in enumerate(large.items()) if self._is_transposed(*pair)}
        loaded = self._file.tensors(list(large.values()), self._device, transposed) if large else []
        tensors = {name: loaded[at].T if at in transposed else loaded[at] for at, name in enumerate(large)}
        if small := [name for name in protos if name not in large]:
            for name, tensor in zip(small, self._file.tensors([protos[name] for name in small])):
                tensors[name] = tensor.T.contiguous().T if self._is_transposed(name, protos[name]) else tensor
        values = {}
        for name, tensor in tensors.items():
            proto = protos[name]
            dtype = (proto if type(proto) is TensorProto else proto.values).data_type
            values[name] = make_constant(name, tensor, dtype, weight=weight)
            values[name].read_at_run_time = name in self._uses.read_at_run_time
        return values

    def _is_transposed(self, name: str, proto: AnyTensor) -> bool:
        """Whether to read it straight into the layout of `nn.Linear`, which then needs no copy."""
        is_matrix = type(proto) is TensorProto and len(proto.dims) == 2 and proto.data_type in FLOATS
        return is_matrix and self._uses.is_linear_weight(name)


def _is_large(proto: AnyTensor) -> bool:
    """Short tables of indices are read even for the meta device, since patterns look at their values."""
    if type(proto) is not TensorProto or not proto.data_location:
        return False
    return proto.data_type not in _INDICES or math.prod(proto.dims) > _MOST_INDICES


def _tensor_in(attributes: Sequence[AttributeProto]) -> AnyTensor:
    if len(attributes) != 1:
        raise FileError(f"a Constant node has {len(attributes)} attributes, and must have one.")
    [attribute] = attributes
    if attribute.type == AttributeProto.TENSOR:
        return attribute.t
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        return attribute.sparse_tensor
    kind = AttributeProto.AttributeType.Name(attribute.type).lower().removesuffix("s")
    if kind not in _LISTED:
        raise FileError(f"a Constant node holds a {kind}.")
    value = helper.get_attribute_value(attribute)
    dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
    return helper.make_tensor("Constant", _LISTED[kind], dims, values)
