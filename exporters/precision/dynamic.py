"""Products that round their input in each run, in the nodes that onnxruntime fuses into one kernel."""

from collections.abc import Container

from onnx import GraphProto, TensorProto, helper

from roundtrip.exporters.precision.protos import set_nodes
from roundtrip.exporters.precision.weights import SAFE_LIMIT, per_slice, store, stored_names


def round_in_each_run(graph: GraphProto, weights: Container[str]) -> None:
    for tensor in [tensor for tensor in graph.initializer if tensor.name in weights]:
        store(graph, tensor, per_slice(tensor, 1, SAFE_LIMIT))
    nodes, rounded = [], set[str]()
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            nodes.append(node)
            continue
        (x, weight), label = node.input, f"{node.name}_quant"
        given = stored_names(f"{x}_dynamic")
        if x not in rounded:
            rounded.add(x)
            nodes.append(helper.make_node("DynamicQuantizeLinear", [x], given, f"{label}_input"))
        integers, scales, zeros = zip(given, stored_names(weight))
        sums, floats, scale = (f"{label}_{part}" for part in ("sums", "floats", "scale"))
        nodes += [
            helper.make_node("Mul", scales, [scale], f"{label}_scales_mul"),
            helper.make_node("MatMulInteger", [*integers, *zeros], [sums], label),
            helper.make_node("Cast", [sums], [floats], f"{label}_cast", to=TensorProto.FLOAT),
            helper.make_node("Mul", [floats, scale], node.output, f"{label}_output_scale_mul"),
        ]
    set_nodes(graph, nodes)
