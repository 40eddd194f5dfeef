"""Keras's GRU and SimpleRNN, which reach a file as a Loop over time. Each becomes ONNX's own operator."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundtrip.importers.frontend.constants import constant, make_constant
from roundtrip.importers.frontend.dequantized_values import add
from roundtrip.importers.frontend.number_proxy import NumberProxy
from roundtrip.importers.frontend.queries import Dim, dims, scalar
from roundtrip.importers.patterns.convolutions import TO_THE_END
from roundtrip.importers.patterns.formula import Term, op
from roundtrip.importers.patterns.recurrent import is_zeros
from roundtrip.importers.patterns.registry import NoMatch, parts, require
from roundtrip.onnx.graph import Graph, Node, Value


class _Affine(NamedTuple):
    x: Value
    weight: Value
    bias: Tensor | None


def loops_to_operators(graph: Graph) -> None:
    # A loop's results have new names for the length and the batch, which turn out to be its input's.
    sizes: dict[Dim, Dim] = {}
    if not (loops := [node for node in graph.nodes if node.operation.standard == "Loop"]):
        return
    for node in loops:
        with suppress(NoMatch):
            _replace(node, sizes)
    graph.remove_dead_nodes()
    for value in (value for node in graph.all_nodes() for value in node.outputs) if sizes else ():
        value.type = value.type.map_sizes(lambda size: sizes.get(size, size))


def _replace(loop: Node, sizes: dict[Dim, Dim]) -> None:
    body = loop.graphs["body"]
    require(len(loop.inputs) == len(body.inputs) == 4, "it carries more than the time and one state")
    iteration, _, time, state = body.inputs
    goes_on, later, new, *rows = (_behind(value, "Identity") for value in body.outputs)
    count, starts, first, start = loop.inputs
    step = parts(later, lambda t, one: t + one)
    require(step.get("t") is time and (scalar(first), scalar(step["one"])) == (0, 1), "it does not count up")
    require(not loop.outputs[0].is_read and all(row is new for row in rows), "it gives more than its states")
    require(start and len(dims(start)) == 2, "the state is not a matrix")
    assert start is not None

    operator, settings, given, own = _cell(new, state)
    read = parts(given.x, lambda x, at: op.Gather(x, at))
    require(read.get("at") is time and own.x is state, "it does not read one row at each step")
    x = read["x"]
    require(len(dims(x)) == 3 and (not x.producer or x.producer.graph is not body), "it reads no sequence")
    length, batch = (sizes.get(size, size) for size in dims(x)[:2])
    require(dims(start)[0] != 1 or batch == 1, "the state is broadcast")
    bounds = [count, *_bounds(starts, ()), *_bounds(goes_on, (iteration, later))]
    require(length and all(sizes.get(n, n) == length for n in map(_size, bounds)), "it may stop early")

    weights = given.weight.remembered((own.weight, operator), lambda: _weights(given, own))
    width = weights[1].shape[2]
    initial = (
        []
        if is_zeros(start)
        else [None, _with_axis(loop, "Unsqueeze", start, 0, start.like(shape=(1, batch, width)))]
    )
    shapes = [start.like(shape=(length, 1, batch, width)), start.like(shape=(1, batch, width))]
    states, last = add(loop, operator, [x, *weights, *initial], shapes, hidden_size=width, **settings)
    for old in loop.outputs[1:]:
        made, axis, shape = (
            (last, 0, (batch, width)) if old.index == 1 else (states, 1, (length, batch, width))
        )
        sizes |= {name: size for name, size in zip(dims(old), shape) if type(name) is str and old.index > 1}
        old.type = old.type._replace(shape=shape)
        old.replace_with(_with_axis(loop, "Squeeze", made, axis, old))


def _with_axis(loop: Node, operator: str, x: Value, axis: int, like: Value) -> Value:
    return add(loop, operator, [x, make_constant("", torch.tensor([axis]), weight=False)], [like])[0]


def _behind(value: Value, operator: str) -> Value:
    while (node := value.producer) and node.operation.standard == operator and node.inputs[0]:
        value = node.inputs[0]
    return value


def _size(value: Value | None) -> Any:
    """The fixed or symbolic size that a number is."""
    source = value and _behind(value, "Cast")
    return source.numbers.known if source and type(source.numbers) is NumberProxy else scalar(source)


def _bounds(condition: Value | None, counters: tuple[Value, ...]) -> list[Value]:
    """What a condition requires the counters, or zero, to stay below."""
    if condition is None or scalar(condition) == 1:
        return []
    both = parts(condition, lambda a, b: op.And(a, b))
    tests = [parts(test, lambda at, end: op.Less(at, end)) for test in both.values() or [condition]]
    require(all(tests), "it tests something other than the time")
    counted = (scalar(test["at"]) == 0 or _behind(test["at"], "Cast") in counters for test in tests)
    require(all(counted), "it tests something other than the time")
    return [test["end"] for test in tests]


def _gru(h: Term, xz: Term, hz: Term, xr: Term, hr: Term, xn: Term, hn: Term) -> Term:
    update, reset = op.Sigmoid(xz + hz), op.Sigmoid(xr + hr)
    return op.Mul(update, h) + op.Mul(op.Sub(1.0, update), op.Tanh(xn + op.Mul(reset, hn)))


def _cell(new: Value, state: Value) -> tuple[str, dict[str, Any], _Affine, _Affine]:
    """The operator and its attributes, and what it makes of the input and of the state."""
    if found := parts(new, lambda a, b: op.Tanh(a + b) | op.Relu(a + b)):
        given, own = sorted(map(_affine, found.values()), key=lambda affine: affine.x is state)
        require(given.weight.shape[1:] == own.weight.shape[1:] == own.weight.shape[:1], "they are broadcast")
        assert new.producer is not None
        return "RNN", {"activations": [new.producer.op_type]}, given, own
    found = parts(new, _gru)
    require(found.pop("h", None) is state, "it is no GRU")
    cuts = {name: _third(value) for name, value in found.items()}
    (inputs, _), (states, _) = cuts["xn"], cuts["hn"]
    for index, gate in enumerate("zrn"):
        pair = {cuts[f"x{gate}"], cuts[f"h{gate}"]}
        require(pair == {(inputs, index), (states, index)}, "the gates are in another order")
    given, own = _affine(inputs), _affine(states)
    width: Any = own.weight.shape[0]
    require(given.weight.shape[1] == own.weight.shape[1] == 3 * width, "they are broadcast")
    return "GRU", {"linear_before_reset": 1}, given, own


def _third(value: Value) -> tuple[Value, int]:
    """The matrix of whose columns a value is a third, and which third."""
    node = value.producer
    whole = node.inputs[0] if node and node.operation.standard in ("Split", "Slice") else None
    require(whole and len(dims(whole)) == len(dims(value)) == 2, "it is not cut from a matrix")
    assert node is not None and whole is not None
    width: Any = dims(value)[1]
    require(type(width) is int and width and dims(whole)[1] == 3 * width, "it is not a third")
    if node.op_type == "Split":
        require([dims(part)[1:] for part in node.outputs] == [(width,)] * 3, "the parts differ")
        return whole, value.index
    match [item and item.constant is not None and item.constant.tolist() for item in node.inputs[1:]]:
        case [[0, start], [rows, _], [0, 1]] if rows >= TO_THE_END and start in (0, width, 2 * width):
            return whole, start // width
    raise NoMatch("it is not a run of columns")


def _affine(value: Value) -> _Affine:
    found = parts(value, lambda x, weight, bias: op.MatMul(x, weight) + bias | op.MatMul(x, weight))
    weight = found.get("weight")
    require(weight and weight.constant is not None and weight.rank == 2, "it is no product with a weight")
    assert weight is not None
    bias = _bias(found["bias"]) if "bias" in found else None
    require(bias is None or bias.shape == weight.shape[1:], "the bias is not one value per output")
    return _Affine(found["x"], weight, bias)


def _bias(value: Value) -> Tensor:
    """A GRU's two biases are the rows of one weight."""
    found = parts(value, lambda row: op.Squeeze(row, axes=(0,)))
    node = found["row"].producer if found else None
    if node and node.operation.standard == "Split" and all(dims(row)[:1] == (1,) for row in node.outputs):
        rows = constant(node.inputs[0])
        if rows is not None and len(rows) == len(node.outputs):
            return rows[found["row"].index]
    require(value.constant is not None, "the bias is computed")
    assert value.constant is not None
    return value.constant


def _weights(given: _Affine, own: _Affine) -> list[Value | None]:
    """The operator's W, R and B."""
    matrices: Any = [given.weight.constant, own.weight.constant]
    tensors = [matrix.T[None] for matrix in matrices]
    if given.bias is not None or own.bias is not None:
        zeros = matrices[1].new_zeros(matrices[1].shape[1])
        tensors.append(torch.cat([zeros if b is None else b.to(zeros) for b in (given.bias, own.bias)])[None])
    made = [make_constant("", tensor, weight=given.weight.weight) for tensor in tensors]
    return [*made, None][:3]
