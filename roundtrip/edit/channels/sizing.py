"""Choosing sizes for the atoms, so that an axis made of them gets the size that was asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from roundtrip.edit.channels.axes import Axis, Obstacle
from roundtrip.edit.channels.ties import Ties

# A factor is too coarse to prune if the closest share of it misses the ratio by more than this.
_COARSE = 0.1


class Sizing:
    def __init__(self, ties: Ties) -> None:
        self._conditions: dict[Axis, list[tuple[Axis, Callable[[int], bool], Obstacle]]] = defaultdict(list)
        for condition in ties.conditions:
            for atom in condition[0].atoms():
                self._conditions[atom].append(condition)
        # The atoms that `thin` has dealt with, and whether it chose them.
        self._thinned = {atom: False for axis in ties.choices for atom in axis.atoms()}

    def reach(self, axis: Axis, size: int) -> bool:
        """Set the wanted sizes if they can be. Of heads and their width, the number of heads goes first."""
        return any(self._attempt(axis, size, side) for side in (0, 1))

    def nearest(self, axis: Axis, size: int) -> list[int]:
        """The closest sizes on either side that could be reached."""
        before = {atom: atom.wanted for atom in axis.atoms()}
        found = []
        for sizes in (range(size - 1, 0, -1), range(size + 1, size + axis.size + 1)):
            found += next(([other] for other in sizes if self.reach(axis, other)), [])
            for atom, wanted in before.items():
                atom.wanted = wanted
        return [other for other in found if other != axis.size] or found

    def obstacle(self, axis: Axis, size: int) -> Obstacle:
        """What keeps an axis from a size."""
        atoms = list(axis.atoms())
        if axis.is_locked:
            return atoms[0].obstacle or Obstacle(None)
        for part in _composites(axis):
            if part.kind == "product" and part.obstacle:
                sizes = " x ".join(str(factor.size) for factor in part.parts)
                step, reason = part.obstacle.step, part.obstacle.reason
                return Obstacle(step, reason or f"treats that axis as {sizes}")
        conditions = [condition for atom in atoms for condition in self._conditions[atom]]
        found = [
            *(why for other, holds, why in conditions if other.find() is axis.find() and not holds(size)),
            *(atom.grouper or atom.obstacle for atom in atoms),
            *(why for _, _, why in conditions),
        ]
        return next(filter(None, found), Obstacle(None, "has the same channels several times on that axis"))

    def allows(self, atom: Axis) -> bool:
        fits = atom.wanted > 0 and atom.wanted % atom.groups == 0
        return fits and all(holds(axis.new_size()) for axis, holds, _ in self._conditions[atom])

    def thin(self, axis: Axis, ratio: float) -> None:
        """Want about this share fewer channels, unless its parts have been thinned already."""
        for atom in self._choose(axis, ratio):
            if atom not in self._thinned:
                self._thinned[atom] = True
                for size in _outwards(atom.size * (1 - ratio), atom.size):
                    atom.wanted = size
                    if self.allows(atom):
                        break
        for atom in axis.atoms():
            self._thinned.setdefault(atom, False)

    def _choose(self, axis: Axis, ratio: float) -> list[Axis]:
        axis = axis.find()
        if axis.kind == "atom":
            return [axis] if not axis.obstacle and self._thinned.get(axis, True) else []
        sides = [self._choose(part, ratio) for part in axis.parts]
        if axis.kind == "sum":
            return [atom for side in sides for atom in side]

        def cost(side: list[Axis]) -> tuple[bool, bool]:
            misses = (abs(round(atom.size * ratio) / atom.size - ratio) for atom in side)
            return not any(atom in self._thinned for atom in side), max(misses) > _COARSE

        return min(filter(None, sides), key=cost, default=[])

    def _attempt(self, axis: Axis, size: int, side: int) -> bool:
        before = {atom: atom.wanted for atom in _resizable(axis, side)}
        start = axis.new_size()
        # By how much the axis grows with each step of an atom.
        strides = {}
        for atom in before:
            atom.wanted += atom.groups
            strides[atom] = axis.new_size() - start
            atom.wanted -= atom.groups
        movable = sum(stride * atom.wanted // atom.groups for atom, stride in strides.items())
        left = size - start
        for atom, stride in strides.items():
            steps = int((size - start) * (atom.wanted // atom.groups) / movable)
            atom.wanted += steps * atom.groups
            left -= steps * stride
        for atom, stride in sorted(strides.items(), key=lambda pair: (-pair[1], -pair[0].wanted)):
            steps = max(int(left / stride), 1 - atom.wanted // atom.groups)
            atom.wanted += steps * atom.groups
            left -= steps * stride
        if axis.new_size() == size and all(map(self.allows, before)):
            return True
        for atom, wanted in before.items():
            atom.wanted = wanted
        return False


def _resizable(axis: Axis, side: int) -> list[Axis]:
    """The atoms to change: those of one factor in each product."""
    axis = axis.find()
    if axis.kind == "atom":
        return [] if axis.obstacle else [axis]
    found = [_resizable(part, side) for part in axis.parts]
    return [atom for part in found for atom in part] if axis.kind == "sum" else found[side] or found[1 - side]


def _composites(axis: Axis) -> Iterator[Axis]:
    if (axis := axis.find()).parts:
        yield axis
        for part in axis.parts:
            yield from _composites(part)


def _outwards(goal: float, limit: int) -> Iterator[int]:
    """The sizes from 1 to the limit, by their distance from the goal."""
    yield max(round(goal), 1)
    yield from sorted(range(1, limit + 1), key=lambda size: abs(size - goal))
