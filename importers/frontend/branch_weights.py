"""Making one weight of those that both branches of an If have, as the two halves of a merged decoder do."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from roundtrip.importers.frontend.node_scopes import place_of
from roundtrip.onnx.graph import Graph, Node, Value


def share_between_branches(graph: Graph) -> None:
    """Where one module reads equal weights in both branches, have it read the same one."""
    for node in graph.all_nodes():
        if len(node.graphs) == 2:
            _share(*node.graphs.values())


def _share(first: Graph, second: Graph) -> None:
    known: defaultdict[Any, list[Value]] = defaultdict(list)
    for key, _, _, value in reversed(list(_weights(first))):
        known[key].append(value)
    are_equal = cache(lambda one, other: one is other or one.constant.equal(other.constant))
    for key, node, index, value in list(_weights(second)) if known else ():
        if not (others := known.get(key)):
            continue
        # Untrained weights are all alike, so those of one module are paired in order.
        other = others.pop() if others[1:] else others[0]
        if not are_equal(value, other):
            continue
        if len(set(key[-1])) > 1:
            # Its other readers follow, so that a tied weight stays tied.
            value.replace_with(other)
        else:
            node.set_inputs([*node.inputs[:index], other, *node.inputs[index + 1 :]])


def _weights(graph: Graph) -> Iterator[tuple[Any, Node, int, Value]]:
    """Each use of a weight, with a key that is the same for its use in the other branch."""
    for node in graph.nodes:
        for index, value in enumerate(node.inputs):
            tensor = value.constant if value and value.weight and value.is_float else None
            if value and tensor is not None and tensor.numel() > 1 and not tensor.is_meta:
                corner = tuple(tensor[(slice(2),) * tensor.ndim].flatten()[:8].tolist())
                path = scope.path if (scope := place_of(node)) else ()
                # With no module's name to go by, equal numbers are evidence only if they vary.
                if path or len(set(corner)) > 1:
                    yield (path, node.op_type, index, value.type, corner), node, index, value
