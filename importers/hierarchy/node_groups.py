"""The flat graph as steps: all the calls that came from one ONNX node, which stay together."""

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
# A number that takes more steps than this is handed on, and not computed again.
_LONGEST_SUM = 24
_PARAMETER = re.compile(r"%(p_\w+)")


@dataclass(eq=False, slots=True)
class NodeGroup:
    operator: str = ""
    place: NodeScope | None = None
    # The parameters that the original call took, where the file says.
    sources: frozenset[str] = frozenset()
    # Its number in the order of execution.
    position: int = 0
    # The module whose `forward` runs it.
    path: Path | None = None
    # Values other than sizes.
    reads: list[Ref] = field(default_factory=list)
    makes: list[Ref] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    # The flat root's children and tensors that it uses, by name.
    layers: dict[str, ModuleSpec] = field(default_factory=dict)
    tensors: list[str] = field(default_factory=list)
    # The steps of its branches or body.
    inner: list[NodeGroup] = field(default_factory=list)
    # Whether no layer with weights lies before it, as with masks and positions.
    aside: bool = True
    # Whether one of its layers has weights.
    weighted: bool = False


def with_blocks(node: CallNode, function: Callable[[Block], Block]) -> CallNode:
    if not blocks_of(node):
        return node
    return replace(node, args=tuple(function(arg) if type(arg) is Block else arg for arg in node.args))


def give_steps(nodes: Iterable[CallNode]) -> None:
    """Put a `NodeGroup` in place of each node's origin."""
    steps: dict[Any, NodeGroup] = {}
    for node in walk(nodes):
        origin = node.origin
        if origin is None:
            step = NodeGroup(path=())
        elif (step := steps.get(origin)) is None:  # type: ignore[assignment]
            step = steps[origin] = NodeGroup(origin.op_type, place_of(origin))
            if origin.notes:
                step.sources = frozenset(_PARAMETER.findall(origin.notes.get("pkg.torch.onnx.fx_node", "")))
        node.origin = step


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


def list_steps(nodes: Iterable[CallNode], sizes: dict[Ref, CallNode], flat: Flat) -> list[NodeGroup]:
    """Fill the steps in. Those that only compute sizes are left out."""
    steps: dict[NodeGroup, None] = {}
    learnt: set[Ref] = set()
    for node in walk(nodes):
        if type(node.out) is Ref and node.out in sizes:
            continue
        step: NodeGroup = node.origin
        steps.pop(step, None)
        steps[step] = None
        needs, makes, attrs = reads(node), leaves(node.out, Ref), attrs_of(node)
        step.reads += [ref for ref in needs if ref not in sizes and ref not in step.makes]
        step.makes += makes
        for block in blocks_of(node):
            step.inner += [inner.origin for inner in block.nodes]
            attrs = attrs + leaves(block.output, Attr)
        if isinstance(node.target, str):
            step.targets.append(node.target)
        for attr in attrs:
            name = attr.path.partition(".")[0]
            if child := flat.program.root.children.get(name):
                step.layers[name] = child
                step.weighted |= bool(child.tensors())
            else:
                step.tensors.append(name)
        if node.target not in ("Tensor.device", "Tensor.dtype"):
            step.aside &= not (step.weighted or step.inner) and learnt.isdisjoint(needs)
            learnt.update(() if step.aside else makes)
    for position, step in enumerate(steps):
        step.position = position
    return list(steps)
