"""Putting a BatchNorm behind a layer in a Program, and taking it out. Both go by way of `Fused`."""

import re
from collections import Counter
from dataclasses import replace

from roundtrip.ir import fusion
from roundtrip.ir.dataflow import Dataflow, Site, graphs_of, is_chain
from roundtrip.ir.graph import Attr, CallNode, ForwardGraph, Ref, attrs_in, leaves, map_graph, reads, renumber
from roundtrip.ir.members import is_list
from roundtrip.ir.program import ClassSpec, ModuleSpec, Program

NORM_AFTER = {f"Conv{kind}{n}d": f"BatchNorm{n}d" for kind in ("", "Transpose") for n in (1, 2, 3)}
NORM_AFTER["Linear"] = "BatchNorm1d"


class NormPlaces:
    def __init__(self, program: Program) -> None:
        self._program, self._flow = program, Dataflow(program.root)
        # The modules whose tensors or children something else takes too, or that never leave train mode.
        self._opened: set[ModuleSpec] = set()
        holders = Counter(tensor for spec in self._flow.specs for tensor in spec.tensors().values())
        for spec in self._flow.specs:
            if spec.layer in NORM_AFTER and any(holders[tensor] > 1 for tensor in spec.tensors().values()):
                self._opened.add(spec)
            code = spec.class_spec or ClassSpec("")
            self._opened.update(map(spec.find, code.keep_train))
            for names in (path.split(".") for path in code.paths if path not in code.keep_eval):
                self._opened.update(spec.find(".".join(names[:end])) for end in range(1, len(names)))

    def unit_of(self, layer: ModuleSpec) -> ModuleSpec | None:
        """A stock layer or its `Fused`, if it is only ever called, and by traced code."""
        holders = self._flow.holders[layer]
        is_fused = len(holders) == 1 and holders[0][0].layer == "Fused" and holders[0][1] == "layer"
        unit = holders[0][0] if is_fused else layer
        is_plain = not any(graphs_of(spec) or spec in self._opened for spec in (layer, unit))
        return unit if is_plain and self._flow.calls[unit] and self._flow.has_known_callers(unit) else None

    def insert(self, norms: dict[ModuleSpec, ModuleSpec]) -> None:
        """Put each norm behind its layer. If that is fused, the norm is fused in its place."""
        pairs = set()
        for layer, norm in norms.items():
            unit = self.unit_of(layer)
            assert unit
            if unit is not layer:
                unit.children["layer"], norm = norm, unit
            pairs.add(pair := fusion.wrapper_of(layer, norm))
            for holder, name in self._flow.holders[unit]:
                holder.children[name] = pair
                is_last = is_list(holder) and int(name) + 1 == len(holder.children)
                if is_last and is_chain(holder) and holder not in self._opened:
                    holder.children[str(int(name) + 1)] = ModuleSpec("Identity")
        fusion.unfuse(self._program, pairs, _name_after)

    def followers(self, layer: ModuleSpec) -> list[Site]:
        """The calls of the one norm that alone reads each of a layer's results, if there is such a norm."""

        def is_norm(site: Site) -> bool:
            norm = site.callee and norm_in(site.callee)
            if not norm or norm.layer != NORM_AFTER[layer.layer]:
                return False
            if norm is site.callee and _after_norm(norm):
                return norm not in self._opened and self._flow.has_known_callers(norm)
            return self.unit_of(norm) is site.callee

        if layer.layer not in NORM_AFTER or self.unit_of(layer) is not layer:
            return []
        sites = [fusion.follower_of(site, self._flow, is_norm) for site in self._flow.calls[layer]]
        found = [site for site in sites if site]
        is_paired = found and found[0].callee and {*self._flow.calls[found[0].callee]} == {*sites}
        return found if is_paired else []

    def remove(self, followers: dict[ModuleSpec, list[Site]]) -> None:
        """Take out the norms that these sites call. If one is fused, its layer is fused in its place."""
        units = {layer: sites[0].callee for layer, sites in followers.items() if sites[0].callee}
        norms = {*map(norm_in, units.values())}
        for spec in self._flow.specs:
            if (old := spec.class_spec) and old.keep_eval:
                kept = tuple(path for path in old.keep_eval if spec.find(path) not in norms)
                new = replace(old, keep_eval=kept)
                spec.class_spec = None if new == ClassSpec(spec.layer) else new
        rests = {layer: rest for layer, unit in units.items() if (rest := _after_norm(unit))}
        for layer, rest in rests.items():
            for holder, name in self._flow.holders[units.pop(layer)]:
                holder.children[name] = rest
        fused = {layer: unit if unit not in norms else layer for layer, unit in units.items()}
        fusion.wrap(self._flow, fused, {site for layer in units for site in followers[layer]})
        for layer, unit in fused.items():
            if unit is not layer:
                unit.children["layer"] = layer


def norm_in(unit: ModuleSpec) -> ModuleSpec:
    return fusion.parts_of(unit)[0] if unit.layer == "Fused" else unit


def _after_norm(norm: ModuleSpec) -> ModuleSpec | None:
    """For a subclass whose `forward` begins as a BatchNorm's: a module that does the rest."""
    code = norm.class_spec
    if not code or not graphs_of(norm) or code != ClassSpec(code.name, code.graphs) or norm.constants:
        return None
    graphs = [_without_norm(graph, norm) for graph in code.graphs]
    if len(found := tuple(filter(None, graphs))) < len(graphs):
        return None
    plain = replace(found[0], training=None)
    if len(found) == 2 and repr(replace(found[1], training=None)) == repr(plain):
        found = (plain,)
    return ModuleSpec(class_spec=ClassSpec("AfterNorm", found), children=dict(norm.children))


def _without_norm(graph: ForwardGraph, norm: ModuleSpec) -> ForwardGraph | None:
    count = "Tensor.add_", (Attr("num_batches_tracked"), 1)
    nodes = [node for node in graph.nodes if (node.target, node.args) != count]
    if not nodes or not _is_own_norm(first := nodes[0], graph, norm):
        return None
    x, shorter = first.args[0], replace(graph, nodes=tuple(nodes[1:]))
    if x in [*leaves(graph.output, Ref), *(ref for node in shorter.nodes for ref in reads(node))]:
        return None
    if any(attr.path in norm.tensors() for attr in attrs_in(shorter)):
        return None
    return renumber(map_graph(lambda leaf: x if type(leaf) is Ref and leaf == first.out else leaf, shorter))


def _is_own_norm(node: CallNode, graph: ForwardGraph, norm: ModuleSpec) -> bool:
    """Whether it is the call that the stock layer would make in eval mode, or the same in train mode."""
    ignored = ("momentum", "training") if graph.training else ("momentum",)
    given = {"eps": 1e-5} | {name: item for name, item in node.kwargs.items() if name not in ignored}
    own = {name: Attr(name) for name in ("weight", "bias") if name in norm.tensors()}
    args = (*graph.inputs.values(), Attr("running_mean"), Attr("running_var"))
    return (node.target, node.args) == ("F.batch_norm", args) and given == own | {"eps": norm.settings["eps"]}


def _name_after(site: Site) -> str:
    """`bn1` for `conv1`, as most checkpoints have it."""
    assert isinstance(site.node.target, Attr)
    name = site.node.target.path.replace(".", "_")
    return re.sub("^conv", "bn", name) if re.fullmatch(r"conv_?\d*", name) else f"{name}_bn"
