"""From the calls of each custom module to its blueprint."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from roundtrip.codegen.names import identifier
from roundtrip.errors import ExportError
from roundtrip.exporters.capture.forms import FormWriter, arguments_of
from roundtrip.exporters.capture.modes import Modes
from roundtrip.exporters.capture.parameters import parameters_of
from roundtrip.exporters.capture.scoping import Scoping, Visit
from roundtrip.exporters.capture.subject import Subject
from roundtrip.exporters.tape import Call, Step
from roundtrip.program.encoding import same
from roundtrip.program.graph import LITERAL_TYPES, Form, Tree, leaves, renumber
from roundtrip.program.layers import CONTAINERS
from roundtrip.program.scope import Blueprint, Scope

_WITHOUT_FORWARD = frozenset(CONTAINERS) - {"Sequential"}


def draw_blueprints(subject: Subject, roots: list[Call], dropped: set[Step], modes: Modes) -> Scoping:
    """Give every custom scope of the subject's Program its blueprint."""
    scoping = Scoping(subject, roots, dropped, modes.switches)
    visits: dict[Scope, list[Visit]] = defaultdict(list)
    switches: dict[Scope, list[Form]] = defaultdict(list)
    for call in modes.switches:
        visit = scoping.visits.pop(call)
        switches[visit.scope].append(renumber(FormWriter(scoping, visit).form()))
    for visit in scoping.visits.values():
        if not visit.stock:
            visits[visit.scope].append(visit)
    paths = {scope: path for path, scope in subject.scopes.items()}
    keep_eval, keep_train = (_charged(subject, kept) for kept in (modes.kept_eval, modes.kept_train))
    # Equal blueprints become one object, and so one class.
    shared: dict[str, Blueprint] = {}
    for scope in _children_first(subject.program.root, set()):
        path = paths[scope]
        if scope.blueprint is None and not (
            visits[scope] or keep_eval[path] or keep_train[path] or switches[scope]
        ):
            continue
        blueprint = Blueprint(
            type(subject.modules[path]).__name__,
            keep_eval=tuple(keep_eval[path]),
            keep_train=tuple(keep_train[path]),
            train_forms=_merged(switches[scope]),
        )
        if visits[scope]:
            blueprint = _with_forms(blueprint, scoping, visits[scope])
        elif not subject.is_stock(path) and scope.layer not in _WITHOUT_FORWARD:
            # A subclass whose own `forward` never ran must not come back with its base's.
            blueprint = replace(blueprint, inherits_forward=False)
        scope.blueprint = shared.setdefault(repr(blueprint), blueprint)
    return scoping


def _children_first(scope: Scope, done: set[Scope]) -> Iterator[Scope]:
    done.add(scope)
    for child in scope.children.values():
        if child is not None and child not in done:
            yield from _children_first(child, done)
    yield scope


def _charged(subject: Subject, kept: list[str]) -> dict[str, list[str]]:
    """Charge each module that stays in one mode to the nearest class that overrides `train`."""
    found: dict[str, list[str]] = defaultdict(list)
    for path in kept:
        names = path.split(".") if path else []
        above = (".".join(names[:depth]) for depth in range(len(names), -1, -1))
        owner = next((outer for outer in above if outer in subject.own_train), "")
        found[owner].append(path.removeprefix(owner).lstrip("."))
    return found


def _with_forms(blueprint: Blueprint, scoping: Scoping, visits: list[Visit]) -> Blueprint:
    module = scoping.subject.modules[visits[0].call.path]
    declared = {identifier(p.name): p.default for p in parameters_of(module)}
    forms = [FormWriter(scoping, visit).form() for visit in visits]
    given = dict.fromkeys(name for form in forms for name in form.inputs)
    names = [name for name in declared if name in given] + [name for name in given if name not in declared]
    absent = {name: declared.get(name) if _is_literal(declared.get(name)) else None for name in names}
    forms = [renumber(replace(f, inputs={n: f.inputs.get(n, absent[n]) for n in names})) for f in forms]
    forms = _by_grad_mode(forms, visits)
    variants = _variants(forms, visits)
    if any(variants):
        names.append(variant := identifier("variant", names))
        absent[variant] = 0
        forms = [replace(f, inputs=f.inputs | {variant: number}) for f, number in zip(forms, variants)]
    defaults: dict[str, Tree] = {}
    for name in names:
        passed = [form.inputs[name] for form in forms]
        if _is_literal(passed[0]) and all(same(item, passed[0]) for item in passed):
            defaults[name] = passed[0]
        elif defaults or _is_literal(declared.get(name)):
            defaults[name] = absent[name]
    for visit, form in zip(visits, forms):
        arguments = form.inputs | arguments_of(visit)
        visit.passed = {
            name: tree
            for name, tree in arguments.items()
            if not (
                name in defaults
                and _is_literal(form.inputs[name])
                and same(form.inputs[name], defaults[name])
            )
        }
    return replace(blueprint, forms=_merged(forms), defaults=defaults)


def _is_literal(tree: Tree) -> bool:
    return all(type(leaf) in LITERAL_TYPES for leaf in leaves(tree, object))


def _by_grad_mode(forms: list[Form], visits: list[Visit]) -> list[Form]:
    """Where the same call does one thing with gradients on and another without, each form is for its own."""
    if len({visit.call.state.grad for visit in visits}) == 1:
        return forms
    bodies: dict[tuple[str, bool | None], dict[bool | None, set[str]]] = defaultdict(lambda: defaultdict(set))
    for form, visit in zip(forms, visits):
        bodies[repr(form.inputs), form.training][visit.call.state.grad].add(repr(form))
    told_apart = {
        call for call, by_mode in bodies.items() if len(by_mode) > 1 and by_mode[True] != by_mode[False]
    }
    return [
        replace(form, grad=visit.call.state.grad)
        if (repr(form.inputs), form.training) in told_apart
        else form
        for form, visit in zip(forms, visits)
    ]


def _variants(forms: list[Form], visits: list[Visit]) -> list[int]:
    """Calls that look alike but do different things, on other ranks say, are told apart by a number."""
    if len(forms) == 1:
        return [0]
    bodies: dict[tuple[str, int, bool | None, bool | None], str] = {}
    extras: dict[tuple[str, int], int] = {}
    numbers = []
    for form, visit in zip(forms, visits):
        inputs, body, number = repr(form.inputs), repr(form), 0
        while (
            extras.setdefault((inputs, number), len(visit.extra_outputs)) != len(visit.extra_outputs)
            or bodies.setdefault((inputs, number, form.training, form.grad), body) != body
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


def _merged(forms: list[Form]) -> tuple[Form, ...]:
    """Each form once. One that is the same in both modes is for both."""
    found: dict[str, Form] = {}
    for form in forms:
        either = replace(form, training=None)
        key = repr(either)
        found[key] = form if found.get(key, form).training == form.training else either
    return tuple(found.values())
