"""onnxruntime's attention over a cache that is written in place: whole, windowed, block-sparse or paged."""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.attention import (
    attend,
    attend_in_stages,
    band,
    merge_heads,
    positions,
    restrict,
    rotate,
    split_heads,
)
from roundtrip.importers.operators.common import MICROSOFT, absent, as_type, expect
from roundtrip.importers.operators.quantisation import quantize, unpack
from roundtrip.importers.registry import imports


@imports("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",  # The shapes of the scales say the same as these two.
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    outputs: int = 3,
) -> tuple[Tensor, ...]:
    expect("qk_output", qk_output, (1, 2) if outputs > 3 else (0,))
    expect("kv_cache_bit_width", kv_cache_bit_width, (0, 4, 8))
    if (k_quant_type == "NONE", v_quant_type == "NONE") != (key_scale is None, value_scale is None):
        raise UnsupportedError("k_scale and v_scale each need a kind of quantisation, and the reverse.")
    if sliding_window_cache and (local_window_size <= 0 or past_key is None or qk_output):
        raise UnsupportedError("a windowed cache needs a window and a past, and gives no scores.")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = split_heads(query, sum(counts)).split(counts, 1)
    query, key, value = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    query = _normed(query, query_gain, q_norm_epsilon or qk_norm_epsilon)
    key = _normed(key, key_gain, k_norm_epsilon or qk_norm_epsilon)
    ends, count = last_positions.reshape(-1, 1).long() + 1, query.shape[2]
    # A first prompt starts at zero and may be padded. Anything later ends at its sequence's last position.
    is_prompt = lengths is None and total == count
    starts = (ends - (count if lengths is None else lengths.reshape(-1, 1))).clamp(min=0) * (not is_prompt)
    if do_rotary and cos is not None and sin is not None:
        turns = starts + positions(query)
        if position_ids is not None:
            # On a first prompt onnxruntime reads only the first id, and counts on from it in every sequence.
            turns = position_ids.flatten()[0] + turns if is_prompt else position_ids
        # Padding may run past the end of the tables.
        turns = (turns if lengths is None else turns * (positions(query) < ends - starts))[:, None]
        query, key = (
            rotate(x, cos[turns], sin[turns], rotary_interleaved, 2 * cos.shape[1]) if x.shape[2] else x
            for x in (query, key)
        )
    if sliding_window_cache and past_key is not None:
        # From here on, positions count from the oldest one that is still in the cache.
        capacity = past_key.shape[2]
        oldest, next_oldest = (_evicted(at, capacity, local_window_size) for at in (starts, ends))
        starts, ends, total = starts - oldest, ends - oldest, capacity + count
        if score_bias is not None:
            columns = (oldest + torch.arange(total, device=query.device)).clamp(max=score_bias.shape[3] - 1)
            score_bias = score_bias.take_along_dim(columns[:, None, None], 3)
    places, is_packed = starts + positions(key), kv_cache_bit_width == 4
    caches = [
        _cached(past, _stored(new, unit, past, is_packed), places, total)
        for past, new, unit in ((past_key, key, key_scale), (past_value, value, value_scale))
    ]
    key, value = (
        _restored(cache[:, :, :total], unit, query, is_packed)
        for cache, unit in zip(caches, (key_scale, value_scale))
    )
    if sliding_window_cache:
        kept = next_oldest - oldest + torch.arange(capacity, device=query.device)
        caches = [cache.take_along_dim(kept.clamp(max=total - 1)[:, None, :, None], 2) for cache in caches]
    mask = None if score_bias is None else score_bias[..., :total]
    # The window includes the query's own position, so one of 0 is empty.
    mask = restrict(mask, positions(key) < ends[:, None, None] * (local_window_size != 0))
    mask = band(mask, query, key, starts[:, None, None], local_window_size - 1, 0 if causal else -1)
    if mask is not None and (sinks is not None or smooth_softmax == 1):
        # A sink is one more key, whose score is given and whose value is zero.
        key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))
        mask = torch.where(mask, query.new_zeros(()), -math.inf) if mask.dtype == torch.bool else mask
        column = query.new_zeros(()) if sinks is None else sinks[:, None, None]
        mask = torch.cat([mask.expand(*query.shape[:3], -1), column.expand(*query.shape[:3], 1)], 3)
    if not softcap and not qk_output:
        y = attend(query, key, value, mask, scale or None, grouped=num_heads != kv_num_heads)
        return merge_heads(y), *caches
    y, stages = attend_in_stages(query, key, value, mask, scale or None, softcap)
    scores = stages[2].masked_fill(stages[2].isneginf(), 0) if qk_output == 1 else stages[3]
    return merge_heads(y), *caches, scores[..., :total]


def _normed(x: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
    return x if gain is None else F.rms_norm(x, gain.shape, gain, epsilon)


def _evicted(count: Tensor, capacity: int, window: int) -> Tensor:
    """How many of `count` positions a windowed cache has dropped. When full, it drops all that it may."""
    batch = capacity - window + 1
    return ((count - capacity).clamp(min=0) + batch - 1) // batch * batch


def _by_head(scale: Tensor, heads: int) -> Tensor:
    return scale.reshape(()) if scale.numel() == 1 else scale.reshape(heads, 1, -1)


def _stored(x: Tensor, scale: Tensor | None, past: Tensor | None, is_packed: bool) -> Tensor:
    """New rows in the form of a quantised cache. In 4 bits, two values share a byte, and 8 stands for 0."""
    if scale is None:
        return x
    steps = x.float() / _by_head(scale, x.shape[1])
    if is_packed:
        steps = steps.round().clamp(-8, 7) + 8
        return (steps[..., ::2] + 16 * steps[..., 1::2]).to(torch.uint8)
    zero = steps.new_zeros((), dtype=torch.int8 if past is None else past.dtype)
    return quantize(steps, steps.new_ones(()), zero)


def _restored(cache: Tensor, scale: Tensor | None, like: Tensor, is_packed: bool) -> Tensor:
    if scale is None:
        return cache
    steps = unpack(cache, 4).float() - 8 if is_packed else cache.float()
    return as_type(steps * _by_head(scale, cache.shape[1]), like.dtype)


def _cached(past: Tensor | None, new: Tensor, places: Tensor, total: int) -> Tensor:
    """The cache with the new rows at their places, and zeros after them."""
    if new.dtype == torch.float8_e4m3fn:
        # torch cannot scatter this type.
        past = None if past is None else past.view(torch.uint8)
        return _cached(past, new.view(torch.uint8), places, total).view(new.dtype)
    past = new[:, :, :0] if past is None else past
    cache = F.pad(past, (0, 0, 0, max(total - past.shape[2], 0)))
    if not new.shape[2]:  # The layer reads another's cache.
        return cache
    cache = cache.masked_fill((positions(cache) > places[:, -1:])[:, None, :, None], 0)
    return cache.scatter_(2, places[:, None, :, None].expand_as(new), new)


@imports("SparseAttention", domain=MICROSOFT)
def block_sparse_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    total: int,
    ends: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    do_rotary: int = 0,
    kv_num_heads: int,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float | None,
    sparse_block_size: int,
) -> tuple[Tensor, ...]:
    """Each layout says which blocks of keys a block of queries sees, as a matrix in CSR form."""
    (layouts, blocks), count = row_starts.shape, query.shape[1]
    arange = partial(torch.arange, device=query.device)
    # The padding among the columns falls in a last row that no query is in.
    rows = (arange(columns.shape[1])[:, None] >= row_starts[:, None, 1:]).sum(2)
    seen = query.new_full((layouts, blocks, blocks), -math.inf)
    seen[arange(layouts)[:, None], rows, columns] = 0
    places = (ends.reshape(-1, 1) - count) * (total != count) + arange(count)
    bias = seen[:, places // sparse_block_size][..., arange(total) // sparse_block_size]
    return group_query_attention(
        *(query, key, value, past_key, past_value, ends - 1, total, cos, sin),
        score_bias=bias.transpose(0, 1).repeat(1, num_heads // layouts, 1, 1),
        do_rotary=do_rotary,
        kv_num_heads=kv_num_heads,
        num_heads=num_heads,
        rotary_interleaved=rotary_interleaved,
        scale=scale,
    )


@imports("PagedAttention", domain=MICROSOFT)
def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    key_pages: Tensor,
    value_pages: Tensor,
    bounds: Tensor,
    past_lengths: Tensor,
    page_table: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    slots: Tensor | None = None,
    sinks: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    size_hints: Tensor | None = None,
    *,
    do_rotary: int = 0,
    is_causal: int = 1,
    k_cache_dtype: str = "",
    v_cache_dtype: str = "",
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_layout: str = "SEPARATE",
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: int = 0,
    scale: float | None,
    softcap: float = 0.0,
) -> tuple[Tensor, ...]:
    """Sequences lie end to end, and each has its cache in the pages that its row of the table lists."""
    absent(slot_mapping=slots, k_scale=key_scale, v_scale=value_scale)
    expect("kv_cache_layout", kv_cache_layout, ("SEPARATE",))
    run = partial(group_query_attention, num_heads=num_heads, kv_num_heads=kv_num_heads, causal=is_causal)
    run = partial(run, cos=cos, sin=sin, do_rotary=do_rotary, rotary_interleaved=rotary_interleaved)
    run = partial(run, query_gain=query_gain, key_gain=key_gain, qk_norm_epsilon=qk_norm_epsilon)
    run = partial(run, sinks=sinks, local_window_size=local_window_size, scale=scale, softcap=softcap)
    size, pools = key_pages.shape[1], [pages.flatten(0, 1).clone() for pages in (key_pages, value_pages)]
    y = query.new_zeros(query.shape[0], num_heads * key_pages.shape[3])
    for (start, end), old, pages in zip(pairwise(bounds.tolist()), past_lengths.tolist(), page_table):
        if start >= end:
            continue
        places = torch.arange(old + end - start, device=query.device)
        rows = pages[places // size] * size + places % size
        new: list[Any] = [None if x is None else x[None, start:end] for x in (query, key, value)]
        pasts = [pool[rows[:old]].transpose(0, 1)[None] for pool in pools]
        y[None, start:end], *caches = run(*new, *pasts, places[-1:], len(places))
        for pool, updated in zip(pools, caches):
            pool[rows[old:]] = updated[0, :, old:].transpose(0, 1)
    return y, *(pool.view_as(key_pages) for pool in pools)
