"""Replacing the nodes that spell a layer by one node that calls it."""

from collections import defaultdict
from contextlib import suppress

from roundtrip.importers.frontend.node_scopes import common_scope, restore_names
from roundtrip.importers.patterns import PATTERNS
from roundtrip.importers.patterns.layer import RECOGNISED
from roundtrip.importers.patterns.multihead import multihead
from roundtrip.importers.patterns.quantised import quantised_layer, rounding
from roundtrip.importers.patterns.recurrent_loops import loops_to_operators
from roundtrip.importers.patterns.registry import NoMatch, Pattern, Replacement
from roundtrip.importers.patterns.reshapes import sizeless_reshape
from roundtrip.importers.patterns.transposes import sink_transposes
from roundtrip.onnx.graph import Graph, Node, Value


def recognise(prepared: Graph) -> None:
    """Rewrite a graph in place, subgraphs included. What matches no pattern stays as it is."""
    for graph in list(prepared.walk())[::-1]:
        loops_to_operators(graph)
    for graph in list(prepared.walk()):
        sink_transposes(graph)
        _recognise_in(graph)


def _recognise_in(graph: Graph) -> None:
    nodes = list(graph.nodes)
    operators = {node.op_type for node in nodes}
    by_root: defaultdict[str, list[Pattern]] = defaultdict(list)
    for pattern in PATTERNS:
        if (roots := pattern.formula.roots & operators) and pattern.formula.possible(operators):
            for root in roots:
                by_root[root].append(pattern)
    restore_names(graph)
    # Layers first, since one may have a rounding inside it.
    for find in (quantised_layer, rounding):
        for node in nodes:
            if node.graph is graph and (made := find(node)):
                _replace(graph, made.outputs[0].producer or node, made)
    layers = []
    # Last to first, so that a formula is seen whole before any part of it.
    for node in reversed(nodes):
        if node.op_type in by_root and node.graph is graph and not node.domain:
            for pattern in by_root[node.op_type]:
                if made := pattern.replacement(node):
                    layers.append(_replace(graph, node, made))
                    break
    for node in reversed(layers):
        with suppress(NoMatch):
            if node.graph is graph and (made := multihead(node)) and made.is_closed():
                _replace(graph, made.outputs[0].producer or node, made)
    # Reshapes are simplified last, because the patterns above match on them.
    for node in reversed(nodes):
        if node.graph is graph and (made := sizeless_reshape(node)):
            _replace(graph, node, made)
    graph.tidy()


def _replace(graph: Graph, root: Node, made: Replacement) -> Node:
    scope = common_scope([made.home] if made.home else made.nodes)
    if list(made.outputs) == root.outputs:
        node, maybe_dead = root, root.inputs
        node.set_inputs(made.inputs)
    else:
        outputs, maybe_dead = [Value(old.name, old.type) for old in made.outputs], list(made.outputs)
        graph.add(node := Node(root.operation, made.inputs, outputs, root.name, root.notes), root)
        for old, new in zip(made.outputs, outputs):
            old.replace_with(new)
    node.domain, node.rule, node.place = RECOGNISED, made.rule, scope
    while maybe_dead:
        value = maybe_dead.pop()
        if (maker := value and value.producer) and maker.graph is graph and not maker.is_read():
            maybe_dead += maker.inputs
            maker.remove()
    return node
