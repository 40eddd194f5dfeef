"""LSTM, GRU and RNN, with their layers stacked again, and LSTMCell."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.node_scopes import place_of
from roundtrip.importers.frontend.queries import Weight, dims, only_reader, same_dims
from roundtrip.importers.patterns.formula import Anything, Operator, Term, op
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.patterns.registry import (
    NoMatch,
    Replacement,
    Seen,
    layer,
    parts,
    recognises,
    require,
    swapped,
)
from roundtrip.onnx.graph import Node, Value

# Where ONNX keeps each of torch's gates.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}


@dataclass
class _Level:
    """One node, which is one layer of a stack."""

    node: Node
    x: Value
    weights: list[Weight]
    starts: list[Value | None]
    settings: dict[str, Any]
    backwards: bool
    directions: int


def _level(node: Node) -> _Level:
    kind, given = node.op_type, node.attributes
    x, w, r, b, lengths, h, c, peepholes = (dict(enumerate(node.inputs)).get(at) for at in range(8))
    weights = [Weight(v, tensor) for v in (w, r, b) if v and (tensor := constant(v)) is not None]
    require(len(weights) == 2 + bool(b) and len(weights[1].shape) == 3, "the weights are computed")
    require(not lengths and not peepholes, "torch's layer has no lengths or peepholes")
    require(not any(map(given.get, ("clip", "input_forget", "layout"))), "torch's layer has no such option")
    require(given.get("linear_before_reset", 1), "torch resets after the product")
    require(
        given["direction"] in ("forward", "reverse", "bidirectional"), "the direction is of no known kind"
    )
    count, width = 1 + (given["direction"] == "bidirectional"), weights[1].shape[2]
    rows = len(_GATES[kind]) * width
    wanted = [(count, rows, weights[0].shape[-1]), (count, rows, width), (count, 2 * rows)]
    require(all(item.shape == shape for item, shape in zip(weights, wanted)), "the weights do not fit")
    settings: dict[str, Any] = {"hidden_size": width, "bias": bool(b), "bidirectional": count == 2}
    usual = _ACTIVATIONS[kind] * count
    activations = given.get("activations", usual)[: len(usual)]
    if kind == "RNN":
        settings["nonlinearity"] = "relu" if activations == ("Relu",) * count else "tanh"
    require(activations == usual or settings.get("nonlinearity") == "relu", "the activations are not torch's")
    assert x is not None
    starts = [h, c][: 1 + (kind == "LSTM")]
    return _Level(node, x, weights, starts, settings, given["direction"] == "reverse", count)


def _merging(y: Term, axes: Term, shape: Term) -> Term:
    return op.Squeeze(y, axes=axes) | op.Reshape(op.Transpose(y, perm=(0, 2, 1, 3)), shape, allowzero=...)


def _merged(level: _Level) -> list[Node]:
    """The nodes that lay the directions' results side by side, as torch's layer does."""
    y = level.node.outputs[0]
    nodes: list[Node] = []
    while len(nodes) < 2 and (reader := only_reader(nodes[-1].outputs[0] if nodes else y)):
        nodes.append(reader)
        if (found := parts(reader.outputs[0], _merging)).get("y") is y:
            wanted = (*dims(level.x)[:2], level.directions * level.settings["hidden_size"])
            squeezed = found.get("axes") in ((1,), (-3,)) and level.directions == 1
            return (
                nodes if squeezed or ("shape" in found and same_dims(dims(reader.outputs[0]), wanted)) else []
            )
    return []


def _below(level: _Level) -> _Level | None:
    """The layer of the same torch module that feeds this one."""
    y, scope = parts(level.x, _merging).get("y"), place_of(level.node)
    node = y and y.producer
    if not node or node.domain or node.op_type != level.node.op_type:
        return None
    in_one_module = scope and scope.kind != "scopes" and scope == place_of(node)
    if not in_one_module or node.inputs[1] is level.node.inputs[1] or only_reader(level.x) is not level.node:
        return None
    try:
        below = _level(node)
    except NoMatch:
        return None
    alike = below.settings == level.settings and not (below.backwards or level.backwards)
    return below if alike and _merged(below) else None


def is_zeros(value: Value | None) -> bool:
    while value and (node := value.producer) and not node.domain and node.op_type in ("Slice", "Expand"):
        value = node.inputs[0]
    if value and (node := value.producer):
        fill = node.attributes.get("value") if not node.domain else None
        return node.op_type == "ConstantOfShape" and (fill is None or not fill.any())
    tensor = constant(value)
    return value is None or (tensor is not None and not tensor.is_meta and not tensor.any())


def _start(stack: list[_Level], state: int) -> list[Value]:
    """The values whose concatenation is an initial state. Empty if that is all zeros."""
    values, step = [level.starts[state] for level in stack], stack[0].directions
    if all(map(is_zeros, values)):
        return []
    require(all(values), "only some layers are given a start")
    cuts = [
        parts(value, lambda whole: op.Slice(whole, starts=(at,), ends=(at + step,), axes=(0,)))  # noqa: B023
        for value, at in zip(values, range(0, step * len(stack), step))
    ]
    whole = cuts[0].get("whole")
    if whole and all(cut == cuts[0] for cut in cuts) and _is_all_of(whole, values[0], stack):
        return [whole]
    return list(filter(None, values))


def _is_all_of(whole: Value, part: Value | None, stack: list[_Level]) -> bool:
    """Whether the layers' slices leave nothing over. They cannot if torch's own layer cut them."""
    scope, cutter = place_of(stack[0].node), part and part.producer
    own = scope and scope.kind != "scopes" and scope.path and cutter and place_of(cutter) == scope
    return bool(own) or dims(whole)[:1] == (stack[0].directions * len(stack),)


def _in_torch_order(weight: Weight, kind: str) -> list[Tensor]:
    """A weight for each direction. A bias is first split in its two halves."""

    def reordered() -> list[Tensor]:
        rows = weight.tensor if weight.tensor.ndim == 3 else weight.tensor.reshape(2 * weight.shape[0], -1)
        gates = [item.chunk(len(_GATES[kind])) for item in rows]
        return [torch.cat([chunks[gate] for gate in _GATES[kind]]) for chunks in gates]

    return weight.value.remembered(kind, reordered)  # type: ignore[no-any-return]


def _stacked_layer(stack: list[_Level], batch_first: bool) -> RecognisedLayer:
    """It takes the levels' weights one by one, and lets go of each as soon as it has its copy."""
    kind, weights = stack[0].node.op_type, {}
    sizes = {"input_size": stack[0].weights[0].shape[2], "num_layers": len(stack)}
    for depth, level in enumerate(stack):
        copies = []
        while level.weights:
            value = level.weights[0].value
            copies.append((value, _in_torch_order(level.weights.pop(0), kind)))
            value.constant = value.constant if value.is_read else None
        for direction, suffix in enumerate(("", "_reverse")[: level.directions]):
            picks = [(0, direction), (1, direction), (2, 2 * direction), (2, 2 * direction + 1)]
            for role, (which, index) in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), picks):
                if which < len(copies):
                    value, tensors = copies[which]
                    weights[f"{role}_l{depth}{suffix}"] = Weight(value, tensors[index])
    made = layer(kind, {**weights}, **sizes, **stack[0].settings, batch_first=batch_first)
    made.returns = (None, (None, None) if kind == "LSTM" else None)
    return made


def _final_states(stack: list[_Level], nodes: list[Node]) -> dict[Value, tuple[int, slice | None]]:
    """The state, and the part of it, that each value is. Nodes that only join the parts go to `nodes`."""
    found: dict[Value, tuple[int, slice | None]] = {}
    step = stack[0].directions
    for state in range(len(stack[0].starts)):
        ends = [next(iter(level.node.outputs[1 + state : 2 + state]), None) for level in stack]
        readers = {end and only_reader(end) for end in ends}
        join = readers.pop() if len(readers) == 1 else None
        if join and join.op_type == "Concat" and list(join.inputs) == ends and join.attributes["axis"] == 0:
            found[join.outputs[0]] = state, None
            nodes.append(join)
            continue
        for depth, end in enumerate(ends):
            if end and end.is_read:
                found[end] = state, slice(depth * step, (depth + 1) * step) if len(stack) > 1 else None
    return found


def _any_recurrent(x: Term, w: Term, y: Any, given: Term) -> Term:
    inputs = (x, w, *[Anything()] * 6)
    lstm, gru, rnn = (Operator(kind, inputs, {"others": given}) for kind in _GATES)
    return (lstm | gru | rnn).named(y)


@recognises(_any_recurrent)
def recurrent(x: Value, w: Weight, y: Seen, given: Any) -> Replacement:
    node = y.producer
    assert node is not None
    stack = [_level(node)]
    while below := _below(stack[0]):
        stack.insert(0, below)
    top, x = stack[-1], stack[0].x
    merged = _merged(top)
    nodes = [item for level in stack for item in (level.node, *_merged(level))]
    y = merged[-1].outputs[0] if merged else y
    source, after = parts(x, swapped).get("x"), only_reader(y)
    swapped_back = bool(merged and after and parts(after.outputs[0], swapped))
    batch_first = bool(source) and (swapped_back or not y.is_read) and not top.backwards
    if batch_first and after:
        nodes, y = [*nodes, after], after.outputs[0]
    require(stack[0].weights[0].value.weight, "it was a constant, and not learnt")
    finals = _final_states(stack, nodes)
    starts = [_start(stack, state) for state in range(len(top.starts))]
    require(y.is_read or finals, "nothing reads it")
    wants_y = y.is_read

    def rule(x: Tensor, *pieces: Tensor) -> Any:
        given = [pieces[: len(starts[0])], pieces[len(starts[0]) :]][: len(starts)]
        states = [torch.cat(state) if len(state) > 1 else state[0] if state else None for state in given]
        if pieces:
            states = [
                torch.zeros_like(next(s for s in states if s is not None)) if s is None else s for s in states
            ]
        arguments = [tuple(states) if len(states) == 2 else states[0]] if pieces else []
        # Only now is it certain that the nodes have gone, and will not need their weights.
        made = _stacked_layer(stack, batch_first)
        y, last = made(x.flip(0) if top.backwards else x, *arguments)
        last = last if len(starts) == 2 else (last,)
        results = [last[state] if part is None else last[state][part] for state, part in finals.values()]
        if wants_y:
            y = y.flip(0) if top.backwards else y
            results.insert(0, y if merged else y.unflatten(2, (top.directions, -1)).transpose(1, 2))
        return tuple(results) if len(results) > 1 else results[0]

    inputs = [source if source and batch_first else x, *(value for start in starts for value in start)]
    return Replacement(rule, inputs, [*[y] * wants_y, *finals], nodes).with_size_readers()


def _lstm_cell(x: Term, h: Term, c: Term, the: Any) -> Term:
    total = op.Gemm(x, the.w_ih, the.b_ih, transB=1) + op.Gemm(h, the.w_hh, the.b_hh, transB=1)
    gates = op.Split(total, others=the.split)
    cell = (op.Sigmoid(gates[1]) * c + op.Sigmoid(gates[0]) * op.Tanh(gates[2])).named(the.new_c)
    return (op.Sigmoid(gates[3].named(the.gate)) * op.Tanh(cell)).named(the.new_h)


@recognises(_lstm_cell)
def lstm_cell(
    x: Value,
    h: Value,
    c: Value,
    w_ih: Weight,
    w_hh: Weight,
    b_ih: Weight | None,
    b_hh: Weight | None,
    split: Any,
    gate: Seen,
    new_h: Seen,
    new_c: Seen,
) -> Replacement:
    width, node = w_hh.shape[-1], gate.producer
    require(node and [dims(part)[1:] for part in node.outputs] == [(width,)] * 4, "there are not four gates")
    require(split["axis"] in (1, -1) and len(dims(c)) == 2 and dims(c)[1] != 1, "the cell is broadcast")
    require(w_hh.shape[0] == w_ih.shape[0] == 4 * width, "the weights do not fit")
    require(
        [b and b.shape for b in (b_ih, b_hh)] in ([None] * 2, [(4 * width,)] * 2), "the biases do not fit"
    )
    require("_hh" not in w_ih.name, "the input and the state are the other way round")
    weights = {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    cell = layer("LSTMCell", weights, input_size=w_ih.shape[1], hidden_size=width, bias=b_ih is not None)
    cell.returns = (None, None)
    return Replacement(lambda x, h, c: cell(x, (h, c)), [x, h, c], [new_h, new_c])
