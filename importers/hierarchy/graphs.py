"""Building each module's forward graph from its calls."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from roundtrip.importers.hierarchy.module_calls import ChildCall
from roundtrip.importers.hierarchy.node_groups import with_blocks
from roundtrip.importers.hierarchy.size_reads import SizeReads
from roundtrip.importers.hierarchy.tree import Module, class_name
from roundtrip.ir.graph import (
    Attr,
    Block,
    CallNode,
    ForwardGraph,
    Ref,
    Tree,
    attrs_in,
    leaves,
    reads,
    renumber,
    walk,
)
from roundtrip.ir.layers import LAYERS
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ClassSpec


class ForwardWriter:
    """Modules have to be written before those that call them."""

    def __init__(self, root: Module, sizes: SizeReads, roles: dict[Ref, str]) -> None:
        self._modules = {module.path: module for module in root.walk()}
        self._sizes = sizes
        self._roles = roles
        self._class_specs: dict[str, ClassSpec] = {}
        self._members: dict[Module, list[str]] = {}

    def write(self, module: Module, calls: list[ChildCall]) -> None:
        graphs = {}
        for call in calls:
            output = call.outputs[0] if len(call.outputs) == 1 else tuple(call.outputs) or None
            inputs = self._main_first(call)
            body = self.body(module, call.nodes, output, inputs)
            graph, arguments = self._graph(module, inputs, body)
            graphs[repr((graph.inputs, graph.nodes, graph.output))] = graph
            call.nodes, call.result = list(body.nodes), [CallNode(output, Attr(module.path), arguments)]
        if len(graphs) > 1:
            for call in calls:
                call.result = call.nodes
            return
        [(text, graph)] = graphs.items()
        if not module.kind and not module.is_list and _is_numbered_chain(module, graph):
            module.spec.layer = "Sequential"
            return
        attends = any(node.target == "F.scaled_dot_product_attention" for node in graph.nodes)
        name = self.class_for(module) or class_name(module.path, attends)
        module.spec.class_spec = self._class_specs.setdefault(f"{name} {text}", ClassSpec(name, (graph,)))
        module.spec.layer = "Sequential" if module.is_list else "Module"

    def _main_first(self, call: ChildCall) -> list[Ref]:
        """Its inputs. An extra one, such as noise, is the main one if the first layer takes it alone."""
        inputs = sorted(call.inputs, key=self._roles.__contains__)
        if not inputs[1:] or all(self._roles.get(ref) != "extra" for ref in inputs):
            return inputs
        sources: dict[Ref, set[Ref]] = {ref: {ref} for ref in inputs}
        for node in call.nodes:
            found = {source for ref in reads(node) for source in sources.get(ref, ())}
            if type(node.target) is not str:
                main = found if len(found) == 1 and self._roles.get(*found) == "extra" else ()
                return sorted(inputs, key=lambda ref: ref not in main)
            sources |= dict.fromkeys(leaves(node.out, Ref), found)
        return inputs

    def class_for(self, module: Module) -> str:
        """The class that the file names, unless a generated one of that name would pass for a container."""
        stock = module.kind in LAYERS and (module.children or module.spec.parameters)
        return identifier(module.kind).lstrip("_") if module.kind and not (stock and module.is_list) else ""

    def body(self, module: Module, nodes: Iterable[CallNode], output: Tree, inputs: list[Ref]) -> Block:
        """The nodes with their calls filled in. Paths are still from the root."""
        body = self._sizes.merged(self._filled(module, nodes, output), output)
        first, rest = self._sizes.read_first(body, inputs[:1])
        return Block((), (*first, *_hoist_views(rest, {node.out for node in first})), body.output)

    def _filled(self, module: Module, nodes: Iterable[CallNode], output: Tree) -> list[CallNode]:
        def inside(block: Block) -> Block:
            return replace(block, nodes=tuple(self._filled(module, block.nodes, block.output)))

        filled: list[CallNode] = []
        for node in nodes:
            target: Any = node.target
            if type(target) is ChildCall:
                filled += target.result
            else:
                node.origin = None  # The model outlives the file's graph.
                filled.append(with_blocks(node, inside))
        if not any(
            type(node.target) is Attr and node.target.path.rpartition(".")[0] != module.path
            for node in filled
        ):
            return filled
        uses = Counter([ref for node in filled for ref in reads(node)] + leaves(output, Ref))
        chained: list[CallNode] = []
        for node in filled:
            chained.append(node)
            while self._chain(module, chained, uses):
                pass
        return chained

    def _chain(self, caller: Module, nodes: list[CallNode], uses: Counter[Ref]) -> bool:
        """If the last nodes pass one value through all of a list, make them one call of it."""
        last = nodes[-1].target
        owner = self._modules[last.path.rpartition(".")[0]] if isinstance(last, Attr) else caller
        if owner is caller or owner.has_groups or owner.kind == "ModuleList":
            return False
        if owner not in self._members:
            fits = owner.spec.layer == "ModuleList" or (owner.kind == "Sequential" and not owner.is_layer)
            order = {spec: at for at, spec in enumerate(owner.spec.children.values())}
            children = sorted(owner.children.values(), key=lambda child: order[child.spec])
            self._members[owner] = [child.path for child in children if fits and not owner.spec.class_spec]
        members = self._members[owner]
        if not members or last != Attr(members[-1]):
            return False
        run = nodes[-len(members) :]
        if [node.target for node in run] != list(map(Attr, members)) or type(run[-1].out) is not Ref:
            return False
        if any(len(node.args) != 1 or node.kwargs or type(node.args[0]) is not Ref for node in run):
            return False
        if any(after.args[0] != node.out or uses[node.out] != 1 for node, after in pairwise(run)):
            return False
        nodes[-len(members) :] = [CallNode(run[-1].out, Attr(owner.path), run[0].args)]
        owner.spec.layer = "Sequential"
        return True

    def _graph(self, module: Module, inputs: list[Ref], body: Block) -> tuple[ForwardGraph, tuple[Any, ...]]:
        """The graph with paths relative to the module, and the arguments to call it with."""
        prefix = f"{module.path}."
        needed = {ref for node in body.nodes for ref in reads(node)}
        passed: dict[Any, Ref] = {ref: ref for ref in inputs if ref in needed}

        relative: dict[Attr, Attr | Ref] = {}
        for attr in attrs_in(body):
            if attr.path.startswith(prefix):
                relative[attr] = Attr(attr.path.removeprefix(prefix))
            else:
                relative[attr] = passed.setdefault(attr, Ref(f"tensor {attr.path}"))
        added = {
            ref
            for node in walk(body.nodes if len(passed) > 1 else ())
            if node.target in ("Tensor.add", "operator.add")
            for ref in reads(node)
        }
        names: dict[str, Ref] = {}
        for source, ref in passed.items():
            if type(source) is Attr:
                wanted = source.path.rpartition(".")[2]
            else:
                wanted = self._roles.get(ref, "residual" if ref in added else "y") if names else "x"
            names[identifier(wanted, names)] = ref
        return renumber(ForwardGraph(names, body.nodes, body.output), relative), tuple(passed)


def _is_numbered_chain(module: Module, graph: ForwardGraph) -> bool:
    """Whether all it does is to pass a value through `layer_0`, `layer_1` and so on, as a Sequential does."""
    names = list(module.spec.children)
    if len(names) < 3 or len({name.rstrip("0123456789") for name in names}) > 1 or module.spec.tensors():
        return False
    values = [*graph.inputs.values(), *(node.out for node in graph.nodes)]
    chain = [CallNode(out, Attr(name), (x,)) for name, (x, out) in zip(names, pairwise(values))]
    return list(graph.nodes) == chain and len(chain) == len(names) and graph.output == values[-1]


_VIEWS = frozenset(
    f"Tensor.{name}"
    for name in ("reshape", "view", "transpose", "permute", "flatten", "squeeze", "unsqueeze")
)


def _hoist_views(nodes: list[CallNode], available: set[Ref]) -> list[CallNode]:
    """Move each view up to the call that makes its tensor. Exporters interleave those of several tensors.

    A view moves only if its other arguments are among the `available` sizes.
    """
    runs: list[list[CallNode]] = []
    ending_in: dict[Ref, list[CallNode]] = {}
    for node in nodes:
        needs = reads(node) if type(node.target) is str and node.target in _VIEWS else []
        if needs and needs[0] in ending_in and available.issuperset(needs[1:]):
            run = ending_in.pop(needs[0])
        else:
            runs.append(run := [])
        run.append(node)
        if type(node.out) is Ref:
            ending_in[node.out] = run
    return [node for run in runs for node in run]
