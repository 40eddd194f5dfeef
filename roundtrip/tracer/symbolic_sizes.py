"""The symbols of the dynamic axes, their sizes in the example, and what tracing has learnt of them."""

import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import blake2s
from itertools import combinations
from types import CodeType
from typing import Any, Literal

import sympy
import torch

from roundtrip._torch import SymNode
from roundtrip.ir.tape import Dim
from roundtrip.tracer.introspection.frames import Place
from roundtrip.tracer.introspection.torch_state import Environment

# The size of each symbol in an example.
Hints = dict[sympy.Symbol, int]
# The names of the numbers that depend on data.
UNKNOWN = re.compile(r"\bz?uf?\d+")
_LONGEST_TERM = 14
SYM_TYPES: dict[type, Any] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


@dataclass(frozen=True)
class Specialisation:
    """Why an axis cannot be dynamic."""

    reason: str
    # A layer's weights fix it, as they do an image's channels. That needs no warning.
    by_layer: bool = False
    by_branch: bool = False


Kind = Literal["sizes", "values"]


class Retrace(BaseException):
    """The `ControlPlan` has changed, so the model has to be traced again. Its code must not catch this."""


@dataclass
class ControlPlan:
    """What has been learnt of how to trace a model's branches and loops. All its traces share this."""

    # If not, an axis is specialised wherever the code branches on it or loops over it.
    keeps_control_flow: bool = True
    # The classes of module whose branches of some kind keep both sides.
    wanted: set[tuple[type, Kind]] = field(default_factory=set)
    # Why that has not worked, in train mode or in eval mode.
    failed: dict[tuple[type, Kind, bool], BaseException] = field(default_factory=dict)
    # The identities of the buffers that are both tested and changed.
    buffers: set[int] = field(default_factory=set)
    # The loops that have been tried, those whose first round differs, and those that cannot be kept.
    looped: set[Place] = field(default_factory=set)
    peeled: set[Place] = field(default_factory=set)
    unrolled: set[Place] = field(default_factory=set)
    # The functions that may call `numel` on a shape.
    counts_elements: set[CodeType] = field(default_factory=set)
    # The sizes that have been found for some conditions.
    sizes_for: dict[Any, Any] = field(default_factory=dict)

    @property
    def spares_axes(self) -> bool:
        """Whether a loop or a branch may have been kept in place of specialising an axis."""
        return bool(self.looped) or any(kind == "sizes" for _, kind in self.wanted)

    def unroll_all(self) -> bool:
        """Returns whether a loop was still being kept, and so may be why a trace has failed."""
        had_loops = not self.looped <= self.unrolled
        self.unrolled |= self.looped
        self.failed = {} if had_loops else self.failed
        return had_loops

    def kinds_of(self, cls: type, training: bool) -> set[Kind]:
        return {kind for of, kind in self.wanted if of is cls and (cls, kind, training) not in self.failed}


class SymbolicSizes:
    def __init__(self, hints: Hints, keeps_fixed: bool = False, plan: ControlPlan | None = None) -> None:
        self.hints = dict(hints)
        # Whether fixed sizes are proxies too, so that the arithmetic on them is recorded.
        self.keeps_fixed = keeps_fixed
        # A specialised symbol's size, or the earlier symbol that it has to equal.
        self.settled: dict[sympy.Symbol, Dim] = {}
        self.specialised: dict[sympy.Symbol, Specialisation] = {}
        # Why each pair of axes has become one symbol.
        self.merged: dict[frozenset[sympy.Symbol], Specialisation] = {}
        # Axes that a branch in the model's code needs to be equal.
        self.tied: set[sympy.Symbol] = set()
        # Relations among several inputs' axes that such a branch needs, or conditions that may not always
        # hold although no size is known to break them, and where the branch stands.
        self.assumed: dict[Any, str] = {}
        # The branches that this trace takes the other way, and those on sizes and on values that follow.
        self.flipped: set[Place] = set()
        # Whether a branch on values is flipped only the first time that it is met.
        self.flips_once = False
        self.guards_since_flip: int | None = None
        self.guesses_since_flip: dict[Place, None] = {}
        # The loops that this trace makes seem long.
        self.long_loops: set[Place] = set()
        self.plan = plan or ControlPlan()
        # The indices of the loops that are being traced.
        self.indices: list[sympy.Symbol] = []
        # The conditions on sizes of the sides that are being traced.
        self.assumptions: list[Any] = []
        # The pairs of sizes that the model's code has found equal in a branch.
        self.compared: set[frozenset[Dim]] = set()
        # Expressions that this trace has found equal to simpler ones.
        self.equal: dict[Dim, Dim] = {}
        # Each pair of sizes that some call has needed to be equal.
        self.required: set[tuple[Dim, Dim]] = set()
        # The axes behind the pairs that were only broadcast together, so that either may also be 1.
        self.broadcast: set[frozenset[sympy.Symbol]] = set()
        # The first axes that are broadcast to a fixed size, and so have that size or 1.
        self.stretched: dict[sympy.Symbol, Specialisation] = {}
        # Symbols for long terms and for numbers that went through a tensor, and the axes behind each.
        self.derived: dict[sympy.Symbol, set[sympy.Symbol]] = {}
        # The expressions that the model's code has read as a tensor's size, and so are never negative.
        self.naturals: set[Dim] = set()
        # The term that each abbreviation stands for.
        self.terms: dict[sympy.Symbol, Dim] = {}
        # Decides torch's guards on sizes. Kernels and the model's own code each have their own function.
        self.decide: Callable[[SymNode], Any] = lambda node: None
        # Weakly, since caches in torch 2.9 outlive the trace and hold the environment.
        own = weakref.ref(self)
        self.environment = Environment(lambda node: sizes.decide(node) if (sizes := own()) else None)
        self._short: dict[Dim, Dim] = {}
        self._hint_cache: dict[Dim, Any] = {}
        for symbol, hint in hints.items():
            self.environment.declare(symbol, hint)

    def fork(self, hints: Hints | None = None) -> "SymbolicSizes":
        """A copy for a trial trace, at the same sizes or at others, which leaves this one unchanged."""
        other = SymbolicSizes(
            self.hints if hints is None else {s: n for s, n in hints.items() if s.name[0] == "s"}
        )
        other.settled, other.keeps_fixed = dict(self.settled), self.keeps_fixed
        # What fails only in a trial says nothing of the real trace.
        other.plan = replace(self.plan, failed=dict(self.plan.failed))
        other.derived, other.terms = (dict(self.derived), dict(self.terms)) if hints is None else ({}, {})
        return other

    def shortened(self, dim: Dim) -> Dim:
        """With a symbol for each long term. Sizes build on each other, and sympy's time would explode."""
        dim = self.simplify(dim)
        if not isinstance(dim, sympy.Expr) or dim.is_Symbol:
            return dim
        if dim not in self._short:
            terms = [factor for term in sympy.Add.make_args(dim) for factor in sympy.Mul.make_args(term)]
            long = (x for x in terms if x.is_integer and not x.is_Add and _length(x) > _LONGEST_TERM)
            self._short[dim] = dim.xreplace({term: self._abbreviation(term) for term in long})
        return self.simplify(self._short[dim])

    def _abbreviation(self, term: Any) -> Dim:
        if (hint := self.hint(term)) is None:
            return plain(self.environment.unknown_size()) if term.is_nonnegative else term
        # Named after the term, so that it is the same in every trace.
        name = f"d{int.from_bytes(blake2s(sympy.srepr(term).encode(), digest_size=6).digest())}"
        symbol = self.derive(hint, term.free_symbols, name)
        self.terms[symbol] = term
        return symbol

    def chosen(self, condition: Any, then: Dim, otherwise: Dim) -> Dim:
        """The size after a branch on sizes."""
        return self._abbreviation(sympy.Piecewise((then, condition), (otherwise, True)))

    def add_index(self, symbol: sympy.Symbol, hint: int, *bounds: Dim) -> None:
        """To specialise it is to specialise the axes behind its bounds."""
        self.indices.append(symbol)
        self.derived[symbol], self.hints[symbol] = self.axes_of(sympy.Tuple(*bounds)), hint
        self.environment.declare(symbol, hint)
        self._hint_cache.clear()

    def axes(self) -> Hints:
        return {symbol: n for symbol, n in self.hints.items() if symbol not in self.derived}

    def resize(self, axes: Hints) -> None:
        """Take these for the example's sizes."""
        for symbol, size in self.hints_at(axes).items():
            self.hints[symbol] = size
            self.environment.declare(symbol, size)
        self._hint_cache.clear()

    def terms_in(self, expression: Any) -> dict[sympy.Symbol, Dim]:
        """The abbreviations behind it, each after those in its own term."""
        found: dict[sympy.Symbol, Dim] = {}
        for symbol in symbols_in(expression) & self.terms.keys():
            found |= self.terms_in(self.terms[symbol]) | {symbol: self.terms[symbol]}
        return found

    def hints_at(self, axes: Hints, terms: dict[sympy.Symbol, Dim] | None = None) -> Hints:
        """The values of the input axes and of the abbreviations, if some axes had other sizes."""
        hints = self.axes() | axes
        for symbol, term in (self.terms if terms is None else terms).items():
            if (size := evaluate(term, hints)) is not None:
                hints[symbol] = size
        return hints

    def simplify(self, dim: Dim) -> Dim:
        if not isinstance(dim, sympy.Basic):
            return dim
        if self.settled and not self.settled.keys().isdisjoint(symbols_in(dim)):
            dim = sympy.sympify(dim.xreplace(self.settled))
        if self.equal and not dim.is_Symbol:
            dim = sympy.sympify(dim.xreplace(self.equal))
        return int(dim) if dim.is_Integer else dim

    def with_numbered_unknowns(self) -> Callable[[Dim], Dim]:
        """Like `simplify`. It also numbers the sizes that depend on data, which each run names afresh."""
        numbers: dict[str, str] = {}

        def simplify(dim: Dim) -> Dim:
            if dim is None or self.hint(dim := self.simplify(dim)) is not None:
                return dim
            return UNKNOWN.sub(lambda name: numbers.setdefault(name[0], f"?{len(numbers)}"), str(dim))

        return simplify

    def hint(self, dim: Dim) -> Any:
        """The value at the example's sizes, or None if it depends on data."""
        if not isinstance(dim, sympy.Basic):
            return dim
        if dim not in self._hint_cache:
            self._hint_cache[dim] = evaluate(dim, self.hints)
        return self._hint_cache[dim]

    def symbolic(self, dim: Dim, kind: type = int) -> Any:
        """A size as torch's kernels take it."""
        if not isinstance(dim, sympy.Basic):
            return dim
        hint = self.hint(dim)
        return SYM_TYPES[kind](SymNode(dim, self.environment, kind, None if hint is None else kind(hint)))

    def derive(self, hint: int, sources: set[sympy.Symbol], name: str = "") -> sympy.Symbol:
        symbol = sympy.Symbol(name or f"d{len(self.derived)}", integer=True)
        self.derived[symbol], self.hints[symbol] = self.axes_of(sympy.Tuple(*sources)), hint
        self.environment.declare(symbol, hint)
        return symbol

    def sources_of(self, symbol: sympy.Symbol) -> set[sympy.Symbol]:
        return self.derived.get(symbol, {symbol} & self.hints.keys())

    def axes_of(self, dim: Dim) -> set[sympy.Symbol]:
        """The input axes, still dynamic, that a size depends on."""
        found: set[sympy.Symbol] = set()
        for symbol in getattr(dim, "free_symbols", ()):
            for source in self.sources_of(symbol):
                found |= getattr(self.simplify(source), "free_symbols", set())
        return found

    def specialise(self, dim: Dim, why: Specialisation) -> None:
        for symbol in self.axes_of(dim):
            self._settle(symbol, sympy.Integer(self.hints[symbol]))
            self.specialised[symbol] = why

    def equate(self, a: Dim, b: Dim, why: Specialisation) -> Dim:
        """Take note that two sizes, equal in the example, have to be. Returns the simpler one."""
        a, b = sorted((self.simplify(a), self.simplify(b)), key=_complexity)
        if a == b or self.hint(a) is None or self.hint(b) is None:
            return a
        if any(isinstance(c, sympy.Eq) and {*map(self.simplify, c.args)} == {a, b} for c in self.assumptions):
            return a
        self.required.add((a, b))
        if (
            not isinstance(a, int)
            and (ratio := (b / a).as_numer_denom()) != (b, a)
            and all(r.is_Symbol for r in ratio)
        ):
            # `4 * batch` against `4 * other_batch`.
            self.equate(ratio[0], ratio[1], why)
        elif isinstance(a, int):
            b = self._cancel_alike_axes(b)
            # `x[:, :4]` has 4 columns at any larger size too, and so specialises nothing.
            for symbol in self.axes_of(b):
                if evaluate(b, self.hints_at({symbol: 4 * self.hints[symbol] + 7})) != a:
                    self.specialise(symbol, why)
        elif a.is_Symbol and b.is_Symbol and not self.derived.keys() & {a, b}:
            self._settle(b, a)
            self.merged[frozenset((a, b))] = why
            # The branch is gone from the next trace, so the loaded model has to check this.
            self.tied |= {a, b} if frozenset((a, b)) in self.compared else set()
        elif self.hint(a) == 1 and evaluate(a - b, self.hints_at(dict.fromkeys(self.axes_of(a), 2))):
            # At other sizes, the one may be broadcast to the other.
            self.specialise(sympy.Tuple(a, b), why)
        elif not b.is_Symbol:
            self.equal[b] = a
        return self.simplify(a)

    def _cancel_alike_axes(self, dim: Dim) -> Dim:
        """The -1 of `labels.view(batch, -1)` is the same at every size if the two batches are equal."""
        for a, b in combinations(sorted(self.axes_of(dim), key=str), 2):
            is_alike = position_of(a)[1] == position_of(b)[1] and self.hints[a] == self.hints[b]
            if is_alike and {a, b} <= self.axes_of(dim) and a not in self.axes_of(dim.xreplace({b: a})):
                self._settle(b, a)
                self.tied |= {a, b}
                dim = self.simplify(dim)
        return dim

    def stretch(self, a: Dim, b: Dim, why: Specialisation) -> bool:
        """Whether one is a first axis, which stays dynamic although it is broadcast to the other, fixed size.

        Any other axis is most likely the channels, as is a first one of 3. In a branch, the size may be
        needed on one side only.
        """
        size, axis = sorted((self.simplify(a), self.simplify(b)), key=_complexity)
        is_first = axis in self.axes() and position_of(axis)[1] == 0
        if not (is_first and type(size) is int and size not in (1, 3)) or why.by_layer or self.plan.wanted:
            return False
        self.stretched.setdefault(axis, why)
        return True

    def note_broadcast(self, a: Dim, b: Dim) -> None:
        """Two spellings of a size from the same axes merge no symbols, so there is nothing to tell apart."""
        if (first := self.axes_of(a)) and (second := self.axes_of(b)) and first != second:
            self.broadcast.add(frozenset(first | second))

    def broadcast_symbols(self) -> set[sympy.Symbol]:
        """Those that may stand for 1 in one tensor, and for more in another."""
        axes = {axis for group in self.broadcast if not group <= self.tied for axis in group}
        axes = self.axes_of(sympy.Tuple(*axes))
        return axes | {symbol for symbol in self.terms if self.axes_of(symbol) & axes}

    def _settle(self, symbol: sympy.Symbol, size: Dim) -> None:
        self.settled = {old: size if was == symbol else was for old, was in self.settled.items()}
        self.settled[symbol] = size


def axis_symbol(position: int, axis: int) -> sympy.Symbol:
    return sympy.Symbol(f"s{position:04}{axis:02}", integer=True, positive=True)


def position_of(symbol: sympy.Symbol) -> tuple[int, int]:
    """The input and the axis."""
    return int(symbol.name[1:5]), int(symbol.name[5:])


def evaluate(expression: Any, hints: Hints) -> Any:
    if not expression.free_symbols <= hints.keys():
        return None
    try:
        return plain(expression.xreplace({s: sympy.Integer(hints[s]) for s in expression.free_symbols}))
    except ZeroDivisionError:
        return None


def plain(size: Any) -> Dim:
    """A Python number where a size is constant, and its expression elsewhere."""
    size = size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size
    if not isinstance(size, sympy.Basic) or size.free_symbols:
        return size
    return bool(size) if size.is_Boolean else int(size) if size.is_integer else float(size)


@lru_cache(maxsize=8192)
def symbols_in(expression: Any) -> frozenset[sympy.Symbol]:
    return frozenset(expression.free_symbols)


def _complexity(dim: Dim) -> tuple[int, str]:
    return (0, "") if isinstance(dim, int) else (_length(dim), str(dim))


def _length(expression: Any) -> int:
    return 1 + sum(map(_length, expression.args))
