"""The body of a `forward`: a list of calls whose arguments are literals and references.

A literal is None, Ellipsis, a bool, int, float, complex or str, or a torch dtype, device, layout or
memory format. A *tree* is a leaf, or a tuple, list, dict, slice or `Struct` of trees.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

Tree = Any
Leaf = TypeVar("Leaf")

LITERAL_TYPES = frozenset(
    {type(None), type(...), bool, int, float, complex, str}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class Ref:
    """An input or an earlier node's result. Any text will do as a name, if unique in its form.

    There is one object for each name, so that hashing and comparing run no Python.
    """

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str) -> Ref:
        if (ref := _REFS.get(name)) is None:
            ref = super().__new__(cls)
            ref.name = name
            ref = _REFS.setdefault(name, ref)
        return ref

    def __reduce__(self) -> tuple[type[Ref], tuple[str]]:
        return Ref, (self.name,)

    def __repr__(self) -> str:
        return f"Ref({self.name!r})"


# Names are counters, so this grows only to the size of the largest graph.
_REFS: dict[str, Ref] = {}


@dataclass(frozen=True, slots=True)
class Attr:
    """A child, parameter, buffer or constant of the scope, by dotted path: `self.blocks[0].weight`."""

    path: str


@dataclass(frozen=True, slots=True)
class Struct:
    """Named fields: a named tuple, or an `Output`, which stands for a dataclass or a dict subclass."""

    kind: Literal["namedtuple", "output"]
    name: str
    fields: dict[str, Tree]


@dataclass(frozen=True, slots=True)
class Block:
    """A nested function, as an argument of `cond`, `loop` or `scan`. It sees the enclosing values."""

    inputs: tuple[Ref, ...]
    nodes: tuple[Node, ...]
    output: Tree


@dataclass(frozen=True, slots=True)
class Region:
    """What a node changes of the grad and autocast state that its scope was entered in."""

    grad: bool | None = None
    autocast: torch.dtype | Literal[False] | None = None


# Never changed once made, but not frozen: that takes four times as long to construct.
@dataclass(slots=True)
class Node:
    """`out = target(*args, **kwargs)`.

    `target` is a name from `program.functions`, or the `Attr` of a submodule. `out` is a tree of `Ref`s
    that unpacks the result, with None for the parts that are not wanted.
    """

    out: Tree
    target: str | Attr
    args: tuple[Tree, ...] = ()
    kwargs: dict[str, Tree] = field(default_factory=dict)
    region: Region = Region()
    # The ONNX node that an importer made this from. It is not saved.
    origin: Any = field(default=None, compare=False, repr=False)

    def __repr__(self) -> str:
        region = self.region.grad, self.region.autocast
        return f"Node({self.out!r}, {self.target!r}, {self.args!r}, {self.kwargs!r}, {region!r})"


@dataclass(frozen=True, slots=True)
class Form:
    """One way to call a scope.

    `inputs` has a tree for each parameter of `forward`, in order: a `Ref` binds what is passed there,
    and a literal has to be matched. `training` is the mode that the form is for, or None for both.
    """

    inputs: dict[str, Tree]
    nodes: tuple[Node, ...]
    output: Tree
    training: bool | None = None


_BRANCHES = frozenset({tuple, list, dict, slice, Struct})


def map_tree(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Apply `function` to each leaf. A `Block` is a leaf."""
    kind = type(tree)
    if kind not in _BRANCHES:
        return function(tree)
    if kind is tuple or kind is list:
        return kind(
            [map_tree(function, item) if type(item) in _BRANCHES else function(item) for item in tree]
        )
    if kind is dict:
        return {key: map_tree(function, item) for key, item in tree.items()} if tree else {}
    if kind is slice:
        return slice(*map_tree(function, (tree.start, tree.stop, tree.step)))
    return Struct(tree.kind, tree.name, map_tree(function, tree.fields))


def leaves(tree: Tree, kind: type[Leaf]) -> list[Leaf]:
    """The leaves of one type, in order."""
    found: list[Leaf] = []
    _gather(tree if type(tree) is tuple else (tree,), kind, found)
    return found


def _gather(items: Iterable[Tree], kind: Any, found: list[Any]) -> None:
    for item in items:
        container = type(item)
        if container not in _BRANCHES:
            if isinstance(item, kind):
                found.append(item)
        elif container is slice:
            _gather((item.start, item.stop, item.step), kind, found)
        elif container is Struct:
            _gather(item.fields.values(), kind, found)
        elif item:
            _gather(item.values() if container is dict else item, kind, found)


def blocks_of(node: Node) -> list[Block]:
    """The nested functions of a `cond`, `loop` or `scan`."""
    return leaves(node.args, Block) if type(node.target) is str and "." not in node.target else []


def keyed_leaves(
    tree: Tree, kind: type[Leaf], by_position: bool = False
) -> list[tuple[tuple[Any, ...], Leaf]]:
    """The leaves of one type, each with the keys that lead to it. `by_position` is for named tuples."""
    if type(tree) is Struct:
        tree = list(tree.fields.values()) if by_position and tree.kind == "namedtuple" else tree.fields
    if not isinstance(tree, dict | tuple | list):
        return [((), tree)] if isinstance(tree, kind) else []
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [
        ((key, *keys), leaf) for key, part in parts for keys, leaf in keyed_leaves(part, kind, by_position)
    ]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Every node, with those inside blocks before the node that holds them."""
    for node in nodes:
        for block in blocks_of(node):
            yield from walk(block.nodes)
        yield node


def reads(node: Node) -> list[Ref]:
    """The values that a node needs, including those that its blocks take from outside."""
    found: list[Ref] = []
    if not blocks_of(node):
        _gather((*node.args, node.kwargs), Ref, found)
        return found
    for leaf in leaves((node.args, node.kwargs), object):
        if type(leaf) is Ref:
            found.append(leaf)
        elif type(leaf) is Block:
            own = {*leaf.inputs, *leaves([inner.out for inner in leaf.nodes], Ref)}
            inside = [ref for inner in leaf.nodes for ref in reads(inner)] + leaves(leaf.output, Ref)
            found += [ref for ref in inside if ref not in own]
    return found


def map_node(function: Callable[[Any], Any], node: Node) -> Node:
    """Apply `function` to each leaf of a node: its arguments, blocks, target `Attr` and results."""

    def visit(leaf: Any) -> Any:
        if type(leaf) is not Block:
            return function(leaf)
        inputs = map_tree(function, leaf.inputs)
        nodes = tuple(map_node(function, inner) for inner in leaf.nodes)
        return Block(inputs, nodes, map_tree(function, leaf.output))

    args, kwargs = (
        map_tree(visit if blocks_of(node) else function, node.args),
        map_tree(function, node.kwargs),
    )
    target = function(node.target) if type(node.target) is Attr else node.target
    return Node(map_tree(function, node.out), target, args, kwargs, node.region, node.origin)


def map_form(function: Callable[[Any], Any], form: Form) -> Form:
    """Apply `function` to each leaf of a form, in the order of execution."""
    inputs = map_tree(function, form.inputs)
    nodes = tuple(map_node(function, node) for node in form.nodes)
    return replace(form, inputs=inputs, nodes=nodes, output=map_tree(function, form.output))


def renumber(form: Form) -> Form:
    """Name the values by order of appearance, so that forms which do the same are equal."""
    names: dict[Ref, Ref] = {}

    def rename(leaf: Any) -> Any:
        if type(leaf) is not Ref:
            return leaf
        return names.get(leaf) or names.setdefault(leaf, Ref(str(len(names))))

    return map_form(rename, form)
