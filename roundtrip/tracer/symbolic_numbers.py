"""Arithmetic on symbolic sizes, and the guards that record a model's branches on them."""

from __future__ import annotations

import math
import numbers
import traceback
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FrameType
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.nn.utils.rnn import pad_packed_sequence

from roundtrip._torch import SymNode
from roundtrip.errors import CallError, ExportError
from roundtrip.ir import functions
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.tape import Dim, Step, Var, is_fixed
from roundtrip.tracer.builtin_patches import forcing_names
from roundtrip.tracer.introspection.bytecode import is_assertion, is_in_while_loop, is_message
from roundtrip.tracer.introspection.frames import (
    Place,
    asking_frame,
    called_names,
    is_own,
    keeps_conditions,
    own_frame,
    running_operator,
)
from roundtrip.tracer.introspection.torch_state import without_modes
from roundtrip.tracer.proxy import OPAQUE_MATH, TracedBool, TracedFloat, TracedInt, TracedNumber
from roundtrip.tracer.repeated_lists import repeated
from roundtrip.tracer.symbolic_sizes import SYM_TYPES, Kind, Retrace, Specialisation, plain

if TYPE_CHECKING:
    from roundtrip.tracer.control.loops import TracedLoop
    from roundtrip.tracer.control.paths import Explorer
    from roundtrip.tracer.tracer import Refusal, Tracer

KINDS: dict[torch.dtype, type] = {torch.int64: int, torch.float64: float, torch.bool: bool}
DTYPES = {kind: dtype for dtype, kind in KINDS.items()}
_TRACED: dict[type, type[TracedNumber]] = {int: TracedInt, float: TracedFloat, bool: TracedBool}
_SYMBOLIC: dict[str, Any] = {
    "int": torch.sym_int,
    "float": torch.sym_float,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "math.sqrt": torch.sym_sqrt,
    "math.log2": lambda x: torch.sym_float(x).__sym_log2__(),
    "math.log": lambda x: torch.sym_float(x).__sym_log2__() * math.log(2),
    "math.pow": lambda x, y: torch.sym_float(x) ** y,
    "operator.not_": torch.sym_not,
}
_LOGICAL = ("operator.and_", "operator.or_", "operator.xor", "operator.not_")
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_TESTS: dict[str, Any] = {
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else a.new_zeros((), dtype=torch.bool),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "is_nonzero": lambda x: x,
    "__contains__": lambda x, item: (x == item).any(),
}
_MOST_GUESSES = 2000
# A `while` loop that has gone on for this many steps is taken to be endless.
_MOST_STEPS_IN_WHILE = 3000
# One on a size is followed for this many rounds.
MOST_ROUNDS = 4
BRANCH_ADVICE = "Write it with `torch.where` or `torch.cond`."


@dataclass
class Guard:
    """A branch on sizes in the model's own code, and the step that holds a loaded model to its side."""

    condition: Any
    step: Step
    place: Place


class SymbolicNumbers:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.sizes = tracer.sizes
        self.guards: list[Guard] = []
        self._flipped: set[Any] = set()
        self._forced: set[Var] = set()
        # The branches on a tensor's values, each with its refusal, and those that are guessed to hold.
        self.guesses: dict[Place, Refusal] = {}
        self.switches: dict[Var, Refusal] = {}
        self.guessed_true: set[Place] = set()
        self.repeated_guesses: set[Place] = set()
        # The classes of the modules that were running at each guess.
        self.guessers: dict[Place, set[type]] = defaultdict(set)
        # The module calls in progress that keep both sides of their branches.
        self.explorers: list[Explorer] = []
        self.loops: list[TracedLoop] = []
        self.finished_loops: list[TracedLoop] = []
        # The loop of each value that lists have been lengthened with.
        self.lengthened: dict[Var, TracedLoop] = {}
        # The checks that hold a loaded model to each guess. Only those of assertions are kept.
        self.assertions: dict[Place, list[Step]] = {}
        # Where sizes are made text, with their symbols and the reason to fix those if the text matters.
        self.texts: dict[Place, tuple[set[sympy.Symbol], Specialisation]] = {}
        self._answers: dict[Any, bool] = {}
        self._first_steps: dict[Place, int] = {}
        # The symbols of the sizes that the model's code has read.
        self.mentioned: set[sympy.Symbol] = set()
        # The global namespaces of the code that flipped a size into a plain number, by identity and by
        # each name in that code that may have done it.
        self.forced_in: dict[tuple[int, str], dict[str, Any]] = {}

    def number(self, kind: type, expression: Dim, target: str, *args: Any) -> Any:
        """Record a step that gives a number, unless that number is fixed and can be a literal."""
        expression = plain(self.sizes.shortened(expression))
        if isinstance(expression, sympy.Basic):
            self.mentioned |= expression.free_symbols
        elif not self._is_kept(args):
            return kind(expression)
        value = Var(DTYPES[kind], None, expression)
        value.step = self.tracer.add(target, tuple(map(self.tracer.tree, args)), {}, value)
        return self.proxy_for(value)

    def _is_kept(self, args: tuple[Any, ...]) -> bool:
        """Stock layers compute with sizes anyway, and a weight's shape does not follow the inputs'."""
        is_weight = type(args[0]) is Var and args[0].tensor is not None
        frames = self.tracer.frames
        return self.sizes.keeps_fixed and bool(frames) and not frames[-1].call.stock and not is_weight

    def proxy_for(self, value: Var) -> TracedNumber:
        kind = KINDS[value.dtype]
        if is_fixed(value):
            node = SymNode(_literal(value.expr), self.sizes.environment, kind, kind(value.expr))
        else:
            node = self.sizes.symbolic(value.expr, kind).node
        return _TRACED[kind](self.tracer, value, node)

    def apply(self, target: str, *operands: Any) -> Any:
        if not all(isinstance(operand, numbers.Number) for operand in operands):
            return repeated(*operands) if target == "operator.mul" and self.tracer.frames else NotImplemented
        exact = functions.resolve(target)
        assert exact is not None
        if not self.tracer.frames:
            return exact(*(self.force(o) if isinstance(o, TracedNumber) else o for o in operands))
        if target not in _LOGICAL or not all(isinstance(operand, bool) for operand in operands):
            # sympy has no arithmetic on conditions.
            operands = tuple(self._counted(o) if type(o) is TracedBool else o for o in operands)
        if target.removeprefix("math.") in OPAQUE_MATH and operands[0].node.hint is None:
            return self.number(float, self.unknown_symbol(float), target, *operands)
        trees = [self.tracer.tree(operand) for operand in operands]
        inner = [self.symbolic(tree) for tree in trees]
        if not any(type(operand) in SYM_TYPES.values() for operand in inner):
            result = exact(*inner)
            if type(result) not in DTYPES or Var not in map(type, trees):
                return result
        else:
            try:
                with without_modes():
                    result = _SYMBOLIC.get(target, exact)(*inner)
            except (TypeError, AttributeError, AssertionError):
                # torch has no symbolic form of it.
                return exact(*(self.force(o) if isinstance(o, TracedNumber) else o for o in operands))
        kind = next((kind for kind, cls in SYM_TYPES.items() if type(result) is cls), type(result))
        if self.sizes.broadcast and not self.tracer.frame.call.stock:
            self._tie_cancelled([tree for tree in trees if type(tree) is Var], plain(result))
        number = self.number(kind, plain(result), target, *operands)
        # `flag is True` and `is_causal=flag` need a real bool, so a comparison counts as a branch at once.
        is_known = type(number) is TracedBool and number.node.hint is not None
        return self.branch(number) if is_known and not keeps_conditions(own_frame()) else number

    def _tie_cancelled(self, operands: list[Var], result: Dim) -> None:
        """Sizes that were broadcast together share a symbol, so `a.size(0) == b.size(0)` is simply true.

        Where it matters like this that they are equal, the loaded model has to check it.
        """
        sizes = self.sizes
        if len(operands) != 2:
            return
        lost = (sizes.axes_of(operands[0].expr) & sizes.axes_of(operands[1].expr)) - sizes.axes_of(result)
        untied = (group for group in sizes.broadcast if not group <= sizes.tied)
        groups = [group for group in untied if set() < sizes.axes_of(sympy.Tuple(*group)) <= lost]
        if not groups or is_assertion(asking_frame()):
            return
        if self._inputs_behind(operands[0]) != self._inputs_behind(operands[1]):
            sizes.tied.update(*groups)

    def _inputs_behind(self, value: Var) -> set[Var]:
        found, queue = {value}, [value]
        for item in queue:
            new = {*leaves((item.step.args, item.step.kwargs), Var)} - found if item.step else set()
            found |= new
            queue += new
        return found.intersection(self.tracer.inputs)

    def _counted(self, condition: TracedBool) -> Any:
        """0 or 1."""
        if is_fixed(condition.value):
            return self.number(int, int(condition.value.expr), "int", condition)
        hint, sources = condition.node.hint, condition.value.expr.free_symbols
        count = (
            plain(self.sizes.environment.unknown_size())
            if hint is None
            else self.sizes.derive(int(hint), sources)
        )
        return self.number(int, count, "int", condition)

    def symbolic(self, leaf: Any) -> Any:
        if type(leaf) is not Var:
            return leaf
        return self.sizes.symbolic(plain(self.sizes.simplify(leaf.expr)), KINDS[leaf.dtype])

    def decide(self, node: SymNode) -> Any:
        """Decide a guard that reached torch's symbolic machinery from outside a kernel."""
        if node.hint is None:
            return None
        if (traced := getattr(node, "traced", None)) is not None:
            return self.branch(traced) if traced.kind is bool else self.force(traced)
        if not isinstance(node.hint, bool) or self.sizes.environment.proves(node.expr) is None:
            self.tracer.specialise([node.expr], "depends on its value")
        return node.hint

    def force(self, number: TracedNumber) -> Any:
        """The example's value, for code that will take nothing but a plain number."""
        expression = number.value.expr
        if not self.tracer.frames:
            if number.node.hint is None:
                raise ExportError(
                    "this number has no value: a cache kept it while the model was being saved."
                )
            return number.node.hint
        if (hint := self.sizes.hint(expression)) is None:
            self.note_forcing()
            raise self.tracer.refusal(
                "it needs a plain Python number where the number depends on a tensor's values",
                "Keep it in a tensor, or loop with `torch.while_loop`.",
            )
        if self.sizes.axes_of(expression):
            source = asking_frame()
            if is_own(source) and running_operator(source) == "%" and not self.tracer.frame.call.stock:
                return number.kind(self._shown(number))  # As in `"%d" % size`.
            self._retrace_for_numel()
            self.note_forcing()
            self.tracer.specialise([expression], "needs it as a plain number")
        elif is_fixed(number.value) and number.value not in self._forced and self._is_kept((number,)):
            self._forced.add(number.value)
            self.note_forcing()
            self.guard(self.number(bool, True, "operator.eq", number, hint).value)
        return number.kind(hint)

    def _retrace_for_numel(self) -> None:
        """It may be `torch.Size.numel` that asks. The next trace gives that code a stand-in."""
        code, known = own_frame().f_code, self.sizes.plan.counts_elements
        if "numel" in code.co_names and code not in known:
            known.add(code)
            raise Retrace

    def text(self, number: TracedNumber, style: str) -> str:
        return "?" if number.node.hint is None else format(self._shown(number), style)

    def _shown(self, number: TracedNumber) -> Any:
        """For text. A probe that flips this place gets another size, to see whether the text matters."""
        hint: Any = number.node.hint
        axes = self.sizes.axes_of(number.value.expr) if self.tracer.frames else ()
        is_custom = bool(axes) and not self.tracer.frame.call.stock
        if is_custom and is_own(source := asking_frame()) and not is_message(source):
            place = source.f_code, source.f_lasti
            reason = Specialisation(f"{self.tracer.where()} makes text of it, and depends on that text")
            self.texts.setdefault(place, (set(), reason))[0].update(axes)
            hint += place in self.sizes.flipped
        return hint

    def note_forcing(self, source: FrameType | None = None) -> None:
        source = source or own_frame()
        for name in forcing_names(source.f_globals) & called_names(source.f_code):
            self.forced_in[id(source.f_globals), name] = source.f_globals

    def guess(self, obstacle: str, test: Var | None) -> bool:
        """Take one side of a branch on a tensor's values. `confirm_guesses` looks at the other."""
        tracer = self.tracer
        switch = None if test is None else tracer.history.switch(test)
        if test and switch and not any(id(buffer.tensor) in self.sizes.plan.buffers for buffer in switch[1]):
            # The file has the buffers' present values. A loaded model checks that they have not changed.
            self.switches |= dict.fromkeys(switch[1], tracer.make_refusal(obstacle, BRANCH_ADVICE))
            if not switch[0]:
                item = tracer.proxy_for(test)
                test = tracer.value(
                    tracer.call(torch.logical_not, (item,), {})
                    if test.shape is not None
                    else self._opposite(item)
                )
            self.guard(test)
            return switch[0]
        if test is not None and (explorer := self._explorer("values")):
            return explorer.decide(self._as_tensor(test))
        # Asked twice about a tensor that nothing has written to, it has to say the same.
        about = object() if test is None else (test, tracer.history.writes(test))
        if about not in self._answers:
            source = asking_frame()
            place = source.f_code, source.f_lasti
            answer = self._answers[about] = self._new_guess(obstacle, place)
            if test is not None:
                holds = test if answer else self.flag("operator.not_", test)
                self.assertions.setdefault(place, []).append(self.guard(holds))
        return self._answers[about]

    def _explorer(self, kind: Kind) -> Explorer | None:
        explorer = self.explorers[-1] if self.explorers else None
        is_running = explorer and explorer.frame is self.tracer.frame and not explorer.frame.call.stock
        return explorer if explorer and is_running and kind in explorer.kinds else None

    def _as_tensor(self, test: Var) -> Var:
        """The calls that give a Python bool have no ONNX operator, so those are spelt with others."""
        step = test.step
        if step is None or not (spell := _TESTS.get(step.target.rpartition(".")[2])):
            return test
        args, kwargs = map_tree(self.tracer.proxy_for, (step.args, step.kwargs))
        with self.tracer:
            return self.tracer.value(spell(*args, **kwargs))

    def follow_copies(self, originals: dict[Step, Step | None], since: int) -> None:
        """These checks replace the traced ones that they were copied from, and the later guards go."""
        guards = {guard.step: guard for guard in self.guards[since:]}
        self.guards[since:] = [
            replace(guards[old], step=new) for new, old in originals.items() if old in guards
        ]
        for checks in (self.tracer.grad_checks, *self.assertions.values()):
            checks += [new for new, old in originals.items() if old in checks]

    def flag(self, target: str, *args: Any, **kwargs: Any) -> Var:
        """Record a call that gives a Python bool, which only a `require` will read."""
        value = Var(torch.bool, None, self.unknown_symbol(bool))
        value.step = self.tracer.add(target, args, kwargs, value)
        return value

    def unknown(self, kind: type) -> TracedNumber:
        """A number that could have any value, and that no step gives."""
        return self.proxy_for(Var(DTYPES[kind], None, self.unknown_symbol(kind)))

    def unknown_symbol(self, kind: type) -> Dim:
        environment = self.sizes.environment
        with environment.ignore_fresh_unbacked_symbols():
            return plain(getattr(environment, f"create_unbacked_sym{kind.__name__}")())

    def _new_guess(self, obstacle: str, place: Place) -> bool:
        self.guessers[place].add(type(self.tracer.frame.module))
        if place in self.guesses:
            self.repeated_guesses.add(place)
        else:
            self.guesses[place] = self.tracer.make_refusal(obstacle, BRANCH_ADVICE)
            self._first_steps[place] = len(self.tracer.history)
        is_long = len(self.tracer.history) - self._first_steps[place] > _MOST_STEPS_IN_WHILE
        if len(self._answers) > _MOST_GUESSES or (is_long and is_in_while_loop()):
            # With a guess that never changes, the loop would never end.
            advice = "Save one round of the loop, or write it with `torch.while_loop`."
            raise self.tracer.refusal("it loops on a tensor's values", advice)
        if place in self.sizes.flipped:
            self.sizes.guards_since_flip = self.sizes.guards_since_flip or 0
        elif self.sizes.guards_since_flip is not None:
            self.sizes.guesses_since_flip[place] = None
        is_spent = self.sizes.flips_once and place in self.repeated_guesses
        return (place in self.guessed_true) != (place in self.sizes.flipped and not is_spent)

    def places(self) -> list[Place]:
        """Where this run has branched."""
        return list(dict.fromkeys([*(guard.place for guard in self.guards), *self.guesses]))

    def _note_extremes(self) -> None:
        """The branch may be inside `min` or `max`, which can be recorded as calls."""
        if not {"min", "max"}.isdisjoint(own_frame().f_code.co_names):
            self.note_forcing()

    def branch(self, test: Any) -> bool:
        if type(test) is bool:
            return test
        if is_fixed(test.value):
            if self._is_kept((test,)) and not is_assertion(asking_frame()):
                self._note_extremes()
                # The other side is not traced, so a later change of sizes has to know of the branch.
                self.guard((test if test.value.expr else self._opposite(test)).value)
            return bool(test.value.expr)
        condition = sympy.sympify(self.sizes.simplify(test.value.expr))
        if (proven := self.sizes.environment.proves(condition)) is not None:
            return proven
        if (taken := self.sizes.hint(condition)) is None:
            if any(frame.f_code is pad_packed_sequence.__code__ for frame, _ in traceback.walk_stack(None)):
                return False  # It only checks that `total_length` is long enough.
            self._note_extremes()
            return self.guess("it branches on a number that depends on a tensor's values", test.value)
        if self.loops and not condition.free_symbols.isdisjoint(self.sizes.indices):
            # `if t == 0` is settled once the first round is apart.
            self._note_extremes()
            self.loops[-1].fail(peel=True)
        if (explorer := self._explorer("sizes")) and not is_assertion(asking_frame()):
            self._note_extremes()
            return explorer.decide(test.value, condition)
        condition = condition if taken else sympy.Not(condition)
        source = own_frame()
        place = source.f_code, source.f_lasti
        if not self.tracer.frame.call.stock and (place in self.sizes.flipped or condition in self._flipped):
            self._flipped.add(condition)
            if len(self._flipped) > MOST_ROUNDS and is_in_while_loop():
                raise self.tracer.refusal("it loops on a size", "")
            self.sizes.guards_since_flip = self.sizes.guards_since_flip or 0
            return not taken
        if self.sizes.guards_since_flip is not None:
            self.sizes.guards_since_flip += 1
        if self.tracer.frame.call.stock:
            # A stock layer comes back with its own checks.
            if isinstance(condition, sympy.Eq):
                self.sizes.equate(condition.lhs, condition.rhs, self.tracer.need())
        elif names_one_size(condition) and is_assertion(asking_frame()):
            self.tracer.specialise([condition], "tests for that very size")
        else:
            if isinstance(condition, sympy.Eq) and not is_assertion(asking_frame()):
                self.sizes.compared.add(frozenset(condition.args))
            self._note_extremes()
            holds = test if taken else self._opposite(test)
            self.guards.append(Guard(condition, self.guard(self.tracer.tree(holds)), place))
        return bool(taken)

    def guard(self, condition: Any) -> Step:
        """Record a check, which makes a loaded model raise where the condition is false."""
        return self.tracer.add("require", (condition,), {}, None)

    def require(self, condition: Any) -> None:
        """Record a check that a loaded model already has."""
        if isinstance(condition, torch.Tensor):
            self.guard(self.tracer.value(condition))
            return
        if isinstance(condition, TracedNumber):
            self.guard(condition.value)
            condition = self.sizes.hint(condition.value.expr) is not False
        if not condition:
            raise CallError("the model does not take inputs of this size")

    def _opposite(self, test: TracedBool) -> Any:
        opposite = not test.value.expr if is_fixed(test.value) else sympy.Not(test.value.expr)
        target, args = opposite_call(test.value)
        return self.number(bool, opposite, target, *args)


def opposite_call(test: Var) -> tuple[str, tuple[Any, ...]]:
    """The target and the arguments of a call that negates a condition on numbers."""
    assert test.step is not None
    if (name := test.step.target.removeprefix("operator.")) in _OPPOSITES:
        return f"operator.{_OPPOSITES[name]}", test.step.args
    return "operator.eq", (test, False)


_literal = lru_cache(maxsize=1024, typed=True)(sympy.sympify)


def names_one_size(condition: Any) -> bool:
    """Whether it holds an axis to one size above 1."""
    is_equality = isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol
    return bool(is_equality and condition.rhs.is_Integer and condition.rhs > 1)
