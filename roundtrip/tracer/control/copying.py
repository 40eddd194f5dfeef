"""Copying steps onto other operands, and telling whether two steps differ only in their operands."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import sympy

from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import Body, Dim, ModuleCall, Step, Var, steps_in

Steps = list[Step | ModuleCall]


class Unavailable(Exception):
    """A step reads a value that does not exist where its copy is to stand."""


def results_of(steps: Steps) -> list[Var]:
    return leaves([step.result for step in steps_in(*steps)], Var)


class Copier:
    def __init__(
        self,
        outside: Callable[[Var], Any],
        originals: dict[Step, Step],
        sizes: Mapping[Dim, Dim] | None = None,
    ) -> None:
        """`outside` gives what to read for a value that no copied step made. `sizes` replaces symbols.

        Each copy goes into `originals`, with the traced step that it comes from.
        """
        self._outside, self._originals, self._sizes = outside, originals, sizes
        self.made: dict[Var, Var] = {}

    def read(self, tree: Tree) -> Tree:
        return map_tree(self._leaf, tree)

    def steps(self, steps: Steps) -> Steps:
        return [self._call(step) if isinstance(step, ModuleCall) else self._step(step) for step in steps]

    def _leaf(self, leaf: Any) -> Any:
        if type(leaf) is Body:
            inputs = self._define(leaf.inputs, None)
            return Body(inputs, self.steps(leaf.steps), self.read(leaf.output))
        if type(leaf) is not Var:
            return leaf
        return self.made.get(leaf) or self._outside(leaf)

    def _call(self, call: ModuleCall) -> ModuleCall:
        arguments, args, kwargs = self.read((call.arguments, call.args, call.kwargs))
        borrowed, steps = self._borrowed(call), self.steps(call.steps)
        given = {"arguments": arguments, "args": args, "kwargs": kwargs, "borrowed": borrowed}
        return replace(call, steps=steps, result=self.read(call.result), **given)

    def _step(self, step: Step) -> Step:
        args, kwargs, writes = self.read((step.args, step.kwargs, step.writes))
        new = replace(step, args=args, kwargs=kwargs, writes=writes, borrowed=self._borrowed(step))
        new.result = self._define(step.result, new)
        self._originals[new] = self._originals.get(step, step)
        return new

    def _borrowed(self, step: Step | ModuleCall) -> dict[Any, Var | None]:
        """A dtype or device that was read from a tensor on another path becomes a literal."""
        found: dict[Any, Var | None] = {}
        for option, lender in step.borrowed.items():
            try:
                found[option] = self.read(lender)
            except Unavailable:
                found[option] = None
        return found

    def _define(self, tree: Tree, step: Step | None) -> Tree:
        def define(old: Any) -> Any:
            if type(old) is not Var:
                return old
            shape = old.shape and tuple(map(self._size, old.shape))
            new = replace(old, shape=shape, expr=self._size(old.expr), step=step, base=self.read(old.base))
            self.made[old] = new
            return new

        return map_tree(define, tree)

    def _size(self, dim: Dim) -> Dim:
        if not self._sizes or not isinstance(dim, sympy.Basic):
            return dim
        dim = sympy.sympify(dim.xreplace(self._sizes))
        return int(dim) if dim.is_Integer else dim


class StepPattern:
    """What some steps do, apart from which values they are given. Weights are part of what they do."""

    def __init__(self, steps: Steps, simplify: Callable[[Dim], Dim]) -> None:
        self._simplify = simplify
        self.operands: list[Var] = []
        self.results: list[Var] = []
        self._numbers: dict[Var, int] = {}
        self.text = self._steps(steps)

    def _steps(self, steps: Steps) -> list[Any]:
        return [self._step(step) for step in steps]

    def _step(self, step: Step | ModuleCall) -> Any:
        given = (
            step.state,
            len(step.checkpoints),
            map_tree(self._leaf, (step.args, step.kwargs, step.borrowed)),
        )
        if isinstance(step, ModuleCall):
            arguments, steps = map_tree(self._leaf, step.arguments), self._steps(step.steps)
            return step.path, step.training, given, arguments, steps, map_tree(self._leaf, step.result)
        return step.target, given, self._defined(step.result)

    def _defined(self, tree: Tree) -> Tree:
        for value in leaves(tree, Var):
            self.results.append(value)
            self._numbers[value] = len(self._numbers)
        return map_tree(self._leaf, tree)

    def _leaf(self, leaf: Any) -> Any:
        if type(leaf) is Body:
            return self._defined(leaf.inputs), self._steps(leaf.steps), map_tree(self._leaf, leaf.output)
        if type(leaf) is not Var:
            return repr(leaf)
        if leaf.tensor is not None:
            return leaf
        if leaf not in self._numbers:
            self.operands.append(leaf)
            self._numbers[leaf] = len(self._numbers)
        return self._numbers[leaf], leaf.dtype, map_tree(self._simplify, (leaf.shape, leaf.expr))
