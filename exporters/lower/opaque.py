"""Writing an opaque node back exactly as it was in the file that it was loaded from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx

from roundtrip.onnx.opaque_nodes import defined_in, graphs_in

# Its operator in our graph, so that no simplification takes it for its own.
OPAQUE = "Opaque"


@dataclass(frozen=True, eq=False)
class Original:
    # It has no inputs, and each output that is not omitted has some name.
    proto: onnx.NodeProto
    # The names by which its graphs read the last of our node's inputs.
    captures: Sequence[str]
    domains: Iterable[str]

    def connected(self, inputs: list[str], outputs: list[str], claim: Callable[[str], str]) -> onnx.NodeProto:
        """`claim` reserves a name like the given one, since no graph may reuse one from around it."""
        node = onnx.NodeProto()
        node.CopyFrom(self.proto)
        count = len(inputs) - len(self.captures)
        node.input[:] = inputs[:count]
        node.output[:] = [old and new for old, new in zip(self.proto.output, outputs)]
        graphs = list(graphs_in(node.attribute))
        inner = dict.fromkeys(name for graph in graphs for name in defined_in(graph))
        names = {name: claim(name) for name in inner} | dict(zip(self.captures, inputs[count:]))
        for graph in graphs:
            stored = [*graph.initializer, *(item.values for item in graph.sparse_initializer)]
            for items in (graph.input, graph.output, graph.value_info, stored):
                for item in items:
                    item.name = names.get(item.name, item.name)
            for links in (side for other in graph.node for side in (other.input, other.output)):
                links[:] = [names.get(name, name) for name in links]
        return node
