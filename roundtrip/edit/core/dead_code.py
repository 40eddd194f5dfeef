"""Dead-code elimination after an edit: of steps, arguments, inputs, modules and weights."""

from dataclasses import replace
from typing import Any

from torch import nn

from roundtrip.edit.core import module_tree
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.file_names import CHAINS
from roundtrip.edit.core.tapes import places, reads_of
from roundtrip.ir import functions
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.layers import CONTAINERS, stock_base
from roundtrip.ir.names import identifier
from roundtrip.ir.tape import ModuleCall, Step, Var, root_of

# The name of a new first argument, until it is known which of the old ones stay.
ENTRY = ""


def has_effect(step: Step | ModuleCall) -> bool:
    """Whether a step is there to check a size or to update a buffer."""
    if isinstance(step, ModuleCall):
        return False
    is_statement = step.target in ("require", functions.ASSIGN)
    return is_statement or (step.writes is not None and root_of(step.writes).tensor is not None)


class AlreadyUnused:
    """The modules and tensors that no run uses, before an edit."""

    def __init__(self, draft: Draft) -> None:
        used = in_use(draft)
        self.modules = {
            m for m in draft.model.modules() if used.isdisjoint(map(id, (*m.modules(), *_tensors(m))))
        }
        self.tensors = {id(tensor) for tensor in _tensors(draft.model)} - used


def _tensors(module: nn.Module) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


def in_use(draft: Draft) -> set[int]:
    """The ids of the modules and tensors that the tapes use."""
    steps = [place.step for root in draft.roots for place in places(root)]
    used = {id(draft.captured.modules[step.path]) for step in steps if isinstance(step, ModuleCall)}
    return used | {id(x.tensor) for step in steps for x in (*reads_of(step), *leaves(step.result, Var))}


def remove_unused(draft: Draft, opened: set[ModuleCall], idle: AlreadyUnused | None = None) -> None:
    """Remove dead code. Only the `opened` calls lose steps: any other is kept or removed as a whole.

    If `idle` is given, what it lists is kept, and so are the model's inputs.
    """
    sweeps = [_Sweep(draft, root, opened) for root in draft.roots]
    # An input that only one mode reads stays in both.
    unused = set.intersection(*(sweep.unused(root) for sweep, root in zip(sweeps, draft.roots)))
    unused = set() if idle else unused
    draft.interface = replace(
        draft.interface, inputs=_without(draft.interface.inputs, unused, draft.roots[0].stock)
    )
    for root in draft.roots:
        root.arguments = _without(root.arguments, unused, root.stock)
        root.stock &= len(root.arguments) == 1
    calls = [p.step for root in draft.roots for p in places(root) if isinstance(p.step, ModuleCall)]
    whole = {draft.captured.modules[call.path] for call in calls if call not in opened}
    # A tied weight must not keep alive the other modules that hold it.
    used = in_use(draft) - {id(weight) for module in whole for weight in module._parameters.values()}
    if idle:
        used, whole = used | idle.tensors, whole | idle.modules
    _clear(draft, draft.model, used, whole)
    draft.is_rewritten = True


class _Sweep:
    def __init__(self, draft: Draft, root: ModuleCall, opened: set[ModuleCall]) -> None:
        self.modules, self.opened = draft.captured.modules, opened
        self.live: set[Var] = set()
        self.memory: set[Var] = set()
        self._need(leaves(root.result, Var))
        self._visit(root)

    def unused(self, call: ModuleCall) -> set[str]:
        read = {value for place in places(call)[:-1] for value in reads_of(place.step)}
        read.update(leaves(call.result, Var))
        given = {name: leaves(item, Var) for name, item in call.arguments.items()}
        return {name for name, values in given.items() if values and read.isdisjoint(values)}

    def _need(self, values: list[Var]) -> None:
        self.live.update(values)
        self.memory.update(map(root_of, values))

    def _visit(self, call: ModuleCall) -> None:
        kept = [step for step in reversed(call.steps) if self._keeps(step)]
        if len(kept) < len(call.steps) and not isinstance(self.modules[call.path], CHAINS):
            call.stock = False
        call.steps[:] = reversed(kept)

    def _keeps(self, step: Step | ModuleCall) -> bool:
        if isinstance(step, ModuleCall) and step in self.opened:
            step.result = map_tree(lambda v: v if type(v) is not Var or v in self.live else None, step.result)
            self._visit(step)
            step.arguments = _without(step.arguments, self.unused(step), True)
            step.args, step.kwargs = tuple(step.arguments.values()), {}
            step.stock &= len(step.args) == 1
            self._need(reads_of(step) if step.steps else [])
            return bool(step.steps)
        parts = [place.step for place in places(step)]
        made = leaves([part.result for part in parts], Var)
        written = [root_of(part.writes) for part in parts if isinstance(part, Step) and part.writes]
        # A module's own buffers are no reason to keep it.
        is_read = self.live.intersection(made) or any(v in self.memory and v.tensor is None for v in written)
        if is_read or has_effect(step):
            self._need([value for part in parts for value in reads_of(part)])
            return True
        return False


def _without(arguments: dict[str, Tree], unused: set[str], reuses_name: bool) -> dict[str, Tree]:
    kept = {name: item for name, item in arguments.items() if name not in unused}
    first = next((name for name in arguments if name != ENTRY), "")
    entry = first if reuses_name and first in unused else identifier("features", kept)
    return {entry if name == ENTRY else name: item for name, item in kept.items()}


def _clear(draft: Draft, module: nn.Module, used: set[int], whole: set[nn.Module]) -> bool:
    """Take the unused parts out of a module. Returns whether anything in it is used."""
    if module in whole:
        return True
    children = {
        name: _clear(draft, child, used, whole)
        for name, child in module._modules.items()
        if child is not None
    }
    stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
    own = [(store, name) for store in stores for name, tensor in store.items() if tensor is not None]
    unused = [(store, name) for store, name in own if id(store[name]) not in used]
    if id(module) not in used and len(unused) == len(own) and not any(children.values()):
        return False
    gone = {name for name, is_used in children.items() if not is_used}
    if stock_base(type(module)) not in CONTAINERS:
        # A stock layer's `forward` calls all of its children.
        module._modules.update({name: nn.Identity().train(module.training) for name in gone})
    elif gone or unused:
        module_tree.remove(module, gone)
        for store, name in unused:
            del store[name]
        # Its own `forward` may refer to what was removed, so it needs a generated one.
        draft.class_specs.pop(module, None)
    return True
