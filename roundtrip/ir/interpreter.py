"""Running a tape with real torch calls."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from roundtrip.ir import functions
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import ALIAS, Body, Step, Tape, Var, flat_steps
from roundtrip.nn.regions import autocast


class Interpreter:
    def __init__(self, known: dict[Var, Any] | None = None) -> None:
        self.known = {} if known is None else known

    def run(self, tape: Tape, inputs: Sequence[torch.Tensor]) -> Tree:
        """What the model returns. Each tensor is freed after its last use."""
        self.known |= dict(zip(tape.inputs, inputs, strict=True))
        steps = list(flat_steps(tape.root.steps))
        last_use = {value: step for step in steps for value in _mentioned(step)}
        kept = set(leaves(tape.root.result, Var))
        for step in steps:
            with autocast(step.state.autocast) if step.state.autocast else nullcontext():
                self.step(step)
            for value in _mentioned(step):
                if last_use[value] is step and value not in kept:
                    self.known.pop(value, None)
        return map_tree(self.read, tape.root.result)

    def read(self, leaf: Any) -> Any:
        if type(leaf) is Body:
            return partial(self._call, leaf)
        if type(leaf) is not Var:
            return leaf
        return self.known[leaf] if leaf in self.known or leaf.tensor is None else leaf.tensor

    def step(self, step: Step) -> None:
        if step.target in (functions.ASSIGN, "require") or _is_for_require(step):
            return
        if step.target == "Tensor.requires_grad":
            return self.bind(step, step.result, False)  # As in the graph.
        args, kwargs = map_tree(self.read, (step.args, step.kwargs))
        function: Any = functions.resolve(step.target)
        self.bind(step, step.result, args[0] if step.target == ALIAS else function(*args, **kwargs))

    def bind(self, step: Step, pattern: Tree, result: Any) -> None:
        if type(pattern) is Var:
            self.known[pattern] = result
        elif isinstance(pattern, tuple | list):
            if len(result) < len(pattern):
                raise ValueError(f"`{step.target}` gives {len(result)} results, not {len(pattern)}")
            for part, item in zip(pattern, result):
                self.bind(step, part, item)

    def _call(self, body: Body, *args: Any) -> Tree:
        self.known |= dict(zip(body.inputs, args))
        for step in flat_steps(body.steps):
            self.step(step)
        return map_tree(self.read, body.output)


def _is_for_require(step: Step) -> bool:
    return step.target == "operator.not_" and step.args[0].shape is not None


def _mentioned(step: Step) -> list[Var]:
    found: list[Any] = leaves((step.args, step.kwargs, step.result), object)
    for body in leaves(step.args, Body):
        found += leaves(body.output, Var) + [x for inner in flat_steps(body.steps) for x in _mentioned(inner)]
    return [leaf for leaf in found if type(leaf) is Var]
