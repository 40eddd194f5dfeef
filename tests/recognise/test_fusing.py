"""Fusing and unfusing, on any Program."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import roundtrip
from benchmarks.activations import peak_bytes
from roundtrip.nn import Fused
from tests.recognise.judging import exported, kinds, load_and_check, perturbed


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.relu, self.prelu, self.quick = nn.ReLU(inplace=True), nn.PReLU(4), QuickGELU()
        self.ends = nn.Sequential(nn.Linear(4, 4), nn.Identity())
        self.begins = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Identity(), nn.SiLU())
        self.body = body

    def forward(self, x):
        return BODIES[self.body][0](self, x)


# What the model does, and how many layers can be fused. `begins` always has one.
BODIES = {
    "function": (lambda m, x: m.b(F.leaky_relu(m.a(x), 0.3)).sigmoid(), 3),
    "shared module": (lambda m, x: m.relu(m.relu(m.b(m.relu(m.a(x)))) - x), 3),
    "with weights": (lambda m, x: m.prelu(m.a(x)), 2),
    "custom": (lambda m, x: m.quick(m.a(x)), 2),
    "across modules": (lambda m, x: m.begins(m.ends(x)), 2),
    "called twice": (lambda m, x: m.relu(m.a(m.relu(m.a(x)))), 2),
    "weight read too": (lambda m, x: m.relu(m.a(x)) @ m.a.weight, 2),
    "reached into": (lambda m, x: m.begins[3](m.begins[2](m.begins[1](x))), 1),
    "read by two": (lambda m, x: (y := m.a(x)).tanh() + y, 1),
    "followed once": (lambda m, x: m.a(m.relu(m.a(x))), 1),
    "two activations": (lambda m, x: m.a(m.relu(m.a(x))).tanh(), 1),
    "ends twice": (lambda m, x: m.ends(m.relu(m.ends(x))), 1),
    "changed in place": (lambda m, x: ((y := m.a(x)), y.relu_())[0], 1),
    "train mode differs": (lambda m, x: m.a(x).relu() if m.training else m.a(x), 1),
    "no grad": (lambda m, x: torch.no_grad()(m.a)(x).tanh() + m.b(x), 1),
}


@pytest.mark.parametrize("body", BODIES)
def test_fusing_and_unfusing_change_no_output(body):
    model, x = Model(body), torch.randn(3, 4)
    fused = roundtrip.load(roundtrip.to_onnx(model, x), fuse=True)
    unfused = roundtrip.load(roundtrip.to_onnx(fused), fuse=False)
    assert (kinds(fused)["Fused"], kinds(unfused)["Fused"]) == (BODIES[body][1], 0)
    assert {key for key in unfused.state_dict() if "a_act" not in key} >= set(model.state_dict()) - {
        "prelu.weight"
    }
    for training in (False, True):
        for other in (fused, unfused):
            assert torch.equal(other.train(training)(x), model.train(training)(x))


LAYERS = st.sampled_from(
    [lambda: nn.Linear(4, 4), lambda: nn.LayerNorm(4), nn.ReLU, nn.PReLU, nn.GELU, nn.Identity, QuickGELU]
).map(lambda make: make())
TREES = st.recursive(
    LAYERS,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=4).map(lambda items: nn.Sequential(*items))
        | st.builds(Fused, parts, parts)
    ),
    max_leaves=8,
)


@given(model=TREES, fuse=st.booleans())
def test_any_chain_keeps_its_outputs_and_weights(model, fuse):
    x = torch.randn(3, 4)
    loaded = roundtrip.load(roundtrip.to_onnx(model, x), fuse=fuse)
    assert torch.equal(loaded(x), model(x))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert fuse or not kinds(loaded)["Fused"]


def test_a_list_keeps_its_indices():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(3, 4)
    fused = load_and_check(exported(model, x), x)
    assert [type(layer) for layer in fused] == [Fused, nn.Identity, nn.Linear]
    unfused = roundtrip.load(roundtrip.to_onnx(fused), fuse=False)
    assert [type(layer) for layer in unfused] == [nn.Linear, nn.ReLU, nn.Linear]


def test_stock_layers_keep_their_children():
    model, x = nn.TransformerEncoderLayer(4, 2, 8, activation=nn.GELU()).eval(), torch.randn(3, 2, 4)
    assert roundtrip.compare(roundtrip.load(roundtrip.to_onnx(model, x), fuse=True), model) == []


ACTIVATIONS = [
    nn.ReLU(),
    nn.ReLU6(),
    nn.LeakyReLU(0.3),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.SiLU(),
    nn.Hardswish(),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_in_inference_the_activation_takes_no_memory_and_gives_the_same_bits(activation, dtype, layout):
    layer, x = nn.Conv2d(3, 5, 1).to(dtype), 9 * torch.randn(2, 3, 7, 11).to(dtype, memory_format=layout)
    fused = Fused(layer, activation)
    with torch.no_grad():
        assert torch.equal(fused(x), activation(layer(x)))
        assert peak_bytes(lambda: fused(x)) == layer(x).nbytes


@pytest.mark.parametrize(
    "watch",
    [
        lambda fused, seen: fused.layer.register_forward_hook(lambda m, x, y: seen.append(y)),
        lambda fused, seen: fused.activation.register_forward_hook(lambda m, x, y: seen.append(x[0])),
        lambda fused, seen: fused.activation.register_forward_pre_hook(lambda m, x: seen.append(x[0])),
        lambda fused, seen: nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(y)),
    ],
)
def test_a_hook_keeps_the_layers_own_result(watch):
    fused, x, seen = Fused(nn.Linear(4, 8), nn.ReLU()), torch.randn(9, 4), []
    with torch.no_grad():
        expected = fused.layer(x)
        with watch(fused, seen):
            fused(x)
    assert torch.equal(seen[0], expected) and expected.min() < 0


def test_a_layer_that_hands_its_input_on_does_not_lose_it():
    x = -torch.ones(3)
    with torch.no_grad():
        assert Fused(nn.Identity(), nn.ReLU())(x).tolist() == [0, 0, 0]
    assert x.tolist() == [-1, -1, -1]


class Named(nn.Module):
    """With a child that is called as a Fused's is, and activations that have weights."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 4), nn.PReLU(4), nn.Linear(4, 4), nn.PReLU(4))
        self.fc, self.norm, self.act = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.PReLU(4)

    def forward(self, x):
        return self.norm(self.act(self.fc(self.layer(x)))).relu()


@pytest.mark.parametrize(
    "copied", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("fuse", [True, False])
def test_a_state_dict_loads_whether_or_not_it_was_fused(fuse, copied):
    x, source = torch.randn(3, 4), perturbed(Named())
    model = copied(roundtrip.load(roundtrip.to_onnx(Named().eval(), x), fuse=fuse))
    other = roundtrip.load(roundtrip.to_onnx(source, x), fuse=not fuse)
    state = other.state_dict()
    assert state.keys() != model.state_dict().keys()
    nn.Sequential(model).load_state_dict(nn.Sequential(other).state_dict())
    assert torch.equal(model(x), source(x))
    model.load_state_dict(state)
    assert state.keys() == other.state_dict().keys()
    assert model.load_state_dict(state | {"fc.layer.other": x}, strict=False) == ([], ["fc.layer.other"])


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:FutureWarning", "ignore:.*torch.jit.*:DeprecationWarning")
def test_a_scripted_model_keeps_its_results_and_its_size_check():
    x = torch.randn(3, 4)
    model = roundtrip.load(exported(perturbed(Named()), x, input_names=["input.1"]))
    scripted, file = torch.jit.script(model), io.BytesIO()
    torch.jit.save(scripted, file)
    for each in (scripted, torch.jit.load(io.BytesIO(file.getvalue()))):
        assert torch.equal(each(x), model(**{"input.1": x}))
        with pytest.raises(torch.jit.Error, match="axis 1 of input 0 has to be 4"):
            each(torch.randn(3, 5))


class Slopes(nn.Module):
    """Nothing but `forward` tells which activation follows which layer."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4), nn.PReLU(4), nn.PReLU(4)

    def forward(self, x):
        return self.a(self.fc2(self.b(self.fc1(x))))


@pytest.mark.parametrize("fuse", [True, False])
def test_several_activations_with_weights_keep_their_keys(fuse):
    x, source = torch.randn(3, 4), perturbed(Slopes())
    model = roundtrip.load(roundtrip.to_onnx(roundtrip.load(exported(perturbed(Slopes()), x), fuse=fuse)))
    model.load_state_dict(roundtrip.load(exported(source, x), fuse=not fuse).state_dict())
    assert torch.equal(model(x), source(x))
    roundtrip.edit.unfuse(model)
    torch.testing.assert_close(model.state_dict(), source.state_dict())


class Between(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).cos() * x)


class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.ModuleList([nn.Linear(4, 4), Between(nn.Linear(4, 4), nn.Linear(4, 4))])
        self.chain = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        found = [self.pair[1](self.pair[0](x).sin() + x)]
        for layer in self.chain:
            found.append(layer(found[-1]))
        return torch.cat([x, *found, x], 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:FutureWarning", "ignore:.*torch.jit.*:DeprecationWarning")
def test_lists_of_layers_and_of_their_results_can_be_scripted():
    original, x = Lists(), torch.randn(3, 4)
    assert torch.equal(torch.jit.script(roundtrip.load(exported(original, x)))(x), original(x))
