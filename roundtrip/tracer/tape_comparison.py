"""Telling whether two runs compute the same."""

from typing import Any

from roundtrip.ir.graph import map_tree
from roundtrip.ir.tape import ALIAS, Body, ModuleCall, Step, Var
from roundtrip.tracer.symbolic_sizes import UNKNOWN, SymbolicSizes


def fingerprint(
    call: ModuleCall, sizes: SymbolicSizes, at: SymbolicSizes | None = None, grad: bool = True
) -> list[Any]:
    """A summary of what a run computes, which is equal for equal programs.

    `at` has the run's own sizes. Without `grad`, it does not count where gradients are on.
    """
    return [entry for entry, _ in _entries(call, sizes, at, grad)]


def first_difference(a: ModuleCall, b: ModuleCall, sizes: SymbolicSizes) -> str:
    """The line at which two runs part."""
    pairs = zip(_entries(a, sizes, None, True), _entries(b, sizes, None, True))
    return next((ours[1] or theirs[1] for ours, theirs in pairs if ours[0] != theirs[0]), "")


def _entries(
    call: ModuleCall, sizes: SymbolicSizes, at: SymbolicSizes | None, grad: bool
) -> list[tuple[Any, str]]:
    names: dict[Var, Any] = {}
    found: list[tuple[Any, str]] = []

    def name(leaf: Any) -> Any:
        if type(leaf) is Body:
            inputs = map_tree(name, leaf.inputs)
            visit(leaf.steps)
            return inputs, map_tree(name, leaf.output)
        if type(leaf) is not Var:
            return repr(leaf)
        if leaf.shape is None:
            return UNKNOWN.sub("?", str(sizes.simplify(leaf.expr)))
        if leaf.tensor is not None and leaf not in names:
            values = None if leaf.name else leaf.tensor.detach().flatten()[:4096].tolist()
            names[leaf] = leaf.name or (leaf.dtype, leaf.shape, values)
        if leaf not in names:
            is_alias = leaf.step is not None and leaf.step.target == ALIAS
            names[leaf] = name(leaf.base) if is_alias else len(names)
        return names[leaf]

    def visit(steps: list[Step | ModuleCall]) -> None:
        for step in steps:
            # Only a reentrant checkpoint changes more than memory and time.
            marks = [mark.preserve_rng_state for mark in step.checkpoints if mark.use_reentrant]
            if isinstance(step, ModuleCall):
                found.append(((step.path, marks), step.line))
                visit(step.steps)
            elif step.target not in (ALIAS, "require") and getattr(step.result, "shape", ()) is not None:
                parts = map_tree(name, (step.args, step.kwargs, step.result))
                if at and _attends_to_one(step, at):
                    parts[1]["is_causal"] = _Anything()
                state = step.state if grad else step.state.autocast
                found.append(((step.target, state, marks, parts), step.line))

    map_tree(name, call.arguments)
    visit(call.steps)
    return [*found, (map_tree(name, call.result), "")]


def _attends_to_one(step: Step, at: SymbolicSizes) -> bool:
    """One query on one key is the same, causal or not, and libraries switch it off there."""
    if step.target != "F.scaled_dot_product_attention" or "is_causal" not in step.kwargs:
        return False
    return [at.hint(value.shape[-2]) for value in step.args[:2]] == [1, 1]


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True
