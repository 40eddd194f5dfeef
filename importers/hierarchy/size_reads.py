"""Rematerialising sizes: each is read again where needed, so that no module takes one as an argument."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from typing import Any

from roundtrip import budget
from roundtrip.importers.hierarchy.node_groups import NodeGroup, with_blocks
from roundtrip.ir.graph import Block, CallNode, Ref, Tree, blocks_of, leaves, map_node, map_tree, reads

Shapes = dict[Ref, tuple[int | str | None, ...]]
# For a module's path and a symbolic size: the latest tensor there that has it, and on which axis.
Latest = dict[tuple[Any, str], tuple[Ref, int]]


class SizeReads:
    def __init__(self, nodes: dict[Ref, CallNode], shapes: Shapes) -> None:
        self._nodes = nodes
        self._shapes = shapes
        self._numbers = count()
        # What each copy computes. Equal keys are equal numbers.
        self._keys: dict[Ref, Any] = {}
        self._interned: dict[str, int] = {}
        # The symbolic size that a copy reads.
        self._read: dict[Ref, str] = {}

    def spread(self, nodes: Iterable[CallNode], output: Tree, owner: NodeGroup, latest: Latest) -> Block:
        """Give each group copies of the size nodes that it needs, reading tensors that are near it."""
        if not self._nodes:
            return Block((), tuple(nodes), output)
        made: list[CallNode] = []
        copies: dict[Ref, Ref] = {}
        group = owner

        def local(leaf: Any) -> Any:
            if type(leaf) is Block:
                return replace(self.spread(leaf.nodes, leaf.output, group, dict(latest)), inputs=leaf.inputs)
            return self._copy(leaf, group, latest, copies, made) if type(leaf) is Ref else leaf

        for node in nodes:
            if type(node.out) is Ref and node.out in self._nodes:
                continue
            if node.origin is not group:
                group, copies = node.origin, {}
            refs = leaves((*node.args, node.kwargs), Ref) if blocks_of(node) else reads(node)
            self._note(group, refs[::-1], latest)
            if self._nodes.keys().isdisjoint(refs) and not blocks_of(node):
                made.append(node)
                continue
            args, kwargs = map_tree(local, (node.args, node.kwargs))
            made.append(CallNode(node.out, node.target, args, kwargs, node.region, group))
        group, copies = NodeGroup(path=owner.path), {}
        output = map_tree(local, output)
        return Block((), tuple(made), output)

    def _note(self, group: NodeGroup, refs: list[Ref], latest: Latest) -> None:
        for ref in refs:
            for axis, size in enumerate(self._shapes.get(ref, ())):
                if type(size) is str:
                    latest[group.path, size] = ref, axis

    def _copy(
        self, ref: Ref, group: NodeGroup, latest: Latest, copies: dict[Ref, Ref], made: list[CallNode]
    ) -> Ref:
        if ref not in self._nodes or ref in copies:
            return copies.get(ref, ref)
        budget.spend(budget.CALL_STEPS)
        node, key = self._nodes[ref], None
        if node.target == "Tensor.size" and group.operator and (size := self._symbolic_size(node)):
            path = group.path or ()
            near = (latest.get((path[:depth], size)) for depth in range(len(path), -1, -1))
            args, key = next(filter(None, near), node.args), size
        else:
            args = map_tree(
                lambda a: self._copy(a, group, latest, copies, made) if type(a) is Ref else a, node.args
            )
        copy = copies[ref] = Ref(f"size {next(self._numbers)}")
        if key:
            self._read[copy] = key
        spelt = repr(key or (node.target, map_tree(lambda a: self._keys.get(a, a), args), node.kwargs))
        self._keys[copy] = Ref(str(self._interned.setdefault(spelt, len(self._interned))) + " key")
        made.append(CallNode(copy, node.target, args, node.kwargs, origin=group))
        return copy

    def _symbolic_size(self, node: CallNode) -> str | None:
        shape = self._shapes.get(node.args[0], ()) if len(node.args) == 2 else ()
        size = shape[node.args[1]] if shape and type(node.args[1]) is int else None
        return size if isinstance(size, str) else None

    def merged(self, nodes: Iterable[CallNode], output: Tree, first: dict[Any, Ref] | None = None) -> Block:
        """One `forward`, with each number computed once."""
        if not self._keys:
            return Block((), tuple(nodes), output)
        first, kept = dict(first or {}), []
        same: dict[Ref, Ref] = {}

        def swap(leaf: Any) -> Any:
            return same.get(leaf, leaf) if type(leaf) is Ref else leaf

        def inside(block: Block) -> Block:
            return replace(self.merged(block.nodes, block.output, first), inputs=block.inputs)

        for node in nodes:
            key = self._keys.get(node.out) if type(node.out) is Ref else None
            if key is not None and key in first:
                same[node.out] = first[key]
                continue
            if key is not None:
                first[key] = node.out
            node = node if not same or same.keys().isdisjoint(reads(node)) else map_node(swap, node)
            kept.append(with_blocks(node, inside))
        return Block((), tuple(kept), map_tree(swap, output))

    def read_first(self, body: Block, inputs: list[Ref]) -> tuple[list[CallNode], list[CallNode]]:
        """Nodes that read some sizes from the input, and the other nodes.

        Those are the sizes that are needed often, or for which a tensor would have to stay in memory.
        """
        if not any(type(node.out) is Ref and node.out in self._read for node in body.nodes):
            return [], list(body.nodes)
        axes = {size: (ref, axis) for ref in inputs for axis, size in enumerate(self._shapes.get(ref, ()))}
        uses = Counter([ref for node in body.nodes for ref in reads(node)])
        moved, needed = {}, {*inputs, *leaves(body.output, Ref)}
        for node in reversed(body.nodes):
            if type(node.out) is not Ref or (size := self._read.get(node.out)) is None:
                needed.update(reads(node))
            elif size in axes and (uses[node.out] > 1 or node.args[0] not in needed):
                moved[node.out] = axes[size]
        first = [
            CallNode(ref, "Tensor.size", moved[ref]) for ref in sorted(moved, key=lambda ref: moved[ref][1])
        ]
        return first, [node for node in body.nodes if type(node.out) is not Ref or node.out not in moved]
