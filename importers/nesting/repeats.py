"""Blocks in a file with no names: stretches that one tensor enters and leaves, and that recur."""

from collections import Counter, defaultdict
from collections.abc import Container
from itertools import accumulate
from typing import Any

from roundtrip.importers.nesting.steps import Step
from roundtrip.importers.nesting.tree import fresh_name
from roundtrip.program.graph import Ref

Unit = list[Step]
# A value that skips more layers than this goes to another part of the model, as in a U-Net.
_LONGEST_SKIP = 14
_LONGEST_PERIOD = 4


def find_blocks(steps: list[Step], taken: Container[str]) -> None:
    """Move the steps from the first recurring stretch to the last into lists of blocks."""
    units = _merge_periods(_units(_segments(steps)))
    counts = Counter(map(_outline, units))
    recurring = [at for at, unit in enumerate(units) if _is_block(unit) and counts[_outline(unit)] > 1]
    blocks: list[Unit] = []
    for unit in units[recurring[0] : recurring[-1] + 1] if recurring else ():
        if any(step.weighted for step in unit):
            blocks.append([])
        blocks[-1] += unit
    chains = [chain for chain in _chains(blocks, steps) if len(chain) > 1]
    for number, chain in enumerate(chains, 1):
        name = fresh_name(f"stage{number}" if len(chains) > 1 else "blocks", taken)
        for index, block in enumerate(chain):
            for step in block:
                step.path = (name, str(index))


def _chains(blocks: list[Unit], steps: list[Step]) -> list[list[Unit]]:
    """Runs of blocks in which each one alone reads all that the one before gives."""
    owners = {step: at for at, block in enumerate(blocks) for step in block}
    makers = {ref: owners.get(step, -1) for step in steps if not step.aside for ref in step.makes}
    readers, inputs = defaultdict(set), defaultdict(set)
    for step in steps:
        for ref in step.reads:
            if ref in makers and makers[ref] != (at := owners.get(step, -1)):
                readers[makers[ref]].add(at)
                inputs[at].add(ref)
    chains: list[list[Unit]] = []
    for at, block in enumerate(blocks):
        if not (at and readers[at - 1] == {at} and len(inputs[at]) == 1 >= len(inputs[at - 1])):
            chains.append([])
        chains[-1].append(block)
    return chains


def _is_block(unit: Unit) -> bool:
    return len(unit) > 1 and any(step.weighted for step in unit)


def _kind(step: Step) -> str:
    return next((scope.layer for scope in step.layers.values()), step.operator)


def _outline(unit: Unit) -> Any:
    """Blocks count as alike though one has a layer more, on its shortcut for instance."""
    attends = any("attention" in target for step in unit for target in step.targets)
    main = [step for step in unit if not step.aside] or unit
    return _kind(main[0]), {_kind(step) for step in main} >= {"Add"}, _kind(main[-1]), attends


def _segments(steps: list[Step]) -> list[Unit]:
    """The steps, cut wherever one value carries everything on."""
    layers_before = [0, *accumulate(step.weighted for step in steps)]
    starts = {ref: at for at, step in enumerate(steps) if not step.aside for ref in step.makes}
    ends: dict[Ref, int] = {}
    for at, step in enumerate(steps):
        for ref in step.reads:
            if step.weighted:
                starts.setdefault(ref, at - 1)
            if ref in starts and layers_before[at] - layers_before[starts[ref] + 1] <= _LONGEST_SKIP:
                ends[ref] = at
    changes = [0] * (len(steps) + 1)
    for ref, end in ends.items():
        changes[starts[ref] + 1] += 1
        changes[end + 1] -= 1
    last_reader = {starts[ref]: ends[ref] for ref in ends}
    segments: list[Unit] = []
    inside = -1
    for at, (step, live) in enumerate(zip(steps, accumulate(changes))):
        if not segments or (live <= 1 and at > inside):
            segments.append([])
            inside = last_reader.get(at - 1, at)
        segments[-1].append(step)
    return segments


def _units(segments: list[Unit]) -> list[Unit]:
    """The segments, with each norm and activation joined to what it follows."""
    units: list[Unit] = []
    for segment in segments:
        kind = _kind(segment[0])
        follows = segment[0].layers and ("Norm" in kind or not (segment[0].weighted or "Pool" in kind))
        if units and len(segment) == 1 and (follows or kind == "PReLU"):
            units[-1] += segment
        else:
            units.append(segment)
    return units


def _merge_periods(units: list[Unit]) -> list[Unit]:
    """Join units that take turns, such as attention and its feed-forward part."""
    outlines = [_outline(unit) for unit in units]
    merged, at = [], 0
    while at < len(units):
        period, rounds = 1, 1
        for length in range(2, _LONGEST_PERIOD + 1):
            turn, count = outlines[at : at + length], 1
            if len(set(turn)) == length and all(
                sum(s.weighted for s in u) > 1 for u in units[at : at + length]
            ):
                while outlines[at + count * length : at + (count + 1) * length] == turn:
                    count += 1
            if count > 1 and rounds == 1:
                period, rounds = length, count
        for _ in range(rounds):
            merged.append([step for unit in units[at : at + period] for step in unit])
            at += period
    return merged
