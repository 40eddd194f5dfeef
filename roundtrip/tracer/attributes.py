"""Finds the plain attributes that a trace depends on, and the floats among them that can stay attributes.

Such a float went straight into torch calls, and nowhere else. A second trace, with other values, shows that.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.attributes import fixed_by_class, float_literals, own_attributes
from roundtrip.errors import ExportError
from roundtrip.ir.encoding import encode_class_spec
from roundtrip.ir.graph import leaves, walk
from roundtrip.ir.layers import stock_attributes
from roundtrip.ir.members import is_free
from roundtrip.ir.plain_data import PlainData
from roundtrip.ir.program import ModuleSpec, Reads
from roundtrip.tracer.attribute_reads import AttributeReads, Key
from roundtrip.tracer.capture import Captured
from roundtrip.tracer.model_state import is_installed

# The calls in which a float does not decide a size, which the rest of the trace could have relied on.
_KEEPS_SIZES = re.compile(r"(torch|F|Tensor)\.(?!interpolate|upsample|a?range|fractional)")


class Attributes:
    def __init__(self, model: nn.Module, trace: Callable[[], Captured]) -> None:
        """Traces the model. `trace` may be called once more, when `reads` is first asked about a float."""
        self._model, self._trace, self._seen = model, trace, AttributeReads(model)
        self.captured = self._seen.during(trace)
        self._names = {id(number): name for (_, name), number in self._seen.floats.items()}
        self._specs = _specs(self.captured)
        self._places: dict[int, tuple[Any, dict[str, list[int]]]] = {}

    def describe(self) -> None:
        """Add the attributes to the captured Program."""
        reads = {module: self.reads(module, spec) for module, spec in self._specs.items() if spec.class_spec}
        # A list that one module has read cannot be changed through another.
        held = {id(vars(module).get(name)) for module, names in reads.items() for name in names}
        data, traced = PlainData(), self.captured.traced
        for path, module in traced.modules.items():
            if module in reads:
                spec = self._specs[module]
                spec.reads = reads[module]
                own = own_attributes(module, spec)
                # What the model's code assigns is a counter or a cache.
                spec.plain = data.of({n: x for n, x in own.items() if (path, n) not in traced.assigned})
                mutable = [name for name, tree in spec.plain.items() if type(tree) in (list, dict)]
                aliases: Reads = {name: None for name in mutable if id(own[name]) in held}
                spec.reads = dict(sorted((aliases | spec.reads).items()))

    def reads(self, module: nn.Module, spec: ModuleSpec) -> Reads:
        """The value for `ModuleSpec.reads`. The spec may be from the tapes after an edit."""
        carried = (
            n for state in self.captured.traced.carried if state.module is module for n in state.initial
        )
        names = {*self._seen.names.get(module, ()), *fixed_by_class(module), *carried}
        if not names or spec.class_spec is None:
            return {}
        stock = stock_attributes(spec.layer, spec.settings)
        # A stock `forward` goes on reading its settings, and torch manages its layers' private attributes.
        is_inherited = not (spec.class_spec.graphs or spec.class_spec.methods)
        names = {
            name
            for name in names
            if is_free(spec, name)
            and not (name in stock and is_inherited)
            and not (name[0] == "_" and (name in stock or name.startswith("_flat_weight")))
        }
        places = self._direct_uses(spec)
        return {
            name: places[name] if name in places and self._is_live((module, name)) else None
            for name in sorted(names)
        }

    def _is_live(self, key: Key) -> bool:
        module, name = key
        if key not in self._seen.floats or fixed_by_class(module).get(name, ()) is None:
            return False
        if name not in self._seen.names.get(module, ()):
            return True  # Only a generated `forward` has read it.
        return self._is_worth_a_trace(module) and key in self._confirmed

    def _is_worth_a_trace(self, module: nn.Module) -> bool:
        """Nearly every library's layers have an `eps` or a `scale`, and the trace adds a third to a save."""
        return module is self._model or not is_installed(type(module))

    def _direct_uses(self, spec: ModuleSpec) -> dict[str, list[int]]:
        """The positions of each attribute among the float literals, if all are arguments of torch calls."""
        if not self._names or spec.class_spec is None:
            return {}
        if id(spec.class_spec) not in self._places:
            places: dict[str, list[int]] = {}
            for at, number in enumerate(float_literals(spec.class_spec)):
                if id(number) in self._names:
                    places.setdefault(self._names[id(number)], []).append(at)
            graphs = (*spec.class_spec.graphs, *spec.class_spec.method_graphs)
            nodes = (node for graph in graphs for node in walk(graph.nodes)) if places else ()
            given = [(node.args, node.kwargs) for node in nodes if _KEEPS_SIZES.match(str(node.target))]
            counts = Counter(self._names.get(id(number)) for number in leaves(given, float))
            found = {name: at for name, at in places.items() if counts[name] == len(at)}
            self._places[id(spec.class_spec)] = spec.class_spec, found
        return self._places[id(spec.class_spec)][1]

    def _trace_with(self, floats: dict[Key, float]) -> Captured:
        return AttributeReads(self._model, floats).during(self._trace)

    @cached_property
    def _confirmed(self) -> set[Key]:
        """The floats for which another value changes their own literals, and nothing else."""
        assigned = {(self.captured.traced.modules.get(p), n) for p, n in self.captured.traced.assigned}
        probes = {
            (module, name): _Probe(number, at)
            for at, ((module, name), number) in enumerate(self._seen.floats.items())
            if name in self._direct_uses(self._specs[module]) and (module, name) not in assigned
            if self._is_worth_a_trace(module)
        }
        try:
            probed = _specs(self._trace_with(dict(probes)))
        except ExportError:
            return set()
        keys = {probe.value: key for key, probe in probes.items()}
        found = {key for key, probe in probes.items() if not probe.is_used}
        moved: dict[Key, list[int]] = {}
        for module, spec in self._specs.items():
            changes = _changed_floats(spec, probed[module])
            if changes is None or not keys.keys() >= {*changes.values()}:
                # Code has calculated with one. It may have been passed down, or read from above.
                related = {*module.modules(), *(m for m in self._specs if module in set(m.modules()))}
                found = {key for key in found if key[0] not in related}
                continue
            for at, number in changes.items():
                moved.setdefault(keys[number], []).append(at if keys[number][0] is module else -1)
        return {key for key in found if moved.get(key) == self._direct_uses(self._specs[key[0]])[key[1]]}


def _specs(captured: Captured) -> dict[nn.Module, ModuleSpec]:
    return {module: captured.traced.specs[path] for path, module in captured.traced.modules.items()}


def _changed_floats(old: ModuleSpec, new: ModuleSpec) -> dict[int, float] | None:
    """The new float literals by position, or None if anything else differs."""
    if old.class_spec is None or new.class_spec is None:
        return {} if old.class_spec is new.class_spec else None
    before, after = (leaves(encode_class_spec(spec), object) for spec in (old.class_spec, new.class_spec))
    if len(before) != len(after) or old.constants.keys() != new.constants.keys():
        return None
    if any(a != b and not type(a) is type(b) is float for a, b in zip(before, after)):
        return None
    for a, b in zip(old.constants.values(), new.constants.values()):
        if a is not b and not torch.equal(a, b):
            return None
    floats = [(a, b) for a, b in zip(before, after) if type(a) is float and type(b) is float]
    return {at: b for at, (a, b) in enumerate(floats) if a != b}


class _Probe(float):
    """A slightly different float. To Python's operators it is the original, and notes that they used it."""

    original: float
    # What the tracer puts on the tape.
    value: float
    is_used = False

    def __new__(cls, original: float, number: int) -> "_Probe":
        # Enough to show in float32, and towards the inside of [0, 1] for the sake of probabilities.
        step = 2.0**-16 + number * 2.0**-36
        value = original * (1 - step) if math.fabs(original) > 1e-300 else step
        probe = super().__new__(cls, value)
        probe.original, probe.value = original, value
        return probe

    def __hash__(self) -> int:
        self.is_used = True
        return hash(self.value)

    def __deepcopy__(self, memo: Any) -> "_Probe":
        return self


def _noting(method: str) -> Callable[..., Any]:
    def call(self: _Probe, *others: Any) -> Any:
        for other in others:
            if type(other) is _Probe:
                other.is_used = True
        result = getattr(float, method)(
            self.original, *(x.original if type(x) is _Probe else x for x in others)
        )
        self.is_used |= result is not NotImplemented
        return result

    return call


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow")
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "bool", "int", "float", "round", "floor", "ceil")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(_Probe, f"__{_name}__", _noting(f"__{_name}__"))
