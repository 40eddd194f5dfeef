"""Reading If, Loop and Scan, and inferring their types from their bodies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import onnx
from onnx import AttributeProto, TensorProto

from roundtrip.errors import FileError
from roundtrip.importers.frontend import shape_inference
from roundtrip.onnx.graph import Graph, Operation, Value
from roundtrip.onnx.types import Type

if TYPE_CHECKING:
    from roundtrip.importers.frontend.reader import NameScope, Reader

OPERATORS = frozenset({"If", "Loop", "Scan"})
_COUNTER = Type(TensorProto.INT64, ())


def read(
    reader: Reader,
    proto: onnx.NodeProto,
    frame: NameScope,
    attributes: list[AttributeProto],
    inputs: shape_inference.Inputs,
    names: list[str],
) -> list[Value]:
    bodies = {item.name: item.g for item in attributes if item.type == AttributeProto.GRAPH}
    plain = [item for item in attributes if item.type != AttributeProto.GRAPH]
    operation = reader.operations.of("", proto.op_type, frame.opsets.get("", 1), plain, len(names))
    expected = {"then_branch", "else_branch"} if operation.name == "If" else {"body"}
    optional = {"Loop": 2, "Scan": int(operation.opset < 9)}.get(operation.name, 0)
    if bodies.keys() != expected or len(inputs) < max(optional, 1) or None in inputs[optional:]:
        raise FileError(f"the {operation.name} node {proto.name!r} lacks a graph or an input.")
    if operation.name == "If":
        condition = inputs[0] and shape_inference.known_values(inputs[0])
        if condition is not None:
            taken = "then_branch" if all(condition) else "else_branch"
            return _check_count(reader.body(bodies[taken], frame.inner(frame.nodes)), proto, names)
        return _add(reader, proto, frame, operation, inputs, names, *_branches(reader, frame, bodies))
    body, types = bodies["body"], [value.type if value else Type() for value in inputs]
    if operation.name == "Scan":
        graphs, types = _scan(reader, frame, body, types, operation)
        return _add(reader, proto, frame, operation, inputs, names, graphs, types)
    # Paddle and TensorFlow pass weights as loop state. Captured from outside instead, they can become layers.
    fixed = {index: value for index in _unchanged(body, len(inputs)) if (value := inputs[index])}
    inner = frame.inner(frame.nodes)
    inner.values.update({body.input[index].name: value for index, value in fixed.items()})

    def changing(items: Any, start: int) -> list[Any]:
        return [item for index, item in enumerate(items, start) if index not in fixed]

    if fixed and len(fixed) + 1 < len(body.output):
        rest: dict[str, Any] = {"input": changing(body.input, 0), "output": changing(body.output, 1)}
        body = onnx.GraphProto(
            name=body.name,
            node=body.node,
            initializer=body.initializer,
            sparse_initializer=body.sparse_initializer,
            **rest,
        )
    else:
        fixed = {}
    read_body = _loop(reader, inner, body, changing(types, 0))
    results = _add(reader, proto, frame, operation, changing(inputs, 0), changing(names, 2), *read_body)
    for index, value in fixed.items():
        results.insert(index - 2, value)
    return results


def _unchanged(body: onnx.GraphProto, inputs: int) -> list[int]:
    """The positions of the inputs that a loop's body gives back as they are."""
    sources = {item.name: item.name for item in body.input}
    for node in body.node:
        if node.op_type == "Identity" and not node.domain and node.input and node.input[0] in sources:
            sources.update(dict.fromkeys(node.output, sources[node.input[0]]))
    pairs = enumerate(zip(body.input[2:inputs], body.output[1:]), 2)
    return [index for index, (given, returned) in pairs if sources.get(returned.name) == given.name]


def _add(
    reader: Reader,
    proto: onnx.NodeProto,
    frame: NameScope,
    operation: Operation,
    inputs: shape_inference.Inputs,
    names: list[str],
    graphs: dict[str, Graph],
    types: list[Type],
) -> list[Value]:
    names = names + [""] * (len(types) - len(names))
    outputs = [Value(name, reader.inference.named(kind)) for name, kind in zip(names, types)]
    reader.add(proto, frame, operation, inputs, _check_count(outputs, proto, names))
    frame.nodes[-1].graphs = graphs
    return outputs


def _check_count(results: list[Value], proto: onnx.NodeProto, names: list[str]) -> list[Value]:
    if len(results) < len(names):
        raise FileError(f"the {proto.op_type} node {proto.name!r} has more outputs than its graph.")
    return results


def _branches(
    reader: Reader, frame: NameScope, bodies: dict[str, onnx.GraphProto]
) -> tuple[dict[str, Graph], list[Type]]:
    read = {name: reader.graph(body, frame.inner([]), {}) for name, body in bodies.items()}
    first, second = (results for _, results in read.values())
    if len(first) != len(second):
        raise FileError(f"the branches of an If node have {len(first)} and {len(second)} outputs.")
    types = [a.type.either(b.type) for a, b in zip(first, second)]
    return {name: graph for name, (graph, _) in read.items()}, types


def _fixed_point(
    reader: Reader,
    frame: NameScope,
    body: onnx.GraphProto,
    before: list[Type],
    state: list[Type],
    after: list[Type],
) -> tuple[Graph, list[Type], list[Type]]:
    """Read a body whose first outputs are its next `state`. Returns it, their types, and the others'.

    A size may change between iterations, so the body is read again until the state's types stop changing.
    """
    names = [item.name for item in body.input]
    if len(names) != len(before) + len(state) + len(after) or len(body.output) < len(state):
        raise FileError(f"the inputs and outputs of the graph {body.name!r} do not fit its node's.")
    while True:
        graph, results = reader.graph(body, frame.inner([]), dict(zip(names, [*before, *state, *after])))
        found = [value.type for value in results]
        weaker = [old.either(new) for old, new in zip(state, found)]
        if weaker == state:
            return graph, state, found[len(state) :]
        for node in graph.nodes:
            node.remove()
        state = weaker


def _loop(
    reader: Reader, frame: NameScope, body: onnx.GraphProto, types: list[Type]
) -> tuple[dict[str, Graph], list[Type]]:
    condition = types[1] if types[1].code else Type(TensorProto.BOOL, ())
    graph, state, rest = _fixed_point(reader, frame, body, [_COUNTER], [condition, *types[2:]], [])
    return {"body": graph}, [*state[1:], *(_stacked(kind, 0) for kind in rest)]


def _scan(
    reader: Reader, frame: NameScope, body: onnx.GraphProto, types: list[Type], operation: Operation
) -> tuple[dict[str, Graph], list[Type]]:
    batched = operation.opset < 9
    if batched:
        types = [_sliced(kind, 0) for kind in types[1:]]
    count = operation.attributes.get("num_scan_inputs", 0)
    if not 0 < count <= len(types):
        raise FileError(f"a Scan node with {len(types)} inputs cannot scan {count}.")
    axes = dict(enumerate(operation.attributes.get("scan_input_axes", ())))
    slices = [_sliced(kind, axes.get(index, 0)) for index, kind in enumerate(types[-count:])]
    graph, state, rest = _fixed_point(reader, frame, body, [], types[:-count], slices)
    axes = dict(enumerate(operation.attributes.get("scan_output_axes", ())))
    results = [*state, *(_stacked(kind, axes.get(index, 0)) for index, kind in enumerate(rest))]
    return {"body": graph}, [_stacked(kind, 0) for kind in results] if batched else results


def _sliced(kind: Type, axis: int) -> Type:
    if not kind.shape:
        return kind._replace(shape=None)
    axis %= len(kind.shape)
    return kind._replace(shape=kind.shape[:axis] + kind.shape[axis + 1 :])


def _stacked(kind: Type, axis: int) -> Type:
    """Only fixed sizes are kept: a name from the body means nothing outside it, nor after zero iterations."""
    if kind.shape is None:
        return kind
    sizes = [size if type(size) is int else None for size in kind.shape]
    sizes.insert(axis % (len(sizes) + 1), None)
    return kind._replace(shape=tuple(sizes))
