"""State that a module carries from call to call in plain attributes, traced as non-persistent buffers.

The first read in a module call takes the attributes from the buffers, and the call ends by storing what has
changed. Each layout that they are seen to have, such as None at first and a tensor later, is a phase.
A further buffer holds the present phase, and reading the attributes branches on it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from roundtrip.ir.graph import LITERAL_TYPES, Tree, leaves, map_tree
from roundtrip.ir.names import identifier
from roundtrip.ir.tape import root_of
from roundtrip.tracer.proxy import TracedNumber
from roundtrip.tracer.symbolic_numbers import DTYPES
from roundtrip.tracer.undo import MISSING, override

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer

# A list or a tensor that grows has a new layout after each call.
_MOST_PHASES = 6
# What a module call has read from the buffers. It is kept in the module, so that a branch's sides undo it.
_LOADED = "_roundtrip_loaded"
_PHASE = ("", 0, None)


class MoreState(BaseException):
    """The trace has to start again, since it has found more of the state. No model may catch this."""


class NotCarried(BaseException):
    """Why buffers cannot hold the state."""


@dataclass(frozen=True)
class StateSlot:
    """The place of a tensor in a layout, or of a number if it has no shape."""

    dtype: torch.dtype
    shape: tuple[int, ...] | None


# By attribute, a tree of slots and literals.
Layout = dict[str, Tree]
# An attribute, a position among its leaves, and the slot there.
Place = tuple[str, int, StateSlot | None]


class AttributeState:
    """One module's, as far as the traces have shown it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # The attributes that calls assign. They become state once a call is seen to read the last one's.
        self.watched: set[str] = set()
        self.initial: dict[str, Any] = {}
        self.phases: list[Layout] = []
        self.buffers: dict[Place, torch.Tensor] = {}
        # Until other numbers are seen in the first phase, it has these. `if self.step == 0` then holds in it.
        self.has_initial_numbers = True
        # What adds the first thing that the running trace has found missing.
        self.update: Callable[[], None] | None = None
        self._before = dict(vars(module))

    def catch_up(self) -> None:
        assert self.update
        update, self.update = self.update, None
        update()

    def original(self, name: str, inherited: Any) -> Any:
        return self._before.get(name, inherited)

    def add(self, name: str) -> None:
        self.initial[name] = self.original(name, getattr(type(self.module), name, MISSING))
        self.watched.add(name)
        self.phases, self.buffers, self.has_initial_numbers = [], {}, True
        self.add_phase(_layout(self.initial, None), self.initial)

    def add_phase(self, layout: Layout, initial: dict[str, Any] | None = None) -> None:
        if len(self.phases) == _MOST_PHASES:
            raise NotCarried("it gets another length or shape in each call")
        self.phases.append(layout)
        given = {name: leaves([item], object) for name, item in (initial or {}).items()}
        for name, at, slot in _slots(layout):
            item = given[name][at] if initial else torch.zeros(slot.shape or (), dtype=slot.dtype)
            tensor = item if isinstance(item, torch.Tensor) else _as_tensor(item, slot)
            self.buffers.setdefault((name, at, slot), tensor)
        if len(self.phases) == 2:
            self.buffers[_PHASE] = torch.tensor(0)

    def key(self, place: Place) -> str:
        """A name in `_buffers` that no attribute has, so that the model can assign anything to those."""
        return f"state {list(self.buffers).index(place)}"

    def named_buffers(self) -> dict[str, torch.Tensor]:
        """An attribute that is always one tensor or one number gives its buffer its own name."""
        found: dict[str, torch.Tensor] = {}
        taken = {*dir(self.module), *self.watched}
        for (name, _, slot), tensor in self.buffers.items():
            is_whole = slot is not None and all(phase[name] == slot for phase in self.phases)
            key = name if is_whole else identifier(f"{name}_state" if name else "phase", {*taken, *found})
            found[key] = tensor
        return found


class CarriedAttributes:
    """The modules' state during one run. Make it inside an `@undoes` function."""

    def __init__(self, tracer: Tracer, states: Sequence[AttributeState], custom: list[nn.Module]) -> None:
        """`custom` are the modules with code of their own."""
        self._tracer, self._states = tracer, {id(state.module): state for state in states}
        self._below = {
            id(module): [self._states[id(inner)] for inner in module.modules() if id(inner) in self._states]
            for module in (custom if states else ())
        }
        self.is_running = False
        # The buffers that have been given memory which another one has too.
        self._shared: list[torch.Tensor] = []
        self._buffers = {id(buffer) for state in states for buffer in state.buffers.values()}
        tracer.sizes.plan.buffers |= self._buffers
        for state in states:
            for name in state.watched:
                vars(state.module).pop(name, None)
        for cls, name in {(type(state.module), name): None for state in states for name in state.watched}:
            original = getattr(cls, name, MISSING)
            override(cls, name, _Reader(self, name, original))
        for module in custom:
            if any(len(state.phases) > 1 for state in self._below.get(id(module), ())):
                tracer.sizes.plan.wanted.add((type(module), "values"))

    def read(self, module: nn.Module, name: str, inherited: Any) -> Any:
        """The value of an attribute that the module does not have at present."""
        state = self._states.get(id(module))
        if state is None or name not in state.watched:
            return inherited
        if not self.is_running:
            raise NotCarried("`train` uses it too")
        if name not in state.initial:
            state.update = state.update or partial(state.add, name)
            return state.original(name, inherited)
        if _LOADED not in vars(module):
            self._load(state)
        return vars(module).get(name, MISSING)

    def start(self) -> None:
        """The model is in its mode, and is about to be called."""
        states = () if self.is_running else self._states.values()
        if any(name in vars(state.module) for state in states for name in state.initial):
            raise NotCarried("`train` uses it too")
        self.is_running = True

    def call(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if any(id(item) in self._buffers for item in leaves([result], torch.Tensor)):
            result = map_tree(self._held, result)
        self.store(module)
        return result

    def finish(self) -> None:
        """A call goes on to its end, so that one trace finds something in each of many layers."""
        if any(state.update for state in self._states.values()):
            raise MoreState
        if any(self._tracer.history.writes(self._tracer.value(buffer)) for buffer in self._shared):
            raise NotCarried("it writes into a tensor that two attributes share")

    def _held(self, item: Any) -> Any:
        """A loaded model reads a buffer by its name, so take one's value before it is replaced."""
        return item.view_as(item) if id(item) in self._buffers else item

    def store(self, module: nn.Module) -> None:
        """Move the state of a module and its submodules into their buffers."""
        for state in self._below.get(id(module), ()):
            own = vars(state.module)
            if _LOADED in own or not own.keys().isdisjoint(state.initial):
                self._store(state)

    def _load(self, state: AttributeState) -> None:
        own, buffers = vars(state.module), state.module._buffers
        phase = self._phase(state)
        loaded: dict[str, Any] = {}
        for name, tree in state.phases[phase].items():
            if phase == 0 and state.has_initial_numbers:
                items = leaves([state.initial[name]], object)
            else:
                items = leaves([tree], object)
            for _, at, slot in _slots({name: tree}):
                if slot.shape is not None or type(items[at]) is StateSlot:
                    items[at] = _from_tensor(buffers[state.key((name, at, slot))], slot)
            loaded[name] = tuple(items)
            if tree is not MISSING:
                own.setdefault(name, _filled(tree, items))
        own[_LOADED] = phase, loaded

    def _phase(self, state: AttributeState) -> int:
        frame, plan = self._tracer.frame, self._tracer.sizes.plan
        for phase in range(1, len(state.phases)):
            if "values" not in plan.kinds_of(type(frame.module), frame.call.training):
                why = plan.failed.get((type(frame.module), "values", frame.call.training), "")
                raise NotCarried(f"its first calls and its later ones cannot both be kept: {why}")
            if state.module._buffers[state.key(_PHASE)] == phase:
                return phase
        return 0

    def _store(self, state: AttributeState) -> None:
        own, buffers = vars(state.module), state.module._buffers
        if _LOADED not in own and not own.keys() >= state.initial.keys():
            self._load(state)
        before, loaded = own.pop(_LOADED, (None, {}))
        values = {name: own.pop(name, MISSING) for name in state.initial}
        layout = _layout(values, self._tracer)
        known = list(map(repr, state.phases))
        if repr(layout) not in known:
            state.update = state.update or partial(state.add_phase, layout)
            return
        phase, changed = known.index(repr(layout)), {}
        for name, at, slot in _slots(layout):
            item, key = leaves([values[name]], object)[at], state.key((name, at, slot))
            if phase == 0 and state.has_initial_numbers and slot.shape is None:
                if isinstance(item, TracedNumber) or item != leaves([state.initial[name]], object)[at]:
                    state.update = state.update or partial(setattr, state, "has_initial_numbers", False)
            elif item is not buffers[key] and (phase != before or item is not loaded[name][at]):
                changed[key] = self._held(item) if slot.shape is not None else _as_tensor(item, slot)
        if phase != before and len(known) > 1:
            changed[state.key(_PHASE)] = torch.tensor(phase)
        owners = {key: root_of(self._tracer.value(tensor)) for key, tensor in changed.items()}
        counts = Counter[Any](owners.values())
        self._shared += [x for place, x in state.buffers.items() if counts[owners.get(state.key(place))] > 1]
        for key, tensor in changed.items():
            buffers[key] = tensor


class _Reader:
    """Stands in a class for an attribute that the instance does not have."""

    def __init__(self, carried: CarriedAttributes, name: str, original: Any) -> None:
        self.carried, self.name, self.original = carried, name, original

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        item = self.original if module is None else self.carried.read(module, self.name, self.original)
        if item is MISSING:
            raise AttributeError(self.name)
        return item


def _layout(values: dict[str, Any], tracer: Tracer | None) -> Layout:
    def slot(item: Any) -> Any:
        if isinstance(item, nn.Parameter):
            raise NotCarried("it holds a parameter")
        if isinstance(item, torch.Tensor):
            return StateSlot(item.dtype, tuple(item.shape) if tracer is None else _fixed_shape(tracer, item))
        if isinstance(item, TracedNumber) or type(item) in (int, float):
            return StateSlot(DTYPES[item.__class__], None)
        if item is not MISSING and type(item) not in LITERAL_TYPES:
            raise NotCarried(f"it holds a `{type(item).__name__}`")
        return item

    return {name: map_tree(slot, item) for name, item in values.items()}


def _fixed_shape(tracer: Tracer, tensor: torch.Tensor) -> tuple[int, ...]:
    dims = tracer.value(tensor).shape or ()
    sizes = [size for size in map(tracer.sizes.hint, dims) if size is not None]
    if len(sizes) < len(dims):
        raise NotCarried("its shape depends on a tensor's values")
    tracer.specialise(dims, "keeps a tensor of that size for its next call")
    return tuple(map(int, sizes))


def _slots(layout: Layout) -> list[tuple[str, int, StateSlot]]:
    places = ((name, *pair) for name, tree in layout.items() for pair in enumerate(leaves([tree], object)))
    return [(name, at, leaf) for name, at, leaf in places if type(leaf) is StateSlot]


def _filled(tree: Tree, items: list[Any]) -> Any:
    rest = iter(items)
    return map_tree(lambda _: next(rest), tree)


def _as_tensor(number: Any, slot: StateSlot) -> torch.Tensor:
    return torch.tensor(number, dtype=slot.dtype)


def _from_tensor(buffer: Any, slot: StateSlot) -> Any:
    if slot.shape is not None:
        return buffer
    return bool(buffer) if slot.dtype == torch.bool else buffer.item()
