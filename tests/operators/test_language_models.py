"""onnxruntime's operators for language models. Its CPU kernels judge them, fused or not."""

import ml_dtypes
import numpy as np
import pytest
import torch

from roundtrip.errors import UnsupportedError
from tests.operators.layers import MICROSOFT, check_microsoft, scalar
from tests.operators.runner import assert_same, make_model, make_node, run_onnxruntime, run_rule

RANDOM = np.random.default_rng(0)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


@pytest.fixture(autouse=True)
def _seeded():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def noise(*shape):
    return RANDOM.standard_normal(shape).astype("f")


def codes(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def int32(*numbers):
    return np.array(numbers, np.int32)


def ours(operator, *inputs, **settings):
    return run_rule(make_node(operator, inputs, domain=MICROSOFT, **settings), inputs, 1)


def theirs(operator, *inputs, domain=MICROSOFT, opset=1, **settings):
    return run_onnxruntime(*make_model(make_node(operator, inputs, domain=domain, **settings), inputs, opset))


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize(
    "settings",
    [
        *({"activation_type": name} for name in ("relu", "gelu", "silu", "identity")),
        SWIGLU,
        SWIGLU | {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.5},
    ],
)
def test_experts(settings, normalize):
    rows, logits = 12 if "swiglu_fusion" in settings else 6, noise(6, 4)
    logits[0] = 0
    weights = noise(4, rows, 8) / 3, noise(4, rows), noise(4, 8, 6) / 3, noise(4, 8)
    check_microsoft(
        "MoE", noise(2, 3, 8), logits, *weights, k=2, normalize_routing_weights=normalize, **settings
    )


def test_experts_with_their_older_shapes():
    check_microsoft("MoE", noise(3, 8), noise(3, 4), noise(4, 8, 6), None, noise(4, 6, 8))


@pytest.mark.parametrize("fusion", [0, 2])
def test_other_layouts_of_a_gate(fusion):
    x, logits, gate, linear, down = noise(3, 8), noise(3, 4), noise(4, 6, 8), noise(4, 6, 8), noise(4, 8, 6)
    expected = theirs("MoE", x, logits, np.stack([gate, linear], 2).reshape(4, 12, 8), None, down, **SWIGLU)
    if fusion:
        up = np.concatenate([gate, linear], 1)
        found = ours("MoE", x, logits, up, None, down, activation_type="swiglu", swiglu_fusion=2)
    else:
        found = ours("MoE", x, logits, gate, None, down, None, linear, activation_type="silu")
    assert_same(found, expected)


def test_the_sparse_mixer_is_that_of_phi():
    phi = pytest.importorskip("transformers.models.phimoe.modeling_phimoe")
    logits, same = 1 + noise(50, 4) / 30, np.tile(np.eye(4, dtype="f"), (4, 1, 1))
    # Each expert returns a 1 in its own place.
    inputs = np.zeros((50, 4), "f"), logits, same, None, same, np.eye(4, dtype="f")
    weights, chosen = phi.sparsemixer(torch.from_numpy(logits), jitter_eps=0.01, training=False)
    expected = torch.zeros(50, 4).scatter(1, chosen, weights)
    assert_same(ours("MoE", *inputs, k=2, use_sparse_mixer=1), [expected.numpy()])


def quantised_experts(bits, block, zeros, rows=64):
    """QMoE's inputs, for 32 features and 4 experts."""

    def projection(outputs):
        shape = (4, outputs, 32 // block) if block else (4, outputs)
        zero = codes(*shape[:-1], -(-shape[-1] * bits // 8)) if zeros else None
        return codes(4, outputs, 4 * bits), noise(*shape) / 2**bits, noise(4, outputs), zero

    up, down = projection(rows), projection(32)
    return [noise(2, 3, 32), noise(6, 4), *up[:3], *down[:3], None, None, None, up[3], down[3]]


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(4, 0), (4, 16), (8, 0), (2, 16)])
def test_quantised_experts(bits, block, zeros, normalize):
    settings = {
        "expert_weight_bits": bits,
        "block_size": block or None,
        "normalize_routing_weights": normalize,
    }
    check_microsoft("QMoE", *quantised_experts(bits, block, zeros), k=2, **settings, **SWIGLU)


@pytest.mark.parametrize("normalize", [0, 1])
def test_quantised_experts_with_weights_apart_from_the_router(normalize):
    inputs = *quantised_experts(4, 16, False), None, abs(noise(6, 4))
    check_microsoft("QMoE", *inputs, k=2, block_size=16, normalize_routing_weights=normalize, **SWIGLU)


@pytest.mark.parametrize("kind", ["fp4", "nvfp4", "fp8"])
def test_experts_in_small_floats(kind):
    def projection(outputs):
        overall = abs(noise(4)) / 8
        if kind == "fp8":
            steps, scales = (
                noise(4, outputs, 32).astype(ml_dtypes.float8_e4m3fn),
                noise(4, outputs // 16, 2) / 8,
            )
            return steps, scales, None, steps.astype("f") * scales.repeat(16, 1).repeat(16, 2)
        block, dtype = (32, ml_dtypes.float8_e8m0fnu) if kind == "fp4" else (16, ml_dtypes.float8_e4m3fn)
        steps, scales = codes(4, 32, outputs // 2), abs(noise(4, outputs, 32 // block)).astype(dtype)
        real = float4(steps).swapaxes(1, 2) * scales.astype("f").repeat(block, 2) * overall[:, None, None]
        return steps, scales, overall, real

    x, logits, up, down = noise(3, 32), noise(3, 4), projection(64), projection(32)
    inputs = x, logits, *up[:2], None, *down[:2], *[None] * 8, up[2], down[2]
    settings = SWIGLU | {"k": 2, "normalize_routing_weights": 1}
    found = ours("QMoE", *inputs, quant_type=kind, block_size=16 if kind == "fp8" else None, **settings)
    assert_same(found, theirs("MoE", x, logits, up[3], None, down[3], **settings))


def float4(packed):
    halves = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    return halves.view(ml_dtypes.float4_e2m1fn).astype("f")


def test_experts_packed_for_cuda_are_refused():
    inputs = quantised_experts(4, 16, False)
    with pytest.raises(UnsupportedError, match="qmoe_weights_prepacked=0"):
        ours("QMoE", *inputs, weights_prepacked=1, **SWIGLU)
    inputs[2] = inputs[2].reshape(4, 32, 32)
    with pytest.raises(UnsupportedError, match="qmoe_weights_prepacked=0"):
        ours("QMoE", *inputs, **SWIGLU)


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes_product(kind):
    inputs = noise(2, 3, 15), codes(53), abs(noise(7))
    check_microsoft("MatMulBnb4", *inputs, K=15, N=7, block_size=16, quant_type=kind, rtol=1e-6, atol=1e-6)


def test_products_with_small_floats():
    x, bias, packed, eight = noise(3, 32), noise(5), codes(5, 16), ml_dtypes.float8_e4m3fn
    scales = abs(noise(5, 2)).astype(eight)
    found = ours("MatMulBlockQuantizedFp4Weight", x, packed, scales.view(np.uint8), scalar(0.5), None, bias)
    assert_same(found, [x @ (float4(packed) * scales.astype("f").repeat(16, 1) / 2).T + bias])
    steps, scales = noise(5, 32).astype(eight), noise(5, 2)
    found = ours("MatMulBlockQuantizedFp8Weight", x, steps, scales, scalar(0.5), bias, block_size=16)
    rounded = (2 * x).astype(eight).astype("f") / 2
    assert_same(found, [rounded @ (steps.astype("f") * scales.repeat(16, 1)).T + bias])


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("queries", "keys", "values"), [(4, 2, 2), (2, 2, 4), (2, 4, 4)])
def test_linear_attention(rule, queries, keys, values):
    inputs = [
        noise(2, 3, 4 * queries),
        noise(2, 3, 4 * keys) / 3,
        noise(2, 3, 5 * values),
        noise(2, values, 4, 5),
    ]
    inputs += [-abs(noise(2, 3, values * (4 if rule == "gated" else 1))) if "gated" in rule else None]
    inputs += [noise(2, 3, values) if "delta" in rule else None]
    settings = {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule}
    check_microsoft("LinearAttention", *inputs, outputs=2, **settings)


@pytest.mark.parametrize("window", [2, 4])
def test_a_window_of_states_has_those_after_each_token(window):
    parts, settings = [noise(2, 3, 8) for _ in range(3)], {"q_num_heads": 2, "kv_num_heads": 2}
    x, weight = noise(2, 4, 3), noise(4, 1, 3)
    for operator, inputs, past, attributes in [
        (
            "LinearAttention",
            lambda n: [p[:, :n] for p in parts],
            (2, 2, 4, 4),
            settings | {"update_rule": "linear"},
        ),
        ("CausalConvWithState", lambda n: [x[..., :n], weight, None], (2, 4, 2), {}),
    ]:
        past = noise(window, *past)
        runs = [theirs(operator, *inputs(n), past[-1], outputs=2, **attributes) for n in (1, 2, 3)]
        states = np.stack([np.zeros_like(past[0]), *(state for _, state in runs)])[-window:]
        found = ours(operator, *inputs(3), past, outputs=2, state_window=window, **attributes)
        assert_same(found, [runs[-1][0], states])


@pytest.mark.parametrize("gate", ["none", "softplus", "sigmoid"])
@pytest.mark.parametrize("form", ["batch", "tokens", "ragged", "packed", "by key"])
def test_gated_delta_net(form, gate):
    tokens = (2, 3) if form == "batch" else (6,)
    parts = [noise(*tokens, 2, 4), noise(*tokens, 2, 4) / 1000, noise(*tokens, 4, 5)]
    if form == "packed":
        parts = [np.concatenate([part.reshape(6, -1) for part in parts], 1), None, None]
    keys = (4,) * (form == "by key")
    inputs = [*parts, int32(0, 1, 6) if form == "ragged" else None, -abs(noise(*tokens, 4, *keys))]
    inputs += [noise(*tokens, 4), noise(2, 4, 5, 4), *([noise(4), noise(4, *keys)] * (gate != "none"))]
    settings = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    check_microsoft("GatedDeltaNet", *inputs, outputs=2, **settings)


@pytest.mark.parametrize("dilation", [1, 2])
def test_causal_convolutions(dilation):
    weight, bias, past = noise(6, 1, 3), noise(6), noise(2, 6, 2 * dilation)
    settings = {"dilation": dilation, "activation": "silu", "outputs": 2}
    check_microsoft("CausalConvWithState", noise(2, 6, 3), weight, bias, past, **settings)
    last = noise(2, 3, 2, 3), weight, None, noise(2, 2 * dilation, 2, 3)
    check_microsoft("CausalConvWithState", *last, channels_last=1, **settings)
    check_microsoft("VarlenCausalConvWithState", noise(5, 6), weight, int32(0, 1, 5), bias, past, **settings)


def test_gates():
    x = noise(2, 3, 8)
    check_microsoft("LinearAttentionGate", x, noise(8), noise(8), noise(2, 3, 8), outputs=2)
    check_microsoft("GatedAdd", x, noise(2, 3, 8), noise(2, 3, 1))
    for activation in ("silu", "sigmoid"):
        check_microsoft("GatedRMSNorm", x, noise(4), noise(2, 3, 8), activation=activation, epsilon=0.1)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("settings", [{}, {"interleaved": 1, "scale": 0.5}, {"rotary_embedding_dim": 12}])
def test_multimodal_rotary_embedding(layout, settings):
    x = noise(2, 3, 32) if "rotary_embedding_dim" in settings else noise(2, 2, 3, 12)
    inputs = x, RANDOM.integers(0, 9, (3, 2, 3)), noise(9, 6), noise(9, 6)
    settings = settings | {"mrope_layout": layout, "mrope_section": [3, 2, 1], "num_heads": 2}
    check_microsoft("MRotaryEmbedding", *inputs, **settings)


HEADS = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}


def attention_inputs(batch, length, old, capacity=None):
    """All seventeen of GroupQueryAttention's."""
    inputs = [noise(batch, length, 16 * count) for count in (4, 2, 2)]
    inputs += [noise(batch, 2, capacity or old, 16) for _ in range(2)]
    inputs += [np.full(batch, old + length - 1, np.int32), scalar(old + length, np.int32)]
    return [*inputs, noise(40, 8) / 2, noise(40, 8) / 2, *[None] * 8]


def test_attention_with_norms():
    inputs, gains = attention_inputs(1, 3, 2), [noise(16), noise(16)]
    settings = {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.1}
    found = ours("GroupQueryAttention", *inputs[:14], *gains, **settings, **HEADS)
    for at, epsilon in enumerate([0.5, 0.1]):
        heads = inputs[at].reshape(-1, 16)
        [normed] = theirs("RMSNormalization", heads, gains[at], domain="", opset=23, epsilon=epsilon)
        inputs[at] = normed.reshape(inputs[at].shape)
    assert_same(found, theirs("GroupQueryAttention", *inputs, **HEADS))


@pytest.mark.parametrize(("length", "old"), [(3, 0), (1, 4), (3, 4)])
@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("bits", [4, 8])
def test_attention_with_a_quantised_cache(bits, kind, length, old):
    inputs = attention_inputs(1, length, old)
    inputs[3:5] = [codes(1, 2, old, 2 * bits).view(np.int8 if bits == 8 else np.uint8) for _ in range(2)]
    shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    inputs[12:14] = [(3 + abs(noise(*shape))) / 2**bits for _ in range(2)]
    settings = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    check_microsoft("GroupQueryAttention", *inputs, **settings, **HEADS)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_attention_scores(stage, softcap):
    inputs = attention_inputs(1, 3, 2)
    inputs[10] = noise(1, 4, 3, 5)
    check_microsoft(
        "GroupQueryAttention", *inputs, qk_output=stage, softcap=softcap, **HEADS | {"outputs": 4}
    )


def test_attention_to_the_cache_of_another_layer():
    inputs = attention_inputs(1, 2, 3, capacity=5)
    inputs[1:3] = [noise(1, 0, 32)] * 2
    check_microsoft("GroupQueryAttention", *inputs, **HEADS)


@pytest.mark.parametrize(("length", "old"), [(2, 0), (9, 0), (1, 4), (1, 5), (1, 11), (7, 6)])
@pytest.mark.parametrize("capacity", [3, 5])
def test_attention_with_a_windowed_cache(capacity, length, old):
    inputs = attention_inputs(1, length, old, capacity)
    inputs[10] = noise(1, 4, length, old + length)
    settings = {"sliding_window_cache": 1, "local_window_size": 3} | HEADS
    found, expected = (run("GroupQueryAttention", *inputs, **settings) for run in (ours, theirs))
    # Rows after the resident ones are not specified.
    rows = old + length
    while rows > capacity:
        rows -= capacity - 2
    assert_same(*([y, key[:, :, :rows], value[:, :, :rows]] for y, key, value in (found, expected)))
    assert found[1].shape == expected[1].shape


def test_attention_to_padded_chunks():
    inputs = attention_inputs(3, 3, 5, capacity=8)
    inputs[5], inputs[16] = int32(1, 6, 3), int32(2, 3, 0)
    found, expected = (run("GroupQueryAttention", *inputs, **HEADS) for run in (ours, theirs))
    for at, (end, count) in enumerate(zip(inputs[5] + 1, inputs[16])):
        assert_same(*([y[at, :count], k[at, :, :end], v[at, :, :end]] for y, k, v in (found, expected)))


@pytest.mark.parametrize(("length", "old"), [(40, 0), (1, 35)])
def test_block_sparse_attention(length, old):
    inputs = attention_inputs(2, length, old, capacity=48)
    inputs[7:9] = noise(48, 8) / 2, noise(48, 8) / 2
    layouts = int32([0, 1, 3, 5], [0, 1, 2, 4]), int32([0, 0, 1, 1, 2], [0, 1, 0, 2, -1])
    given = *inputs[:5], *layouts, inputs[6], inputs[5] + 1, *inputs[7:9]
    # onnxruntime's own kernel needs the caches bound to its outputs. This is the same mask, spelt out.
    blocks = np.array([[[1, 0, 0], [1, 1, 0], [0, 1, 1]], [[1, 0, 0], [0, 1, 0], [1, 0, 1]]] * 2)
    seen = blocks.repeat(16, 1).repeat(16, 2)[None, :, old : old + length, : old + length]
    inputs[10] = np.where(seen, 0, -1e9).astype("f")
    found = ours("SparseAttention", *given, sparse_block_size=16, **HEADS)
    expected = theirs("GroupQueryAttention", *inputs, **HEADS)
    assert_same(*([y, key[:, :, : old + length]] for y, key, _ in (found, expected)))


def test_paged_attention():
    sequences, table = [attention_inputs(1, 3, 0), attention_inputs(1, 1, 3)], int32([3, 0], [1, 2])
    sequences[1][7:9] = sequences[0][7:9]
    parts = [np.concatenate([inputs[at][0] for inputs in sequences]) for at in range(3)]
    pages = [noise(4, 2, 2, 16) for _ in range(2)]
    for pool, past in zip(pages, sequences[1][3:5]):
        pool.reshape(8, 2, 16)[2:5] = past[0].swapaxes(0, 1)
    given = *parts, *pages, int32(0, 3, 4), int32(0, 3), table, *sequences[0][7:9]
    y, keys, _ = ours("PagedAttention", *given, **HEADS)
    expected = [theirs("GroupQueryAttention", *inputs, **HEADS) for inputs in sequences]
    assert_same(y, np.concatenate([result[0][0] for result in expected]))
    for row, (_, key, _) in zip(table, expected):
        assert_same(keys[row].reshape(4, 2, 16)[: key.shape[2]], key[0].swapaxes(0, 1))
