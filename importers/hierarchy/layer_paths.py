"""The path of each layer, from the names of its weights and the scopes of its nodes."""

import re
from collections import Counter, defaultdict
from typing import Any

from roundtrip.importers.frontend.node_scopes import Path, split_path
from roundtrip.importers.hierarchy.node_groups import NodeGroup
from roundtrip.importers.hierarchy.weight_identity import identity, is_numbered, is_uniform, memory
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.translate.flat import Flat
from roundtrip.ir.program import ModuleSpec

# What a module may do around its layer, and still be that layer.
_LAYOUT = frozenset({"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Pad", "Identity"})


def find_addresses(steps: list[NodeGroup], flat: Flat) -> dict[str, Path]:
    """Give each step that has a place its path, and return the paths of the layers that the file names."""
    for step in steps:
        step.path = step.place.path if step.place else step.path
    _rejoin_copies(steps, flat)
    _drop_call_numbers([step for step in steps if step.place and step.place.kind == "calls"], flat)
    scoped = [step for step in steps if step.place and step.place.kind == "scopes"]
    addresses = _by_weight_name(steps, flat)
    if addresses:
        _align(steps, addresses)
    else:
        _drop_outer_scopes(scoped)
    addresses |= _by_scope(steps, addresses)
    _drop_empty_scopes(scoped)
    return addresses


def _rejoin_copies(steps: list[NodeGroup], flat: Flat) -> None:
    """Exporters transpose a layer's weight anew for each of its calls."""
    firsts: dict[Any, ModuleSpec] = {}
    for step in steps:
        for name, spec in step.layers.items() if step.place and step.place.kind != "scopes" else ():
            names = flat.layers[name].file_names.values() if name in flat.layers else ()
            path = re.sub(r"_\d+$", "", ".".join(step.path or ()))
            key = (path, spec.layer, repr(spec.settings), *("" if is_numbered(t) else t for t in names))
            first = firsts.setdefault(key, spec)
            pairs = list(zip(first.tensors().values(), spec.tensors().values()))
            if (
                first is not spec
                and all(not a.is_meta and a.equal(b) for a, b in pairs)
                and not all(is_uniform(a) for a, _ in pairs)
            ):
                spec.parameters = dict(first.parameters)


def _drop_call_numbers(steps: list[NodeGroup], flat: Flat) -> None:
    """The second call of `relu` is in the scope `relu_1`, which could also be a module of that name."""
    contents: defaultdict[Path, set[Any]] = defaultdict(set)
    for step in steps:
        held = contents[step.path or ()]
        for spec in step.layers.values():
            held |= {spec.layer, *(memory(item) for item in spec.parameters.values() if item is not None)}
        held |= {name for name in step.tensors if name in flat.program.root.parameters}
    parents = {path[:depth] for path in contents for depth in range(len(path))}
    for step in steps:
        if step.path and step.path not in parents and (found := re.fullmatch(r"(.+)_\d+", step.path[-1])):
            first = (*step.path[:-1], found[1])
            if found[1].isdigit() or contents.get(first) == contents[step.path]:
                step.path = first


def _drop_outer_scopes(steps: list[NodeGroup]) -> None:
    """Converters wrap the whole model in scopes of their own."""
    paths = [step.path or () for step in steps if step.weighted]
    outer = min(paths, key=len, default=())[:-1]
    while any(path[: len(outer)] != outer for path in paths):
        outer = outer[:-1]
    for step in steps:
        path = step.path or ()
        step.path = path[len(outer) :] if path[: len(outer)] == outer else ()


def _drop_empty_scopes(steps: list[NodeGroup]) -> None:
    """A name scope with no layer in it is an operation's, not a module's."""
    paths = [step.path or () for step in steps if step.weighted]
    modules = {path[:depth] for path in paths for depth in range(len(path) + 1)}
    for step in steps:
        while step.path and step.path not in modules:
            step.path = step.path[:-1]


def _by_weight_name(steps: list[NodeGroup], flat: Flat) -> dict[str, Path]:
    calls = [(step, name, flat.layers[name]) for step in steps for name in step.layers if name in flat.layers]
    # A name that several modules read is only the first one's.
    readers = {(text, step.path) for step, _, layer in calls for text in layer.file_names.values()}
    counts = Counter(text for text, _ in readers)
    found = {name: _named_path(layer, counts) for _, name, layer in calls}
    return {name: path for name, path in found.items() if path}


def _named_path(layer: RecognisedLayer, counts: Counter[str]) -> Path:
    for role, text in layer.file_names.items():
        if counts[text] == 1 and text.endswith(f".{role}"):
            return split_path(text.removesuffix(role))
    return ()


def _align(steps: list[NodeGroup], addresses: dict[str, Path]) -> None:
    """Scopes leave out the modules that were reached into and not called. Weights' names have them."""
    longer: dict[Path, Path] = {}
    for step in steps:
        for address in filter(None, map(addresses.get, step.layers)):
            if step.path and step.place and step.place.kind != "modules":
                for depth, length in enumerate(_subsequence(step.path, address), 1):
                    longer.setdefault(step.path[:depth], address[:length])
    for step in steps:
        path = step.path or ()
        if depth := next((depth for depth in range(len(path), 0, -1) if path[:depth] in longer), 0):
            step.path = longer[path[:depth]] + path[depth:]


def _subsequence(short: Path, long: Path) -> list[int]:
    """How much of `long` each prefix of `short` stands for. Empty if they do not end alike."""
    lengths: list[int] = []
    for length in range(len(long), 0, -1):
        if len(lengths) < len(short) and long[length - 1] == short[-1 - len(lengths)]:
            lengths.append(length)
    return lengths[::-1] if len(lengths) == len(short) and lengths[0] == len(long) else []


def _by_scope(steps: list[NodeGroup], named: dict[str, Path]) -> dict[str, Path]:
    """A layer is its scope if nothing else of substance happens there."""
    here: defaultdict[Path, list[NodeGroup]] = defaultdict(list)
    for step in steps:
        if step.path and step.place:
            here[step.path].append(step)
    parents = {path[:depth] for path in here for depth in range(len(path))}
    weighted = {path for path, own in here.items() if any(step.weighted for step in own)}
    above_weights = {path[:depth] for path in [*weighted, *named.values()] for depth in range(len(path))}
    found: dict[str, Path] = {}
    for path, own in here.items():
        if own[0].place and own[0].place.kind == "scopes":
            # A Keras layer's scope has its activation in it too.
            own = [step for step in own if step.weighted or not step.layers] if path in weighted else own
        layers = {name: spec for step in own for name, spec in step.layers.items()}
        if not layers or not named.keys().isdisjoint(layers):
            continue
        if len(layers) > 1 and len({identity(spec) for spec in layers.values()}) > 1:
            continue
        others = [step for step in own if not step.layers]
        if path in weighted:
            alone = path not in above_weights and all(step.operator in _LAYOUT for step in others)
        else:
            alone = path not in parents and not others
        found |= dict.fromkeys(layers if alone else (), path)
    return found
