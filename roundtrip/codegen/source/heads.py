"""Lists of layers that a file runs side by side, such as a detector's heads, as instances of one class."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from roundtrip.ir.functions import RANDOM
from roundtrip.ir.graph import Attr, CallNode, ForwardGraph, Ref, attrs_in, leaves, reads, walk
from roundtrip.ir.members import is_list
from roundtrip.ir.program import ClassSpec, ModuleSpec


def with_whole_calls(graph: ForwardGraph, spec: ModuleSpec) -> ForwardGraph:
    """Where a value goes through all of a ModuleList, make that a Sequential and call it once."""
    calls: defaultdict[str, list[CallNode]] = defaultdict(list)
    for node in graph.nodes:
        if type(node.target) is Attr:
            calls[node.target.path.rpartition(".")[0]].append(node)
    uses = Counter([ref for node in graph.nodes for ref in reads(node)] + leaves(graph.output, Ref))
    attrs = attrs_in(graph)
    changed: dict[int, CallNode | None] = {}
    for path, run in calls.items():
        items = spec.find(path)
        if not path or items.layer != "ModuleList" or items.class_spec or not is_list(items) or not run[1:]:
            continue
        members = [Attr(f"{path}.{name}") for name in items.children]
        is_whole = [node.target for node in run] == members == [x for x in attrs if x in members]
        is_unary = all(len(node.args) == 1 and not node.kwargs and type(node.out) is Ref for node in run)
        is_chain = is_unary and all(b.args[0] is a.out and uses[a.out] == 1 for a, b in pairwise(run))
        # Its later layers move ahead of other calls, which would change the order of random draws.
        if is_whole and is_chain and not _may_draw(items):
            items.layer = "Sequential"
            changed |= dict.fromkeys(map(id, run))
            changed[id(run[0])] = CallNode(run[-1].out, Attr(path), run[0].args)
    nodes = [changed.get(id(node), node) for node in graph.nodes]
    return replace(graph, nodes=tuple(filter(None, nodes)))


def name_heads(root: ModuleSpec) -> None:
    """Give a class to the Sequentials of a list, if they have the same kinds of layers."""
    for _, spec in root.walk():
        heads = [child for child in spec.children.values() if child and child.layer == "Sequential"]
        is_plain = all(is_list(head) and not head.class_spec for head in heads)
        if spec.layer == "ModuleList" and len(heads) == len(spec.children) > 1 and is_plain:
            kinds = {tuple(item.layer for _, item in head.walk()) for head in heads}
            for head in heads if len(kinds) == 1 and len(heads[0].children) > 1 else ():
                last = [*head.children.values()][-1]
                predicts = last is not None and last.layer.startswith(("Conv", "Linear"))
                head.class_spec = ClassSpec("Head" if predicts else "Stage")


def _may_draw(root: ModuleSpec) -> bool:
    words = []
    for _, spec in root.walk():
        words += [spec.layer, *(name for name, item in spec.settings.items() if item)]
        for graph in spec.class_spec.all_graphs if spec.class_spec else ():
            words += [word for node in walk(graph.nodes) for word in (str(node.target), *node.kwargs)]
    return "onnx_op" in words or any(map(RANDOM.search, words))
