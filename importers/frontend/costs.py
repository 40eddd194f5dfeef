"""What reading a node is charged to `roundtrip.budget`, including the work that later stages do for it."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import onnx
import torch
from torch.overrides import TorchFunctionMode

from roundtrip.budget import ITEM_STEPS, NODE_STEPS, spend
from roundtrip.importers.frontend.shape_arithmetic import as_list
from roundtrip.onnx.graph import Operation, Value

_BYTES_PARSED_PER_STEP = 8
_BYTES_COPIED_PER_STEP = 200
_ELEMENTS_MADE_PER_STEP = 10
# How many of their arguments multiply the size of the result.
_COUNTS: dict[Any, int] = {torch.Tensor.repeat_interleave: 1, torch.Tensor.new_zeros: 2}


def of_reading(node: onnx.NodeProto, caller: str) -> int:
    return NODE_STEPS + (int(node.ByteSize()) + len(caller)) // _BYTES_PARSED_PER_STEP


def of_interface(body: onnx.GraphProto | onnx.FunctionProto) -> int:
    if isinstance(body, onnx.FunctionProto):
        items = len(body.attribute_proto) + len(body.opset_import)
    else:
        items = len(body.initializer) + len(body.sparse_initializer) + len(body.value_info)
    return ITEM_STEPS * (items + len(body.input) + len(body.output))


def of_values(values: Sequence[Value | None]) -> int:
    """Later stages visit each value's axes, and a constant may be scanned or copied."""
    steps = len(values)
    for value in values:
        if value is not None:
            steps += len(value.type.shape or ()) + len(value.type.wrappers)
            steps += len(value.numbers) if type(value.numbers) is list else 0
            if value.constant is not None and not value.constant.is_meta:
                steps += value.constant.nbytes // _BYTES_COPIED_PER_STEP
    return steps


def of_arguments(operation: Operation, inputs: Sequence[Value | None]) -> int:
    """Attributes, and inputs that stand for lists of numbers, are handled item by item."""
    items = 0
    for value, kind in zip(inputs, operation.rule.numbers if operation.rule else ()):
        if kind and value:
            items += math.prod(abs(size) for size in value.known_shape or () if type(size) is int)
    for name, setting in operation.settings.items():
        if isinstance(setting, torch.Tensor):
            items += math.prod(size or 1 for size in setting.shape)
        elif isinstance(setting, list | str):
            items += len(setting)
        # Rules count up to an axis.
        if name.endswith(("axis", "axes")):
            items += sum(abs(axis) for axis in as_list(setting) if type(axis) is int)
    return ITEM_STEPS * items


class Broadcasts(TorchFunctionMode):
    """Charges, before they run, the torch calls whose result can be larger than any operand."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        shapes = [arg.shape[::-1] for arg in args if isinstance(arg, torch.Tensor) and not arg.is_meta]
        counts = [arg for arg in args[1 : _COUNTS.get(func, 0) + 1] if type(arg) is int]
        if len(shapes) > 1 or (shapes and counts):
            elements = math.prod(max(*sizes, 1) for sizes in zip_longest(*shapes, fillvalue=1))
            elements *= abs(math.prod(counts))
            spend(elements // _ELEMENTS_MADE_PER_STEP)
        return func(*args, **kwargs or {})
