"""Weights as bytes, under the names that onnxruntime's quantiser gives them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from roundtrip.exporters.precision.dithering import Grid, dithered
from roundtrip.exporters.precision.protos import set_values

Array = NDArray[Any]
# For signed weights that meet rounded activations. Without VNNI, onnxruntime adds pairs of such products in
# 16 bits, which would saturate, and give wrong results on most AVX2 processors.
SAFE_LIMIT = 64


class Quantised(NamedTuple):
    integers: Array
    scale: Array
    zero: Array

    def unsigned(self) -> "Quantised":
        integers, zero = (x.view(np.uint8) ^ np.uint8(128) for x in (self.integers, self.zero))
        return Quantised(integers, self.scale, zero)


def per_slice(tensor: TensorProto, axis: int, limit: int, least: Any = 0) -> Quantised:
    """From `-limit` to `limit`, with a scale of at least `least` for each slice along `axis`."""
    values = np.moveaxis(dithered(numpy_helper.to_array(tensor), Grid(limit, True, axis)), axis, 0)
    rows = values.reshape(len(values), -1)
    scale: Array = np.maximum(np.abs(rows).max(1) / np.float32(limit), least, dtype=np.float32)
    scale[scale < np.finfo(np.float32).tiny] = 1
    levels = rows / scale[:, None]
    is_kernel = values.ndim > 2 and axis == 0
    levels = _balanced(levels.reshape(*values.shape[:2], -1)) if is_kernel else np.rint(levels)
    integers = np.moveaxis(levels.clip(-limit, limit).reshape(values.shape), 0, axis).astype(np.int8)
    return Quantised(integers, scale, np.zeros(len(scale), np.int8))


def per_tensor(tensor: TensorProto) -> Quantised:
    values = dithered(numpy_helper.to_array(tensor), Grid(255, False))
    scale, zero = unsigned_scaling(float(values.min(initial=0)), float(values.max(initial=0)))
    return Quantised((np.rint(values / scale) + zero).clip(0, 255).astype(np.uint8), scale, zero)


def unsigned_scaling(low: float, high: float) -> tuple[Array, Array]:
    step = (high - low) / 255
    step = step if step >= np.finfo(np.float32).tiny else 1
    return np.array(step, np.float32), np.array(round(-low / step), np.uint8)


def store(graph: GraphProto, tensor: TensorProto, parts: Quantised) -> None:
    tensor.name, *scaling = stored_names(tensor.name)
    set_values(tensor, parts.integers)
    graph.initializer.extend(map(numpy_helper.from_array, parts[1:], scaling))


def stored_names(name: str) -> list[str]:
    return [f"{name}_quantized", f"{name}_scale", f"{name}_zero_point"]


def dequantising(name: str, axis: int) -> NodeProto:
    """The node that makes a stored tensor again, under its old name."""
    label = f"{name}_DequantizeLinear"
    return helper.make_node("DequantizeLinear", stored_names(name), [name], label, axis=axis)


def _balanced(levels: Array) -> Array:
    """Rounded so that each kernel keeps its sum, and so does each filter.

    Neighbouring pixels are alike, and channels after a ReLU share their sign, so errors that add up to
    nothing cancel in the result.
    """
    sums = levels.sum(2, np.float64)
    return _apportioned(levels, _apportioned(sums, np.rint(sums.sum(1))))


def _apportioned(levels: Array, totals: Array) -> Array:
    """Integers with these sums over the last axis. Those with the largest remainders are rounded up."""
    floors = np.floor(levels)
    ranks = (floors - levels).argsort(kind="stable").argsort()
    rounded: Array = floors + (ranks < (totals - floors.sum(-1, np.float64))[..., None])
    return rounded
