"""One pass over a model's tapes that gives every tensor its axes, and ties those that go together."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import sympy
from torch import Tensor

from roundtrip.edit.channels.axes import Axis, Obstacle, pieces, tie
from roundtrip.edit.core.concrete_shapes import ConcreteShapes
from roundtrip.edit.core.tapes import function_of, is_within, tensors_of
from roundtrip.ir.graph import Tree, leaves
from roundtrip.ir.tape import Body, Dim, ModuleCall, Step, Var

Axes = tuple[Axis, ...]
# Along an axis, a weight's entries make the channels, read them, or are added to them. With no role,
# they are something else that each channel has, such as a scale.
Role = Literal["makes", "reads", "shifts"]

# A rule takes the `Ties` and a step's arguments, and returns the axes of the result: a tuple for each
# tensor in it. Where it returns None, or there is no rule, all that the step touches is locked.
Rule = Callable[..., Axes | list[Axes] | None]
RULES: dict[str, Rule] = {}


def ties(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the functions of these bare names."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@dataclass
class LayerAxes:
    """A step that makes new channels with a weight."""

    step: Step
    path: str
    output: Axis
    weight: Var


@dataclass
class WeightAxes:
    """A parameter, buffer or constant."""

    tensor: Tensor
    axes: Axes
    values: list[Var] = field(default_factory=list)
    # For a grouped convolution: the axis that this weight's second runs along group by group, and the count.
    grouped: tuple[Axis, int] | None = None
    # Corrects the resized tensor in place.
    adjust: Callable[[Tensor], None] | None = None


class Ties:
    def __init__(self, roots: Sequence[ModuleCall], sizes: ConcreteShapes) -> None:
        self.size = sizes.size
        self._axes: dict[Var, Axes] = {}
        self._call = roots[0]
        self.step: Step
        self.why = Obstacle(None)
        self.weights: dict[int, WeightAxes] = {}
        self.roles: dict[Axis, Role] = {}
        # Axes along which a tied weight both makes and reads.
        self.two_way: list[Axis] = []
        # For each value that is computed from weights alone, one of those weights.
        self.sources: dict[Var, Var] = {}
        self.layers: list[LayerAxes] = []
        # Steps whose results depend on how many channels an axis has.
        self.mixers: list[tuple[Step, Axis]] = []
        # Inner products of two activations. They stay as they were if one is zero in the new channels.
        self.products: list[tuple[Step, Axis, Var, Var]] = []
        # Axes whose entries are alternatives, such as classes. `prune` leaves them.
        self.choices: list[Axis] = []
        # Splits and slices, with the runs that each makes of an axis.
        self.cuts: list[tuple[Step, list[Axis]]] = []
        # Conditions on the new size of an axis.
        self.conditions: list[tuple[Axis, Callable[[int], bool], Obstacle]] = []
        # Steps that slide a window, and how many of their last axes it slides along.
        self.windows: list[tuple[Step, int]] = []
        # Functions that plan axes which depend on others. Each is given a channel scorer.
        self.planners: list[Callable[[Callable[[Axis], Tensor]], None]] = []
        self.settings: list[tuple[str, dict[str, Callable[[], Any]]]] = []
        # Steps with a literal size. Those in a stock layer need no rewrite: they follow its settings.
        self.rewrites: list[tuple[Step, Axes, Callable[[], tuple[Any, ...]] | None]] = []
        for root in roots:
            self.lock(root.arguments, Obstacle(None, "takes its input at that size"))
            self._follow(root.steps, root)

    def __getitem__(self, value: Var) -> Axes:
        if (axes := self._axes.get(value)) is not None:
            return axes
        axes = tuple(map(self.axis, value.shape or ()))
        if value.tensor is not None:
            weight = self.weights.setdefault(id(value.tensor), WeightAxes(value.tensor, axes))
            weight.values.append(value)
            axes, self.sources[value] = weight.axes, value
        self._axes[value] = axes
        return axes

    def axis(self, dim: Dim) -> Axis:
        """A new axis, which is locked if its size is dynamic."""
        is_dynamic = isinstance(dim, sympy.Basic)
        return Axis(self.size(dim), Obstacle(None, "leaves that size to its input") if is_dynamic else None)

    def fixed(self, dim: Dim) -> Axis:
        return Axis(self.size(dim), self.why)

    @property
    def shape(self) -> tuple[Dim, ...]:
        """Of the current step's first result."""
        return leaves(self.step.result, Var)[0].shape or ()

    def lock(self, tree: Tree, why: Obstacle) -> None:
        for value in leaves(tree, Var):
            for axis in self[value]:
                axis.lock(why)

    def tie(self, first: Axis, *others: Axis) -> Axis:
        for other in others:
            tie(first, other, self.why)
        return first

    def cut(self, axis: Axis, sizes: Sequence[int]) -> list[Axis]:
        runs = pieces(axis, sizes, self.why)
        if len(found := [run for run in runs if run.size]) > 1:
            self.cuts.append((self.step, found))
        return runs

    def broadcast(self, *shapes: Axes) -> Axes:
        result = []
        for place in range(-max(map(len, shapes)), 0):
            column = [axes[place] for axes in shapes if len(axes) >= -place]
            if wide := [axis for axis in column if axis.size != 1]:
                for axis in column:
                    if axis.size == 1:
                        axis.lock(Obstacle(self.step, "spreads that one channel over many"))
                result.append(self.tie(*wide))
            else:
                result.append(self.tie(*([axis for axis in column if not axis.is_locked] or column[:1])))
        return tuple(result)

    def along(self, axis: Axis, weight: Var | None, role: Role | None = None) -> None:
        """A weight that has an entry for each channel of the axis."""
        if weight is not None:
            self.use(self[weight][0], role, axis)

    def use(self, own: Axis, role: Role | None, *others: Axis) -> Axis:
        """Give an axis of a weight its role. Reading wins, so that new channels change nothing."""
        if {role, self.roles.get(own)} == {"makes", "reads"}:
            self.two_way.append(own)
        if role and self.roles.get(own) != "reads":
            self.roles[own] = role
        return self.tie(own, *others)

    def layer(self, output: Axis, weight: Var) -> None:
        if source := self.sources.get(weight):
            self.layers.append(LayerAxes(self.step, self.owner(source), output, source))

    def owner(self, weight: Var | None) -> str:
        """The path of the module that holds a weight, or else of the one that is running."""
        path = self._call.path
        # A tied weight goes by the name that it has in its first module.
        if weight is None or not weight.name or (self._call.stock and not is_within(weight.name, path)):
            return path
        return weight.name.rpartition(".")[0]

    def set(self, weight: Var | None, **settings: Callable[[], Any]) -> None:
        """How to compute the attributes of the layer that holds the weight, after a change."""
        self.settings.append((self.owner(weight), settings))

    def rewrite(self, axes: Iterable[Axis], call: Callable[[], tuple[Any, ...]]) -> None:
        """If any of the axes changes, `call` gives the step's new target, arguments and keywords."""
        self.rewrites.append((self.step, tuple(axes), None if self._call.stock else call))

    def _follow(self, steps: list[Step | ModuleCall], call: ModuleCall) -> None:
        for step in steps:
            if isinstance(step, ModuleCall):
                self._follow(step.steps, step)
            elif type(step.result) is not Var or step.result.shape is not None:
                self._step(step, call)

    def _step(self, step: Step, call: ModuleCall) -> None:
        given = leaves((step.args, step.kwargs), object)
        bodies = [leaf for leaf in given if type(leaf) is Body]
        for body in bodies:
            self._follow(body.steps, call)
        self.step, self._call = step, call
        self.why = Obstacle(step)
        tensors = [leaf for leaf in given if type(leaf) is Var and leaf.shape is not None]
        results = tensors_of(step.result)
        rule = RULES.get(function_of(step))
        fits = rule is not None and takes(rule, len(step.args), tuple(step.kwargs))
        found = rule(self, *step.args, **step.kwargs) if rule and fits else None
        if found is None:
            self.lock([tensors, results, [(body.inputs, body.output) for body in bodies]], self.why)
        else:
            self._axes.update(zip(results, found if isinstance(found, list) else [found]))
        if tensors and all(value in self.sources for value in tensors):
            self.sources.update(dict.fromkeys(results, self.sources[tensors[0]]))


@cache
def takes(rule: Rule, count: int, keywords: tuple[str, ...]) -> bool:
    """Whether the rule knows this overload."""
    try:
        inspect.signature(rule).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def swapped(axes: Axes, place: int, *new: Axis) -> Axes:
    place %= len(axes)
    return (*axes[:place], *new, *axes[place + 1 :])
