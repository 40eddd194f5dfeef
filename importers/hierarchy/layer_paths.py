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
_LAYOUT |= {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
# onnxruntime-genai names a weight after its node as well: `qkv_proj.MatMul.weight`.
_NODE_NAMES = frozenset({"MatMul", "MatMulNBits", "Add"})


def find_addresses(groups: list[NodeGroup], flat: Flat) -> dict[str, Path]:
    """Give each group that has a name scope its path. Returns the paths of the named layers."""
    for group in groups:
        group.path = group.scope.path if group.scope else group.path
    _rejoin_copies(groups, flat)
    _drop_call_numbers([group for group in groups if group.scope and group.scope.kind == "calls"], flat)
    scoped = [group for group in groups if group.scope and group.scope.kind == "scopes"]
    addresses = _by_weight_name(groups, flat)
    if addresses:
        _align(groups, addresses)
    else:
        _drop_outer_scopes(scoped)
    addresses |= _by_scope(groups, addresses)
    _drop_empty_scopes(scoped)
    return addresses


def _rejoin_copies(groups: list[NodeGroup], flat: Flat) -> None:
    """Exporters transpose a layer's weight anew for each of its calls."""
    firsts: dict[Any, ModuleSpec] = {}
    for group in groups:
        for name, spec in group.layers.items() if group.scope and group.scope.kind != "scopes" else ():
            names = flat.layers[name].file_names.values() if name in flat.layers else ()
            path = re.sub(r"_\d+$", "", ".".join(group.path or ()))
            key = (path, spec.layer, repr(spec.settings), *("" if is_numbered(t) else t for t in names))
            first = firsts.setdefault(key, spec)
            pairs = list(zip(first.tensors().values(), spec.tensors().values()))
            if (
                first is not spec
                and all(not a.is_meta and a.equal(b) for a, b in pairs)
                and not all(is_uniform(a) for a, _ in pairs)
            ):
                spec.parameters = dict(first.parameters)


def _drop_call_numbers(groups: list[NodeGroup], flat: Flat) -> None:
    """The second call of `relu` is in the scope `relu_1`, which could also be a module of that name."""
    contents: defaultdict[Path, set[Any]] = defaultdict(set)
    for group in groups:
        held = contents[group.path or ()]
        for spec in group.layers.values():
            held |= {spec.layer, *(memory(item) for item in spec.parameters.values() if item is not None)}
        held |= {name for name in group.tensors if name in flat.program.root.parameters}
    parents = {path[:depth] for path in contents for depth in range(len(path))}
    for group in groups:
        if group.path and group.path not in parents and (found := re.fullmatch(r"(.+)_\d+", group.path[-1])):
            first = (*group.path[:-1], found[1])
            if found[1].isdigit() or contents.get(first) == contents[group.path]:
                group.path = first


def _drop_outer_scopes(groups: list[NodeGroup]) -> None:
    """Converters wrap the whole model in scopes of their own."""
    paths = [group.path or () for group in groups if group.weighted]
    outer = min(paths, key=len, default=())[:-1]
    while any(path[: len(outer)] != outer for path in paths):
        outer = outer[:-1]
    for group in groups:
        path = group.path or ()
        group.path = path[len(outer) :] if path[: len(outer)] == outer else ()


def _drop_empty_scopes(groups: list[NodeGroup]) -> None:
    """A name scope with no layer in it is an operation's, not a module's."""
    paths = [group.path or () for group in groups if group.weighted]
    modules = {path[:depth] for path in paths for depth in range(len(path) + 1)}
    for group in groups:
        while group.path and group.path not in modules:
            group.path = group.path[:-1]


def _by_weight_name(groups: list[NodeGroup], flat: Flat) -> dict[str, Path]:
    calls = [
        (group, name, flat.layers[name]) for group in groups for name in group.layers if name in flat.layers
    ]
    # A weight that several modules read is named after only one of them, so its name is no evidence.
    readers = {(text, group.path) for group, _, layer in calls for text in layer.file_names.values()}
    counts = Counter(text for text, _ in readers)
    found = {name: _named_path(layer, counts) for _, name, layer in calls}
    return {name: path for name, path in found.items() if path}


def _named_path(layer: RecognisedLayer, counts: Counter[str]) -> Path:
    for role, text in layer.file_names.items():
        if counts[text] == 1 and text.endswith(f".{role}"):
            path = split_path(text.removesuffix(role))
            return path[:-1] if path[1:] and path[-1] in _NODE_NAMES else path
    return ()


def _align(groups: list[NodeGroup], addresses: dict[str, Path]) -> None:
    """Name scopes leave out containers that were indexed and not called. Restore those from weight names."""
    longer: dict[Path, Path] = {}
    for group in groups:
        for address in filter(None, map(addresses.get, group.layers)):
            if group.path and group.scope and group.scope.kind != "modules":
                for depth, length in enumerate(_subsequence(group.path, address), 1):
                    longer.setdefault(group.path[:depth], address[:length])
    for group in groups:
        path = group.path or ()
        if depth := next((depth for depth in range(len(path), 0, -1) if path[:depth] in longer), 0):
            group.path = longer[path[:depth]] + path[depth:]


def _subsequence(short: Path, long: Path) -> list[int]:
    """How much of `long` each prefix of `short` stands for. Empty if they do not end alike."""
    lengths: list[int] = []
    for length in range(len(long), 0, -1):
        if len(lengths) < len(short) and long[length - 1] == short[-1 - len(lengths)]:
            lengths.append(length)
    return lengths[::-1] if len(lengths) == len(short) and lengths[0] == len(long) else []


def _by_scope(groups: list[NodeGroup], named: dict[str, Path]) -> dict[str, Path]:
    """A layer takes its name scope as its path, if the other nodes there only change layout."""
    here: defaultdict[Path, list[NodeGroup]] = defaultdict(list)
    for group in groups:
        if group.path and group.scope:
            here[group.path].append(group)
    parents = {path[:depth] for path in here for depth in range(len(path))}
    weighted = {path for path, own in here.items() if any(group.weighted for group in own)}
    above_weights = {path[:depth] for path in [*weighted, *named.values()] for depth in range(len(path))}
    found: dict[str, Path] = {}
    for path, own in here.items():
        if own[0].scope and own[0].scope.kind == "scopes":
            # A Keras layer's scope has its activation in it too.
            own = [group for group in own if group.weighted or not group.layers] if path in weighted else own
        layers = {name: spec for group in own for name, spec in group.layers.items()}
        if not layers or not named.keys().isdisjoint(layers):
            continue
        if len(layers) > 1 and len({identity(spec) for spec in layers.values()}) > 1:
            continue
        others = [group for group in own if not group.layers]
        if path in weighted:
            alone = path not in above_weights and all(group.operator in _LAYOUT for group in others)
        else:
            alone = path not in parents and not others
        found |= dict.fromkeys(layers if alone else (), path)
    return found
