"""Making a weight anew at the sizes that were planned."""

import torch
from torch import Tensor, nn

from roundtrip.edit.channels.axes import NEW, Axis
from roundtrip.edit.channels.ties import Role, Weight

_ORDER: list[Role | None] = [None, "makes", "shifts", "reads"]


def is_affected(weight: Weight) -> bool:
    return any(axis.is_changed for axis in (*weight.axes, *(weight.grouped or ())[:1]))


@torch.no_grad()
def resized(weight: Weight, roles: dict[Axis, Role]) -> Tensor:
    """New channels are made by random weights and read by zeros: they change nothing, and they can learn."""
    old = weight.tensor
    tensor = old.detach()
    fills: list[tuple[Role | None, int, Tensor]] = []
    for place, axis in enumerate(weight.axes):
        if place == 1 and weight.grouped and weight.grouped[0].is_changed:
            whole, groups = weight.grouped
            index = whole.index().view(groups, -1).repeat_interleave(len(tensor) // groups, 0)
            index = index.view(*index.shape, *[1] * (old.ndim - 2)).to(old.device)
            tensor = tensor.take_along_dim(index % axis.size, 1)
        elif axis.is_changed:
            index = axis.index().to(old.device)
            tensor = _selected(tensor, place, index.clamp(min=0))
            index = index.view(-1, *[1] * (old.ndim - 1 - place))
        else:
            continue
        if not old.is_meta and (is_new := index == NEW).any():
            fills.append((roles.get(axis), place, is_new))
    for role, place, is_new in sorted(fills, key=lambda fill: _ORDER.index(fill[0])):
        if role == "makes":
            # As torch starts its layers.
            bound = (tensor.numel() // tensor.shape[place]) ** -0.5
            fresh = torch.empty(tensor.shape).uniform_(-bound, bound)
        else:
            fresh = torch.zeros(()) if role else old.cpu().double().mean()
        tensor = torch.where(is_new, fresh.to(tensor), tensor)
    if weight.adjust:
        weight.adjust(tensor)
    channels_last = old.ndim == 4 and not old.is_contiguous() and old.stride(1) == 1
    tensor = tensor.contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    return nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor


def _selected(tensor: Tensor, place: int, index: Tensor) -> Tensor:
    return tensor.index_select(place, index)
