"""`resize` and `prune`: changing the number of channels of one layer, or of all."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from roundtrip.edit.channels import Change
from roundtrip.edit.channels.axes import Obstacle
from roundtrip.edit.channels.ties import LayerAxes
from roundtrip.edit.channels.uses import atoms_of
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, as_list, editing
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.tapes import is_within, reads_of
from roundtrip.edit.heads.labels import relabel
from roundtrip.ir.interface import attach
from roundtrip.ir.tape import steps_in


def resize(
    model: nn.Module,
    path: str,
    size: int | None = None,
    *,
    keep: Sequence[int] | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Shrink or grow a layer's output, and with it every layer that shares those channels.

    Shrinking keeps the most important channels. Growing adds channels that nothing reads yet, so the
    outputs stay as they were, and training puts them to use. Where a norm mixes the channels, that
    holds for a multiple of the old size.

    Args:
        path: A layer, or a block that stands for its last layer.
        size: The new number of channels. By default, as many as `keep` has.
        keep: The channels to keep, in place of the most important ones.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> roundtrip.edit.resize(model, "0", 6, example=torch.randn(3, 4))
    resize `0` from 8 to 6 channels:
      0: out_features 8 -> 6
      2: in_features 8 -> 6
      parameters: 58 -> 44
      stale: an optimiser's parameters; an earlier state_dict
    """
    with editing(model, f"resize `{path}`", example, dry_run) as draft:
        kept = None if keep is None else as_indices(keep)
        size = checked_size(len(kept) if size is None and kept is not None else size)
        change = Change(draft)
        layer = layer_at(draft, change, path)
        draft.account.request += f" from {layer.output.size} to {size} channels"
        if kept is None:
            change.want(layer.output, size, layer.step)
        else:
            change.keep(layer.output, kept, size, layer.step)
        change.make()
        if layer.output.is_changed and set(layer.output.atoms()) <= atoms_of(change.uses.outputs):
            relabel(draft, layer.output.size, layer.output.index().tolist())
        draft.finish("Resize another layer.", exactly=True)
    return draft.account


def prune(
    model: nn.Module,
    ratio: float,
    *,
    skip: str | Sequence[str] = (),
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Remove about this share of every layer's channels, the least important first.

    The model's inputs and outputs keep their shapes. Attention loses whole heads where it can.

    Args:
        ratio: From 0 up to 1.
        skip: Layers and blocks that keep all their output channels.

    >>> model = nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 2))
    >>> account = roundtrip.edit.prune(model, 0.3, example=torch.randn(3, 4))
    >>> model[0]
    Linear(in_features=4, out_features=7, bias=True)
    """
    with editing(model, f"prune by {ratio}", example, dry_run) as draft:
        if not isinstance(ratio, int | float) or not 0 <= ratio < 1:
            raise Refused(
                "The ratio is the share of channels to remove", "Give one from 0 up to 1, such as 0.3."
            )
        skipped = {inner for path in as_list(skip) for inner in draft.find(path).modules()}
        change = Change(draft)
        if not (layers := _float_layers(change)):
            raise Refused(
                "It has no layer with float weights", "If it is quantised, load it with `dequantize=True`."
            )
        change.ties.lock([root.result for root in draft.roots], Obstacle(None))
        for layer in layers:
            if draft.captured.modules[layer.path] in skipped:
                layer.output.lock(Obstacle(None))
        for layer in layers:
            change.thin(layer.output, ratio)
        whole = [layer.path for layer in layers if layer.output.new_size() == layer.output.size]
        counts = [len(set(paths)) for paths in (whole, [layer.path for layer in layers])]
        draft.account.notes.append("{} of {} layers keep all their channels".format(*counts))
        change.make()
        if change.keeps_trace:
            attach(model, draft.interface)
        else:
            draft.finish("Leave that part out with `skip=`.", exactly=True)
    return draft.account


def _float_layers(change: Change) -> list[LayerAxes]:
    return [layer for layer in change.ties.layers if layer.weight.dtype not in (torch.int8, torch.uint8)]


def layer_at(draft: Draft, change: Change, path: str) -> LayerAxes:
    """The last layer at or under a path. A norm stands for the channels that it scales."""
    weights = {value.name: value for weight in change.ties.weights.values() for value in weight.values}
    inside = set() if path in weights and path else set(draft.find(path).modules())
    modules = draft.captured.modules
    found = [x for x in _float_layers(change) if x.weight.name == path or modules[x.path] in inside]
    # Prefer the module's own use of its weight to another module's.
    if found := [layer for layer in found if modules[layer.step.path] in inside] or found:
        return found[-1]
    for name, value in weights.items():
        if name and is_within(name, path) and len(axes := change.ties[value]) == 1:
            reader = next(step for step in steps_in(*draft.roots) if value in reads_of(step))
            return LayerAxes(reader, path, axes[0], value)
    names = list(dict.fromkeys(layer.path for layer in _float_layers(change)))
    advice = f"Name one such as {listed(names[:3], 'or')}." if names else "Load it with `dequantize=True`."
    raise Refused(f"No layer with float weights runs at `{path}`", advice)


def checked_size(size: Any) -> int:
    if not hasattr(size, "__index__") or size < 1:
        raise Refused(f"{size!r:.60} is no number of channels", "Give a whole number, from 1 up.")
    return int(size)


def as_indices(keep: Any) -> list[int]:
    if not isinstance(found := keep.tolist() if hasattr(keep, "tolist") else keep, Iterable):
        raise Refused(f"`keep` is {keep!r:.60}", "Give a list of channels.")
    return [index.item() if hasattr(index, "item") else index for index in found]
