"""Formulas that become one operator from opset 23 on, and those that only look like them."""

import pytest
import torch
import torch.nn.functional as F

from tests.export.judge import agree, agrees, export, operators


def turned(x):
    first, second = x[..., :4], x[..., 4:]
    return torch.cat([-second, first], -1)


def chunked(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotated(x, angles, heads=1, turn=turned, other=None):
    table = torch.cat([angles, angles if other is None else other], -1)
    return x * table.cos().unsqueeze(heads) + turn(x) * table.sin().unsqueeze(heads)


def interleaved(x, angles, first=1):
    table = angles.repeat_interleave(2, -1)[:, None]
    turned = torch.stack([-x[..., first::2], x[..., 1 - first :: 2]], -1).flatten(-2)
    return x * table.cos() + turned * table.sin()


def normed(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def count(operator, function, *inputs):
    """At opset 23. The file agrees with torch there, and at the default opset."""
    for opset in (20, 23):
        proto = export(function, *inputs, opset=opset, check=False)
        agree(proto, function, inputs)
    return operators(proto).count(operator)


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x, w: w * normed(x), 1),
        (lambda x, w: w.half() * normed(x.half().float()).half(), 1),
        (lambda x, w: x / ((x * x).mean(-1, keepdim=True) + 0.1).sqrt() * (1 + w), 1),
        (lambda x, w: normed(x) * w[:1], 1),
        (lambda x, w: normed(x) * x, 1),
        (lambda x, w: w * normed(x, 1), 0),
        (lambda x, w: w * normed(x - x.mean(-1, keepdim=True)), 0),
        (lambda x, w: w * normed(x.double()), 0),
        (lambda x, w: (9 * w).int() * normed((9 * x).int().float()).int(), 1),
        (lambda x, w: x[0] / (x[0].pow(2).mean(-1) + 0.1).sqrt() * w, 0),
        (lambda x, w: normed(x[..., :1]) * w, 1),
    ],
)
def test_rms_norms(function, fused):
    x, w = torch.randn(2, 8, 8), torch.randn(8)
    assert count("RMSNormalization", lambda x, w: function(x.view(-1, 8, 8), w.view(8)), x, w) == fused


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (rotated, 1),
        (interleaved, 1),
        (lambda x, angles: interleaved(x, angles, first=0), 0),
        (lambda x, angles: rotated(x, angles[0][None], heads=2, turn=chunked), 1),
        (lambda x, angles: rotated(x, angles, other=2 * angles), 0),
        (lambda x, angles: rotated(x, angles, turn=lambda x: torch.cat([-x[..., :4], x[..., 4:]], -1)), 0),
    ],
)
def test_rotations(function, fused):
    x, angles = torch.randn(2, 3, 3, 8), torch.randn(2, 3, 4)
    found = count("RotaryEmbedding", lambda x, a: function(x.view(-1, 3, 3, 8), a.view(-1, 3, 4)), x, angles)
    assert found == fused


@pytest.mark.slow
def test_a_rotation_broadcasts_either_way():
    shapes = [("a", 3, "m", 8), ("b", "n", 4)]
    proto = export(
        lambda x, a: rotated(x, a), torch.randn(2, 3, 5, 8), torch.randn(2, 5, 4), opset=23, shapes=shapes
    )
    assert "RotaryEmbedding" in operators(proto)
    for a, m, b, n in [(3, 4, 3, 4), (3, 4, 1, 4), (1, 4, 3, 1), (2, 1, 2, 6)]:
        agree(proto, rotated, [torch.randn(a, 3, m, 8), torch.randn(b, n, 4)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rows_that_are_wholly_masked(dtype):
    mask = torch.zeros(4, 3, dtype=dtype)
    mask[0], mask[2, 0] = -torch.inf, torch.nan
    mask[1] = torch.finfo(dtype).min
    inputs = [torch.randn(2, 2, length, 8, dtype=dtype) for length in (4, 3, 3)]
    shapes = [x.shape for x in (*inputs, mask)]
    for opset in (20, 23):
        proto = export(attend, *inputs, mask, opset=opset, shapes=shapes, check=False)
        agree(proto, attend, [*inputs, mask])
    assert "Attention" in operators(proto)


def eager(query, key, value, mask):
    bias = torch.where(mask < 0, torch.finfo(query.dtype).min, query.new_zeros(()))
    return (query @ key.mT + bias).softmax(-1, dtype=torch.float32).to(query.dtype) @ value


@pytest.mark.parametrize("function", [eager, F.scaled_dot_product_attention])
def test_half_precision_under_a_mask_that_is_low_throughout_a_row(function):
    torch.manual_seed(0)
    inputs = [*torch.rand(3, 1, 2, 3, 8).half(), torch.tensor([[-1e5], [0], [0]]).repeat(1, 3)]
    for opset in (20, 23):
        proto = export(lambda q, k, v, mask: function(q, k, v, mask), *inputs, opset=opset, check=False)
        agree(proto, function, inputs)


def test_a_float32_model_takes_a_step_in_bfloat16():
    def alibi(slopes, mask):
        return (slopes[:, None].bfloat16() * mask.cumsum(0)).float()

    inputs = torch.rand(4), torch.ones(300).long()
    agree(export(alibi, *inputs, check=False), alibi, inputs)


def attend(query, key, value, mask=None):
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)


@pytest.mark.slow
def test_one_causal_query_and_a_broadcast_batch():
    sizes = [(2, 3, 4), (3, 1, 5), (1, 5, 2)]
    examples = [(torch.randn(1, 2, m, 8), *torch.randn(2, b, 2, n, 8)) for b, m, n in sizes]
    proto = export(attend, *examples[0], opset=23, shapes=[(1, 2, "m", 8), *[("b", 2, "n", 8)] * 2])
    assert "Attention" in operators(proto)
    for example in examples:
        agree(proto, attend, example)


@pytest.mark.slow
def test_indices_on_a_grid():
    def function(x, rows, columns):
        everything = torch.arange(x.shape[1])
        return (
            x[rows[:, None], columns[None, :]],
            x[rows[None, :], columns[:, None]],
            x[rows[:, None, None], everything[None, None, :]],
            x[rows[:1, None], columns[None, :], 1:],
        )

    examples = [
        (torch.randn(n, n + 1, 3), torch.randint(-n, n, (n + 2,)), torch.randint(-n, n, (2 * n - 1,)))
        for n in (4, 2, 1)
    ]
    agrees(function, examples, since=11)
