"""Which channels matter most."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from roundtrip.edit.channels.axes import NEW, Axis
from roundtrip.edit.channels.ties import Role, Ties, Weight


class Importance:
    """A channel's score is the product of the squared weights that make it, scale it and read it.

    So one that nothing makes or nothing reads comes last, however large its other weights are.
    """

    def __init__(self, ties: Ties) -> None:
        self.ties = ties
        self._users: dict[Axis, dict[int, Weight]] = defaultdict(dict)
        self._squares: dict[int, dict[Axis, list[tuple[Role | None, Tensor]]]] = {}
        for key, weight in ties.weights.items():
            if isinstance(weight.tensor, nn.Parameter) and weight.tensor.is_floating_point():
                for axis in (*weight.axes, *(weight.grouped or ())[:1]):
                    for atom in axis.atoms():
                        self._users[atom][key] = weight

    def __call__(self, axis: Axis) -> Tensor:
        atom = axis.find()
        sums: dict[Role | None, Tensor] = {}
        for key, weight in self._users[atom].items():
            if key not in self._squares:
                found = self._squares[key] = defaultdict(list)
                for role, whole, squares in self._measure(weight):
                    for part, share in whole.spread(squares):
                        found[part].append((role, share))
            for role, share in self._squares[key][atom]:
                sums[role] = sums[role] + share if role in sums else share
        # A bias alone makes a constant, and that still counts for something.
        shifts = sums.pop("shifts", 0)
        factors = [total + shifts if role == "makes" else total for role, total in sums.items()]
        scaled = [factor.double() / factor.max() for factor in factors if factor.any()]
        return torch.stack(scaled).prod(0) if scaled else torch.ones(atom.size)

    def _measure(self, weight: Weight) -> Iterator[tuple[Role | None, Axis, Tensor]]:
        if weight.tensor.is_meta:
            return
        squares = weight.tensor.detach().float().square()
        for place, axis in enumerate(weight.axes):
            role = self.ties.roles.get(axis)
            if place == 1 and weight.grouped:
                whole, groups = weight.grouped
                yield (
                    role,
                    whole,
                    squares.reshape(groups, -1, squares[0].numel()).sum(1).view(whole.size, -1).sum(1).cpu(),
                )
            elif not axis.is_pinned or role:
                rows = squares.reshape(squares.shape[:place].numel(), -1)
                rows = rows.sum(0) if place else rows
                yield role, axis, rows.view(axis.size, -1).sum(1).cpu()


def best(scores: Tensor, size: int, groups: int = 1) -> Tensor:
    """A plan for `size` channels: each group's best, in their old order, and then any new ones."""
    rows = scores.view(groups, -1)
    count, each = rows.shape[1], size // groups
    kept = rows.argsort(dim=1, descending=True, stable=True)[:, :each].sort().values
    kept = kept + torch.arange(groups)[:, None] * count
    return torch.cat([kept, torch.full((groups, max(each - count, 0)), NEW)], 1).flatten()
