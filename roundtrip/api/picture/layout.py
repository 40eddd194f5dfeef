"""Placing a module's boxes in rows, so that data flows down and no line crosses a box."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean

from roundtrip.api.picture.boxes import Box

ROW_GAP, COLUMN_GAP = 20, 14
_SWEEPS = 4


@dataclass(eq=False)
class Slot:
    """Room in a row, for a box or for a line that passes by. `x` is its centre."""

    width: float = 0
    height: float = 0
    box: Box | None = None
    x: float = 0
    top: float = 0
    above: list[Slot] = field(default_factory=list)
    below: list[Slot] = field(default_factory=list)


@dataclass
class Layout:
    rows: list[list[Slot]]
    width: float
    height: float


def lay_out(boxes: Sequence[Box], sizes: Mapping[Box, tuple[float, float]]) -> Layout:
    rows = _rows(boxes, sizes)
    for row in rows:
        _spread(row, [0.0] * len(row))
    for _ in range(_SWEEPS):
        for row in reversed(rows):
            _pull(row, [slot.below for slot in row])
        for row in rows:
            _pull(row, [slot.above for slot in row])
    left = min(row[0].x - row[0].width / 2 for row in rows)
    top = 0.0
    for row in rows:
        for slot in row:
            slot.x, slot.top = slot.x - left, top
        top += max(slot.height for slot in row) + ROW_GAP
    width = max(row[-1].x + row[-1].width / 2 for row in rows)
    # The lines outside a module meet it in the middle.
    for row in (rows[0], rows[-1]):
        if len(row) == 1 and row[0].box and row[0].box.kind == "port":
            row[0].x = width / 2
    return Layout(rows, width, top - ROW_GAP)


def _depths(boxes: Sequence[Box]) -> dict[Box, int]:
    depths: dict[Box, int] = {}
    for box in boxes:
        depths[box] = max((depths[source] + 1 for source in box.sources), default=0)
    # A box that reads nothing stands just above its first reader.
    first_readers: dict[Box, int] = {}
    for box in boxes:
        for source in box.sources:
            first_readers[source] = min(depths[box], first_readers.get(source, depths[box]))
    for box, depth in first_readers.items():
        if not box.sources and box.kind != "port":
            depths[box] = depth - 1
    if boxes[-1].kind == "port" and len(boxes) > 1:
        depths[boxes[-1]] = max(depths[box] for box in boxes[:-1]) + 1
    return depths


def _rows(boxes: Sequence[Box], sizes: Mapping[Box, tuple[float, float]]) -> list[list[Slot]]:
    depths = _depths(boxes)
    rows: list[list[Slot]] = [[] for _ in range(max(depths.values()) + 1)]
    # A box's slot, then those of the one line that carries its result down to all its readers.
    lanes = {box: [Slot(*sizes[box], box)] for box in boxes}
    for box in boxes:
        rows[depths[box]].append(lanes[box][0])
        for source in box.sources:
            lane, distance = lanes[source], depths[box] - depths[source]
            while len(lane) < distance:
                lane.append(Slot())
                rows[depths[source] + len(lane) - 1].append(lane[-1])
                _join(lane[-2], lane[-1])
            _join(lane[distance - 1], lanes[box][0])
    return [row for row in rows if row]


def _join(upper: Slot, lower: Slot) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _pull(row: list[Slot], neighbours: list[list[Slot]]) -> None:
    """Move each slot towards its neighbours of its own sort, which keeps chains and lines straight."""
    targets = {}
    for slot, others in zip(row, neighbours):
        alike = [other for other in others if (other.box is None) == (slot.box is None)] or others
        targets[slot] = fmean(other.x for other in alike) if alike else slot.x
    row.sort(key=targets.__getitem__)
    _spread(row, [targets[slot] for slot in row])


def _spread(row: list[Slot], targets: list[float]) -> None:
    """The positions nearest to the targets at which nothing overlaps, by pooling adjacent violators."""
    steps = [(left.width + right.width) / 2 + COLUMN_GAP for left, right in pairwise(row)]
    offsets = [0.0, *accumulate(steps)]
    pools: list[tuple[float, float, int]] = []
    for slot, target, offset in zip(row, targets, offsets):
        # Lines give way to boxes.
        mean, weight, count = target - offset, 1.0 if slot.box else 1e-6, 1
        while pools and pools[-1][0] > mean:
            other_mean, other_weight, other_count = pools.pop()
            mean = (mean * weight + other_mean * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        pools.append((mean, weight, count))
    starts = [mean for mean, _, count in pools for _ in range(count)]
    for slot, start, offset in zip(row, starts, offsets):
        slot.x = start + offset
