"""Dataflow analysis over every `forward` of a Program, and rewriting the calls in them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roundtrip.ir.graph import (
    Attr,
    Block,
    CallNode,
    ForwardGraph,
    Ref,
    Tree,
    blocks_of,
    leaves,
    map_graph,
    reads,
    walk,
)
from roundtrip.ir.layers import CONTAINERS
from roundtrip.ir.program import ClassSpec, ModuleSpec, Program


@dataclass(eq=False)
class Site:
    """A node in one module's `forward`. A Sequential counts as having a node for each child."""

    spec: ModuleSpec
    node: CallNode
    # The module that it calls.
    callee: ModuleSpec | None
    # The site that alone reads its result, and reads nothing else.
    reader: "Site | None" = None

    @property
    def slot(self) -> tuple[ModuleSpec, str]:
        """The module that holds the callee, and its name there."""
        assert isinstance(self.node.target, Attr)
        owner, _, name = self.node.target.path.rpartition(".")
        return self.spec.find(owner), name

    @property
    def is_unary(self) -> bool:
        """Whether it takes one value, by position, and gives one."""
        node = self.node
        if self.callee:
            return len(node.args) == 1 and not node.kwargs and type(node.out) is Ref
        return list(node.args[:1]) == reads(node) != [] and type(node.out) is Ref


class Dataflow:
    def __init__(self, root: ModuleSpec) -> None:
        self.specs = [spec for _, spec in root.walk()]
        self.calls: defaultdict[ModuleSpec, list[Site]] = defaultdict(list)
        self.holders: defaultdict[ModuleSpec, list[tuple[ModuleSpec, str]]] = defaultdict(list)
        # What is given to other modules by keyword, which may be a module.
        self.passed = {
            spec.find(path)
            for spec in self.specs
            if spec.class_spec
            for *_, path in spec.class_spec.keyword_paths
        }
        # For a module with one graph: the site that alone reads its input, and the one that gives its output.
        self.first: dict[ModuleSpec, Site | None] = {}
        self.last: dict[ModuleSpec, Site | None] = {}
        for spec in self.specs:
            for name, child in spec.children.items():
                if child:
                    self.holders[child].append((spec, name))
            for graph in graphs_of(spec):
                self._follow(spec, graph, only=len(graphs_of(spec)) == 1)
            for graph in spec.class_spec.method_graphs if spec.class_spec else ():
                self._follow(spec, graph)
        for spec in filter(is_chain, self.specs):
            reached_into = any(self.calls[child] for child in spec.children.values() if child)
            if self.calls[spec] or not reached_into or len(self.holders[spec]) != 1:
                self._follow(spec, chain_graph(spec.children), only=True)

    def has_known_callers(self, spec: ModuleSpec) -> bool:
        """Whether all the calls of a module are known: it is no argument, and only traced code holds it."""
        return spec not in self.passed and all(
            graphs_of(holder) or is_chain(holder) or (holder.layer in CONTAINERS and not self.calls[holder])
            for holder, _ in self.holders[spec]
        )

    def _follow(self, spec: ModuleSpec, body: ForwardGraph | Block, only: bool = False) -> None:
        sites = []
        for node in body.nodes:
            callee = spec.find(node.target.path) if isinstance(node.target, Attr) else None
            sites.append(Site(spec, node, callee))
            if callee:
                self.calls[callee].append(sites[-1])
            for block in blocks_of(node):
                self._follow(spec, block)
        uses = Counter([ref for node in body.nodes for ref in reads(node)] + leaves(body.output, Ref))
        unary = [site for site in sites if site.is_unary]
        readers = {ref: site for site in unary if type(ref := site.node.args[0]) is Ref and uses[ref] == 1}
        for site in unary:
            site.reader = readers.get(site.node.out)
        if only and isinstance(body, ForwardGraph):
            inputs = [item for item in body.inputs.values() if type(item) is Ref]
            self.first[spec] = readers.get(inputs[0]) if len(inputs) == len(body.inputs) == 1 else None
            results = (s for s in unary if s.node.out == body.output and uses[s.node.out] == 1)
            self.last[spec] = next(results, None)


def graphs_of(spec: ModuleSpec) -> tuple[ForwardGraph, ...]:
    return spec.class_spec.graphs if spec.class_spec else ()


def calls_opaque_node(program: Program) -> bool:
    class_specs = {id(s.class_spec): s.class_spec for _, s in program.root.walk() if s.class_spec}
    graphs = (graph for class_spec in class_specs.values() for graph in class_spec.all_graphs)
    return any(node.target == "opaque_op" for graph in graphs for node in walk(graph.nodes))


def is_chain(spec: ModuleSpec) -> bool:
    return spec.layer == "Sequential" and not graphs_of(spec)


def chain_graph(names: Iterable[str]) -> ForwardGraph:
    """The graph of a Sequential with these children."""
    nodes = [CallNode(Ref(str(at + 1)), Attr(name), (Ref(str(at)),)) for at, name in enumerate(names)]
    return ForwardGraph({"input": Ref("0")}, tuple(nodes), Ref(str(len(nodes))))


def identities_after(site: Site) -> Iterator[Site]:
    """The calls of nn.Identity that a result goes through next."""
    while (
        site.reader
        and (callee := site.reader.callee)
        and callee.layer == "Identity"
        and not graphs_of(callee)
    ):
        yield (site := site.reader)


Changes = defaultdict[ModuleSpec, dict[int, Sequence[CallNode]]]


def rewrite(specs: list[ModuleSpec], changes: Changes, move: Callable[[ModuleSpec, str], str]) -> None:
    """Replace the nodes with these ids, and pass every path through `move`.

    A node that is replaced by no nodes passes on its first argument.
    """
    # Repeated blocks share a class spec, and usually its changes. Holding the old one keeps its id unique.
    done: dict[Any, tuple[ClassSpec, ClassSpec]] = {}
    made: dict[str, ClassSpec] = {}
    for spec in specs:
        if old := spec.class_spec:
            paths = {path: move(spec, path) for path in old.paths}
            key = id(old), repr(sorted(changes[spec].items())), *paths.values()
            if key not in done:
                graphs = tuple(_rewritten(graph, changes[spec], paths) for graph in old.graphs)
                changed = replace(
                    old,
                    graphs=graphs,
                    train_graphs=tuple(_rewritten(graph, {}, paths) for graph in old.train_graphs),
                    methods={
                        name: replace(m, graphs=tuple(_rewritten(g, changes[spec], paths) for g in m.graphs))
                        for name, m in old.methods.items()
                    },
                    keep_eval=tuple(paths[path] for path in old.keep_eval),
                    keep_train=tuple(paths[path] for path in old.keep_train),
                )
                done[key] = old, made.setdefault(repr(changed), changed)
            spec.class_spec = done[key][1]


def _rewritten(
    graph: ForwardGraph, changes: dict[int, Sequence[CallNode]], paths: dict[str, str]
) -> ForwardGraph:
    same: dict[Ref, Tree] = {}

    def changed(body: Any) -> Any:
        nodes: list[CallNode] = []
        for node in body.nodes:
            if blocks_of(node):
                args = tuple(changed(item) if type(item) is Block else item for item in node.args)
                nodes.append(replace(node, args=args))
            elif new := changes.get(id(node), [node]):
                nodes += new
            else:
                same[node.out] = same.get(node.args[0], node.args[0])
        return replace(body, nodes=tuple(nodes))

    def rename(leaf: Any) -> Any:
        if type(leaf) is Attr:
            return Attr(paths.get(leaf.path, leaf.path))
        return same.get(leaf, leaf) if type(leaf) is Ref else leaf

    return map_graph(rename, changed(graph))
