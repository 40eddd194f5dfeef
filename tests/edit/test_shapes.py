import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import CallError
from tests.edit.judging import assert_sound, refused, run
from tests.edit.zoo import MODELS, get, sequences, torch_file, vectors


def assert_same_rows(model, one_row, x):
    rows = [run(one_row, row[None]) for row in x]
    torch.testing.assert_close(
        run(model, x), [torch.cat(parts) for parts in zip(*rows)], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("origin", ["ours", "torch", pytest.param("dynamo", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["cnn", "resnet", "mobile", "attention", "language", "vision", "recurrent"])
def test_a_baked_batch_becomes_dynamic(name, origin):
    (model, _), (old, _), x = (
        get(name, origin, dynamic=False),
        get(name, origin, dynamic=False),
        MODELS[name][1](4),
    )
    edit.set_shapes(model, [("batch", *x.shape[1:])])
    assert_same_rows(model, old, x)
    assert roundtrip.to_onnx(model).graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert_sound(model, x)


class Spelt(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.layer, self.formula = nn.Linear(6, 6), formula

    def forward(self, x):
        return self.formula(self.layer, x)


BAKED = {
    "minus one": lambda f, x: f(x).view(1, -1),
    "minus one first": lambda f, x: f(x.reshape(5, 6)).reshape(1, -1, 3),
    "squeezed": lambda f, x: f(x.squeeze(0)).unsqueeze(0),
    "first row": lambda f, x: f(x[0])[None],
    "heads in the batch": lambda f, x: (
        f(x).view(1, 5, 2, 3).transpose(1, 2).reshape(2, 5, 3).softmax(1).view(1, 30)
    ),
    "time first": lambda f, x: f(x.transpose(0, 1).reshape(5, 6)).view(5, 1, 6).cumsum(0).transpose(0, 1),
    "row by number": lambda f, x: f(x)[torch.zeros(1, 1, dtype=torch.int64), torch.tensor([[3, -1, 0]])],
    "flat lookup": lambda f, x: f(x).reshape(-1, 6)[torch.tensor([4, 0, -2])].view(1, 18),
    "chosen by data": lambda f, x: f(x)[torch.arange(1), x.sum(2).argmax(1)],
    "joined constant": lambda f, x: f(torch.cat([torch.ones(1, 1, 6), x], 1)),
}


@pytest.mark.parametrize("origin", ["ours", "torch"])
@pytest.mark.parametrize("spelling", BAKED)
def test_spellings_of_a_batch_of_one(spelling, origin):
    old, x = Spelt(BAKED[spelling]).eval(), sequences(1)
    file = (
        torch_file(old, x, dynamic=False)
        if origin == "torch"
        else roundtrip.to_onnx(old, x, shapes=[(1, 5, 6)])
    )
    model = roundtrip.load(file)
    edit.set_shapes(model, [("batch", 5, 6)])
    assert_same_rows(model, old, x := sequences(4))
    assert_sound(model, x)


def test_rows_that_would_affect_each_other_are_refused():
    mixing = Spelt(lambda f, x: f(x).view(1, -1) - x.mean())
    model = roundtrip.load(torch_file(mixing, vectors(1), dynamic=False))
    with refused(model, "rows of a larger batch would affect each other"):
        edit.set_shapes(model, [("batch", 6)])


def test_a_first_axis_that_is_time_may_mix():
    original = Spelt(lambda f, x: f(x.view(5, 2, 3).flatten(1)).cumsum(0))
    model = roundtrip.load(torch_file(original, vectors(5), dynamic=False))
    edit.set_shapes(model, [("time", 6)])
    torch.testing.assert_close(model(x := vectors(9)), original.layer(x).cumsum(0))


def test_specialising_and_making_dynamic_again():
    model, x = get("resnet", "torch")
    before = model(x)
    edit.set_shapes(model, {"x": (2, 3, 8, 8)})
    assert roundtrip.to_onnx(model).graph.output[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert_sound(model, x)
    with pytest.raises(CallError):
        model(x[:1])
    edit.set_shapes(model, {"x": ("n", 3, "height", "width")})
    torch.testing.assert_close(model(x[:1]), before[:1])
    assert_sound(model, torch.randn(3, 3, 12, 10))


class Pair(nn.Module):
    def forward(self, a, b):
        return a * b


def test_a_named_axis_is_specialised_in_every_input():
    model = roundtrip.load(roundtrip.to_onnx(Pair(), shapes=[("n", "width")] * 2))
    edit.set_shapes(model, {"a": ("batch", 3)})
    for value in roundtrip.to_onnx(model).graph.input:
        assert [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] == ["batch", 3]


def test_a_baked_length_becomes_dynamic():
    (model, _), (original, _) = get("attention", "torch", dynamic=False), get("attention", "original")
    edit.set_shapes(model, [("batch", "length", 6)])
    x = torch.randn(3, 9, 6)
    torch.testing.assert_close(model(x), original.forward(x))
    assert_sound(model, x)


def test_sizes_that_the_weights_need_stay():
    model, _ = get("cnn")
    with refused(model, "set the shapes"):
        edit.set_shapes(model, [("batch", 3, "height", 8)])
    with refused(model, "has 4 axes"):
        edit.set_shapes(model, [("batch", 3)])
    with refused(model, "the inputs are"):
        edit.set_shapes(model, {"image": (1, 3, 8, 8)})
