"""Giving a head its own copy of a weight that it shares, with an embedding say."""

from torch import nn

from roundtrip.edit.channels.ties import LayerAxes
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.tapes import (
    StepPosition,
    derive,
    function_of,
    places,
    reads_of,
    substitute,
    tensors_of,
)
from roundtrip.ir.names import identifier
from roundtrip.ir.program import join
from roundtrip.ir.tape import Step, Var

# What may stand between a weight and the product that it is in.
_VIEWS = frozenset({"alias", "t", "T", "mT", "transpose", "permute", "to", "float", "contiguous"})


def is_own(module: nn.Module, layer: LayerAxes) -> bool:
    return module._parameters.get("weight") is layer.weight.tensor


def untie(draft: Draft, layer: LayerAxes, layers: list[LayerAxes]) -> bool:
    """Returns whether there was a tie. `layers` are all the model's."""
    path, old = layer.step.path, layer.weight.tensor
    module = draft.captured.modules[path]
    if old is None:
        return False
    if is_own(module, layer) and layer.path == path:
        if sum(any(p is old for p in m._parameters.values()) for m in draft.model.modules()) < 2:
            return False
        own = _copy(module, path, "weight", layer.weight)
        for root in draft.roots:
            inside = [place for place in places(root) if place.step.path == path]
            substitute(inside, {v: own for place in inside for v in reads_of(place.step) if v.tensor is old})
        return True
    # The code reaches for another layer's weight, as in `x @ embedding.weight.T`.
    sharing = [other.step for other in layers if other.weight.tensor is old]
    products = {step for step in sharing if step.path == path and step.target == layer.step.target}
    if products.issuperset(sharing):
        return False
    sites = [place for root in draft.roots for place in places(root) if place.step in products]
    ways = [(place, way) for place in sites for x in tensors_of(place.step.args) if (way := _way(x, old))]
    if len(ways) < len(sites) or any(place.caller and place.caller.step.stock for place in sites):
        return False
    own = _copy(module, path, identifier("head_weight" if not path else "weight", dir(module)), layer.weight)
    for place, way in ways:
        _reroute(place, way, own)
    for root in draft.roots:
        _sweep(places(root), [value for _, way in ways for value in way[1:]])
    draft.is_rewritten = True
    return True


def _copy(module: nn.Module, path: str, name: str, weight: Var) -> Var:
    assert weight.tensor is not None
    module.register_parameter(name, copy := nn.Parameter(weight.tensor.detach().clone()))
    return Var(weight.dtype, weight.shape, tensor=copy, name=join(path, name))


def _way(value: Var, weight: object) -> list[Var]:
    """The values from a weight to this view of it."""
    if value.tensor is weight:
        return [value]
    if value.step is None or function_of(value.step) not in _VIEWS:
        return []
    return [*way, value] if (way := _way(value.step.args[0], weight)) else []


def _reroute(place: StepPosition, way: list[Var], own: Var) -> None:
    """Take the same views of the copy, just before the product."""
    for value in way[1:]:
        assert value.step is not None
        own = derive(place, value.step.target, own, *value.step.args[1:], like=value)
        assert own.step is not None
        own.step.kwargs, own.step.borrowed = value.step.kwargs, value.step.borrowed
    substitute([place], {way[-1]: own})


def _sweep(tape: list[StepPosition], views: list[Var]) -> None:
    """Remove the old views that nothing reads any more."""
    for value in reversed(views):
        readers = [place.step for place in tape if value in reads_of(place.step)]
        is_returned = any(value in tensors_of(p.step.result) for p in tape if p.step is not value.step)
        if is_returned or any(isinstance(step, Step) for step in readers):
            continue
        for call in readers:
            call.arguments = {name: item for name, item in call.arguments.items() if item is not value}
        for place in [place for place in tape if place.step is value.step]:
            if not any(value in reads_of(call) for call in readers):
                place.steps.remove(place.step)
                tape.remove(place)
