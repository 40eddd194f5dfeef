"""An algebra of axes.

An axis is an atom, a sum of other axes (a concatenation), or a product of two (a flattening). An atom
can be locked at its size. `tie` makes two axes hold the same channels, and divides them
until their structures match. After that, a plan for each atom settles every other axis.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import gcd, lcm
from typing import Literal

import torch
from torch import Tensor

from roundtrip.ir.tape import Step

# In a plan, a channel that was not there before.
NEW = -1


@dataclass(frozen=True)
class Obstacle:
    """What limits an axis. The reason continues a sentence about the module that took the step."""

    step: Step | None
    # Empty if the call speaks for itself.
    reason: str = ""
    # The way forward, if it is not another size.
    advice: str = ""


class Axis:
    __slots__ = ("grouper", "groups", "kind", "obstacle", "parts", "plan", "size", "wanted")

    def __init__(self, size: int, obstacle: Obstacle | None = None) -> None:
        self.kind: Literal["atom", "same", "sum", "product"] = "atom"
        self.parts: Sequence[Axis] = ()
        self.size = size
        # What locks an atom at its size, or what has made this one a product.
        self.obstacle = obstacle
        # The rest is for atoms. Each of this many equal runs has to keep as many channels as the others.
        self.groups = 1
        self.grouper: Obstacle | None = None
        self.wanted = size
        # For each channel after the change: its old index, or NEW.
        self.plan: Tensor | None = None

    def find(self) -> Axis:
        """The representative of all the axes tied to this one, as in union-find."""
        root = self
        while root.kind == "same":
            root = root.parts[0]
        axis = self
        while axis is not root:
            axis.parts, axis = (root,), axis.parts[0]
        return root

    def atoms(self) -> Iterator[Axis]:
        """The atoms that it is made of."""
        axis = self.find()
        if axis.kind == "atom":
            yield axis
        for part in axis.parts:
            yield from part.atoms()

    @property
    def is_locked(self) -> bool:
        return all(atom.obstacle for atom in self.atoms())

    @property
    def is_changed(self) -> bool:
        return any(atom.plan is not None for atom in self.atoms())

    def lock(self, why: Obstacle) -> None:
        for atom in self.atoms():
            atom.obstacle = atom.obstacle or why

    def keep_even(self, groups: int, why: Obstacle) -> None:
        axis = self.find()
        if axis.kind != "atom":
            tie(axis, product(Axis(groups, why), Axis(axis.size // groups), why), why)
        elif axis.groups % groups:
            axis.groups, axis.grouper = lcm(axis.groups, groups), why

    def new_size(self) -> int:
        axis = self.find()
        if axis.kind == "atom":
            return axis.wanted
        sizes = [part.new_size() for part in axis.parts]
        return sum(sizes) if axis.kind == "sum" else sizes[0] * sizes[1]

    def index(self) -> Tensor:
        """Its plan, put together from those of its atoms."""
        axis = self.find()
        if axis.kind == "atom":
            return torch.arange(axis.size) if axis.plan is None else axis.plan
        plans = [part.index() for part in axis.parts]
        if axis.kind == "sum":
            starts = accumulate((part.size for part in axis.parts), initial=0)
            return torch.cat([plan.where(plan == NEW, plan + start) for plan, start in zip(plans, starts)])
        outer, inner = plans[0][:, None], plans[1]
        return (
            (outer * axis.parts[1].size + inner).masked_fill((outer == NEW) | (inner == NEW), NEW).flatten()
        )

    def spread(self, scores: Tensor) -> Iterator[tuple[Axis, Tensor]]:
        """From a score for each of its channels to one for each channel of its atoms."""
        axis = self.find()
        if axis.kind == "atom":
            yield axis, scores
            return
        sizes = [part.size for part in axis.parts]
        if axis.kind == "sum":
            shares = scores.split(sizes)
        else:
            shares = scores.view(sizes).sum(1), scores.view(sizes).sum(0)
        for part, share in zip(axis.parts, shares):
            yield from part.spread(share)


def joined(parts: Sequence[Axis]) -> Axis:
    parts = [part for part in parts if part.size]
    if len(parts) == 1:
        return parts[0]
    # Kept flat, since a dense block joins what it has joined before, layer after layer.
    parts = [run for part in map(Axis.find, parts) for run in (part.parts if part.kind == "sum" else [part])]
    axis = Axis(sum(part.size for part in parts))
    if parts:
        axis.kind, axis.parts = "sum", parts
    return axis


def product(outer: Axis, inner: Axis, why: Obstacle) -> Axis:
    # A factor of 1 would let an axis be a part of itself.
    for one, other in ((outer, inner), (inner, outer)):
        if one.size == 1:
            one.lock(why)
            return other
    axis = Axis(outer.size * inner.size, why)
    axis.kind, axis.parts = "product", (outer, inner)
    return axis


def pieces(axis: Axis, sizes: Sequence[int], why: Obstacle) -> list[Axis]:
    """The axis cut into runs of these sizes."""
    axis = axis.find()
    if axis.size in sizes:
        return [axis if size else Axis(0, why) for size in sizes]
    if axis.kind == "atom":
        runs = [Axis(size) for size in sizes]
        _become(axis, joined(runs))
        return runs
    ends = list(accumulate(sizes))
    terms = axis.parts
    if axis.kind == "product":
        outer, inner = terms
        cuts = sorted({0, *(end // inner.size for end in ends), *(-(-end // inner.size) for end in ends)})
        terms = [product(run, inner, why) for run in pieces(outer, _gaps(cuts), why)]
    found: list[list[Axis]] = [[] for _ in sizes]
    at = start = 0
    for term in terms:
        inside = sorted({end for end in ends if start < end < start + term.size})
        for run in pieces(term, _gaps([start, *inside, start + term.size]), why):
            while ends[at] <= start:
                at += 1
            found[at].append(run)
            start += run.size
    return [joined(runs) for runs in found]


def tie(a: Axis, b: Axis, why: Obstacle) -> None:
    """Make two axes hold the same channels. `why` is blamed for whatever that locks."""
    a, b = a.find(), b.find()
    if a is b:
        return
    if a.size != b.size or not a.size:
        a.lock(why)
        b.lock(why)
    elif b.kind == "atom":
        _become(b, a)
    elif a.kind == "atom":
        _become(a, b)
    elif "sum" in (a.kind, b.kind):
        a, b = (a, b) if a.kind == "sum" else (b, a)
        for part, run in zip(a.parts, pieces(b, [part.size for part in a.parts], why)):
            tie(part, run, why)
    else:
        fine, coarse = sorted((a, b), key=lambda axis: axis.parts[1].size)
        _tie_products(fine, coarse, why)


def _tie_products(fine: Axis, coarse: Axis, why: Obstacle) -> None:
    (many, short), (few, long) = fine.parts, coarse.parts
    if long.size % short.size == 0:
        between = Axis(long.size // short.size)
        tie(long, product(between, short, why), why)
        tie(many, product(few, between, why), why)
        return
    shared = Axis(gcd(short.size, long.size))
    for outer, inner in (fine.parts, coarse.parts):
        outer.lock(why)
        tie(inner, product(Axis(inner.size // shared.size, why), shared, why), why)


def _become(atom: Axis, other: Axis) -> None:
    atom.kind, atom.parts = "same", (other,)
    if atom.obstacle:
        other.lock(atom.obstacle)
    if atom.grouper:
        other.keep_even(atom.groups, atom.grouper)


def _gaps(points: Sequence[int]) -> list[int]:
    return [end - start for start, end in pairwise(points)]
