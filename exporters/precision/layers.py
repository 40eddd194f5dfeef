"""Finding the layers of a graph that can be quantised, and getting them ready for it."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from roundtrip.exporters.precision.protos import (
    Readers,
    all_graphs,
    attributes_of,
    readers_in,
    remove_unread,
    set_nodes,
    set_values,
    with_inner,
)

# Which input is the weight, for the operators that have integer kernels.
WEIGHT_AT = {"MatMul": 1, "Gemm": 1, "Conv": 1, "Gather": 0}
RECURRENT = {"LSTM", "GRU", "RNN"}
_LAYERS = {*WEIGHT_AT, *RECURRENT, "ConvTranspose", "Einsum"}
# What may stand between a weight and its layer: a transpose, the order of gates, or a weight norm.
_ON_THE_WAY = {"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Mul", "Div"}
_FARTHEST = 6
_GATES = {"Gelu", "Erf", "Sigmoid", "Tanh", "Swish"}
_IN_GATES = _GATES | {"Add", "Mul", "Div", "Pow", "Split", "Slice"}


def free_names(graph: GraphProto, learnt: set[str]) -> None:
    """Quantising adds these endings to a weight's name, whether or not another tensor has that name."""
    endings = ("quantized", "scale", "scales", "zero_point", "zero_points", "Q4")
    wanted, readers = {f"{name}_{ending}" for name in learnt for ending in endings}, readers_in(graph)
    for tensor in graph.initializer:
        if tensor.name in wanted:
            for node, index in readers[tensor.name]:
                node.input[index] += "_original"
            tensor.name += "_original"


def direct_readers(
    graph: GraphProto, learnt: set[str], operators: set[str], nested: bool
) -> dict[str, list[NodeProto]]:
    """The weights that only one of these operators reads, each as its weight, with those nodes."""
    readers, captured = readers_in(graph), _captured(graph)
    # Only the main graph gets 8-bit arithmetic, and none of the values that a branch reads.
    outermost = {node.name for node in graph.node if captured.isdisjoint(node.output)}

    def takes(node: NodeProto, index: int, rank: int) -> bool:
        return (
            not node.domain
            and node.op_type in operators
            and index == WEIGHT_AT[node.op_type]
            and (rank == 2 or node.op_type == "Conv")
            and (nested or node.name in outermost)
            and (node.op_type != "Gather" or not attributes_of(node).get("axis"))
        )

    return {
        tensor.name: [node for node, _ in uses]
        for tensor in graph.initializer
        if tensor.name in learnt and (uses := readers[tensor.name])
        if len({node.op_type for node, _ in uses}) == 1 and all(takes(*use, len(tensor.dims)) for use in uses)
    }


def _captured(graph: GraphProto) -> set[str]:
    """The names that are read in branches and loops."""
    return {name for node in graph.node for inner in with_inner(node)[1:] for name in inner.input}


def gemms_to_matmuls(graph: GraphProto, learnt: set[str]) -> None:
    """The weight is stored transposed under its own name, from which `load` names the layer."""
    weights = {
        name: nodes
        for name, nodes in direct_readers(graph, learnt, {"Gemm"}, nested=True).items()
        if all(attributes_of(node) == {"transB": 1} for node in nodes)
    }
    for tensor in graph.initializer:
        if tensor.name in weights:
            set_values(tensor, numpy_helper.to_array(tensor).T)
    # Inner graphs first, since setting a graph's nodes copies them.
    for inner in reversed(list(all_graphs(graph))):
        nodes = []
        for node in inner.node:
            nodes.append(node)
            if node.op_type == "Gemm" and node.input[1] in weights:
                node.op_type = "MatMul"
                del node.attribute[:]
                if node.input[2:]:
                    product = f"{node.name}_product"
                    nodes.append(
                        helper.make_node("Add", [product, node.input.pop()], node.output, f"{node.name}_bias")
                    )
                    node.output[0] = product
        set_nodes(inner, nodes)


def fold_gate_orders(graph: GraphProto, learnt: set[str], opset: int) -> set[str]:
    """Store recurrent weights as their nodes take them, so that they load as layers. Returns their names."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    makers, inputs = (
        {name: node for node in graph.node for name in node.output},
        {x.name for x in graph.input},
    )

    def sources(name: str) -> list[str]:
        """In the order of computing, and ending with the name itself."""
        node = makers.get(name)
        found = node.input if node and node.op_type in _ON_THE_WAY else []
        return [*(source for other in found if other for source in sources(other)), name]

    folded: dict[str, Any] = {}
    for node in graph.node:
        for index, role in [(1, "weight_ih"), (2, "weight_hh")] if node.op_type in RECURRENT else ():
            names = dict.fromkeys(sources(node.input[index]))
            steps, given = (
                [makers[x] for x in names if x in makers],
                [stored[x] for x in names if x in stored],
            )
            is_fixed = inputs.isdisjoint(names) and all(step.op_type in _ON_THE_WAY for step in steps)
            if steps and is_fixed and not learnt.isdisjoint(names):
                from onnx.reference import ReferenceEvaluator

                part = helper.make_graph(steps, "", [], [ValueInfoProto(name=node.input[index])], given)
                node.input[index] = f"{node.name}/{role}"
                (folded[node.input[index]],) = ReferenceEvaluator(part, {"": opset}).run(None, {})
    graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in folded.items())
    remove_unread(graph)
    return set(folded)


def separate_tables(graph: GraphProto, learnt: set[str]) -> None:
    """A product would take a table's rows as the integers that they are, and be no layer on floats."""
    readers, nodes = readers_in(graph), []
    for node in graph.node:
        nodes.append(node)
        is_table = node.op_type == "Gather" and node.input[0] in learnt
        if is_table and any(reader.op_type == "MatMul" for reader, _ in readers[node.output[0]]):
            nodes.append(helper.make_node("Identity", [f"{node.name}_rows"], node.output, f"{node.name}_end"))
            node.output[0] = f"{node.name}_rows"
    set_nodes(graph, nodes)


def fold_norms(graph: GraphProto, learnt: set[str]) -> None:
    """A BatchNorm between a convolution and its rounding would keep both from using the integer kernel."""
    readers, stored = readers_in(graph), {tensor.name: tensor for tensor in graph.initializer}
    outside, folded = {value.name for value in (*graph.input, *graph.output)}, set()
    outermost = {node.name for node in graph.node}
    for conv in graph.node:
        uses = readers[conv.output[0]] if conv.op_type == "Conv" and conv.input[1] in learnt else []
        if len(uses) != 1 or (norm := uses[0][0]).op_type != "BatchNormalization" or norm.output[1:]:
            continue
        names = [*conv.input[1:], *norm.input[1:]]
        is_own = all(name in stored and len(readers[name]) == 1 for name in names)
        if not is_own or not outside.isdisjoint([*names, conv.output[0]]) or norm.name not in outermost:
            continue
        weight, *bias, gain, shift, mean, variance = (numpy_helper.to_array(stored[name]) for name in names)
        factor = gain / np.sqrt(variance + np.float32(attributes_of(norm).get("epsilon", 1e-5)))
        set_values(stored[conv.input[1]], weight * factor.reshape(-1, *[1] * (weight.ndim - 1)))
        if not bias:
            conv.input.append(f"{conv.input[1].removesuffix('weight')}bias")
            conv.input[2] += "_folded" * (conv.input[2] in stored)
            stored[conv.input[2]] = graph.initializer.add(name=conv.input[2])
        set_values(stored[conv.input[2]], (sum(bias) - mean) * factor + shift)
        conv.output[0] = norm.output[0]
        folded.add(norm.name)
    set_nodes(graph, [node for node in graph.node if node.name not in folded])
    remove_unread(graph)


def reaches_layer(name: str, readers: Readers, steps: int = _FARTHEST) -> bool:
    return any(
        node.op_type in _LAYERS
        or (
            steps
            and node.op_type in _ON_THE_WAY
            and any(reaches_layer(x, readers, steps - 1) for x in node.output)
        )
        for node, _ in readers[name]
    )


def around_gates(graph: GraphProto) -> set[str]:
    """The names of the products on both sides of a GELU, SiLU or other gate."""
    touching = defaultdict(list)
    computed = {name for node in graph.node for name in node.output}
    for node in graph.node:
        for name in computed.intersection([*node.input, *node.output]):
            touching[name].append(node)
    found, seen = set[str](), set[str]()
    for gate in (node for node in graph.node if node.op_type in _GATES):
        values, before, after = [gate.output[0]], set[str](), set[str]()
        for name in values:
            for node in () if name in seen else touching[name]:
                if node.op_type == "MatMul":
                    (before if name in node.output else after).add(node.name)
                elif node.op_type in _IN_GATES:
                    values += [*node.input, *node.output]
            seen.add(name)
        found |= before | after if before and after else set()
    return found
