"""Builds the class spec of each custom module from its traced calls."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from roundtrip.errors import ExportError
from roundtrip.ir.calls import kinds_in
from roundtrip.ir.encoding import same
from roundtrip.ir.graph import LITERAL_TYPES, ForwardGraph, Tree, leaves, renumber
from roundtrip.ir.layers import CONTAINERS
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ClassSpec, MethodSpec, ModuleSpec
from roundtrip.ir.tape import ModuleCall, Step
from roundtrip.tracer.introspection.parameters import parameters_of
from roundtrip.tracer.to_program.graphs import GraphRecorder, arguments_of
from roundtrip.tracer.to_program.ownership import Ownership, Visit
from roundtrip.tracer.traced_model import TracedModel
from roundtrip.tracer.train_eval import Modes

_WITHOUT_FORWARD = frozenset(CONTAINERS) - {"Sequential"}


def build_class_specs(
    traced: TracedModel, roots: list[ModuleCall], dropped: set[Step], modes: Modes
) -> Ownership:
    """Give each custom module in the traced model's Program its class spec."""
    ownership = Ownership(traced, roots, dropped, modes.switches)
    visits: dict[ModuleSpec, list[Visit]] = defaultdict(list)
    switches: dict[ModuleSpec, list[ForwardGraph]] = defaultdict(list)
    # The root's further methods.
    methods: dict[str, list[Visit]] = defaultdict(list)
    for call in modes.switches:
        visit = ownership.visits.pop(call)
        switches[visit.spec].append(renumber(GraphRecorder(ownership, visit).graph()))
    for visit in ownership.visits.values():
        if visit.call.method != "forward":
            methods[visit.call.method].append(visit)
        elif not visit.stock:
            visits[visit.spec].append(visit)
    paths = {spec: path for path, spec in traced.specs.items()}
    keep_eval, keep_train = (_by_train_owner(traced, kept) for kept in (modes.kept_eval, modes.kept_train))
    # Equal class specs become one object, and so one class.
    shared: dict[str, ClassSpec] = {}
    callees: dict[ModuleSpec, list[ModuleSpec]] = defaultdict(list)
    for visit in ownership.visits.values():
        if visit.caller:
            callees[visit.caller.spec].append(visit.spec)
    for spec in _callees_first(traced.program.root, callees, set()):
        path = paths[spec]
        if spec.class_spec is None and not (
            visits[spec] or keep_eval[path] or keep_train[path] or switches[spec] or (methods and not path)
        ):
            continue
        class_spec = ClassSpec(
            type(traced.modules[path]).__name__,
            keep_eval=tuple(keep_eval[path]),
            keep_train=tuple(keep_train[path]),
            train_graphs=_merged(switches[spec]),
        )
        if visits[spec]:
            forward = _method(ownership, visits[spec], modes)
            class_spec = replace(class_spec, graphs=forward.graphs, defaults=forward.defaults)
        elif not traced.is_stock(path) and spec.layer not in _WITHOUT_FORWARD:
            # A subclass whose own `forward` never ran must not come back with its base's.
            class_spec = replace(class_spec, inherits_forward=False)
        if methods and not path:
            class_spec = replace(
                class_spec, methods={n: _method(ownership, v, modes) for n, v in methods.items()}
            )
        spec.class_spec = shared.setdefault(repr(class_spec), class_spec)
    return ownership


def _callees_first(
    spec: ModuleSpec, callees: dict[ModuleSpec, list[ModuleSpec]], done: set[ModuleSpec]
) -> Iterator[ModuleSpec]:
    done.add(spec)
    for child in (*spec.children.values(), *callees[spec]):
        if child is not None and child not in done:
            yield from _callees_first(child, callees, done)
    yield spec


def _by_train_owner(traced: TracedModel, kept: list[str]) -> dict[str, list[str]]:
    """Group the modules that stay in one mode by their nearest ancestor that overrides `train`."""
    found: dict[str, list[str]] = defaultdict(list)
    for path in kept:
        names = path.split(".") if path else []
        above = (".".join(names[:depth]) for depth in range(len(names), -1, -1))
        owner = next((outer for outer in above if outer in traced.own_train), "")
        found[owner].append(path.removeprefix(owner).lstrip("."))
    return found


def _method(ownership: Ownership, visits: list[Visit], modes: Modes) -> MethodSpec:
    module = ownership.traced.modules[visits[0].call.path]
    parameters = parameters_of(module) if visits[0].call.method == "forward" else visits[0].call.parameters
    declared = {identifier(p.name): p.default for p in parameters}
    graphs = [GraphRecorder(ownership, visit).graph() for visit in visits]
    given = dict.fromkeys(name for graph in graphs for name in graph.inputs)
    names = [name for name in declared if name in given] + [name for name in given if name not in declared]
    optional = {n for v in visits if v.caller is None for n in names if n not in v.call.arguments}
    absent = {name: declared.get(name) if _is_literal(declared.get(name)) else None for name in names}
    graphs = [renumber(replace(g, inputs={n: g.inputs.get(n, absent[n]) for n in names})) for g in graphs]
    graphs = _by_kinds(_by_grad_mode(graphs, visits), visits)
    variants = _variants(graphs, visits)
    if any(variants):
        names.append(variant := identifier("variant", names))
        absent[variant] = 0
        graphs = [replace(g, inputs=g.inputs | {variant: number}) for g, number in zip(graphs, variants)]
    defaults: dict[str, Tree] = {}
    for name in names:
        passed = [graph.inputs[name] for graph in graphs]
        if _is_literal(passed[0]) and all(same(item, passed[0]) for item in passed):
            defaults[name] = passed[0]
        elif defaults or _is_literal(declared.get(name)) or name in optional:
            defaults[name] = absent[name]
    for visit, graph in zip(visits, graphs):
        arguments = graph.inputs | arguments_of(ownership, visit)
        omitted = {n for n in defaults if _is_literal(graph.inputs[n]) and same(graph.inputs[n], defaults[n])}
        visit.passed = {name: tree for name, tree in arguments.items() if name not in omitted}
    graphs = [replace(graph, training=None) for graph in graphs] if modes.are_alike else graphs
    return MethodSpec(_merged(graphs), defaults)


def _is_literal(tree: Tree) -> bool:
    return all(type(leaf) in LITERAL_TYPES for leaf in leaves(tree, object))


def _by_grad_mode(graphs: list[ForwardGraph], visits: list[Visit]) -> list[ForwardGraph]:
    """Where the same call does one thing with gradients on and another without, each gets its own graph."""
    if len({visit.call.state.grad for visit in visits}) == 1:
        return graphs
    bodies: dict[tuple[str, bool | None], dict[bool | None, set[str]]] = defaultdict(lambda: defaultdict(set))
    for graph, visit in zip(graphs, visits):
        bodies[repr(graph.inputs), graph.training][visit.call.state.grad].add(repr(graph))
    told_apart = {
        call for call, by_mode in bodies.items() if len(by_mode) > 1 and by_mode[True] != by_mode[False]
    }
    return [
        replace(graph, grad=visit.call.state.grad)
        if (repr(graph.inputs), graph.training) in told_apart
        else graph
        for graph, visit in zip(graphs, visits)
    ]


def _by_kinds(graphs: list[ForwardGraph], visits: list[Visit]) -> list[ForwardGraph]:
    """A user or a stock layer passes no variant, so there the ranks and dtypes tell calls apart."""
    if len(graphs) == 1 or not any(visit.caller is None or visit.caller.stock for visit in visits):
        return graphs
    bodies: dict[tuple[str, bool | None, bool | None], set[str]] = defaultdict(set)
    for graph in graphs:
        bodies[graph.arguments, graph.training, graph.grad].add(repr(graph))
    ambiguous = {call[0] for call, found in bodies.items() if len(found) > 1}
    kinds = [{name: kinds_in(tree) for name, tree in visit.call.arguments.items()} for visit in visits]
    differing = {name for own in kinds for name in own if len({k[name] for k in kinds if name in k}) > 1}
    return [
        replace(graph, kinds={name: text for name, text in own.items() if text and name in differing})
        if graph.arguments in ambiguous
        else graph
        for graph, own in zip(graphs, kinds)
    ]


def _variants(graphs: list[ForwardGraph], visits: list[Visit]) -> list[int]:
    """Calls that look alike but do different things, on other ranks say, are told apart by a number."""
    if len(graphs) == 1:
        return [0]
    bodies: dict[tuple[str, int, bool | None, bool | None], str] = {}
    extras: dict[tuple[str, int], int] = {}
    numbers = []
    for graph, visit in zip(graphs, visits):
        inputs, body, number = graph.arguments, repr(graph), 0
        while (
            extras.setdefault((inputs, number), len(visit.extra_outputs)) != len(visit.extra_outputs)
            or bodies.setdefault((inputs, number, graph.training, graph.grad), body) != body
        ):
            number += 1
        if number and (visit.caller is None or visit.caller.stock):
            raise ExportError(
                f"cannot save `{visit.call.path or 'the model'}`: it does different things in calls "
                f"that look the same, and its caller is a stock layer.\n  {visit.call.line}\n"
                "Call it from a `forward` of your own."
            )
        numbers.append(number)
    return numbers


def _merged(graphs: list[ForwardGraph]) -> tuple[ForwardGraph, ...]:
    """Each graph once. One that is the same in both modes is for both."""
    if len(graphs) < 2:
        return tuple(graphs)
    found: dict[str, ForwardGraph] = {}
    for graph in graphs:
        either = replace(graph, training=None)
        key = repr(either)
        found[key] = graph if found.get(key, graph).training == graph.training else either
    return tuple(found.values())
