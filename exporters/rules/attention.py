"""Scaled dot-product attention, alone and with the projections around it."""

import math
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, Size, Value
from roundtrip.exporters.lower.formulas import before_repeated_heads, inputs_of
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules import masks
from roundtrip.exporters.rules.activations import dropout, softmax
from roundtrip.exporters.rules.fused import is_usual_scale, scaled_for_fusion
from roundtrip.exporters.rules.linear import affine, linear
from roundtrip.exporters.rules.shapes import broadcast_size


@exports("F.scaled_dot_product_attention")
def attention(
    op: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    mask = attn_mask and masks.unexpanded(attn_mask)
    if mask and mask.dtype == torch.float32 and query.dtype.itemsize < 4:
        # torch adds such a mask in float32. Rounded, its large numbers would be equal or infinite.
        query, key, value = (op.cast(x, mask.dtype) for x in (query, key, value))
    mask = mask if not mask or mask.dtype == torch.bool else op.cast(mask, query.dtype)
    if not dropout_p and (fused := _as_operator(op, query, key, value, mask, is_causal, scale)):
        return fused
    if enable_gqa:
        key, value = (_shared_heads(op, x, op.size(query, -3)) for x in (key, value))
    bias = mask and masks.additive(op, mask, query.dtype)
    # A query that may see no key gives zeros in torch, and NaN from a plain softmax. Mending the mask
    # and the output costs far less than mending the scores.
    may_blind = bias and not masks.is_finite(bias)
    if is_causal:
        bias = masks.both(op, bias, masks.causal(op, op.size(query, -2), op.size(key, -2), query.dtype))
    sighted = masks.sighted_queries(op, bias) if bias and may_blind else None
    bias = op.Where(sighted, bias, 0) if sighted else bias
    is_plain = not sighted and not is_causal and _is_projection(value)
    output = op.MatMul(dropout(op, _weights(op, query, key, bias, scale, is_plain), dropout_p), value)
    return op.Mul(output, op.cast(sighted, output.dtype)) if sighted else output


def _as_operator(
    op: Builder, query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool, scale: Any
) -> Value | None:
    """One Attention node, if the opset has it and it computes the same."""
    if not op.has("Attention") or query.dtype not in (torch.float32, torch.float16):
        return None
    if any(x.loose or x.rank != 4 or any(map(op.may_be_empty, x.shape)) for x in (query, key, value)):
        return None
    own_key, own_value = before_repeated_heads(key), before_repeated_heads(value)
    if own_key.shape[1] == own_value.shape[1]:
        key, value = own_key, own_value
    heads, groups = query.shape[1], key.shape[1]
    if type(heads) is not int or type(groups) is not int or heads % groups or value.shape[1] != groups:
        return None
    if isinstance(scale, Value) or (scale is not None and not scale >= torch.finfo(torch.float32).tiny):
        return None
    if len({x.shape[0] for x in (query, key, value)}) > 1:
        # The operator does not broadcast the batch.
        batch = broadcast_size(op, [query, key, value], 0)
        query, key, value = (op.expand(x, [batch, *op.sizes(x)[1:]]) for x in (query, key, value))
    lengths = op.size(query, 2), op.size(key, 2)
    if is_causal and (mask or query.shape[2] != key.shape[2] or op.is_ambiguous(key.shape[2])):
        # Runtimes differ on which corner of an oblong mask the diagonal starts in.
        bias = mask and masks.additive(op, mask, query.dtype)
        mask, is_causal = masks.both(op, bias, masks.causal(op, *lengths, query.dtype)), False
    mask = mask and masks.for_operator(op, mask, *lengths)
    y = op.Attention(query, key, value, mask, is_causal=int(is_causal) or None, scale=scale and float(scale))
    return y.declare((*query.shape[:3], value.shape[3]))


@exports("F.multi_head_attention_forward")
def multi_head_attention(
    op: Builder,
    query: Value,
    key: Value,
    value: Value,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Value | None,
    in_proj_bias: Value | None,
    bias_k: Value | None,
    bias_v: Value | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Value,
    out_proj_bias: Value | None,
    training: bool = True,
    key_padding_mask: Value | None = None,
    need_weights: bool = True,
    attn_mask: Value | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Value | None = None,
    k_proj_weight: Value | None = None,
    v_proj_weight: Value | None = None,
    static_k: Value | None = None,
    static_v: Value | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Value, Value | None]:
    # With the batch first, the transposes around a `batch_first` layer cancel out.
    has_batch = query.rank == 3
    inputs = [op.transpose(x, 0, 1) if has_batch else op.unsqueeze(x, 0) for x in (query, key, value)]
    batch, length, width = op.sizes(inputs[0])
    separate = [q_proj_weight, k_proj_weight, v_proj_weight]
    projected = _project(op, inputs, separate if use_separate_proj_weight else in_proj_weight, in_proj_bias)
    q, k, v = (_split_heads(op, x, num_heads) for x in projected)

    def extended(x: Value, learnt: Value | None, static: Value | None) -> Value:
        row = [batch, num_heads, 1, width // num_heads]
        parts = [op.reshape(static, [batch, num_heads, *op.sizes(static)[1:]]) if static else x]
        parts += [op.expand(op.reshape(learnt, [1, *row[1:]]), row)] if learnt else []
        parts += [op.full(row, 0, x.dtype)] if add_zero_attn else []
        return op.Concat(*parts, axis=2) if len(parts) > 1 else parts[0]

    k, v = extended(k, bias_k, static_k), extended(v, bias_v, static_v)
    # `is_causal` promises that the mask is causal, and torch then ignores the mask where it can.
    is_causal = is_causal and not key_padding_mask and not need_weights
    bias = _mask(op, q, None if is_causal else attn_mask, key_padding_mask)
    if bias and (extra := bool(bias_k) + add_zero_attn):
        bias = op.Pad(bias, [0] * (2 * bias.rank - 1) + [extra])
    dropout_p = dropout_p if training else 0.0
    weights = dropout(op, _weights(op, q, k, bias), dropout_p) if need_weights else None
    heads = op.MatMul(weights, v) if weights else attention(op, q, k, v, bias, dropout_p, is_causal)
    merged = op.reshape(op.transpose(heads, 1, 2), [batch, length, width])
    output = linear(op, merged, out_proj_weight, out_proj_bias)
    if weights and average_attn_weights:
        weights = op.ReduceMean(weights, axes=[1], keepdims=0)
    if has_batch:
        return op.transpose(output, 0, 1), weights
    return op.Squeeze(output, [0]), weights and op.Squeeze(weights, [0])


def _weights(
    op: Builder, query: Value, key: Value, bias: Value | None, scale: Any = None, is_plain: bool = False
) -> Value:
    """`is_plain` says that this is BERT's kind of attention, which onnxruntime's optimiser can fuse."""
    if scale is None:
        width = op.size(query, -1)
        scale = 1 / (width.apply("Sqrt", width / 1) if isinstance(width, Number) else math.sqrt(width))
    if is_plain and is_usual_scale(scale, query):
        scores = scaled_for_fusion(op, op.MatMul(query, op.transpose(key, -1, -2)), scale)
    else:
        # Scaling first keeps half precision from overflowing. onnxruntime folds it into the product.
        scores = op.MatMul(query if scale == 1 else op.Mul(query, scale), op.transpose(key, -1, -2))
    return softmax(op, op.Add(scores, bias) if bias else scores, -1)


def _is_projection(x: Value) -> bool:
    """Whether it is the result of a linear layer with a bias, split into heads."""
    for operator in ("Transpose", "Reshape", "Add", "MatMul"):
        if not (inputs := inputs_of(x, operator)):
            return False
        x = inputs[0]
    return True


def _shared_heads(op: Builder, x: Value, heads: Size) -> Value:
    *outer, own, length, width = op.sizes(x)
    if own in (1, heads):
        return x
    copies = op.expand(op.unsqueeze(x, -3), [*outer, own, heads // own, length, width])
    return op.reshape(copies, [*outer, heads, length, width])


def _split_heads(op: Builder, x: Value, heads: int) -> Value:
    batch, length, width = op.sizes(x)
    return op.transpose(op.reshape(x, [batch, length, heads, width // heads]), 1, 2)


def _project(op: Builder, inputs: list[Value], weight: Any, bias: Value | None) -> list[Value]:
    """Queries, keys and values, from three weights or from one that stacks them."""
    width = op.size(inputs[0], -1)
    stacked = isinstance(weight, Value)
    if stacked and inputs[0] is inputs[1] is inputs[2]:
        return op.multi("Split", 3, linear(op, inputs[0], weight, bias), [width] * 3, axis=2)
    projected = []
    for index, x in enumerate(inputs):
        start, stop = index * width, (index + 1) * width
        matrix = op.transpose(weight if stacked else weight[index], 0, 1)
        matrix = op.slice(matrix, 1, start, stop) if stacked else matrix
        projected.append(affine(op, x, matrix, bias and op.slice(bias, 0, start, stop)))
    return projected


def _mask(op: Builder, query: Value, pairs: Value | None, padding: Value | None) -> Value | None:
    """The two masks of multi-head attention, in which True hides a key, as one bias."""
    batch, heads = op.sizes(query)[:2]
    if pairs and pairs.rank == 3:
        pairs = op.reshape(pairs, [batch, heads, *op.sizes(pairs)[1:]])
    padding = padding and op.unsqueeze(padding, -3, -2)
    return masks.both(op, *[mask and masks.hiding(op, mask, query.dtype) for mask in (pairs, padding)])
