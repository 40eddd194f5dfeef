"""Measuring the values inside a graph, by running it in onnxruntime."""

from collections.abc import Iterable, Sequence

import torch
from onnx import ModelProto, helper

from roundtrip.exporters.precision.protos import Feeds, copy_of, written
from roundtrip.onnx.runtime import Runtime


def ranges_of(model: ModelProto, names: Sequence[str], runs: Iterable[Feeds]) -> dict[str, list[float]]:
    """The least and the largest number in each of these values. Zero is between them."""
    probe, ends = copy_of(model), [(name, end) for name in names for end in ("Min", "Max")]
    for name, end in ends:
        probe.graph.node.append(helper.make_node(f"Reduce{end}", [name], [f"{name} {end}"], keepdims=0))
        probe.graph.output.add(name=f"{name} {end}")
    low = high = torch.zeros(len(names), dtype=torch.float32, device="cpu")
    with written(probe) as path:
        runtime = Runtime.open(path, optimises=False)
        for results in map(runtime.run, runs):
            found = low.new_tensor([float(results[f"{name} {end}"]) for name, end in ends])
            low, high = low.minimum(found[::2]), high.maximum(found[1::2])
    return dict(zip(names, torch.stack([low, high], 1).tolist()))
