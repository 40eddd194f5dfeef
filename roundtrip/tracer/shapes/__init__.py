"""The result shapes of the commonest calls. A fake kernel takes up to 100 ms on symbolic sizes; these do not.

A rule returns None where it is not sure, and the fake kernel decides.
"""

from roundtrip.tracer.shapes import arithmetic, common_layers, other_calls, other_layers, views  # noqa: F401
from roundtrip.tracer.shapes.indexing import sliced_first
from roundtrip.tracer.shapes.registry import SHAPE_RULES, KernelError, Meta, NamedResults, Shaper

__all__ = ["SHAPE_RULES", "KernelError", "Meta", "NamedResults", "Shaper", "sliced_first"]
