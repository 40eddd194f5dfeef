"""Which dtypes and opsets the installed onnxruntime can run, so that the harness skips only the others."""

from functools import cache

import onnx
from onnx import TensorProto

from roundtrip.onnx.runtime import CannotRun, NoKernel, Runtime

# If onnxruntime implements an operator at all, it does so for these.
_USUAL_TYPES = {TensorProto.UNDEFINED, TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL}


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
        return Runtime(proto).start()
    except NoKernel:
        casts = {a.i for node in proto.graph.node for a in node.attribute if a.name == "to"}
        if (ends | casts | stored) <= _USUAL_TYPES:
            raise
        return None


@cache
def newest_opset() -> int:
    def loads(opset: int) -> bool:
        header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
        try:
            Runtime(onnx.parser.parse_model(header + "g (float x) => (float y) { y = Identity(x) }")).start()
        except CannotRun:
            return False
        return True

    return next(filter(loads, range(onnx.defs.onnx_opset_version(), 0, -1)))
