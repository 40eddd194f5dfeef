"""Finding the blocks of a model whose file has no names, from the layer sequences that repeat."""

from collections import Counter
from collections.abc import Container, Iterator
from itertools import chain as joined
from typing import Any

from roundtrip.importers.frontend.node_scopes import common_path
from roundtrip.importers.hierarchy.node_groups import NodeGroup
from roundtrip.importers.hierarchy.placement import readers_of
from roundtrip.importers.hierarchy.regions import Regions, Unit
from roundtrip.importers.hierarchy.tree import fresh_name

_LONGEST_PERIOD = 4
# The most units that are one block without its shortcut, or that lead up to a block.
_MOST_UNITS = 6


def find_blocks(groups: list[NodeGroup], taken: Container[str]) -> None:
    """Move the groups of blocks into lists, and those of a lone block that recurs into a module."""
    regions = Regions(groups)
    chains = [_with_followers(units) for units in regions.chains()]
    runs = [_merge_periods(blocks) for blocks in _blocks(chains, regions)]
    counts = Counter(_layers(block) for blocks in runs for block in blocks)
    lists = [blocks for blocks in runs if len(blocks) > 1]
    for number, blocks in enumerate(lists, 1):
        name = fresh_name(f"stage{number}" if len(lists) > 1 else "blocks", taken)
        for index, block in enumerate(blocks):
            _move(block, name, str(index))
    lone = [blocks[0] for blocks in runs if len(blocks) == 1 and counts[_layers(blocks[0])] > 1]
    for number, block in enumerate(sorted(lone, key=lambda block: block[0].position), 1):
        _move(block, fresh_name(f"block{number}", taken))
    readers = readers_of(groups)
    for group in reversed(groups):
        if group.auxiliary and len(path := common_path(r.path or () for r in readers[group])) > 1:
            group.path = path


def _move(block: Unit, *path: str) -> None:
    for group in block:
        group.path = path


def _layers(*units: Unit) -> tuple[Any, ...]:
    """The weighted layers, less their sizes."""
    specs = [spec for unit in units for group in unit if group.weighted for spec in group.layers.values()]
    return tuple((s.layer, max(s.settings.get("kernel_size", [1])) > 1) for s in specs)


def _with_followers(units: list[Unit]) -> list[Unit]:
    """The units, with each norm and activation joined to what it follows."""
    merged: list[Unit] = []
    for unit in units:
        kind = next((spec.layer for spec in unit[0].layers.values()), "")
        follows = "Norm" in kind or kind == "PReLU" or (kind and not unit[0].weighted and "Pool" not in kind)
        if merged and len(unit) == 1 and follows and not _is_last_norm(kind, merged[-1]):
            merged[-1] += unit
        else:
            merged.append(unit)
    return merged


def _is_last_norm(kind: str, unit: Unit) -> bool:
    """Blocks that begin with their norm have one more after them all."""
    return "Norm" in kind and len(unit) > 2 and any(s.layer == kind for s in unit[0].layers.values())


def _blocks(chains: list[list[Unit]], regions: Regions) -> Iterator[list[Unit]]:
    """Each chain's blocks. What comes before the first and after the last is a stem or a head."""

    def branches(unit: Unit) -> bool:
        # A product only gates: it is a part of a block.
        joins = any(regions.is_join(group) and group.operator != "Mul" for group in unit)
        return (
            joins
            and len(unit) > 1
            and any(layer != "Embedding" for layer, _ in _layers(unit) if "Norm" not in layer)
        )

    known = {_layers(unit) for units in chains for unit in units if branches(unit)}
    marked = [list(_cores(units, [*map(branches, units)], known)) for units in chains]
    leads = {_layers(*lead) for cores in marked for lead, _ in cores[1:]}
    for cores in marked:
        if cores:
            lead, core = cores[0]
            tails = (lead[start:] for start in range(max(len(lead) - _MOST_UNITS, 0), len(lead)))
            own = next((tail for tail in tails if _layers(tail[0]) and _layers(*tail) in leads), [])
            cores[0] = own, core
        yield [[*joined(*lead), *core] for lead, core in cores]


def _cores(units: list[Unit], branching: list[bool], known: set[Any]) -> Iterator[tuple[list[Unit], Unit]]:
    """What makes each block, after the units that lead up to it.

    That is a unit with branches, or several that have such a unit's layers. In a network with no branches it
    is any unit of several layers.
    """
    at = start = 0
    while at < len(units):
        size = int(branching[at] or (not known and len(_layers(units[at])) > 1))
        for count in range(2, _MOST_UNITS + 1) if known and not size and _layers(units[at]) else ():
            run = units[at : at + count]
            if any(branching[at : at + count]):
                break
            if len(run) == count and _layers(run[-1]) and _layers(*run) in known:
                size = count
        if size:
            yield units[start:at], [*joined(*units[at : at + size])]
            start = at + size
        at += size or 1


def _layer_kinds(block: Unit) -> frozenset[str]:
    """The kinds of layer in a block. Two blocks match even if one has a layer more, as on a shortcut."""
    attends = {target for group in block for target in group.targets if "attention" in target}
    return frozenset({spec.layer for group in block for spec in group.layers.values()} | attends)


def _merge_periods(blocks: list[Unit]) -> list[Unit]:
    """Join blocks that alternate throughout, such as attention and its feed-forward part."""
    kinds = [_layer_kinds(block) for block in blocks]
    for length in range(1, min(_LONGEST_PERIOD, len(blocks) // 2) + 1):
        if len(blocks) % length == 0 and kinds[length:] == kinds[:-length]:
            return [[*joined(*blocks[at : at + length])] for at in range(0, len(blocks), length)]
    return blocks
