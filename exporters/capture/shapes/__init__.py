"""The result shapes of the commonest calls. A fake kernel takes up to 100 ms on free sizes; these do not.

A rule returns None where it is not sure, and the fake kernel decides.
"""

from roundtrip.exporters.capture.shapes import arithmetic, common, layers, uncommon, views
from roundtrip.exporters.capture.shapes.indexing import sliced_first
from roundtrip.exporters.capture.shapes.rules import SHAPE_RULES, KernelError, Meta, Named, Shaper

__all__ = [
    "SHAPE_RULES",
    "KernelError",
    "Meta",
    "Named",
    "Shaper",
    "arithmetic",
    "common",
    "layers",
    "sliced_first",
    "uncommon",
    "views",
]
