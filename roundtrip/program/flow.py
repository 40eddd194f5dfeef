"""Which call hands its result to which, in every `forward` of a Program, and rewriting those calls."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roundtrip.program.graph import (
    Attr,
    Block,
    Form,
    Node,
    Ref,
    Tree,
    blocks_of,
    leaves,
    map_form,
    map_tree,
    reads,
    walk,
)
from roundtrip.program.layers import CONTAINERS
from roundtrip.program.scope import Blueprint, Program, Scope


@dataclass(eq=False)
class Site:
    """A node in one scope's `forward`. A Sequential counts as having a node for each child."""

    scope: Scope
    node: Node
    # The module that it calls.
    callee: Scope | None
    # The site that alone reads its result, and reads nothing else.
    reader: "Site | None" = None

    @property
    def slot(self) -> tuple[Scope, str]:
        """The module that holds the callee, and its name there."""
        assert isinstance(self.node.target, Attr)
        owner, _, name = self.node.target.path.rpartition(".")
        return self.scope.find(owner), name

    @property
    def is_unary(self) -> bool:
        """Whether it takes one value, by position, and gives one."""
        node = self.node
        if self.callee:
            return len(node.args) == 1 and not node.kwargs and type(node.out) is Ref
        return list(node.args[:1]) == reads(node) != [] and type(node.out) is Ref


class Flow:
    def __init__(self, root: Scope) -> None:
        self.scopes = [scope for _, scope in root.walk()]
        self.calls: defaultdict[Scope, list[Site]] = defaultdict(list)
        self.holders: defaultdict[Scope, list[tuple[Scope, str]]] = defaultdict(list)
        # For a scope with one form: the site that alone reads its input, and the one that gives its output.
        self.first: dict[Scope, Site | None] = {}
        self.last: dict[Scope, Site | None] = {}
        for scope in self.scopes:
            for name, child in scope.children.items():
                if child:
                    self.holders[child].append((scope, name))
            for form in forms_of(scope):
                self._follow(scope, form, only=len(forms_of(scope)) == 1)
        for scope in filter(is_chain, self.scopes):
            reached_into = any(self.calls[child] for child in scope.children.values() if child)
            if self.calls[scope] or not reached_into or len(self.holders[scope]) != 1:
                self._follow(scope, _chain_form(scope), only=True)

    def is_in_sight(self, scope: Scope) -> bool:
        """Whether all the calls of a module are known: no stock layer or untraced class holds it."""
        return all(
            forms_of(holder) or is_chain(holder) or (holder.layer in CONTAINERS and not self.calls[holder])
            for holder, _ in self.holders[scope]
        )

    def _follow(self, scope: Scope, body: Form | Block, only: bool = False) -> None:
        sites = []
        for node in body.nodes:
            callee = scope.find(node.target.path) if isinstance(node.target, Attr) else None
            sites.append(Site(scope, node, callee))
            if callee:
                self.calls[callee].append(sites[-1])
            for block in blocks_of(node):
                self._follow(scope, block)
        uses = Counter([ref for node in body.nodes for ref in reads(node)] + leaves(body.output, Ref))
        unary = [site for site in sites if site.is_unary]
        readers = {ref: site for site in unary if type(ref := site.node.args[0]) is Ref and uses[ref] == 1}
        for site in unary:
            site.reader = readers.get(site.node.out)
        if only and isinstance(body, Form):
            inputs = [item for item in body.inputs.values() if type(item) is Ref]
            self.first[scope] = readers.get(inputs[0]) if len(inputs) == len(body.inputs) == 1 else None
            results = (s for s in unary if s.node.out == body.output and uses[s.node.out] == 1)
            self.last[scope] = next(results, None)


def forms_of(scope: Scope) -> tuple[Form, ...]:
    return scope.blueprint.forms if scope.blueprint else ()


def calls_opaque_node(program: Program) -> bool:
    blueprints = {id(s.blueprint): s.blueprint for _, s in program.root.walk() if s.blueprint}
    forms = (form for blueprint in blueprints.values() for form in blueprint.forms)
    return any(node.target == "opaque_op" for form in forms for node in walk(form.nodes))


def is_chain(scope: Scope) -> bool:
    return scope.layer == "Sequential" and not forms_of(scope)


def _chain_form(scope: Scope) -> Form:
    nodes = [Node(Ref(str(at + 1)), Attr(name), (Ref(str(at)),)) for at, name in enumerate(scope.children)]
    return Form({"input": Ref("0")}, tuple(nodes), Ref(str(len(nodes))))


def identities_after(site: Site) -> Iterator[Site]:
    """The calls of nn.Identity that a result goes through next."""
    while (
        site.reader and (callee := site.reader.callee) and callee.layer == "Identity" and not forms_of(callee)
    ):
        yield (site := site.reader)


Changes = defaultdict[Scope, dict[int, Sequence[Node]]]


def rewrite(scopes: list[Scope], changes: Changes, move: Callable[[Scope, str], str]) -> None:
    """Replace the nodes with these ids, and pass every path through `move`.

    A node that is replaced by none hands on its first argument.
    """
    # Blocks share their blueprint, and most often their changes too. Holding the old one keeps its id.
    done: dict[Any, tuple[Blueprint, Blueprint]] = {}
    made: dict[str, Blueprint] = {}
    for scope in scopes:
        if old := scope.blueprint:
            paths = {path: move(scope, path) for path in old.paths}
            key = id(old), repr(sorted(changes[scope].items())), *paths.values()
            if key not in done:
                forms = tuple(_rewritten(form, changes[scope], paths) for form in old.forms)
                changed = replace(
                    old,
                    forms=forms,
                    train_forms=tuple(_rewritten(form, {}, paths) for form in old.train_forms),
                    keep_eval=tuple(paths[path] for path in old.keep_eval),
                    keep_train=tuple(paths[path] for path in old.keep_train),
                )
                done[key] = old, made.setdefault(repr(changed), changed)
            scope.blueprint = done[key][1]


def _rewritten(form: Form, changes: dict[int, Sequence[Node]], paths: dict[str, str]) -> Form:
    same: dict[Ref, Tree] = {}

    def changed(nodes: Sequence[Node]) -> tuple[Node, ...]:
        result: list[Node] = []
        for node in nodes:
            if blocks_of(node):
                result.append(replace(node, args=map_tree(inside, node.args)))
            elif new := changes.get(id(node), [node]):
                result += new
            else:
                same[node.out] = same.get(node.args[0], node.args[0])
        return tuple(result)

    def inside(leaf: Any) -> Any:
        return replace(leaf, nodes=changed(leaf.nodes)) if type(leaf) is Block else leaf

    def rename(leaf: Any) -> Any:
        if type(leaf) is Attr:
            return Attr(paths.get(leaf.path, leaf.path))
        return same.get(leaf, leaf) if type(leaf) is Ref else leaf

    return map_form(rename, replace(form, nodes=changed(form.nodes)))
