"""Other people's models and files come back as their layers."""

import inspect
import io
import re
import runpy
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip.nn import Fused
from tests.real_files import FILES
from tests.recognise import zoo
from tests.recognise.judging import exported, kinds, run_onnxruntime
from tests.recognise.scoring import score


def scored(name, dynamo):
    original, example = zoo.make(name)
    written = io.BytesIO()
    zoo.export(original, example, written, dynamo)
    file = onnx.load_from_string(written.getvalue())
    loaded = roundtrip.load(file, fuse=False)
    with torch.no_grad():
        expected = original(*example)
        torch.testing.assert_close(loaded(*example), expected, rtol=0, atol=1e-4 * expected.abs().max())
    return score(original, example, file, loaded)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "vit", "densenet121", "Bert", "Llama"])
def test_every_layer_comes_back_under_its_path(name):
    found = scored(name, dynamo=False)
    assert found.layers > 10
    assert (found.missed, found.lost) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_thirty_models_keep_their_layers_and_names(dynamo):
    scores = {name: scored(name, dynamo) for name in zoo.NAMES}
    missed = [(name, path) for name, found in scores.items() for path in found.missed]
    assert len(scores) == 30
    assert len(missed) <= 0.01 * sum(found.layers for found in scores.values()), missed
    # A `weight_norm` is multiplied out, so that its convolution is a stock layer.
    assert not [key for found in scores.values() for key in found.lost if ".parametrizations." not in key]


def activations(model):
    return kinds(nn.ModuleList(item.activation for item in model.modules() if isinstance(item, Fused)))


@pytest.mark.download
def test_minilm_reads_as_its_author_wrote_it():
    model = roundtrip.load(FILES["minilm"].path())
    assert [kinds(model)[name] for name in ("Linear", "LayerNorm", "Embedding", "Fused")] == [36, 13, 3, 6]
    assert activations(model)["GELU"] == 6
    assert type(model.encoder.layer) is nn.ModuleList
    attention = model.get_submodule("encoder.layer.0.attention.self")
    assert type(attention.query) is nn.Linear
    lines = [line.strip() for line in inspect.getsource(attention.forward).splitlines()]
    assert "query = self.query(x).reshape(batch, length, 12, 32).transpose(1, 2)" in lines
    assert any("F.scaled_dot_product_attention(query, key, value, mask)" in line for line in lines)


@pytest.mark.slow
def test_resnet50_at_opset_12():
    model = roundtrip.load(FILES["resnet50"].path())
    assert [kinds(model)[name] for name in ("Conv2d", "Linear", "Fused")] == [53, 1, 33]
    assert [len(model.get_submodule(f"layer{number}")) for number in (1, 2, 3, 4)] == [3, 4, 6, 3]


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "wanted", "plain"),
    [
        # The bias that magika adds to its embedding.
        ("magika", {"Embedding": 1, "LayerNorm": 2, "Conv1d": 1, "Linear": 1, "GELU": 2}, 1),
        ("ppocr-cls", {"Conv2d": 53, "BatchNorm2d": 35, "Linear": 1, "Hardswish": 18, "HardSigmoid": 9}, 0),
        ("ppocr-det", {"Conv2d": 83, "ConvTranspose2d": 2, "GELU": 13}, 0),
    ],
)
def test_keras_and_paddle_files_come_back_as_layers(name, wanted, plain):
    model = roundtrip.load(FILES[name].path())
    assert {kind: kinds(model)[kind] for kind in wanted} == wanted
    custom = [module for module in model.modules() if not type(module).__module__.startswith("torch")]
    assert sum(len(list(module.parameters(recurse=False))) for module in custom) == plain


@pytest.mark.download
def test_the_blocks_of_a_paddle_file_are_its_authors():
    """It is a MobileNetV3-Small, which has eleven, with and without a shortcut."""
    assert len(roundtrip.load(FILES["ppocr-cls"].path()).blocks) == 11


@pytest.mark.download
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_pretrained_resnet_gets_a_new_head_trains_and_saves(dynamo):
    import timm

    original = timm.create_model("resnet18.a1_in1k", pretrained=True)
    x, labels = torch.randn(4, 3, 64, 64), torch.tensor([0, 1, 2, 1])
    dynamic = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    model = roundtrip.load(exported(original, x, dynamo=dynamo, input_names=["x"], **dynamic))
    assert [kinds(model)[name] for name in ("Conv2d", "Linear", "Fused")] == [20, 1, 9]

    model.fc = nn.Linear(512, 3)
    optimiser, losses = torch.optim.SGD(model.train().parameters(), 1e-3), []
    for _ in range(4):
        optimiser.zero_grad()
        losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0]

    saved = roundtrip.to_onnx(model)
    [scores] = run_onnxruntime(saved, {"x": x[:3].numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), model.eval()(x[:3]), rtol=1e-4, atol=1e-4)
    assert roundtrip.compare(roundtrip.load(saved), model) == []


@pytest.mark.download
def test_the_digits_example_reaches_95_percent(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "finetune_digits.py")
    monkeypatch.chdir(tmp_path)
    example["main"](example["pretrained_file"]())
    assert float(re.search(r"gets ([\d.]+)%", capsys.readouterr().out)[1]) >= 95
