"""LSTM, GRU and plain recurrent layers, and their cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.linear import linear
from roundtrip.exporters.rules.packed_sequences import Padded, pack, present, unpack


@dataclass(frozen=True)
class Kind:
    operator: str
    # For each gate in ONNX's order, its place in torch's.
    gates: tuple[int, ...] = (0,)
    activation: str | None = None


class Weights(NamedTuple):
    """Those of one direction of one layer."""

    input: Value
    hidden: Value
    biases: Sequence[Value]
    projection: Value | None = None


def stack(kind: Kind, op: Builder, x: Value, *args: Any) -> tuple[Value, ...]:
    """`torch.lstm` and its kin, on a tensor or on the two parts of a packed sequence."""
    # The flag `has_biases` comes one place later after a packed sequence.
    if isinstance(args[2], bool):
        hx, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
        x, lengths = op.transpose(x, 0, 1) if batch_first else x, None
    else:
        batch_sizes, hx, weights, has_biases, layers, dropout, train, bidirectional = args
        x, lengths = unpack(op, x, batch_sizes)
        batch_first = False
    if train and dropout:
        raise NotImplementedError("ONNX's recurrent layers have no dropout")
    directions = 2 if bidirectional else 1
    groups = _grouped(weights, layers * directions, has_biases)
    finals = []
    for first in range(0, len(groups), directions):
        stop = first + directions
        states = [op.slice(state, 0, first, stop) if layers > 1 else state for state in _listed(hx)]
        if groups[0].projection:
            x, *final = _projected_layer(op, x, lengths, states, groups[first:stop])
        else:
            x, *final = _layer(kind, op, x, lengths, states, groups[first:stop])
        finals.append(final)
    x = pack(op, Padded(x, lengths)) if lengths else op.transpose(x, 0, 1) if batch_first else x
    return x, *[_joined(op, parts, 0) for parts in zip(*finals)]


def cell(
    kind: Kind,
    op: Builder,
    x: Value,
    hx: Value | Sequence[Value],
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> Value | tuple[Value, ...]:
    biases = [bias or op.full([op.size(w_ih, 0)], 0, x.dtype) for bias in (b_ih, b_hh) if b_ih or b_hh]
    states = [op.unsqueeze(state, 0) for state in _listed(hx)]
    _, *finals = _layer(kind, op, op.unsqueeze(x, 0), None, states, [Weights(w_ih, w_hh, biases)])
    results = tuple(op.Squeeze(state, [0]) for state in finals)
    return results[0] if isinstance(hx, Value) else results


for _name, _kind in {
    "lstm": Kind("LSTM", (0, 3, 1, 2)),
    "gru": Kind("GRU", (1, 0, 2)),
    "rnn_tanh": Kind("RNN", activation="Tanh"),
    "rnn_relu": Kind("RNN", activation="Relu"),
}.items():
    exports(f"torch.{_name}")(partial(stack, _kind))
    exports(f"torch.{_name}_cell")(partial(cell, _kind))


def _layer(
    kind: Kind, op: Builder, x: Value, lengths: Value | None, states: list[Value], weights: list[Weights]
) -> list[Value]:
    """One layer as one node: its output and final states."""
    hidden: int = weights[0].hidden.shape[1]

    def arranged(tensors: list[Value]) -> Value:
        # Runtimes do this once, when they load the file.
        if len(kind.gates) > 1:
            tensors = [op.slice(t, 0, g * hidden, (g + 1) * hidden) for t in tensors for g in kind.gates]
        joined = _joined(op, tensors, 0)
        return op.reshape(joined, [len(weights), op.size(joined, 0) // len(weights), *op.sizes(joined)[1:]])

    y, *finals = op.multi(
        kind.operator,
        1 + len(states),
        x,
        arranged([item.input for item in weights]),
        arranged([item.hidden for item in weights]),
        arranged([bias for item in weights for bias in item.biases]) if weights[0].biases else None,
        lengths and op.cast(lengths, torch.int32),
        *states,
        hidden_size=hidden,
        direction="bidirectional" if len(weights) == 2 else None,
        activations=kind.activation and [kind.activation] * len(weights),
        linear_before_reset=1 if kind.operator == "GRU" else None,
    )
    if len(weights) == 1:
        return [op.Squeeze(y, [1]), *finals]
    return [op.reshape(op.transpose(y, 1, 2), [*op.sizes(x)[:2], 2 * hidden]), *finals]


def _projected_layer(
    op: Builder, x: Value, lengths: Value | None, states: list[Value], weights: list[Weights]
) -> list[Value]:
    """ONNX's LSTM has no projection, so the steps are spelt out in a Scan."""
    if op.opset < 9:
        raise TooOld("Scan needs a batch axis")
    masks = [op.unsqueeze(present(op, op.size(x, 0), lengths), 2)] if lengths else []
    results = []
    for reverse, own in enumerate(weights):
        initial = [op.Gather(state, reverse) for state in states]
        scanned = [linear(op, x, own.input, op.Add(*own.biases) if own.biases else None), *masks]
        rows = [Value.of(item.dtype, item.shape[1:]) for item in scanned]
        h, c, y = op.multi(
            "Scan",
            3,
            *initial,
            *scanned,
            body=op.subgraph(partial(_projected_step, op, own), *initial, *rows),
            num_scan_inputs=len(scanned),
            scan_input_directions=[reverse] * len(scanned),
            scan_output_directions=[reverse],
        )
        finals = [op.unsqueeze(new.declare(old.shape), 0) for new, old in zip((h, c), initial)]
        results.append([y.declare((x.shape[0], *h.shape)), *finals])
    return [_joined(op, parts, axis) for parts, axis in zip(zip(*results), (2, 0, 0))]


def _projected_step(
    op: Builder, weights: Weights, h: Value, c: Value, drive: Value, active: Value | None = None
) -> tuple[Value, Value, Value]:
    assert weights.projection
    gates = linear(op, h, weights.hidden, drive)
    admit, forget, candidate, emit = op.multi("Split", 4, gates, [op.size(c, 1)] * 4, axis=1)
    new_c = op.Add(op.Mul(op.Sigmoid(forget), c), op.Mul(op.Sigmoid(admit), op.Tanh(candidate)))
    new_h = linear(op, op.Mul(op.Sigmoid(emit), op.Tanh(new_c)), weights.projection)
    if active:
        new_h, new_c = op.Where(active, new_h, h), op.Where(active, new_c, c)
    return new_h, new_c, op.Identity(new_h)


def _grouped(flat: Sequence[Value], count: int, has_biases: bool) -> list[Weights]:
    size, end = len(flat) // count, 4 if has_biases else 2
    groups = [flat[start : start + size] for start in range(0, len(flat), size)]
    return [Weights(group[0], group[1], group[2:end], *group[end:]) for group in groups]


def _listed(states: Value | Sequence[Value]) -> Sequence[Value]:
    return [states] if isinstance(states, Value) else states


def _joined(op: Builder, parts: Sequence[Value], axis: int) -> Value:
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]
