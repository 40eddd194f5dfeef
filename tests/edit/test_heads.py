import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit
from tests.edit.judging import assert_sound, refused, run
from tests.edit.zoo import conv, get, images, torch_file, vectors


@pytest.mark.parametrize("origin", ["ours", "torch"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet", "joined", "mobile", "vision", "recurrent"])
def test_new_head_leaves_the_rest(name, origin):
    model, x = get(name, origin)
    before = set(model.parameters())
    edit.replace_head(model, 7)
    assert model(x).shape == (2, 7)
    assert [len(parameter) for parameter in model.parameters() if parameter not in before] == [7, 7]
    assert_sound(model, x)


class Baked(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.norm = conv(3, 4), conv(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        scores = F.avg_pool2d(self.norm(self.head(self.stem(x))), 8)
        return scores.reshape(-1, 4).softmax(1).view(x.shape[0], 1, 4)


@pytest.mark.parametrize("origin", ["original", "torch"])
def test_widths_in_later_reshapes_follow(origin):
    model, x = Baked().eval(), images(2)
    model = roundtrip.load(torch_file(model, x)) if origin == "torch" else model
    edit.replace_head(model, 6, example=x)
    torch.testing.assert_close(model(images(3)).sum(2), torch.ones(3, 1))
    assert model(x).shape == (2, 1, 6)
    assert_sound(model, x)


def test_a_head_behind_an_imported_log_softmax():
    x = vectors(2)
    model = roundtrip.load(torch_file(nn.Sequential(nn.Linear(6, 4), nn.LogSoftmax(1)), x))
    edit.replace_head(model, 3)
    assert model(x).shape == (2, 3)


def test_same_size_is_a_fresh_head_that_trains_on_a_frozen_model():
    model, _ = get("resnet")
    old = model.requires_grad_(False).head.weight
    edit.replace_head(model, 4)
    assert not torch.isin(model.head.weight, old).any()
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["head.weight", "head.bias"]


@pytest.mark.parametrize("size", [None, 5])
def test_kept_classes_come_first(size):
    model, x = get("resnet", "torch")
    before = model(x)
    edit.replace_head(model, size, keep=[3, 0])
    assert model(x).shape == (2, size or 2)
    torch.testing.assert_close(model(x)[:, :2], before[:, [3, 0]])
    assert_sound(model, x)


@pytest.mark.parametrize("origin", ["ours", "torch"])
def test_a_module_as_head(origin):
    (model, x), head = get("mlp", origin), nn.Sequential(nn.Linear(10, 3), nn.ReLU(), nn.Linear(3, 9))
    edit.replace_head(model, head)
    assert head in model.modules()
    torch.testing.assert_close(model(x).sum(1), torch.ones(2))
    assert model(x).shape == (2, 9)
    assert_sound(model, x)


def test_several_heads_need_a_choice():
    model, x = get("two heads")
    with refused(model, "(?s)several heads: `classes` and `boxes`.*head="):
        edit.replace_head(model, 5)
    edit.replace_head(model, 5, head="classes")
    assert [y.shape[1] for y in run(model, x)] == [5, 4]
    assert_sound(model, x)


def test_returned_features_are_no_head():
    model, x = get("mlp")
    edit.tap(model, "2")
    edit.replace_head(model, 5)
    assert [y.shape[1] for y in model(x)] == [5, 10]


def test_a_tied_head_gets_its_own_weight():
    model, x = get("language")
    embedding = model.stem.weight
    edit.replace_head(model, 3)
    assert model.stem.weight is embedding
    assert model(x).shape == (2, 5, 3)
    assert_sound(model, x)


class Score(nn.Module):
    def __init__(self, squeeze):
        super().__init__()
        self.head, self.squeeze = nn.Linear(6, 1), squeeze

    def forward(self, x):
        return self.squeeze(self.head(x)).sigmoid()


@pytest.mark.parametrize("squeeze", [lambda y: y.squeeze(-1), lambda y: y.view(-1), lambda y: y[:, 0]])
def test_one_squeezed_output_becomes_several(squeeze):
    x = vectors(2)
    model = roundtrip.load(torch_file(Score(squeeze), x))
    edit.replace_head(model, 3)
    weight, bias = model.parameters()
    torch.testing.assert_close(model(x), F.linear(x, weight, bias).sigmoid())
    assert model(x).shape == (2, 3)
    assert_sound(model, x)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(6, 6), nn.Linear(6, 1)

    def forward(self, x, state):
        state = self.cell(x, state)
        return self.head(state).squeeze(1), state


def test_a_returned_state_is_no_head():
    model, x = Streaming(), vectors(2)
    edit.replace_head(model, 3, example=(x, x))
    assert [y.shape for y in model(x, x)] == [(2, 3), (2, 6)]


def test_a_backbone_has_no_head():
    model, x = get("language")
    edit.cut(model, end="blocks")
    with refused(model, "(?s)is no head.*`insert`"):
        edit.replace_head(model, 3)
    edit.insert(model, nn.Linear(12, 3), after="blocks", name="head")
    assert model(x).shape == (2, 5, 3)
    assert_sound(model, x)
