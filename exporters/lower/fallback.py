"""A call with no rule goes alone through torch's own exporter, and its nodes are copied in."""

from collections import ChainMap
from functools import partial
from typing import Any

import onnx
import torch

from roundtrip.exporters.lower import torch_exporter
from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.torch_exporter import ExportRequest
from roundtrip.ir import functions, tape
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import Var
from roundtrip.onnx.dtypes import HOLDING_DTYPES, from_numpy
from roundtrip.onnx.inference import unknown_size

# Operators that mean something else before these opsets.
_MEANT_SINCE = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "Resize": 13, "RoiAlign": 16, "Gemm": 11}
_MEANT_SINCE |= {"If": 11, "Loop": 11, "Scan": 11, "Gather": 11}


def export_alone(op: Builder, step: tape.Step, arguments: Tree, reason: Exception | None) -> list[Value]:
    """`reason` is why the call's rule declined, if it has one."""
    # torch's exporter knows no custom operators.
    is_torchs = functions.resolve(step.target) and not step.target.startswith("torch.ops.")
    if not is_torchs or leaves(step.args, tape.Body):
        raise reason or NotImplementedError("it has no rule")
    traced = leaves((step.args, step.kwargs), Var)
    template = map_tree(partial(_describe, op.hints), (step.args, step.kwargs))
    writes = traced.index(step.writes) if step.writes else None
    model = torch_exporter.export(
        ExportRequest(step.target, str(template), template, writes, 20 if op.opset >= 20 else 18)
    )
    if isinstance(model, str):
        raise NotImplementedError(f"{reason or 'it has no rule'}, and torch's exporter says: {model}")
    return _copy(op, model.graph, ChainMap(), *[op.tensor(value) for value in leaves(arguments, Value)])


def _describe(hints: dict[Any, int], leaf: Any) -> Any:
    def example(dim: tape.Dim) -> int:
        # torch's exporter takes sizes of 0 and 1 to be fixed.
        return (
            dim if type(dim) is int else int(dim.subs({s: max(hints.get(s, 3), 2) for s in dim.free_symbols}))
        )

    if type(leaf) is not Var:
        return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
    if leaf.shape is None and leaf.dtype != torch.int64:
        raise NotImplementedError("it has no rule that takes a number computed at run time")
    if leaf.shape is None:
        return torch_exporter.Input(None, (example(leaf.expr),), ())
    dynamic = tuple(axis for axis, dim in enumerate(leaf.shape) if type(dim) is not int)
    return torch_exporter.Input(leaf.dtype, tuple(map(example, leaf.shape)), dynamic)


def _copy(op: Builder, graph: onnx.GraphProto, outer: ChainMap[str, Value], *inputs: Value) -> list[Value]:
    values = outer.new_child({info.name: value for info, value in zip(graph.input, inputs, strict=True)})
    for tensor in graph.initializer:
        values[tensor.name] = op.constant(from_numpy(onnx.numpy_helper.to_array(tensor)))
    declared = {info.name: _parameter(info) for info in graph.value_info}
    for node in graph.node:
        attributes = {item.name: _attribute(op, item, values) for item in node.attribute}
        results = _copy_node(op, node, [values[name] if name else None for name in node.input], attributes)
        for name, value in zip(node.output, results):
            known = value.known_shape is not None or name not in declared
            values[name] = value if known else value.declare(declared[name].known_shape)
    return [values[info.name] for info in graph.output]


def _copy_node(
    op: Builder, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]
) -> list[Value]:
    if node.domain:
        raise NotImplementedError(f"it has no rule, and torch's exporter writes {node.domain}.{node.op_type}")
    if op.opset < _MEANT_SINCE.get(node.op_type, 0):
        raise TooOld(f"{node.op_type} means something else")
    if node.op_type == "Constant":
        return [op.constant(*attributes.values())]
    if node.op_type == "Identity":
        return inputs
    if node.op_type == "CastLike":
        return [op.cast(inputs[0], inputs[1].dtype)]
    if node.op_type == "Shape" and attributes and op.opset < 15:
        return [op.vector(op.sizes(inputs[0])[attributes.get("start") : attributes.get("end")])]
    return op.multi(node.op_type, len(node.output), *inputs, **attributes)


def _attribute(op: Builder, attribute: onnx.AttributeProto, values: ChainMap[str, Value]) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.GraphProto):
        return op.subgraph(partial(_copy, op, value, values), *map(_parameter, value.input))
    if isinstance(value, onnx.TensorProto):
        return from_numpy(onnx.numpy_helper.to_array(value))
    return value.decode() if isinstance(value, bytes) else value


def _parameter(info: onnx.ValueInfoProto) -> Value:
    tensor = info.type.tensor_type
    shape = tuple(dim.dim_value or unknown_size() for dim in tensor.shape.dim)
    return Value.of(
        HOLDING_DTYPES.get(tensor.elem_type, torch.float32), shape if tensor.HasField("shape") else None
    )
