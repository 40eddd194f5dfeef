"""The translator, which runs each node's rule on proxies and records its calls."""

import inspect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, get_origin

import torch
from onnx import TensorProto

from roundtrip import budget
from roundtrip.errors import FileError, UnsupportedError
from roundtrip.importers.binding import Bound, as_numbers, bind, signature
from roundtrip.importers.frontend import shape_arithmetic
from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.control_flow import OPERATORS as CONTROL_FLOW
from roundtrip.importers.frontend.opaque import OPAQUE
from roundtrip.importers.patterns.layer import RECOGNISED, RecognisedLayer
from roundtrip.importers.translate import control_flow, opaque, parameters
from roundtrip.importers.translate.proxy import Known, Opaque, TensorProxy, proxy_for
from roundtrip.importers.translate.recorder import Recorder
from roundtrip.ir.graph import Attr, Ref
from roundtrip.onnx.dtypes import HOLDING_DTYPES, PACKED_DTYPES
from roundtrip.onnx.graph import Graph, Node, Value
from roundtrip.onnx.types import FLOATS, Dim

# A saved model needs these very nodes: runtimes fuse quantised ones, and an empty list or None has no type.
_QUANTISED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
_KEPT = (*_QUANTISED, "QLinear", "SequenceEmpty", "Optional")
_FIRST_WITH_SEQUENCES = 11


class Translator:
    """Each of the graph's values is a `TensorProxy`, a list of them, None, or `Opaque`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.shapes: dict[Ref, tuple[Dim | None, ...]] = {}
        # By name in `recorder.tensors`.
        self.constants: dict[str, Value] = {}
        self.parameters: set[str] = set()
        self._items: dict[Value, Any] = {}
        self._checked: set[Any] = set()

    def graph(self, graph: Graph) -> tuple[tuple[Ref, ...], list[Any]]:
        """Record a graph. Returns its inputs and its outputs."""
        inputs = self.fresh(graph.inputs)
        for node in graph.nodes:
            try:
                self._node(node)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"cannot load the {node.op_type} node {node.name!r}: {error}"
                ) from None
        return inputs, [self.whole(self._marked(self.item(value), value), value) for value in graph.outputs]

    def named(self, graph: Graph) -> dict[str, Ref]:
        """The tensors that a recorded graph computes, by the file's names."""
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        return {
            name: item.known.ref
            for value in values
            if type(item := self._items.get(value)) is TensorProxy and type(item.known.ref) is Ref
            for name in (value.names if value.producer else (value.name, *value.names))
        }

    def whole(self, item: Any, value: Value | None) -> Any:
        """A list of proxies as one sequence value, for a graph's output or a call that is not traced."""
        if type(item) is not list or value is None or not value.is_sequence:
            return item
        ref = self.recorder.ref()
        empty = {} if item else {"dtype": int(value.code or TensorProto.FLOAT)}
        operator = "SequenceConstruct" if item else "SequenceEmpty"
        self.recorder.emit(ref, "onnx_op", [operator, *item], {"opset": _FIRST_WITH_SEQUENCES, **empty})
        return Opaque(ref)

    def fresh(self, values: Iterable[Value]) -> tuple[Ref, ...]:
        """New references for values that a call or a function's parameters will give."""
        refs = {value: self.recorder.ref() for value in values}
        for value, ref in refs.items():
            self.define(value, Opaque(ref) if value.type.wrappers else proxy_for(Known(self.recorder, ref)))
        return tuple(refs.values())

    def define(self, value: Value, item: Any) -> None:
        if type(item) is TensorProxy and type(ref := item.known.ref) is Ref:
            known, (dtype, shape, _) = item.known, value.type
            known.dtype = known.dtype or HOLDING_DTYPES.get(dtype)
            if shape is not None and not value.is_sequence:
                known.shape = self.shapes[ref] = shape
        budget.spend(len(item) if type(item) is list else 0)
        self._items[value] = item

    def item(self, value: Value | None) -> Any:
        if value is None or value in self._items:
            return self._items.get(value)  # type: ignore[arg-type]
        tensor = value.constant
        assert tensor is not None
        trains = parameters.trains(value)
        known = Known(self.recorder, self.recorder.hold(tensor), tensor.dtype, value.known_shape)
        assert type(known.ref) is Attr
        self.constants[known.ref.path] = value
        if trains:
            self.parameters.add(known.ref.path)
        else:
            known.constant, known.numbers = tensor, value.numbers
        item = proxy_for(known)
        # Each reader of a small constant gets its own, so that sharing it does not tie modules together.
        if trains or tensor.numel() > shape_arithmetic.LONGEST:
            self._items[value] = item
        return item

    def _marked(self, item: Any, value: Value | None) -> Any:
        """Wrap a tensor of under 8 bits in `as_packed`, since its dtype is a wider one that holds it."""
        if value is None or value.type.code not in PACKED_DTYPES or type(item) is not TensorProxy:
            return item
        known = Known(self.recorder, ref := self.recorder.ref(), item.known.dtype, item.known.shape)
        self.recorder.emit(ref, "as_packed", [item, TensorProto.DataType.Name(value.code).lower()], {})
        return proxy_for(known)

    def _node(self, node: Node) -> None:
        standard = "" if node.domain else node.op_type
        if standard in shape_arithmetic.OPERATORS and self._arithmetic(node):
            return
        inputs = [self.item(value) for value in node.inputs]
        self.recorder.begin(node, inputs)
        inputs = list(map(self._marked, inputs, node.inputs))
        if standard in CONTROL_FLOW:
            return control_flow.translate(self, node, inputs)
        if node.domain == OPAQUE:
            return opaque.translate(self, node, inputs)
        results: Sequence[Any] | None
        if standard == "Identity":
            results = inputs
        elif node.domain == RECOGNISED:
            if type(node.rule) is RecognisedLayer:
                returned = self.recorder.call_layer(node.rule, inputs, {})
            else:
                with self.recorder:
                    returned = node.rule(*inputs)
            results = returned if isinstance(returned, tuple) else [returned]
        elif (results := self._by_rule(node, inputs)) is None:
            return
        for value, result in zip(node.outputs, results):
            self.define(value, result)

    def _arithmetic(self, node: Node) -> bool:
        """Keep the node in Python numbers, if it computes with sizes."""
        output, name = node.outputs[0], node.op_type
        dtype = output.type.code
        exact = dtype in shape_arithmetic.DTYPES or (name == "Cast" and dtype in shape_arithmetic.HOLD_SIZES)
        if not exact or not node.inputs:
            return False
        inputs: list[Any] = []
        source = None
        for value in node.inputs:
            item = self.item(value) if name in ("Shape", "Size") else self._items.get(value)  # type: ignore[arg-type]
            if type(item) is TensorProxy:
                known = item.known
                source = source or known.source or known.ref
                if name in ("Shape", "Size") and known.numbers is None and known.shape is not None:
                    self.recorder.begin(node, ())
                    inputs.append([item.measured(axis) for axis in range(len(known.shape))])
                    continue
                numbers = known.numbers
            else:
                numbers = value.numbers if value and value.constant is not None else None
            if numbers is None and value is not None:
                return False
            inputs.append(shape_arithmetic.shape_of(numbers) if name in ("Shape", "Size") else numbers)
        self.recorder.begin(node, ())
        numbers = shape_arithmetic.evaluate(name, inputs, node.attributes)
        if numbers is not None:
            shape = tuple(shape_arithmetic.shape_of(numbers))
            self._items[output] = proxy_for(
                Known(self.recorder, None, HOLDING_DTYPES[dtype], shape, numbers, None, source)
            )
        return numbers is not None

    def _by_rule(self, node: Node, inputs: list[Any]) -> Sequence[Any] | None:
        """The rule's results. If it cannot be traced, one call of `onnx_op` defines the node's outputs."""
        operation = node.operation
        bound = operation.rule or bind(
            node.domain, node.op_type, node.version, operation.settings, operation.outputs
        )
        arguments = [*map(_as_numbers, inputs, node.inputs, bound.numbers), *inputs[len(bound.numbers) :]]
        padded = arguments + [None] * (bound.required - len(arguments))
        needs_values = any(kind and type(item) is TensorProxy for kind, item in zip(bound.numbers, arguments))
        if _is_traced(node) and not needs_values and not any(type(item) is Opaque for item in inputs):
            try:
                with self.recorder:
                    results = bound.results(bound.function(*padded, **bound.keywords))
                if all(map(_fits, results, node.outputs)):
                    return results
            except UnsupportedError:
                raise
            except Exception:  # A proxy can make a rule fail in any way that a tensor would not.
                pass
        self._check_rule(node, bound, padded)
        # With no schema to say what type a number had, it has to stay a tensor.
        given = inputs if node.domain else list(map(_in_its_shape, arguments, inputs))
        self._call_rule(node, bound, [self.whole(*pair) for pair in zip(given, node.inputs)])
        return None

    def _check_rule(self, node: Node, bound: Bound, padded: list[Any]) -> None:
        """Run the start of a rule that `forward` will call, so that what it refuses is refused now."""
        key = node.operation, *[value and value.type for value in node.inputs]
        if key in self._checked and not any(bound.numbers):
            return
        self._checked.add(key)
        with self.recorder.block(), self.recorder:
            try:
                bound.results(inspect.unwrap(bound.function)(*padded, **bound.keywords))
            except UnsupportedError:
                raise
            except Exception:  # It has come to something that needs real tensors.
                pass

    def _call_rule(self, node: Node, bound: Bound, arguments: list[Any]) -> None:
        settings = node.operation.settings
        try:
            signature(bound.function).bind(*bound.arguments(*[None] * len(arguments)), **bound.keywords)
        except TypeError as error:
            raise FileError(
                f"the inputs of the {node.op_type} node {node.name!r} do not fit it: {error}."
            ) from None
        if taken := settings.keys() & {"opset", "domain", "outputs"}:
            raise UnsupportedError(f"an attribute cannot be called {min(taken)!r}.")
        while arguments and arguments[-1] is None and node.inputs[len(arguments) - 1] is None:
            arguments.pop()
        keywords: dict[str, Any] = {"opset": node.version}
        keywords |= {"domain": node.domain} if node.domain else {}
        keywords |= {"outputs": len(node.outputs)} if len(node.outputs) > 1 else {}
        settings = {name: self._attribute(item) for name, item in settings.items()}
        refs = self.fresh(node.outputs)
        self.recorder.emit(
            refs if len(refs) > 1 else refs[0], "onnx_op", [node.op_type, *arguments], keywords | settings
        )

    def _attribute(self, item: Any) -> Any:
        """A tensor is spelt out: it is part of the node, not a weight."""
        if not isinstance(item, torch.Tensor):
            return item
        ref = self.recorder.ref()
        self.recorder.emit(ref, "torch.tensor", [item.tolist()], {"dtype": item.dtype})
        return ref


def main_dtype(graph: Graph) -> torch.dtype | None:
    """The float type that most of the graph's values have."""
    for nodes in (graph.nodes, graph.all_nodes()):  # Some files do all their work inside one If.
        counts = Counter([node.outputs[0].type.code for node in nodes])
        if codes := [code for code, _ in counts.most_common() if code in FLOATS]:
            return HOLDING_DTYPES[codes[0]]
    return None


def _is_traced(node: Node) -> bool:
    """A custom operator stays whole, as its runtime has a kernel for it."""
    return not node.domain and not node.op_type.startswith(_KEPT)


def _fits(result: Any, value: Value) -> bool:
    if type(result) is list:
        return all(type(item) is TensorProxy for item in result)
    return result is None or (type(result) is TensorProxy and not value.is_sequence)


def _in_its_shape(argument: Any, item: Any) -> Any:
    """A single number as a scalar or a list, whichever the node had: runtimes insist on that."""
    if argument is item or item.known.shape is None:
        return argument
    numbers = shape_arithmetic.as_list(argument)
    return numbers if item.known.shape else numbers[0]


def _as_numbers(item: Any, value: Value | None, kind: Any) -> Any:
    """The input as the Python numbers that the rule wants, where those are known without running anything."""
    if kind is None or type(item) is not TensorProxy:
        return item
    tensor = constant(value)
    if tensor is not None and not tensor.is_meta:
        return as_numbers(tensor, kind)
    if item.known.numbers is None:
        return item
    numbers = shape_arithmetic.as_list(item.known.numbers)
    return list(numbers) if get_origin(kind) is list else numbers[0] if len(numbers) == 1 else item
