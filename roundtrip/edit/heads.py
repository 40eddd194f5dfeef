"""`replace_head`."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn

from roundtrip.edit.account import Account
from roundtrip.edit.blocks import swap
from roundtrip.edit.channels import Change
from roundtrip.edit.channels.axes import NEW
from roundtrip.edit.channels.ties import Layer
from roundtrip.edit.draft import Draft, editing
from roundtrip.edit.refusals import Refused, listed
from roundtrip.edit.resizing import as_indices, checked_size, layer_at
from roundtrip.edit.squeezes import keep_squeezed_axis
from roundtrip.edit.tapes import places, reads_of, substitute, tensors_of
from roundtrip.exporters.tape import Call, Step, Value
from roundtrip.program.scope import join

_ADVICE = "Cut the model before its head with `cut`, and `insert` a new one."


def replace_head(
    model: nn.Module,
    new: int | nn.Module | None = None,
    *,
    head: str | None = None,
    keep: Sequence[int] | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Give a model a fresh, trainable last layer. What follows that layer, such as a softmax, stays.

    Args:
        new: The number of outputs, or a module to put in the layer's place.
        head: The layer's path, for a model with several.
        keep: Old outputs that keep their weights, and come first.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2), nn.Softmax(-1))
    >>> account = roundtrip.edit.replace_head(model, 10, example=torch.randn(3, 4))
    >>> model(torch.randn(3, 4)).shape
    torch.Size([3, 10])
    """
    with editing(model, "replace the head", example, dry_run) as draft:
        change = Change(draft)
        layers = _heads(draft, change, head)
        if not isinstance(new, nn.Module):
            kept = [] if keep is None else as_indices(keep)
            size = checked_size(len(kept) if new is None else new)
            if size > 1 and keep_squeezed_axis(draft, change.ties, layers[0].output):
                draft.finish(_ADVICE)
                layers = _heads(draft, change := Change(draft), head)
            _renew(draft, change, layers, size, kept)
        elif keep is not None:
            raise Refused("A module brings its own weights", "Leave `keep` out, or give a number of outputs.")
        elif (old := draft.captured.modules[layers[0].path]) is model or not _is_own(old, layers[0]):
            raise Refused(
                f"The head `{layers[0].weight.name}` is no module of its own", "Give a number instead."
            )
        else:
            swap(draft, {old: new})
        draft.finish(_ADVICE)
    return draft.account


def _heads(draft: Draft, change: Change, path: str | None) -> list[Layer]:
    """The head. Those that are summed with it, and auxiliary ones that only training has, come after it."""
    last, *training = (_last_layers(change, root) for root in draft.roots)
    if path is not None:
        chosen = layer_at(draft, change, path)
    elif len({frozenset(layer.output.atoms()) for layer in last}) == 1:
        chosen = last[0]
    elif last:
        distinct = {frozenset(layer.output.atoms()): layer for layer in reversed(last)}
        names = [layer.path or layer.weight.name for layer in reversed(distinct.values())]
        raise Refused(f"The model has several heads: {listed(names)}", "Say which with `head=`.")
    else:
        raise Refused("No layer with float weights leads to an output", "Load it with `dequantize=True`.")
    paths, atoms = {layer.path for layer in last}, set(chosen.output.atoms())
    summed = [layer for layer in last if set(layer.output.atoms()) == atoms]
    extra = [layer for found in training for layer in found if layer.path not in paths and path is None]
    return [chosen, *summed, *(layer for layer in extra if layer.output.size == chosen.output.size)]


def _last_layers(change: Change, root: Call) -> list[Layer]:
    """The layers whose results reach an output through no other layer."""
    layers = {layer.step: layer for layer in change.ties.layers}
    found = [layers[step] for step in _upstream(tensors_of(root.result), layers) if step in layers]
    states = {atom for x in tensors_of(root.arguments) for axis in change.ties[x] for atom in axis.atoms()}
    found = [layer for layer in found if states.isdisjoint(layer.output.atoms())] or found
    # A gate on the way to the output is no head.
    shown = {atom for axis in change.ties.choices for atom in axis.atoms()}
    shown |= {
        atom for value in tensors_of(root.result) for axis in change.ties[value] for atom in axis.atoms()
    }
    found = [layer for layer in found if shown.intersection(layer.output.atoms())] or found
    # Nor is a layer whose result goes on to another, though it is returned too.
    inner = _upstream([value for step in layers for value in tensors_of(reads_of(step))], ())
    return [layer for layer in found if layer.step not in inner] or found


def _upstream(values: list[Value], stops: Container[Step]) -> dict[Step, None]:
    """The steps that lead to these values, the nearest first."""
    steps: dict[Step, None] = {}
    for value in values:
        if value.step is not None and value.step not in steps:
            steps[value.step] = None
            values += [] if value.step in stops else tensors_of(reads_of(value.step))
    return steps


def _renew(draft: Draft, change: Change, layers: list[Layer], size: int, kept: list[int]) -> None:
    if [layer for layer in layers if _untie(draft, layer)]:
        steps = [layer.step for layer in layers]
        change = Change(draft)
        layers = [layer for layer in change.ties.layers if layer.step in steps]
    for layer in {frozenset(layer.output.atoms()): layer for layer in reversed(layers)}.values():
        _check_unread(change, layer)
        if kept:
            change.keep(layer, kept, size)
        else:
            change.want(layer.output, size, layer.step)
            if layer.output.is_pinned:
                raise change.refusal(layer.output, size, layer.step)
            for atom in layer.output.atoms():
                atom.plan = None if atom.obstacle else torch.full((atom.wanted,), NEW)
    before = set(draft.model.parameters())
    change.make()
    # That new classes join the old in a softmax goes without saying.
    draft.account.notes.clear()
    for parameter in set(draft.model.parameters()) - before:
        parameter.requires_grad_(parameter.is_floating_point())


def _check_unread(change: Change, layer: Layer) -> None:
    atoms = set(layer.output.atoms())
    for weight in change.ties.weights.values():
        for axis in weight.axes:
            if change.ties.roles.get(axis) == "reads" and any(
                a in atoms and not a.obstacle for a in axis.atoms()
            ):
                raise Refused(
                    f"`{layer.path}` is no head: `{weight.values[0].name}` reads the same channels",
                    "Use `resize` to change their number, or `insert` to add a head after the last layer.",
                )


def _is_own(module: nn.Module, layer: Layer) -> bool:
    return module._parameters.get("weight") is layer.weight.tensor


def _untie(draft: Draft, layer: Layer) -> bool:
    """Give a head that shares its weight, with an embedding say, a copy."""
    module, old = draft.captured.modules[layer.path], layer.weight.tensor
    holders = [m for m in draft.model.modules() if any(p is old for p in m._parameters.values())]
    if old is None or not holders[1:] or not _is_own(module, layer) or layer.step.path != layer.path:
        return False
    module.weight = nn.Parameter(old.detach().clone())
    own = Value(old.dtype, tuple(old.shape), tensor=module.weight, name=join(layer.path, "weight"))
    for root in draft.roots:
        inside = [place for place in places(root) if place.step.path == layer.path]
        substitute(inside, {v: own for place in inside for v in reads_of(place.step) if v.tensor is old})
    return True
