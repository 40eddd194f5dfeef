"""An estimate of the work of building a record's model. A short file can describe a great deal of code."""

import math
from typing import Any

from roundtrip import limits
from roundtrip.ir.encoding import Json

# In units of one value of a class spec, whose code takes some microseconds to write and compile.
_PER_MODULE = 4
_PER_CONSTRUCTOR = 200
_PER_CLASS = 100
# Following a class spec's paths in one more module is this many times quicker than writing its code.
_PATHS_RATIO = 32
# Values deeper than this in a class spec's JSON count again at each further level, as some passes see them.
_SHALLOW = 12


def least_file_size(record: Json) -> int:
    """The bytes, without the large weights, that a file needs for the work to be in proportion to it."""
    cost = _cost(record)
    return 0 if cost <= limits.FREE_RECORD_COST else math.ceil(cost / limits.RECORD_COST_PER_BYTE)


def _cost(record: Json) -> int:
    """An upper bound. A class spec gets a class for each base and each shape of the tree below it."""
    sizes = [_size(class_spec) for class_spec in record["blueprints"]]
    shapes: dict[Any, int] = {}
    shape_of: list[int] = []
    classes, constructors = set(), set()
    total = sum(sizes) // 4
    for entry in record["scopes"]:
        children = entry.get("children", {})
        below = tuple([(name, at and shape_of[at]) for name, at in children.items()])
        shape_of.append(shapes.setdefault((entry["layer"], below), len(shapes)))
        total += _PER_MODULE + len(children)
        if settings := entry.get("settings"):
            text = repr(settings)
            if children or (entry["layer"], text) not in constructors:
                constructors.add((entry["layer"], text))
                # Some make a layer or two for each item of a list, or for each of `num_layers`.
                repeats = 1 + len(entry.get("parameters", ())) // 4 + text.count(",") // 8
                total += _PER_CONSTRUCTOR * repeats * (entry["layer"] != "Fused")
        if "blueprint" in entry:
            size = sizes[entry["blueprint"]]
            total += size // _PATHS_RATIO
            key = (entry["blueprint"], shape_of[-1], repr(entry.get("reads")), *entry.get("constants", ()))
            if key not in classes:
                classes.add(key)
                total += _PER_CLASS + size
    return total


def _size(class_spec: Json) -> int:
    total, below, depth = 0, [class_spec], 0
    while below:
        depth += 1
        items = [item for part in below for item in (part.values() if type(part) is dict else part)]
        below = [item for item in items if type(item) in (list, dict)]
        # A path has a step for each few letters.
        letters = sum(len(item) for item in items if type(item) is str)
        total += (len(items) * 2 // 3 + letters // 6) * max(depth - _SHALLOW, 1)
    return total
