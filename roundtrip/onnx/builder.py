"""Adds nodes to a graph, with the inputs, attributes and dtypes that the target opset takes."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from roundtrip.ir.graph import Tree, leaves
from roundtrip.onnx import schemas
from roundtrip.onnx.dtypes import ONNX_DTYPES, code_of
from roundtrip.onnx.graph import Graph, Node, Operation, Value
from roundtrip.onnx.inference import infer_types, unknown_size
from roundtrip.onnx.integer_ranges import rounds_in_doubles
from roundtrip.onnx.numbers import Number
from roundtrip.onnx.protos import attribute_proto, contents, tensor_proto
from roundtrip.onnx.schemas import Signature, TooOld
from roundtrip.onnx.types import Type

# A larger constant is better computed than stored.
MOST_FOLDED_ELEMENTS = 4096

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_SELECTING = ("NonZero", "Compress", "Unique", "NonMaxSuppression")
_OLD_NAMES = {"constant_value": "value", "K": "k"}
_FOLDS: dict[str, Callable[..., torch.Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Transpose": lambda x, perm: x.permute(perm),
}


class NodeBuilder:
    # For an operator that old opsets lack: the same thing from the operators that they have.
    substitutes: ClassVar[dict[str, Callable[..., Any]]] = {}
    # For an operator that would round large integers: an exact version, or None if these inputs need none.
    for_integers: ClassVar[dict[str, Callable[..., Value | None]]] = {}

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.graph = Graph([], [], [])
        # The version of each domain in use.
        self.domains = {"": opset}
        # The layer being lowered.
        self.path = ""
        # What has been computed so far, in this graph or one around it.
        self.memo: ChainMap[Any, Any] = ChainMap()
        # Whether there is a node whose result's size depends on data.
        self.has_selected = False
        self._constants: dict[Any, Value] = {}
        # A model repeats a few kinds of node many times.
        self._inferred: dict[Any, list[Type]] = {}

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.node, operator)

    def has(self, operator: str) -> bool:
        return schemas.signature(operator, self.opset) is not None

    def node(self, operator: str, /, *inputs: Any, **attributes: Any) -> Value:
        """A node with one output. `op.Mul(x, 2)` is short for `op.node("Mul", x, 2)`."""
        return self.multi(operator, 1, *inputs, **attributes)[0]

    def multi(
        self,
        operator: str,
        count: int,
        /,
        *inputs: Any,
        domain: str = "",
        version: int = 1,
        **attributes: Any,
    ) -> list[Value]:
        """A node with `count` outputs. `version` is that of `domain`, if it is not the standard one."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        signature = schemas.signature(operator, self.domains.setdefault(domain, version), domain)
        if domain:
            values = [None if item is None else self.tensor(item) for item in inputs]
            return self._add(operator, domain, values, _frozen(attributes), signature, count)
        if signature is None and operator in self.substitutes:
            return [self.substitutes[operator](self, *inputs, **attributes)]
        if signature is None:
            raise TooOld(f"there is no {operator}")
        exact = self.for_integers.get(operator)
        if exact and _are_integers(inputs) and (result := exact(self, *inputs, **attributes)):
            return [result]
        values = self._typed(signature, self._placed(operator, signature, list(inputs), attributes))
        widened = self._widen(operator, signature, values)
        results = self._add(operator, "", values, _frozen(attributes), signature, count)
        if not widened:
            return results
        if operator.startswith("Random") and "dtype" not in attributes:
            # The output has a type variable of its own, which by default follows the input.
            widened["T2"] = widened["T1"]
        variables = signature.output_types + signature.output_types[-1:] * count
        return [self.cast(x, widened.get(variable, x.dtype)) for x, variable in zip(results, variables)]

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        """A tensor from a Python number, nested lists of them, or a real tensor."""
        tensor = torch.as_tensor(data, device="cpu")
        if dtype is torch.float64 and not isinstance(data, torch.Tensor):
            tensor = torch.tensor(data, dtype=dtype, device="cpu")
        tensor = tensor.to(dtype or tensor.dtype)
        key = (tensor.dtype, tuple(tensor.shape), contents(tensor))
        if key not in self._constants:
            self._constants[key] = Value("", Type(code_of(tensor.dtype), key[1]), constant=tensor)
        return self._constants[key]

    def tensor(self, item: Any, dtype: torch.dtype | None = None) -> Value:
        """A tensor from a value, a number, or a list of numbers. It is cast if a dtype is given."""
        if isinstance(item, Number):
            item = self.Squeeze(item.vector, [0])
        if isinstance(item, Value):
            return item if dtype is None or dtype == item.dtype else self._converted(item, dtype)
        if isinstance(item, list | tuple) and any(isinstance(part, Value) for part in item):
            return self.vector(item, dtype or torch.int64)
        return self.constant(item, dtype)

    def cast(self, item: Any, dtype: torch.dtype) -> Value:
        return self.tensor(item, dtype)

    def vector(self, items: Sequence[Any], dtype: torch.dtype = torch.int64) -> Value:
        """One axis of numbers and tensors of one element, such as a shape."""
        parts: list[Any] = []
        for item in items:
            if isinstance(item, Number):
                parts.append(item.vector)
            elif isinstance(item, Value):
                parts.append(item if item.rank == 1 else self.Reshape(item, [1]))
            elif parts and isinstance(parts[-1], list):
                parts[-1].append(item)
            else:
                parts.append([item])
        values = [self.cast(part, dtype) for part in parts or [[]]]
        return self.Concat(*values, axis=0) if len(values) > 1 else values[0]

    def subgraph(self, function: Callable[..., Tree], *parameters: Value) -> Graph:
        """The graph of what `function` does, to pass as an attribute. It may read values from outside.

        It is called with new values typed like `parameters`, and every value that it returns is an output.
        """
        inputs = [Value.of(value.dtype, value.known_shape, value.wrappers) for value in parameters]
        outer, path = self.graph, self.path
        graph = self.graph = Graph(inputs, [], [])
        self.memo = self.memo.new_child()
        try:
            self.finish(leaves(function(*inputs), Value))
            graph.remove_dead_nodes()
        finally:
            self.graph, self.path, self.memo = outer, path, self.memo.parents
        return graph

    def finish(self, outputs: Sequence[Value]) -> None:
        """Set the graph's outputs. Each has to be a different value that one of its own nodes made."""
        values = [self.tensor(value) for value in outputs]
        for index, value in enumerate(values):
            if not (value.producer and value.producer.graph is self.graph) or value in values[:index]:
                values[index] = value.like()
                self.append(self.operation("Identity"), [value], [values[index]])
        self.graph.set_outputs(values)

    def operation(self, operator: str, count: int = 1, domain: str = "", **attributes: Any) -> Operation:
        return Operation(domain, operator, self.domains.get(domain, 1), count, attributes)

    def append(
        self, operation: Operation, inputs: Sequence[Value | None], outputs: list[Value], first: bool = False
    ) -> Node:
        """Add exactly this node, at the end of the graph or at its start."""
        node = Node(operation, inputs, outputs, self.path)
        if graphs := {name: item for name, item in node.attributes.items() if type(item) is Graph}:
            node.graphs = graphs
        return self.graph.append(node, first)

    def _converted(self, x: Value, dtype: torch.dtype) -> Value:
        if x.constant is not None:
            return self.constant(x.constant, dtype)
        # Undo a cast that lost nothing.
        source = x.producer.inputs[0] if x.producer and x.producer.op_type == "Cast" else None
        if source and source.dtype == dtype and x.dtype in schemas.wider(dtype)[:1]:
            return source
        for end in (x.dtype, dtype):
            if not schemas.can_cast(end, self.opset):
                raise TooOld(f"there is no {end}")
        return self.Cast(x, to=ONNX_DTYPES[dtype])

    def _placed(
        self, operator: str, signature: Signature, inputs: list[Any], attributes: dict[str, Any]
    ) -> list[Any]:
        """Make each argument an input or an attribute, whichever it is at this opset."""
        if len(inputs) > len(signature.inputs) and not signature.variadic:
            newest = schemas.signature(operator, schemas.NEWEST_OPSET)
            assert newest
            for name, item in list(zip(newest.inputs, inputs))[len(signature.inputs) :]:
                if item is not None:
                    attributes[_OLD_NAMES.get(name, name)] = _fixed(operator, name, item)
            del inputs[len(signature.inputs) :]
        for name in [name for name in attributes if name not in signature.attributes]:
            item = attributes.pop(name)
            if name in signature.inputs:
                position = signature.inputs.index(name)
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = item
            elif (old := _OLD_NAMES.get(name)) in signature.attributes:
                attributes[old] = _fixed(operator, name, item)
            elif not _is_default(operator, name, item):
                raise TooOld(f"{operator} has no `{name}`")
        for name, item in attributes.items():
            if isinstance(item, Value | list | tuple):
                item = attributes[name] = _fixed(operator, name, item)
            if name == "k" and isinstance(item, list):
                attributes[name] = item[0]
            elif self.opset < 11 and name == "axis" and item < 0 and operator != "OneHot":
                attributes[name] = item + inputs[0].rank
            elif self.opset < 11 and name == "axes" and min(item, default=0) < 0:
                rank = inputs[0].rank + (len(item) if operator == "Unsqueeze" else 0)
                attributes[name] = [axis % rank for axis in item]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    def _typed(self, signature: Signature, inputs: list[Any]) -> list[Value | None]:
        """Give Python numbers the dtype of the tensors that they meet."""
        if all(type(item) is Value for item in inputs):
            return inputs
        variables = [signature.variable(position) for position in range(len(inputs))]
        dtypes = {name: x.dtype for name, x in zip(variables, inputs) if name and type(x) is Value}
        values: list[Value | None] = []
        for variable, item in zip(variables, inputs):
            if item is not None and type(item) is not Value:
                item = self.tensor(item, dtypes.get(variable or "") or signature.only_dtype(variable))
                if variable:
                    dtypes[variable] = item.dtype
            values.append(item)
        return values

    def _widen(
        self, operator: str, signature: Signature, inputs: list[Value | None]
    ) -> dict[str, torch.dtype]:
        """Cast the inputs that the operator cannot take. Returns what their type variables were."""
        widened = {}
        for position, value in enumerate(inputs):
            if not value or value.wrappers or not (variable := signature.variable(position)):
                continue
            if value.packed:
                name = schemas.type_name(value.packed)
                if f"tensor({name})" not in signature.allowed.get(variable, ()):
                    raise TooOld(f"{operator} does not take {name}")
            else:
                dtype = schemas.working_dtype(operator, self.opset, variable, value.dtype)
                if dtype == torch.bfloat16 and _is_passing_arithmetic(operator, inputs):
                    dtype = torch.float32
                if dtype.is_floating_point and rounds_in_doubles(value):
                    raise TooOld(f"{operator} does not take {value.dtype}, and doubles would round it")
                if dtype != value.dtype:
                    widened[variable] = value.dtype
                    inputs[position] = self.cast(value, dtype)
        return {variable: dtype for variable, dtype in widened.items() if variable in signature.allowed}

    def _add(
        self,
        operator: str,
        domain: str,
        inputs: list[Value | None],
        attributes: dict[str, Any],
        signature: Signature | None,
        count: int,
    ) -> list[Value]:
        pure = not domain and not operator.startswith(_RANDOM)
        if pure and operator in _FOLDS:
            data = [value.constant for value in inputs if value and value.constant is not None]
            if len(data) == len(inputs) and not _outgrows(operator, data):
                return [self.constant(_FOLDS[operator](*data, **attributes))]
        key = (operator, count, *inputs, *attributes.items())
        outputs: list[Value] | None = self.memo.get(key) if pure else None
        if outputs is None:
            operation = Operation(domain, operator, self.domains[domain], count, attributes)
            loose = operator != "Shape" and any(value and value.loose for value in inputs)
            outputs = [Value("", kind, loose=loose) for kind in self._types(operation, inputs, signature)]
            self.append(operation, inputs, outputs)
            self.has_selected |= operator in _SELECTING
            if pure:
                self.memo[key] = outputs
        return list(outputs)

    def _types(
        self, operation: Operation, inputs: list[Value | None], signature: Signature | None
    ) -> list[Type]:
        attributes = operation.attributes
        if graph := next((item for item in attributes.values() if type(item) is Graph), None):
            return [Value.of(x.dtype, None, x.wrappers).type for x in graph.outputs[-operation.outputs :]]
        # Some operators have no inference. Their outputs are of their first input's type.
        code = code_of(next((value.dtype for value in inputs if value), torch.float32))
        if signature is None:
            return [Type(code)] * operation.outputs
        known = [x and (x if _is_small(x) else x.type) for x in inputs]
        key = (operation.name, operation.outputs, *known, *attributes.items())
        if (types := self._inferred.get(key)) is None:
            operation.protos = [
                attribute_proto(k, v, signature.attributes.get(k)) for k, v in attributes.items()
            ]
            data = [
                tensor_proto(x.constant) if x and x.constant is not None and _is_small(x) else None
                for x in inputs
            ]
            found = infer_types(operation, [x.type if x else None for x in inputs], data)
            types = self._inferred[key] = [kind._replace(code=kind.code or code) for kind in found]
        return [kind.map_sizes(lambda size: unknown_size() if size is None else size) for kind in types]


def _is_small(value: Value) -> bool:
    return value.constant is not None and value.constant.numel() <= 64


def _outgrows(operator: str, data: list[torch.Tensor]) -> bool:
    """Whether the result would take more of the file than its inputs: a row plus a column is a table."""
    if operator == "Concat":
        size = sum(x.numel() for x in data)
    else:
        size = math.prod(np.broadcast_shapes(*[x.shape for x in data]))
    return size > max(MOST_FOLDED_ELEMENTS, sum(x.numel() for x in set(data)))


def _is_passing_arithmetic(operator: str, inputs: list[Any]) -> bool:
    """A float32 model may take a step in bfloat16, for which onnxruntime has no kernel."""
    return operator in ("Add", "Sub", "Mul", "Div") and all(
        x.constant is not None or (x.producer and x.producer.op_type == "Cast") for x in inputs
    )


def _are_integers(inputs: Sequence[Any]) -> bool:
    return not any(isinstance(item, Value) and item.dtype.is_floating_point for item in inputs)


def _fixed(operator: str, name: str, item: Any) -> Any:
    """An argument as an attribute."""
    if isinstance(item, list | tuple):
        return [_fixed(operator, name, part) for part in item]
    if isinstance(item, Value) and item.constant is None:
        raise TooOld(f"{operator} needs a fixed `{name}`")
    return item.constant.tolist() if isinstance(item, Value) and item.constant is not None else item


def _is_default(operator: str, name: str, item: Any) -> bool:
    if name in ("steps", "dilations"):
        return all(step == 1 for step in item)
    return bool(item == schemas.default(operator, name))


def _frozen(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(item) if isinstance(item, list) else item for name, item in attributes.items()}
