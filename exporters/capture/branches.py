"""What lies on the other side of a model's branches on sizes: the same program, an error, or another."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import sympy

from roundtrip.exporters.capture.frames import raised_on_purpose
from roundtrip.exporters.capture.kernels import KernelError
from roundtrip.exporters.capture.numbers import Guard
from roundtrip.exporters.capture.run import Run
from roundtrip.exporters.capture.sizes import Pin, Sizes, evaluate, input_of
from roundtrip.exporters.capture.tracer import Refusal
from roundtrip.exporters.tape import ALIAS, Body, Call, Step, Value
from roundtrip.program.graph import map_tree

# Each look at another side is a whole trace. Axes with more branches than this are pinned.
PROBES = 8


def settle(run: Run, trace_at: Callable[[Sizes], Run]) -> set[Step]:
    """Pin the axes that the program depends on. Returns the checks that turn out not to be needed."""
    sizes, guards = run.tracer.sizes, run.tracer.numbers.guards
    if not guards:
        return set()
    expected = outline(run.root, sizes)
    harmless: set[Any] = set()
    looked: set[Any] = set()
    # Each branch, with the sizes at which it was met: one may show only on another's other side.
    queue = [(guard, sizes.hints) for guard in guards]
    budget = PROBES
    for guard, hints in queue:
        condition = sympy.sympify(sizes.simplify(guard.condition))
        if guard.condition in harmless or condition in looked or not sizes.axes_of(condition):
            continue
        looked.add(condition)
        differs = bool(condition.free_symbols & sizes.derived.keys())
        for witness in islice(_witnesses(condition, hints), 0 if differs else 3):
            budget -= 1
            # Where torch itself fails at one size, another may still get through.
            differs = budget < 0 or not isinstance(condition, sympy.Rel) or isinstance(condition, sympy.Eq)
            if budget < 0:
                break
            other = Sizes(witness)
            other.settled = dict(sizes.settled)
            try:
                probe = trace_at(other)
            except Refusal as refusal:
                if isinstance(refusal.__cause__, KernelError):
                    continue
                differs = refusal.__cause__ is None or not raised_on_purpose(refusal.__cause__)
                break
            differs = outline(probe.root, sizes, other) != expected
            if not differs:
                harmless |= {g.condition for g in guards if evaluate(g.condition, witness) is False}
                new = probe.tracer.numbers.guards
                queue += [(g, witness) for g in new if sympy.Not(g.condition) not in harmless | looked]
            break
        if differs and _relates_inputs(condition, sizes):
            # `if mask.shape[1] < ids.shape[1]: pad` needs the axes to keep in step, not to be fixed.
            a, b, *more = sizes.axes_of(condition)
            if not more and sizes.hints[a] == sizes.hints[b]:
                sizes.tied |= {a, b}
                sizes.equate(a, b, Pin(_place(guard)))
                return set()
        elif differs:
            reason = (
                f"has more than {PROBES} branches on it"
                if budget < 0
                else "takes another path at other sizes"
            )
            sizes.pin(condition, Pin(f"{_place(guard)} {reason}", by_branch=True))
            return set()
    return {guard.step for guard in guards if guard.condition in harmless}


def _relates_inputs(condition: Any, sizes: Sizes) -> bool:
    """Whether it compares the sizes of several inputs, and the example has them just equal."""
    if len({input_of(symbol) for symbol in sizes.axes_of(condition)}) < 2 or not isinstance(
        condition, sympy.Rel
    ):
        return False
    gap = sympy.expand(condition.lhs - condition.rhs)
    return sizes.hint(gap) == 0 and all(abs(gap.coeff(symbol)) == 1 for symbol in gap.free_symbols)


def _place(guard: Guard) -> str:
    return (
        f"`{guard.step.path}` at {guard.step.line}" if guard.step.path else f"the code at {guard.step.line}"
    )


def _witnesses(condition: Any, hints: dict[sympy.Symbol, int]) -> Iterator[dict[sympy.Symbol, int]]:
    """Sizes at which the condition fails. Multiples come first: they suit models that need divisibility."""
    bounds = sorted({abs(int(number)) for number in condition.atoms(sympy.Number) if number.is_finite})
    symbols = sorted(condition.free_symbols, key=str)
    for group in [*([symbol] for symbol in symbols), *([symbols] if symbols[1:] else [])]:
        size = hints[group[0]]
        tries = [size * 2, size // 2, *((bound // size + 1) * size for bound in bounds), 1, 2]
        tries += [hints[other] for other in symbols] + [
            bound + step for bound in bounds for step in (0, 1, -1)
        ]
        tries += [size + step for step in (*range(1, 33), 48, 64, 96, 128)] + [
            size * 2**k for k in range(2, 20)
        ]
        tries += [size >> k for k in range(2, 12)]
        for attempt in dict.fromkeys(attempt for attempt in tries if attempt > 0):
            witness = hints | dict.fromkeys(group, attempt)
            try:
                if evaluate(condition, witness) is False:
                    yield witness
            except ZeroDivisionError:
                continue


def outline(call: Call, sizes: Sizes, at: Sizes | None = None) -> list[Any]:
    """What a run computes, in a form that is equal for equal programs. `at` has the run's own sizes."""
    names: dict[Value, Any] = {}
    found: list[Any] = []

    def name(leaf: Any) -> Any:
        if type(leaf) is Body:
            return map_tree(name, leaf.inputs), visit(leaf.steps), map_tree(name, leaf.output)
        if type(leaf) is not Value:
            return repr(leaf)
        if leaf.shape is None:
            return str(sizes.simplify(leaf.expr)).partition("u")[0]
        if leaf.tensor is not None and leaf not in names:
            names[leaf] = leaf.name or (
                leaf.dtype,
                leaf.shape,
                leaf.tensor.detach().flatten()[:4096].tolist(),
            )
        if leaf not in names:
            is_alias = leaf.step is not None and leaf.step.target == ALIAS
            names[leaf] = name(leaf.base) if is_alias else len(names)
        return names[leaf]

    def visit(steps: list[Step | Call]) -> None:
        for step in steps:
            if isinstance(step, Call):
                found.append(step.path)
                visit(step.steps)
            elif step.target not in (ALIAS, "require") and getattr(step.result, "shape", ()) is not None:
                parts = map_tree(name, (step.args, step.kwargs, step.result))
                if at and _attends_to_one(step, at):
                    parts[1]["is_causal"] = _Anything()
                found.append((step.target, step.state, parts))

    map_tree(name, call.arguments)
    visit(call.steps)
    return [*found, map_tree(name, call.result)]


def _attends_to_one(step: Step, at: Sizes) -> bool:
    """One query on one key is the same, causal or not, and libraries switch it off there."""
    if step.target != "F.scaled_dot_product_attention" or "is_causal" not in step.kwargs:
        return False
    return [at.hint(value.shape[-2]) for value in step.args[:2]] == [1, 1]


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True
