"""onnxruntime, as the judge that we did not write."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx
from onnx import TensorProto
from torch import Tensor

from roundtrip.onnx.dtypes import from_numpy, to_numpy
from roundtrip.onnx.runtime import import_onnxruntime

_REFUSALS = ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
# It has a kernel for these wherever it has any.
_USUAL_TYPES = {TensorProto.UNDEFINED, TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL}


def refusals(names: Sequence[str] = _REFUSALS) -> tuple[type[Exception], ...]:
    """The classes of its errors, which share no base."""
    return tuple(getattr(import_onnxruntime().capi.onnxruntime_pybind11_state, name) for name in names)


class Runtime:
    def __init__(self, proto: onnx.ModelProto) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        names = [value.name for value in self.session.get_inputs()]
        results = self.session.run(None, dict(zip(names, map(to_numpy, inputs), strict=True)))
        return [from_numpy(part) for item in results for part in (item if isinstance(item, list) else [item])]


def runtime_for(proto: onnx.ModelProto) -> Runtime | None:
    """None if onnxruntime lacks a kernel for one of the rarer dtypes, or cannot be handed one."""
    ends = {value.type.tensor_type.elem_type for value in (*proto.graph.input, *proto.graph.output)}
    operators = {node.op_type for node in proto.graph.node}
    stored = {tensor.data_type for tensor in proto.graph.initializer}
    # It loads the first kind and fails when it runs. For the second it has no kernel in any dtype.
    is_double_recurrent = TensorProto.DOUBLE in stored and not operators.isdisjoint({"RNN", "GRU", "LSTM"})
    is_new_random = proto.opset_import[0].version >= 22 and any(op.startswith("Random") for op in operators)
    if TensorProto.BFLOAT16 in ends or is_double_recurrent or is_new_random:
        return None
    try:
        return Runtime(proto)
    except refusals(["NotImplemented"]):
        casts = {a.i for node in proto.graph.node for a in node.attribute if a.name == "to"}
        if (ends | casts | stored) <= _USUAL_TYPES:
            raise
        return None


@cache
def newest_opset() -> int:
    def loads(opset: int) -> Any:
        header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
        try:
            return Runtime(onnx.parser.parse_model(header + "g (float x) => (float y) { y = Identity(x) }"))
        except refusals():
            return None

    return next(filter(loads, range(onnx.defs.onnx_opset_version(), 0, -1)))
