"""Int8 weights, and int4 ones through onnxruntime's quantiser."""

import math
from collections.abc import Iterable

from onnx import GraphProto, ModelProto, helper, numpy_helper

from roundtrip.exporters.precision.calibrated import round_to_ranges
from roundtrip.exporters.precision.dithering import Grid, dithered
from roundtrip.exporters.precision.dynamic import round_in_each_run
from roundtrip.exporters.precision.layers import (
    RECURRENT,
    around_gates,
    direct_readers,
    fold_gate_orders,
    fold_norms,
    free_names,
    gemms_to_matmuls,
    reaches_layer,
    separate_tables,
)
from roundtrip.exporters.precision.protos import Feeds, all_graphs, readers_in, set_nodes, set_values
from roundtrip.exporters.precision.quiet import quietly
from roundtrip.exporters.precision.weights import dequantising, per_slice, per_tensor, store, stored_names

_BLOCK_SIZE = 32
_SMALL_TABLE = 1 << 20


def to_int8(model: ModelProto, learnt: set[str], calibration: Iterable[Feeds] | None) -> bool:
    """In place. Returns whether it had anything to quantise."""
    graph, learnt = model.graph, _prepared(model, learnt)
    if calibration is None:
        gemms_to_matmuls(graph, learnt)
        separate_tables(graph, learnt)
        # onnxruntime's dynamic convolution has one scale for all filters, and is slower than the float one.
        layers = direct_readers(graph, learnt, {"MatMul"}, nested=False)
        # A transformer's feed-forward blocks see outliers, which leave too few steps for the other values.
        gated = around_gates(graph)
        taken = {name for name, nodes in layers.items() if gated.isdisjoint(x.name for x in nodes)}
        round_in_each_run(graph, taken)
    else:
        fold_norms(graph, learnt)
        layers = direct_readers(graph, learnt, {"MatMul", "Gemm", "Conv"}, nested=False)
        taken = round_to_ranges(model, layers, calibration)
    # Between two roundings, onnxruntime may move one of the others into an integer kernel. Those for unsigned
    # weights do not saturate.
    unsigned = bool(taken) and calibration is not None
    taken |= _store_large_tables(graph, learnt)
    return _store_in_bytes(graph, learnt - taken, unsigned) or bool(taken)


def to_int4(model: ModelProto, learnt: set[str]) -> bool:
    """In place. Returns whether anything has 4 bits now. Layers with no 4-bit kernel get 8."""
    learnt = _prepared(model, learnt)
    gemms_to_matmuls(model.graph, learnt)
    if not (layers := direct_readers(model.graph, learnt, {"MatMul", "Gather"}, nested=True)):
        return False
    for tensor in model.graph.initializer:
        if nodes := layers.get(tensor.name):
            grid = Grid(15, False, int(nodes[0].op_type == "MatMul"), _BLOCK_SIZE)
            set_values(tensor, dithered(numpy_helper.to_array(tensor), grid))
    _store_in_bytes(model.graph, learnt - layers.keys())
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
    """The names of the weights, once the graph is ready to be quantised."""
    opset = next(item.version for item in model.opset_import if not item.domain)
    learnt = learnt | fold_gate_orders(model.graph, learnt, opset)
    free_names(model.graph, learnt)
    return learnt


def _store_large_tables(graph: GraphProto, learnt: set[str]) -> set[str]:
    """Only their rows are dequantised. A small one is better with a scale a row, and cheap to do whole."""
    readers, added = direct_readers(graph, learnt, {"Gather"}, nested=False), []
    tables = {x.name: x for x in graph.initializer if x.name in readers and math.prod(x.dims) > _SMALL_TABLE}
    for name, table in tables.items():
        store(graph, table, per_tensor(table))
        for node in readers[name]:
            rows, node.output[0] = node.output[0], f"{node.name}_quantized"
            node.input[0], *scaling = stored_names(name)
            label = f"{node.name}_DequantizeLinear"
            added.append(helper.make_node("DequantizeLinear", [*node.output, *scaling], [rows], label))
    graph.node.extend(added)
    return set(tables)


def _store_in_bytes(graph: GraphProto, weights: set[str], unsigned: bool = False) -> bool:
    """Put behind a DequantizeLinear the weights that are left over. Their arithmetic stays float."""
    readers, added = readers_in(graph), []
    for tensor in list(graph.initializer):
        name, wide = tensor.name, [axis for axis, size in enumerate(tensor.dims) if size > 1]
        if name not in weights or len(wide) < 2 or not reaches_layer(name, readers):
            continue
        is_transposed = all(node.op_type == "MatMul" and index == 1 for node, index in readers[name])
        # A recurrent layer's first axis is its direction.
        is_recurrent = all(node.op_type in RECURRENT for node, _ in readers[name])
        axis = 1 if is_recurrent else wide[-1 if is_transposed else 0]
        parts = per_slice(tensor, axis, 127)
        store(graph, tensor, parts.unsigned() if unsigned else parts)
        added.append(dequantising(name, axis))
    set_nodes(graph, [*added, *graph.node])
    return bool(added)
