"""Scoring channels by their weights, and choosing those to keep."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor, nn

from roundtrip.edit.channels.axes import NEW, Axis
from roundtrip.edit.channels.ties import Role, Ties, WeightAxes
from roundtrip.edit.channels.weights import CHUNK


class Importance:
    """A channel's score is the product of the squared weights that make it, scale it and read it.

    So one that nothing makes or nothing reads comes last, however large its other weights are.
    """

    def __init__(self, ties: Ties) -> None:
        self.ties = ties
        self._users: dict[Axis, dict[int, WeightAxes]] = defaultdict(dict)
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

    def _measure(self, weight: WeightAxes) -> Iterator[tuple[Role | None, Axis, Tensor]]:
        if weight.tensor.is_meta or not weight.tensor.numel():
            return
        shape, (whole, groups) = weight.tensor.shape, weight.grouped or (None, 1)
        rows, columns = _squares(weight.tensor.detach().reshape(groups, shape[0] // groups, -1))
        yield self.ties.roles.get(weight.axes[0]), weight.axes[0], rows
        for place, axis in enumerate(weight.axes[1:], 1):
            role = self.ties.roles.get(axis)
            if place == 1 and whole:
                yield role, whole, columns.view(whole.size, -1).sum(1)
            elif not axis.is_locked:
                yield role, axis, columns.view(-1, axis.size, shape[place + 1 :].numel()).sum((0, 2))


def _squares(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of squares of each row, and of each column in each group."""
    rows, columns = [], []
    for part in groups.split(max(CHUNK // groups[:, 0].numel(), 1), 1):
        squares = part.float().square()
        rows.append(squares.sum(2))
        columns.append(squares.sum(1))
    return torch.cat(rows, 1).flatten().cpu(), reduce(torch.add, columns).cpu()


def copies(size: int, times: int, groups: int) -> Tensor:
    """A plan that has each group's channels several times over."""
    return torch.arange(size).view(groups, -1).repeat(1, times).flatten()


def best(scores: Tensor, size: int, groups: int = 1) -> Tensor:
    """A plan for `size` channels: each group's best, in their old order, and then any new ones."""
    rows = scores.view(groups, -1)
    count, each = rows.shape[1], size // groups
    kept = rows.argsort(dim=1, descending=True, stable=True)[:, :each].sort().values
    kept = kept + torch.arange(groups)[:, None] * count
    return torch.cat([kept, torch.full((groups, max(each - count, 0)), NEW)], 1).flatten()
