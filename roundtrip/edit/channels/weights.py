"""Making a weight anew at the sizes that were planned."""

import torch
from torch import Tensor, nn

from roundtrip.edit.channels.axes import NEW, Axis
from roundtrip.edit.channels.ties import Role, Weight

_ORDER: list[Role | None] = [None, "makes", "shifts", "reads"]
# Large weights are worked on this many entries at a time. Fresh memory costs more than the arithmetic.
CHUNK = 2**17


def is_affected(weight: Weight) -> bool:
    return any(axis.is_changed for axis in (*weight.axes, *(weight.grouped or ())[:1]))


def resized(weight: Weight, roles: dict[Axis, Role]) -> Tensor:
    """New channels are made by random weights and read by zeros: they change nothing, and they can learn."""
    old = weight.tensor
    plans = {place: axis.index() for place, axis in enumerate(weight.axes) if axis.is_changed}
    tensor = _selected(old.detach(), {place: plan.clamp(min=0) for place, plan in plans.items()})
    plans = {place: plan.view(-1, *[1] * (old.ndim - 1 - place)) for place, plan in plans.items()}
    if weight.grouped and weight.grouped[0].is_changed:
        whole, groups = weight.grouped
        plan = whole.index().view(groups, -1).repeat_interleave(len(tensor) // groups, 0)
        plans[1] = plan.view(*plan.shape, *[1] * (old.ndim - 2))
        tensor = tensor.take_along_dim(plans[1].to(old.device) % old.shape[1], 1)
    fills = [(roles.get(weight.axes[at]), at, plan == NEW) for at, plan in plans.items() if plan.min() == NEW]
    for role, place, is_new in sorted(() if old.is_meta else fills, key=lambda fill: _ORDER.index(fill[0])):
        if role == "makes":
            # As torch starts its layers.
            bound = (tensor.numel() // tensor.shape[place]) ** -0.5
            fresh = torch.empty(tensor.shape).uniform_(-bound, bound)
        else:
            fresh = torch.zeros(()) if role else old.detach().cpu().double().mean()
        tensor = torch.where(is_new.to(old.device), fresh.to(tensor), tensor)
    if weight.adjust:
        weight.adjust(tensor)
    if old.ndim == 4 and not old.is_contiguous() and old.stride(1) == 1:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor


def _selected(tensor: Tensor, indices: dict[int, Tensor]) -> Tensor:
    """These entries along each of these axes."""
    rows = indices.pop(0) if 0 in indices else torch.arange(len(tensor))
    rows = rows.to(tensor.device)
    if not indices:
        return tensor.index_select(0, rows).contiguous()
    matrix, columns = tensor.flatten(1), torch.arange(tensor[0].numel()).view(tensor.shape[1:])
    for place, index in indices.items():
        columns = columns.index_select(place - 1, index)
    result = tensor.new_empty(len(rows), *columns.shape)
    columns, count = columns.flatten().to(tensor.device), max(CHUNK // matrix.shape[1], 1)
    for some, out in zip(rows.split(count), result.flatten(1).split(count)):
        torch.index_select(matrix.index_select(0, some), 1, columns, out=out)
    return result
