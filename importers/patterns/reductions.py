"""Reductions that are broadcast against their input again, as in norms and a spelt-out softmax."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from roundtrip.importers.frontend.queries import dims, same_dims
from roundtrip.importers.operators.reductions import maximum, minimum
from roundtrip.importers.patterns.formula import Behind, Found, Operator, Term, Wrapper, op
from roundtrip.importers.patterns.registry import Rule, Seen, recognises, require
from roundtrip.nn.functional import precise_log_softmax
from roundtrip.onnx.graph import Node, Value


def reduced(operator: str, x: Term, the: Any) -> Term:
    return Operator(operator, (x,), {"axes": the.axes, "keepdims": the.kept, "noop_with_empty_axes": ...})


def mean(x: Term, the: Any) -> Term:
    """A mean over `the.axes`, or a sum times `the.share`."""
    share: Term = the.share
    pooled = _Pooled(op.GlobalAveragePool(x))
    return reduced("ReduceMean", x, the) | share * reduced("ReduceSum", x, the) | pooled


class _Pooled(Wrapper):
    """A global pooling, as the reduction that it is. tf2onnx writes one wherever it can."""

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        axes = tuple(range(2, len(dims(value)))) if value else ()
        for further in self.inner.match(value, found) if axes else ():
            for over in further.bind("axes", axes):
                yield from over.bind("kept", 1)


def restored(result: Term) -> Term:
    """A reduction's result, perhaps behind nodes that put its axes back. `require_restored` checks them."""
    return Behind(result, _keeps_elements)


def _keeps_elements(node: Node) -> bool:
    if node.op_type != "Expand" or (source := node.inputs[0]) is None:
        return node.op_type in ("Reshape", "Unsqueeze")
    maker = source.producer
    to_own_shape = maker and maker.op_type == "Reshape" and maker.inputs[1] is node.inputs[1]
    return bool(to_own_shape) or same_dims(dims(source), dims(node.outputs[0]))


def require_restored(x: Value, axes: Any, kept: int, *results: Value) -> None:
    require(type(axes) is tuple and axes, "no axes are given")
    rank = len(dims(x))
    wanted = [1 if axis in axes or axis - rank in axes else dim for axis, dim in enumerate(dims(x))]
    for result in results:
        while (node := result.producer) and node.op_type == "Expand" and (source := node.inputs[0]):
            result = source
        if not (kept and node and not _keeps_elements(node)):
            # The number of elements has not changed, so one size follows from the others.
            unsure = [(a, b) for a, b in zip(wanted, dims(result)) if a is None or a != b]
            require(rank and len(dims(result)) == rank and len(unsure) <= 1, "the axes do not come back")


def _keeping_nan(extreme: Term, x: Term, the: Any) -> Term:
    """A maximum or minimum as `save` writes it, since a runtime's may skip NaN."""
    return op.Min(extreme, reduced("ReduceSum", op.Abs(x), the))


def _shifted(x: Term, the: Any) -> tuple[Term, Term]:
    """The input less its maximum, and the sum of its exponentials."""
    highest = reduced("ReduceMax", x, the)
    peak = highest | op.Max(highest, -math.inf) | _keeping_nan(highest, x, the)
    shifted = x - restored(peak).named(the.peak)
    return shifted, restored(reduced("ReduceSum", op.Exp(shifted), the)).named(the.total)


def _either_softmax(x: Term, the: Any) -> Term:
    shifted, total = _shifted(x, the)
    return op.Exp(shifted) / total | shifted - op.Log(total).named(the.logarithm)


@recognises(_either_softmax)
def softmax(x: Value, axes: Any, kept: int, peak: Seen, total: Seen, logarithm: Seen | None) -> Rule:
    require_restored(x, axes, kept, peak, total)
    require(len(axes) == 1, "it is over several axes")
    return lambda x: precise_log_softmax(x, axes[0]) if logarithm else torch.softmax(x, axes[0])


def _either_extreme(x: Term, the: Any) -> Term:
    return _keeping_nan(
        reduced("ReduceMax", x, the).named(the.highest) | reduced("ReduceMin", x, the), x, the
    )


@recognises(_either_extreme)
def extreme(x: Value, axes: Any, kept: int, highest: Seen | None) -> Rule:
    require(x.is_float and type(axes) is tuple and axes, "it is not of floats along given axes")
    return lambda x: (maximum if highest else minimum)(x, list(axes), bool(kept))


def _arg_extreme(x: Term, the: Any) -> Term:
    best = Operator("TopK", (op.Neg(x).named(the.negated) | x,), {"K": (1,), "axis": the.axis})
    return op.Squeeze(best[1], axes=the.axes)


@recognises(_arg_extreme)
def arg_extreme(x: Value, axis: int, axes: Any, negated: Seen | None) -> Rule:
    require(x.is_float and axes == (axis,), "it is not of floats, or another axis is dropped")
    return lambda x: (torch.argmin if negated else torch.argmax)(x, axis)
