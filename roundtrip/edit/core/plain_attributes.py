"""The plain attributes that a `forward` reads, once an edit has regenerated that `forward`.

A trace holds their values as numbers. Where a float goes straight into calls, setting it goes on working.
Setting any other raises, since it would do nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from roundtrip.codegen.classes import float_literals, recipe_of
from roundtrip.edit.core.snapshot import Snapshot
from roundtrip.edit.core.tapes import places
from roundtrip.errors import ExportError
from roundtrip.ir.graph import LITERAL_TYPES, leaves, map_tree
from roundtrip.ir.layers import LAYERS, MODULE_STATE
from roundtrip.ir.program import ClassSpec
from roundtrip.ir.tape import ALIAS, ModuleCall, Step
from roundtrip.tracer import Captured

_PLAIN = (bool, int, float, str)
# Each of a module's steps: what it calls, and its literals.
Literals = list[tuple[str, list[Any]]]


class Attributes:
    def __init__(self, model: nn.Module, captured: Captured, trace: Callable[[], Captured]) -> None:
        """Create it before the model changes. `trace` captures the model as `captured` was."""
        self._model, self._trace = model, trace
        self._read = {m: found for m in captured.modules.values() if (found := _read_by_forward(m))}
        self._before = Snapshot(model) if self._read else None
        self._literals = _literals(captured, set(self._read)) if self._read else {}

    def of(self, module: nn.Module, class_spec: ClassSpec | None) -> dict[str, list[int] | None]:
        """The value for `Recipe.attributes`. Class attributes are copied onto the module."""
        read = self._read.get(module, {})
        vars(module).update(read | vars(module))
        if class_spec is None or not any(type(value) is float for value in read.values()):
            return dict.fromkeys(read)
        marks, live = self._probed.get(module, ({}, set()))
        names = [marks.get(id(number)) for number in float_literals(class_spec)]
        return {
            name: [at for at, found in enumerate(names) if found == name] if name in live else None
            for name in read
        }

    @cached_property
    def _probed(self) -> dict[nn.Module, tuple[dict[int, str], set[str]]]:
        """From a trace with other floats: the attribute behind each literal, and those that can be set."""
        assert self._before is not None
        now, probes = Snapshot(self._model), defaultdict[nn.Module, dict[str, _Probe]](dict)
        self._before.restore()
        try:
            for module, read in self._read.items():
                fixed = recipe.attributes if (recipe := recipe_of(type(module))) else {}
                for at, (name, value) in enumerate(read.items(), 1):
                    if type(value) is float and fixed.get(name, ()) is not None:
                        probes[module][name] = probe = _Probe(value * (1 - at / 1009) or at / 10007)
                        setattr(module, name, probe)
                        probe.is_tested = False
            literals = _literals(self._trace(), set(probes))
        except ExportError:
            return {}
        finally:
            self._before.restore()
            now.restore()
        return {m: _followed(self._literals[m], literals[m], probes[m]) for m in probes}


class _Probe(float):
    """A float that knows whether code has branched on it."""

    is_tested = False
    __hash__ = float.__hash__


def _noting(method: str) -> Callable[..., Any]:
    def test(self: _Probe, *others: Any) -> Any:
        self.is_tested = True
        return getattr(float, method)(self, *others)

    return test


for _method in ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "round", "floor", "ceil"):
    setattr(_Probe, f"__{_method}__", _noting(f"__{_method}__"))


def _followed(old: Literals, new: Literals, probes: dict[str, _Probe]) -> tuple[dict[int, str], set[str]]:
    live = {name for name, probe in probes.items() if not probe.is_tested}
    by_value, marks = {float(probe): name for name, probe in probes.items()}, {}
    if [(target, len(items)) for target, items in old] != [(target, len(items)) for target, items in new]:
        return {}, set()
    for was, now in (pair for (_, a), (_, b) in zip(old, new) for pair in zip(a, b)):
        if repr(was) != repr(now):
            if type(now) is not float or now not in by_value:
                return {}, set()  # The code has calculated with one of them.
            marks[id(was)] = by_value[now]
    return marks, live


def _literals(captured: Captured, modules: set[nn.Module]) -> dict[nn.Module, Literals]:
    """Each module's literals. Floats become distinct objects, so that `id` finds them after the edit."""

    def own(leaf: Any) -> Any:
        return leaf * 1.0 if type(leaf) is float else leaf

    found: dict[nn.Module, Literals] = defaultdict(list)
    for place in (place for root in (captured.tape.root, *captured.others) for place in places(root)):
        step: Step | ModuleCall = place.step
        if place.caller and (module := captured.modules[place.caller.step.path]) in modules:
            step.args, step.kwargs = given = map_tree(own, (step.args, step.kwargs))
            if isinstance(step, ModuleCall):
                step.arguments = map_tree(own, step.arguments)
                given = given, step.arguments
            if (target := step.path if isinstance(step, ModuleCall) else step.target) != ALIAS:
                found[module].append((target, [x for x in leaves(given, object) if type(x) in LITERAL_TYPES]))
    return found


def _read_by_forward(module: nn.Module) -> dict[str, Any]:
    cls = type(module)
    if recipe := recipe_of(cls):
        names: Any = recipe.attributes
    elif LAYERS.get(cls.__name__) is cls:
        return {}
    else:
        names = _names_in(cls)
    values = {name: vars(module).get(name, getattr(cls, name, None)) for name in names}
    return {name: item for name, item in values.items() if type(item) in _PLAIN and name not in MODULE_STATE}


def _names_in(cls: type) -> list[str]:
    """The names used in `forward`, and in the methods that it refers to."""
    names = ["forward"]
    for name in names:
        members = [vars(base).get(name) for base in cls.__mro__ if base is not nn.Module]
        functions = [getattr(member, "fget", member) for member in members]
        codes = [getattr(f, "__wrapped__", f).__code__ for f in functions if type(f) is FunctionType]
        for code in codes:
            names += [other for other in code.co_names if other not in names]
            codes += [item for item in code.co_consts if type(item) is CodeType]
    return names
