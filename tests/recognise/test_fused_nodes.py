"""onnxruntime's fused nodes come back as stock layers."""

import onnx
import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from tests.importing.graphs import assert_agrees, loaded, operators, parse, saved_again


def kinds(model):
    leaves = (module for module in model.modules() if not list(module.children()))
    return sorted(type(module).__name__ for module in leaves)


def named(proto, **names):
    """With these names for the nodes that make these values, and for these weights."""
    for node in proto.graph.node:
        node.name = names.get(node.output[0], "")
        node.input[:] = [names[name] if name.isupper() else name for name in node.input]
    for weight in proto.graph.initializer:
        weight.name = names.get(weight.name, weight.name)
    return proto


@pytest.mark.parametrize(
    ("attributes", "activation"),
    [
        ('activation="Clip", activation_params=[0.0, 6.0]', "ReLU6"),
        ('activation="LeakyRelu", activation_params=[0.1]', "LeakyReLU"),
        ('activation="HardSigmoid", activation_params=[0.16666667, 0.5]', "Hardsigmoid"),
    ],
)
def test_a_fused_convolution(attributes, activation):
    text = f"""g (float[n, 2, 6, 6] x, float[n, 4, 3, 3] z) => (float[n, 4, 3, 3] y) {{
        y = com.microsoft.FusedConv<{attributes}, strides=[2, 2], pads=[1, 1, 1, 1], group=2>(x, w, b, z)
    }}"""
    proto = parse(text, w=torch.randn(4, 1, 3, 3), b=torch.randn(4))
    model = loaded(proto, (torch.randn(2, 2, 6, 6), torch.randn(2, 4, 3, 3)))
    assert kinds(model) == ["Conv2d", activation]


def test_fused_products():
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        a = com.microsoft.FusedGemm<activation="Elu", activation_alpha=0.5, transB=1>(x, u, b)
        c = com.microsoft.FusedMatMul<alpha=0.25, transB=1>(a, v)
        d = com.microsoft.FastGelu(c, e)
        y = com.microsoft.QuickGelu<alpha=1.0>(d)
    }"""
    proto = parse(text, u=torch.randn(5, 4), b=torch.randn(5), v=torch.randn(3, 5), e=torch.randn(3))
    assert kinds(loaded(proto, (torch.randn(2, 4),))) == ["ELU", "GELU", "Linear", "Linear", "SiLU"]


def test_attention_with_a_cache_and_values_of_another_width():
    text = """g (float[n, t, 8] x, int32[n, all] mask, float[2, n, 2, p, 4] past)
        => (float[n, t, 8] y, float[2, n, 2, all, 4] present) {
        a = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 8]>(x, u, b)
        y, present = com.microsoft.Attention<num_heads=2, unidirectional=1>(a, v, c, mask, past)
    }"""
    proto = parse(
        text, u=torch.randn(8, 16) / 3, b=torch.randn(16), v=torch.randn(8, 24) / 3, c=torch.randn(24)
    )
    inputs = torch.randn(2, 3, 8), torch.tensor([[1] * 5, [0] + [1] * 4]).int(), torch.randn(2, 2, 2, 2, 4)
    model = loaded(proto, inputs)
    assert kinds(model) == ["Linear"] * 6
    assert operators(saved_again(model, proto, inputs).graph).count("MultiHeadAttention") == 2


def test_a_mask_of_ends_and_starts_keeps_attention_whole():
    text = """g (float[2, 3, 4] x, int32[4] mask) => (float[2, 3, 4] y) {
        y = com.microsoft.Attention<num_heads=2>(x, w, b, mask)
    }"""
    proto = parse(text, w=torch.randn(4, 12), b=torch.randn(12))
    inputs = torch.randn(2, 3, 4), torch.tensor([3, 2, 1, 0]).int()
    saved_again(loaded(proto, inputs), proto, inputs)


def test_pruning_takes_the_head_that_nothing_reads():
    text = """g (float[n, t, 8] x) => (float[n, t, 3] y) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        a = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v, b)
        y = MatMul(a, out)
    }"""
    weights = {name: torch.randn(8, 8) for name in ("wq", "wk", "wv")} | {"out": torch.randn(8, 3)}
    for name, weight in weights.items():
        (weight if name == "out" else weight.T)[2:4] = 0
    proto, x = parse(text, b=torch.randn(24), **weights), torch.randn(2, 5, 8)
    model = loaded(proto, (x,))
    edit.prune(model, 0.25)
    assert [m.bias.numel() for m in model.modules() if type(m) is nn.Linear and m.bias is not None] == [6] * 3
    assert_agrees(proto, model, x)
    saved_again(model, proto, (x,))


def decoder():
    """One layer as onnxruntime-genai writes it. Nothing reads the second query of each group."""
    text = """g (int64[n, t] ids, float[n, 2, p, 8] k, float[n, 2, p, 8] v, int32[n] last, int32 total)
        => (float[n, t, 20] logits, float[n, 2, all, 8] keys, float[n, 2, all, 8] values) {
        table = Transpose<perm=[1, 0]>(HEAD)
        x = Gather(table, ids)
        normed = SimplifiedLayerNormalization<epsilon=1e-6, axis=-1, stash_type=1>(x, FIRST)
        product = MatMul(normed, QKV)
        qkv = Add(product, BIAS)
        mixed, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            qkv, "", "", k, v, last, total)
        out = MatMul(mixed, OUT)
        final = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-6>(x, out, SECOND)
        logits = MatMul(final, HEAD)
    }"""
    shapes = {"HEAD": (6, 20), "FIRST": (6,), "QKV": (6, 64), "BIAS": (64,), "OUT": (32, 6), "SECOND": (6,)}
    weights = {name: torch.randn(shape) / 2 for name, shape in shapes.items()}
    for weight in (weights["OUT"], weights["QKV"].T):
        weight[8:16] = weight[24:32] = 0
    return named(
        parse(text, 21, **weights),
        x="/model/embed_tokens/Gather",
        product="/model/attn/qkv_proj/MatMul",
        qkv="/model/attn/qkv_proj/Add",
        mixed="/model/attn/GroupQueryAttention",
        out="/model/attn/o_proj/MatMul",
        logits="/lm_head/MatMul",
        HEAD="lm_head.MatMul.weight",
        FIRST="model.input_layernorm.weight",
        QKV="model.attn.qkv_proj.MatMul.weight",
        BIAS="model.attn.qkv_proj.Add.bias",
        OUT="model.attn.o_proj.MatMul.weight",
        SECOND="model.final_norm.weight",
    )


def test_a_decoder_has_its_layers_and_its_tie_and_loses_queries():
    proto, cache = decoder(), torch.randn(2, 1, 2, 2, 8)
    inputs = torch.tensor([[3]]), *cache, torch.tensor([2]).int(), torch.tensor(3).int()
    model = loaded(proto, inputs)
    assert {path: type(module) for path, module in model.named_modules() if hasattr(module, "weight")} == {
        "model.embed_tokens": nn.Embedding,
        "model.input_layernorm": nn.RMSNorm,
        "model.attn.qkv_proj": nn.Linear,
        "model.attn.o_proj": nn.Linear,
        "model.final_norm": nn.RMSNorm,
        "lm_head": nn.Linear,
    }
    assert model.lm_head.weight is model.model.embed_tokens.weight
    edit.resize(model, "model.attn.qkv_proj", 48, example=inputs)
    assert_agrees(proto, model, *inputs)
    again = roundtrip.to_onnx(model, inputs)
    assert_agrees(again, model, *inputs)
    [node] = [node for node in again.graph.node if node.op_type == "GroupQueryAttention"]
    assert onnx.helper.get_node_attr_value(node, "num_heads") == 2
