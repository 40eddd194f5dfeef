"""A computation that a `forward` spells out several times becomes a method."""

from collections import Counter, defaultdict
from dataclasses import replace

from roundtrip.codegen.source.facts import METADATA, PURE, VIEWS
from roundtrip.ir.graph import Attr, CallNode, ForwardGraph, Ref, leaves, reads, renumber
from roundtrip.ir.members import is_free, is_method_name
from roundtrip.ir.program import ClassSpec, MethodSpec, ModuleSpec

_FEWEST_CALLS = 8
_MOST_CALLS = 64


def with_methods(class_spec: ClassSpec, spec: ModuleSpec) -> ClassSpec:
    [graph] = class_spec.graphs
    alike: defaultdict[str, list[tuple[ForwardGraph, ForwardGraph]]] = defaultdict(list)
    for part in _parts(graph):
        alike[repr(body := renumber(part))].append((part, body))
    methods = dict(class_spec.methods)
    changed: dict[int, CallNode | None] = {}
    for found in sorted(alike.values(), key=lambda found: -len(found[0][0].nodes)):
        parts, claimed = [], set[int]()
        for part, _ in found:
            if not any(id(node) in changed or id(node) in claimed for node in part.nodes):
                parts.append(part)
                claimed.update(map(id, part.nodes))
        stem = _name(found[0][0])
        name = stem if stem not in methods else f"{stem}{len(methods) + 1}"
        if len(parts) > 1 and is_free(spec, name) and is_method_name(name) and name not in spec.plain:
            methods[name] = MethodSpec((found[0][1],), {})
            for part in parts:
                changed |= dict.fromkeys(map(id, part.nodes))
                changed[id(part.nodes[-1])] = CallNode(part.output, Attr(name), tuple(part.inputs.values()))
    nodes = tuple(filter(None, [changed.get(id(node), node) for node in graph.nodes]))
    return replace(class_spec, graphs=(replace(graph, nodes=nodes),), methods=methods)


def _name(part: ForwardGraph) -> str:
    """After its last call that is more than a view."""
    targets = [str(node.target) for node in part.nodes if node.target not in VIEWS | METADATA]
    if "torch.arange" in targets and targets[-1] == "torch.stack":
        return "make_grid"
    return f"apply_{targets[-1].rpartition('.')[2].strip('_')}" if targets else "rearrange"


def _parts(graph: ForwardGraph) -> list[ForwardGraph]:
    """For each result, the calls that serve it alone."""
    uses = Counter([ref for node in graph.nodes for ref in reads(node)] + leaves(graph.output, Ref))
    movable = [node for node in graph.nodes if node.target in PURE and type(node.out) is Ref]
    position = {node.out: at for at, node in enumerate(movable)}
    metadata = {node.out for node in movable if node.target in ("Tensor.dtype", "Tensor.device")}
    parts = []
    for last in movable:
        nodes, needs = [last], Counter(reads(last))
        while len(nodes) < _MOST_CALLS:
            own = [position[ref] for ref, count in needs.items() if ref in position and count == uses[ref]]
            # A size stays outside if it is all that the method would need of a tensor.
            own = [at for at in own if movable[at].target not in METADATA or movable[at].args[0] in position]
            if not own:
                break
            nodes.append(node := movable[max(own)])
            del needs[node.out]
            needs.update(reads(node))
        if len(nodes) >= _FEWEST_CALLS:
            nodes.sort(key=lambda node: position[node.out])
            given = dict.fromkeys(ref for node in nodes for ref in reads(node) if ref in needs)
            in_order = sorted(given, key=lambda ref: ref in metadata)
            inputs = {f"x{at + 1 if at else ''}": ref for at, ref in enumerate(in_order)}
            parts.append(ForwardGraph(inputs, tuple(nodes), last.out))
    return parts
