"""Int8 and int4 weights, through onnxruntime's quantisers.

Signed weights that meet 8-bit activations keep to 7 bits. Without VNNI, onnxruntime adds pairs of such
products in 16 bits, which would saturate, and give wrong results on most AVX2 processors.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from roundtrip.errors import ExportError
from roundtrip.exporters.precision.dithering import Grid, dithered
from roundtrip.exporters.precision.layers import (
    RECURRENT,
    WEIGHT_AT,
    around_gates,
    direct_readers,
    fold_gate_orders,
    fold_norms,
    free_names,
    gemms_to_matmuls,
    reaches_layer,
    removable_activations,
    separate_tables,
)
from roundtrip.exporters.precision.protos import (
    Feeds,
    all_graphs,
    attributes_of,
    readers_in,
    set_nodes,
    set_values,
    written,
)
from roundtrip.exporters.precision.quiet import quietly

_BLOCK_SIZE = 32
_SMALL_TABLE = 1 << 20


def to_int8(model: ModelProto, learnt: set[str], calibration: Iterable[Feeds] | None) -> bool:
    """In place. Returns whether it had anything to quantise."""
    learnt = _prepared(model, learnt)
    if calibration is None:
        gemms_to_matmuls(model.graph, learnt)
        separate_tables(model.graph, learnt)
        # onnxruntime's dynamic convolution has one scale for all filters, and is slower than the float one.
        operators = {"MatMul", "Gather"}
    else:
        fold_norms(model.graph, learnt)
        operators = set(WEIGHT_AT)
    layers = direct_readers(model.graph, learnt, operators, nested=False)
    # The quantisers give a table one scale. A small one is better with one a row, and cheap to dequantise.
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _SMALL_TABLE and any(
            x.op_type == "Gather" for x in layers.get(tensor.name, ())
        ):
            del layers[tensor.name]
    if calibration is None:
        # A transformer's feed-forward blocks see outliers, which leave too few steps for the other values.
        gated = around_gates(model.graph)
        layers = {name: nodes for name, nodes in layers.items() if gated.isdisjoint(x.name for x in nodes)}
    _dither(model.graph, layers, partial(_byte_grid, is_static=calibration is not None))
    # Between two roundings, onnxruntime may move one of the others into an integer kernel.
    limit = 64 if layers and calibration is not None else 127
    has_others = _store_in_bytes(model.graph, learnt - layers.keys(), limit)
    if not layers:
        return has_others
    chosen = [node.name for nodes in layers.values() for node in nodes]
    with quietly("quantise the model"):
        from onnxruntime import quantization

        quantise: Callable[..., None] = quantization.quantize_dynamic
        if calibration is not None:
            # Where such a node follows a layer, the range of the rounding does its work.
            operators |= {"Relu", "Clip"}
            chosen += [node.name for node in removable_activations(model.graph)]
            quantise = partial(
                quantization.quantize_static,
                calibration_data_reader=SimpleNamespace(get_next=partial(next, iter(calibration), None)),
                activation_type=quantization.QuantType.QUInt8,
                # A product's integer kernel can return floats, so that scores need not be rounded.
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
            )
        with written(model) as path:
            quantise(
                path,
                result := path.with_name("result.onnx"),
                op_types_to_quantize=sorted(operators),
                nodes_to_quantize=chosen,
                per_channel=True,
                reduce_range=True,
                use_external_data_format=True,
            )
            model.CopyFrom(onnx.load(result))
    for tensor in model.graph.initializer:
        if tensor.name.endswith("_scale") and not np.isfinite(numpy_helper.to_array(tensor)).all():
            raise ExportError(
                f"`{tensor.name[:-6]}` is not finite on the `calibration` data. Check that data."
            )
    return True


def to_int4(model: ModelProto, learnt: set[str]) -> bool:
    """In place. Returns whether anything has 4 bits now. Layers with no 4-bit kernel get 8."""
    learnt = _prepared(model, learnt)
    gemms_to_matmuls(model.graph, learnt)
    if not (layers := direct_readers(model.graph, learnt, {"MatMul", "Gather"}, nested=True)):
        return False
    _dither(model.graph, layers, lambda node: Grid(15, False, int(node.op_type == "MatMul"), _BLOCK_SIZE))
    _store_in_bytes(model.graph, learnt - layers.keys(), 127)
    with quietly("quantise the model"):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        chosen = {node.name for nodes in layers.values() for node in nodes}
        names = (node.name for graph in all_graphs(model.graph) for node in graph.node)
        quantiser = MatMulNBitsQuantizer(
            model,
            block_size=_BLOCK_SIZE,
            is_symmetric=False,
            nodes_to_exclude=[name for name in names if name not in chosen],
            op_types_to_quantize=tuple({node.op_type for nodes in layers.values() for node in nodes}),
        )
        quantiser.process()
    return True


def _prepared(model: ModelProto, learnt: set[str]) -> set[str]:
    """The names of the weights, once the graph is ready for either quantiser."""
    opset = next(item.version for item in model.opset_import if not item.domain)
    learnt = learnt | fold_gate_orders(model.graph, learnt, opset)
    free_names(model.graph, learnt)
    return learnt


def _byte_grid(node: NodeProto, is_static: bool) -> Grid:
    if node.op_type == "Gather":
        return Grid(127 if is_static else 255, False)
    return Grid(64, True, 0 if node.op_type == "Conv" or attributes_of(node).get("transB") else 1)


def _dither(graph: GraphProto, layers: dict[str, list[NodeProto]], grid: Callable[[NodeProto], Grid]) -> None:
    for tensor in graph.initializer:
        if tensor.name in layers:
            set_values(tensor, dithered(numpy_helper.to_array(tensor), grid(layers[tensor.name][0])))


def _store_in_bytes(graph: GraphProto, weights: set[str], limit: int) -> bool:
    """Put behind a DequantizeLinear the weights that no quantiser takes. Their arithmetic stays float."""
    readers, added = readers_in(graph), []
    for tensor in list(graph.initializer):
        name, wide = tensor.name, [axis for axis, size in enumerate(tensor.dims) if size > 1]
        if name not in weights or len(wide) < 2 or not reaches_layer(name, readers):
            continue
        is_transposed = all(node.op_type == "MatMul" and index == 1 for node, index in readers[name])
        # A recurrent layer's first axis is its direction.
        is_recurrent = all(node.op_type in RECURRENT for node, _ in readers[name])
        axis = 1 if is_recurrent else wide[-1 if is_transposed else 0]
        values = dithered(numpy_helper.to_array(tensor), Grid(limit, True, axis))
        others = tuple(other for other in range(values.ndim) if other != axis)
        scale: Any = np.abs(values).max(others, keepdims=True) / np.float32(limit)
        scale[scale < np.finfo(np.float32).tiny] = 1
        tensor.name = f"{name}_quantized"
        set_values(tensor, np.rint(values / scale).astype(np.int8))
        parts = {f"{name}_scale": scale.ravel(), f"{name}_zero_point": np.zeros(scale.size, np.int8)}
        graph.initializer.extend(numpy_helper.from_array(part, key) for key, part in parts.items())
        label = f"{name}_DequantizeLinear"
        added.append(helper.make_node("DequantizeLinear", [tensor.name, *parts], [name], label, axis=axis))
    set_nodes(graph, [*added, *graph.node])
    return bool(added)
