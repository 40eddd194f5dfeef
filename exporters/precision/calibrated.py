"""Layers that round their input to the range that it had on the user's batches, as QDQ nodes.

In some networks a few roundings ruin the result, and no statistic of the rounded value shows which. So they
are tried on the first batch, and the layers that do the most harm keep their float arithmetic.
"""

import math
from collections.abc import Iterable
from itertools import accumulate, chain

import numpy as np
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from roundtrip.errors import ExportError
from roundtrip.exporters.precision.protos import (
    Feeds,
    attributes_of,
    copy_of,
    readers_in,
    with_inner,
    written,
)
from roundtrip.exporters.precision.ranges import ranges_of
from roundtrip.exporters.precision.weights import (
    SAFE_LIMIT,
    Quantised,
    dequantising,
    per_slice,
    store,
    stored_names,
    unsigned_scaling,
)
from roundtrip.onnx.runtime import CannotRun, Runtime

# The nodes that read each weight.
Layers = dict[str, list[NodeProto]]
# The squared error over the result's variance. This much is a cosine of 0.99.
_MOST_HARM = 0.02
_MOST_TRIALS = 32


def round_to_ranges(model: ModelProto, layers: Layers, calibration: Iterable[Feeds]) -> set[str]:
    """Returns the weights that it has stored."""
    graph, batches = model.graph, iter(calibration)
    first, inputs = next(batches), {value.name for value in graph.input}
    stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
    # An int32 cannot hold a bias that rules a class out.
    biases = {
        bias for nodes in layers.values() for node in nodes for bias in node.input[2:] if bias in stored
    }
    infinite = {bias for bias in biases if not np.isfinite(numpy_helper.to_array(stored[bias])).all()}
    layers = {
        name: nodes for name, nodes in layers.items() if all(infinite.isdisjoint(x.input) for x in nodes)
    }
    if not layers:
        return set()
    try:
        plan = _Plan(model, layers, chain([first], batches))
        chosen = set(_harmless(model, plan, first))
    except CannotRun as error:
        raise ExportError(f"cannot calibrate the model, since {error}") from error
    for name in layers:
        plan.store_layer(graph, name, stored, name in chosen)
    plan.add_roundings(graph, [name for name in layers if name in chosen])
    return set(layers)


class _Plan:
    def __init__(self, model: ModelProto, layers: Layers, batches: Iterable[Feeds]) -> None:
        self.layers, self._readers = layers, readers_in(model.graph)
        # The values that each weight's layers round.
        self.ends = {name: [x for node in nodes for x in self._ends(node)] for name, nodes in layers.items()}
        ranges = ranges_of(model, self.values_of(layers), batches)
        for name, found in ranges.items():
            if not all(map(math.isfinite, found)):
                raise ExportError(f"`{name}` is not finite on the `calibration` data. Check that data.")
        self._scalings = {name: unsigned_scaling(*found) for name, found in ranges.items()}

    def _ends(self, node: NodeProto) -> list[str]:
        """A product's integer kernel can return floats, and a convolution's cannot."""
        if node.op_type != "Conv":
            return [node.input[0]]
        uses = self._readers[node.output[0]]
        # The kernel's saturation does the work of such a node.
        is_bounded = len(uses) == 1 and uses[0][0].op_type in ("Relu", "Clip") and uses[0][1] == 0
        return [node.input[0], (uses[0][0] if is_bounded else node).output[0]]

    def values_of(self, weights: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(x for name in weights for x in self.ends[name]))

    def axis(self, weight: str) -> int:
        node = self.layers[weight][0]
        return 0 if node.op_type == "Conv" or attributes_of(node).get("transB") else 1

    def add_roundings(self, graph: GraphProto, weights: list[str], switched: bool = False) -> None:
        readers, taken = readers_in(graph), set(weights)
        # Between convolutions, sums and pools run on bytes too. A transformer's residual stream must not.
        for_all = set(self.values_of(name for name in weights if self.layers[name][0].op_type == "Conv"))
        for x in self.values_of(weights):
            (integers, *given), y = stored_names(f"{x}_static"), f"{x}_static_rounded"
            graph.initializer.extend(map(numpy_helper.from_array, self._scalings[x], given))
            graph.node.append(helper.make_node("QuantizeLinear", [x, *given], [integers], f"{x}_Quantize"))
            graph.node.append(
                helper.make_node("DequantizeLinear", [integers, *given], [y], f"{x}_Dequantize")
            )
            y = _switch(graph, x, y) if switched else y
            for node, index in readers[x]:
                if x in for_all or not taken.isdisjoint(node.input):
                    node.input[index] = y

    def store_layer(
        self, graph: GraphProto, name: str, stored: dict[str, TensorProto], is_rounded: bool
    ) -> None:
        axis = self.axis(name)
        biases = [
            (stored[bias], self._scalings[node.input[0]][0])
            for node in self.layers[name]
            for bias in node.input[2:]
            if bias in stored and stored[bias].dims == [stored[name].dims[axis]]
        ]
        # A bias must not overflow the int32 sums. onnxruntime has those for any layer between two roundings.
        sizes = [(abs(numpy_helper.to_array(bias)) + 1e-20) / step for bias, step in biases]
        least = np.max(sizes, 0) / 2**30 if sizes else 0
        weight = per_slice(stored[name], axis, SAFE_LIMIT if is_rounded else 127, least)
        store(graph, stored[name], weight if is_rounded else weight.unsigned())
        graph.node.append(dequantising(name, axis))
        for bias, step in biases:
            if is_rounded and len(self._readers[bias.name]) == 1:
                graph.node.append(dequantising(bias.name, 0))
                scale = step * weight.scale
                integers = np.rint(numpy_helper.to_array(bias) / scale).astype(np.int32)
                store(graph, bias, Quantised(integers, scale, np.zeros_like(integers)))


def _harmless(model: ModelProto, plan: _Plan, feeds: Feeds) -> list[str]:
    """As many of the layers as can be rounded, by their weights' names."""
    weights, results = list(plan.layers), _last_results(model.graph, plan.layers)
    with written(_with_switches(model, plan, results)) as path:
        runtime = Runtime.open(path, optimises=False)

        def run(chosen: list[str]) -> list[torch.Tensor]:
            on = {*chosen, *plan.values_of(chosen)}
            switches = {f"{x} on": torch.tensor(x in on) for x in (*weights, *plan.values_of(weights))}
            return list(map(runtime.run(feeds | switches).__getitem__, results))

        exact = run([])
        if _harm(run(weights), exact) <= _MOST_HARM:
            return weights
        size = math.ceil(len(weights) / _MOST_TRIALS)
        groups = [weights[start : start + size] for start in range(0, len(weights), size)]
        harms, ranked = zip(*sorted((_harm(run(group), exact), group) for group in groups))
    # The errors are about independent, so their squares add up.
    return [name for total, group in zip(accumulate(harms), ranked) if total <= _MOST_HARM for name in group]


def _last_results(graph: GraphProto, layers: Layers) -> list[str]:
    """Those of the layers that no other follows. An argmax or NMS after them would hide an error, or jump."""
    products = {node.output[0] for nodes in layers.values() for node in nodes}
    needed, found = set[str](), list[str]()
    for node in reversed(graph.node):
        if (is_needed := not needed.isdisjoint(node.output)) or node.output[0] in products:
            needed.update(name for reader in with_inner(node) for name in reader.input if name)
            found += [] if is_needed else node.output
    return found


def _with_switches(model: ModelProto, plan: _Plan, results: list[str]) -> ModelProto:
    """A copy in which a further input says for each weight and value whether it is rounded."""
    trial = copy_of(model)
    graph, readers = trial.graph, readers_in(trial.graph)
    plan.add_roundings(graph, list(plan.layers), switched=True)
    for tensor in model.graph.initializer:
        if (name := tensor.name) in plan.layers:
            rounded = graph.initializer.add(name=f"{name}_rounded")
            graph.node.append(dequantising(rounded.name, axis := plan.axis(name)))
            chosen = _switch(graph, name, rounded.name)
            store(graph, rounded, per_slice(tensor, axis, SAFE_LIMIT))
            for node, index in readers[name]:
                node.input[index] = chosen
    for name in set(results) - {value.name for value in graph.output}:
        graph.output.add(name=name)
    return trial


def _switch(graph: GraphProto, exact: str, rounded: str) -> str:
    graph.input.append(helper.make_tensor_value_info(f"{exact} on", TensorProto.BOOL, []))
    graph.node.append(helper.make_node("Where", [f"{exact} on", rounded, exact], [f"{exact} chosen"]))
    return f"{exact} chosen"


def _harm(found: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    pairs = [(x, y) for x, y in zip(found, exact) if x.shape == y.shape and y.numel() > 1]
    return max((float(((x - y).square().mean() / y.var()).nan_to_num()) for x, y in pairs), default=0)
