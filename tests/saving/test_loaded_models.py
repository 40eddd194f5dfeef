"""A loaded model is an ordinary module."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.testing import assert_roundtrip


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(4), nn.Linear(4, 4)
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, x):
        return x + self.mix(self.norm(x)).tanh() + self.shift + torch.ones(4, dtype=x.dtype, device=x.device)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.fixture
def pair():
    model = Stack().eval()
    return model, roundtrip.load(roundtrip.to_onnx(model, X))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_identical_and_independent(pair, clone):
    model, back = pair
    copied = clone(back)
    assert roundtrip.to_onnx(copied) == roundtrip.to_onnx(back)
    nn.init.zeros_(back.head[1].weight)
    assert roundtrip.compare(copied, model) == []
    assert torch.equal(copied(X), model(X))


def test_a_pickle_opens_in_another_process(pair, tmp_path):
    model, back = pair
    torch.save((back, X, model(X)), tmp_path / "all.pt")
    code = "import torch; m, x, y = torch.load('all.pt', weights_only=False); assert torch.equal(m(x), y)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_another_dtype(pair, dtype):
    model, back = (module.to(dtype) for module in pair)
    assert torch.equal(back(X.to(dtype)), model(X.to(dtype)))
    again = roundtrip.load(roundtrip.to_onnx(back))
    assert torch.equal(again(X.to(dtype)), model(X.to(dtype)))


def test_to_another_device(pair):
    assert pair[1].to("meta")(X.to("meta")).is_meta


def test_hooks_run_and_survive_a_copy(pair):
    for module in pair:
        module.blocks[1].register_forward_hook(lambda module, args, output: output * 2)
        module.head.register_forward_pre_hook(lambda module, args: args[0] + 1)
    assert torch.equal(copy.deepcopy(pair[1])(X), pair[0](X))


def test_state_dicts_load_both_ways(pair):
    other, back = Stack().eval(), pair[1]
    back.load_state_dict(other.state_dict())
    pair[0].load_state_dict(back.state_dict())
    assert torch.equal(back.head[1].weight, other.head[1].weight)
    assert torch.equal(back(X), pair[0](X))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.blocks.append(copy.deepcopy(m.blocks[0])),
        lambda m: m.blocks.__delitem__(1),
        lambda m: m.blocks.insert(0, nn.ReLU()),
        lambda m: setattr(m, "blocks", m.blocks[:1]),
        lambda m: m.head.append(nn.Softmax(-1)),
        lambda m: m.head.__setitem__(1, nn.Linear(4, 7)),
    ],
)
def test_lists_can_be_edited_and_saved_with_no_example(pair, change):
    for module in pair:
        torch.manual_seed(0)
        change(module)
    model, back = pair
    assert torch.equal(back(X), model(X))
    file = roundtrip.to_onnx(back)
    assert roundtrip.compare(roundtrip.load(file), model) == []
    assert roundtrip.verify(model, file, X).ok


def test_a_custom_module_is_callable_alone_and_readable(pair):
    model, back = pair
    assert type(back.blocks[0]).__name__ == "Block"
    assert torch.equal(back.blocks[2](X), model.blocks[2](X))
    assert "in self.blocks:" in inspect.getsource(back.forward)


def test_a_loaded_model_inside_a_new_one(pair):
    assert_roundtrip(nn.Sequential(nn.Linear(5, 4), pair[1]), torch.randn(3, 5), others=[torch.randn(1, 5)])
