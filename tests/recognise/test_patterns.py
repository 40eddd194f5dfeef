"""A pattern fires on each producer's spelling, and nothing near one is taken for it."""

import inspect
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch import nn

import roundtrip
from tests.recognise.judging import assert_agrees, exported, kinds, load_and_check, perturbed, run_onnxruntime
from tests.recognise.spellings import SPELLINGS

ALIKE = [
    ("Add", "Sub", "Mul", "Div", "Max"),
    ("Sigmoid", "Tanh", "Erf", "Softplus", "Exp", "Relu"),
    ("ReduceMean", "ReduceMax"),
    ("Softmax", "LogSoftmax"),
]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_its_layer(name):
    spelling = SPELLINGS[name]
    model, feeds = spelling.model(), spelling.feeds()
    loaded = roundtrip.load(model, fuse=False)
    assert_agrees(loaded, feeds, run_onnxruntime(model, feeds))
    if not spelling.layer.isidentifier():
        assert spelling.layer in inspect.getsource(loaded.forward)
        return
    [layer] = loaded.children()
    assert type(layer).__name__ == spelling.layer
    assert not list(loaded.parameters(recurse=False))


def change_constant(model, draw):
    tensor = draw(st.sampled_from(list(model.graph.initializer) or [onnx.TensorProto(data_type=1, dims=[0])]))
    values = numpy_helper.to_array(tensor)
    if values.dtype.kind == "f":
        changes = [
            values * 1.02,
            -values,
            values[None],
            values.reshape(1, 1, 1, 1, -1),
            values.T,
            values[..., None],
        ]
        changes += [values.flatten(), values.flatten()[:1], values * 1e-36]
    else:
        changes = [values + 1, values - 1, np.roll(values, 1)]
    tensor.CopyFrom(numpy_helper.from_array(np.array(draw(st.sampled_from(changes))), tensor.name))


def change_attribute(model, draw):
    found = [item for node in model.graph.node for item in node.attribute if item.name != "to"]
    item = draw(st.sampled_from(found or [onnx.AttributeProto()]))
    if item.type == item.FLOAT:
        item.f *= 1.2
    elif item.type == item.INT:
        item.i = draw(st.integers(-2, 2)) if item.name == "axis" else item.i ^ 1
    elif item.name == "perm":
        item.ints[:] = draw(st.permutations(list(item.ints)))
    elif item.name == "axes":
        item.ints[:] = draw(st.lists(st.integers(-3, -1), min_size=1, unique=True))
    elif item.ints:
        item.ints[draw(st.integers(0, len(item.ints) - 1))] += draw(st.sampled_from([-1, 1]))
    elif item.name == "equation":
        item.s = draw(st.sampled_from([b"abc,dc->abd", b"abc,bd->adc", b"abc,cd->adb", b"abb,bd->abd"]))


def change_operator(model, draw):
    node = draw(st.sampled_from(list(model.graph.node)))
    node.op_type = draw(
        st.sampled_from(next((group for group in ALIKE if node.op_type in group), [node.op_type]))
    )


def change_input(model, draw):
    at = draw(st.integers(0, len(model.graph.node) - 1))
    earlier = [item.name for item in model.graph.input] + [node.output[0] for node in model.graph.node[:at]]
    inputs = model.graph.node[at].input
    inputs[draw(st.integers(0, min(len(inputs), 2) - 1))] = draw(st.sampled_from(earlier))


def swap_inputs(model, draw):
    node = draw(st.sampled_from(list(model.graph.node)))
    node.input[:] = [*node.input[:-2], *node.input[-2:][::-1]]


def read_a_step(model, draw):
    name = draw(st.sampled_from([name for node in model.graph.node for name in node.output]))
    model.graph.node.append(helper.make_node("Cast", [name], [f"also{len(model.graph.node)}"], to=1))
    model.graph.output.append(helper.make_tensor_value_info(model.graph.node[-1].output[0], 1, None))


CHANGES = [change_constant, change_attribute, change_operator, change_input, swap_inputs, read_a_step]


@pytest.mark.parametrize("name", SPELLINGS)
@given(data=st.data())
def test_a_near_miss_keeps_its_own_meaning(name, data):
    model, feeds = SPELLINGS[name].model(), SPELLINGS[name].feeds()
    for change in data.draw(st.lists(st.sampled_from(CHANGES), min_size=1, max_size=2)):
        change(model, data.draw)
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        expected = run_onnxruntime(model, feeds)
    except Exception:
        return  # The change made it no model at all.
    if all(np.isfinite(values).all() and values.size for values in expected):
        assert_agrees(roundtrip.load(model), feeds, expected)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(8, 5, num_layers=2)

    def forward(self, x, start):
        x, (_, cells) = self.lstm(x)
        x, last = self.gru(x, start)
        return x, cells, last[-1]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerDecoderLayer(8, 2, 12, batch_first=True)
        self.other = nn.MultiheadAttention(8, 4, kdim=3, vdim=3)

    def forward(self, x, memory, padding, keys):
        x = self.layer(x, memory, memory_key_padding_mask=padding)
        return self.other(x, keys, keys)[0]


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [Recurrent, Attending])
def test_torchs_compound_layers_come_back_whole(kind, dynamo):
    original = perturbed(kind())
    if kind is Recurrent:
        inputs = torch.randn(2, 7, 3), torch.randn(2, 7, 5)
    else:
        inputs = (
            torch.randn(2, 5, 8),
            torch.randn(2, 6, 8),
            torch.arange(12).view(2, 6) > 9,
            torch.randn(4, 5, 3),
        )
    loaded = load_and_check(exported(original, *inputs, dynamo=dynamo), *inputs, fuse=False)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(original.state_dict()), rtol=0, atol=0)
    for name in ("LSTM", "GRU", "MultiheadAttention"):
        assert kinds(loaded)[name] == kinds(original)[name]


def test_a_bias_that_another_module_adds_stays_its_own():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = nn.Linear(4, 3, bias=False)
            self.bias = nn.Parameter(torch.randn(3))

        def forward(self, x):
            return self.decoder(x) + self.bias

    x = torch.randn(2, 5, 4)
    assert set(load_and_check(exported(Head(), x), x).state_dict()) == {"decoder.weight", "bias"}


@pytest.mark.parametrize("name", ["layer norm", "instance norm"])
def test_a_norm_over_one_element_runs(name):
    """torch's InstanceNorm would refuse it."""
    spelling = replace(SPELLINGS[name], constants=dict.fromkeys("wb", (1,)), inputs={"x": (1, 1, 1)})
    load_and_check(spelling.model(), torch.randn(1, 1, 1))


ACTIVATIONS = [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.ELU(0.5), nn.CELU(), nn.SELU(), nn.GELU("tanh")]
ACTIVATIONS += [nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(), nn.LogSigmoid()]
ACTIVATIONS += [
    nn.Softplus(),
    nn.Softplus(2.0),
    nn.Softsign(),
    nn.Softshrink(),
    nn.Hardshrink(),
    nn.Tanhshrink(),
]


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_of_torchs_activations_comes_back_fused(dynamo):
    original = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), activation) for activation in ACTIVATIONS))
    x = torch.randn(3, 4)
    loaded = load_and_check(exported(original, x, dynamo=dynamo, opset_version=18), x)
    assert [str(pair[0].activation) for pair in loaded] == list(map(str, ACTIVATIONS))


def test_norms_come_back_in_half_precision():
    norms = nn.LayerNorm(6), nn.LayerNorm(6, elementwise_affine=False), nn.GroupNorm(2, 4, affine=False)
    original, x = perturbed(nn.Sequential(*norms)).half(), torch.randn(3, 4, 6).half()
    loaded = roundtrip.load(exported(original, x, opset_version=14))
    assert list(map(str, loaded)) == list(map(str, norms))
    assert torch.equal(loaded(x), original(x))
