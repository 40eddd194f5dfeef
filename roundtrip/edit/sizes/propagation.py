"""Shape inference over a tape at other input sizes, with one reading for each ambiguity. It is read-only."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from roundtrip.edit.channels.ties import takes
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.tapes import (
    StepPosition,
    bodies_of,
    function_of,
    operands_of,
    places,
    reads_of,
    tensors_of,
    unaliased,
)
from roundtrip.edit.sizes.ambiguity import KEEP, Ambiguity, distinct
from roundtrip.edit.sizes.expression import (
    NEW,
    OLD,
    PROBE,
    Op,
    Size,
    computed,
    constant,
    olds,
    product,
    shown,
)
from roundtrip.ir.functions import RANDOM, WITH_BACKWARD
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.layers import stock_base
from roundtrip.ir.tape import ALIAS, Step, Var, is_fixed
from roundtrip.tracer.shapes import KernelError

if TYPE_CHECKING:
    from roundtrip.edit.sizes.tables import Table

Axes = tuple[Size, ...]
# By a function's bare name. A rule takes the call's arguments, and may give its result's axes.
RULES: dict[str, Callable[..., Any]] = {}
# The stock layers that have a size among their settings. The others compute theirs in each call.
_WITH_SIZES = ("Upsampl", "Unflatten", "Pool", "Pad")
_REDUCTIONS = frozenset(
    {"sum", "mean", "nansum", "norm", "vector_norm", "logsumexp", "prod", "var", "std", "argmax", "argmin"}
    | {"matmul", "mm", "bmm", "einsum", "count_nonzero", "amax", "amin", "max", "min"}
)
_MOST_COUNTS = 4


def rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class ShapeMismatch(Exception):
    """The shapes do not fit. The text continues the name of the module."""


@dataclass
class Problem:
    """What all attempts at one edit share."""

    draft: Draft
    # The probe and new size, or None if it is dynamic, by the position of an input and an axis of it.
    changes: dict[tuple[int, int], tuple[int, int | None]]
    # Whether the numbers in the code are its author's, and so do not come from sizes.
    trusts_numbers: bool
    tapes: list[list[StepPosition]] = field(default_factory=list)
    readers: dict[Var, list[Step]] = field(default_factory=lambda: defaultdict(list))
    constants: dict[Var, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tapes = [places(root) for root in self.draft.roots]
        for place in (place for tape in self.tapes for place in tape):
            if isinstance(place.step, Step) and place.step.target != ALIAS:
                for value in reads_of(place.step):
                    self.readers[unaliased(value)].append(place.step)

    @property
    def is_static(self) -> bool:
        return all(new is not None for _, new in self.changes.values())


class Propagation:
    place: StepPosition
    # The present step, with the sizes that rules have put in.
    call: Op

    def __init__(self, problem: Problem, choices: Mapping[str, str]) -> None:
        self.problem, self.choices = problem, choices
        self.ambiguities: dict[str, Ambiguity] = {}
        self.rewrites: dict[StepPosition, Op] = {}
        self.tables: list[Table] = []
        self.failed_guards: list[Step] = []
        # The steps whose scalar arguments may have come from a size.
        self.touched: list[StepPosition] = []
        # The changed axes of the inputs, and the height and width of the first picture among those.
        self.inputs: list[Size] = []
        self.picture: Axes = ()
        # For each value, the numbers of elements that were last reduced on the way to it.
        self.counts: dict[Var, list[Size]] = {}
        # The shapes that vary, in the order in which they are met.
        self.shapes: dict[Any, Axes] = {}
        # For each axis that is indexed by number: the entries that are read.
        self.entries: dict[Size, set[int]] = defaultdict(set)
        # Whether a layer's setting or a small tensor, such as a box's limits, seems to hold a size.
        self.stores_sizes = False
        self.failure: str | None = None
        self.progress = 0
        self._axes: dict[Var, Axes] = {}
        self._numbers: dict[Var, Size] = {}
        self._runs: dict[int, tuple[dict[Any, Axes], list[Size], Axes]] = {}
        self._live: set[Var] = set()
        self._names: Counter[str] = Counter()
        try:
            for tape in problem.tapes:
                self._run(tape)
        except ShapeMismatch as mismatch:
            self.failure = f"`{self.path or 'forward'}` {mismatch}"

    @property
    def path(self) -> str:
        return str(self.place.step.path)

    def return_to(self, place: StepPosition) -> None:
        """Make a place current again, with the sizes of its own tape."""
        self.place = place
        self.shapes, self.inputs, self.picture = self._runs[self._root_of(place)]

    def axes(self, value: Var) -> Axes:
        if value not in self._axes:
            self._axes[value] = tuple(self._unchanged(value, axis) for axis in range(len(value.shape or ())))
        return self._axes[value]

    def number(self, item: Any) -> Size:
        if type(item) is not Var:
            return constant(item)
        size = self.problem.draft.sizes.size(item.expr)
        return self._numbers.get(item) or Size((size,) * 3, None if is_fixed(item) else Op(ALIAS, item))

    def is_constant(self, value: Any) -> bool:
        return value not in self._live if type(value) is Var else True

    def known(self, old: int) -> list[Size]:
        """The axes so far that had this size, and now have another."""
        sizes = (size for shape in self.shapes.values() for size in shape)
        return list({size.at: size for size in sizes if size.varies and size.old == old}.values())

    def choose(self, subject: str, readings: Sequence[tuple[str, Any]], **options: Any) -> Any:
        """One reading of a number: the first, unless another has been chosen."""
        found = distinct(list(readings))
        if (self.problem.trusts_numbers or self._computes_sizes()) and KEEP in found:
            return found[KEEP]
        if len(found) == 1 and not options.get("unprovable"):
            return next(iter(found.values()))
        name = f"{self.path}: {subject}" if self.path else subject
        # The runs in eval and train mode name their ambiguities alike, and so take the same choices.
        key = f"{self._root_of(self.place)} {name}"
        count = self._names[key] = self._names[key] + 1
        name = f"{name} #{count}" if count > 1 else name
        label = self.choices.get(name, "")
        taken = label if label in found else next(iter(found))
        self.ambiguities.setdefault(name, Ambiguity(name, subject, found, taken, **options))
        return found[taken]

    def suspect(self, subject: str) -> None:
        """Have the user confirm something that may come from a size, and that has no other reading."""
        self.choose(subject, [(KEEP, None)], unprovable=(KEEP,), shapes_depend=False)

    def rewrite(self, target: str, *args: Any, **kwargs: Any) -> None:
        self.call = Op(target, *args, **kwargs)
        if not self._computes_sizes():
            self.rewrites[self.place] = self.call

    def assume_shape(self, value: Var, axes: Axes) -> None:
        """Have the present step take a constant at another shape."""
        resized = Var(value.dtype, olds(axes))
        self._axes[resized] = axes
        args, kwargs = map_tree(lambda x: resized if x is value else x, (self.call.args, self.call.kwargs))
        self.call = Op(self.call.target, *args, **kwargs)

    def shape_at(self, setting: int) -> list[tuple[int, ...]]:
        """The shapes of the present call's results at OLD, PROBE or NEW."""

        def plain(leaf: Any) -> Any:
            if type(leaf) is Var and leaf.shape is not None:
                return Var(leaf.dtype, tuple(size.at[setting] for size in self.axes(leaf)))
            return self.number(leaf).at[setting] if type(leaf) in (Var, Size) else leaf

        args, kwargs = map_tree(plain, (self.call.args, self.call.kwargs))
        try:
            return self.problem.draft.sizes.infer(self.call.target, args, kwargs)
        except KernelError:
            raise self.mismatch() from None

    def mismatch(self) -> ShapeMismatch:
        step = self.place.step
        given = [axes for axes in map(self.axes, operands_of(step)) if _vary(axes)]
        shapes = " and ".join(shown(axes) for axes in given[:2]) or "the sizes that it has"
        if given and not any(size.formula and size.varies for size in given[0]):
            new = shown(given[0], NEW)
            shapes += f", and would get {new}" if new != shown(given[0]) else ", in the order that it has"
        return ShapeMismatch(f"calls `{function_of(step)}`, which is made for {shapes}")

    def inferred(self) -> list[Axes]:
        """The axes of the present call's results, as torch finds them."""
        results = tensors_of(self.place.step.result)
        new, probe = self.shape_at(NEW), self.shape_at(PROBE)
        ranks = [len(value.shape or ()) for value in results]
        if ranks != [*map(len, new)] or ranks != [*map(len, probe)]:
            raise self.mismatch()
        given = [self.axes(value) for value in tensors_of((self.call.args, self.call.kwargs))]
        stated = leaves((self.call.args, self.call.kwargs), Size)
        numbers = [self.number(value) for value in reads_of(self.place.step) if value.shape is None]
        found = []
        for value, *shapes in zip(results, probe, new):
            axes = []
            for axis, at in enumerate(zip(self.problem.draft.sizes.shape(value), *shapes)):
                pool = [*(shape[axis] for shape in given if shape[axis:]), *stated, *chain(*given)]
                own = self._unchanged(value, axis)
                if at[OLD] == at[PROBE] == at[NEW]:
                    axes.append(own)
                elif same := next((size for size in pool if size.at == at), None):
                    axes.append(same)
                else:
                    is_dynamic = own.formula or any(x.varies and x.formula for x in (*pool, *numbers))
                    axes.append(Size(at, Op("Tensor.size", value, axis) if is_dynamic else None))
            found.append(tuple(axes))
        return found

    def _unchanged(self, value: Var, axis: int) -> Size:
        dim = (value.shape or ())[axis]
        size = self.problem.draft.sizes.size(dim)
        return Size((size,) * 3, None if type(dim) is int else Op("Tensor.size", value, axis))

    def _root_of(self, place: StepPosition) -> int:
        return self._root_of(place.caller) if place.caller else id(place.step)

    def _computes_sizes(self) -> bool:
        module = self.problem.draft.module_of(self.place.caller)
        is_stock = self.place.caller is not None and self.place.caller.step.stock
        return is_stock and not any(word in stock_base(type(module)) for word in _WITH_SIZES)

    def _run(self, tape: list[StepPosition]) -> None:
        self.shapes, self.inputs, self.picture = {}, [], ()
        for position, value in enumerate(tensors_of(tape[-1].step.arguments)):
            axes = list(self.axes(value))
            for axis, size in enumerate(axes):
                if (position, axis) in self.problem.changes:
                    probe, new = self.problem.changes[position, axis]
                    formula = Op("Tensor.size", value, axis) if new is None else None
                    axes[axis] = Size((size.old, probe, probe if new is None else new), formula)
            self._define(value, tuple(axes))
            self._live.add(value)
            if changed := [size for size in axes if size.varies]:
                self.inputs += [*changed, product(changed)]
                self.counts[value] = []
                if len(axes) > 3 and not self.picture:
                    # Channels may come last.
                    self.picture = tuple(axes[-3:-1] if axes[-1].old <= 4 < axes[-3].old else axes[-2:])
        self._runs[self._root_of(tape[-1])] = self.shapes, self.inputs, self.picture
        for self.place in tape:
            self.progress += 1
            if isinstance(self.place.step, Step):
                self._step(self.place.step)
        RULES["return"](self, tensors_of(self.place.step.result))

    def _define(self, value: Var, axes: Axes) -> None:
        self._axes[value] = axes
        if _vary(axes):
            self.shapes.setdefault(tuple(size.at for size in axes), axes)

    def _step(self, step: Step) -> None:
        reads, results = reads_of(step), leaves(step.result, Var)
        if step.target in ("Tensor.size", "Tensor.numel"):
            axes = self.axes(step.args[0])
            size = self._numbers[step.result] = axes[step.args[1]] if step.args[1:] else product(axes)
            if size.is_constant:
                return None
        elif self._live.isdisjoint(reads) and not bodies_of(step) and not _is_random(step):
            return None
        self._live.update([*results, *([step.writes] if step.writes else [])])
        if before := [self.counts[value] for value in reads if value in self.counts]:
            self.counts |= dict.fromkeys(results, [*dict.fromkeys(chain(*before))][-_MOST_COUNTS:])
        self.call = Op(step.target, *step.args, **step.kwargs)
        if step.target == "require":
            return self._guard(step)
        if not tensors_of(step.result) and not step.writes:
            if type(step.result) is Var and not tensors_of(reads) and any(v in self._numbers for v in reads):
                try:
                    self._numbers[step.result] = computed(step.target, *map(self.number, step.args))
                except (ArithmeticError, ValueError):
                    raise self.mismatch() from None
            return None
        if step.target == ALIAS:
            return self._define(step.result, self.axes(step.args[0]))
        self.touched += [] if self._computes_sizes() else [self.place]
        found = self._by_rule(step)
        for value, axes in zip(tensors_of(step.result), found):
            self._define(value, axes)
        if found and function_of(step) in _REDUCTIONS and tensors_of(step.args[:1]):
            self._count(step, self.axes(step.args[0]), found[0])
        return None

    def _by_rule(self, step: Step) -> list[Axes]:
        if step.target == WITH_BACKWARD:
            return [self.axes(output) for output in step.args[2]]
        if bodies_of(step):
            return self._control_flow(step)
        function, found = RULES.get(function_of(step)), None
        if function and takes(function, len(step.args), tuple(step.kwargs)):
            found = function(self, *step.args, **step.kwargs)
        elif function and any(_vary(self.axes(value)) for value in operands_of(step)):
            self.suspect(f"arguments of {function_of(step)}")
        if found is not None:
            return found if type(found) is list else [found]
        if step.writes:
            return [self.axes(step.writes)]
        given = leaves((self.call.args, self.call.kwargs), object)
        sizes = (self.axes(x) if type(x) is Var and x.shape is not None else [self.number(x)] for x in given)
        return self.inferred() if any(map(_vary, sizes)) else []

    def _control_flow(self, step: Step) -> list[Axes]:
        if step.target == "cond":
            return [
                tuple(
                    replace(size, formula=size.formula and Op("Tensor.size", value, axis))
                    for axis, size in enumerate(self.axes(output))
                )
                for value, output in zip(tensors_of(step.result), tensors_of(bodies_of(step)[0].output))
            ]
        inside = tensors_of([value for place in places(step) for value in reads_of(place.step)])
        if any(_vary(self.axes(value)) for value in inside):
            self.suspect(f"numbers in {step.target}")
        return self.by_old_sizes(inside)

    def by_old_sizes(self, given: list[Var]) -> list[Axes]:
        """The results of a step that cannot be inferred. The final trace checks them."""
        changed = {size.old: size for value in given for size in self.axes(value) if size.varies}
        results = tensors_of(self.place.step.result)
        return [tuple(changed.get(size.old, size) for size in self.axes(value)) for value in results]

    def _guard(self, step: Step) -> None:
        holds = self._numbers.get(step.args[0])
        if holds and not (holds.new and (holds.formula is None or holds.at[PROBE])):
            self.failed_guards.append(step)
            readings = [("ignore", None)]
            self.choose("branch or loop on a size", readings, unprovable=("ignore",), shapes_depend=False)

    def _count(self, step: Step, given: Axes, made: Axes) -> None:
        gone = Counter(size.at for size in given) - Counter(size.at for size in made)
        sizes = {size.at: size for size in given}
        if (count := product(sizes[at] for at in gone.elements())).varies:
            for value in tensors_of(step.result):
                self.counts[value] = [*self.counts.get(value, [])[1 - _MOST_COUNTS :], count]


def _is_random(step: Step) -> bool:
    return RANDOM.search(step.target) is not None and step.kwargs.get("training") is not False


def _vary(axes: Sequence[Size]) -> bool:
    return any(size.varies for size in axes)
