"""Walks a tape and applies each step's rule."""

import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.aliasing import Aliasing, with_further_results
from roundtrip.exporters.lower.broadcast_axes import told_apart
from roundtrip.exporters.lower.builder import Builder, is_small, size_functions, stored_type
from roundtrip.exporters.lower.complex_tensors import complex_rule, stored_index
from roundtrip.exporters.lower.fallback import export_alone
from roundtrip.exporters.lower.packed import packed_form
from roundtrip.exporters.lower.python_functions import compute
from roundtrip.exporters.lower.registry import ExportRule, find_rule
from roundtrip.ir import functions, tape
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.memory_layout import as_real
from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import ModuleCall, Var
from roundtrip.onnx.graph import Node, Value
from roundtrip.onnx.numbers import Number
from roundtrip.onnx.opaque_nodes import ML
from roundtrip.onnx.schemas import NEWEST_OPSET, TooOld, can_cast

_NO_NODES = (functions.ASSIGN, "require")
_NEVER_EMPTY = re.compile(r"conv|pool|view|reshape|flatten|interpolate|fold|shuffle|stft|onnx_op")
_SIZE_READS = ("Tensor.size", "Tensor.numel")
# Calls whose result is not fixed by their arguments, and those that are not torch's own.
_NOT_FOLDED = re.compile(
    rf"{functions.RANDOM.pattern}|empty|attention|^torch\.ops\.|^(?!torch\.|Tensor\.|F\.|operator\.)"
)


@dataclass
class Unexportable(Exception):
    """A step cannot be expressed in ONNX."""

    step: tape.Step
    reason: Exception

    @property
    def culprit(self) -> str:
        layer = f"`{self.step.path}`" if self.step.path else "the model's `forward`"
        return f"`{self.step.target}` in {layer}"

    def text(self, when: str, advice: str, hints: dict[Any, int]) -> str:
        line = f"\n  {self.step.line}" if self.step.line else ""
        reason = tape.without_symbols(str(self.reason), hints)
        return f"cannot export {self.culprit}{when}: {reason}.{line}\n{advice}"


@contextmanager
def _attributed_to(step: tape.Step | None) -> Iterator[None]:
    try:
        yield
    except (TooOld, NotImplementedError) as reason:
        raise Unexportable(step or tape.Step("return", (), {}), reason) from reason


def _size_functions(values: list[Var]) -> set[tape.Dim]:
    return {part for value in values for dim in value.shape or () for part in size_functions(dim)}


def _zipped(op: Builder, scores: Value, keys: tuple[int | str, ...]) -> Value:
    """A map from the keys to the scores, for each row."""
    labels: dict[str, Any] = {"classlabels_strings" if type(keys[0]) is str else "classlabels_int64s": keys}
    return op.node("ZipMap", op.cast(scores, torch.float32), domain=ML, **labels)


class Engine:
    def __init__(self, op: Builder, with_vars: bool) -> None:
        self.op, self._with_vars = op, with_vars
        # Weakly, or each would keep the other and the weights until a collection.
        op.inline = partial(Engine._inline, weakref.proxy(self))
        # The value of each weight that is read, and its tensor, by name.
        self.weights: dict[str, tuple[Value, torch.Tensor]] = {}
        # The weights that a call changes, with the types of their new values, which are the last outputs.
        self.state: list[TensorSpec] = []
        # The tape's `Var` for each value that a step makes, if `with_vars` asks for it.
        self.traced: dict[Value, Var] = {}
        self._memory = Aliasing(op)
        self._refusals: dict[Node, Unexportable] = {}

    def run_tape(self, run: tape.Tape, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> None:
        self.op.hints = dict(run.hints)
        with told_apart(self.op, run):
            self._run_tape(run, inputs, outputs)

    def _run_tape(self, run: tape.Tape, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> None:
        op = self.op
        for traced, spec in zip(run.inputs, inputs, strict=True):
            if spec.dtype.is_complex:
                raise ExportError(f"the input `{spec.name}` is complex. Pass `torch.view_as_real` of it.")
            if can_cast(spec.dtype, NEWEST_OPSET) and not can_cast(spec.dtype, op.opset):
                raise Unexportable(tape.Step(spec.name, (), {}), TooOld(f"there is no {spec.dtype}"))
            value = Value.of(traced.dtype, traced.shape or (), spec.wrappers)
            op.graph.inputs.append(op.packing.add_source(value))
            op.axes.update(*[dim.free_symbols for dim in value.shape if type(dim) is not int])
            op.repeated.update(
                dim for dim in value.shape if type(dim) is not int and value.shape.count(dim) > 1
            )
            self._bind(traced, value)
        self._run(run.root.steps)
        op.path = ""
        for spec in outputs:
            if spec.dtype.is_complex:
                raise ExportError(f"the output `{spec.name}` is complex. Return `torch.view_as_real` of it.")
        results = []
        for traced, spec in zip(run.outputs, outputs, strict=True):
            with _attributed_to(traced.step):
                result = packed_form(op.cast(self._read(traced), spec.dtype))
                results.append(_zipped(op, result, spec.keys) if spec.keys else result)
        for old, new in run.state.items():
            if new.dtype.is_complex:
                raise ExportError(
                    f"each call changes the complex `{old.name}`. Store `torch.view_as_real` of it."
                )
            with _attributed_to(new.step):
                results.append(self._read(new))
            self.state.append(
                TensorSpec(old.name, new.dtype, tuple(d if type(d) is int else None for d in new.shape or ()))
            )
        op.finish(results)
        op.graph.inputs = list(map(op.packing.declared, op.graph.inputs))
        self.weights = {name: (op.packing.declared(x), data) for name, (x, data) in self.weights.items()}
        op.graph.remove_dead_nodes()
        with _attributed_to(tape.Step("as_packed", (), {})):
            op.packing.check_casts()
        for node, refusal in self._refusals.items():
            if node.graph is not None:
                raise refusal

    def _run(self, steps: list[tape.Step | ModuleCall]) -> None:
        for step in tape.flat_steps(steps):
            result = step.result
            if step.target in _NO_NODES or _is_lazy(step):
                continue
            if step.target == tape.ALIAS:
                self._read(step.args[0])
                self._memory.alias(result, step.args[0])
                continue
            if step.target == functions.WITH_BACKWARD:
                for new, old in zip(result, step.args[2], strict=True):
                    self._read(old)
                    self._memory.alias(new, old)
                continue
            self.op.path = step.path
            with _attributed_to(step):
                self._step_with_writes(step) if step.target in ("cond", "for_range") else self._step(step)

    def _step_with_writes(self, step: tape.Step) -> None:
        """What the bodies write into tensors from outside becomes further results."""
        written = {old: Var(old.dtype, old.shape) for old in tape.written_by([step])}
        self._step(with_further_results(step, written))
        for old, new in written.items():
            self._memory.write(old, self._read(new))
        sources = [body.output for body in step.args[1:]] if step.target == "cond" else [step.args[4:]]
        for result, *options in zip(step.result, *sources):
            self._memory.choose(result, leaves(options, Var))

    def _step(self, step: tape.Step) -> None:
        if self._memory.is_written_already(step):
            return
        # Reading a size may lower the steps that computed it, so this comes before anything else.
        arguments = map_tree(self._read, (step.args, step.kwargs))
        try:
            values = self._call(step, arguments)
        except (TooOld, NotImplementedError) as reason:
            values = self._refused(step, arguments, reason)
        if step.writes is not None and not _reshapes_in_place(step):
            self._memory.write(step.writes, values[0])
        for index, (traced, value) in enumerate(zip(leaves(step.result, Var), values)):
            if self._with_vars and type(value) is Value:
                self.traced.setdefault(value, traced)
            if traced.base is None:
                self._bind(traced, value)
            elif traced.base is step.writes and not _reshapes_in_place(step):
                self._memory.alias(traced, traced.base)
            else:
                subscript = (stored_index(traced, arguments[0][1]),) if "getitem" in step.target else None
                self._memory.view(traced, value, partial(self._view_again, step, arguments, index), subscript)

    def _refused(self, step: tape.Step, arguments: Tree, reason: Exception) -> list[Value]:
        """Placeholders for a step's results. It is an error only if an output depends on them."""
        expected = leaves(step.writes if step.result is None else step.result, Var)
        if any(x.shape is None or x.wrappers for x in expected):
            raise reason
        outputs = [Value.of(*stored_type(x)) for x in expected]
        node = self.op.append(self.op.operation("", len(outputs)), leaves(arguments, Value), outputs)
        self._refusals[node] = Unexportable(step, reason)
        return outputs

    def _view_again(self, step: tape.Step, arguments: Tree, index: int, base: Value) -> Value:
        """What a view shows of other contents."""
        viewed = leaves(step.result, Var)[index].base
        originals = iter(leaves((step.args, step.kwargs), object))
        arguments = map_tree(lambda leaf: base if next(originals) is viewed else leaf, arguments)
        dtype = base.dtype if viewed and base.dtype != stored_type(viewed)[0] else None
        return self._call(step, arguments, dtype)[index]

    def _call(self, step: tape.Step, arguments: Tree, dtype: torch.dtype | None = None) -> list[Value]:
        """The step's results, or the new contents of the tensor that it writes."""
        op = self.op
        result = step.writes if step.result is None else step.result
        if dtype:
            result = map_tree(lambda x: x and Var(dtype, x.shape), result)
        expected = leaves(result, Var)
        if not expected:
            return []
        if step.state.autocast and step.writes is None and expected[0].dtype.is_floating_point:
            arguments = map_tree(partial(self._autocast, expected[0].dtype), arguments)
        if "as_strided_" in step.target:
            raise NotImplementedError("it depends on how a tensor lies in memory, which ONNX does not say")
        op.result = result
        if _NEVER_EMPTY.search(step.target):
            op.positive |= _size_functions(expected) - _size_functions(leaves(step.args, Var))
        reason: Exception | None = None
        is_complex = any(x.dtype.is_complex for x in leaves((step.args, step.kwargs, result), Var))
        rule = complex_rule(step) if is_complex else find_rule(step.target)
        if not is_complex and (folded := self._fold(step, arguments, expected)):
            return self._conform(folded, expected)
        if rule:
            try:
                return self._conform(rule(op, *arguments[0], **arguments[1]), expected)
            except NotImplementedError as error:
                reason = error
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                if isinstance(rule, ExportRule) and not rule.is_built_in:
                    raise
                reason = NotImplementedError(f"its rule does not cover these arguments ({error!r})")
        return self._conform(export_alone(op, step, arguments, reason), expected)

    def _autocast(self, dtype: torch.dtype, leaf: Any) -> Any:
        return self.op.cast(leaf, dtype) if type(leaf) is Value and leaf.dtype.is_floating_point else leaf

    def _fold(self, step: tape.Step, arguments: Tree, expected: list[Var]) -> list[Value]:
        """Constant folding: run a call that reads only constants."""
        if any(x.constant is None for x in leaves(arguments, Value)) or _NOT_FOLDED.search(step.target):
            return []
        function = functions.resolve(step.target)
        if function is None or not all(x.shape is not None and is_small(x.shape) for x in expected):
            return []

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Value) and leaf.constant is not None:
                return leaf.constant.clone()
            is_device = isinstance(leaf, torch.device) or str(leaf).startswith(("cuda", "meta", "mps"))
            return torch.device("cpu") if is_device else leaf

        args, kwargs = map_tree(real, arguments)
        # A constant is not laid out as the tensor that it stands for, so it may not allow the same views.
        if step.target == "Tensor.view" and not leaves((args, kwargs), torch.dtype):
            args = (args[0].contiguous(), *args[1:])
        try:
            with torch.autocast("cpu", enabled=False):
                result = function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            return []  # Leave the call to its rule.
        result = args[0] if result is None else result
        tensors = result if isinstance(result, tuple | list) else [result]
        return [self.op.constant(tensor.detach()) for tensor in tensors if isinstance(tensor, torch.Tensor)]

    def _conform(self, results: Tree, expected: list[Var]) -> list[Value]:
        op = self.op
        found = [leaf for leaf in leaves(results, object) if leaf is not None]
        if len(found) != len(expected):
            raise NotImplementedError(f"its rule returns {len(found)} results, not {len(expected)}")
        values: list[Value] = []
        for value, traced in zip(found, expected):
            dtype, shape = stored_type(traced)
            if shape is None:
                natural = isinstance(value, Number) and value.natural
                values.append(Number(op, op.vector([value], dtype), traced.expr, natural))
                continue
            if type(value) is Value and value.known_shape is None:
                value.declare(shape, dtype if value.producer and value.producer.domain else None)
            value = op.cast(value, dtype)
            if not value.wrappers and not _fits(value.shape, shape):
                raise NotImplementedError(f"its rule returns the shape {value.shape}, not {shape}")
            values.append(op.declare(value, shape))
        return values

    def _bind(self, traced: Var, value: Value) -> None:
        if type(value) is Value:
            self.op.declare(value, stored_type(traced)[1] or ())
        self._memory.store(traced, value)

    def _read(self, leaf: Any) -> Any:
        if type(leaf) is tape.Body:
            return partial(self._run_body, leaf)
        if type(leaf) is not Var:
            return leaf
        if leaf not in self._memory:
            if leaf.tensor is None:
                return self._number(leaf)
            weight = (self.op.packing.add_source(Value.of(*stored_type(leaf))), as_real(leaf.tensor))
            self._memory.store(leaf, self.weights.setdefault(leaf.name, weight)[0], everywhere=True)
        return self._memory.read(leaf)

    def _number(self, traced: Var) -> Any:
        """Sizes are lowered where they are first needed, from a tensor that has them if there is one."""
        op, step = self.op, traced.step
        assert step
        if step.target == tape.ALIAS:
            return self._read(step.args[0])
        if step.target == "Tensor.requires_grad":
            return Number(op, op.vector([False], torch.bool))
        key = traced if op.is_ambiguous(traced.expr) else traced.expr
        if known := op.memo.get(("number", key)):
            return known
        if place := op.memo.get(("size", key)):
            return op.size(*place)
        args = map_tree(self._read, step.args)
        if step.target in _SIZE_READS:
            found = op.size(*args) if step.target == "Tensor.size" else op.numel(*args)
        else:
            found = compute(op, step.target, *args)
        natural = isinstance(found, Number) and (found.natural or bool(traced.expr.is_nonnegative))
        number = Number(op, op.vector([found], traced.dtype), traced.expr, natural)
        op.memo["number", key] = number
        return number

    def _inline(self, body: tape.Body, *arguments: Value) -> Tree:
        op, count = self.op, len(self._refusals)
        state = op.result, op.path, op.memo
        try:
            output = self._run_body(body, *arguments)
        except Unexportable as error:
            raise error.reason from None
        finally:
            op.result, op.path, op.memo = state
        if refused := list(self._refusals.items())[count:]:
            needed: set[Value | None] = set(leaves(output, Value))
            for node in reversed(op.graph.nodes):
                if not needed.isdisjoint(node.outputs):
                    needed.update(node.needs(), *[graph.outputs for graph in node.graphs.values()])
            for node, refusal in refused:
                if not needed.isdisjoint(node.outputs):
                    raise refusal.reason
        return output

    def _run_body(self, body: tape.Body, *arguments: Value) -> Tree:
        """Rules get a `Body` as a function, which adds its nodes to the graph being built."""
        op = self.op
        result, path, memo = op.result, op.path, op.memo
        # A second call of the body has the same expressions for other numbers.
        op.memo = memo.new_child()
        with self._memory.nested():
            for traced, value in zip(body.inputs, arguments, strict=True):
                is_number = traced.shape is None
                self._bind(traced, Number(op, op.vector([value], traced.dtype)) if is_number else value)
            self._run(body.steps)
            output = map_tree(self._read, body.output)
        op.result, op.path, op.memo = result, path, memo
        return output


def _is_lazy(step: tape.Step) -> bool:
    """Whether a step makes a number that is lowered only if it is needed."""
    if type(step.result) is not Var or step.result.shape is not None:
        return False
    # A Python bool that is asked of a tensor is read only by `require`.
    if step.result.dtype == torch.bool and step.target != "Tensor.item":
        return True
    return step.target in _SIZE_READS or all(x.shape is None for x in leaves(step.args, Var))


def _reshapes_in_place(step: tape.Step) -> bool:
    return bool(
        re.fullmatch(r"\w+\.((un)?squeeze|t|transpose|swapaxes|swapdims|detach|requires_grad)_", step.target)
    )


def _fits(found: tuple[tape.Dim, ...], wanted: tuple[tape.Dim, ...]) -> bool:
    return len(found) == len(wanted) and all(
        a == b for a, b in zip(found, wanted) if type(a) is type(b) is int
    )
