"""The layers of recent language models beside attention: linear attention, and products with experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.common import as_type, expect, whole, widened
from roundtrip.importers.registry import imports


@imports("LinearAttention")
@whole
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    chunk_size: int,  # A hint that does not change the result.
    kv_num_heads: int,
    q_num_heads: int,
    scale: float,
    update_rule: str,
    v_num_heads: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    expect("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise UnsupportedError(f"its decay and beta inputs do not fit the update rule {update_rule!r}.")
    heads = v_num_heads or kv_num_heads

    def by_head(x: Tensor, count: int) -> Tensor:
        """(batch, time, heads, rows, size), with a row for each head of `x` that shares a state."""
        split = widened(x).unflatten(2, (count, -1)).repeat_interleave(max(heads // count, 1), 2)
        return torch.unflatten(split, 2, (heads, -1))

    queries, keys, values = by_head(query, q_num_heads), by_head(key, kv_num_heads), by_head(value, heads)
    batch, length, _, _, size = keys.shape
    state = keys.new_zeros(batch, heads, size, values.shape[4]) if past is None else as_type(past, keys.dtype)
    gates = None if decay is None else by_head(decay, heads).exp().mT
    # Starting from empty pieces gives an empty sequence its shapes.
    rows, states = [queries[:, :0] @ state[:, None]], [state[:, None][:, :0]]
    for time in range(length):
        state = state if gates is None else state * gates[:, time]
        update = values[:, time]
        if beta is not None:
            update = beta[:, time, :, None, None] * (update - keys[:, time] @ state)
        state = torch.addcmul(state, keys[:, time].mT, update)
        rows.append((queries[:, time] @ state)[:, None])
        states += [state[:, None]] * (outputs > 2)
    y = torch.cat(rows, 1).flatten(2) * (scale or size**-0.5)
    stored = query.dtype if past is None else past.dtype
    return as_type(y, query.dtype), as_type(state, stored), as_type(torch.cat(states, 1), stored)


@imports("GroupedMatMul")
@whole
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int
) -> Tensor:
    weights = weights if transB else weights.mT
    y = x.new_zeros(*groups.shape, weights.shape[1])
    for group in groups.unique().tolist():
        rows, slots = torch.where(groups == group)
        y[rows, slots] = F.linear(x[rows], weights[group], None if bias is None else bias[group])
    return y
