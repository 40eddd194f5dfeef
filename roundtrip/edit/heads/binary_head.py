"""Giving a softmax to a head whose one logit stands for two classes, so that it can have more."""

from dataclasses import replace

from torch import nn

from roundtrip.edit.channels.axes import Axis
from roundtrip.edit.channels.ties import Ties
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import function_of, unaliased
from roundtrip.edit.insert_and_replace import swap
from roundtrip.ir.tape import ALIAS, Step, Var, steps_in


def use_softmax(draft: Draft, ties: Ties, axis: Axis, keeps_classes: bool) -> bool:
    """Turn `cat([1 - p, p])`, where `p` is the sigmoid of this axis, into a softmax over the axis."""
    steps = steps_in(*draft.roots) if axis.size == 1 else ()
    found = {step: p for step in steps if (p := _joined_probability(step, ties, axis))}
    if found and keeps_classes:
        raise Refused("The head has one logit for its two classes", "Leave `keep` out.")
    modules: dict[nn.Module, nn.Module] = {}
    for step, p in found.items():
        assert p.step is not None
        dim = [own.find() for own in ties[p]].index(axis.find())
        if type(module := draft.captured.modules[p.step.path]) is nn.Sigmoid:
            modules[module] = nn.Softmax(dim)
        else:
            p.step.target, p.step.args, p.step.kwargs = "torch.softmax", (p.step.args[0], dim), {}
        step.target, step.args, step.kwargs = ALIAS, (step.args[0][1],), {}
        draft.is_rewritten = True
    if modules:
        swap(draft, modules)
    if found:
        # An output that is a map has one key, until the new classes get theirs.
        outputs = (replace(x, keys=x.keys[1:]) if len(x.keys) == 2 else x for x in draft.interface.outputs)
        draft.interface = replace(draft.interface, outputs=tuple(outputs))
    return bool(found)


def _joined_probability(step: Step, ties: Ties, axis: Axis) -> Var | None:
    if function_of(step) not in ("cat", "concat") or not step.args or len(step.args[0]) != 2:
        return None
    rest, p = map(unaliased, step.args[0])
    if not (rest.step and p.step and function_of(p.step) == "sigmoid"):
        return None
    operands = {"sub": (1, p), "rsub": (p, 1)}.get(function_of(rest.step))
    is_along = any(own.find() is axis.find() and size == 2 for own, size in zip(ties[p], step.result.shape))
    return p if is_along and tuple(map(unaliased, rest.step.args)) == operands else None
