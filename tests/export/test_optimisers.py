"""What onnxruntime's own tools make of a saved transformer."""

import inspect
from collections import Counter

import onnx
import pytest
import torch
from torch import nn

import roundtrip
from tests.export.judge import assert_same, operators, run
from tests.real_files import FILES

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None, positions=None):
        given = {"attention_mask": mask, "position_ids": positions}
        return self.model(x, **{name: item for name, item in given.items() if item is not None})[0]


def made(kind, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    settings |= {"image_size": 32} if kind == "vit" else {"vocab_size": 600, "use_cache": False}
    settings |= {"num_key_value_heads": 2} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **SIZES, **settings)
    return FirstOutput(transformers.AutoModel.from_config(config)).eval()


def inputs(kind, batch, length):
    if kind == "vit":
        return (torch.randn(batch, 3, 32, 32),)
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return torch.randint(0, 600, (batch, length)), mask


def optimised(path, kind, *sizes):
    from onnxruntime.transformers.optimizer import optimize_model

    proto = optimize_model(str(path), {"llama": "gpt2"}.get(kind, kind), *sizes).model
    return proto, Counter(operators(proto))


@pytest.mark.parametrize(
    ("kind", "attention", "fused"),
    [
        ("bert", "eager", {"Attention": 2, "EmbedLayerNormalization": 1, "SkipLayerNormalization": 4}),
        ("bert", "sdpa", {"BiasGelu": 2, "SkipLayerNormalization": 4}),
        ("vit", "sdpa", {"Attention": 2, "BiasGelu": 2, "SkipLayerNormalization": 4}),
        ("llama", "sdpa", {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 4}),
    ],
)
def test_the_optimiser_fuses_and_shapes_are_inferred(kind, attention, fused, tmp_path, monkeypatch):
    from onnxruntime.quantization.shape_inference import quant_pre_process

    monkeypatch.chdir(tmp_path)
    model, other = made(kind, attn_implementation=attention), inputs(kind, 3, 9)
    shapes = [("batch", 3, 32, 32)] if kind == "vit" else None
    roundtrip.save(model, "model.onnx", inputs(kind, 2, 6), shapes=shapes)
    proto, found = optimised("model.onnx", kind, 4, 32)
    assert {name: found[name] for name in fused} == fused
    narrowed = [
        x.int() if spec.type.tensor_type.elem_type == 6 else x for x, spec in zip(other, proto.graph.input)
    ]
    assert_same(run(proto, *narrowed), [model(*other).detach()], 1e-4)
    quant_pre_process("model.onnx", "ready.onnx", auto_merge="EmbedLayerNormalization" in fused)
    assert_same(run(onnx.load("ready.onnx"), *other), [model(*other).detach()], 1e-4)


@pytest.mark.parametrize("with_positions", [False, True])
def test_a_llama_at_opset_23(with_positions):
    def example(batch, length):
        ids, mask = inputs("llama", batch, length)
        # Padding on the left leaves queries that see no key.
        return ids, mask.flip(1), *[torch.randint(0, 50, (batch, length))] * with_positions

    model, other = made("llama"), example(3, 9)
    proto = roundtrip.to_onnx(model, example(2, 6), opset=23)
    found = Counter(operators(proto))
    assert [found[name] for name in ("Attention", "RotaryEmbedding", "RMSNormalization")] == [2, 4, 5]
    assert with_positions or found.total() < 100
    assert_same(run(proto, *other), [model(*other).detach()], 1e-4)
    assert roundtrip.compare(roundtrip.load(proto), model) == []
    del proto.metadata_props[:]
    foreign = roundtrip.load(proto)
    layers = Counter(type(layer) for layer in foreign.modules())
    assert (layers[nn.RMSNorm], layers[nn.Linear]) == (5, 14)
    assert "scaled_dot_product_attention" in inspect.getsource(
        type(foreign.model.layers[0].self_attn).forward
    )
    assert_same([foreign(*other).detach()], [model(*other).detach()], 1e-4)


@pytest.mark.download
def test_minilm_saved_again_keeps_its_fusions(tmp_path):
    source = FILES["minilm"].path()
    roundtrip.save(roundtrip.load(source), tmp_path / "again.onnx")
    found = [optimised(path, "bert")[1] for path in (source, tmp_path / "again.onnx")]
    for name, count in {"Attention": 6, "EmbedLayerNormalization": 1, "SkipLayerNormalization": 12}.items():
        assert found[0][name] == found[1][name] == count
