"""A module that is passed to another one stays a module that is called."""

import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundtrip
from roundtrip import edit
from roundtrip.testing import assert_roundtrip


class Bias(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4)

    def forward(self, length):
        return self.table(torch.arange(length, device=self.table.weight.device) % 3)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, bias=None):
        return self.linear(x) + bias(x.shape[1])


class Relay(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = Attend()

    def forward(self, x, **options):
        return x + self.attend(x, **options)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Relay(), Relay()])
        self.bias = Bias()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, bias=self.bias)
        return x


def test_a_passed_module_is_called_and_can_be_called_alone():
    model, x = Stack().eval(), torch.randn(2, 5, 4)
    assert_roundtrip(model, x, others=[torch.randn(3, 7, 4)])
    back, calls = roundtrip.load(roundtrip.to_onnx(model, x)), []
    back.bias.register_forward_hook(lambda module, args, result: calls.append(result))
    back(x)
    assert len(calls) == 2
    assert torch.equal(back.bias(6), model.bias(6))
    assert torch.equal(back.layers[0].attend(x, back.bias), model.layers[0].attend(x, model.bias))
    assert "bias(" in inspect.getsource(back.layers[0].attend.forward)


def test_a_passed_module_can_be_edited():
    x = torch.randn(2, 5, 4)
    back = roundtrip.load(roundtrip.to_onnx(Stack(), x))
    edit.append(back, nn.ReLU())
    assert torch.equal(roundtrip.load(roundtrip.to_onnx(back))(x), back(x))


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x, then=None):
        x = self.linear(x)
        if isinstance(then, torch.Tensor):
            return x + then
        for other in [] if then is None else [then] if isinstance(then, Step) else then:
            x = other(x)
        return x


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.a, self.b, self.rest, self.call = Step(), Step(), nn.ModuleList([Step(), Step()]), call

    def forward(self, x):
        return self.call(self, x)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda m, x: m.a(x, m.b) + m.b(x, m.a), id="each other"),
        pytest.param(lambda m, x: m.a(x, [m.b, m.rest[0]]) + m.a(x, m.rest), id="in lists"),
        pytest.param(lambda m, x: m.a(x, m.b) + m.a(x, x), id="or a tensor"),
        pytest.param(lambda m, x: checkpoint(m.a, x, m.b, use_reentrant=False), id="in a checkpoint"),
        pytest.param(lambda m, x: m.a(x, m.b) + m.b(x).relu(), id="also called directly"),
    ],
)
def test_ways_to_pass_modules(call):
    model, x = Calls(call).eval(), torch.randn(2, 4)
    file = roundtrip.to_onnx(model, x)
    back = roundtrip.load(file)
    assert roundtrip.compare(model, back) == []
    assert torch.equal(back(x), model(x))
    assert torch.equal(roundtrip.load(file, fuse=True)(x), model(x))
