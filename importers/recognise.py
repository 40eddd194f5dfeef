"""Replacing the nodes that spell a layer by one node that calls it."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import onnx_ir as ir

from roundtrip.importers.patterns import PATTERNS
from roundtrip.importers.patterns.multihead import multihead
from roundtrip.importers.patterns.reshapes import sizeless_reshape
from roundtrip.importers.patterns.table import Mismatch, Pattern, Replacement
from roundtrip.importers.places import common_place, restore_names
from roundtrip.importers.recognised import RECOGNISED


def recognise(model: ir.Model) -> None:
    """Rewrite a prepared model in place, subgraphs included. What matches no pattern stays as it is."""
    for graph in list(model.graphs()):
        _recognise_in(graph)


def _recognise_in(graph: ir.Graph) -> None:
    nodes = list(graph)
    operators = {node.op_type for node in nodes}
    by_root: defaultdict[str, list[Pattern]] = defaultdict(list)
    for pattern in PATTERNS:
        if pattern.formula.possible(operators):
            for root in pattern.formula.roots:
                by_root[root].append(pattern)
    restore_names(graph)
    in_order, layers = True, []
    # Last to first, so that a formula is seen whole before any part of it.
    for node in reversed(nodes):
        if node.op_type in by_root and node.graph is graph and not node.domain:
            found = (made for pattern in by_root[node.op_type] for made in pattern.replacements(node))
            if made := next((m for m in found if all(n.graph is graph for n in m.nodes)), None):
                in_order &= all(value.producer() is node for value in made.outputs)
                layers.append(_replace(graph, node, made))
    for node in reversed(layers):
        with suppress(Mismatch):
            if node.graph is graph and (made := multihead(node)) and made.is_closed():
                _replace(graph, made.outputs[0].producer() or node, made)
    # Only now, as the layers above are known by their reshapes.
    for node in reversed(nodes):
        if node.graph is graph and (made := sizeless_reshape(node)):
            _replace(graph, node, made)
    if not in_order:
        graph.sort()


def _replace(graph: ir.Graph, root: ir.Node, made: Replacement) -> ir.Node:
    place = common_place([made.home] if made.home else made.nodes)
    if tuple(made.outputs) == tuple(root.outputs):
        # The usual case, and much cheaper than a new node.
        node, unread = root, [value for value in root.inputs if value is not None]
        node.domain = RECOGNISED
        node.resize_inputs(len(made.inputs))
        for index, value in enumerate(made.inputs):
            if node.inputs[index] is not value:
                node.replace_input_with(index, value)
    else:
        outputs = [ir.Value(name=old.name, type=old.type, shape=old.shape) for old in made.outputs]
        node = ir.Node(RECOGNISED, root.op_type, made.inputs, outputs=outputs, name=root.name)
        node.metadata_props.update(root.metadata_props)
        graph.insert_after(root, node)
        for old, new in zip(unread := list(made.outputs), outputs):
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    node.meta.data.update(rule=made.rule, place=place)
    _remove_unread(graph, unread)
    return node


def _remove_unread(graph: ir.Graph, values: Iterable[ir.Value]) -> None:
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node and node.graph is graph and not any(v.uses() or v.is_graph_output() for v in node.outputs):
            pending += [value for value in node.inputs if value is not None]
            graph.remove(node, safe=True)
