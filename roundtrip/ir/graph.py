"""The body of a `forward`: a list of calls whose arguments are literals and references.

A literal is None, Ellipsis, a bool, int, float, complex or str, or a torch dtype, device, layout or
memory format. A *tree* is a leaf, or a tuple, list, dict, slice or `Struct` of trees.

Nothing here is changed once made. The commonest classes are not frozen, as that makes them slow to construct.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

Tree = Any
Leaf = TypeVar("Leaf")

LITERAL_TYPES = frozenset(
    {type(None), type(...), bool, int, float, complex, str}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class Ref:
    """An input or an earlier node's result. Any text will do as a name, if unique in its graph.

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


@dataclass(unsafe_hash=True, slots=True)
class Attr:
    """A child, parameter, buffer or constant of the module, by dotted path: `self.blocks[0].weight`."""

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
    nodes: tuple[CallNode, ...]
    output: Tree


@dataclass(frozen=True, slots=True)
class Region:
    """What a node changes of the grad and autocast state that its module was entered in."""

    grad: bool | None = None
    autocast: torch.dtype | Literal[False] | None = None
    # The same for other types of device than the one that the model was saved on, each by its name.
    elsewhere: tuple[tuple[str, torch.dtype | Literal[False]], ...] = ()


NO_REGION = Region()


@dataclass(slots=True)
class CallNode:
    """`out = target(*args, **kwargs)`.

    `target` is a name from `ir.functions`, or the `Attr` of a submodule. `out` is a tree of `Ref`s
    that unpacks the result, with None for the parts that are not wanted.
    """

    out: Tree
    target: str | Attr
    args: tuple[Tree, ...] = ()
    kwargs: dict[str, Tree] = field(default_factory=dict)
    region: Region = NO_REGION
    # The ONNX node that an importer made this from. It is not saved.
    origin: Any = field(default=None, compare=False, repr=False)
    # What `reads`, `attrs_of` and `blocks_of` give, which every pass over a graph asks for again.
    _found: Any = field(default=None, init=False, compare=False, repr=False)

    def __repr__(self) -> str:
        region = self.region.grad, self.region.autocast, *self.region.elsewhere
        return f"Node({self.out!r}, {self.target!r}, {self.args!r}, {self.kwargs!r}, {region!r})"


@dataclass(frozen=True, slots=True)
class ForwardGraph:
    """One way to call a module.

    `inputs` has a tree for each parameter of `forward`, in order: a `Ref` binds what is passed there,
    and a literal has to be matched. `training` is the mode that the graph is for, or None for both,
    and `grad` is the same for gradients being on or off. `kinds` has the ranks and dtypes that some
    arguments must have, where nothing else tells two graphs apart.
    """

    inputs: dict[str, Tree]
    nodes: tuple[CallNode, ...]
    output: Tree
    training: bool | None = None
    grad: bool | None = None
    kinds: dict[str, str] = field(default_factory=dict)

    @property
    def arguments(self) -> str:
        """Text that is the same for graphs that take the same arguments."""
        return repr((self.inputs, self.kinds))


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
    if type(tree) is kind and kind not in _BRANCHES:
        return [tree]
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


def reads(node: CallNode) -> list[Ref]:
    """The values that a node needs, including those that its blocks take from outside."""
    return (node._found or _find(node))[0]  # type: ignore[no-any-return]


def attrs_of(node: CallNode) -> list[Attr]:
    """The module that it calls, and the tensors among its arguments."""
    return (node._found or _find(node))[1]  # type: ignore[no-any-return]


def blocks_of(node: CallNode) -> list[Block]:
    """The nested functions of a `cond`, `loop` or `scan`."""
    return (node._found or _find(node))[2]  # type: ignore[no-any-return]


def _find(node: CallNode) -> Any:
    refs: list[Ref] = []
    attrs, blocks = [node.target] if type(node.target) is Attr else [], []
    pending: list[Tree] = [node.kwargs, *node.args[::-1]] if node.kwargs else [*node.args[::-1]]
    while pending:
        kind = type(item := pending.pop())
        if kind is Ref:
            refs.append(item)
        elif kind is Attr:
            attrs.append(item)
        elif kind in _BRANCHES:
            pending += leaves(item, object)[::-1]
        elif kind is Block:
            blocks.append(item)
            own = {*item.inputs, *leaves([inner.out for inner in item.nodes], Ref)}
            inside = [ref for inner in item.nodes for ref in reads(inner)] + leaves(item.output, Ref)
            refs += [ref for ref in inside if ref not in own]
    node._found = refs, attrs, blocks
    return node._found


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


def walk(nodes: Iterable[CallNode]) -> Iterator[CallNode]:
    """Every node, with those inside blocks before the node that holds them."""
    for node in nodes:
        for block in blocks_of(node):
            yield from walk(block.nodes)
        yield node


def map_node(function: Callable[[Any], Any], node: CallNode) -> CallNode:
    """Apply `function` to the leaves of a node: its arguments, blocks, target `Attr` and results.

    It has to leave literals as they are, since it is not called on most of them.
    """
    args = []
    for item in node.args:
        if (kind := type(item)) is Block:
            inputs = map_tree(function, item.inputs)
            nodes = tuple([map_node(function, inner) for inner in item.nodes])
            item = Block(inputs, nodes, map_tree(function, item.output))
        elif kind not in LITERAL_TYPES:
            item = map_tree(function, item) if kind in _BRANCHES else function(item)
        args.append(item)
    kwargs = map_tree(function, node.kwargs) if node.kwargs else node.kwargs
    target = function(node.target) if type(node.target) is Attr else node.target
    out = function(node.out) if type(node.out) is Ref else map_tree(function, node.out)
    return CallNode(out, target, tuple(args), kwargs, node.region, node.origin)


def map_graph(function: Callable[[Any], Any], graph: ForwardGraph) -> ForwardGraph:
    """Apply `function` to each leaf of a graph, in the order of execution."""
    inputs = map_tree(function, graph.inputs)
    nodes = tuple([map_node(function, node) for node in graph.nodes])
    output = map_tree(function, graph.output)
    return ForwardGraph(inputs, nodes, output, graph.training, graph.grad, graph.kinds)


def renumber(graph: ForwardGraph, attrs: Mapping[Attr, Attr | Ref] | None = None) -> ForwardGraph:
    """Name the values by order of appearance, so that graphs which do the same are equal.

    If `attrs` is given, it has what to put for each `Attr`.
    """
    names: dict[Ref, Ref] = {}

    def rename(leaf: Any) -> Any:
        if attrs and type(leaf) is Attr:
            leaf = attrs[leaf]
        if type(leaf) is not Ref:
            return leaf
        return names.get(leaf) or names.setdefault(leaf, Ref(str(len(names))))

    return map_graph(rename, graph)


def attrs_in(body: ForwardGraph | Block) -> list[Attr]:
    """All the submodules and tensors that it refers to, in order."""
    found = []
    for node in body.nodes:
        for block in blocks_of(node):
            found += attrs_in(block)
        found += attrs_of(node)
    return found + leaves(body.output, Attr)
