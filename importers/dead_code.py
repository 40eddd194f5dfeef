"""Dead-code elimination on a file's own nodes, so that one which nothing reads needs no rule."""

from collections.abc import Iterable, MutableSequence

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto


def eliminate_dead_code(model: ModelProto) -> None:
    """In place. The nodes have to be in topological order."""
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
