"""Simplifying a picture: each formula becomes one box, and so does each run of repeated modules."""

from collections import defaultdict
from typing import Any

from roundtrip.api.picture.boxes import Box, operations_title


def simplify(boxes: list[Box]) -> list[Box]:
    boxes = _fold_repeats(_merge_operations(boxes))
    readers = _readers(boxes)
    # Leave out the parameters that no box reads, such as those that carry only sizes.
    return [box for box in boxes if readers[box] or box.name or box.sources or box.kind != "value"]


def _readers(boxes: list[Box]) -> dict[Box, list[Box]]:
    readers = defaultdict(list)
    for box in boxes:
        for source in box.sources:
            readers[source].append(box)
    return readers


def _merge_operations(boxes: list[Box]) -> list[Box]:
    """An operation joins the one that all its results end up in, so that a formula is one box."""
    readers = _readers(boxes)
    homes: dict[Box, Box] = {}
    for box in reversed(boxes):
        targets = {homes[reader] for reader in readers[box]}
        joins = box.kind == "operation" and [target.kind for target in targets] == ["operation"]
        homes[box] = targets.pop() if joins else box
    members = defaultdict(list)
    for box in boxes:
        members[homes[box]].append(box)
    for home, group in members.items():
        sources = (source for box in group for source in box.sources if homes[source] is not home)
        home.sources = list(dict.fromkeys(sources))
        if home.kind == "operation":
            home.title = operations_title([box.title for box in group])
    return [box for box in boxes if homes[box] is box]


def _fold_repeats(boxes: list[Box]) -> list[Box]:
    """A chain of modules that look alike becomes its first one, with a count."""
    readers = _readers(boxes)
    firsts: dict[Box, Box] = {}
    last_names: dict[Box, str] = {}
    for box in boxes:
        previous = next((source for source in box.sources if readers[source] == [box]), None)
        box.sources = [firsts[source] for source in box.sources]
        firsts[box] = box
        if previous and box.name and box.kind != "value":
            first = firsts[previous]
            if set(box.sources) <= {first, *first.sources} and _appearance(first) == _appearance(box):
                firsts[box], last_names[first] = first, box.name
                first.repeats += 1
    for box, name in last_names.items():
        box.name = box.name if name == box.name else f"{box.name} … {name}"
    return [box for box in boxes if firsts[box] is box]


def _appearance(box: Box) -> Any:
    places = {inner: place for place, inner in enumerate(box.inside)}
    inside = [(b.name, b.repeats, _appearance(b), [places[x] for x in b.sources]) for b in box.inside]
    return box.kind, box.title, box.detail, box.activation, inside
