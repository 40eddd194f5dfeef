"""Cutting a graph with no names into chains of units, which are single-entry, single-exit regions."""

from collections import defaultdict

from roundtrip import budget
from roundtrip.importers.hierarchy.node_groups import NodeGroup
from roundtrip.ir.graph import Ref

# Its groups in order.
Unit = list[NodeGroup]
# A value that skips more than this goes to another part of the model, as in a U-Net.
_MOST_LAYERS = 14
_MOST_GROUPS = 150


class Regions:
    """Auxiliary groups, which compute masks and positions, are left out."""

    def __init__(self, groups: list[NodeGroup]) -> None:
        self._groups = [group for group in groups if not group.auxiliary]
        self._makers = {ref: at for at, group in enumerate(self._groups) for ref in group.makes}
        main = {*self._makers, *(group.reads[0] for group in self._groups if group.weighted and group.reads)}
        self._inputs = {group: main.intersection(group.reads) for group in self._groups}
        self._readers: defaultdict[Ref, list[NodeGroup]] = defaultdict(list)
        for group, inputs in self._inputs.items():
            for ref in inputs:
                self._readers[ref].append(group)

    def is_join(self, group: NodeGroup) -> bool:
        return len(self._inputs[group]) > 1

    def chains(self) -> list[list[Unit]]:
        """Runs of units in which each one alone reads all that the one before gives."""
        chains: list[list[Unit]] = []
        # The chain that ends in each value.
        ends: dict[Ref, list[Unit]] = {}
        for unit in self._units():
            inside = set(unit)
            made = {ref for group in unit for ref in group.makes}
            entries = {ref for group in unit for ref in self._inputs[group]} - made
            entry = entries.pop() if len(entries) == 1 else None
            if entry is not None and entry in ends and inside.issuperset(self._readers[entry]):
                chain = ends[entry]
            else:
                chains.append(chain := [])
            chain.append(unit)
            if len(exits := [ref for ref in unit[-1].makes if self._readers[ref]]) == 1:
                ends[exits[0]] = chain
        return chains

    def _units(self) -> list[Unit]:
        """Last to first, so that a region is seen before those inside it."""
        units: list[Unit] = []
        taken: set[NodeGroup] = set()
        for group in reversed(self._groups):
            if group not in taken:
                region = self._region(group)
                units.append(region if taken.isdisjoint(region) else [group])
                taken.update(units[-1])
        return units[::-1]

    def _region(self, join: NodeGroup) -> Unit:
        """The groups from the fork of the join's inputs to the join, if nothing outside reads them."""
        region, frontier, layers = [join], set(self._inputs[join]), 0
        while len(frontier) > 1:
            budget.spend(1 + len(frontier) // 8)
            latest = max([self._makers.get(ref, -1) for ref in frontier])
            if latest < 0 or layers > _MOST_LAYERS or len(region) > _MOST_GROUPS:
                return [join]
            region.append(group := self._groups[latest])
            layers += group.weighted
            frontier = frontier.difference(group.makes) | self._inputs[group]
        inside = set(region)
        closed = all(inside.issuperset(self._readers[ref]) for group in region[1:] for ref in group.makes)
        return region[::-1] if closed else [join]
