import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import compare


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout(0.1)
        self.gain, self.activation, self.noise = 2.0, F.relu, 0.0
        self.offset = torch.arange(4.0)

    def forward(self, x):
        y = self.activation(self.drop(self.linear(x))) * self.gain + self.offset
        return y + self.noise * torch.randn_like(y) if self.training else y


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Tanh())
        self.blocks = nn.ModuleList([Block(), Block(), Block()])
        self.blocks[1].linear.weight = self.blocks[0].linear.weight
        self.spare = nn.Linear(4, 4)
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        x = self.stem(x).mean((2, 3))
        for block in self.blocks:
            x = block(x)
        return x + self.shift


def assign(path, value):
    def change(model):
        owner, _, name = path.rpartition(".")
        setattr(
            model.get_submodule(owner),
            name,
            value(model) if getattr(value, "__name__", "") == "<lambda>" else value,
        )

    return change


def next_float(model):
    bias = model.spare.bias.data
    bias[3] = bias[3].nextafter(torch.tensor(9.0))


def reorder(model):
    model._modules["stem"] = model._modules.pop("stem")


def same_memory(model):
    model.spare.weight.data = model.blocks[2].linear.weight.data


def other_code(model):
    class Block(nn.Module):
        def forward(self, x):
            return self.linear(x)

    model.blocks[2].__class__ = Block


CHANGES = {
    "one bit": (next_float, "spare.bias: values differ, by up to"),
    "negative zero": (lambda m: m.shift.neg_(), "shift: values differ, in their bits alone"),
    "NaN": (lambda m: m.shift.fill_(torch.nan), "shift: values differ, with NaN in only one"),
    "counter": (lambda m: m.stem[1].num_batches_tracked.add_(1), "stem.1.num_batches_tracked: values"),
    "dtype": (lambda m: m.spare.double(), "spare.weight: dtype is torch.float32 against torch.float64"),
    "shape": (assign("spare", nn.Linear(4, 5)), "spare.weight: shape is (4, 4) against (5, 4)"),
    "frozen": (lambda m: m.spare.bias.requires_grad_(False), "spare.bias: requires_grad"),
    "memory format": (lambda m: m.stem.to(memory_format=torch.channels_last), "stem.0.weight: strides"),
    "meta": (lambda m: m.spare.to("meta"), "spare.weight: has values in only one"),
    "persistence": (lambda m: m.register_buffer("shift", m.shift, False), "shift: is a persistent buffer"),
    "buffer to parameter": (assign("shift", nn.Parameter(torch.zeros(4))), "shift: this parameter is only"),
    "no bias": (assign("spare.bias", None), "spare.bias: this parameter is only in the first"),
    "untied": (
        assign("blocks.1.linear.weight", lambda m: nn.Parameter(m.blocks[0].linear.weight.clone())),
        "blocks.1.linear.weight: is shared with blocks.0.linear.weight against its own",
    ),
    "shared module": (assign("spare", lambda m: m.blocks[2].linear), "spare: is its own against shared"),
    "shared memory": (same_memory, "spare.weight: memory is its own against in blocks.2.linear.weight"),
    "layer type": (assign("stem.2", nn.GELU()), "stem.2: is a ReLU against a GELU"),
    "setting": (assign("stem.1.eps", 1e-3), "stem.1: eps is 1e-05 against 0.001"),
    "stride": (assign("stem.0.stride", (2, 2)), "stem.0: stride is (1, 1) against (2, 2)"),
    "dropout": (assign("blocks.0.drop.p", 0.2), "blocks.0.drop: p is 0.1 against 0.2"),
    "extra module": (assign("extra", nn.Identity()), "extra: this module is only in the second"),
    "shorter list": (lambda m: m.blocks.pop(2), "blocks.2: this module is only in the first"),
    "order": (reorder, "(root): the children are in another order"),
    "hook": (lambda m: m.stem[3].register_forward_hook(lambda _, __, y: y * 2), "stem.3: "),
    "pre-hook": (lambda m: m.blocks[2].register_forward_pre_hook(lambda _, x: x[0] + 1), "blocks.2: "),
    "replaced forward": (assign("stem.3.forward", torch.sin), "stem.3: forward differs"),
    "plain tensor": (lambda m: m.blocks[1].offset.add_(1), "blocks.1"),
}
# These are attributes of the original alone. A loaded model has them in its code.
OF_THE_CODE = {
    "number": (assign("blocks.2.gain", 3.0), "blocks.2: "),
    "function": (assign("blocks.2.activation", torch.tanh), "blocks.2: "),
    "train mode alone": (assign("blocks.2.noise", 0.5), "blocks.2: "),
    "class of the same name": (other_code, "blocks.2: "),
}


@pytest.fixture(scope="module")
def saved():
    model = Net()
    return model, roundtrip.to_onnx(model, shapes=[("batch", 2, 3, 3)])


def test_what_is_identical(saved):
    model, file = saved
    back = roundtrip.load(file)
    for pair in [
        (model, copy.deepcopy(model).eval()),
        (model, back),
        (back, model),
        (file, back),
        (back, back),
    ]:
        assert compare(*pair) == []


@pytest.mark.parametrize("sides", ["plain, plain", "loaded, plain", "loaded, loaded"])
@pytest.mark.parametrize("name", CHANGES | OF_THE_CODE)
def test_each_kind_of_difference_is_seen(saved, name, sides):
    (model, file), (change, expected) = saved, (CHANGES | OF_THE_CODE)[name]
    first = model if sides == "plain, plain" else roundtrip.load(file)
    second = roundtrip.load(file) if sides == "loaded, loaded" and name in CHANGES else copy.deepcopy(model)
    change(second)
    if sides == "loaded, loaded" and name in OF_THE_CODE:
        second = roundtrip.to_onnx(second, shapes=[("batch", 2, 3, 3)])
    found = compare(first, second)
    assert any(line.startswith(expected) for line in found), found
    assert not any(line.startswith("stem.0.bias") for line in found)
    assert compare(second, first)


def test_plain_attributes_by_value():
    def make(scale, table=(1, 2)):
        model = Block()
        model.load_state_dict(state)
        model.activation, model.options = (lambda x: x * scale), {"table": torch.tensor(table), "me": model}
        model.handle = model.register_forward_hook(lambda *_: None)
        return model

    state = Block().state_dict()
    assert compare(make(2), make(2)) == []
    assert compare(make(2), make(3)) == ["(root): activation differs"]
    assert compare(make(2), make(2, (1, 3))) == ["(root): options differs"]


def test_functions_and_wrapped_models():
    layer = nn.Linear(4, 2)

    def function(x):
        return layer(x).relu()

    file = roundtrip.to_onnx(function, torch.ones(3, 4))
    assert compare(function, file) == []
    assert compare(nn.DataParallel(layer), layer) == []


def test_a_subclass_that_never_ran():
    class Odd(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    model = Block()
    model.unused = Odd(2, 2)
    assert compare(model, roundtrip.to_onnx(model, torch.ones(3, 4))) == []


@pytest.mark.parametrize(
    "tensor",
    [
        torch.eye(3).to_sparse(),
        torch.ones(3, dtype=torch.complex128).conj(),
        torch.ones(3, dtype=torch.complex64),
        torch.ones(3, dtype=torch.float8_e4m3fn),
        torch.ones((), dtype=torch.bool),
        torch.tensor([torch.nan, torch.inf, 1]),
    ],
    ids=lambda tensor: f"{tensor.dtype} {tensor.layout}",
)
def test_unusual_tensors(tensor):
    def holder(buffer):
        model = nn.Module()
        model.register_buffer("x", buffer)
        return model

    assert compare(holder(tensor), holder(tensor.clone())) == []
    (found,) = compare(holder(tensor), holder(torch.zeros_like(tensor)))
    assert found.startswith("x: values differ")


def test_lazy_layers():
    assert compare(nn.LazyLinear(2), nn.LazyLinear(2)) == []
    assert compare(nn.LazyLinear(2), nn.LazyLinear(3)) == ["(root): out_features is 2 against 3"]


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 3),
        nn.TransformerEncoderLayer(4, 2, 8),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_copies_of_layers_with_bookkeeping(layer):
    assert compare(layer, copy.deepcopy(layer)) == []
