"""Putting the new sizes and the rebuilt constants on the tapes and into the model."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from roundtrip.edit.core.dead_code import in_use
from roundtrip.edit.core.module_tree import tensor_slots
from roundtrip.edit.core.tapes import (
    StepPosition,
    derive,
    places,
    reads_of,
    substitute,
    tensors_of,
    unaliased,
)
from roundtrip.edit.sizes.expression import Op, Size
from roundtrip.edit.sizes.propagation import Propagation
from roundtrip.edit.sizes.tables import Table
from roundtrip.ir import functions
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.tape import ALIAS, Var


def apply(found: Propagation) -> None:
    draft = found.problem.draft
    draft.captured.dropped.update(found.failed_guards)
    for place, call in found.rewrites.items():
        writer = _Writer(found, place, None)
        step = place.step
        step.target, (step.args, step.kwargs) = call.target, map_tree(writer.write, (call.args, call.kwargs))
        if place.caller and place.caller.step.stock:
            module = draft.module_of(place.caller)
            if isinstance(module, nn.Upsample) and not leaves(step.args[1], Var):
                module.size = step.args[1]
            else:
                place.caller.step.stock = False
    stored: dict[int, list[tuple[Table, Tensor]]] = defaultdict(list)
    for table in found.tables:
        old = unaliased(table.value).tensor
        if old is not None and not table.lookup and not _is_dynamic(table.recipe):
            stored[id(old)].append((table, _as_type(_computed(table.recipe), table.tensor)))
        else:
            _put_in(found, table)
    for key, made in stored.items():
        _store(found, key, made)
    unused = {id(unaliased(table.value).tensor) for table in found.tables} - in_use(draft) - {id(None)}
    for holder, store, name in tensor_slots(draft.model, unused):
        del store[name]
        draft.class_specs.pop(holder, None)
    notes = (f"{table.name}: {table.note}" for table in found.tables if table.name != "a constant")
    draft.account.notes += dict.fromkeys(note for note in notes if not note.endswith(": rebuilt"))
    draft.interface, draft.is_rewritten = replace(draft.interface, keeps_sizes=False), True


def _is_dynamic(item: Any) -> bool:
    if type(item) is Op:
        return any(map(_is_dynamic, leaves((item.args, item.kwargs), object)))
    return type(item) is Var or (type(item) is Size and item.formula is not None)


def _computed(item: Any) -> Any:
    if type(item) is not Op:
        return item.new if type(item) is Size else item
    args, kwargs = map_tree(_computed, (item.args, item.kwargs))
    function: Any = functions.resolve(item.target)
    return function(*args, **kwargs)


def _as_type(made: Tensor, like: Tensor) -> Tensor:
    made = made if like.is_floating_point() or not made.is_floating_point() else made.round()
    return made.to(like.device, like.dtype, copy=True, memory_format=torch.contiguous_format)


class _Writer:
    """Writes recipes as steps in front of a place. Constant parts are folded."""

    def __init__(self, found: Propagation, place: StepPosition, like: Tensor | None) -> None:
        self.place, self.like = place, like
        given = [value for value in tensors_of(reads_of(place.step)) if not found.is_constant(value)]
        self.device_source = next(iter(given), None)
        # Read a size from a tensor at hand if possible, so that it is not passed from module to module.
        self.near = {size: (value, axis) for value in given for axis, size in enumerate(found.axes(value))}
        self.written: dict[Any, Any] = {}

    def write(self, item: Any) -> Any:
        if isinstance(item, Tensor) or (type(item) is Op and not _is_dynamic(item)):
            return self._constant(_computed(item))
        if type(item) is Size and item.formula is None:
            return item.new
        if type(item) is Size:
            if item not in self.written:
                formula = Op("Tensor.size", *self.near[item]) if item in self.near else item.formula
                self.written[item] = self._step(formula, None)
            return self.written[item]
        return self._step(item, ()) if type(item) is Op else item

    def _constant(self, tensor: Tensor) -> Var:
        if self.like is not None:
            # Positions are counted exactly in float32, and not in half precision.
            dtype = self.like.dtype
            wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
            kind = wide if tensor.dtype == torch.float64 else tensor.dtype
            tensor = _as_type(tensor, self.like.new_empty(0, dtype=kind))
        return Var(tensor.dtype, tuple(tensor.shape), tensor=tensor)

    def _step(self, call: Any, shape: tuple[()] | None) -> Var:
        if call.target == ALIAS:
            return call.args[0]  # type: ignore[no-any-return]
        args, kwargs = map_tree(self.write, (call.args, call.kwargs))
        value = derive(self.place, call.target, *args, like=Var(torch.int64, shape))
        assert value.step is not None
        value.step.kwargs = kwargs
        if call.target == "torch.arange":
            cpu = torch.device("cpu")
            value.step.kwargs, value.step.borrowed = {"device": cpu}, {cpu: self.device_source}
        return value


def _put_in(found: Propagation, table: Table) -> None:
    """Give one reader a constant of its own, or the steps that compute it."""
    place = table.place
    while place.caller and place.caller.step.stock and table.value in reads_of(place.caller.step):
        place = place.caller
    if _is_dynamic(table.recipe):
        recipe: Any = table.recipe
        if table.tensor.dtype in (torch.float16, torch.bfloat16):
            recipe = Op("Tensor.to", recipe, table.tensor.dtype)
    else:
        recipe = _as_type(_computed(table.recipe), table.tensor)
    if table.lookup:
        recipe = Op(table.lookup.target, recipe, *table.lookup.args[1:], **table.lookup.kwargs)
    new = _Writer(found, place, table.tensor if _is_dynamic(table.recipe) else None).write(recipe)
    substitute([place, *places(place.step)[:-1]] if place.caller else [place], {table.value: new})


def _store(found: Propagation, key: int, made: list[tuple[Table, Tensor]]) -> None:
    """Replace a constant under its old name, if all its readers want the same."""
    draft, new = found.problem.draft, made[0][1]
    uses = {value: steps for value, steps in found.problem.readers.items() if id(value.tensor) == key}
    served = {table.place.step for table, _ in made}
    readers = {step for steps in uses.values() for step in steps if tensors_of(step.result) or step.writes}
    if not readers <= served or not all(torch.equal(other, new) for _, other in made):
        for table, _ in made:
            _put_in(found, table)
        return
    old = unaliased(made[0][0].value).tensor
    new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    for table, _ in made:
        unaliased(table.value).tensor = new
    slots = tensor_slots(draft.model, {id(old)})
    for _, store, name in slots:
        store[name] = new
    if not slots:
        draft.unowned.add(id(new))
