"""onnxruntime's operators for linear attention: the recurrence, and the convolution and gates around it."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.common import MICROSOFT, absent, as_type, expect, widened
from roundtrip.importers.operators.convolutions import causal_conv_with_state
from roundtrip.importers.operators.language_models import linear_attention
from roundtrip.importers.registry import imports


def _last_states(states: Tensor, count: int) -> Tensor:
    """From (batch, time, ...) to the last `count` steps first, with zeros for those before the first."""
    kept = states[:, -count:].transpose(0, 1)
    return torch.cat([kept.new_zeros(count - kept.shape[0], *kept.shape[1:]), kept])


@imports("LinearAttention", domain=MICROSOFT)
def windowed_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Tensor, Tensor]:
    y, last, states = linear_attention(
        *(query, key, value, past[-1] if state_window and past is not None else past, decay, beta),
        chunk_size=chunk_size,
        # Several values may share a key.
        kv_num_heads=key.shape[2] * q_num_heads // query.shape[2],
        q_num_heads=q_num_heads,
        scale=scale,
        update_rule=update_rule,
        v_num_heads=kv_num_heads,
        outputs=3 if state_window else 2,
    )
    return y, _last_states(states, state_window) if state_window else last


@imports("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    step: Tensor, step_bias: Tensor, decay_scale: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, ...]:
    decay = as_type(decay_scale * F.softplus(widened(step) + step_bias), step.dtype)
    return (decay,) if beta is None else (decay, torch.sigmoid(beta))


@imports("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bounds: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    past: Tensor | None = None,
    log_rate: Tensor | None = None,
    step_bias: Tensor | None = None,
    capture_count: Tensor | None = None,
    capture_active: Tensor | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Tensor, Tensor]:
    expect("state_update_capacity", state_update_capacity, (0,))
    expect("beta_activation", beta_activation, ("none", "sigmoid"))
    expect("gate_activation", gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    expect("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    dtype, query = query.dtype, widened(query)
    if key is None or value is None:
        query, key, value = _unpacked(query, past)
    key, tokens, heads = widened(key), value.shape[:-2], value.shape[-2]
    is_bounded = gate_activation in ("sigmoid", "kda")
    if qk_l2_norm:
        epsilon = 1e-6 if is_bounded else 1e-12
        query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + epsilon) for x in (query, key))
    if decay is not None:
        decay = widened(decay).reshape(*tokens, heads, -1)
        if gate_activation != "none":
            step = decay if step_bias is None else decay + step_bias.reshape(heads, -1)
            rate = 1 if log_rate is None else log_rate.exp()[:, None]
            decay = gate_lower_bound * torch.sigmoid(rate * step) if is_bounded else -rate * F.softplus(step)
    if beta is not None:
        beta = torch.sigmoid(widened(beta)) if beta_activation == "sigmoid" else widened(beta)
    batch = tokens[0] if len(tokens) == 2 else 1 if past is None or bounds is not None else past.shape[0]
    decay, beta = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    parts = [
        None if x is None else x.reshape(batch, tokens.numel() // batch, x.shape[len(tokens) :].numel())
        for x in (query, key, value, decay, beta)
    ]
    run = partial(linear_attention, chunk_size=chunk_size, scale=scale, update_rule=update_rule, outputs=2)
    run = partial(run, q_num_heads=query.shape[-2], kv_num_heads=key.shape[-2], v_num_heads=heads)
    results = []
    for sequences, times in [(slice(None), slice(None))] if bounds is None else _packed_sequences(bounds):
        given = [None if x is None else x[:, times] for x in parts]
        results.append(run(*given[:3], None if past is None else past[sequences].mT, *given[3:]))
    y = torch.cat([result[0] for result in results], 1).reshape(value.shape)
    return as_type(y, dtype), torch.cat([result[1] for result in results]).mT


def _unpacked(packed: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, whose sizes follow from those of the state."""
    if past is None:
        raise UnsupportedError("packed queries, keys and values need an initial state.")
    _, heads, value_size, key_size = past.shape
    width = (packed.shape[-1] - heads * value_size) // 2
    query, key, value = packed.split([width, width, heads * value_size], -1)
    return (
        query.unflatten(-1, (-1, key_size)),
        key.unflatten(-1, (-1, key_size)),
        value.unflatten(-1, (heads, -1)),
    )


def _packed_sequences(bounds: Tensor) -> list[tuple[slice, slice]]:
    """For sequences that lie end to end: each one's place in the batch, and its tokens."""
    return [(slice(at, at + 1), slice(*ends)) for at, ends in enumerate(pairwise(bounds.tolist()))]


@imports("CausalConvWithState", domain=MICROSOFT)
def windowed_causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
    # These are for CUDA's kernel. onnxruntime writes them out even when they are at their defaults.
    input_channel_offset: int = 0,
    input_channels: int = 0,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor]:
    expect("ndim", ndim, (1,))
    expect("activation", activation, ("none", "silu", "swish"))
    expect("state_channels_last", state_channels_last, (-1, channels_last))
    absent(input_channel_offset=input_channel_offset or None, input_channels=input_channels or None)
    absent(state_length=state_length or None, state_update_capacity=state_update_capacity or None)
    past, channels = past[-1] if state_window and past is not None else past, x.shape[2:]
    if channels_last:
        x, past = x.flatten(2).mT, None if past is None else past.flatten(2).mT
    y, state = causal_conv_with_state(x, weight, bias, past, activation=activation, dilation=dilation)
    if state_window:
        history = torch.cat([torch.zeros_like(state) if past is None else past, x], 2)
        state = _last_states(history.unfold(2, state.shape[2], 1)[:, :, 1:].transpose(1, 2), state_window)
    return (y.mT.unflatten(-1, channels), state.mT.unflatten(-1, channels)) if channels_last else (y, state)


@imports("VarlenCausalConvWithState", domain=MICROSOFT)
def packed_causal_conv(
    x: Tensor,
    weight: Tensor,
    bounds: Tensor,
    bias: Tensor | None,
    past: Tensor,
    capture_count: Tensor | None = None,
    kernel_delta: Tensor | None = None,
    previous_mask: Tensor | None = None,
    *,
    activation: str = "none",
    delta_offset: int = 0,  # This and `group_size` describe `kernel_delta`.
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor]:
    expect("state_update_capacity", state_update_capacity, (0,))
    expect("activation", activation, ("none", "silu", "swish"))
    absent(kernel_delta=kernel_delta)
    run = partial(causal_conv_with_state, activation=activation, dilation=dilation)
    y, states = torch.zeros_like(x), torch.zeros_like(past)
    for at, times in _packed_sequences(bounds):
        rows, states[at] = run(x[times].T[None], weight, bias, past[at])
        y[times] = rows[0].T
    return y, states


@imports("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    expect("activation", activation, ("silu", "swish", "sigmoid"))
    heads = widened(x).unflatten(-1, (-1, scale.shape[0]))
    y = F.rms_norm(heads, scale.shape, widened(scale), epsilon).flatten(-2)
    return as_type(y * (torch.sigmoid if activation == "sigmoid" else F.silu)(widened(gate)), x.dtype)


@imports("GatedAdd", domain=MICROSOFT)
def gated_add(x: Tensor, y: Tensor, gate: Tensor, weight: Tensor | None = None) -> Tensor:
    return x + y * (gate if weight is None else torch.sigmoid(gate @ weight))
