"""Files from Keras and onnxruntime-genai themselves: stock layers, LoRA by name, pruning and saving again."""

import os

import onnx
import pytest
import torch
from torch import nn

import roundtrip
from tests.importing.graphs import assert_agrees, run

pytestmark = pytest.mark.slow


def count(parameters):
    return sum(parameter.numel() for parameter in set(parameters))


def assert_tunes(path, inputs, targets):
    peft = pytest.importorskip("peft")
    model = roundtrip.load(path, fuse=False)
    assert_agrees(onnx.load(path), model, *inputs)
    layers = [
        m for m in model.modules() if type(m).__module__.startswith("torch.nn") and not list(m.children())
    ]
    total = count(model.parameters())
    assert count(p for m in layers if type(m) is not nn.Module for p in m.parameters()) >= 0.99 * total

    roundtrip.edit.prune(model, 0.25, example=inputs)
    assert count(model.parameters()) < 0.8 * total
    before = run(model, *inputs)[0]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets)).train()
    run(adapted, *inputs)[0].square().mean().backward()
    torch.optim.AdamW(adapted.parameters(), lr=0.01).step()
    merged = adapted.merge_and_unload().eval()
    assert not torch.allclose(run(merged, *inputs)[0], before)
    assert_agrees(roundtrip.to_onnx(merged), merged, *inputs)


def convolutional(keras):
    layers, x = keras.layers, keras.Input((8, 8, 3))
    y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3)(x)))
    y = layers.BatchNormalization()(layers.SeparableConv2D(24, 3, activation="relu")(y))
    return keras.Model(x, layers.Dense(5)(layers.LayerNormalization()(layers.GlobalAveragePooling2D()(y))))


def attentive(keras):
    layers, x = keras.layers, keras.Input((7, 16))
    y = layers.Dense(32)(x)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(4, 8)(y, y))
    return keras.Model(x, layers.Dense(5)(layers.GlobalAveragePooling1D()(y)))


def recurrent(keras):
    if keras.backend.backend() != "tensorflow":
        pytest.skip("only TensorFlow writes it as a loop")
    layers, x = keras.layers, keras.Input((7, 16))
    y = layers.LayerNormalization()(layers.GRU(24, return_sequences=True)(x))
    return keras.Model(x, layers.Dense(5)(layers.GRU(20)(y)))


@pytest.mark.parametrize("build", [convolutional, attentive, recurrent])
def test_keras(tmp_path, monkeypatch, build):
    monkeypatch.setenv("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "torch"))
    keras = pytest.importorskip("keras")
    model, path = build(keras), str(tmp_path / "model.onnx")
    for weight in model.weights:
        weight.assign(weight + 0.2 * torch.rand(tuple(weight.shape)).numpy())
    x = torch.randn(2, *model.input_shape[1:])
    model(x.numpy())
    model.export(path, "onnx", verbose=False, input_signature=[keras.InputSpec("float32", tuple(x.shape))])
    assert_tunes(path, (x,), r".*(linear|dense)(_\d+)?")


@pytest.mark.parametrize(("family", "tied"), [("Qwen2", True), ("Qwen3", False)])
def test_genai(tmp_path, family, tied):
    builder = pytest.importorskip("onnxruntime_genai.models.builder")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **heads, tie_word_embeddings=tied, eos_token_id=1
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    arguments = "", str(tmp_path / "source"), str(tmp_path), "fp32", "cpu", str(tmp_path / "cache")
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false"]))
    ids = torch.randint(100, (2, 6))
    inputs = ids, torch.ones_like(ids), *torch.zeros(4, 2, 2, 0, 16)
    assert_tunes(tmp_path / "model.onnx", inputs, ["qkv_proj", "o_proj", "gate_proj"])
