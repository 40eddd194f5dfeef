"""`bind`: fixing inputs to values, followed by constant folding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from roundtrip.edit.core.account import Account
from roundtrip.edit.core.dead_code import AlreadyUnused, remove_unused
from roundtrip.edit.core.draft import editing
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.tapes import bodies_of, places, substitute, tensors_of
from roundtrip.exporters.lower.builder import is_small
from roundtrip.ir import functions
from roundtrip.ir.functions import RANDOM
from roundtrip.ir.graph import leaves
from roundtrip.ir.interpreter import Interpreter
from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import ALIAS, ModuleCall, Step, Var, root_of, steps_in


def bind(
    model: nn.Module,
    values: Mapping[str, Any] | None = None,
    /,
    *,
    example: Any = None,
    dry_run: bool = False,
    **named: Any,
) -> Account:
    """Fix inputs to values. What depends only on those is folded, and untaken branches are removed.

    A number fills an input of any shape. Its dynamic axes follow the other inputs that have them.

    Args:
        values: By the input's name, for names that cannot be keywords.

    >>> saved = roundtrip.to_onnx(lambda x, gain: x * gain, (torch.ones(3), torch.tensor(1.0)))
    >>> model = roundtrip.load(saved)
    >>> account = roundtrip.edit.bind(model, gain=2)
    >>> model(torch.ones(3))
    tensor([2., 2., 2.])
    """
    given = {**(values or {}), **named}
    with editing(model, f"bind {listed(given)}", example, dry_run) as draft:
        # A dropout of a constant is a constant in eval mode alone.
        draft.needs_train_tape = True
        if not given:
            raise Refused("It needs an input and its value", "Give them as in `sr=16000`.")
        bound = {draft.parameter(name): value for name, value in given.items()}
        inputs, idle = draft.interface.inputs, AlreadyUnused(draft)
        kept = {key: item for key, item in inputs.items() if key not in bound}
        if not leaves(kept, TensorSpec):
            raise Refused("The model would have no input left", "Bind fewer.")
        tensors = {key: _as_tensor(value, inputs[key], draft.captured.device) for key, value in bound.items()}
        opened: set[ModuleCall] = set()
        for root in draft.roots:
            old = {key: root.arguments.pop(key) for key in bound}
            folding = _Folding(root)
            for key, value in old.items():
                root.steps[:0] = _filling(value, folding.constant(tensors[key]), inputs[key], kept, root)
            opened |= folding.run()
            root.stock = False
        draft.interface = replace(draft.interface, inputs=kept)
        remove_unused(draft, opened, idle)
        draft.finish("Bind it to another value.")
    return draft.account


def _as_tensor(value: Any, spec: TensorSpec, device: torch.device) -> torch.Tensor:
    try:
        given = torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refused(f"{value!r:.60} is no tensor or number", f"Give one for `{spec.name}`.") from error
    tensor = given.to(device, spec.dtype, copy=True)
    if not spec.dtype.is_floating_point and not torch.equal(tensor.to(given), given):
        raise Refused(
            f"`{spec.name}` is {spec.dtype}, which cannot hold {value!r:.60}", "Give another value."
        )
    shape = spec.shape or ()
    fits = tensor.ndim == len(shape) and all(
        type(d) is not int or d == n for d, n in zip(shape, tensor.shape)
    )
    if tensor.ndim and not fits:
        obstacle = f"`{spec.name}` has the shape {shape}, and the value {tuple(tensor.shape)}"
        raise Refused(obstacle, "Give one of that shape, or a single number.")
    return tensor


def _filling(old: Var, constant: Var, spec: TensorSpec, kept: dict[str, Any], root: ModuleCall) -> list[Step]:
    """The steps that compute a former input from its constant."""
    steps: list[Step] = []

    def add(target: str, args: tuple[Any, ...], result: Var) -> Var:
        result.step = Step(target, args, {}, result, state=root.state)
        steps.append(result.step)
        return result

    if constant.shape or not spec.shape:
        add(ALIAS, (constant,), old)
        return steps
    others = zip(leaves(kept, TensorSpec), tensors_of(root.arguments))
    axes: dict[Any, Any] = {
        dim: (x, axis) for other, x in others for axis, dim in enumerate(other.shape or ()) if dim
    }
    if lost := [axis for axis, dim in enumerate(spec.shape) if type(dim) is not int and dim not in axes]:
        obstacle = f"Axis {lost[0]} of `{spec.name}` is dynamic, and no other input has it"
        raise Refused(obstacle, "Give a tensor, which fixes that size.")
    sizes = [d if type(d) is int else add("Tensor.size", axes[d], Var(torch.int64, None)) for d in spec.shape]
    add("Tensor.repeat", (constant, *sizes), old)
    return steps


class _Folding:
    """Constant folding of one run, from the bound values on."""

    def __init__(self, root: ModuleCall) -> None:
        self._root = root
        self._interpreter = Interpreter()
        self._derived: set[Var] = set()
        self._opened: set[ModuleCall] = set()
        steps = steps_in(root)
        self._written = {root_of(step.writes) for step in steps if step.writes}
        self._written |= {step.args[0] for step in steps if step.target == functions.ASSIGN}

    def constant(self, tensor: torch.Tensor) -> Var:
        self._derived.add(value := Var(tensor.dtype, tuple(tensor.shape), tensor=tensor))
        return value

    def run(self) -> set[ModuleCall]:
        """Returns the calls whose code has changed."""
        self._fold(self._root.steps, [self._root])
        new = {x: value for x, value in self._interpreter.known.items() if x in self._derived}
        for x in tensors_of([*new]):
            new[x] = self.constant(new[x].clone(memory_format=torch.contiguous_format))
        substitute(places(self._root), new)
        return self._opened

    def _fold(self, steps: list[Step | ModuleCall], callers: list[ModuleCall]) -> None:
        pending, kept = steps[::-1], []
        while pending:
            if isinstance(step := pending.pop(), ModuleCall):
                if not step.stock:
                    self._fold(step.steps, [*callers, step])
            elif step.target == "cond" and step.args[0] in self._derived:
                body = bodies_of(step)[not self._interpreter.read(step.args[0])]
                for result, output in zip(step.result, body.output):
                    result.step = Step(ALIAS, (output,), {}, result, state=step.state, path=step.path)
                pending += [*body.steps, *(result.step for result in step.result)][::-1]
                self._opened.update(callers)
                continue
            elif self._computes(step):
                self._opened.update(callers)
                continue
            else:
                for body in bodies_of(step):
                    self._fold(body.steps, callers)
            kept.append(step)
        steps[:] = kept

    def _computes(self, step: Step) -> bool:
        """Run a step that reads only constants. Returns whether it depends on a bound one, and can go."""
        reads, results = leaves((step.args, step.kwargs), Var), leaves(step.result, Var)
        if not results or step.writes or bodies_of(step) or RANDOM.search(step.target):
            return False
        if not all(map(self._is_constant, reads)) or not self._written.isdisjoint(map(root_of, results)):
            return False
        if step.target != ALIAS and not all(is_small(value.shape or ()) for value in results):
            return False
        try:
            with torch.no_grad():
                self._interpreter.step(step)
        except (RuntimeError, IndexError, ValueError):
            return False  # It may be on a side of a branch that is never taken.
        if is_derived := not self._derived.isdisjoint(reads) and results[0] in self._interpreter.known:
            self._derived.update(results)
        return is_derived

    def _is_constant(self, value: Var) -> bool:
        if value.tensor is None:
            return value in self._interpreter.known
        return not (isinstance(value.tensor, nn.Parameter) or value in self._written or value.tensor.is_meta)
