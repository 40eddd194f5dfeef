"""Cutting a module's nodes into its own and the calls of its submodules."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from roundtrip.importers.hierarchy.node_groups import NodeGroup, with_blocks
from roundtrip.importers.hierarchy.tree import Module
from roundtrip.ir.graph import Block, CallNode, Ref, Tree, leaves, reads


@dataclass(eq=False, slots=True)
class ChildCall:
    """One call of a module. It is the target of a node in its caller, until the module has a graph."""

    module: Module
    inputs: list[Ref]
    outputs: list[Ref]
    nodes: list[CallNode]
    # What takes its place in the caller: one node, or all of its own if the module has no one `forward`.
    result: list[CallNode]


@dataclass(eq=False, slots=True)
class _Atom:
    """One group's nodes, and the modules being called when they run, outermost first."""

    group: NodeGroup
    nodes: list[CallNode]
    reads: list[Ref]
    makes: list[Ref]
    stack: list[Module]


class Cutter:
    def __init__(self, root: Module) -> None:
        self.calls: defaultdict[Module, list[ChildCall]] = defaultdict(list)
        self._root = root
        self._stacks: dict[Any, list[Module]] = {}

    def cut(self, nodes: Iterable[CallNode], output: Tree, depth: int = 0) -> list[CallNode]:
        """The nodes of a graph or block that runs inside `depth` calls."""
        atoms = []
        for group, run in groupby(nodes, lambda node: node.origin):
            own = list(run)
            needs = [ref for node in own for ref in reads(node)]
            atoms.append(
                _Atom(group, own, needs, leaves([node.out for node in own], Ref), self._stack(group))
            )
        uses = Counter([ref for atom in atoms for ref in atom.reads] + leaves(output, Ref))
        return self._cut(atoms, uses, depth)

    def _stack(self, group: NodeGroup) -> list[Module]:
        if group.path not in self._stacks:
            path = group.path or ()
            modules = [self._root.at(path[: depth + 1]) for depth in range(len(path))]
            self._stacks[group.path] = list(filter(_is_called, modules))
        return self._stacks[group.path]

    def _cut(self, atoms: list[_Atom], uses: Counter[Ref], depth: int) -> list[CallNode]:
        def inside(block: Block) -> Block:
            return replace(block, nodes=tuple(self.cut(block.nodes, block.output, depth)))

        nodes = []
        for run in _schedule(atoms, depth):
            if len(run[0].stack) <= depth:
                nodes += [with_blocks(node, inside) for node in run[0].nodes]
                continue
            for part in _split_repeats(run):
                made = {ref: None for atom in part for ref in atom.makes}
                needed = Counter([ref for atom in part for ref in atom.reads])
                inputs = [ref for ref in needed if ref not in made]
                outputs = [ref for ref in made if uses[ref] > needed[ref]]
                call = ChildCall(part[0].stack[depth], inputs, outputs, self._cut(part, uses, depth + 1), [])
                self.calls[call.module].append(call)
                nodes.append(CallNode(None, call))  # type: ignore[arg-type]
        return nodes


def _is_called(module: Module) -> bool:
    """Lists and other containers are indexed, not called. A chain through one becomes a call of it later."""
    container = module.is_list or module.kind in ("Sequential", "ModuleList", "ModuleDict")
    return not module.is_layer and (module.has_groups or not container)


def _schedule(atoms: list[_Atom], depth: int) -> Iterator[list[_Atom]]:
    """Runs of one submodule's atoms, and single ones of the module's own, each after all that it reads.

    A submodule's atoms are one run if they can be. Otherwise they keep the runs that they had in the file.
    """
    keys: list[Any] = [atom.stack[depth] if len(atom.stack) > depth else atom for atom in atoms]
    starts = [at for at, key in enumerate(keys) if not at or key is not keys[at - 1]]
    if len(starts) == len(set(keys)):
        yield from [atoms[start:end] for start, end in pairwise([*starts, len(atoms)])]
        return
    queues: dict[Any, deque[int]] = defaultdict(deque)
    makers = {ref: at for at, atom in enumerate(atoms) for ref in atom.makes}
    waiting: Counter[Any] = Counter()
    readers: defaultdict[int, list[Any]] = defaultdict(list)
    for at, (atom, key) in enumerate(zip(atoms, keys)):
        queues[key].append(at)
        for maker in {makers[ref] for ref in atom.reads if ref in makers}:
            if keys[maker] is not key:
                waiting[key] += 1
                readers[maker].append(key)
    ready = [members[0] for key, members in queues.items() if not waiting[key]]
    done, first = [False] * len(atoms), 0
    while first < len(atoms):
        if ready:
            members = queues[keys[heapq.heappop(ready)]]
            run = [members.popleft() for _ in range(len(members))]
        else:
            members = queues[keys[first]]
            run = [members.popleft()]
            while members and all(done[at] for at in range(run[-1] + 1, members[0])):
                run.append(members.popleft())
        yield [atoms[at] for at in run]
        for at in run:
            done[at] = True
            for key in readers[at]:
                waiting[key] -= 1
                if not waiting[key] and queues[key]:
                    heapq.heappush(ready, queues[key][0])
        while first < len(atoms) and done[first]:
            first += 1


def _split_repeats(run: list[_Atom]) -> list[list[_Atom]]:
    """A run that goes through the same layers several times over is several calls."""
    layers = [atom.nodes[-1].target for atom in run if atom.group.weighted]
    count = layers.count(layers[0]) if len(set(layers)) > 1 else 1
    if count == 1:
        return [run]
    length = len(run) // count
    signature = [(atom.group.path, atom.group.operator, atom.nodes[-1].target) for atom in run]
    if signature != signature[:length] * count:
        return [run]
    return [run[at : at + length] for at in range(0, len(run), length)]
