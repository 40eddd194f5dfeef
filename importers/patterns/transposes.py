"""tf2onnx pushes transposes halfway through formulas. This takes them out again, so that patterns match."""

import re

from roundtrip.importers.frontend.constants import constant, make_constant
from roundtrip.importers.frontend.dequantized_values import add
from roundtrip.importers.frontend.queries import dims, same_dims
from roundtrip.onnx.graph import Graph, Node, Value

# The name of one that it has added. Where only axes of size 1 move, the operator is Reshape.
_ADDED = re.compile(r"Transpose__\d+")
Order = tuple[int, ...]


def sink_transposes(graph: Graph) -> None:
    if not any(_ADDED.fullmatch(node.name) for node in graph.nodes):
        return
    sunk: set[Value] = set()
    for node in list(graph.nodes):
        if node.domain:
            continue
        if not node.outputs[0].is_output and (source := _unmoved(node.outputs[0])):
            node.outputs[0].replace_with(source)
        elif node.op_type in ("Sub", "Mul", "Add") and (moved := _sunk(node, sunk)):
            node.outputs[0].replace_with(moved)
            sunk.add(moved)
    graph.remove_dead_nodes()


def _maker(value: Value | None) -> Node | None:
    node = value.producer if value else None
    return node if node and node.op_type in ("Transpose", "Reshape") and _ADDED.fullmatch(node.name) else None


def _before(value: Value | None, order: Order) -> Value | None:
    """The value whose axes give this one if they are put in this order, where it comes from one."""
    if not value or not (node := _maker(value)) or not (source := node.inputs[0]):
        return None
    if node.op_type == "Transpose":
        return source if node.attributes.get("perm") == order else None
    sizes = dims(source)
    fits = len(sizes) == len(order) and same_dims(tuple(sizes[axis] for axis in order), dims(value))
    return source if fits and _keeps_elements(source, order) else None


def _keeps_elements(source: Value, order: Order) -> bool:
    wide = [axis for axis in order if dims(source)[axis : axis + 1] != (1,)]
    return wide == sorted(wide)


def _order_of(value: Value | None) -> Order:
    node = _maker(value)
    order: Order = node.attributes.get("perm", ()) if node else ()
    return order if sorted(order) == list(range(len(order))) else ()


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _unmoved(value: Value) -> Value | None:
    """An earlier value that this one equals, since its axes have moved there and back or not at all."""
    if not (node := _maker(value)) or not (source := node.inputs[0]):
        return None
    if order := _order_of(value):
        return _before(source, _inverse(order))
    if (order := _order_of(source)) and (first := _before(source, order)):
        return first if _before(value, _inverse(order)) else None
    return _before(value, tuple(range(len(dims(value)))))


def _sunk(node: Node, sunk: set[Value]) -> Value | None:
    """The same result, with one transpose after the node in place of those before it."""
    a, b = [*node.inputs, None, None][:2]
    if not (order := _order_of(a) or _order_of(b)) or len(dims(node.outputs[0])) != len(order):
        return None
    first, second = _before(a, order), _before(b, order)
    if node.op_type == "Add":
        # Only the bias that ends such a formula follows it.
        second = _permuted(b, _inverse(order)) if a in sunk else None
    maker = _maker(a)
    if not first or not second or not maker or not first.is_float:
        return None
    result = node.outputs[0]
    inner = result.like(shape=tuple(result.shape[axis] for axis in _inverse(order)))
    (moved,) = add(node, "Transpose", add(node, node.op_type, [first, second], [inner]), perm=order)
    assert moved.producer is not None
    moved.producer.name = maker.name
    return moved


def _permuted(value: Value | None, order: Order) -> Value | None:
    tensor = constant(value)
    if value is None or tensor is None or len(value.uses) > 1 or tensor.ndim > len(order):
        return None
    padded = tensor[(None,) * (len(order) - tensor.ndim)]
    return make_constant(value.name, padded.permute(order), weight=value.weight)
