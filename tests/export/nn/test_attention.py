import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.judge import agrees, drawn, pick
from tests.export.nn.helpers import perturbed

# Batch, queries and keys.
SIZES = [(2, 3, 4), (3, 6, 2), (1, 1, 1)]


def as_bias(hidden):
    return torch.randn(hidden.shape).masked_fill(hidden, -math.inf)


@drawn
def test_scaled_dot_product_attention(data):
    kind, heads = pick(data, "bool", "float", "causal", None), pick(data, 4, 2, 1)
    settings = {"is_causal": kind == "causal", "scale": pick(data, None, 0.3), "enable_gqa": heads < 4}
    examples = []
    for batch, queries, keys in SIZES:
        hidden = torch.rand(batch, 1, queries, keys) < 0.4
        hidden[0, :, 0] = True
        mask = {"bool": ~hidden, "float": as_bias(hidden)}.get(kind)
        key, value = torch.randn(batch, heads, keys, 8), torch.randn(batch, heads, keys, 5)
        examples.append((torch.randn(batch, 4, queries, 8), key, value, mask))
    agrees(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, **settings), examples, since=9)


def test_attention_without_a_mask_at_the_oldest_opset():
    examples = [torch.randn(size) for size in SIZES]
    agrees(lambda x: F.scaled_dot_product_attention(x, x, x), examples)


@drawn
def test_multi_head_attention(data):
    flags = {
        name: pick(data, False, True) for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    }
    width, convert = pick(data, 8, 6), pick(data, torch.clone, as_bias)
    layer = perturbed(nn.MultiheadAttention(8, 2, kdim=width, vdim=width, **flags))
    options = {name: pick(data, False, True) for name in ("need_weights", "average_attn_weights")}
    padded, mask_rank, has_batch = pick(data, False, True), pick(data, 0, 2, 3), pick(data, True, False)
    examples = []
    for batch, queries, keys in SIZES:
        inputs = [torch.randn(batch, queries, 8), torch.randn(batch, keys, width)]
        inputs = [x[0] if not has_batch else x if layer.batch_first else x.transpose(0, 1) for x in inputs]
        padding = torch.rand(batch, keys) < 0.3
        pairs = torch.rand(2 * batch if has_batch else 2, queries, keys) < 0.3
        padding[:, 0] = pairs[..., 0] = False
        padding = convert(padding if has_batch else padding[0]) if padded else None
        examples.append(
            (*inputs, padding, convert(pairs if mask_rank == 3 else pairs[0]) if mask_rank else None)
        )
    agrees(
        lambda q, kv, padding, mask: layer(q, kv, kv, padding, attn_mask=mask, **options), examples, since=9
    )


def test_self_attention_projects_once_and_moves_no_batch_axis():
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    examples = [torch.randn(batch, length, 8) for batch, length, _ in SIZES]
    found = agrees(lambda x: layer(x, x, x, need_weights=False)[0], examples)[17]
    assert (found.count("MatMul"), found.count("Transpose")) == (4, 4)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@drawn
def test_transformer(data):
    flags = {"norm_first": pick(data, False, True), "activation": pick(data, "relu", "gelu")}
    model = perturbed(nn.Transformer(8, 2, 1, 1, 16, **flags))
    examples = [
        (
            torch.randn(m, batch, 8),
            torch.randn(n, batch, 8),
            nn.Transformer.generate_square_subsequent_mask(n),
        )
        for batch, n, m in SIZES
    ]
    agrees(lambda a, b, mask: model(a, b, tgt_mask=mask, tgt_is_causal=True), examples, since=11)
