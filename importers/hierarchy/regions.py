"""A graph with no names, as chains of units: stretches that one tensor enters and one leaves."""

from collections import defaultdict

from roundtrip import budget
from roundtrip.importers.hierarchy.node_groups import NodeGroup
from roundtrip.ir.graph import Ref

# Its steps in order.
Unit = list[NodeGroup]
# A value that skips more than this goes to another part of the model, as in a U-Net.
_MOST_LAYERS = 14
_MOST_STEPS = 150


class Regions:
    """The steps that masks and positions take are left out."""

    def __init__(self, steps: list[NodeGroup]) -> None:
        self._steps = [step for step in steps if not step.aside]
        self._makers = {ref: at for at, step in enumerate(self._steps) for ref in step.makes}
        main = {*self._makers, *(step.reads[0] for step in self._steps if step.weighted and step.reads)}
        self._inputs = {step: main.intersection(step.reads) for step in self._steps}
        self._readers: defaultdict[Ref, list[NodeGroup]] = defaultdict(list)
        for step, inputs in self._inputs.items():
            for ref in inputs:
                self._readers[ref].append(step)

    def is_join(self, step: NodeGroup) -> bool:
        return len(self._inputs[step]) > 1

    def chains(self) -> list[list[Unit]]:
        """Runs of units in which each one alone reads all that the one before gives."""
        chains: list[list[Unit]] = []
        # The chain that ends in each value.
        ends: dict[Ref, list[Unit]] = {}
        for unit in self._units():
            inside = set(unit)
            made = {ref for step in unit for ref in step.makes}
            entries = {ref for step in unit for ref in self._inputs[step]} - made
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
        for step in reversed(self._steps):
            if step not in taken:
                region = self._region(step)
                units.append(region if taken.isdisjoint(region) else [step])
                taken.update(units[-1])
        return units[::-1]

    def _region(self, join: NodeGroup) -> Unit:
        """All from where the step's inputs parted, if nothing else reads any of that."""
        region, frontier, layers = [join], set(self._inputs[join]), 0
        while len(frontier) > 1:
            budget.spend(1 + len(frontier) // 8)
            latest = max([self._makers.get(ref, -1) for ref in frontier])
            if latest < 0 or layers > _MOST_LAYERS or len(region) > _MOST_STEPS:
                return [join]
            region.append(step := self._steps[latest])
            layers += step.weighted
            frontier = frontier.difference(step.makes) | self._inputs[step]
        inside = set(region)
        closed = all(inside.issuperset(self._readers[ref]) for step in region[1:] for ref in step.makes)
        return region[::-1] if closed else [join]
