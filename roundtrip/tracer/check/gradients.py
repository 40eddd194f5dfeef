"""The backward pass of the check, for models that have a `backward` of their own."""

import torch

from roundtrip.ir.dataflow import graphs_of
from roundtrip.ir.functions import WITH_BACKWARD
from roundtrip.ir.graph import CallNode, walk
from roundtrip.ir.program import Program
from roundtrip.tracer.introspection import torch_state


def custom_backwards(program: Program) -> list[CallNode]:
    graphs = {id(graph): graph for _, spec in program.root.walk() for graph in graphs_of(spec)}
    return [node for graph in graphs.values() for node in walk(graph.nodes) if node.target == WITH_BACKWARD]


def gradients(results: list[torch.Tensor], sources: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Of a fixed random mix of the results, so that no two errors cancel."""
    generator = torch.Generator().manual_seed(0)
    with torch_state.without_modes():
        results = [x for x in results if x.requires_grad]
        sources = {name: x for name, x in sources.items() if x.requires_grad}
        weights = [torch.randn(x.shape, generator=generator).to(x) for x in results]
    if not (results and sources):
        return {}
    # The mode has to stay on in each `backward`, which may write into a buffer or draw random numbers.
    found = torch_state.redispatch(
        torch.autograd.grad, (results, list(sources.values()), weights), {"materialize_grads": True}
    )
    return {f"the gradient of {name}": x for name, x in zip(sources, found)}
