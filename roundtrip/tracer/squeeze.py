"""Following the results of `squeeze`, which have fewer axes wherever a dynamic size is 1."""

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
_LOSS_BY_ELEMENT = re.compile(r"F\.((mse|l1|smooth_l1|huber)_loss|binary_cross_entropy(_with_logits)?)$")
_SETS_RANK = re.compile(r"\.(view|reshape)$")


class Squeezed(dict[Var, frozenset[Any]]):
    """For each such result, and for what is computed from it: the sizes that may be squeezed away."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        # The sizes that must not be squeezed away, each with the reason to specialise it if it can be 1.
        self.needed: dict[Any, Specialisation] = {}
        # The sizes of the axes that a `squeeze` names. The axes around those move, so fewer calls can follow.
        self._named: set[Any] = set()

    def note(self, step: Step) -> None:
        is_squeeze = step.target.rstrip("_").endswith(".squeeze")
        is_bare = is_squeeze and len(step.args) + len(step.kwargs) == 1
        if not (self or is_squeeze) or getattr(step.result, "shape", ()) is None:
            return
        given = leaves((step.args, step.kwargs), Var)
        sizes = frozenset().union(*(self.get(value, ()) for value in given))
        if is_bare:
            sizes |= {dim for dim in given[0].shape or () if self.tracer.sizes.axes_of(dim)}
        elif _SETS_RANK.search(step.target):
            return
        elif sizes and not self._takes_any_rank(step, given, sizes):
            for value in given:
                self.needs_rank(value)
        if is_squeeze and not is_bare:
            sizes |= self._note_named(given[0], leaves((step.args, step.kwargs), int))
        self.update({value: sizes for value in leaves(step.result, Var) if sizes and value.shape})

    def needs_rank(self, value: Var) -> None:
        for dim in self.get(value, ()):
            reason = f"{self.tracer.where()} depends on how many axes a `squeeze()` leaves"
            self.needed.setdefault(dim, Specialisation(reason))

    def _note_named(self, x: Var, axes: list[int]) -> set[Any]:
        sizes = self.tracer.sizes
        dims = {sizes.simplify(x.shape[axis]) for axis in axes if x.shape}
        named = {dim for dim in dims if dim in sizes.axes() and sizes.hint(dim) != 1}
        self._named |= named
        return named

    def _takes_any_rank(self, step: Step, given: list[Var], sizes: frozenset[Any]) -> bool:
        rule = SHAPE_RULES.get(step.target) or SHAPE_RULES.get(step.target.removesuffix("_"))
        is_named = not self._named.isdisjoint(sizes)
        if _ALONG_AN_AXIS.search(step.target):
            axes = leaves((step.args, step.kwargs), int)
            return "softmax" in step.target or all(axis >= 0 and not is_named for axis in axes)
        if is_named and rule is not common_layers.linear and sum(bool(x.shape) for x in given) > 1:
            return False
        by_element = rule in _BY_ELEMENT and "tri" not in step.target
        return step.target == ALIAS or by_element or _LOSS_BY_ELEMENT.match(step.target) is not None
