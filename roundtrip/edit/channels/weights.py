"""Building a weight at its planned sizes."""

from collections import Counter

import torch
from torch import Tensor, nn

from roundtrip.edit.channels.axes import NEW, Axis
from roundtrip.edit.channels.ties import Role, WeightAxes

_ORDER: list[Role | None] = [None, "makes", "shifts", "reads"]
# Large weights are worked on this many entries at a time. Fresh memory costs more than the arithmetic.
CHUNK = 2**17


def is_affected(weight: WeightAxes) -> bool:
    return any(axis.is_changed for axis in (*weight.axes, *(weight.grouped or ())[:1]))


def resized(weight: WeightAxes, roles: dict[Axis, Role]) -> Tensor:
    """New channels are made by random weights and read by zeros: they change nothing, and they can learn."""
    old = weight.tensor
    plans = {place: axis.index() for place, axis in enumerate(weight.axes) if axis.is_changed}
    tensor = _selected(old.detach(), {place: plan.clamp(min=0) for place, plan in plans.items()})
    if weight.grouped and weight.grouped[0].is_changed:
        plans[1] = weight.grouped[0].index()
        index = _laid_out(plans[1], weight, tensor, 1) % old.shape[1]
        tensor = tensor.take_along_dim(index.to(old.device), 1)
    for place in sorted(
        () if old.is_meta else plans, key=lambda at: _ORDER.index(roles.get(weight.axes[at]))
    ):
        role, plan = roles.get(weight.axes[place]), plans[place]
        if role == "reads" and tensor.shape[place] > old.shape[place]:
            tensor = tensor * _laid_out(_shares(plan), weight, tensor, place).to(tensor)
        if plan.min() == NEW:
            is_new = _laid_out(plan == NEW, weight, tensor, place).to(old.device)
            tensor = torch.where(is_new, _fresh(role, old, tensor, place).to(tensor), tensor)
    if weight.adjust:
        weight.adjust(tensor)
    if old.ndim == 4 and not old.is_contiguous() and old.stride(1) == 1:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor


def _laid_out(channels: Tensor, weight: WeightAxes, tensor: Tensor, place: int) -> Tensor:
    """An entry for each channel, shaped to broadcast along that axis of the new tensor."""
    trailing = [1] * (tensor.ndim - 1 - place)
    if place != 1 or not weight.grouped:
        return channels.view(-1, *trailing)
    groups = weight.grouped[1]
    return channels.view(groups, -1, *trailing).repeat_interleave(len(tensor) // groups, 0)


def _fresh(role: Role | None, old: Tensor, tensor: Tensor, place: int) -> Tensor:
    if role != "makes":
        return torch.zeros(()) if role else old.detach().cpu().double().mean()
    # This is torch's default initialisation.
    bound = (tensor.numel() // tensor.shape[place]) ** -0.5
    return torch.empty(tensor.shape).uniform_(-bound, bound)


def _shares(plan: Tensor) -> Tensor:
    """How strongly to read each channel. Its copies' shares add up to 0, yet differ, so they drift apart."""
    counts, seen, shares = Counter(indices := plan.tolist()), Counter[int](), []
    for index in indices:
        shares.append((seen[index] - counts[index] / 2) / 16 if seen[index] else 1.0)
        seen[index] += 1
    return torch.tensor(shares)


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
