"""Modules whose `forward`s differ only in a few numbers share a class, and hold those as attributes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from roundtrip.codegen.classes import Recipe
from roundtrip.codegen.expressions import BINARY
from roundtrip.ir.graph import Attr, CallNode, ForwardGraph, Ref, Tree, leaves, map_tree, renumber
from roundtrip.ir.members import is_free
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ModuleSpec

_MOST_NUMBERS = 3
_NAMES = {"split": "split_size", "pad": "pad_size", "getitem": "index", "interpolate": "scale"}
_NAMES |= dict.fromkeys(("reshape", "view", "expand"), "size") | {"*": "scale", "/": "divisor"}
_NAMES |= {"+": "offset", "-": "offset"} | dict.fromkeys(("cat", "stack", "softmax"), "dim")
_SINGLE_CALLS = {"torch.cat": "Concat", "F.interpolate": "Upsample", "F.pad": "Pad", "Tensor.flip": "Flip"}


def share_classes(recipes: dict[ModuleSpec, Recipe], keep_names: bool) -> None:
    """Without `keep_names`, the names of classes and their parameters were made up, and may change."""
    groups: defaultdict[str, list[ModuleSpec]] = defaultdict(list)
    graphs: dict[ModuleSpec, ForwardGraph] = {}
    for spec, recipe in recipes.items():
        code = recipe.class_spec
        if len(code.graphs) == 1 and code.graphs[0].inputs and not code.defaults:
            graphs[spec] = renumber(code.graphs[0])
            blank = _with_numbers(graphs[spec], dict.fromkeys(range(len(_numbers(graphs[spec]))), 0))
            names = (code.name, *blank.inputs) if keep_names else ()
            rest = replace(code, name="", graphs=(replace(blank, inputs={}),))
            members = [*spec.children, *spec.tensors()]
            groups[repr((names, [*blank.inputs.values()], rest, spec.layer, members))].append(spec)
    classes: list[list[ModuleSpec]] = []
    for specs in groups.values():
        if _share(specs, graphs, recipes):
            classes.append(specs)
            continue
        equal = defaultdict(list)
        for spec in specs:
            equal[repr(_numbers(graphs[spec]))].append(spec)
        classes += [part for part in equal.values() if _share(part, graphs, recipes)]
    names_of = [[recipes[spec].class_spec.name for spec in specs] for specs in classes]
    wanted = Counter(name for names in names_of for name in set(names))
    for specs, own in zip([] if keep_names else classes, names_of):
        name = _class_name(own, specs, graphs[specs[0]], wanted)
        for spec in specs:
            recipes[spec] = replace(recipes[spec], class_spec=replace(recipes[spec].class_spec, name=name))


def _share(
    specs: list[ModuleSpec], graphs: dict[ModuleSpec, ForwardGraph], recipes: dict[ModuleSpec, Recipe]
) -> bool:
    """Give them all the first one's code, if few enough numbers differ."""
    columns = list(zip(*(_numbers(graphs[spec]) for spec in specs)))
    places: defaultdict[str, list[int]] = defaultdict(list)
    for at, column in enumerate(columns):
        if len(set(map(repr, column))) > 1:
            places[repr([number for _, number in column])].append(at)
    names: list[str] = []
    for first, *_ in places.values():
        target = columns[first][0][0]
        names.append(
            identifier(_NAMES.get(BINARY.get(target, target.split(".")[-1].strip("_")), "number"), names)
        )
    taken = any(not is_free(s, n) or n in s.plain | s.settings | s.reads for s in specs for n in names)
    if len(places) > _MOST_NUMBERS or taken:
        return False
    attrs = {at: Attr(name) for name, found in zip(names, places.values()) for at in found}
    code = replace(recipes[specs[0]].class_spec, graphs=(_with_numbers(graphs[specs[0]], attrs),))
    for position, spec in enumerate(specs):
        spec.plain |= {attr.path: columns[at][position][1] for at, attr in attrs.items()}
        recipes[spec] = replace(recipes[spec], class_spec=replace(code, name=recipes[spec].class_spec.name))
    return True


def _may_vary(node: CallNode) -> bool:
    """An operator's settings choose its rule, and a reversed operator is spelt only with a literal."""
    return node.target not in ("onnx_op", "opaque_op") and "__r" not in str(node.target)


def _numbers(graph: ForwardGraph) -> list[tuple[str, Any]]:
    """Each number among the arguments, with the call that it is in."""
    return [
        (str(node.target), leaf)
        for node in filter(_may_vary, graph.nodes)
        for leaf in leaves((node.args, node.kwargs), object)
        if type(leaf) in (int, float)
    ]


def _with_numbers(graph: ForwardGraph, others: dict[int, Tree]) -> ForwardGraph:
    positions: Iterator[int] = count()

    def swap(leaf: Any) -> Any:
        return others.get(next(positions), leaf) if type(leaf) in (int, float) else leaf

    def swapped(node: CallNode) -> CallNode:
        return replace(node, args=map_tree(swap, node.args), kwargs=map_tree(swap, node.kwargs))

    return replace(graph, nodes=tuple(swapped(node) if _may_vary(node) else node for node in graph.nodes))


def _class_name(names: list[str], specs: list[ModuleSpec], graph: ForwardGraph, wanted: Counter[str]) -> str:
    """The name that its instances have, or else one for what it does."""
    if len(set(names)) == 1 and wanted[names[0]] == 1:
        return names[0]
    if len(graph.nodes) == 1 and type(graph.output) is Ref:
        if (target := graph.nodes[0].target) in _SINGLE_CALLS:
            return _SINGLE_CALLS[str(target)]
        layers = {tuple(x.layer for _, x in spec.walk() if not x.children) for spec in specs}
        if type(target) is Attr and len(layers) == 1 and len(kinds := layers.pop()) == 2:
            return "".join(re.sub(r"\dd$", "", kind) for kind in kinds)
    words = [re.findall(r"[A-Z][^A-Z]*", name)[::-1] for name in names]
    shared = takewhile(lambda column: len(set(column)) == 1, zip(*words))
    if (ending := "".join([column[0] for column in shared][::-1])) and (
        ending in names or not wanted[ending]
    ):
        return ending
    operators = [node.args[0] for node in graph.nodes if node.target == "onnx_op"]
    return operators[-1] if operators else ending or "Block"
