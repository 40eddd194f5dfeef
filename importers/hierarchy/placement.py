"""The module that each group runs in, where the file does not say or says too little."""

from roundtrip.importers.frontend.node_scopes import Path, common_path
from roundtrip.importers.hierarchy.node_groups import NodeGroup
from roundtrip.ir.graph import Ref


def place_groups(groups: list[NodeGroup], addresses: dict[str, Path]) -> None:
    """Give every group a path. A layer is called by its parent."""
    layers = set(addresses.values())
    for group in groups:
        if paths := [addresses[name][:-1] for name in group.layers if name in addresses]:
            group.path = common_path(paths)
        while group.path and group.path in layers:
            group.path = group.path[:-1]
    if any(group.path is None for group in groups):
        _follow_inputs(groups)
    readers = readers_of(groups)
    hoisted: set[NodeGroup] = set()
    for group in reversed(groups):
        own = readers[group]
        if group.path is None:
            group.path = common_path(reader.path or () for reader in own)
        elif (
            group.auxiliary
            and not group.layers
            and (path := _shared_by_blocks(group.path, own, hoisted)) != group.path
        ):
            group.path = path
            hoisted.add(group)
    for group in groups:
        if group.inner:
            inside = (item for item in (group, *group.inner) if item.targets or item.layers)
            group.path = common_path(item.path or () for item in inside)


def readers_of(groups: list[NodeGroup]) -> dict[NodeGroup, list[NodeGroup]]:
    """The groups that read what each one makes."""
    makers = {ref: group for group in groups for ref in group.makes}
    readers: dict[NodeGroup, list[NodeGroup]] = {group: [] for group in groups}
    for group in groups:
        for ref in group.reads:
            if ref in makers:
                readers[makers[ref]].append(group)
    return readers


def _follow_inputs(groups: list[NodeGroup]) -> None:
    """A group with no path goes in the innermost module that has all of its inputs."""
    makers: dict[Ref, tuple[int, NodeGroup]] = {}
    available: set[tuple[Ref, Path]] = set()
    for position, group in enumerate(groups):
        inputs = [ref for ref in group.reads if ref in makers]
        if group.path is None and not group.auxiliary:
            path = max((makers[ref] for ref in inputs), key=lambda m: m[0])[1].path or () if inputs else ()
            while not all((ref, path) in available for ref in inputs):
                path = path[:-1]
            group.path = path
        if not group.auxiliary:
            makers |= dict.fromkeys(group.makes, (position, group))
            path = group.path or ()
            available.update(
                (ref, path[:depth]) for ref in (*inputs, *group.makes) for depth in range(len(path) + 1)
            )


def _shared_by_blocks(path: Path, readers: list[NodeGroup], hoisted: set[NodeGroup]) -> Path:
    """Exporters compute a mask once, in the first block that needs it. It belongs to the blocks' owner."""
    paths = [reader.path or () for reader in readers]
    shared = common_path([path, *paths])
    indices = {other[len(shared)] if len(other) > len(shared) else "" for other in paths}
    if len(path) > len(shared) and len(indices) > 1 and all(map(str.isdigit, {*indices, path[len(shared)]})):
        return shared[:-1]
    in_block = any(name.isdigit() for name in path[len(shared) :])
    return shared if in_block and not hoisted.isdisjoint(readers) else path
