"""The flat graph as node groups: the calls that came from one ONNX node, which stay together."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from roundtrip.importers.frontend.node_scopes import NodeScope, Path, place_of
from roundtrip.importers.translate.flat import Flat
from roundtrip.ir.graph import Attr, Block, CallNode, Ref, attrs_of, blocks_of, leaves, reads, walk
from roundtrip.ir.program import ModuleSpec

_ARITHMETIC = re.compile(r"operator\.(?!setitem).*|math\..*|int|float|bool|abs|min|max|round")
# A number that takes a longer chain of operations is passed as an argument, not recomputed.
_LONGEST_SUM = 24
_PARAMETER = re.compile(r"%(p_\w+)")


@dataclass(eq=False, slots=True)
class NodeGroup:
    operator: str = ""
    scope: NodeScope | None = None
    # The parameters that the original call took, where the file says.
    sources: frozenset[str] = frozenset()
    # Its number in the order of execution.
    position: int = 0
    # The module whose `forward` runs it.
    path: Path | None = None
    # The values that it reads, sizes excepted, and those that it makes.
    reads: list[Ref] = field(default_factory=list)
    makes: list[Ref] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    # The flat root's children and tensors that it uses, by name.
    layers: dict[str, ModuleSpec] = field(default_factory=dict)
    tensors: list[str] = field(default_factory=list)
    # The groups of its branches or body.
    inner: list[NodeGroup] = field(default_factory=list)
    # Whether no layer with weights lies before it, as with masks and positions.
    auxiliary: bool = True
    # Whether one of its layers has weights.
    weighted: bool = False


def with_blocks(node: CallNode, function: Callable[[Block], Block]) -> CallNode:
    if not blocks_of(node):
        return node
    return replace(node, args=tuple(function(arg) if type(arg) is Block else arg for arg in node.args))


def assign_groups(nodes: Iterable[CallNode]) -> None:
    """Put a `NodeGroup` in place of each node's origin."""
    groups: dict[Any, NodeGroup] = {}
    for node in walk(nodes):
        origin = node.origin
        if origin is None:
            group = NodeGroup(path=())
        elif (group := groups.get(origin)) is None:  # type: ignore[assignment]
            group = groups[origin] = NodeGroup(origin.op_type, place_of(origin))
            if origin.notes:
                group.sources = frozenset(_PARAMETER.findall(origin.notes.get("pkg.torch.onnx.fx_node", "")))
        node.origin = group


def size_nodes(nodes: Iterable[CallNode]) -> dict[Ref, CallNode]:
    """The nodes that read a size, or compute a number from sizes alone."""
    found: dict[Ref, CallNode] = {}
    depths: dict[Ref, int] = {}
    for node in walk(nodes):
        if type(node.out) is not Ref or not isinstance(node.target, str):
            continue
        if node.target == "Tensor.size":
            found[node.out], depths[node.out] = node, 0
        elif _ARITHMETIC.fullmatch(node.target) and not attrs_of(node):
            depth = 1 + max([depths.get(ref, _LONGEST_SUM) for ref in reads(node)], default=0)
            if depth <= _LONGEST_SUM:
                found[node.out], depths[node.out] = node, depth
    return found


def list_groups(nodes: Iterable[CallNode], sizes: dict[Ref, CallNode], flat: Flat) -> list[NodeGroup]:
    """Fill in the groups and list them in order. Those that only compute sizes are left out."""
    groups: dict[NodeGroup, None] = {}
    learnt: set[Ref] = set()
    for node in walk(nodes):
        if type(node.out) is Ref and node.out in sizes:
            continue
        group: NodeGroup = node.origin
        groups.pop(group, None)
        groups[group] = None
        needs, makes, attrs = reads(node), leaves(node.out, Ref), attrs_of(node)
        group.reads += [ref for ref in needs if ref not in sizes and ref not in group.makes]
        group.makes += makes
        for block in blocks_of(node):
            group.inner += [inner.origin for inner in block.nodes]
            attrs = attrs + leaves(block.output, Attr)
        if isinstance(node.target, str):
            group.targets.append(node.target)
        for attr in attrs:
            name = attr.path.partition(".")[0]
            if child := flat.program.root.children.get(name):
                group.layers[name] = child
                group.weighted |= bool(child.tensors())
            else:
                group.tensors.append(name)
        if node.target not in ("Tensor.device", "Tensor.dtype"):
            group.auxiliary &= not (group.weighted or group.inner) and learnt.isdisjoint(needs)
            learnt.update(() if group.auxiliary else makes)
    for position, group in enumerate(groups):
        group.position = position
    return list(groups)
