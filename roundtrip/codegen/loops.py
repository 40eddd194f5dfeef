"""Finding the `for` loops in a graph, so that a loaded model follows `append` and `del` on its lists."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from roundtrip.codegen.expressions import Starred
from roundtrip.ir.graph import (
    Attr,
    CallNode,
    Ref,
    Struct,
    Tree,
    attrs_of,
    blocks_of,
    leaves,
    map_node,
    map_tree,
    reads,
)


@dataclass(frozen=True)
class Member:
    """The current module of a list, or something below it."""

    items: str
    path: str


@dataclass
class Loop:
    lists: list[str]
    body: list[CallNode]
    # For each variable that one round hands to the next: its first value, and the round's result.
    # It is read under the first of these names in the body, and under the key after the loop.
    carried: dict[Ref, tuple[Ref, Tree, Ref]]
    # Lists that gain one item a round.
    collected: dict[Ref, Tree] = field(default_factory=dict)


def roll(nodes: list[CallNode], output: Tree, lists: dict[str, int]) -> tuple[list[CallNode | Loop], Tree]:
    """Replace each run of alike calls over all of a list's modules by a loop."""
    if not lists:
        return [*nodes], output
    firsts: dict[str, dict[int, int]] = {}
    readers: dict[Ref, list[int]] = {}
    for position, node in enumerate(nodes):
        for ref in reads(node):
            readers.setdefault(ref, []).append(position)
        for attr in attrs_of(node):
            if found := _member(attr.path, lists):
                firsts.setdefault(found[0], {}).setdefault(found[1], position)
    rolled: list[CallNode | Loop] = []
    done = 0
    for items, first in firsts.items():
        count = lists[items]
        period = first.get(1, 0) - first.get(0, 0)
        if 0 not in first or period < 1 or any(first.get(i) != first[0] + i * period for i in range(count)):
            continue
        # A round may begin before it first touches its module.
        for start in range(first[0], max(done - 1, first[0] - min(period, 8)), -1):
            end = start + count * period
            rounds = [nodes[at : at + period] for at in range(start, end, period)]
            results = leaves([node.out for node in nodes[start:end]], Ref)
            later = sorted({at for ref in results for at in readers.get(ref, ()) if at >= end})
            if end <= len(nodes) and (made := _loop(rounds, lists, [nodes[at] for at in later], output)):
                loop, changed, output = made
                for at, node in zip(later, changed):
                    nodes[at] = node
                rolled += [*nodes[done:start], loop]
                done = end
                break
    return [*rolled, *nodes[done:]], output


def pack(nodes: list[CallNode], output: Tree) -> tuple[list[CallNode], Tree]:
    """Leave in one piece each tuple that is only passed on whole: its length may follow a list's."""
    groups: dict[Ref, Tree] = {}

    def gather(pattern: Tree) -> None:
        for part in _parts(pattern):
            gather(part)
        if _parts(pattern) and (refs := leaves(pattern, Ref)):
            groups[Ref(f"{refs[0].name} whole {len(groups)}")] = pattern

    for node in nodes:
        if type(node.out) is not Ref:
            gather(node.out)
    if not groups:
        return nodes, output
    uses = Counter([ref for node in nodes for ref in reads(node)] + leaves(output, Ref))
    by_text = {repr(pattern): name for name, pattern in groups.items()}
    whole: Counter[Ref] = Counter()

    def count(tree: Tree) -> None:
        if _parts(tree) and (name := by_text.get(repr(tree))):
            whole[name] += 1
        for part in _parts(tree):
            count(part)

    members = set(leaves(list(groups.values()), Ref))
    readers = [node for node in nodes if not members.isdisjoint(reads(node))]
    count([output, *([*node.args, node.kwargs] for node in readers)])
    packed = {
        text: name
        for text, name in by_text.items()
        if all(uses[r] == whole[name] for r in leaves(groups[name], Ref))
    }
    if not packed:
        return nodes, output

    def swap(tree: Tree) -> Tree:
        return (packed.get(repr(tree)) or _with_parts(tree, swap)) if _parts(tree) else tree

    return [replace(_map_arguments(swap, node), out=swap(node.out)) for node in nodes], swap(output)


def _parts(tree: Tree) -> list[Tree]:
    tree = tree.fields if isinstance(tree, Struct) else tree
    if isinstance(tree, dict):
        return list(tree.values())
    return list(tree) if isinstance(tree, (tuple, list)) else []


def _with_parts(tree: Tree, function: Callable[[Tree], Tree]) -> Tree:
    if isinstance(tree, Struct):
        return replace(tree, fields=_with_parts(tree.fields, function))
    if isinstance(tree, dict):
        return {key: function(item) for key, item in tree.items()}
    return type(tree)(map(function, tree)) if isinstance(tree, tuple | list) else tree


def _map_arguments(function: Callable[[Tree], Tree], node: CallNode) -> CallNode:
    return replace(node, args=tuple(map(function, node.args)), kwargs=_with_parts(node.kwargs, function))


def _member(path: str, lists: dict[str, int]) -> tuple[str, int, str] | None:
    """The outermost list on a path, the index in it, and the rest."""
    names = path.split(".")
    for depth, name in enumerate(names):
        if (items := ".".join(names[:depth])) in lists and name.isdigit():
            return items, int(name), ".".join(names[depth + 1 :])
    return None


def _loop(
    rounds: list[list[CallNode]], lists: dict[str, int], after: list[CallNode], output: Tree
) -> tuple[Loop, list[CallNode], Tree] | None:
    """The loop, with the later nodes that read its results, and the output, as they are once it is one."""
    if any(map(blocks_of, rounds[0])):
        return None
    made = [leaves([node.out for node in nodes], Ref) for nodes in rounds]
    # Each result by its round, and by the matching result of the first round.
    place = {ref: (at, original) for at, refs in enumerate(made) for ref, original in zip(refs, made[0])}
    used_lists: dict[str, None] = {}

    def template(index: int) -> list[CallNode]:
        def generalise(leaf: Any) -> Any:
            if type(leaf) is Ref and leaf in place and index - place[leaf][0] in (0, 1):
                age, original = place[leaf]
                return original if age == index else Ref(f"{original.name} before")
            if type(leaf) is Attr and (found := _member(leaf.path, lists)) and found[1] == index:
                used_lists[found[0]] = None
                return Member(found[0], found[2])
            return leaf

        return [map_node(generalise, node) for node in rounds[index]]

    body = template(1)
    text = repr(body)
    if any(repr(template(index)) != text for index in range(2, len(rounds))):
        return None
    # The first round differs from the others only in where its carried values come from.
    results = {Ref(f"{original.name} before"): original for original in made[0]}
    first = template(0)
    pairs = zip(*(leaves([(n.args, n.kwargs) for n in nodes], object) for nodes in (body, first)))
    starts = {inner: start for inner, start in pairs if type(inner) is Ref and inner in results}
    unrolled = [map_node(lambda leaf: starts.get(leaf, leaf) if type(leaf) is Ref else leaf, n) for n in body]
    if repr(unrolled) != repr(first) or any(type(x) is Ref and x in place for x in starts.values()):
        return None
    if any(lists[items] != len(rounds) for items in used_lists):
        return None
    last = dict(zip(made[0], made[-1]))
    carried = {last[results[inner]]: (inner, start, results[inner]) for inner, start in starts.items()}
    loop = Loop(list(used_lists), body, carried)

    def in_round(item: Tree, index: int) -> Tree:
        """The item in terms of the body, if all its values come from that round."""
        refs = leaves(item, Ref)
        if not refs or any(place.get(ref, (None,))[0] != index for ref in refs):
            return None
        return map_tree(lambda leaf: place[leaf][1] if type(leaf) is Ref else leaf, item)

    def collect(tree: Tree) -> Tree:
        for at, item in enumerate(tree if isinstance(tree, tuple | list) else ()):
            run, model = tree[at : at + len(rounds)], in_round(item, 0)
            if model is not None and list(map(in_round, run, range(len(run)))) == [model] * len(rounds):
                name = Ref(f"{made[0][0].name} collected {len(loop.collected)}")
                loop.collected[name] = model
                return type(tree)([*collect(tree[:at]), Starred(name), *collect(tree[at + len(run) :])])
        return _with_parts(tree, collect)

    after = [_map_arguments(collect, node) for node in after]
    output = collect(output)
    still_read = [ref for node in after for ref in reads(node)] + leaves(output, Ref)
    return None if any(ref in place and ref not in carried for ref in still_read) else (loop, after, output)
