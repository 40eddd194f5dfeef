"""The com.microsoft operators, one node at a time, against onnxruntime."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roundtrip.errors import UnsupportedError
from tests.operators.drawing import Case, ints
from tests.operators.layers import check_microsoft, maybe, real, scalar, scales, stored
from tests.operators.runner import make_model, make_node, run_onnxruntime, run_rule


def cases(body):
    @given(data=st.data())
    def test(data):
        # These operators have no schema in onnx, so any other serves for drawing.
        body(Case("Identity", 21, data.draw))

    return test


def noise(*shape):
    return torch.randn(shape).numpy()


def flags(case, *names):
    return {name: case.pick(0, 1) for name in names}


@cases
def test_gelu_family(case):
    x, bias = real(case, 2, 3, 8), real(case, 8)
    options = [("Gelu", x), ("BiasGelu", x, bias), ("FastGelu", x), ("FastGelu", x, bias), ("QuickGelu", x)]
    check_microsoft(*case.pick(*options))


@cases
def test_skip_norms(case):
    x, skip, scale = real(case, 2, 3, 8), real(case, *case.pick([2], [1], []), 3, 8), real(case, 8)
    operator = case.pick("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    inputs = [x, skip, scale] + [maybe(case, real(case, 8)) for _ in range(2 - ("Simplified" in operator))]
    check_microsoft(operator, *inputs, epsilon=1e-3, outputs=case.pick(1, 4))


@cases
def test_embed_layer_norm(case):
    ids, segments = (case.random.integers(0, size, (2, 3), np.int32) for size in (7, 2))
    segments, mask = maybe(case, segments), maybe(case, np.array([[1, 1, 0], [1, 0, 0]], np.int32))
    tables = real(case, 7, 8), real(case, 9, 8), None if segments is None else real(case, 2, 8)
    inputs = (
        ids,
        segments,
        *tables,
        real(case, 8),
        real(case, 8),
        mask,
        maybe(case, ids[: case.integer(1, 2)]),
    )
    check_microsoft("EmbedLayerNormalization", *inputs, outputs=3)


@cases
def test_fused_products(case):
    settings = flags(case, "transA", "transB") | {"alpha": case.pick(1.0, 0.5)}
    a, b = real(case, 3, 3, 3, 3), real(case, 3, 3, 3, 3)
    check_microsoft("FusedMatMul", a, b, **settings, **flags(case, "transBatchA", "transBatchB"))
    activation = case.pick("Relu", "LeakyRelu", "HardSigmoid", "Selu", "Tanh")
    settings |= {"activation_alpha": 0.3, "activation_beta": 0.4, "activation_gamma": 1.2}
    check_microsoft("FusedGemm", a[0, 0], b[0, 0], real(case, 3), activation=activation, **settings)


@cases
def test_fused_conv(case):
    name, numbers = case.pick(
        ("Relu", None), ("Clip", [0.0, 0.5]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])
    )
    inputs = (
        real(case, 2, 3, 5, 5),
        real(case, 4, 3, 3, 3),
        real(case, 4),
        maybe(case, real(case, 2, 4, 5, 5)),
    )
    check_microsoft("FusedConv", *inputs, activation=name, activation_params=numbers, pads=[1] * 4)


def padding(case, length, total):
    """A mask in one of its forms. Every query sees the first key."""
    square = case.random.integers(0, 2, (2, length, total), np.int32) | (np.arange(total) == 0)
    return case.pick(None, square, square[:, 0], np.array([total, 1], np.int32))


@cases
def test_attention(case):
    old = case.pick(0, 2)
    past, sizes = (real(case, 2, 2, 2, old, 4), None) if old else (None, maybe(case, [10, 10, 4]))
    bias = None if old else maybe(case, real(case, 1, 2, 3, 3))
    inputs = real(case, 2, 3, 6), real(case, 6, 24) / 2, real(case, 24), padding(case, 3, 3 + old), past, bias
    settings = flags(case, "unidirectional") | {
        "scale": maybe(case, 0.3),
        "mask_filter_value": maybe(case, -3.0),
    }
    check_microsoft(
        "Attention", *inputs, num_heads=2, qkv_hidden_sizes=sizes, outputs=1 + bool(old), **settings
    )


@cases
def test_multi_head_attention(case):
    old, length, causal = case.pick(0, 2), case.integer(1, 3), case.pick(0, 1)
    new = length if causal or old else 4
    inputs = [
        real(case, 2, length, 8),
        real(case, 2, new, 8),
        real(case, 2, new, 8),
        maybe(case, real(case, 24)),
    ]
    inputs += [padding(case, length, old + new), maybe(case, real(case, 2, 1, length, old + new))]
    inputs += [real(case, 2, 2, old, 4) if old else None for _ in range(2)]
    settings = {"unidirectional": causal, "scale": maybe(case, 0.3), "outputs": 3 if old else case.pick(1, 3)}
    check_microsoft("MultiHeadAttention", *inputs, num_heads=2, **settings)


@cases
def test_group_query_attention(case):
    batch, length, old = case.pick((2, 3, 0), (2, 1, 4), (1, 3, 4))
    heads, rotary = case.pick(1, 2, 4), case.pick(0, 1)
    parts = [real(case, batch, length, 16 * count) for count in (4, heads, heads)]
    inputs = case.pick(parts, [np.concatenate(parts, 2), None, None])
    inputs += [real(case, batch, heads, old, 16) if old else None for _ in range(2)]
    last = np.array([old + length - 1, old + length - 1 - bool(old)][:batch], np.int32)
    inputs += [last, scalar(old + length, np.int32)]
    inputs += [real(case, 9, 8) / 2 if rotary else None for _ in range(2)]
    inputs += [None, maybe(case, real(case, 1, 4, length, old + length)), maybe(case, real(case, 4))]
    settings = flags(case, "rotary_interleaved", "smooth_softmax") | {"do_rotary": rotary}
    settings |= {
        "local_window_size": case.pick(-1, 1, 2),
        "softcap": maybe(case, 2.0),
        "scale": maybe(case, 0.2),
    }
    check_microsoft("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=heads, outputs=3, **settings)


@cases
def test_rotary_embedding(case):
    x, width = real(case, *case.pick([2, 3, 16], [2, 2, 3, 8])), case.pick(0, 4)
    ids = case.pick(ints([2]), case.random.integers(0, 9, (2, 3)))
    cos, sin = (real(case, 9, (width or 8) // 2) for _ in range(2))
    settings = {"rotary_embedding_dim": width, "num_heads": 2} if width else {}
    check_microsoft("RotaryEmbedding", x, ids, cos, sin, **settings, **flags(case, "interleaved"))


@pytest.mark.parametrize(("length", "new", "old"), [(2, 5, 0), (3, 4, 2), (4, 2, 0), (4, 2, 2), (1, 4, 0)])
def test_causal_attention_over_unequal_lengths(length, new, old):
    inputs = [noise(2, length, 8), noise(2, new, 8), noise(2, new, 8), None, None, None]
    inputs += [noise(2, 2, old, 4) if old else None for _ in range(2)]
    check_microsoft("MultiHeadAttention", *inputs, num_heads=2, unidirectional=1, outputs=3)


@pytest.mark.parametrize(("batch", "length", "old"), [(2, 3, 0), (2, 1, 0), (2, 1, 4), (1, 3, 4)])
@pytest.mark.parametrize("window", [-1, 0, 2])
@pytest.mark.parametrize("settings", [{}, {"softcap": 2.0}, {"smooth_softmax": 1}])
def test_group_query_attention_with_position_ids(batch, length, old, window, settings):
    inputs = [noise(batch, length, 16 * count) for count in (4, 2, 2)]
    inputs += [noise(batch, 2, old, 16) if old else None for _ in range(2)]
    inputs += [np.full(batch, old + length - 1, np.int32), scalar(old + length, np.int32)]
    inputs += [noise(12, 8) / 2, noise(12, 8) / 2, ints([[5, 1, 3], [2, 8, 0]])[:batch, :length].copy()]
    settings = settings | {"do_rotary": 1, "local_window_size": window}
    check_microsoft("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **settings)


def test_what_a_rule_lacks_is_refused():
    inputs = [np.ones((1, 2, 4), "f"), np.ones((4, 12), "f")]
    with pytest.raises(UnsupportedError, match="do_rotary is 1"):
        check_microsoft("Attention", *inputs, num_heads=2, do_rotary=1)


@cases
def test_matmul_nbits(case):
    bits, size = case.pick(2, 4, 8), case.pick(16, 40, 64)
    blocks = math.ceil(size / 16)
    zeros = case.pick(
        None, stored(case, np.uint8, 5, math.ceil(blocks * bits / 8)), *[real(case, 5, blocks)] * (bits == 4)
    )
    inputs = (
        real(case, 2, 3, size),
        stored(case, np.uint8, 5, blocks, 2 * bits),
        scales(case, 5, blocks),
        zeros,
    )
    bias = maybe(case, real(case, 5))
    check_microsoft("MatMulNBits", *inputs, None, bias, K=size, N=5, bits=bits, block_size=16, atol=1e-4)


@cases
def test_gather_block_quantized(case):
    bits = case.pick(4, 8)
    inputs = stored(case, np.uint8, 5, 4 * bits), ints([[0, -1], [3, 3]]), scales(case, 5, 2)
    zeros = maybe(case, stored(case, np.uint8, 5, bits // 4))
    check_microsoft("GatherBlockQuantized", *inputs, zeros, bits=bits, block_size=16)


def operand(case, *shape, columns=()):
    return stored(case, np.uint8, *shape), scales(case, *columns), stored(case, np.uint8, *columns)


@cases
def test_products_with_float_results(case):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = (
        operand(case, 3, 6),
        operand(case, 6, 4, columns=case.pick([], [4])),
    )
    bias = maybe(case, real(case, 4))
    check_microsoft("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, bias)
    check_microsoft("DynamicQuantizeMatMul", real(case, 2, 3, 6), b, b_scale, b_zero, bias)
    check_microsoft(
        "QGemm", a, a_scale, a_zero, b, b_scale, b_zero, ints([1, 2, 3, 4]).astype("i4"), alpha=0.5
    )


@cases
def test_dynamic_quantize_lstm(case):
    (w, *w_form), (r, *r_form) = (operand(case, 2, size, 16, columns=[2]) for size in (3, 4))
    inputs = (
        real(case, 3, 1, 3) / 4,
        w,
        r,
        maybe(case, real(case, 2, 32)),
        None,
        None,
        None,
        None,
        *w_form,
        *r_form,
    )
    check_microsoft("DynamicQuantizeLSTM", *inputs, hidden_size=4, direction="bidirectional", outputs=3)


@cases
def test_qlinear_operators_are_within_one_step(case):
    # onnxruntime orders the arithmetic differently, so a result that is half a step may round either way.
    x, other, result = (
        operand(case, 2, 3, 4, 4),
        operand(case, 2, 3, 4, 4),
        (scalar(0.05), scalar(100, np.uint8)),
    )
    pool = {"kernel_shape": [2, 2], "pads": [1, 1, 0, 0]} | flags(case, "channels_last", "count_include_pad")
    operator, inputs, settings = case.pick(
        ("QLinearAdd", [*x, *other, *result], {}),
        ("QLinearMul", [*x, *other, *result], {}),
        ("QLinearWhere", [x[0] > 99, *x, *other, *result], {}),
        ("QLinearConcat", [*result, *x, *other], {"axis": 1}),
        ("QLinearSigmoid", [*x, *result], {}),
        ("QLinearLeakyRelu", [*x, *result], {"alpha": 0.2}),
        (
            "QLinearSoftmax",
            [*x, scalar(1 / 256), scalar(0, np.uint8)],
            {"axis": 2, "opset": case.pick(11, 13)},
        ),
        ("QLinearGlobalAveragePool", [*x, *result], flags(case, "channels_last")),
        ("QLinearAveragePool", [*x, *result], pool),
        ("NhwcMaxPool", x[:1], {"kernel_shape": [2, 2]}),
    )
    node = make_node(operator, inputs, domain="com.microsoft", **settings)
    (ours,), (theirs,) = run_rule(node, inputs, 1), run_onnxruntime(*make_model(node, inputs, 1))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert abs(ours.astype(int) - theirs).max() <= 1
    assert (ours != theirs).mean() < 0.2
