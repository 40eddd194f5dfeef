"""`replace_head`: finding a model's last layers, and giving them new classes."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from roundtrip.edit.channels import Change
from roundtrip.edit.channels.axes import NEW, Axis
from roundtrip.edit.channels.ties import LayerAxes
from roundtrip.edit.channels.uses import atoms_of
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, as_list, editing
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.tapes import function_of, is_within, places, reads_of, tensors_of
from roundtrip.edit.heads.binary_head import use_softmax
from roundtrip.edit.heads.class_channels import Head, HeadReader
from roundtrip.edit.heads.class_count import follow_count
from roundtrip.edit.heads.labels import checked_labels, class_counts, relabel
from roundtrip.edit.heads.quantised import FloatHeads, is_quantised
from roundtrip.edit.heads.squeezed_axis import keep_squeezed_axis
from roundtrip.edit.heads.untie import is_own, untie
from roundtrip.edit.insert_and_replace import swap
from roundtrip.edit.resize_and_prune import as_indices, checked_size, layer_at
from roundtrip.ir.tape import ModuleCall, Step, Var, flat_steps

_ADVICE = "Cut the model before its head with `cut`, and `insert` a new one."
_PRODUCTS = frozenset(
    {"mul", "imul", "div", "truediv", "matmul", "bmm", "einsum", "where", "masked_fill", "cond"}
)


def replace_head(
    model: nn.Module,
    new: int | nn.Module | None = None,
    *,
    head: str | Sequence[str] | None = None,
    keep: Sequence[int] | None = None,
    labels: Sequence[str] | None = None,
    classes: range | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Give a model a fresh, trainable last layer. What follows that layer, such as a softmax, stays.

    A detector gets new classes on every level, and keeps its boxes and objectness. The names and counts of
    classes in the metadata follow, or are removed. In a quantised model, only the new head is float.

    Args:
        new: The number of classes, or a module to put in the layer's place. By default, as many as `labels`
            or `keep` has.
        head: The layer's path or a list of them, for a model with several.
        keep: Old classes that keep their weights, and come first.
        labels: A name for each class, for the metadata.
        classes: Which entries of a prediction are the old classes, where the model does not show it.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2), nn.Softmax(-1))
    >>> account = roundtrip.edit.replace_head(model, 10, example=torch.randn(3, 4))
    >>> model(torch.randn(3, 4)).shape
    torch.Size([3, 10])
    """
    with editing(model, "replace the head", example, dry_run) as draft:
        names = None if labels is None else checked_labels(labels)
        floats = FloatHeads(draft, _quantised_candidates(draft, head))
        if isinstance(new, nn.Module):
            if keep is not None or classes is not None:
                raise Refused(
                    "A module brings its own weights", "Leave `keep` and `classes` out, or give a number."
                )
            _swap(heads := _Heads(draft, head), new, names)
        else:
            kept = [] if keep is None else as_indices(keep)
            size = checked_size(len(names or kept) if new is None else new)
            _renew(heads := _separate(draft, head, size, bool(kept)), classes, size, kept, names)
        draft.finish(_ADVICE)
        floats.finish({found.layer.step.path for found in heads.chosen})
    return draft.account


def _quantised_candidates(draft: Draft, paths: str | Sequence[str] | None) -> list[ModuleCall]:
    """A call of each quantised layer that is named, or that reaches an output through no other layer."""
    root, modules = draft.captured.tape.root, draft.captured.modules
    calls = [p.step for p in places(root) if (module := draft.module_of(p)) and is_quantised(module)]
    if not calls:
        return []
    owners = {step: call for call in calls for step in flat_steps(call.steps)}
    layers = {*owners, *(layer.step for layer in Change(draft).ties.layers)}
    found = [owners[step] for step in _upstream(tensors_of(root.result), layers) if step in owners]
    for path in filter(draft.is_path, [] if paths is None else as_list(paths)):
        found += [call for call in calls if is_within(call.path, path)][-1:]
    return list({modules[call.path]: call for call in found}.values())


class _Heads:
    """The layers that score classes. Auxiliary ones that only training has come last."""

    def __init__(self, draft: Draft, paths: str | Sequence[str] | None, steps: Sequence[Step] = ()) -> None:
        """`steps` are those of the heads, if they are known."""
        self.draft, self.change = draft, Change(draft)
        self.reader = reader = HeadReader(self.change.uses, class_counts(draft))
        self.last, *training = ([*map(reader.head, _last_layers(self.change, r))] for r in draft.roots)
        if steps:
            chosen = [reader.head(layer) for layer in self.change.ties.layers if layer.step in steps]
        else:
            chosen = self._default() if paths is None else [h for p in as_list(paths) for h in self._at(p)]
        if not chosen:
            raise Refused("`head` is empty", "Name a layer, or leave it out.")
        keys, known = {head.key for head in chosen}, {head.name for head in self.last}
        joined = [head for head in self.last if head.key in keys]
        extra = [head for found in training for head in found if head.name not in known and paths is None]
        self.chosen = [*chosen, *joined, *(h for h in extra if h.entries.size == chosen[0].entries.size)]

    def _default(self) -> list[Head]:
        if not self.last:
            raise Refused("No layer with float weights leads to an output", "Load it with `dequantize=True`.")
        if len({head.key for head in self.last}) == 1:
            return self.last
        if found := self.reader.of_detector(self.last):
            return found
        distinct = {head.key: head.name for head in reversed(self.last)}
        raise Refused(
            f"The model has several heads: {listed(reversed(distinct.values()))}", "Say which with `head=`."
        )

    def _at(self, path: str) -> list[Head]:
        """A block stands for its last layer, or for the classes of the detector's head that it is."""
        own = self.reader.head(layer_at(self.draft, self.change, path))
        inside = set(self.draft.find(path).modules()) if self.draft.is_path(path) else set()
        heads = [head for head in self.last if self.draft.captured.modules[head.layer.path] in inside]
        if heads[1:] and (found := self.reader.of_detector(self.last)) and set(found) <= set(heads):
            return found
        return [own]


def _separate(draft: Draft, paths: str | Sequence[str] | None, size: int, keeps_classes: bool) -> _Heads:
    """The heads, with an axis for their classes and with weights of their own."""
    heads = _Heads(draft, paths)
    ties, axis = heads.change.ties, heads.chosen[0].layer.output
    if size > 1 and (use_softmax(draft, ties, axis, keeps_classes) or keep_squeezed_axis(draft, ties, axis)):
        draft.finish(_ADVICE)
        heads = _Heads(draft, paths)
    layers = {head.layer.step.path: head.layer for head in heads.chosen}.values()
    if [layer for layer in layers if untie(draft, layer, heads.change.ties.layers)]:
        heads = _Heads(draft, paths, [head.layer.step for head in heads.chosen])
    return heads


def _renew(heads: _Heads, given: range | None, size: int, kept: list[int], labels: list[str] | None) -> None:
    draft, change = heads.draft, heads.change
    distinct = reversed({head.key: head for head in reversed(heads.chosen)}.values())
    found = {head: heads.reader.classes(head, heads.last, given) for head in distinct}
    for head, axis in found.items():
        _check_own(change, head.layer, axis)
        if kept:
            change.keep(axis, kept, size, head.layer.step)
        else:
            change.want(axis, size, head.layer.step)
            if axis.is_locked:
                raise change.refusal(axis, size, head.layer.step)
            for atom in axis.atoms():
                atom.plan = None if atom.obstacle else torch.full((atom.wanted,), NEW)
        follow_count(change, axis)
    before = set(draft.model.parameters())
    change.make()
    # Drop the note that a softmax mixes new channels with old ones: that is expected of classes.
    draft.account.notes.clear()
    for parameter in set(draft.model.parameters()) - before:
        parameter.requires_grad_(parameter.is_floating_point())
    head, axis = next(iter(found.items()))
    if axis.size != head.layer.output.size:
        rest = head.entries.size - axis.size
        others = f", and the {rest} other entries of a prediction stay" if rest > 0 else ""
        draft.account.notes.append(f"classes: {axis.size} -> {size}{others}")
    relabel(draft, axis.size, [*kept, *[NEW] * (size - len(kept))], labels)


def _swap(heads: _Heads, new: nn.Module, labels: list[str] | None) -> None:
    draft, layer = heads.draft, heads.chosen[0].layer
    if (old := draft.captured.modules[layer.path]) is draft.model or not is_own(old, layer):
        raise Refused(f"The head `{layer.weight.name}` is no module of its own", "Give a number instead.")
    if len({head.level for head in heads.chosen}) > 1:
        raise Refused(
            f"The head has several levels: {listed(dict.fromkeys(head.name for head in heads.chosen))}",
            "Give a number, and then `replace` each of them.",
        )
    result = tensors_of(layer.step.result)[0]
    place = [axis.find() for axis in heads.change.ties[result]].index(layer.output.find())
    keys = [spec.keys for spec in draft.interface.outputs]
    swap(draft, {old: new})
    draft.finish(_ADVICE)
    # An output of another width has lost its keys, from which the new ones are made.
    outputs = tuple(replace(spec, keys=own) for spec, own in zip(draft.interface.outputs, keys))
    draft.interface = replace(draft.interface, outputs=outputs)
    call = draft.calls_into({new}, places(draft.roots[0]))[-1].step
    size = draft.sizes.shape(tensors_of(call.result)[0])[place - len(result.shape or ())]
    count = layer.output.size
    if layer.output.find().kind != "atom" and (size != count or labels is not None):
        classes = heads.reader.classes(heads.chosen[0], heads.last, None)
        count, size = classes.size, classes.size + (size - count) // heads.chosen[0].anchors
    relabel(draft, count, [NEW] * size, labels)


def _last_layers(change: Change, root: ModuleCall) -> list[LayerAxes]:
    """The layers whose results reach an output through no other layer."""
    ties, results = change.ties, tensors_of(root.result)
    layers = {layer.step: layer for layer in ties.layers}
    found = [layers[step] for step in _upstream([*results], layers) if step in layers]
    states = atoms_of(axis for x in tensors_of(root.arguments) for axis in ties[x])
    found = [layer for layer in found if states.isdisjoint(layer.output.atoms())] or found
    # A gate, which only scales what is on its way to an output, is no head.
    shown = atoms_of([*ties.choices, *(axis for value in results for axis in ties[value])])
    products = {step for step in change.uses.steps if _is_product(change, step)}
    direct = _upstream([*results], products.union(layers))
    found = [layer for layer in found if layer.step in direct or shown & atoms_of([layer.output])] or found
    # A layer whose channels feed another layer is no head, even if they are returned too.
    before = _upstream([value for step in layers for value in tensors_of(reads_of(step))], ())
    features = atoms_of(change.uses.features)

    def goes_on(atom: Axis) -> bool:
        return atom in features or (atom.obstacle is not None and atom.obstacle.step in before)

    return [x for x in found if x.step not in before or not any(map(goes_on, x.output.atoms()))] or found


def _is_product(change: Change, step: Step) -> bool:
    factors = [value for value in tensors_of(step.args) if value not in change.ties.sources]
    return function_of(step) in _PRODUCTS and len(factors) > 1


def _upstream(values: list[Var], stops: Container[Step]) -> dict[Step, None]:
    """The steps that lead to these values, the nearest first."""
    steps: dict[Step, None] = {}
    for value in values:
        if value.step is not None and value.step not in steps:
            steps[value.step] = None
            values += [] if value.step in stops else tensors_of(reads_of(value.step))
    return steps


def _check_own(change: Change, layer: LayerAxes, classes: Axis) -> None:
    """Refuse if anything else uses the channels that are about to be replaced."""
    ties, atoms = change.ties, {atom for atom in classes.atoms() if not atom.obstacle}
    for weight in ties.weights.values():
        read = [axis for axis in weight.axes if ties.roles.get(axis) == "reads"]
        # A product with a fixed vector is an expected value over the classes, and not a layer.
        is_vector = weight.tensor.ndim == 1
        if atoms & atoms_of(read) and not is_vector:
            raise Refused(
                f"`{layer.path}` is no head: `{weight.values[0].name}` reads the same channels",
                "Use `resize` to change their number, or `insert` to add a head after the last layer.",
            )
    layers = {other.step for other in ties.layers}
    for step in change.uses.steps if classes.size == 1 else ():
        given = tensors_of(step.args) if function_of(step) == "mul" else []
        factors = [x for x in given if x not in ties.sources and atoms & atoms_of(ties[x])]
        if len({frozenset(layers.intersection(_upstream([x], layers))) for x in factors}) > 1:
            raise Refused(
                f"The one class of `{layer.path}` is multiplied by another score, and they look alike",
                "Take that product off with `cut`, replace the head, and `append` it again.",
            )
