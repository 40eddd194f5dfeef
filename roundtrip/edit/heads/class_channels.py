"""Which of a head's channels are classes, and which of a detector's heads score them."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod

from roundtrip.edit.channels.axes import Axis, Obstacle, pieces
from roundtrip.edit.channels.ties import LayerAxes
from roundtrip.edit.channels.uses import Uses, atoms_of
from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import function_of, tensors_of

# The entries of a box.
_BOX = 4


@dataclass(eq=False)
class Head:
    """A last layer. Its channels are one prediction's `entries`, once for each entry of the `others`."""

    layer: LayerAxes
    entries: Axis
    others: list[Axis]
    # Whether one of the others could be the entries just as well.
    is_ambiguous: bool

    @property
    def name(self) -> str:
        return self.layer.path or self.layer.weight.name

    @property
    def runs(self) -> list[Axis]:
        return _terms(self.entries)

    @property
    def key(self) -> frozenset[Axis]:
        """Equal for heads whose entries are joined or summed, as a detector's levels are."""
        return frozenset(self.entries.atoms())

    @property
    def anchors(self) -> int:
        return prod(axis.size for axis in self.others)

    @property
    def level(self) -> tuple[object, ...] | None:
        """The size of a convolution's map."""
        step = self.layer.step
        return step.result.shape[2:] if function_of(step).startswith("conv") else None


class HeadReader:
    """Reads the meaning of channels from their use. `counts` are the numbers of classes in the metadata."""

    def __init__(self, uses: Uses, counts: Collection[int]) -> None:
        self.uses, self.counts = uses, counts

    def head(self, layer: LayerAxes) -> Head:
        entries, others, is_ambiguous = layer.output.find(), [], False
        while entries.kind == "product":
            outer, inner = (part.find() for part in entries.parts)
            tests = (self._stands_alone, self._is_softmaxed, self._is_chosen_from, _is_cut, _is_movable)
            verdicts = [test(inner) for test in tests if test(inner) != test(outer)]
            entries, other = (inner, outer) if all(verdicts[:1]) else (outer, inner)
            others.append(other)
            is_ambiguous |= not verdicts
        return Head(layer, entries, others, is_ambiguous)

    def of_detector(self, heads: list[Head]) -> list[Head]:
        """Those that score classes, on every level. None do if this is no detector, or if it is unclear."""
        if any(head.level is None for head in heads if not self._is_distribution(head)):
            return []
        if fused := [head for head in heads if self._behind_box(head)]:
            return fused if _is_one_kind(fused) else []
        if not (boxes := self._boxes(heads)):
            return []
        rest = [head for head in heads if head not in boxes and not self._is_distribution(head)]
        anchors = {(head.level, head.anchors) for head in boxes if not self._is_distribution(head)}
        # One entry for each anchor is an objectness or a centre-ness.
        rest = [head for head in rest if not self._is_single(head, boxes)]
        scored = [head for head in rest if all(map(self._is_scored, head.runs))]
        counted = [head for head in scored or rest if head.entries.size in self.counts]
        found = counted or [head for head in scored or rest if head.entries.size > 1]
        if not found and all(head.entries.size == 1 for head in rest):
            found = rest
        if {head.entries.size for head in found} == {1} and not _is_one_kind(found):
            found = self._last_in_output(found)
        if anchors and anchors != {(head.level, head.anchors) for head in found}:
            return []
        return found if _is_one_kind(found) else []

    def classes(self, head: Head, heads: list[Head], given: range | None) -> Axis:
        """The part of a head's channels that has one entry for each class."""
        if given is not None:
            return _part(head, given)
        runs = list(dict.fromkeys(head.runs))
        found = self._among(head, runs) if runs[1:] else self._whole(head, heads)
        if found is not None and found.find().kind == "atom" and not self._is_pooled(found):
            return found
        size, sizes = head.entries.size, [run.size for run in head.runs]
        layout = " x ".join(map(str, [*(axis.size for axis in head.others), sizes if sizes[1:] else size]))
        examples = [f"`classes=range({size})` if all are"]
        if size > _BOX + 1:
            examples.append(f"`classes=range({_BOX + 1}, {size})` behind a box and an objectness")
        raise Refused(
            f"`{head.name}` has channels laid out as {layout}, and nothing tells which are classes",
            f"Say which of the {size}: {', or '.join(examples)}.",
        )

    def _whole(self, head: Head, heads: list[Head]) -> Axis | None:
        entries = head.runs[0]
        shuffled = all(_is_shuffled(axis) for axis in head.others)
        # A map with several predictions in each cell is a detector's, which may leave decoding to its caller.
        is_dense = head.level is not None and not shuffled and self._is_returned(head.others)
        has_boxes = bool(boxes := [h for h in heads if h.entries.size == _BOX and h.key != head.key])
        if head.level and self._is_single(head, boxes) and not self._stands_alone(entries):
            raise Refused(
                f"`{head.name}` has one score for each anchor, and so no axis of classes",
                "Cut the model before it with `cut`, and `append` a new head.",
            )
        ends = (*self.uses.outputs, *self.uses.softmaxed, *self.uses.picked)
        if head.runs[1:] and any(list(axis.atoms()).count(entries) > 1 for axis in ends):
            return None
        if entries.size in self.counts or (self._is_chosen_from(entries) and not head.is_ambiguous):
            return entries
        if is_dense and not has_boxes and entries.size - _BOX - 1 in self.counts:
            return _after(entries, _BOX + 1)
        return None if not has_boxes and (is_dense or head.is_ambiguous) else entries

    def _among(self, head: Head, runs: list[Axis]) -> Axis | None:
        whole = set(head.key)
        apart = [axis for axis in self.uses.computed if not whole <= set(axis.atoms())]
        used = atoms_of([*apart, *self.uses.outputs])
        # What is sliced off and dropped is a background class, or padding.
        if len(live := [run for run in runs if used.intersection(run.atoms())]) == 1:
            return live[0]
        rest = self._behind_box(head)
        chosen = [run for run in rest or live if self._is_chosen_from(run)]
        if len(chosen) == 1:
            return chosen[0]
        if not rest:
            scored = [run for run in live if self._is_scored(run)]
            found = [run for run in scored or live if run.size in self.counts] or scored
            # A lone score beside other entries is a confidence.
            return found[0] if len(found) == 1 and found[0].size > 1 else None
        first, rest = rest[0], [run for run in rest if self._is_scored(run)] or rest
        if first.size == 1 and len(behind := [run for run in rest if run is not first]) == 1:
            return behind[0]
        if rest[1:]:
            return None
        [run] = rest
        if run.size in self.counts:
            return run
        # Since YOLOv2, an anchor's centre, which is squashed, and size are followed by its objectness.
        is_decoded = head.runs[0].size < _BOX or self._is_scored(head.runs[0])
        is_yolo = run is first and is_decoded and self._has_anchors(head)
        return _after(run, 1) if run.size > 1 and (is_yolo or run.size - 1 in self.counts) else None

    def _behind_box(self, head: Head) -> list[Axis]:
        """The runs that follow a box, if the entries begin with one."""
        ends = list(accumulate(run.size for run in head.runs))
        if _BOX not in ends or self._is_chosen_from(head.runs[0]):
            return []
        return head.runs[ends.index(_BOX) + 1 :]

    def _boxes(self, heads: list[Head]) -> list[Head]:
        """The heads that give boxes, if the model decodes them or has several levels."""
        if found := [h for h in map(self.head, self.uses.ties.layers) if self._is_distribution(h)]:
            return found
        fours = [head for head in heads if head.entries.size == _BOX]
        fours = [head for head in fours if not self._is_single(head, fours)]
        decoded = [head for head in fours if head.runs[1:]]
        found = decoded or [head for head in fours if not self._is_scored(head.entries)] or fours
        is_dense = decoded or len({head.level for head in found}) > 1
        return found if is_dense and _is_one_kind(found) else []

    def _is_single(self, head: Head, boxes: list[Head]) -> bool:
        """Whether its channels are the anchors of these boxes, with one entry for each."""
        shape = (head.level, head.entries.size)
        anchored = [box for box in boxes if box.others and not self._is_distribution(box)]
        return not head.others and any((box.level, box.anchors) == shape for box in anchored)

    def _is_distribution(self, head: Head) -> bool:
        """Whether it gives each side of a box as a softmax over bins, or takes the mean of those."""
        output, ties = head.layer.output.find(), self.uses.ties
        if output.kind == "product":
            bins = output.parts[1] if output.parts[0].size == _BOX else None
        else:
            read = [axis for axis in ties[head.layer.weight] if ties.roles.get(axis) == "reads"]
            bins = read[0] if read and output.size == 1 else None
        if bins is None or not any(axis.find() is bins.find() for axis in self.uses.softmaxed):
            return False
        return atoms_of([bins]).isdisjoint(atoms_of([*self.uses.outputs, *self.uses.picked]))

    def _last_in_output(self, heads: list[Head]) -> list[Head]:
        """A single class comes after the objectness."""
        entries = {head.entries for head in heads}
        for axis in self.uses.outputs if len(entries) == 2 else ():
            if entries <= set(terms := _terms(axis)):
                return [head for head in heads if head.entries is max(entries, key=terms.index)]
        return []

    def _has_anchors(self, head: Head) -> bool:
        """A single anchor has an axis of its own too, beside the batch, the map's two and the entries."""
        ties = self.uses.ties
        values = (x for step in self.uses.steps for x in tensors_of(step.result) if len(x.shape or ()) == 5)
        return head.anchors > 1 or any(set(axis.atoms()) == head.key for x in values for axis in ties[x])

    def _stands_alone(self, axis: Axis) -> bool:
        """Whether an output has these channels other than flattened with positions."""
        plain = [own for own in self.uses.outputs if all(term.kind == "atom" for term in _terms(own))]
        return not atoms_of(plain).isdisjoint(axis.atoms())

    def _is_pooled(self, axis: Axis) -> bool:
        """Whether its entries are merged before anything tells them apart, as a class's sub-centres are."""
        uses = self.uses
        if axis.is_locked or (axis.size > 1 and self._is_scored(axis)):
            return False
        return axis.find() not in atoms_of([*uses.outputs, *uses.ranked, *uses.features])

    def _is_returned(self, axes: Sequence[Axis]) -> bool:
        return not atoms_of(self.uses.outputs).isdisjoint(atoms_of(axes))

    def _is_softmaxed(self, axis: Axis) -> bool:
        return any(atoms_of([other]) == atoms_of([axis]) for other in self.uses.softmaxed)

    def _is_chosen_from(self, axis: Axis) -> bool:
        """Whether its entries are alternatives, and the only ones."""
        return self._is_softmaxed(axis) or any(atoms_of([x]) == atoms_of([axis]) for x in self.uses.picked)

    def _is_scored(self, axis: Axis) -> bool:
        return atoms_of([axis]) <= atoms_of([*self.uses.softmaxed, *self.uses.squashed])


def _terms(axis: Axis) -> list[Axis]:
    """The runs that are concatenated in an axis."""
    axis = axis.find()
    return [term for part in axis.parts for term in _terms(part)] if axis.kind == "sum" else [axis]


def _is_cut(axis: Axis) -> bool:
    return axis.kind == "sum"


def _is_movable(axis: Axis) -> bool:
    return not axis.is_locked


def _is_shuffled(axis: Axis) -> bool:
    step = axis.obstacle.step if axis.obstacle else None
    return step is not None and function_of(step) == "pixel_shuffle"


def _is_one_kind(heads: list[Head]) -> bool:
    """Whether they are the levels of one head: alike, and one for each size of map."""
    levels = Counter(level for level, _ in {(head.level, head.key) for head in heads})
    return len({head.entries.size for head in heads}) == 1 and max(levels.values()) == 1


def _after(axis: Axis, count: int) -> Axis:
    return pieces(axis, [count, axis.size - count], Obstacle(None))[1]


def _part(head: Head, given: range) -> Axis:
    if type(given) is not range or given.step != 1 or not 0 <= given.start < given.stop:
        raise Refused(f"`classes` is {given!r:.60}", "Give a range of entries, such as `range(5, 85)`.")
    axes = [axis for axis in (head.entries, *head.others, head.layer.output) if axis.size >= given.stop]
    if not axes:
        size = head.entries.size
        raise Refused(f"`{head.name}` has {size} entries for each prediction", "Give `classes` among those.")
    axis = next((axis for axis in axes if axis.size == given.stop and not head.runs[1:]), axes[0])
    return pieces(axis, [given.start, len(given), axis.size - given.stop], Obstacle(None))[1]
