"""Numbers and tables behind a head that come from its number of classes. Each is rebuilt, or refused."""

from functools import partial
from math import isclose, log, log2
from typing import Any

import torch
from torch import Tensor, nn

from roundtrip.edit.channels import Change
from roundtrip.edit.channels.axes import NEW, Axis
from roundtrip.edit.channels.tensor_rules import elementwise
from roundtrip.edit.channels.ties import RULES, WeightAxes
from roundtrip.edit.channels.uses import atoms_of
from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import function_of, operands_of, tensors_of, unaliased
from roundtrip.ir.tape import Step, Var

_DIVISIONS = frozenset({"div", "truediv", "true_divide", "floordiv", "floor_divide"})
_REMAINDERS = frozenset({"mod", "remainder", "fmod"})
_LOOKUPS = frozenset({"getitem", "gather", "index_select", "take", "take_along_dim", "embedding"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_ADVICE = "Take that step off with `cut`, replace the head, and `append` it for the new classes."


def follow_count(change: Change, classes: Axis) -> None:
    """Update what depends on the number of classes. Call it after planning, and before `change.make`."""
    _Indices(change, classes).follow()
    _check_scores(change, classes)
    for weight in change.ties.weights.values():
        _follow_table(change, classes, weight)


class _Indices:
    """Follows what `argmax` or `topk` finds among the classes, or among all predictions' classes at once."""

    def __init__(self, change: Change, classes: Axis) -> None:
        self.change, self.classes, self.atoms = change, classes, set(classes.atoms())
        # For each tensor of indices, the axis that they count along.
        self.along: dict[Var, Axis] = {}
        # Quotients of such indices and the size of a row, with that row.
        self.rows: dict[Var, Axis] = {}
        self._wrapped: set[Var] = set()

    def follow(self) -> None:
        sources = {step: axis.find() for step, axis in self.change.ties.mixers if self._has_classes(axis)}
        for step in self.change.uses.steps:
            results = tensors_of(step.result)
            if step in sources and results[-1].dtype == torch.int64:
                self.along[results[-1]] = sources[step]
            elif given := [x for x in operands_of(step) if x in self.along or x in self.rows]:
                self._step(step, given, results)

    def _has_classes(self, axis: Axis) -> bool:
        return not self.atoms.isdisjoint(axis.atoms())

    def _step(self, step: Step, given: list[Var], results: list[Var]) -> None:
        name, number = function_of(step), _number(step.args[1]) if step.args[1:] else None
        axis = next((self.along[x] for x in given if x in self.along), None)
        if name in _LOOKUPS and step.args[1:] and (step.args[0] in given) == (name == "embedding"):
            if axis is not None and not self._is_own_lookup(step, axis):
                raise _refusal(step, "looks something up by the number of a class")
            return
        if axis is None:
            row = self.rows[given[0]]
            if name == "mul" and number == row.size:
                self._rewrite_count(step, row)
                self.along.update(dict.fromkeys(results, row))
            else:
                self.rows.update(dict.fromkeys(results, row))
            return
        if name == "lt" and number == 0:
            self._wrapped.add(step.args[0])
        elif name == "add" and step.args[0] in self._wrapped and number == axis.size:
            # An imported gather wraps negative indices, of which there are none.
            self._rewrite_count(step, axis)
            return
        if name in _DIVISIONS | _REMAINDERS and number is not None:
            outer, row = (part.find() for part in axis.parts) if axis.kind == "product" else (Axis(1), axis)
            if number != row.size:
                raise _refusal(step, f"divides an index over the classes by {number}")
            self._rewrite_count(step, row)
            if self._has_classes(found := outer if name in _DIVISIONS else row):
                self.along.update(dict.fromkeys(results, found))
            elif name in _DIVISIONS:
                self.rows.update(dict.fromkeys(results, row))
            return
        # Class 0 may be a blank or a background. Any other number may have come from the count.
        is_counted = number not in (None, 0) and (
            name in _COMPARISONS or number in (axis.size, axis.size - 1)
        )
        has_table = name in _COMPARISONS and number is None and len(given) < len(operands_of(step))
        if name in ("one_hot", "bincount") or "scatter" in name or has_table:
            raise _refusal(step, "spreads the numbers of classes over a fixed size")
        if is_counted and RULES.get(name) is elementwise and (name in _COMPARISONS or number != 1):
            raise _refusal(step, f"takes the number of a class together with {number}")
        if name == "onnx_op" and step.args[0] != "NonMaxSuppression":
            raise _refusal(step, f"gives the numbers of classes to `{step.args[0]}`")
        kept = [x for x in results if x.dtype != torch.bool and "nms" not in name and name != "onnx_op"]
        if name == "sub" and len(given) == 2 and axis.kind == "product":
            axis = axis.parts[1].find()  # A remainder, written as `i - i // n * n`.
        self.along.update(dict.fromkeys(kept, axis))

    def _is_own_lookup(self, step: Step, axis: Axis) -> bool:
        ties = self.change.ties
        return step.args[0] not in ties.sources and any(
            set(own.atoms()) == set(axis.atoms()) for own in ties[step.args[0]]
        )

    def _rewrite_count(self, step: Step, row: Axis) -> None:
        def call() -> tuple[Any, ...]:
            return step.target, (step.args[0], row.new_size(), *step.args[2:]), step.kwargs

        self.change.ties.rewrites.append((step, (row,), call))


def _check_scores(change: Change, classes: Axis) -> None:
    """Refuse arithmetic on scores that may use the class count, as an entropy divided by `log(n)` does.

    Logits are left out, since they are scaled for other reasons. So are counts of 1 and 2: too common.
    """
    count, ties = classes.size, change.ties
    if count < 3 or classes.new_size() == count:
        return
    suspects = [n**power for n in (count, log(count), log2(count)) for power in (1, -1) if n != 2]
    atoms, followed = set(classes.atoms()), {step for step, *_ in ties.rewrites}
    mixed = {step for step, axis in ties.mixers if not atoms.isdisjoint(axis.atoms())}
    scores: set[Var] = set()
    for step in change.uses.steps:
        if step not in mixed and scores.isdisjoint(operands_of(step)):
            continue
        results = [x for x in tensors_of(step.result) if x.dtype.is_floating_point]
        is_arithmetic = RULES.get(function_of(step)) is elementwise
        if step in mixed or is_arithmetic:
            scores.update(results)
        else:
            scores.update(x for x in results if atoms & atoms_of(ties[x]))
        for number in filter(None, map(_number, step.args)) if is_arithmetic and step not in followed else ():
            if any(isclose(abs(number), suspect, rel_tol=1e-6) for suspect in suspects):
                raise _refusal(step, f"computes with {number:g}, which may come from the {count} classes")


def _follow_table(change: Change, classes: Axis, weight: WeightAxes) -> None:
    """A constant with a value for each class, such as the numbers of the classes for an expected value."""
    old, plan = weight.tensor, classes.index()
    places = [at for at, axis in enumerate(weight.axes) if axis.find() is classes.find()]
    if not places or old.is_meta or old.numel() != classes.size or classes.size < 2:
        return
    values, name = old.detach().flatten().double().cpu(), weight.values[0].name or "a constant"
    if torch.equal(values, torch.arange(classes.size).double()):
        kept = plan[plan != NEW]
        if not torch.equal(kept, torch.arange(len(kept))):
            raise Refused(f"`{name}` numbers the classes, and `keep` moves them", _ADVICE)
        weight.adjust = partial(_count_up, len(plan))
    elif len(gaps := values.diff()) > 1 and gaps[0] and torch.allclose(gaps, gaps[0], rtol=1e-4):
        if not torch.equal(plan, torch.arange(classes.size)):
            raise Refused(f"`{name}` is a scale that is spread evenly over the classes", _ADVICE)
    elif NEW in plan and not isinstance(old, nn.Parameter) and (values != values[0]).any():
        readers = [step for step in change.uses.steps if not set(weight.values).isdisjoint(operands_of(step))]
        layers = {layer.step for layer in change.ties.layers}
        if not all(function_of(step).endswith("_norm") or step in layers for step in readers):
            raise Refused(f"`{name}` has a fixed value for each class, and none for a new one", _ADVICE)


def _count_up(size: int, tensor: Tensor) -> None:
    tensor.copy_(torch.arange(size).view(tensor.shape))


def _number(item: Any) -> Any:
    """A literal, or the only value of a constant."""
    item = unaliased(item)
    if type(item) is Var and item.tensor is not None and not isinstance(item.tensor, nn.Parameter):
        return item.tensor.item() if item.tensor.numel() == 1 and not item.tensor.is_meta else None
    return item if type(item) in (int, float) else None


def _refusal(step: Step, reason: str) -> Refused:
    return Refused(f"{f'`{step.path}`' if step.path else 'The model'} {reason}", _ADVICE)
