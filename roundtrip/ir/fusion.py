"""Wrapping each layer and the activation that alone reads it in `Fused`, and undoing that."""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace

from roundtrip.ir.activations import as_call, as_layer, is_activation
from roundtrip.ir.dataflow import Changes, Dataflow, Site, graphs_of, identities_after, is_chain, rewrite
from roundtrip.ir.graph import NO_REGION, Attr, CallNode, Ref
from roundtrip.ir.layers import LISTS
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ModuleSpec, Program

_FUSABLE = re.compile(r".*Linear|Conv.*|.*Norm(\dd)?|.*Pool\dd|Embedding")


def fuse(program: Program) -> None:
    """Fuse in place. An activation in a list leaves an Identity, so that no index changes."""
    flow = Dataflow(program.root)
    fused: dict[ModuleSpec, ModuleSpec] = {}
    absorbed: set[Site] = set()
    for layer in flow.specs:
        if _FUSABLE.fullmatch(layer.layer) and flow.calls[layer] and flow.has_known_callers(layer):
            sites = [follower_of(site, flow, _activates) for site in flow.calls[layer]]
            kinds = [site and _activation(site) for site in sites]
            if (activation := kinds[0]) and all(kind and _alike(kind, activation) for kind in kinds):
                own = activation if activation.tensors() or activation.children else replace(activation)
                fused[layer] = wrapper_of(layer, own)
                if own.tensors() and (first := sites[0]) and first.callee is own:
                    holder, name = first.slot
                    if holder.layer not in LISTS and holder is flow.calls[layer][0].slot[0]:
                        fused[layer].attributes["activation_name"] = name
                absorbed.update(filter(None, sites))
    wrap(flow, fused, absorbed)


def wrapper_of(layer: ModuleSpec, activation: ModuleSpec) -> ModuleSpec:
    parts: dict[str, ModuleSpec | None] = {"layer": layer, "activation": activation}
    return ModuleSpec("Fused", {name: Attr(name) for name in parts}, children=parts)


def wrap(flow: Dataflow, fused: dict[ModuleSpec, ModuleSpec], absorbed: set[Site]) -> None:
    """Put each wrapper in its layer's place, and remove the calls that the wrappers now make."""
    if not fused:
        return
    emptied = _emptied_slots(flow, absorbed)
    kept = [site for site in absorbed if site.callee and site.slot in emptied and site.slot[0].layer in LISTS]
    changes: Changes = defaultdict(dict)
    for site in absorbed.difference(kept):
        changes[site.spec][id(site.node)] = ()

    def move(spec: ModuleSpec, path: str) -> str:
        names: list[str] = []
        for name in path.split("."):
            names += ["layer", name] if names and spec in fused else [name]
            spec = spec.children.get(name) or spec
        return ".".join(names)

    rewrite(flow.specs, changes, move)
    for holder, name in emptied:
        if holder.layer in LISTS:
            holder.children[name] = ModuleSpec("Identity")
        else:
            del holder.children[name]
    for layer, wrapper in fused.items():
        for holder, name in flow.holders[layer]:
            holder.children[name] = wrapper
    # A mode is set on one module alone, so it has to follow the layer into its wrapper.
    wrappers = set(fused.values())
    for spec in flow.specs:
        if (code := spec.class_spec) and (code.keep_eval or code.keep_train):
            in_eval, in_train = (
                tuple(f"{path}.layer" if spec.find(path) in wrappers else path for path in paths)
                for paths in (code.keep_eval, code.keep_train)
            )
            spec.class_spec = replace(code, keep_eval=in_eval, keep_train=in_train)


def _activation(site: Site) -> ModuleSpec | None:
    """What a site calls, as a stock module if it only wraps one."""
    spec, graphs = site.callee, graphs_of(site.callee) if site.callee else ()
    if not spec or len(graphs) != 1 or len(graphs[0].nodes) != 1:
        return spec or as_layer(site.node)
    [node] = graphs[0].nodes
    inner = spec.find(node.target.path) if isinstance(node.target, Attr) else None
    return (_activation(Site(spec, node, inner)) if node.out == graphs[0].output else None) or spec


def _alike(one: ModuleSpec, other: ModuleSpec) -> bool:
    plain = not (one.tensors() or one.children or one.class_spec or other.class_spec)
    return one is other or (plain and vars(one) == vars(other))


def _activates(site: Site) -> bool:
    return is_activation(site.callee) if site.callee else as_layer(site.node) is not None


def follower_of(site: Site, flow: Dataflow, is_wanted: Callable[[Site], bool]) -> Site | None:
    """The wanted call that alone reads a call's result, looking out of and into modules called only there."""
    region, reader = site.node.region, None
    while site.is_unary and site.node.region == region:
        site = [site, *identities_after(site)][-1]
        if (
            (reader := site.reader)
            or flow.last.get(site.spec) is not site
            or not _has_one_caller(site.spec, flow)
        ):
            break
        if region != NO_REGION:
            return None
        [site] = flow.calls[site.spec]
    while reader and reader.node.region == region:
        if not reader.callee:
            return reader if is_wanted(reader) else None
        if is_wanted(reader):
            # A Sequential cannot skip a child that is also called from outside.
            callers = flow.calls[reader.callee] if is_chain(reader.spec) else ()
            return None if sum(other.slot == reader.slot for other in callers) > 1 else reader
        reader = flow.first.get(reader.callee) if _has_one_caller(reader.callee, flow) else None
    return None


def _has_one_caller(spec: ModuleSpec, flow: Dataflow) -> bool:
    return len(flow.calls[spec]) == 1 and flow.has_known_callers(spec)


def _emptied_slots(flow: Dataflow, absorbed: set[Site]) -> set[tuple[ModuleSpec, str]]:
    """The places of the activations that nothing else calls or reads."""
    activations = {site.callee for site in absorbed if site.callee}
    slots = {site.slot for site in absorbed if site.callee and site.callee not in flow.passed}
    slots -= {site.slot for spec in activations for site in flow.calls[spec] if site not in absorbed}
    for spec in flow.specs:
        for path in spec.class_spec.paths if spec.class_spec else ():
            is_module = spec.class_spec and path in (*spec.class_spec.keep_eval, *spec.class_spec.keep_train)
            inner = path if is_module else path.rpartition(".")[0]
            if inner and (found := spec.find(inner)) in activations:
                slots.difference_update(flow.holders[found])
    return slots


def unfuse(
    program: Program,
    only: Container[ModuleSpec] | None = None,
    name_after: Callable[[Site], str] = lambda site: f"{site.slot[1]}_activation",
) -> None:
    """Unfuse in place. An activation takes the place of the Identity after it, or is called as a function.

    One that is no function becomes a child of its caller, and `name_after` names it.
    """
    flow = Dataflow(program.root)
    changes: Changes = defaultdict(dict)
    unfused: dict[ModuleSpec, ModuleSpec] = {}
    for wrapper in flow.specs:
        if wrapper.layer == "Fused" and not wrapper.class_spec and (only is None or wrapper in only):
            layer, activation = parts_of(wrapper)
            apart = wrapper is not program.root and _call_separately(wrapper, flow, changes, name_after)
            unfused[wrapper] = (
                layer if apart else ModuleSpec("Sequential", children={"0": layer, "1": activation})
            )

    def move(spec: ModuleSpec, path: str) -> str:
        names: list[str] = []
        for name in path.split("."):
            if spec not in unfused or not names:
                names.append(name)
            elif unfused[spec] is not spec.children["layer"]:
                names.append("0" if name == "layer" else "1")
            spec = spec.children.get(name) or spec
        return ".".join(names)

    rewrite(flow.specs, changes, move)
    for _, spec in [*program.root.walk(), *(("", spec) for spec in unfused.values())]:
        for name, child in spec.children.items():
            while child in unfused:
                spec.children[name] = child = unfused[child]
    program.root = unfused.get(program.root, program.root)


def parts_of(wrapper: ModuleSpec) -> tuple[ModuleSpec, ModuleSpec]:
    layer, activation = wrapper.children["layer"], wrapper.children["activation"]
    assert layer and activation
    return layer, activation


def _call_separately(
    wrapper: ModuleSpec, flow: Dataflow, changes: Changes, name_after: Callable[[Site], str]
) -> bool:
    """Have every caller of a Fused call its activation next. False if one of them cannot."""
    sites, activation = flow.calls[wrapper], parts_of(wrapper)[1]
    if not flow.has_known_callers(wrapper) or flow.calls[activation] or not all(s.is_unary for s in sites):
        return False
    identities = [next(identities_after(site), None) for site in sites]
    if identities and all(s and s.callee and flow.calls[s.callee] == identities for s in identities):
        for holder, name in {identity.slot for identity in identities if identity}:
            holder.children[name] = activation
        return True
    needs_name = as_call(activation, Ref(""), None) is None
    if not all(graphs_of(site.spec) and not (needs_name and site.spec.layer in LISTS) for site in sites):
        return False
    for site in sites:
        node, between = site.node, Ref(f"{site.node.out.name} unfused")
        name = wrapper.attributes.get("activation_name") or name_after(site)
        call = as_call(activation, between, node.out) or CallNode(
            node.out, _adopt(site, activation, name), (between,)
        )
        changes[site.spec][id(node)] = [replace(node, out=between), replace(call, region=node.region)]
    return True


def _adopt(site: Site, activation: ModuleSpec, name: str) -> Attr:
    """Make it the caller's child, after the one that the site calls."""
    assert isinstance(site.node.target, Attr)
    children = site.spec.children
    if own := next((name for name, child in children.items() if child is activation), None):
        return Attr(own)
    name, items = identifier(name, {*children, *site.spec.tensors()}), list(children.items())
    items.insert(list(children).index(site.node.target.path.partition(".")[0]) + 1, (name, activation))
    site.spec.children = dict(items)
    return Attr(name)
