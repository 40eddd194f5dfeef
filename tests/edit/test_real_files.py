"""Edits of files from many producers."""

import pytest
import torch

import roundtrip
from roundtrip import edit
from tests.edit.judging import assert_sound, run
from tests.edit.zoo import torch_file
from tests.models.zoo import SWEEP
from tests.real_files import FILES, TEN, RealFile, from_torchvision

pytestmark = pytest.mark.download

MOBILENET = RealFile(from_torchvision("mobilenet_v3_large", opset=17, dynamo=False), TEN["vit"].make_inputs)


def get(name):
    file = (FILES | {"mobilenet": MOBILENET})[name]
    return roundtrip.load(file.path()), file.inputs(0)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (1, 7)) for name in ("resnet50", "vit", "ppocr-cls", "magika", "wake-lstm", "dnsmos")),
        ("captcha", (12, 1, 7)),
        ("ppocr-rec", (1, 20, 7)),
        ("yolov8", (1, 4 + 7, 525)),
    ],
)
def test_new_head(name, shape):
    model, x = get(name)
    before = set(model.parameters())
    edit.replace_head(model, 7)
    assert run(model, x)[0].shape == shape
    assert {len(parameter) for parameter in set(model.parameters()) - before} == {7}
    assert_sound(model, x)


def test_two_blocks_go_from_minilm():
    model, x = get("minilm")
    hooks = [model.encoder.layer[at].register_forward_hook(lambda _, args, __: args[0]) for at in (2, 4)]
    expected = run(model, x)
    for hook in hooks:
        hook.remove()
    edit.drop(model, ["encoder.layer.2", "encoder.layer.4"])
    assert len(model.encoder.layer) == 4
    torch.testing.assert_close(run(model, x), expected)
    assert_sound(model, x)


def test_resnet_becomes_a_backbone():
    model, x = get("resnet50")
    head, [expected] = model.fc, run(model, x)
    edit.cut(model, end="layer4")
    [features] = run(model, x)
    assert features.shape == (1, 2048, 7, 7) and head not in model.modules()
    torch.testing.assert_close(head(features.mean((2, 3))), expected, rtol=1e-3, atol=1e-3)
    assert_sound(model, x)


@pytest.mark.parametrize(
    "name",
    ["resnet50", "mobilenet", "vit", "ppocr-det", "yolov8", "captcha", "ppocr-rec", "wake-lstm", "dnsmos"],
)
def test_prune(name):
    model, x = get(name)
    shapes, before = [y.shape for y in run(model, x)], count(model)
    edit.prune(model, 0.3)
    assert [y.shape for y in run(model, x)] == shapes
    assert 0.45 < count(model) / before < 0.65
    assert_sound(model, x)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    "name", ["torchvision/shufflenet_v2_x0_5", "timm/vit_tiny_patch16_224", "timm/mobilevitv2_050"]
)
def test_a_file_for_one_image_takes_four(name, dynamo):
    original, x = SWEEP[name].model(), SWEEP[name].inputs(4, 0)
    model = roundtrip.load(torch_file(original, x[:1], dynamic=False, dynamo=dynamo))
    edit.set_shapes(model, [("batch", *x.shape[1:])])
    torch.testing.assert_close(model(x), torch.cat([original(row[None]) for row in x]), rtol=1e-3, atol=1e-4)
    assert_sound(model, x)


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(input_ids=x, attention_mask=(x > 20).long(), use_cache=False)[0]


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_file_for_one_sentence_takes_four(dynamo):
    original, x = FirstOutput(SWEEP["transformers/bert"].model()).eval(), torch.randint(3, 90, (4, 9))
    model = roundtrip.load(torch_file(original, x[:1], dynamic=False, dynamo=dynamo))
    edit.set_shapes(model, [("batch", 9)])
    torch.testing.assert_close(model(x), original(x), rtol=1e-3, atol=1e-4)
    assert_sound(model, x)


def test_a_published_file_for_one_image_takes_four():
    (model, _), x = get("captcha"), torch.rand(4, 1, 64, 96)
    expected = torch.cat([model(row[None]) for row in x], 1)
    edit.set_shapes(model, [("batch", 1, 64, "width")])
    torch.testing.assert_close(model(x), expected, rtol=1e-3, atol=1e-3)
    assert_sound(model, x)
