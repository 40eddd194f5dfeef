"""Attention and rotary embeddings. Heads are laid out as (batch, heads, length, size)."""

import math
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.common import as_type, expect, widened
from roundtrip.importers.registry import Untraceable, imports


@imports("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    is_causal: int,
    kv_num_heads: int | None,
    left_window_size: int = -1,
    q_num_heads: int | None,
    qk_matmul_output_mode: int,
    right_window_size: int = -1,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    outputs: int,
) -> tuple[Tensor, ...]:
    expect("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    # The softmax runs in float32 or wider, whichever of these is asked for.
    expect("softmax_precision", softmax_precision, (None, 1, 10, 11, 16))
    flat = query.ndim == 3
    query = split_heads(query, q_num_heads)
    key = extend(past_key, split_heads(key, kv_num_heads))
    value = extend(past_value, split_heads(value, kv_num_heads))
    grouped = bool(q_num_heads != kv_num_heads if flat else query.shape[1] != key.shape[1])
    if mask is not None:
        mask = _over_all_keys(mask, key, query.dtype)
    plain = mask is None and past_key is None and key_lengths is None and left_window_size < 0
    causal = bool(is_causal and plain and outputs < 4 and softcap <= 0)
    if key_lengths is not None:
        start: Any = key_lengths.reshape(-1, 1, 1, 1) - query.shape[2]
        mask = restrict(mask, positions(key) < key_lengths.reshape(-1, 1, 1, 1))
    else:
        start = 0 if past_key is None else past_key.shape[2]
    if not causal:
        mask = band(mask, query, key, start, left_window_size, 0 if is_causal else right_window_size)
    if outputs < 4 and softcap <= 0:
        y, stages = attend(query, key, value, mask, scale, grouped, causal), list[Tensor]()
    else:
        y, stages = attend_in_stages(query, key, value, mask, scale, softcap)
    return merge_heads(y) if flat else y, key, value, *stages[qk_matmul_output_mode:][:1]


def _over_all_keys(mask: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys beyond the end of a short mask are hidden."""
    mask = mask if mask.dtype == torch.bool else as_type(mask, dtype)
    mask = mask if mask.ndim > 1 else mask.reshape(1, -1)
    # Sizes that may differ are padded at run time, so that the rest still becomes torch's calls.
    with suppress(Untraceable):
        if mask.shape[-1] == key.shape[2]:
            return mask
    return F.pad(mask, (0, key.shape[2] - mask.shape[-1]), value=0 if mask.dtype == torch.bool else -math.inf)


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    if x.ndim == 4:
        return x
    if not heads:
        raise UnsupportedError("an input with three axes needs the number of heads.")
    split: Tensor = x.unflatten(2, (heads, -1))
    return split.transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def extend(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else torch.cat([past, new], 2)


def positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[2], device=x.device)


def restrict(mask: Tensor | None, allowed: Tensor) -> Tensor:
    """A boolean or additive mask that also hides what is not allowed."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -math.inf)


def band(mask: Tensor | None, query: Tensor, key: Tensor, start: Any, left: int, right: int) -> Tensor | None:
    """Let the queries, the first at position `start`, see this far each way. Below zero is no limit."""
    if left < 0 and right < 0:
        return mask
    ahead = positions(key) - (positions(query)[:, None] + start)
    mask = restrict(mask, ahead >= -left) if left >= 0 else mask
    return restrict(mask, ahead <= right) if right >= 0 else mask


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    grouped: bool = False,
    causal: bool = False,
) -> Tensor:
    given = {"attn_mask": mask, "is_causal": causal or None, "scale": scale, "enable_gqa": grouped or None}
    settings: dict[str, Any] = {name: item for name, item in given.items() if item is not None}
    if query.dtype == torch.float16 and query.is_cpu:
        # The CPU's kernel rounds the weights to float16 before it sums with them.
        mask = mask if mask is None or mask.dtype == torch.bool else mask.float()
        return attend(query.float(), key.float(), value.float(), mask, scale, grouped, causal).half()
    return F.scaled_dot_product_attention(query, key, value, **settings)


def attend_in_stages(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, softcap: float = 0
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the scores: as they are, capped, masked and as probabilities."""
    key, value = [widened(x).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)]
    scores = widened(query) @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    masked = capped = torch.tanh(scores / softcap) * softcap if softcap > 0 else scores
    if mask is None:
        weights = torch.softmax(masked, -1)
    else:
        masked = torch.where(mask, capped, -math.inf) if mask.dtype == torch.bool else capped + mask
        # A query that sees no key gives zeros.
        blind = (~mask if mask.dtype == torch.bool else mask.isneginf()).all(-1, keepdim=True)
        weights = torch.softmax(masked.masked_fill(blind, 0), -1).masked_fill(blind, 0)
    stages = [as_type(stage, query.dtype) for stage in (scores, capped, masked, weights)]
    return as_type(weights @ as_type(value, weights.dtype), query.dtype), stages


@imports("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Tensor:
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    y = rotate(split_heads(x, num_heads), cos[:, None], sin[:, None], interleaved, rotary_embedding_dim)
    return merge_heads(y) if x.ndim == 3 else y


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int, width: int | None) -> Tensor:
    """Turn pairs of the first `width` features, or of all of them, by the given angles."""
    head = x[..., :width] if width else x
    real, imaginary = (head[..., ::2], head[..., 1::2]) if interleaved else head.tensor_split(2, -1)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [torch.stack(parts, -1).flatten(-2)]
    return (
        torch.cat([*parts, x[..., width:]] if width else parts, -1) if width or not interleaved else parts[0]
    )
