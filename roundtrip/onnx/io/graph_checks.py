"""Checks that a model is a graph at all, and within the stated limits, before anything relies on it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

from roundtrip import limits
from roundtrip.errors import FileError
from roundtrip.onnx.io.diagnosis import TOO_DEEP
from roundtrip.onnx.io.tensor_checks import yields_to_previous

AnyTensor = TensorProto | SparseTensorProto
Operator = tuple[str, str, str]

# Stands for a function's use of a graph that it is given as an attribute.
_GRAPH_ARGUMENT = ("", "", "@")
_TENSOR = AttributeProto.TENSOR
# The kinds of attribute that may hold tensors or graphs.
_HOLDERS = {kind for key, kind in AttributeProto.AttributeType.items() if "TENSOR" in key or "GRAPH" in key}
_HOLDERS.add(AttributeProto.UNDEFINED)


def check_structure(model: ModelProto, visit_tensor: Callable[[AnyTensor], None]) -> None:
    """Refuse undefined values, cycles and excess. Nodes that are out of order are sorted in place."""
    if not model.opset_import and model.ir_version >= 3:
        raise FileError("it names no opset, so it is probably truncated. Download or copy it again.")
    walker = _Walker(visit_tensor)
    bodies: dict[Operator | None, GraphProto | FunctionProto] = {None: model.graph}
    bodies |= {(function.domain, function.name, function.overload): function for function in model.functions}
    calls = {}
    for key, body in bodies.items():
        if undefined := walker.walk(body, 0):
            raise FileError(f"the value {min(undefined)!r} is used, but nothing in the graph defines it.")
        if model.functions:
            calls[key] = Counter(_operators(body.node))
    _check_expansion(calls)


class _Walker:
    def __init__(self, visit_tensor: Callable[[AnyTensor], None]) -> None:
        self.visit_tensor = visit_tensor
        self.node_count = 0

    def walk(self, body: GraphProto | FunctionProto, depth: int) -> set[str]:
        """Returns the values that `body` takes from outside."""
        self.node_count += len(body.node)
        if self.node_count > limits.MAX_NODES:
            raise FileError(f"it has more than {limits.MAX_NODES:,} nodes, which is the limit.")
        if depth > limits.MAX_NESTING:
            raise FileError(TOO_DEEP)
        defined, outputs = self._interface(body, depth)
        reads, outside = [], set[str]()
        for node in body.node:
            names = node.input[:]
            if attributes := node.attribute:
                names += self._attributes(attributes[:], depth, node)
            reads.append(names)
            if not defined.issuperset(names):
                outside.update(name for name in names if name not in defined)
            for name in node.output[:]:
                if name and name in defined:
                    raise FileError(f"the value {name!r} is defined twice.")
                defined.add(name)
        if outside & defined:
            _sort(body, reads)
        return (outside | outputs) - defined

    def _interface(self, body: GraphProto | FunctionProto, depth: int) -> tuple[set[str], set[str]]:
        """The names that are there before any node, and the outputs. The empty name is an omitted value."""
        if isinstance(body, FunctionProto):
            self._attributes(body.attribute_proto, depth, None)
            return {"", *body.input}, set(body.output)
        stored = [tensor.name for tensor in body.initializer]
        stored += [tensor.values.name for tensor in body.sparse_initializer]
        inputs, outputs = [value.name for value in body.input], {value.name for value in body.output}
        if "" in (*stored, *inputs, *outputs):
            raise FileError("an input, output or initializer has no name.")
        if len(set(inputs)) < len(inputs):
            raise FileError(f"the value {Counter(inputs).most_common(1)[0][0]!r} is defined twice.")
        if len(set(stored)) < len(stored):
            _drop_repeats(body, stored)
        for tensor in (*body.initializer, *body.sparse_initializer):
            self.visit_tensor(tensor)
        return {"", *stored, *inputs}, outputs

    def _attributes(
        self, attributes: Iterable[AttributeProto], depth: int, node: NodeProto | None
    ) -> set[str]:
        outside: set[str] = set()
        for attribute in attributes:
            if (kind := attribute.type) == _TENSOR and attribute.HasField("t"):
                self.visit_tensor(attribute.t)
            elif kind in _HOLDERS:
                for value in _held(attribute):
                    if isinstance(value, GraphProto):
                        outside |= self.walk(value, depth + 1)
                    else:
                        self.visit_tensor(value)
            elif attribute.name in ("axis", "axes") and node and not node.domain:
                _check_axes(node, attribute)
        return outside


def _drop_repeats(graph: GraphProto, names: list[str]) -> None:
    tensors: list[AnyTensor] = [*graph.initializer, *graph.sparse_initializer]
    kept, last, dense = {}, dict[str, int](), len(graph.initializer)
    for index, (name, tensor) in enumerate(zip(names, tensors)):
        kept[name] = last[name] if name in last and yields_to_previous(tensor) else index
        last[name] = index
    for index in sorted(set(range(len(names))).difference(kept.values()), reverse=True):
        if index < dense:
            del graph.initializer[index]
        else:
            del graph.sparse_initializer[index - dense]


def _check_axes(node: NodeProto, attribute: AttributeProto) -> None:
    """Rules count up to an axis, which must not take for ever."""
    axis = max(attribute.i, *attribute.ints[:], 0, key=abs)
    if abs(axis) > limits.MAX_RANK:
        raise FileError(f"a {node.op_type!r} node has the axis {axis}. The limit is {limits.MAX_RANK}.")


def _held(attribute: AttributeProto) -> Iterator[GraphProto | AnyTensor]:
    for field, value in attribute.ListFields():
        if field.name in ("t", "g", "sparse_tensor"):
            yield value
        elif field.name in ("tensors", "graphs", "sparse_tensors"):
            yield from value


def _sort(body: GraphProto | FunctionProto, reads: list[list[str]]) -> None:
    nodes = body.node[:]
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sorter = TopologicalSorter(
        {index: [producers[name] for name in names if name in producers] for index, names in enumerate(reads)}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(repr(max(nodes[index].output)) for index in error.args[1][:8])
        raise FileError(f"its graph has a cycle: {cycle}.") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready, index)
        order.append(heappop(ready))
        sorter.done(order[-1])
    ordered = GraphProto(node=[nodes[index] for index in order])
    del body.node[:]
    body.node.extend(ordered.node)


def _operators(nodes: Iterable[NodeProto]) -> Iterator[Operator]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for attribute in node.attribute:
            if attribute.ref_attr_name and attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                yield _GRAPH_ARGUMENT
            for value in _held(attribute):
                if isinstance(value, GraphProto):
                    yield from _operators(value.node)


def _check_expansion(calls: dict[Operator | None, Counter[Operator]]) -> None:
    try:
        order = list(
            TopologicalSorter({key: [c for c in calls[key] if c in calls] for key in calls}).static_order()
        )
    except CycleError as error:
        raise FileError(f"its function {error.args[1][0][1]!r} calls itself.") from None
    sizes: dict[Operator | None, int] = {}
    depths: dict[Operator | None, int] = {}
    # At most how often a graph that is passed down from here is copied.
    copies: dict[Operator | None, int] = {}
    for key in order:
        below = max((copies.get(callee, 1) for callee in calls[key]), default=1)
        copies[key] = max(calls[key][_GRAPH_ARGUMENT], 1) * below
        sizes[key] = 1 + sum(count * sizes.get(callee, 1) for callee, count in calls[key].items())
        depths[key] = max((depths[callee] + 1 for callee in calls[key] if callee in depths), default=0)
        if depths[key] > limits.MAX_NESTING:
            raise FileError(TOO_DEEP)
        if sizes[key] * copies[key] > limits.MAX_EXPANDED_NODES:
            limit = f"{limits.MAX_EXPANDED_NODES:,}"
            raise FileError(f"its functions expand to more than {limit} nodes, which is the limit.")
