"""Following the results of a bare `squeeze()`, which have fewer axes wherever a dynamic size is 1."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import ALIAS, Step, Var
from roundtrip.tracer.shapes import SHAPE_RULES, arithmetic, common_layers
from roundtrip.tracer.symbolic_sizes import Specialisation

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer

_BY_ELEMENT = (
    arithmetic.elementwise,
    arithmetic.cast,
    common_layers.same,
    common_layers.itself,
    common_layers.linear,
)
# These take an axis, which the graph passes on as it is unless it counts from the end.
_ALONG_AN_AXIS = re.compile(r"\.(\w*softmax|normalize|cumsum|roll|flip|cat|stack|unsqueeze|sum|mean)$")
_SETS_RANK = re.compile(r"\.(view|reshape)$")


class Squeezed(dict[Var, frozenset[Any]]):
    """For each such result, and for what is computed from it: the sizes that may be squeezed away."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        # The sizes that must not be squeezed away, each with the reason to specialise it if it can be 1.
        self.needed: dict[Any, Specialisation] = {}

    def note(self, step: Step) -> None:
        is_bare = step.target.rstrip("_").endswith(".squeeze") and len(step.args) + len(step.kwargs) == 1
        if not (self or is_bare) or getattr(step.result, "shape", ()) is None:
            return
        given = leaves((step.args, step.kwargs), Var)
        sizes = frozenset().union(*(self.get(value, ()) for value in given))
        if is_bare:
            sizes |= {dim for dim in given[0].shape or () if self.tracer.sizes.axes_of(dim)}
        elif not sizes or _SETS_RANK.search(step.target):
            return
        elif not _takes_any_rank(step):
            for value in given:
                self.needs_rank(value)
        self.update({value: sizes for value in leaves(step.result, Var) if sizes and value.shape})

    def needs_rank(self, value: Var) -> None:
        for dim in self.get(value, ()):
            reason = f"{self.tracer.where()} depends on how many axes a `squeeze()` leaves"
            self.needed.setdefault(dim, Specialisation(reason))


def _takes_any_rank(step: Step) -> bool:
    if _ALONG_AN_AXIS.search(step.target):
        return "softmax" in step.target or all(axis >= 0 for axis in leaves((step.args, step.kwargs), int))
    rule = SHAPE_RULES.get(step.target) or SHAPE_RULES.get(step.target.removesuffix("_"))
    return step.target == ALIAS or (rule in _BY_ELEMENT and "tri" not in step.target)
