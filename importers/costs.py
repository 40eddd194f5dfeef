"""The steps of `roundtrip.budget` that a node takes, with what later stages will do for it."""

from collections.abc import Sequence

import onnx
import torch

from roundtrip.budget import ITEM_STEPS, NODE_STEPS
from roundtrip.importers.graph import Operation, Value

_BYTES_PARSED_PER_STEP = 8
_BYTES_COPIED_PER_STEP = 200


def of_reading(node: onnx.NodeProto, caller: str) -> int:
    return NODE_STEPS + (node.ByteSize() + len(caller)) // _BYTES_PARSED_PER_STEP


def of_interface(body: onnx.GraphProto | onnx.FunctionProto) -> int:
    if isinstance(body, onnx.FunctionProto):
        items = len(body.attribute_proto) + len(body.opset_import)
    else:
        items = len(body.initializer) + len(body.sparse_initializer) + len(body.value_info)
    return ITEM_STEPS * (items + len(body.input) + len(body.output))


def of_values(values: Sequence[Value | None]) -> int:
    """Each has its axes looked at, and a constant may be scanned or copied."""
    steps = len(values)
    for value in values:
        if value is not None:
            steps += len(value.type.shape or ()) + len(value.type.wrappers)
            steps += len(value.numbers) if type(value.numbers) is list else 0
            if value.tensor is not None and not value.tensor.is_meta:
                steps += value.tensor.nbytes // _BYTES_COPIED_PER_STEP
    return steps


def of_arguments(operation: Operation, inputs: Sequence[Value | None]) -> int:
    """Attributes, and the constants that the rule takes as Python numbers, are handled item by item."""
    kinds = operation.rule.numbers if operation.rule else ()
    listed = [value.tensor for value, kind in zip(inputs, kinds) if kind and value]
    steps = 0
    for item in (*operation.settings.values(), *listed):
        if isinstance(item, torch.Tensor):
            steps += item.numel()
        elif isinstance(item, list | str):
            steps += len(item)
    return steps
