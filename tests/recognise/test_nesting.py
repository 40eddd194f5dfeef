"""The module tree that comes back from other tools' files."""

import copy
import inspect

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import roundtrip
from benchmarks.activations import peak_bytes
from tests.recognise.judging import exported, kinds, load_and_check, perturbed, without_names
from tests.recognise.spellings import SPELLINGS

both_exporters = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Dropout(), nn.Linear(12, 8))

    def forward(self, x, mask):
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-1, -2) / 2 + mask[:, None, None]).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(batch, length, 8))
        return x + self.mlp(x)


class Language(nn.Module):
    def __init__(self, blocks, tied=False):
        super().__init__()
        self.parts = nn.ModuleDict({"embed": nn.Embedding(11, 8), "blocks": nn.ModuleList(blocks)})
        self.head = nn.Linear(8, 11, bias=False)
        if tied:
            self.head.weight = self.parts.embed.weight

    def forward(self, ids, mask):
        x = self.parts.embed(ids)
        for block in self.parts.blocks:
            x = block(x, mask)
        return self.head(x)


def text(batch=2, length=5):
    return torch.randint(11, (batch, length)), torch.randn(batch, length)


def language_file(model, dynamo):
    if dynamo:
        dynamic = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
        return exported(model, *text(), dynamo=True, dynamic_shapes=(dynamic, dynamic))
    names = ["ids", "mask"]
    return exported(
        model, *text(), input_names=names, dynamic_axes={name: {0: "b", 1: "n"} for name in names}
    )


def distinct(model):
    return len({parameter.data_ptr() for parameter in model.parameters()})


@both_exporters
def test_blocks_come_back_in_a_list_that_can_be_edited(dynamo):
    original = perturbed(Language([Block() for _ in range(3)]))
    loaded = load_and_check(language_file(original, dynamo), *text(3, 4), fuse=False)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(original.state_dict()), rtol=0, atol=0)
    assert type(loaded.parts.blocks) is nn.ModuleList
    assert list(inspect.signature(loaded.parts.blocks[0].forward).parameters) == ["x", "mask"]
    assert [type(layer).__name__ for layer in loaded.parts.blocks[0].mlp][2:] == [
        "GELU",
        "Identity",
        "Linear",
    ]
    inputs = text()
    del loaded.parts.blocks[0], original.parts.blocks[0]
    torch.testing.assert_close(loaded(*inputs), original(*inputs))


@both_exporters
def test_weights_that_are_only_equal_come_apart(dynamo):
    block = Block()
    original = Language([copy.deepcopy(block) for _ in range(3)])
    loaded = load_and_check(language_file(original, dynamo), *text(), fuse=False)
    assert loaded.state_dict().keys() == original.state_dict().keys()
    assert distinct(loaded) == distinct(original)


@both_exporters
def test_shared_blocks_and_tied_weights_stay_shared(dynamo):
    original = perturbed(Language([Block()] * 2, tied=True))
    loaded = load_and_check(language_file(original, dynamo), *text(), fuse=False)
    assert loaded.head.weight is loaded.parts.embed.weight
    assert distinct(loaded) == len(list(loaded.parameters())) == distinct(original)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return torch.relu(x + self.two(torch.relu(self.one(x))))


def residual_network():
    stem = nn.Conv2d(3, 4, 1), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    return nn.Sequential(*stem, nn.Sequential(*(Residual() for _ in range(4))), *head)


def test_repeated_blocks_are_found_without_names():
    x = torch.randn(2, 3, 6, 6)
    loaded = load_and_check(without_names(exported(residual_network(), x)), x)
    assert [kinds(block)["Conv2d"] for block in loaded.blocks] == [2] * 4
    assert len({type(block) for block in loaded.blocks}) == 1
    assert type(loaded.linear) is nn.Linear

    original = perturbed(Language([Block() for _ in range(3)]))
    loaded = load_and_check(without_names(language_file(original, False)), *text())
    assert [kinds(block)["Linear"] for block in loaded.blocks] == [4] * 3


def test_weight_names_alone_give_the_tree():
    original, x = residual_network(), torch.randn(2, 3, 6, 6)
    file = exported(original, x)
    for node in file.graph.node:
        node.name = ""
    loaded = load_and_check(file, x, fuse=False)
    assert list(loaded.state_dict()) == list(original.state_dict())
    inner = torch.randn(2, 4, 6, 6)
    torch.testing.assert_close(loaded.get_submodule("2.1")(inner), original[2][1](inner))


def test_a_module_that_is_called_in_two_ways_is_reached_into():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x, scale):
            return self.fc(x) * scale

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice = Twice()

        def forward(self, x):
            return self.twice(self.twice(x, 2.0).sin(), 3.0)

    x = torch.randn(3, 4)
    assert list(load_and_check(exported(Outer(), x), x).state_dict()) == ["twice.fc.weight", "twice.fc.bias"]


def test_a_long_sum_of_sizes_crosses_modules():
    nodes = [helper.make_node("Shape", ["x"], ["n0"], end=1)]
    for at in range(1199):
        operator, other = ("Mod", "seven") if at % 2 else ("Add", "n0")
        nodes.append(helper.make_node(operator, [f"n{at}", other], [f"n{at + 1}"]))
    nodes.append(helper.make_node("Tile", ["x", "n1199"], ["y"], "/tiling/Tile"))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [name])] for name in "xy"]
    graph = helper.make_graph(nodes, "g", *ends, [helper.make_tensor("seven", TensorProto.INT64, [1], [7])])
    load_and_check(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]), torch.randn(3)
    )


def test_a_keras_layer_is_its_scope():
    """Its activation and TensorFlow's own scopes are in there too, and the product is over flat rows."""
    model = SPELLINGS["keras dense"].model()
    model.graph.node.append(helper.make_node("HardSigmoid", ["y"], ["z"]))
    model.graph.node.append(helper.make_node("MatMul", ["z", "other"], ["end"], "model/head/MatMul"))
    model.graph.initializer.append(numpy_helper.from_array(torch.randn(4, 2).numpy(), "other"))
    model.graph.output[0].name = "end"
    for node in model.graph.node[:-1]:
        node.name = f"model/dense/{'Tensordot/' * (node.op_type == 'MatMul')}{node.output[0]}"
    loaded = load_and_check(model, torch.randn(2, 4, 4) * 3)
    assert [type(part).__name__ for part in loaded.dense.children()] == ["Linear", "HardSigmoid"]
    assert [name for name, _ in loaded.named_children()] == ["dense", "head"]


def test_a_block_without_its_shortcut_is_still_a_block():
    class Inverted(nn.Sequential):
        def __init__(self, stride):
            super().__init__(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, stride, 1), nn.Conv2d(8, 4, 1))

        def forward(self, x):
            return super().forward(x) if self[2].stride == (2, 2) else x + super().forward(x)

    x, blocks = torch.randn(2, 3, 8, 8), map(Inverted, (2, 1, 2, 1))
    loaded = load_and_check(without_names(exported(nn.Sequential(nn.Conv2d(3, 4, 3), *blocks), x)), x)
    assert [name for name, _ in loaded.named_children()] == ["conv", "blocks"]
    assert [kinds(block)["Conv2d"] for block in loaded.blocks] == [3] * 4


NAMES = st.sampled_from(
    ["a", "b", "a.b", "a_b", "a-b", "0", "1", "007", "99999999999", "forward", "class", "training", "weight"]
    + ["_modules", "__init__", "self", "relu", 'x"', "x'\n", "é", "٣", "", " ", "layer", "append", "a_1", "x"]
)
PATHS = st.lists(NAMES, max_size=3)


@given(
    steps=st.lists(
        st.tuples(st.sampled_from(["Gemm", "Relu", "Add", "Mul"]), PATHS, PATHS, st.integers(0, 9)),
        min_size=1,
        max_size=8,
    ),
    start=st.sampled_from(["/", ""]),
    fuse=st.booleans(),
)
def test_any_names_give_a_working_tree(steps, start, fuse):
    nodes, weights = [], {}
    for at, (operator, scope, owner, other) in enumerate(steps):
        inputs = [f"v{at}", f"v{other % (at + 1)}"][: 1 if operator == "Relu" else 2]
        if operator in ("Gemm", "Mul"):
            inputs[1] = ".".join([*owner, "weight" if operator == "Gemm" else "forward"])
            weights.setdefault(inputs[1], torch.randn(3, 3).numpy())
        nodes.append(
            helper.make_node(operator, inputs, [f"v{at + 1}"], f"{start}{'/'.join(scope)}/{operator}{at}")
        )
    ends = [[helper.make_tensor_value_info(f"v{at}", TensorProto.FLOAT, (3, 3))] for at in (0, len(steps))]
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(v, k) for k, v in weights.items()])
    file = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    x = torch.randn(3, 3)
    loaded = load_and_check(file, x, fuse=fuse)
    assert len(list(loaded.parameters())) <= len(weights)
    for module in loaded.modules():
        for name, child in module.named_children():
            assert getattr(module, name) is child
    assert torch.equal(copy.deepcopy(loaded).train()(x), loaded(x))
    assert torch.equal(roundtrip.load(roundtrip.to_onnx(loaded))(x), loaded(x))


def test_a_norm_that_onnxruntime_fused_before_its_opset_had_one(tmp_path):
    model, x = perturbed(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8))), torch.randn(2, 3, 4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(exported(model, x, opset_version=11).SerializeToString(), options)
    optimised = onnx.load(options.optimized_model_filepath)
    assert "LayerNormalization" in [node.op_type for node in optimised.graph.node]
    assert kinds(load_and_check(optimised, x))["LayerNorm"] == 1


def test_a_stack_of_recurrent_layers_is_not_held_twice_while_it_loads():
    model = nn.LSTM(32, 32, num_layers=4)
    proto = exported(model, torch.randn(3, 2, 32))
    assert peak_bytes(lambda: roundtrip.load(proto)) < 1.2 * sum(
        weight.nbytes for weight in model.parameters()
    )
