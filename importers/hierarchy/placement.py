"""The module that each step runs in, where the file does not say or says too little."""

from roundtrip.importers.frontend.node_scopes import Path, common_path
from roundtrip.importers.hierarchy.node_groups import NodeGroup
from roundtrip.ir.graph import Ref


def place_steps(steps: list[NodeGroup], addresses: dict[str, Path]) -> None:
    """Give every step a path. A layer is called by its parent."""
    layers = set(addresses.values())
    for step in steps:
        if paths := [addresses[name][:-1] for name in step.layers if name in addresses]:
            step.path = common_path(paths)
        while step.path and step.path in layers:
            step.path = step.path[:-1]
    if any(step.path is None for step in steps):
        _follow_inputs(steps)
    readers = readers_of(steps)
    hoisted: set[NodeGroup] = set()
    for step in reversed(steps):
        own = readers[step]
        if step.path is None:
            step.path = common_path(reader.path or () for reader in own)
        elif (
            step.aside
            and not step.layers
            and (path := _shared_by_blocks(step.path, own, hoisted)) != step.path
        ):
            step.path = path
            hoisted.add(step)
    for step in steps:
        if step.inner:
            inside = (item for item in (step, *step.inner) if item.targets or item.layers)
            step.path = common_path(item.path or () for item in inside)


def readers_of(steps: list[NodeGroup]) -> dict[NodeGroup, list[NodeGroup]]:
    """The steps that read what each one makes."""
    makers = {ref: step for step in steps for ref in step.makes}
    readers: dict[NodeGroup, list[NodeGroup]] = {step: [] for step in steps}
    for step in steps:
        for ref in step.reads:
            if ref in makers:
                readers[makers[ref]].append(step)
    return readers


def _follow_inputs(steps: list[NodeGroup]) -> None:
    """A step with no place goes in the innermost module that has all of its inputs at hand."""
    makers: dict[Ref, tuple[int, NodeGroup]] = {}
    at_hand: set[tuple[Ref, Path]] = set()
    for position, step in enumerate(steps):
        inputs = [ref for ref in step.reads if ref in makers]
        if step.path is None and not step.aside:
            path = max((makers[ref] for ref in inputs), key=lambda m: m[0])[1].path or () if inputs else ()
            while not all((ref, path) in at_hand for ref in inputs):
                path = path[:-1]
            step.path = path
        if not step.aside:
            makers |= dict.fromkeys(step.makes, (position, step))
            path = step.path or ()
            at_hand.update(
                (ref, path[:depth]) for ref in (*inputs, *step.makes) for depth in range(len(path) + 1)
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
