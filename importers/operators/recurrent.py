"""LSTM, GRU and RNN: torch's fused kernels where they compute the same, and otherwise a loop over time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import CallError, UnsupportedError
from roundtrip.importers.operators.activations import named_activation
from roundtrip.importers.operators.common import expect, whole
from roundtrip.importers.registry import imports

Map = Callable[[Tensor], Tensor]
State = Sequence[Tensor]
# Of the direction's index, the sequence, the lengths and the first state: every output, and the last state.
Pass = Callable[[int, Tensor, Tensor | None, State], tuple[Tensor, State]]


@imports("LSTM")
@whole
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    input_forget: int,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    functions = lstm_activations(activations, activation_alpha, activation_beta)

    def run(index: int, x: Tensor, lengths: Tensor | None, state: State) -> tuple[Tensor, State]:
        usual = functions[index] == [torch.sigmoid, torch.tanh, torch.tanh] and not input_forget
        if usual and lengths is None and clip is None and peepholes is None:
            return _fused(torch.lstm, x, state, w[index], r[index], row(bias, index), gates=[0, 2, 3, 1])
        recur = partial(F.linear, weight=r[index])
        step = partial(lstm_step, recur, functions[index], row(peepholes, index), clip, input_forget)
        return unrolled(step, F.linear(x, w[index], summed(bias, index)), lengths, state)

    return both_ways(run, x, lengths, [hidden, cell], hidden_size or r.shape[2], direction, layout)


def lstm_activations(names: list[str] | None, *settings: list[float] | None) -> list[list[Map]]:
    return _activations(names or ["Sigmoid", "Tanh", "Tanh"] * 2, 3, *settings)


def lstm_step(
    recur: Map,
    functions: list[Map],
    peepholes: Tensor | None,
    clip: float | None,
    coupled: int,
    projected: Tensor,
    state: State,
) -> State:
    (hidden, cell), (gate, candidate) = state, _clipped(functions[:2], clip)
    i, o, f, c = (projected + recur(hidden)).chunk(4, 1)
    if peepholes is not None:
        peep_i, peep_o, peep_f = peepholes.chunk(3)
        i, f = i + peep_i * cell, f + peep_f * cell
    admitted = gate(i)
    cell = (1 - admitted if coupled else gate(f)) * cell + admitted * candidate(c)
    return gate(o if peepholes is None else o + peep_o * cell) * functions[2](cell), cell


@imports("GRU", since=3)
@whole
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int = 0,
    linear_before_reset: int,
) -> tuple[Tensor, ...]:
    functions = _activations(activations or ["Sigmoid", "Tanh"] * 2, 2, activation_alpha, activation_beta)
    size = hidden_size or r.shape[2]

    def run(index: int, x: Tensor, lengths: Tensor | None, state: State) -> tuple[Tensor, State]:
        usual = functions[index] == [torch.sigmoid, torch.tanh] and linear_before_reset
        if usual and lengths is None and clip is None:
            return _fused(torch.gru, x, state, w[index], r[index], row(bias, index), gates=[1, 0, 2])
        gate, candidate = _clipped(functions[index], clip)
        w_bias, r_bias = r.new_zeros(2, 3 * size) if bias is None else bias[index].view(2, -1)
        to_gates = partial(F.linear, weight=r[index, :-size], bias=r_bias[:-size])
        to_candidate = partial(F.linear, weight=r[index, -size:], bias=r_bias[-size:])

        def step(projected: Tensor, state: State) -> State:
            (hidden,) = state
            update, reset = gate(projected[:, :-size] + to_gates(hidden)).chunk(2, 1)
            recalled = reset * to_candidate(hidden) if linear_before_reset else to_candidate(reset * hidden)
            return [torch.lerp(candidate(projected[:, -size:] + recalled), hidden, update)]

        return unrolled(step, F.linear(x, w[index], w_bias), lengths, state)

    return both_ways(run, x, lengths, [hidden], size, direction, layout)


@imports("RNN")
@whole
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    activations: list[str],
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    functions = _activations(activations, 1, activation_alpha, activation_beta)
    kernels: dict[Any, Any] = {torch.tanh: torch.rnn_tanh, torch.relu: torch.rnn_relu}

    def run(index: int, x: Tensor, lengths: Tensor | None, state: State) -> tuple[Tensor, State]:
        (function,) = _clipped(functions[index], clip)
        if function in kernels and lengths is None:
            return _fused(kernels[function], x, state, w[index], r[index], row(bias, index), gates=[0])

        def step(projected: Tensor, state: State) -> State:
            return [function(projected + F.linear(state[0], r[index]))]

        return unrolled(step, F.linear(x, w[index], summed(bias, index)), lengths, state)

    return both_ways(run, x, lengths, [hidden], hidden_size or r.shape[2], direction, layout)


def both_ways(
    run: Pass,
    x: Tensor,
    lengths: Tensor | None,
    given: list[Tensor | None],
    size: int,
    direction: str,
    batch_first: int,
) -> tuple[Tensor, ...]:
    """Make the pass for each direction, and lay out the results as the operators do."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    expect("direction", direction, backwards)
    x, axis = (x.transpose(0, 1), 1) if batch_first else (x, 0)
    if lengths is not None and (lengths == len(x)).all():
        lengths = None
    results = []
    for index, backward in enumerate(backwards[direction]):
        state: State = [x.new_zeros(x.shape[1], size) if s is None else s.select(axis, index) for s in given]
        # torch's fused kernels do not check this, and would read past the end.
        if any(part.shape != (x.shape[1], size) for part in state):
            raise CallError(
                f"a recurrent layer needs first states for a batch of {x.shape[1]}, of size {size}."
            )
        if not len(x):
            y = x.new_zeros(0, x.shape[1], size)
        elif backward:
            y, state = run(index, _reversed(x, lengths), lengths, state)
            y = _reversed(y, lengths)
        else:
            y, state = run(index, x, lengths, state)
        results.append([y.transpose(0, 1) if batch_first else y, *state])
    ys, *states = zip(*results)
    return torch.stack(ys, axis + 1), *[torch.stack(parts, axis) for parts in states]


def unrolled(
    step: Callable[[Tensor, State], State], projected: Tensor, lengths: Tensor | None, state: State
) -> tuple[Tensor, State]:
    history: list[State] = []
    for row in projected.unbind():
        state = step(row, state)
        if lengths is not None:
            # Zeros in place of a finished sequence's state keep it from overflowing.
            state = [part.masked_fill(lengths[:, None] <= len(history), 0) for part in state]
        history.append(state)
    if lengths is not None:
        last = (lengths.long() - 1).clamp(min=0), torch.arange(len(lengths), device=lengths.device)
        state = [torch.stack(parts)[last] for parts in zip(*history)]
    return torch.stack([parts[0] for parts in history]), state


def summed(bias: Tensor | None, index: int) -> Tensor | None:
    """One direction's input bias plus its recurrent bias."""
    return None if bias is None else bias[index].view(2, -1).sum(0)


def row(tensor: Tensor | None, index: int) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _fused(
    kernel: Any, x: Tensor, state: State, w: Tensor, r: Tensor, bias: Tensor | None, gates: list[int]
) -> tuple[Tensor, State]:
    """`gates` lists ONNX's gates in torch's order."""
    if x.shape[2] != w.shape[1]:
        raise CallError(f"a recurrent layer takes {w.shape[1]} features, and was given {x.shape[2]}.")
    weights = [w, r] if bias is None else [w, r, *bias.chunk(2)]
    weights = [torch.cat([item.chunk(len(gates))[gate] for gate in gates]) for item in weights]
    first = [part[None].contiguous() for part in state]
    # cuDNN keeps what the backward pass needs only when told that it trains.
    settings = bias is not None, 1, 0.0, torch.is_grad_enabled(), False, False
    y, *last = kernel(x, first if len(first) > 1 else first[0], weights, *settings)
    return y, [part[0] for part in last]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return x.flip(0)
    times = torch.arange(len(x), device=x.device)[:, None]
    return x.take_along_dim(torch.where(times < lengths, lengths - 1 - times, times)[..., None], 0)


def _activations(names: list[str], each: int, *settings: list[float] | None) -> list[list[Map]]:
    """The activations of each direction."""
    if len(names) not in (each, 2 * each):
        raise UnsupportedError(f"it has {len(names)} activations, and needs {each} for each direction.")
    streams = [iter(values or ()) for values in settings]
    functions = [named_activation(name, *streams) for name in names]
    return [functions[:each], functions[-each:]]


def _clipped(functions: list[Map], clip: float | None) -> list[Map]:
    if clip is None:
        return functions
    return [partial(lambda function, x: function(x.clamp(-clip, clip)), item) for item in functions]
