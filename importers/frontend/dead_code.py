"""Dead-code elimination, so that a node which nothing reads needs no rule."""

from collections.abc import Iterable, MutableSequence, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from roundtrip import budget
from roundtrip.importers.frontend import operations
from roundtrip.onnx.graph import Graph, Node, Value


def eliminate_dead_code(model: ModelProto) -> None:
    """On the file's own nodes, in place. The nodes have to be in topological order."""
    _prune_graph(model.graph)
    for function in model.functions:
        _prune(function.node, function.output)


def _prune_graph(graph: GraphProto) -> set[str]:
    return _prune(graph.node, [item.name for item in graph.output])


def _prune(nodes: MutableSequence[NodeProto], outputs: Iterable[str]) -> set[str]:
    """Returns the names that the remaining nodes read, with those of their subgraphs."""
    live = set(outputs)
    for index, node in reversed(list(enumerate(nodes[:]))):
        live.discard("")
        if live.isdisjoint(node.output[:]):
            del nodes[index]
            continue
        live.update(node.input[:])
        for attribute in node.attribute[:]:
            if attribute.type == AttributeProto.GRAPH:
                live |= _prune_graph(attribute.g)
            elif attribute.type == AttributeProto.GRAPHS:
                live.update(*map(_prune_graph, attribute.graphs))
    return live


def eliminate_dead_outputs(graph: Graph) -> None:
    """Drop the results of If, Loop and Scan that nothing reads, with the nodes that only they need."""
    for node in reversed(graph.nodes):
        if not node.is_read():
            node.remove()
        elif node.graphs:
            _drop_dead_outputs(node)
    graph.tidy()


def _drop_dead_outputs(node: Node) -> None:
    body = next(iter(node.graphs.values()))
    # Where the state starts among the node's inputs, the body's inputs and the body's outputs.
    given, taken, returned = (2, 2, 1) if node.op_type == "Loop" else (int(node.version < 9), 0, 0)
    carried = len(body.inputs) - taken - node.attributes.get("num_scan_inputs", 0)
    dead = {index for index, value in enumerate(node.outputs) if not value.is_read}
    # State is live if a live result needs it, in any later iteration.
    while state := {index for index in dead if index < carried}:
        live = _sources(_without(body.outputs, dead, returned))
        if not (needed := {index for index in state if body.inputs[taken + index] in live}):
            break
        dead -= needed
    for inner in node.graphs.values():
        kept = _without(inner.outputs, dead, returned)
        for value in inner.outputs:
            value.is_output = False
        inner.set_outputs(kept)
        inner.inputs = _without(inner.inputs, state, taken)
        eliminate_dead_outputs(inner)
    node.set_inputs(_without(node.inputs, state, given))
    node.outputs = _without(node.outputs, dead)
    for index, value in enumerate(node.outputs):
        value.index = index
    attributes = {
        name: _without(item, dead, -carried) if name.startswith("scan_output") else item
        for name, item in node.attributes.items()
    }
    node.operation = operations.make("", node.op_type, node.version, attributes, len(node.outputs))


def _without(items: Sequence[Any], dropped: set[int], first: int = 0) -> list[Any]:
    """The items that are not at the dropped positions, which count from `first`."""
    return [item for index, item in enumerate(items, -first) if index not in dropped]


def _sources(values: Sequence[Value]) -> set[Value]:
    found, pending, seen = set(values), list(values), set[Node]()
    while pending:
        if (node := pending.pop().producer) and node not in seen:
            seen.add(node)
            new = {value for value in node.needs() if value} - found
            found |= new
            pending += new
    budget.spend(len(found))
    return found
