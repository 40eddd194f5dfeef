"""onnxruntime's attention operators, and its rotary embedding."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.attention import (
    attend,
    attend_in_stages,
    band,
    extend,
    merge_heads,
    positions,
    restrict,
    rotate,
    split_heads,
)
from roundtrip.importers.operators.common import MICROSOFT, absent, expect
from roundtrip.importers.registry import imports


@imports("Attention", domain=MICROSOFT)
def self_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None,
    scale: float | None,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    absent(past_sequence_length=past_length)
    expect("do_rotary", do_rotary, (0,))
    expect("past_present_share_buffer", past_present_share_buffer, (0,))
    expect_mask(mask, x)
    parts = F.linear(x, weight.T, bias).split(qkv_hidden_sizes or weight.shape[1] // 3, 2)
    return attend_to_projection(
        parts, mask, past, score_bias, num_heads, mask_filter_value, scale, unidirectional, outputs
    )


def attend_to_projection(
    parts: Sequence[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    heads: int,
    penalty: float,
    scale: float | None,
    causal: int,
    outputs: int,
) -> tuple[Tensor, ...]:
    query, key, value = (split_heads(part, heads) for part in parts)
    if past is not None:
        key, value = extend(past[0], key), extend(past[1], value)
    score_bias = _padding_bias(score_bias, mask, key, penalty)
    score_bias = band(score_bias, query, key, key.shape[2] - query.shape[2], -1, 0 if causal else -1)
    y = merge_heads(attend(query, key, value, score_bias, scale or None))
    return (y,) if outputs == 1 else (y, torch.stack([key, value]))


def expect_mask(mask: Tensor | None, x: Tensor) -> None:
    if mask is None:
        return
    expect("the number of the mask's axes", mask.ndim, (1, 2, 3))
    length, batch = mask.shape[0], x.shape[0]
    if mask.ndim == 1 and type(length) is type(batch) is int:
        expect("the length of the mask", length, (batch, 2 * batch))


def _padding_bias(bias: Tensor | None, mask: Tensor | None, key: Tensor, penalty: float) -> Tensor | None:
    """`bias`, with the penalty for each key that the mask leaves out."""
    if mask is None:
        return bias
    if mask.ndim in (2, 3):
        hidden = (mask[:, None] if mask.ndim == 2 else mask)[:, None] <= 0
    else:
        # Where each sequence ends and then, if given, where each starts.
        limits = mask[:, None, None, None]
        hidden = positions(key) >= limits[: key.shape[0]]
        if mask.shape[0] != key.shape[0]:
            hidden = hidden | (positions(key) < limits[key.shape[0] :])
    penalties = hidden.to(key.dtype) * max(penalty, torch.finfo(key.dtype).min)
    return penalties if bias is None else bias + penalties


@imports("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float | None,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    absent(past_sequence_length=past_length, cache_indirection=cache_indirection)
    expect_mask(mask, query)
    if key is None:
        query, key, value = (part.flatten(2) for part in query.unbind(3))
    elif value is None:
        key, value = (part.flatten(2) for part in key.unbind(3))
    if bias is not None:
        size = query.shape[2]
        query = query + bias[:size]
        # Keys and values that are already split into heads come from a cache, and have their bias.
        if key.ndim == 3:
            key, value = key + bias[size : 2 * size], value + bias[2 * size :]
    query = split_heads(query, num_heads)
    key, value = (
        extend(past_key, split_heads(key, num_heads)),
        extend(past_value, split_heads(value, num_heads)),
    )
    score_bias = _padding_bias(score_bias, mask, key, mask_filter_value)
    if unidirectional and query.shape[2] > 1:
        rows, start = positions(query)[:, None], 0 if past_key is None else past_key.shape[2]
        # onnxruntime hides nothing from the last query, even if there are more keys than queries.
        score_bias = restrict(score_bias, (positions(key) <= rows + start) | (rows == query.shape[2] - 1))
    if outputs < 4:
        return merge_heads(attend(query, key, value, score_bias, scale or None)), key, value
    y, stages = attend_in_stages(query, key, value, score_bias, scale or None)
    return merge_heads(y), key, value, stages[2]


@imports("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    expect("is_packed_batching", is_packed_batching, (0,))
    expect("scale", scale, (1,))
    width = rotary_embedding_dim or 2 * cos.shape[1]
    heads = split_heads(x, num_heads or x.shape[-1] // width)
    # One number is where the sequence starts.
    places = position_ids[:, None] if position_ids.ndim == 2 else position_ids + positions(heads)
    y = rotate(heads, cos[places, : width // 2], sin[places, : width // 2], interleaved, width)
    return merge_heads(y) if x.ndim == 3 else y


@imports("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    mrope_section: list[int],
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a position in time, height and width, and each frequency follows one of them."""
    expect("is_packed_batching", is_packed_batching, (0,))
    expect("mrope_layout", mrope_layout, (0, 1))
    expect("the number of sections", len(mrope_section), (3,))
    width = rotary_embedding_dim or 2 * cos.shape[1]
    columns, (time, rows, across) = torch.arange(width // 2, device=x.device), mrope_section
    if mrope_layout:
        axes = columns % 3 * (columns < 3 * torch.where(columns % 3 == 1, rows, across))
    else:
        axes = (columns >= time).long() + (columns >= time + rows)
    places = position_ids.movedim(0, -1)[:, None][..., axes]
    heads = split_heads(x, num_heads or x.shape[-1] // width)
    y = rotate(heads, cos[places, columns] * scale, sin[places, columns] * scale, interleaved, width)
    return merge_heads(y) if x.ndim == 3 else y
