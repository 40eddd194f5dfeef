"""Builds the class spec of each custom module from its traced calls."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from roundtrip.errors import ExportError
from roundtrip.ir.encoding import same
from roundtrip.ir.graph import LITERAL_TYPES, ForwardGraph, Tree, leaves, renumber
from roundtrip.ir.layers import CONTAINERS
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ClassSpec, ModuleSpec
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
    for call in modes.switches:
        visit = ownership.visits.pop(call)
        switches[visit.spec].append(renumber(GraphRecorder(ownership, visit).graph()))
    for visit in ownership.visits.values():
        if not visit.stock:
            visits[visit.spec].append(visit)
    paths = {spec: path for path, spec in traced.specs.items()}
    keep_eval, keep_train = (_by_train_owner(traced, kept) for kept in (modes.kept_eval, modes.kept_train))
    # Equal class specs become one object, and so one class.
    shared: dict[str, ClassSpec] = {}
    for spec in _children_first(traced.program.root, set()):
        path = paths[spec]
        if spec.class_spec is None and not (
            visits[spec] or keep_eval[path] or keep_train[path] or switches[spec]
        ):
            continue
        class_spec = ClassSpec(
            type(traced.modules[path]).__name__,
            keep_eval=tuple(keep_eval[path]),
            keep_train=tuple(keep_train[path]),
            train_graphs=_merged(switches[spec]),
        )
        if visits[spec]:
            class_spec = _with_graphs(class_spec, ownership, visits[spec])
        elif not traced.is_stock(path) and spec.layer not in _WITHOUT_FORWARD:
            # A subclass whose own `forward` never ran must not come back with its base's.
            class_spec = replace(class_spec, inherits_forward=False)
        spec.class_spec = shared.setdefault(repr(class_spec), class_spec)
    return ownership


def _children_first(spec: ModuleSpec, done: set[ModuleSpec]) -> Iterator[ModuleSpec]:
    done.add(spec)
    for child in spec.children.values():
        if child is not None and child not in done:
            yield from _children_first(child, done)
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


def _with_graphs(class_spec: ClassSpec, ownership: Ownership, visits: list[Visit]) -> ClassSpec:
    module = ownership.traced.modules[visits[0].call.path]
    declared = {identifier(p.name): p.default for p in parameters_of(module)}
    graphs = [GraphRecorder(ownership, visit).graph() for visit in visits]
    given = dict.fromkeys(name for graph in graphs for name in graph.inputs)
    names = [name for name in declared if name in given] + [name for name in given if name not in declared]
    absent = {name: declared.get(name) if _is_literal(declared.get(name)) else None for name in names}
    graphs = [renumber(replace(g, inputs={n: g.inputs.get(n, absent[n]) for n in names})) for g in graphs]
    graphs = _by_grad_mode(graphs, visits)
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
        elif defaults or _is_literal(declared.get(name)):
            defaults[name] = absent[name]
    for visit, graph in zip(visits, graphs):
        arguments = graph.inputs | arguments_of(visit)
        omitted = {n for n in defaults if _is_literal(graph.inputs[n]) and same(graph.inputs[n], defaults[n])}
        visit.passed = {name: tree for name, tree in arguments.items() if name not in omitted}
    return replace(class_spec, graphs=_merged(graphs), defaults=defaults)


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


def _variants(graphs: list[ForwardGraph], visits: list[Visit]) -> list[int]:
    """Calls that look alike but do different things, on other ranks say, are told apart by a number."""
    if len(graphs) == 1:
        return [0]
    bodies: dict[tuple[str, int, bool | None, bool | None], str] = {}
    extras: dict[tuple[str, int], int] = {}
    numbers = []
    for graph, visit in zip(graphs, visits):
        inputs, body, number = repr(graph.inputs), repr(graph), 0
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
    found: dict[str, ForwardGraph] = {}
    for graph in graphs:
        either = replace(graph, training=None)
        key = repr(either)
        found[key] = graph if found.get(key, graph).training == graph.training else either
    return tuple(found.values())
