"""From a flat Program to the tree of modules that the model's author wrote."""

from dataclasses import replace
from typing import Any

from roundtrip.importers.frontend.node_scopes import Path
from roundtrip.importers.hierarchy.graphs import ForwardWriter
from roundtrip.importers.hierarchy.layer_paths import find_addresses
from roundtrip.importers.hierarchy.module_calls import Cutter
from roundtrip.importers.hierarchy.node_groups import (
    NodeGroup,
    assign_groups,
    list_groups,
    size_nodes,
    with_blocks,
)
from roundtrip.importers.hierarchy.placement import place_groups
from roundtrip.importers.hierarchy.repeated_blocks import find_blocks
from roundtrip.importers.hierarchy.size_reads import SizeReads
from roundtrip.importers.hierarchy.tree import Module
from roundtrip.importers.hierarchy.weights import Tensors, add_layers, tie_and_untie
from roundtrip.importers.translate.flat import Flat
from roundtrip.ir.graph import Attr, Block, CallNode, ForwardGraph, Ref, attrs_of, leaves, map_tree
from roundtrip.ir.program import Program, join


def nest(flat: Flat) -> Program:
    """The same computation, with the flat Program's layers and tensors moved into a tree."""
    class_spec = flat.program.root.class_spec
    assert class_spec is not None
    [graph] = class_spec.graphs
    assign_groups(nodes := graph.nodes)
    of_sizes = size_nodes(nodes)
    groups = list_groups(nodes, of_sizes, flat)

    addresses = find_addresses(groups, flat)
    place_groups(groups, addresses)
    if _is_nameless(groups, addresses):
        unnamed = [group for group in groups if addresses.keys().isdisjoint(group.layers)]
        find_blocks(unnamed, {path[0] for path in addresses.values()})

    root = _named_modules(groups, addresses)
    layers = add_layers(root, groups, addresses, flat)
    tie_and_untie(groups, layers, flat)
    tensors = Tensors(root, flat, groups, named=bool(addresses))
    for name in flat.program.root.tensors():
        root.at(tensors.home(name) or ())
    root.sort()
    root.settle()

    sizes = SizeReads(of_sizes, flat.shapes)
    body = sizes.spread(nodes, graph.output, NodeGroup(path=()), {})
    body = _with_paths(body, (), layers, tensors)
    cutter = Cutter(root)
    own = cutter.cut(body.nodes, body.output)
    writer = ForwardWriter(root, sizes, _roles(groups, graph))
    for module in reversed(list(root.walk())):
        if module in cutter.calls:
            writer.write(module, cutter.calls[module])
    body = writer.body(root, own, body.output, leaves(graph.inputs, Ref))
    name = writer.class_for(root) or class_spec.name
    graphs = (replace(graph, nodes=body.nodes, output=body.output),)
    # A norm that never updates its statistics was not meant to use a batch's.
    fixed = tuple(path for path, spec in root.spec.walk() if spec.settings.get("momentum") == 0)
    root.spec.class_spec = replace(class_spec, name=name, graphs=graphs, keep_eval=fixed)
    # Identical layers at one path were merged, so point each flat layer at the merged spec.
    for name in flat.layers.keys() & layers.keys():
        flat.layers[name].spec = layers[name].spec
    root.spec.layer = "Sequential" if root.is_list else "Module"
    return Program(root.spec, flat.program.interface)


def _is_nameless(groups: list[NodeGroup], addresses: dict[str, Path]) -> bool:
    weighted = [group for group in groups if group.weighted]
    named = [group for group in weighted if not addresses.keys().isdisjoint(group.layers)]
    flat = not any(group.path or group.inner for group in groups)
    return flat and len(named) * 2 < len(weighted)


def _named_modules(groups: list[NodeGroup], addresses: dict[str, Path]) -> Module:
    """The tree of the modules that the file names."""
    root = Module()
    for group in groups:
        module = root.at(group.path or ())
        module.first = min(module.first, group.position)
        named = [root.at(addresses[name]) for name in group.layers if name in addresses]
        module.has_groups |= bool(group.targets) or not named
    for scope in dict.fromkeys(group.scope for group in groups if group.scope):
        for depth, kind in enumerate(scope.classes):
            if found := root.get(scope.path[:depth]):
                found.kind = kind
    return root


def _with_paths(block: Block, path: Path, layers: dict[str, Module], tensors: Tensors) -> Block:
    """The block, with each layer and tensor called by its path in the tree."""

    def renamed(tree: Any, reader: Path) -> Any:
        def rename(leaf: Any) -> Any:
            if type(leaf) is not Attr:
                return leaf
            name, _, rest = leaf.path.partition(".")
            return Attr(join(layers[name].path, rest) if name in layers else tensors.path(name, reader))

        return map_tree(rename, tree)

    def convert(node: CallNode) -> CallNode:
        own, target, args, kwargs = node.origin.path, node.target, node.args, node.kwargs
        if attrs := attrs_of(node):
            if len(attrs) > (type(target) is Attr):
                args, kwargs = renamed((args, kwargs), own)
            node = CallNode(node.out, renamed(target, own), args, kwargs, node.region, node.origin)
        return with_blocks(node, lambda inner: _with_paths(inner, own, layers, tensors))

    return Block(block.inputs, tuple(map(convert, block.nodes)), renamed(block.output, path))


def _roles(groups: list[NodeGroup], graph: ForwardGraph) -> dict[Ref, str]:
    """Parameter names for the values that are passed beside the main input, such as masks."""
    roles = {ref: name for name, item in graph.inputs.items() for ref in leaves(item, Ref)}
    for group in groups:
        if group.auxiliary:
            masks = any("mask" in roles.get(ref, "") for ref in group.reads)
            roles |= dict.fromkeys(group.makes, "mask" if masks else "extra")
    main = next((group.reads[0] for group in groups if group.weighted and group.reads), None)
    return {ref: role for ref, role in roles.items() if ref != main}
