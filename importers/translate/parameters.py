"""Which of a file's constants are parameters."""

import re
from functools import cache

import onnx
import torch

from roundtrip.importers.frontend.fixed_tensors import PARAMETER_NAME
from roundtrip.importers.frontend.stated_kinds import was_parameter
from roundtrip.onnx.graph import Value
from roundtrip.onnx.schemas import inputs_of

# Inputs that have a gradient in theory, but are statistics, scales, bounds or tables.
_FIXED = {
    "BatchNormalization": {3, 4},
    "Clip": {1, 2},
    "Pow": {1},
    "Where": {0},
    "Pad": {1, 2},
    "Attention": {3},
    "OneHot": {1, 2},
    "GroupQueryAttention": {12, 13},
}
_ALL_FIXED = re.compile(
    r".*(Quantize|Dequantize|Integer|NBits|Bnb4).*|QLinear.*|QMoE|Equal|Less.*|Greater.*|Is.*|.*Like|Range"
)
_BUFFER_NAME = re.compile(
    r"masks?[\d_:]*$|running_(mean|var)|moving_(mean|variance)|inv_freq|(cos|sin)_cache", re.I
)
# Added to scores, anything lower than this hides them.
_MASKING = -1e4


def trains(value: Value) -> bool:
    tensor, name = value.constant, value.name
    if tensor is None or value.fixed or not (value.weight and value.is_float):
        return False
    # A single number is a constant of some formula, unless its name or the exporter says otherwise.
    # One that has several readers may also stand for equal constants.
    is_known = PARAMETER_NAME.fullmatch(name) or (was_parameter(value) and len(value.uses) == 1)
    if _BUFFER_NAME.search(name) or (tensor.numel() <= 1 and not is_known):
        return False
    readers = [node for node, index in value.uses if _learns(node.domain, node.op_type, node.version, index)]
    added = all(node.op_type in ("Add", "Where") for node in readers)
    return bool(readers) and not (added and _is_mask(tensor))


def _is_mask(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    lowest = float(tensor.min())
    # Swin's hides with -100.
    return lowest <= _MASKING or (lowest <= -100 and bool(((tensor == lowest) | (tensor == 0)).all()))


@cache
def _learns(domain: str, operator: str, opset: int, index: int) -> bool:
    if index in _FIXED.get(operator, ()) or (
        _ALL_FIXED.fullmatch(operator) and (operator, index) != ("CastLike", 0)
    ):
        return False
    if not (inputs := inputs_of(domain, operator, opset)):
        return True
    category = inputs[min(index, len(inputs) - 1)].differentiation_category
    return bool(category != onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable)
